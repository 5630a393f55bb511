//! Snapshots of git commits and of directories, and the poller.

mod directory;
pub mod git;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use directory::{Directory, Entry};

use crate::model::RelPath;
use crate::model::text::harmless;

/// A tree of files that pillar is read from.
pub trait Snapshot: Send + Sync {
    /// `None` if there is no such regular file. A file over `max_bytes` is an error.
    fn read(&self, path: &RelPath, max_bytes: usize) -> Result<Option<Arc<Vec<u8>>>, String>;

    /// Every file, with symbolic links followed.
    fn files(&self) -> Result<Arc<Vec<RelPath>>, String>;

    /// Where the tree comes from, as messages add it to a path: the remote and commit, if any.
    fn origin(&self) -> Option<&str>;

    /// The path that an operator knows the file by: absolute on disk, or within the repository.
    fn location(&self, path: &str) -> String;
}

fn too_large(location: &str, max_bytes: usize) -> String {
    format!("{} is larger than {max_bytes} bytes (saltern: pillar_file_bytes)", harmless(location))
}

fn too_many_entries(tree: &str, limit: usize) -> String {
    format!("{} has more than {limit} files and directories (saltern: tree_entries)", harmless(tree))
}
