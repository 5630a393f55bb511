//! The thread that writes the history. It has the file open only while runs are coming.

use std::path::Path;
use std::time::{Duration, Instant};

use tracing::{error, warn};

use super::database::{Database, Error};
use super::summary::Summary;
use super::{History, QUEUE_BYTES, State};
use crate::model::time::Time;
use crate::store::disk;
use crate::util::metrics::LIMIT_HITS;

/// Runs are gathered for this long, so that many share a transaction.
const GATHERING_TIME: Duration = Duration::from_millis(500);
const IDLE_TIME: Duration = Duration::from_secs(30);
const SWEEP_PERIOD: Duration = Duration::from_secs(3600);

/// What one turn of the thread is to do.
struct Turn {
    summaries: Vec<Summary>,
    damage: Option<String>,
    /// Somebody is about to read.
    is_awaited: bool,
    oldest: Time,
    max_bytes: u64,
    job_cache_span: Duration,
}

struct Writer<'w> {
    path: &'w Path,
    database: Option<Database>,
    last_sweep: Instant,
    /// The file has been set aside, deleted or replaced.
    has_lost_runs: bool,
    /// When the daemon started or runs were lost, until the file has been told.
    resumed: Option<Time>,
    has_warned_of_size: bool,
}

pub(super) fn write_for_ever(history: &History) {
    let path = &history.path;
    let mut writer = Writer {
        path,
        database: None,
        last_sweep: Instant::now(),
        has_lost_runs: false,
        resumed: Some(Time::now()),
        has_warned_of_size: false,
    };
    let mut existed = path.exists();
    loop {
        let mut state = history.state.lock();
        let is_urgent =
            |state: &State| state.asked > state.done || state.damage.is_some() || state.bytes >= QUEUE_BYTES / 2;
        let is_idle = |state: &mut State| state.queue.is_empty() && !is_urgent(state);
        if history.changed.wait_while_for(&mut state, is_idle, IDLE_TIME).timed_out() {
            writer.database = None;
            if writer.last_sweep.elapsed() < SWEEP_PERIOD && state.fault.is_none() {
                continue;
            }
        }
        history.changed.wait_while_for(&mut state, |state| !is_urgent(state), GATHERING_TIME);
        let asked = state.asked;
        let turn = Turn {
            summaries: std::mem::take(&mut state.queue),
            damage: state.damage.clone(),
            is_awaited: asked > state.done,
            oldest: Time::now().before(state.kept_for),
            max_bytes: state.max_bytes,
            job_cache_span: state.job_cache_span,
        };
        state.bytes = 0;
        history.changed.notify_all();
        drop(state);

        writer.has_lost_runs = existed && !path.exists();
        let outcome = match writer.take(&turn, turn.damage.as_deref()) {
            Err(error) if error.is_damage() => writer.take(&turn, Some(&error.to_string())),
            outcome => outcome,
        };
        existed = path.exists();
        let fault = outcome.err().map(|error| format!("{}: {error}", path.display()));
        let mut state = history.state.lock();
        if let Some(fault) = fault.as_ref().filter(|_| fault != state.fault) {
            error!("The history of state runs is not written until this is mended: {fault}");
        }
        state.is_behind |= writer.has_lost_runs || fault.is_some();
        state.damage.take_if(|_| turn.damage.is_some());
        (state.fault, state.done) = (fault, asked);
        history.changed.notify_all();
    }
}

impl Writer<'_> {
    fn take(&mut self, turn: &Turn, damage: Option<&str>) -> Result<(), Error> {
        if let Some(damage) = damage {
            self.set_aside(damage)?;
        }
        self.has_lost_runs |= self.database.take_if(|database| !database.is_in_place()).is_some();
        self.resumed = self.has_lost_runs.then(Time::now).or(self.resumed);
        if turn.summaries.is_empty() && !self.path.exists() {
            return Ok(());
        }
        // After an error it is opened anew.
        let database = self.database.take().map_or_else(|| Database::open(self.path), Ok)?;
        if let Some(resumed) = self.resumed {
            database.resume_from(resumed.before(turn.job_cache_span))?;
            self.resumed = None;
        }
        database.add(&turn.summaries)?;
        while let Some(is_short_of_room) = database.shrink(turn.oldest, turn.max_bytes)? {
            if is_short_of_room {
                LIMIT_HITS.count("history_bytes");
            }
            if is_short_of_room && !std::mem::replace(&mut self.has_warned_of_size, true) {
                warn!(
                    "The history takes {} bytes, so its oldest runs go early (saltern: history_bytes)",
                    turn.max_bytes
                );
            }
        }
        if turn.is_awaited {
            database.settle()?;
        }
        if self.last_sweep.elapsed() >= SWEEP_PERIOD {
            self.last_sweep = Instant::now();
            database.settle()?;
            database.sweep()?;
        }
        self.database = Some(database);
        Ok(())
    }

    fn set_aside(&mut self, damage: &str) -> Result<(), Error> {
        self.database = None;
        self.has_lost_runs = true;
        let aside = self.path.with_extension("damaged");
        error!(
            "The history of state runs is damaged: {damage}. It is now {}, and is made anew from the job cache",
            aside.display()
        );
        for ending in ["sqlite-wal", "sqlite-shm"] {
            disk::remove(&self.path.with_extension(ending))?;
        }
        Ok(std::fs::rename(self.path, &aside).map_err(disk::Error::to("set aside", self.path))?)
    }
}
