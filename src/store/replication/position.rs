//! `cachedir/saltern/store`: how far this node's copy has followed the store.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::model::pack::encode;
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

#[derive(Serialize, Deserialize)]
struct Content {
    format: i64,
    epoch: i64,
    seq: i64,
}

impl PositionFile {
    pub fn new(cachedir: &Path) -> Self {
        PositionFile(cachedir.join("saltern/store"))
    }

    /// Without one, everything is read again.
    pub fn read(&self) -> Option<Position> {
        let content = disk::read(&self.0, 1024).ok()??;
        let Content { format, epoch, seq } = rmp_serde::from_slice(&content).ok()?;
        (format == FORMAT).then_some(Position { epoch, seq })
    }

    pub fn remove(&self) -> Result<(), Error> {
        disk::remove(&self.0).map(drop)
    }

    pub fn write(&self, position: Position) -> Result<(), Error> {
        let content = Content { format: FORMAT, epoch: position.epoch, seq: position.seq };
        disk::replace(&self.0, &encode(&content), disk::PRIVATE, Survives::Kill).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_keeps_its_bytes() {
        let cachedir = tempfile::tempdir().unwrap();
        let file = PositionFile::new(cachedir.path());
        let position = Position { epoch: 7, seq: 1 << 32 };
        file.write(position).unwrap();
        assert_eq!(std::fs::read(&file.0).unwrap(), b"\x83\xa6format\x01\xa5epoch\x07\xa3seq\xcf\0\0\0\x01\0\0\0\0");
        assert_eq!(file.read(), Some(position));
    }
}
