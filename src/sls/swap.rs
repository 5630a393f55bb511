//! A proposed change that stands in for a served source, and where the master's paths lead meanwhile.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::run::Run;
use crate::model::text::{WITHOUT_MASTER, shorten};
use crate::source::git::{Commit, View};
use crate::source::{Checkout, Directory, Snapshot, Unavailable};

/// What a command has rendered in the place of what.
#[derive(Clone)]
pub struct Swap {
    pub replaced: Replaced,
    pub replacement: Replacement,
}

/// The source of pillar files that a proposed change stands in for.
#[derive(Clone)]
pub enum Replaced {
    Remote {
        url: String,
        branch: String,
    },
    /// Directories of the master, each with its place in the checkout.
    Folders(Vec<(PathBuf, PathBuf)>),
}

/// Where the files of a proposed change are.
#[derive(Clone)]
pub enum Replacement {
    Commit(Arc<View>, Commit),
    Directory(Arc<Checkout>),
}

/// Templates go on seeing the master's paths, so that only a change of content shows as a change.
impl Run<'_> {
    /// Where a path of the master is read from.
    pub fn path_here(&self, path: &Path) -> Result<PathBuf, String> {
        match self.in_checkout(path) {
            Some((checkout, below)) => Ok(checkout.path().join(below).components().collect()),
            None if self.config.detached.is_none() => Ok(path.to_owned()),
            None => Err(format!("{} {WITHOUT_MASTER}", shorten(&path.to_string_lossy()))),
        }
    }

    /// The files of a directory of the master.
    pub fn tree_at(&self, path: &Path, follows_links: bool) -> Arc<dyn Snapshot> {
        match (self.in_checkout(path), self.path_here(path)) {
            (Some((checkout, below)), _) => checkout.tree(&below),
            (None, Ok(path)) => Arc::new(Directory::new(path, follows_links, &self.config.limits)),
            (None, Err(cause)) => Arc::new(Unavailable(cause)),
        }
    }

    /// For a word of a command, which may have such a path anywhere in it.
    pub fn with_paths_here(&self, word: &str) -> String {
        let Some(Swap { replaced: Replaced::Folders(folders), .. }) = &self.render_options.swap else {
            return word.to_owned();
        };
        let Some((folder, _)) = folders.iter().find(|(folder, _)| word.contains(&format!("{}/", folder.display())))
        else {
            return word.to_owned();
        };
        let here = self.path_here(folder).ok().and_then(|here| std::path::absolute(here).ok());
        word.replace(&format!("{}/", folder.display()), &format!("{}/", here.as_ref().unwrap_or(folder).display()))
    }

    pub fn in_checkout(&self, path: &Path) -> Option<(&Checkout, PathBuf)> {
        self.render_options.swap.as_ref()?.in_checkout(path)
    }
}

impl Swap {
    /// The working copy that stands in for a path of the master, and the path within it.
    pub fn in_checkout(&self, path: &Path) -> Option<(&Checkout, PathBuf)> {
        let (Replaced::Folders(folders), Replacement::Directory(checkout)) = (&self.replaced, &self.replacement) else {
            return None;
        };
        folders.iter().find_map(|(folder, place)| Some((&**checkout, place.join(path.strip_prefix(folder).ok()?))))
    }
}
