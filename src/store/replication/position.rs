//! `cachedir/saltern/store`: how far this node's copy has followed the store.

use std::path::{Path, PathBuf};

use crate::model::Fields;
use crate::model::pack::Map;
use crate::store::disk::{self, Error, Survives};

const FORMAT: i64 = 1;

/// The last record that a node has applied. Sequence numbers can be compared only within one epoch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    pub epoch: i64,
    pub seq: i64,
}

/// Keeps the daemon's [`Position`] across restarts.
pub struct PositionFile(PathBuf);

impl PositionFile {
    pub fn new(cachedir: &Path) -> Self {
        PositionFile(cachedir.join("saltern/store"))
    }

    /// Without one, everything is read again.
    pub fn read(&self) -> Option<Position> {
        let content = disk::read(&self.0, 1024).ok()??;
        let record = Fields::parse(&content).ok().filter(|record| record.int("format") == Some(FORMAT))?;
        Some(Position { epoch: record.int("epoch")?, seq: record.int("seq")? })
    }

    pub fn remove(&self) -> Result<(), Error> {
        disk::remove(&self.0).map(drop)
    }

    pub fn write(&self, position: Position) -> Result<(), Error> {
        let record = Map::new().with("format", FORMAT).with("epoch", position.epoch).with("seq", position.seq);
        disk::replace(&self.0, &record.finish(), disk::PRIVATE, Survives::Kill).map(drop)
    }
}
