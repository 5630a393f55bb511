//! `cachedir/saltern/changed-1/`: an empty file for each file that changed while the store was away, so that a restart
//! does not forget them.

use std::path::{Path, PathBuf};

use foldhash::HashSet;

use super::file_copy::FileCopy;
use crate::store::disk::{self, Error};
use crate::store::replication::{Kind, Stream};

/// The names of one stream's changed files that have not been sent.
pub struct Postponed {
    folder: PathBuf,
    kinds: &'static [Kind],
    names: HashSet<(Kind, String)>,
}

impl Postponed {
    pub fn open(cachedir: &Path, stream: Stream) -> Result<Self, Error> {
        let kinds: &[Kind] = match stream {
            Stream::Control => &[Kind::Token],
            Stream::MinionData => &FileCopy::OF_MINION,
            Stream::History => &[],
        };
        let folder = cachedir.join("saltern/changed-1");
        let mut names = HashSet::default();
        for &kind in kinds {
            let keys = disk::names(&folder.join(kind.name()))?.into_iter().filter(|key| !key.starts_with(".draft-"));
            names.extend(keys.map(|key| (kind, key)));
        }
        Ok(Postponed { folder, kinds, names })
    }

    /// History has the spool instead.
    pub fn takes_any(&self) -> bool {
        !self.kinds.is_empty()
    }

    /// Despite an `Err`, this process remembers it.
    pub fn add(&mut self, kind: Kind, key: String) -> Result<(), Error> {
        let path = self.folder.join(kind.name()).join(&key);
        if self.names.insert((kind, key)) {
            disk::replace(&path, &[], disk::PRIVATE, disk::Survives::Kill)?;
        }
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = (Kind, String)> {
        self.names.iter().cloned()
    }

    pub fn clear(&mut self) -> Result<(), Error> {
        if std::mem::take(&mut self.names).is_empty() {
            return Ok(());
        }
        self.kinds.iter().try_for_each(|kind| disk::remove_tree(&self.folder.join(kind.name())))
    }
}
