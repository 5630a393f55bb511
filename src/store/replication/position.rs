//! `cachedir/saltern/store`: how far this node's copy has followed the store.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::model::pack::encode;
use crate::store::disk::{self, Error, Survives};

const FORMAT: i64 = 2;

/// The last record that a node has applied. Sequence numbers can be compared only within one epoch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    pub epoch: i64,
    pub seq: i64,
}

/// How far a node has applied each stream. The others never pass that of control, and are of its epoch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Progress {
    pub control: Position,
    pub minion_data: i64,
    pub history: i64,
}

/// Keeps the daemon's [`Progress`] across restarts.
pub struct PositionFile(PathBuf);

#[derive(Serialize, Deserialize)]
struct Content {
    format: i64,
    epoch: i64,
    seq: i64,
    /// Format 1 has neither of these: its `seq` holds for all streams.
    minion_data: Option<i64>,
    history: Option<i64>,
}

impl PositionFile {
    pub fn new(cachedir: &Path) -> Self {
        PositionFile(cachedir.join("saltern/store"))
    }

    /// Without one, everything is read again.
    pub fn read(&self) -> Option<Progress> {
        let content = disk::read(&self.0, 1024).ok()??;
        let Content { format, epoch, seq, minion_data, history } = rmp_serde::from_slice(&content).ok()?;
        (1..=FORMAT).contains(&format).then_some(Progress {
            control: Position { epoch, seq },
            minion_data: minion_data.unwrap_or(seq),
            history: history.unwrap_or(seq),
        })
    }

    pub fn remove(&self) -> Result<(), Error> {
        disk::remove(&self.0).map(drop)
    }

    pub fn write(&self, progress: Progress) -> Result<(), Error> {
        let Progress { control: Position { epoch, seq }, minion_data, history } = progress;
        let content = Content { format: FORMAT, epoch, seq, minion_data: Some(minion_data), history: Some(history) };
        disk::replace(&self.0, &encode(&content), disk::PRIVATE, Survives::Kill).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_2_keeps_its_bytes_and_format_1_is_read() {
        let cachedir = tempfile::tempdir().unwrap();
        let file = PositionFile::new(cachedir.path());
        let control = Position { epoch: 7, seq: 9 };
        let progress = Progress { control, minion_data: 8, history: 0 };
        file.write(progress).unwrap();
        let expected = b"\x85\xa6format\x02\xa5epoch\x07\xa3seq\x09\xabminion_data\x08\xa7history\x00";
        assert_eq!(std::fs::read(&file.0).unwrap(), expected);
        assert_eq!(file.read(), Some(progress));

        std::fs::write(&file.0, b"\x83\xa6format\x01\xa5epoch\x07\xa3seq\x09").unwrap();
        assert_eq!(file.read(), Some(Progress { control, minion_data: 9, history: 9 }));
    }
}
