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
    /// It stands for a git remote, whose submodules are not served.
    pub hides_submodules: bool,
    trees: Mutex<HashMap<PathBuf, Arc<dyn Snapshot>>>,
    /// Holds `path`, if that was made for a revision.
    _temporary: Option<TempDir>,
}

/// One directory of a checkout.
struct Tree {
    directory: Directory,
    /// If submodules are hidden: the checkout's path, and this directory's within it.
    within: Option<(PathBuf, PathBuf)>,
    files: OnceLock<Result<Arc<Vec<RelPath>>, String>>,
}

impl Checkout {
    pub fn open(path: &Path, limits: &Limits) -> Result<Self, String> {
        match path.metadata().map_err(|error| format!("cannot use {}: {error}", path.display()))?.is_dir() {
            true => Ok(Checkout {
                path: path.into(),
                limits: limits.clone(),
                hides_submodules: false,
                trees: <_>::default(),
                _temporary: None,
            }),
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
            let within = self.hides_submodules.then(|| (self.path.clone(), below.into()));
            Arc::new(Tree { directory, within, files: OnceLock::new() })
        });
        tree.clone()
    }
}

impl Tree {
    fn is_in_submodule(&self, path: &str) -> bool {
        let Some((top, below)) = &self.within else { return false };
        let is_submodule = |folder: &Path| !folder.as_os_str().is_empty() && top.join(folder).join(".git").exists();
        below.join(path).ancestors().skip(1).any(is_submodule)
    }
}

impl Snapshot for Tree {
    fn read(&self, path: &RelPath, max_bytes: usize) -> Result<Option<Arc<Vec<u8>>>, String> {
        Ok(self.directory.read(path, max_bytes)?.filter(|_| !self.is_in_submodule(path.as_str())))
    }

    fn files(&self) -> Result<Arc<Vec<RelPath>>, String> {
        let is_left_out = |path: &str| path.rsplit('/').next() == Some(".git") || self.is_in_submodule(path);
        self.files.get_or_init(|| self.directory.files_but(is_left_out)).clone()
    }

    fn origin(&self) -> Option<&str> {
        None
    }

    fn location(&self, path: &str) -> String {
        let location = self.directory.location(path);
        location.strip_prefix("./").unwrap_or(&location).to_owned()
    }
}
