//! `cachedir/saltern/status/fleet`: what the daemon has seen, for `master status`. `docs/storage.md` has the format.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::disk::{self, Error, Survives};
use super::pillar_errors::Report;
use super::versioned::{self, Versioned};

const FORMAT: i64 = 1;
const MAX_FILE_BYTES: u64 = 256 << 20;

/// The content of the file.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub minions: BTreeMap<String, Seen>,
    /// The address of each minion that is connected.
    pub connected: BTreeMap<String, String>,
    /// The minions of which the connections do not tell.
    pub uncertain: BTreeSet<String>,
    pub faults: Faults,
    /// The reactor's files whose latest reaction failed, by name.
    pub reactions: BTreeMap<String, FailedReaction>,
    /// The Python children, by name.
    pub python: BTreeMap<String, Children>,
}

/// The Python processes under one name, and how often one has been restarted.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Children {
    pub pids: Vec<u32>,
    pub restarts: u64,
}

/// The last failure of one reactor file.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FailedReaction {
    pub tag: String,
    pub time: u64,
    pub error: Report,
}

/// Times are Unix seconds.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Seen {
    pub last_contact: u64,
    pub last_address: String,
    pub last_highstate: Option<Highstate>,
}

/// The summary of a minion's last highstate.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Highstate {
    pub jid: String,
    pub time: u64,
    pub success: bool,
    pub states: u64,
    pub changed: u64,
    pub failed: u64,
}

/// Counts since the daemon started.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Faults {
    pub listeners_cut_off: u64,
    pub subscribers_cut_off: u64,
    pub jobs_not_stored: u64,
    pub returns_not_stored: u64,
    pub reactions_failed: u64,
    pub reactions_dropped: u64,
}

/// The file that holds the [`Record`].
pub struct ActivityFile(PathBuf);

/// `R` is a [`Record`], or for writing a reference to one.
#[derive(Serialize, Deserialize)]
struct Content<R> {
    record: R,
}

impl ActivityFile {
    pub fn new(cachedir: &Path) -> Self {
        ActivityFile(cachedir.join("saltern/status/fleet"))
    }

    pub fn read(&self) -> Result<Record, Error> {
        let Some(content) = disk::read(&self.0, MAX_FILE_BYTES)? else { return Ok(Record::default()) };
        let Content { record } = Versioned::parse(&self.0, &content, FORMAT)?.record()?;
        Ok(record)
    }

    pub fn write(&self, record: &Record) -> Result<(), Error> {
        let content = versioned::map(FORMAT, &Content { record }).finish();
        disk::replace(&self.0, &content, disk::PRIVATE, Survives::Kill).map(drop)
    }
}
