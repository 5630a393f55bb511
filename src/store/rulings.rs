//! Writing the files of pins and of the gate's verdicts. `source::git::rulings` reads them, and knows what they hold.

use std::path::{Path, PathBuf};

use super::disk::{self, Error, Survives};
use super::replication::{Condition, Kind, Record, Replication};

const MAX_FILE_BYTES: u64 = 64 << 20;

/// `cachedir/saltern/git/rulings`.
#[derive(Clone)]
pub struct RulingStore {
    folder: PathBuf,
    pub(super) replication: Replication,
}

impl RulingStore {
    pub(super) fn new(cachedir: &Path) -> Self {
        RulingStore { folder: cachedir.join(crate::config::git::RULINGS), replication: Replication::Local }
    }

    pub fn names(&self) -> Result<Vec<String>, Error> {
        Ok(disk::names(&self.folder)?.into_iter().filter(|name| !name.starts_with('.')).collect())
    }

    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        disk::read(&self.folder.join(name), MAX_FILE_BYTES)
    }

    /// `None` removes it. In a cluster the database has it first, and then each node's files.
    pub fn put(&self, name: &str, content: Option<Vec<u8>>) -> Result<(), Error> {
        let path = self.folder.join(name);
        match (self.replication.client(), content) {
            (Some(client), content) => client
                .commit(vec![Record::named(Kind::Ruling, name, content)], Condition::default())
                .map_err(|error| Error::unusable(&path, error)),
            (None, Some(content)) => disk::replace(&path, &content, disk::PRIVATE, Survives::PowerLoss).map(drop),
            (None, None) if disk::remove(&path)? => disk::sync_parent(&path),
            (None, None) => Ok(()),
        }
    }
}
