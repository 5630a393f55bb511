//! `cachedir/saltern/roots`: the pillar and file roots that have had files. `docs/storage.md` has the format.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::disk::{self, Error, Survives};
use super::versioned::{self, Versioned};

const FORMAT: i64 = 1;
const MAX_FILE_BYTES: u64 = 16 << 20;

/// By path: the directory's device, inode and time of birth.
pub type Record = BTreeMap<String, [u64; 3]>;

/// The file that holds the [`Record`].
pub struct RootsFile(PathBuf);

/// `R` is a [`Record`], or for writing a reference to one.
#[derive(Serialize, Deserialize)]
struct Content<R> {
    roots: R,
}

impl RootsFile {
    pub fn new(cachedir: &Path) -> Self {
        RootsFile(cachedir.join("saltern/roots"))
    }

    pub fn read(&self) -> Result<Record, Error> {
        let Some(content) = disk::read(&self.0, MAX_FILE_BYTES)? else { return Ok(Record::default()) };
        let Content { roots } = Versioned::parse(&self.0, &content, FORMAT)?.record()?;
        Ok(roots)
    }

    pub fn write(&self, record: &Record) -> Result<(), Error> {
        let content = versioned::map(FORMAT, &Content { roots: record }).finish();
        disk::replace(&self.0, &content, disk::PRIVATE, Survives::PowerLoss).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_is_read_and_written_unchanged() {
        let cachedir = tempfile::tempdir().unwrap();
        let file = RootsFile::new(cachedir.path());
        let format_1 = b"\x82\xa6format\x01\xa5roots\x81\xa4/srv\x93\x01\x02\x03";
        disk::replace(&file.0, format_1, disk::PRIVATE, Survives::Kill).unwrap();
        assert_eq!(file.read().unwrap(), Record::from([("/srv".into(), [1, 2, 3])]));
        file.write(&file.read().unwrap()).unwrap();
        assert_eq!(std::fs::read(&file.0).unwrap(), format_1);
    }
}
