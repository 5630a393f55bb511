//! The files of Salt 3008's batch runs, as `salt.utils.batch_state` keeps them: each run's state in its job's
//! directory, and the ids of the unfinished ones in `cachedir/batch_active.p`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::disk::{self, Error, Survives};
use super::job_history::MAX_FILE_BYTES;
use super::jobs::JobCache;
use crate::model::pack::{Map, Pack};
use crate::model::{Fields, Jid, Packed, msgpack};

/// The fields of [`BatchState`] that change during a run.
const CHANGING: [&str; 8] = ["pending", "active", "done", "failed", "wait", "last_progress", "halted", "halted_reason"];

/// One run. Times are Unix seconds.
pub struct BatchState {
    pub pending: VecDeque<String>,
    /// When each was sent the job.
    pub active: BTreeMap<String, f64>,
    /// Each one's exit status. Salt keeps the returns here too; they are in the job cache.
    pub done: BTreeMap<String, i64>,
    /// Why each gave no return: `timeout` or `failed`.
    pub failed: BTreeMap<String, String>,
    /// When each place that was given up may be taken again.
    pub wait: Vec<f64>,
    pub last_progress: f64,
    /// Set once the run is halted.
    pub halted_reason: Option<String>,
    /// A packed map of the other fields.
    settings: Vec<u8>,
}

/// Reads and writes the states of batch runs, and their index.
pub struct BatchFiles {
    index: PathBuf,
    cache: Arc<JobCache>,
}

impl BatchState {
    pub fn parse(packed: &[u8]) -> Result<Self, msgpack::Error> {
        let fields = Fields::parse(packed)?;
        let items = |name| fields.get(name).into_iter().flat_map(Packed::items);
        let by_minion = |name| {
            let entries = fields.get(name).into_iter().flat_map(Packed::entries);
            entries.filter_map(|(id, value)| Some((id.str()?.to_owned(), value)))
        };
        let exit_status = |result: Packed<'_>| result.get("retcode").and_then(Packed::int).unwrap_or(0);
        Ok(BatchState {
            pending: items("pending").filter_map(Packed::str).map(String::from).collect(),
            active: by_minion("active").map(|(id, since)| (id, since.float().unwrap_or_default())).collect(),
            done: by_minion("done").map(|(id, result)| (id, exit_status(result))).collect(),
            failed: by_minion("failed").map(|(id, why)| (id, why.str().unwrap_or("failed").into())).collect(),
            wait: items("wait").filter_map(Packed::float).collect(),
            last_progress: fields.get("last_progress").and_then(Packed::float).unwrap_or_default(),
            halted_reason: fields.flag("halted").then(|| fields.str("halted_reason").unwrap_or("stop").into()),
            settings: Map::copy_of(&fields, &CHANGING).finish(),
        })
    }

    /// A field that never changes, such as `fun` or `batch_size`. Nil if there is none.
    pub fn setting(&self, name: &str) -> Packed<'_> {
        Packed::parse(&self.settings).ok().and_then(|settings| settings.get(name)).unwrap_or(Packed::NIL)
    }

    /// The command has left the run to the master. Otherwise it publishes each batch itself.
    pub fn is_left_to_master(&self) -> bool {
        self.setting("driver").str() == Some("master")
    }

    pub fn is_over(&self) -> bool {
        self.halted_reason.is_some() || self.pending.is_empty() && self.active.is_empty()
    }

    fn packed(&self) -> Vec<u8> {
        let result = |status| Map::new().with("ret", Packed::NIL).with("retcode", status);
        Map::copy_of(&Fields::parse(&self.settings).unwrap_or_default(), &[])
            .with("pending", &Vec::from_iter(&self.pending)[..])
            .with("active", self.active.iter().fold(Map::new(), |map, (id, since)| map.with(id, since)))
            .with("done", self.done.iter().fold(Map::new(), |map, (id, status)| map.with(id, result(status))))
            .with("failed", self.failed.iter().fold(Map::new(), |map, (id, why)| map.with(id, why)))
            .with("wait", &self.wait[..])
            .with("last_progress", self.last_progress)
            .with("halted", self.halted_reason.is_some())
            .with("halted_reason", &self.halted_reason)
            .finish()
    }
}

impl BatchFiles {
    pub fn new(cachedir: &Path, cache: Arc<JobCache>) -> Self {
        BatchFiles { index: cachedir.join("batch_active.p"), cache }
    }

    pub fn read(&self, jid: &Jid) -> Result<Option<BatchState>, Error> {
        let job = self.cache.job(jid)?;
        let state = job.batch_state()?.map(|packed| BatchState::parse(&packed));
        state.transpose().map_err(|error| Error::unusable(&job.directory().join(".batch.p"), error))
    }

    /// Also lists the run as unfinished, or no longer.
    pub fn write(&self, jid: &Jid, state: &BatchState) -> Result<(), Error> {
        self.cache.job(jid)?.save_batch_state(&state.packed())?;
        self.set_listed(jid, !state.is_over())
    }

    pub fn unfinished(&self) -> Result<BTreeSet<Jid>, Error> {
        let packed = disk::read(&self.index, MAX_FILE_BYTES)?.unwrap_or_default();
        // As in Salt, a damaged index is an empty one. A run that goes on lists itself again.
        let jids = Packed::parse(&packed).into_iter().flat_map(Packed::items);
        Ok(jids.filter_map(|jid| Jid::new(jid.str()?).ok()).collect())
    }

    pub fn set_listed(&self, jid: &Jid, is_listed: bool) -> Result<(), Error> {
        let mut jids = self.unfinished()?;
        let has_changed = if is_listed { jids.insert(jid.clone()) } else { jids.remove(jid) };
        if has_changed {
            disk::replace(&self.index, &Vec::from_iter(jids).packed(), disk::PRIVATE, Survives::Kill)?;
        }
        Ok(())
    }
}
