//! A working copy, as a command reads it: without `.git`, and listed only once however many minions are rendered.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use parking_lot::Mutex;
use tempfile::TempDir;

use super::{Directory, Snapshot, git};
use crate::config::{Config, Limits};
use crate::model::RelPath;

/// A directory that stands in for a remote or a root.
pub struct Checkout {
    /// As the operator gave it, which is how messages name its files.
    path: PathBuf,
    limits: Limits,
    trees: Mutex<HashMap<PathBuf, Arc<dyn Snapshot>>>,
    /// Holds `path`, if that was made for a revision.
    _temporary: Option<TempDir>,
}

/// One directory of a checkout.
struct Tree {
    directory: Directory,
    files: OnceLock<Result<Arc<Vec<RelPath>>, String>>,
}

impl Checkout {
    pub fn open(path: &Path, limits: &Limits) -> Result<Self, String> {
        match path.metadata().map_err(|error| format!("cannot use {}: {error}", path.display()))?.is_dir() {
            true => Ok(Checkout { path: path.into(), limits: limits.clone(), trees: <_>::default(), _temporary: None }),
            false => Err(format!("{} is not a directory", path.display())),
        }
    }

    /// The same directory as a revision of its repository has it, with the start of that commit's id.
    pub fn at_revision(&self, revision: &str, config: &Config) -> Result<(Checkout, String), String> {
        let folder = tempfile::tempdir().map_err(|error| format!("cannot make a temporary directory: {error}"))?;
        let (path, commit) = git::check_out(&self.path, revision, folder.path(), config)?;
        Ok((Checkout { _temporary: Some(folder), ..Checkout::open(&path, &self.limits)? }, commit))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The directory `below` it. One that does not exist is empty.
    pub fn tree(&self, below: &Path) -> Arc<dyn Snapshot> {
        let mut trees = self.trees.lock();
        let tree = trees.entry(below.into()).or_insert_with(|| {
            let directory = Directory::new(self.path.join(below), true, &self.limits);
            Arc::new(Tree { directory, files: OnceLock::new() })
        });
        tree.clone()
    }
}

impl Snapshot for Tree {
    fn read(&self, path: &RelPath, max_bytes: usize) -> Result<Option<Arc<Vec<u8>>>, String> {
        self.directory.read(path, max_bytes)
    }

    fn files(&self) -> Result<Arc<Vec<RelPath>>, String> {
        self.files.get_or_init(|| self.directory.files_but(|path| path.rsplit('/').next() == Some(".git"))).clone()
    }

    fn origin(&self) -> Option<&str> {
        None
    }

    fn location(&self, path: &str) -> String {
        let location = self.directory.location(path);
        location.strip_prefix("./").unwrap_or(&location).to_owned()
    }
}
