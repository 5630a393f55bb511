//! Snapshots of git commits and of directories, and the poller.

mod checkout;
mod directory;
pub mod git;
mod identity;
mod stamp;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;

pub use checkout::Checkout;
pub use directory::{Directory, Entry};
pub use identity::Identity;
pub use stamp::{Stamp, Witnesses, is_local};

use crate::model::RelPath;
use crate::model::text::sanitize;
use crate::util::metrics::LIMIT_HITS;

/// A tree of files that pillar is read from.
pub trait Snapshot: Send + Sync {
    /// `None` if there is no such regular file. A file over `max_bytes` is an error.
    fn read(&self, path: &RelPath, max_bytes: usize) -> Result<Option<Arc<Vec<u8>>>, String>;

    /// Whether [`Snapshot::read`] refuses it because only one of git's filters could decode it.
    fn is_encoded(&self, _: &RelPath) -> bool {
        false
    }

    /// Every file, with symbolic links followed.
    fn files(&self) -> Result<Arc<Vec<RelPath>>, String>;

    /// Whether [`Snapshot::files`] has this path.
    fn lists_file(&self, path: &RelPath) -> Result<bool, String> {
        Ok(self.files()?.binary_search(path).is_ok())
    }

    /// Whether [`Snapshot::files`] has a path below this folder, or with `None` any at all.
    fn lists_folder(&self, folder: Option<&RelPath>) -> Result<bool, String> {
        let start = folder.map(|folder| format!("{folder}/")).unwrap_or_default();
        Ok(self.files()?.iter().any(|file| file.as_str().starts_with(&start)))
    }

    /// Where the tree comes from, as messages add it to a path: the remote and commit, if any.
    fn origin(&self) -> Option<&str>;

    /// The path that an operator knows the file by: absolute on disk, or within the repository.
    fn location(&self, path: &str) -> String;
}

/// Stands for a tree that cannot be had, and fails only those who read it. It holds the reason.
pub struct Unavailable(pub String);

impl Snapshot for Unavailable {
    fn read(&self, _: &RelPath, _: usize) -> Result<Option<Arc<Vec<u8>>>, String> {
        Err(self.0.clone())
    }

    fn files(&self) -> Result<Arc<Vec<RelPath>>, String> {
        Err(self.0.clone())
    }

    fn origin(&self) -> Option<&str> {
        Some("a remote without a mirror")
    }

    fn location(&self, path: &str) -> String {
        path.to_owned()
    }
}

/// Only errors which prove that there is no such file count as its absence.
fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result.as_ref().map_err(io::Error::raw_os_error) {
        Err(Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::ENAMETOOLONG)) => Ok(None),
        _ => result.map(Some),
    }
}

fn too_large(location: &str, max_bytes: usize) -> String {
    LIMIT_HITS.count("pillar_file_bytes");
    format!("{} is larger than {max_bytes} bytes (saltern: pillar_file_bytes)", sanitize(location))
}

fn too_many_entries(tree: &str, limit: usize) -> String {
    LIMIT_HITS.count("tree_entries");
    format!("{} has more than {limit} files and directories (saltern: tree_entries)", sanitize(tree))
}
