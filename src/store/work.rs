//! `cachedir/saltern/work/<id>`: the state of each rollout, queued job and orchestration, and of other work that was cancelled.
//!
//! Any node may change one. Each change claims the next revision in the database, so of two that start from the same
//! state one fails and is made again.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

use super::disk::{self, Error, Survives};
use super::replication::{ClusterError, Condition, Kind as RecordKind, Record, Replication};
use super::versioned::{self, Versioned};
use crate::model::Jid;
use crate::model::batch::Batch;
use crate::model::time::Time;

const FORMAT: i64 = 1;
const MAX_FILE_BYTES: u64 = 256 << 20;

/// Work that outlasts the request that began it. The lists hold minions, or for an orchestration its steps.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Work {
    pub revision: u64,
    pub kind: Kind,
    pub status: Status,
    /// Why it is paused, or did not run to its end.
    pub reason: Option<String>,
    /// Packed: whose rights it runs with. Empty for those of the root key.
    #[serde(with = "serde_bytes")]
    pub author: Vec<u8>,
    /// The packed request to publish, without credentials.
    #[serde(with = "serde_bytes")]
    pub load: Vec<u8>,
    pub ended: Option<Time>,
    pub ok: BTreeSet<String>,
    /// Each with the cause.
    pub failed: BTreeMap<String, String>,
    /// Those that were away, each with why it will not get the job.
    pub missing: BTreeMap<String, String>,
    /// Those that were expected to match a queued job's target, and have said that they do not.
    pub unmatched: BTreeSet<String>,
    /// Those that wait for their turn, and those that are at work.
    pub turns: Batch,
    /// Those among the active that were saved as such just now, and so may not have been sent the job.
    pub unconfirmed: Vec<String>,
    /// When it was made, resumed or last sent to a minion.
    pub last_sent: Time,
    pub rollout: Rollout,
    /// For a queued job: when it expires, and a digest of each waiting minion's key.
    pub expires: Option<Time>,
    pub keys: BTreeMap<String, String>,
    /// For an orchestration: the instance of the node that runs it, or 0 without a cluster, and whether Python has it.
    pub node: i64,
    pub is_in_python: bool,
}

/// The settings of a rollout, and what only a rollout has to remember.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rollout {
    pub canary: usize,
    /// Each is a number or a percentage.
    pub batch: String,
    pub max_fail: String,
    pub wait: f64,
    /// A function and its arguments.
    pub check: Vec<String>,
    pub follows_commits: bool,
    /// For a retry whose target is not by id: the minions that are meant, if they still match it.
    pub only: BTreeSet<String>,
    pub has_called_roll: bool,
    /// A digest of those that the earlier waves ran. Empty before the first.
    #[serde(with = "serde_bytes")]
    pub commits: Vec<u8>,
    /// The active minions whose run has succeeded, and whose check is still to come.
    pub unchecked: BTreeSet<String>,
    /// The job id of the check that they have been sent.
    pub check_id: Option<String>,
}

/// What kind of work an id stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    Job,
    Batch,
    Rollout,
    /// A rollout that `jobs retry` has made.
    Retry,
    Queued,
    Orchestration,
}

/// How far it has come. Whether any minion failed is another matter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    #[default]
    Running,
    Paused,
    Done,
    /// By its failures, or for lack of rights.
    Stopped,
    Cancelled,
    /// Its daemon ended.
    Interrupted,
}

/// Reads and changes that folder.
#[derive(Clone)]
pub struct WorkStore {
    folder: PathBuf,
    pub(super) replication: Replication,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    /// Held from reading a state until it is written.
    turn: Mutex<()>,
    /// The ids whose files have been written since they were last taken.
    news: Mutex<BTreeSet<Jid>>,
    has_news: Condvar,
}

impl Work {
    /// Further minions or steps may be started, now or after a pause.
    pub fn goes_on(&self) -> bool {
        matches!(self.status, Status::Running | Status::Paused)
    }

    /// It has run to its end, unless it was halted before.
    pub fn finish(&mut self) {
        if self.goes_on() {
            (self.status, self.reason) = (Status::Done, None);
        }
    }

    /// Nothing more is started. Those at work are still waited for.
    pub fn halt(&mut self, status: Status, reason: impl Into<String>) {
        if self.goes_on() {
            (self.status, self.reason) = (status, Some(reason.into()));
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Kind::Job => "job",
            Kind::Batch => "batch run",
            Kind::Rollout => "rollout",
            Kind::Retry => "retry",
            Kind::Queued => "queued job",
            Kind::Orchestration => "orchestration",
        })
    }
}

impl fmt::Display for Status {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

impl WorkStore {
    pub(super) fn new(cachedir: &Path) -> Self {
        WorkStore { folder: cachedir.join("saltern/work"), replication: Replication::Local, shared: Arc::default() }
    }

    /// Oldest first.
    pub fn ids(&self) -> Result<Vec<Jid>, Error> {
        Ok(Vec::from_iter(BTreeSet::from_iter(disk::names(&self.folder)?.iter().flat_map(|name| Jid::new(name)))))
    }

    pub fn read(&self, id: &Jid) -> Result<Option<Work>, Error> {
        let path = self.folder.join(id.as_str());
        self.read_packed(id)?.map(|content| Versioned::parse(&path, &content, FORMAT)?.record()).transpose()
    }

    pub fn read_packed(&self, id: &Jid) -> Result<Option<Vec<u8>>, Error> {
        disk::read(&self.folder.join(id.as_str()), MAX_FILE_BYTES)
    }

    pub fn create(&self, id: &Jid, work: &Work) -> Result<(), Error> {
        self.save(id, work)?.then_some(()).ok_or_else(|| Error::unusable(&self.folder, format!("{id} exists")))
    }

    /// `change` may be called again, on a newer state. `None` if there is no such work.
    pub fn change<T>(&self, id: &Jid, mut change: impl FnMut(&mut Work) -> T) -> Result<Option<T>, Error> {
        let _turn = self.shared.turn.lock();
        let mut tried = None;
        loop {
            let Some(before) = self.read(id)? else { return Ok(None) };
            if tried.replace(before.revision) == Some(before.revision) {
                return Err(Error::unusable(&self.folder.join(id.as_str()), "it is behind the store; see the log"));
            }
            let mut work = before.clone();
            let outcome = change(&mut work);
            if !work.goes_on() && work.turns.active.is_empty() {
                work.ended.get_or_insert_with(Time::now);
            }
            if work == before || self.save(id, &Work { revision: before.revision + 1, ..work })? {
                return Ok(Some(outcome));
            }
        }
    }

    pub fn remove(&self, id: &Jid) -> Result<(), Error> {
        match self.replication.client() {
            Some(client) => {
                let outcome =
                    client.commit(vec![Record::named(RecordKind::Work, id.as_str(), None)], Condition::default());
                outcome.map_err(|error| Error::unusable(&self.folder, error))
            }
            None => self.write_packed(id, None, Survives::Kill),
        }
    }

    /// Writes this node's file alone. `None` removes it.
    pub fn write_packed(&self, id: &Jid, content: Option<&[u8]>, survives: Survives) -> Result<(), Error> {
        let path = self.folder.join(id.as_str());
        match content {
            Some(content) => _ = disk::replace(&path, content, disk::PRIVATE, survives)?,
            None => _ = disk::remove(&path)?,
        }
        self.shared.news.lock().insert(id.clone());
        self.shared.has_news.notify_all();
        Ok(())
    }

    /// The ids that have changed. It waits for one, but no longer than `patience`.
    pub fn take_news(&self, patience: Duration) -> BTreeSet<Jid> {
        let mut news = self.shared.news.lock();
        self.shared.has_news.wait_while_for(&mut news, |news| news.is_empty(), patience);
        std::mem::take(&mut news)
    }

    /// False if another node has saved this revision first. This node's file has that one by then.
    fn save(&self, id: &Jid, work: &Work) -> Result<bool, Error> {
        let content = versioned::map(FORMAT, work).finish();
        let Some(client) = self.replication.client() else {
            // An orchestration ends with its process anyway.
            let survives = if work.kind == Kind::Orchestration { Survives::Kill } else { Survives::PowerLoss };
            return self.write_packed(id, Some(&content), survives).map(|()| true);
        };
        let revision = format!("{id}/{}", work.revision);
        let claim = Record::named(RecordKind::WorkRevision, &revision, Some(vec![0xc0]));
        let condition =
            Condition { subject: Some(revision), absent: vec![RecordKind::WorkRevision], ..Condition::default() };
        match client.commit(vec![claim, Record::named(RecordKind::Work, id.as_str(), Some(content))], condition) {
            Ok(()) => Ok(true),
            Err(ClusterError::Conflict) => Ok(false),
            Err(error) => Err(Error::unusable(&self.folder.join(id.as_str()), error)),
        }
    }
}
