//! `cachedir/saltern/roots`: the pillar and file roots that have had files. `docs/storage.md` has the format.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::disk::{self, Error, Survives};
use crate::model::Fields;
use crate::model::pack::{Map, Verbatim};

const FORMAT: i64 = 1;
const MAX_FILE_BYTES: u64 = 16 << 20;

/// By path: the directory's device, inode and time of birth.
pub type Record = BTreeMap<String, [u64; 3]>;

pub struct RootsFile(PathBuf);

impl RootsFile {
    pub fn new(cachedir: &Path) -> Self {
        RootsFile(cachedir.join("saltern/roots"))
    }

    pub fn read(&self) -> Result<Record, Error> {
        let Some(content) = disk::read(&self.0, MAX_FILE_BYTES)? else { return Ok(Record::default()) };
        let file = Fields::parse(&content).map_err(|error| Error::unusable(&self.0, error))?;
        let record = file.get("roots").filter(|_| file.int("format") == Some(FORMAT));
        let record = record.ok_or_else(|| Error::unusable(&self.0, format!("its format is not {FORMAT}")))?;
        rmp_serde::from_slice(record.raw()).map_err(|error| Error::unusable(&self.0, error))
    }

    pub fn write(&self, record: &Record) -> Result<(), Error> {
        let record = rmp_serde::to_vec(record).map_err(|error| Error::unusable(&self.0, error))?;
        let file = Map::new().with("format", FORMAT).with("roots", Verbatim(&record));
        disk::replace(&self.0, &file.finish(), disk::PRIVATE, Survives::PowerLoss).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_is_read() {
        let cachedir = tempfile::tempdir().unwrap();
        let file = RootsFile::new(cachedir.path());
        let format_1 = b"\x82\xa6format\x01\xa5roots\x81\xa4/srv\x93\x01\x02\x03";
        disk::replace(&file.0, format_1, disk::PRIVATE, Survives::Kill).unwrap();
        assert_eq!(file.read().unwrap(), Record::from([("/srv".into(), [1, 2, 3])]));
    }
}
