//! Salt 3008's batch runs: every change to a run's state, and the `salt/batch/<jid>/...` events that tell of it.
//!
//! With `--async`, the command publishes the first batch, writes the state and leaves the rest to the master. Without,
//! it publishes every batch itself and sends its state in events, so that `batch.status` and `batch.stop` work for it
//! too. No event can make the master publish: it drives only a run whose state a command has written to disk.

use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use parking_lot::Mutex;
use tracing::error;

use crate::events::Events;
use crate::model::pack::Map;
use crate::model::{Jid, Packed};
use crate::store::Error;
use crate::store::batch_runs::{BatchFiles, BatchState};
use crate::store::jobs::JobCache;
use crate::wire::event::Event;

/// Reads and changes the states of batch runs, one change at a time.
pub struct BatchRuns {
    /// Held from reading a state until it is written.
    files: Mutex<BatchFiles>,
    events: Arc<Events>,
}

/// A run's id, with its state or the reason that it cannot be read.
pub type ListedRun = (Jid, Result<BatchState, Error>);

/// What a local program says of a run.
pub enum Notice {
    /// It has written the run's state.
    Written(Jid),
    /// The state of a run that it drives itself.
    State(Jid, BatchState),
    Stop(Jid, String),
}

impl Notice {
    pub fn in_event(event: &Event) -> Option<Notice> {
        let (jid, action) = str::from_utf8(event.tag()).ok()?.strip_prefix("salt/batch/")?.split_once('/')?;
        let jid = Jid::new(jid).ok()?;
        let data = event.data().ok()?;
        match (action, data.get("state")) {
            ("stop", _) => Some(Notice::Stop(jid, data.str("reason").unwrap_or("stop").into())),
            ("new" | "recover", None) => Some(Notice::Written(jid)),
            ("new" | "progress" | "complete" | "halted", Some(state)) => {
                let mut state = BatchState::parse(state.raw()).ok().filter(|state| !state.is_left_to_master())?;
                // The command says `complete` after Ctrl-C too.
                if matches!(action, "complete" | "halted") && !state.is_over() {
                    state.halted_reason = Some("interrupted".into());
                }
                Some(Notice::State(jid, state))
            }
            _ => None,
        }
    }
}

impl BatchRuns {
    pub fn new(cachedir: &Path, cache: Arc<JobCache>, events: Arc<Events>) -> Self {
        BatchRuns { files: BatchFiles::new(cachedir, cache).into(), events }
    }

    pub fn state(&self, jid: &Jid) -> Result<Option<BatchState>, Error> {
        self.files.lock().read(jid)
    }

    /// In the order of their ids. Those that are over or have left the job cache are taken off the list.
    pub fn unfinished(&self) -> Result<Vec<ListedRun>, Error> {
        let files = self.files.lock();
        let mut runs = Vec::new();
        for jid in files.unfinished()? {
            match files.read(&jid).transpose().filter(|state| !state.as_ref().is_ok_and(BatchState::is_over)) {
                Some(state) => runs.push((jid, state)),
                None => files.set_listed(&jid, false)?,
            }
        }
        Ok(runs)
    }

    /// Changes a run, saves it and fires the events that follow. `None` if it is over, or there is no such run.
    pub fn change<T>(&self, jid: &Jid, change: impl FnOnce(&mut BatchState) -> T) -> Result<Option<T>, Error> {
        let files = self.files.lock();
        let Some(mut state) = files.read(jid)?.filter(|state| !state.is_over()) else { return Ok(None) };
        let before = (state.pending.len(), state.active.len());
        let outcome = change(&mut state);
        state.last_progress = now();
        files.write(jid, &state)?;
        let fire = |action, data: fn(&BatchState) -> Map| {
            self.events.fire(&format!("salt/batch/{jid}/{action}"), || data(&state));
        };
        if before != (state.pending.len(), state.active.len()) {
            fire("progress", |state| {
                counts(state).with("iter", Packed::NIL).with("last_progress", state.last_progress)
            });
        }
        if state.halted_reason.is_some() {
            fire("halted", |state| {
                let data = ending(state).with("reason", &state.halted_reason);
                let data = data.with("abandoned_active", &Vec::from_iter(state.active.keys())[..]);
                data.with("abandoned_pending", &Vec::from_iter(&state.pending)[..])
            });
        } else if state.is_over() {
            fire("complete", |state| ending(state).with("total_minions", total(state)));
        }
        Ok(Some(outcome))
    }

    /// For an operator, who also tells a command that drives the run. Gives those at work, if it was under way.
    pub fn stop(&self, jid: &Jid) -> Result<Option<Vec<String>>, Error> {
        if self.state(jid)?.is_none_or(|state| state.is_over()) {
            return Ok(None);
        }
        self.events.fire(&format!("salt/batch/{jid}/stop"), || Map::new().with("jid", jid).with("reason", "stop"));
        let halted = self.change(jid, |state| {
            state.halted_reason = Some("stop".into());
            Vec::from_iter(state.active.keys().cloned())
        });
        Ok(Some(halted?.unwrap_or_default()))
    }

    /// No further batch is sent. Says whether the run was under way.
    pub fn halt(&self, jid: &Jid, reason: &str) -> Result<bool, Error> {
        Ok(self.change(jid, |state| state.halted_reason = Some(reason.into()))?.is_some())
    }

    pub fn take_notice(&self, notice: Notice) {
        let outcome = match &notice {
            Notice::Stop(jid, reason) => self.halt(jid, reason).map(drop),
            // The command lists it too, but may have raced with us for the index.
            Notice::Written(jid) => self.files.lock().set_listed(jid, true),
            Notice::State(jid, state) => {
                let files = self.files.lock();
                match files.read(jid) {
                    Ok(Some(known)) if known.is_left_to_master() || known.halted_reason.is_some() => Ok(()),
                    _ => files.write(jid, state),
                }
            }
        };
        if let Err(error) = outcome {
            error!("The state of a batch run is out of date: {error}");
        }
    }
}

/// What `batch.status` gives.
pub fn summary(state: &BatchState) -> Map {
    let settings = ["batch_size", "driver", "created"];
    let summary = settings.iter().fold(counts(state), |summary, name| summary.with(name, state.setting(name)));
    let summary = summary.with("halted", state.halted_reason.is_some()).with("halted_reason", &state.halted_reason);
    summary.with("last_progress", state.last_progress).with("age_seconds", now() - state.last_progress)
}

pub fn now() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

fn outline(state: &BatchState) -> Map {
    let settings = ["jid", "fun", "tgt", "tgt_type", "user"];
    let outline = settings.iter().fold(Map::new(), |outline, name| outline.with(name, state.setting(name)));
    outline.with("completed", state.done.len() as u64).with("failed", state.failed.len() as u64)
}

fn counts(state: &BatchState) -> Map {
    let counts = outline(state).with("total", total(state));
    counts.with("active", state.active.len() as u64).with("pending", state.pending.len() as u64)
}

fn ending(state: &BatchState) -> Map {
    outline(state).with("duration", state.setting("created").float().map_or(0.0, |created| now() - created))
}

fn total(state: &BatchState) -> u64 {
    state.setting("all_minions").items().count() as u64
}
