//! `cachedir/saltern/pillar_errors/<id>`: the minions that were sent a failed pillar. `docs/storage.md` has the format.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::disk::{self, Error, Survives};
use super::replication::{Kind, Replication};
use super::versioned::{self, Versioned};
use crate::model::MinionId;
use crate::model::pack::{Pack, Verbatim};

const FORMAT: i64 = 1;
const GRAINS_FIELD: &str = "grains";
const MAX_FILE_BYTES: u64 = 256 << 20;

/// One fault of a render. These fields are also what `--out json` prints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub kind: String,
    /// What the minion is told.
    pub message: String,
    pub cause: String,
    #[serde(flatten)]
    pub place: Place,
    pub column: Option<u32>,
    pub stage: String,
    pub environment: Option<String>,
    pub sls: Option<String>,
    /// What led there, outermost first.
    pub chain: Vec<Place>,
    pub excerpt: Option<String>,
    /// The line after Jinja, where that differs.
    pub rendered: Option<String>,
}

/// Where an error is: a file, a line, and the source that has the file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Place {
    pub path: Option<String>,
    pub line: Option<u32>,
    /// The remote and commit.
    pub source: Option<String>,
}

/// What a mark's file has before the grains. `E` is the list of [`Report`]s, owned or borrowed.
#[derive(Serialize, Deserialize)]
struct Failure<E> {
    #[serde(default)]
    time: i64,
    errors: E,
}

/// What a mark's file has after the grains.
#[derive(Serialize, Deserialize)]
struct Environments {
    saltenv: Option<String>,
    pillarenv: Option<String>,
}

/// Says that a minion was sent a failed pillar, and why it failed.
#[derive(Debug, Default, PartialEq)]
pub struct Mark {
    /// Unix seconds.
    pub time: i64,
    pub errors: Vec<Report>,
    /// The request's, kept only where the minion data cache is off. The grains are a packed map.
    pub grains: Option<Vec<u8>>,
    pub saltenv: Option<String>,
    pub pillarenv: Option<String>,
}

/// The folder of marks, one for each minion.
#[derive(Clone)]
pub struct PillarErrors {
    folder: PathBuf,
    pub(super) replication: Replication,
}

impl PillarErrors {
    /// This machine's files alone. Whoever changes them takes the handle in [`super::Stores`] instead.
    pub fn new(cachedir: &Path) -> Self {
        PillarErrors { folder: cachedir.join("saltern/pillar_errors"), replication: Replication::Local }
    }

    pub fn list(&self) -> Result<Vec<MinionId>, Error> {
        let mut ids: Vec<_> = disk::names(&self.folder)?.iter().filter_map(|name| MinionId::new(name).ok()).collect();
        ids.sort();
        Ok(ids)
    }

    pub fn read(&self, id: &MinionId) -> Result<Option<Mark>, Error> {
        let path = self.folder.join(id.as_str());
        let Some(content) = self.read_packed(id)? else { return Ok(None) };
        let file = Versioned::parse(&path, &content, FORMAT)?;
        let Failure { time, errors } = file.record()?;
        let Environments { saltenv, pillarenv } = file.record()?;
        Ok(Some(Mark { time, errors, grains: file.payload(GRAINS_FIELD), saltenv, pillarenv }))
    }

    pub fn write(&self, id: &MinionId, mark: &Mark) -> Result<(), Error> {
        let record = versioned::map(FORMAT, &Failure { time: mark.time, errors: &mark.errors })
            .with(GRAINS_FIELD, mark.grains.as_deref().map(Verbatim))
            .with_fields(&Environments { saltenv: mark.saltenv.clone(), pillarenv: mark.pillarenv.clone() });
        self.write_packed(id, &record.finish())
    }

    pub fn read_packed(&self, id: &MinionId) -> Result<Option<Vec<u8>>, Error> {
        disk::read(&self.folder.join(id.as_str()), MAX_FILE_BYTES)
    }

    pub fn write_packed(&self, id: &MinionId, record: &[u8]) -> Result<(), Error> {
        let written = disk::replace(&self.folder.join(id.as_str()), record, disk::PRIVATE, Survives::Kill);
        written.map(|_| self.replication.note_change(Kind::PillarErrors, id.as_str()))
    }

    pub fn remove(&self, id: &MinionId) -> Result<(), Error> {
        disk::remove(&self.folder.join(id.as_str()))
            .map(|_| self.replication.note_change(Kind::PillarErrors, id.as_str()))
    }
}

impl Pack for Report {
    fn pack(&self, out: &mut Vec<u8>) {
        rmp_serde::encode::write_named(out, self).expect("a report holds only text and numbers");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Format 1 as Python's msgpack writes it from the description in docs/storage.md.
    const FORMAT_1: &[u8] = b"\x86\xa6format\x01\xa4time\x07\xa6errors\x91\x85\xa4kind\xa6render\xa5cause\xa1c\
        \xa4path\xa5a.sls\xa4line\x03\xa5chain\x91\x81\xa4path\xa7top.sls\xa6grains\x81\xa1g\x01\xa7saltenv\xc0\xa9pillarenv\xa3dev";

    #[test]
    fn format_1_is_read_and_survives_being_written_again() {
        let cachedir = tempfile::tempdir().unwrap();
        let store = PillarErrors::new(cachedir.path());
        let id = MinionId::new("web").unwrap();
        disk::replace(&store.folder.join("web"), FORMAT_1, disk::PRIVATE, Survives::Kill).unwrap();
        let mark = store.read(&id).unwrap().unwrap();
        let error = &mark.errors[0];
        assert_eq!((mark.time, mark.pillarenv.as_deref(), error.place.line), (7, Some("dev"), Some(3)));
        assert_eq!(error.chain[0].path.as_deref(), Some("top.sls"));
        store.write(&id, &mark).unwrap();
        assert_eq!((store.list().unwrap(), store.read(&id).unwrap()), (vec![id], Some(mark)));
    }
}
