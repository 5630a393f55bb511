//! The records of tokens, each named by its token's digest, and those that Salt left under the tokens themselves.

use std::path::{Path, PathBuf};

use super::disk::{self, Error, PRIVATE, Survives};
use super::replication::{Kind, Replication};

const RECORD_BYTES: u64 = 1 << 20;

/// A folder with one file for each token.
#[derive(Clone)]
pub struct TokenFiles {
    folder: PathBuf,
    pub(super) replication: Replication,
}

impl TokenFiles {
    pub(super) fn ours(cachedir: &Path) -> Self {
        TokenFiles { folder: cachedir.join("saltern/tokens"), replication: Replication::Local }
    }

    pub fn of_salt(cachedir: &Path) -> Self {
        TokenFiles { folder: cachedir.join("tokens"), replication: Replication::Local }
    }

    pub fn names(&self) -> Result<Vec<String>, Error> {
        Ok(disk::names(&self.folder)?.into_iter().filter(|name| !name.starts_with('.')).collect())
    }

    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        disk::read(&self.folder.join(name), RECORD_BYTES)
    }

    pub fn write(&self, name: &str, record: &[u8]) -> Result<(), Error> {
        disk::replace(&self.folder.join(name), record, PRIVATE, Survives::Kill)?;
        self.replication.note_change(Kind::Token, name);
        Ok(())
    }

    pub fn remove(&self, name: &str) -> Result<(), Error> {
        disk::remove(&self.folder.join(name)).map(|_| self.replication.note_change(Kind::Token, name))
    }
}
