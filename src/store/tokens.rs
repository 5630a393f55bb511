//! The records of tokens, each named by its token's digest, and those that Salt left under the tokens themselves.

use std::path::{Path, PathBuf};

use super::disk::{self, Error, PRIVATE, Survives};
use super::shared::{self, Kind};

const RECORD_BYTES: u64 = 1 << 20;

pub struct TokenFiles(PathBuf);

impl TokenFiles {
    pub fn ours(cachedir: &Path) -> Self {
        TokenFiles(cachedir.join("saltern/tokens"))
    }

    pub fn of_salt(cachedir: &Path) -> Self {
        TokenFiles(cachedir.join("tokens"))
    }

    pub fn names(&self) -> Result<Vec<String>, Error> {
        Ok(disk::names(&self.0)?.into_iter().filter(|name| !name.starts_with('.')).collect())
    }

    pub fn read(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        disk::read(&self.0.join(name), RECORD_BYTES)
    }

    pub fn write(&self, name: &str, record: &[u8]) -> Result<(), Error> {
        disk::replace(&self.0.join(name), record, PRIVATE, Survives::Kill)?;
        shared::note_change(Kind::Token, name);
        Ok(())
    }

    pub fn remove(&self, name: &str) -> Result<(), Error> {
        disk::remove(&self.0.join(name)).map(|_| shared::note_change(Kind::Token, name))
    }
}
