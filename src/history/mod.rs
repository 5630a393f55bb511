//! A summary of every state run, in SQLite. Returns only add to a queue, and one thread writes.
//!
//! The job cache is the source, and this only a longer memory of it. So whatever goes wrong here ends in *catching up*:
//! reading from the job cache the runs that the file lacks.

mod database;
mod encoding;
mod reading;
mod summary;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

pub use self::database::Error;
pub use self::encoding::milliseconds;
pub use self::reading::{Onset, Reader, Run, Served, StateName};
pub use self::summary::{BLOCKED, Call, Outcome, Summary};
use crate::config::Config;
use crate::model::time::Time;

/// About 150 highstates.
const QUEUE_BYTES: usize = 8 << 20;
/// How long a return waits for room in the queue, if the job cache will not have it either.
const ROOM_TIME: Duration = Duration::from_secs(2);

/// The daemon's way to the history.
pub struct History {
    path: PathBuf,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    queue: Vec<Summary>,
    bytes: usize,
    /// A reader waits until `done` has reached what it has made `asked`.
    asked: u64,
    done: u64,
    is_behind: bool,
    is_catching_up: bool,
    /// What a reader has found wrong with the file.
    damage: Option<String>,
    /// Why the last write failed, if it did.
    fault: Option<String>,
    kept_for: Duration,
    max_bytes: u64,
    /// How far back catching up can go.
    job_cache_span: Duration,
}

/// Where a summary comes from, which decides what happens while the queue is full.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// A return that is in the job cache. It is left for catching up.
    Stored,
    /// Any other return. It waits for a moment.
    Unstored,
    /// Catching up, which waits.
    JobCache,
}

impl History {
    /// It starts out behind, since Salt or a crash may have left runs in the job cache.
    pub fn start(config: &Config) -> std::io::Result<Arc<History>> {
        let state = State { is_behind: true, ..State::default() }.into();
        let history = Arc::new(History { path: file_in(&config.cachedir), state, changed: Condvar::new() });
        history.configure(config);
        let own = history.clone();
        std::thread::Builder::new().name("history".into()).spawn(move || writer::write_for_ever(&own))?;
        Ok(history)
    }

    pub fn configure(&self, config: &Config) {
        let mut state = self.state.lock();
        state.kept_for = Duration::from_secs(86_400 * config.limits.history_days as u64);
        state.max_bytes = config.limits.history_bytes as u64;
        state.job_cache_span = match config.keep_jobs_seconds {
            _ if !config.job_cache => Duration::ZERO,
            Duration::ZERO => state.kept_for,
            span => span,
        };
    }

    /// No run before this is kept.
    pub fn oldest(&self) -> Time {
        Time::now().before(self.state.lock().kept_for)
    }

    pub fn add(&self, summary: Summary, origin: Origin) {
        let mut state = self.state.lock();
        let is_full = |state: &mut State| state.bytes >= QUEUE_BYTES / if origin == Origin::JobCache { 2 } else { 1 };
        match origin {
            Origin::Stored => {}
            Origin::Unstored => _ = self.changed.wait_while_for(&mut state, is_full, ROOM_TIME),
            Origin::JobCache => self.changed.wait_while(&mut state, is_full),
        }
        if is_full(&mut state) {
            state.is_behind = true;
            if origin == Origin::Unstored {
                tracing::warn!(
                    "The history lacks the run of {} for job {}: its disk is too slow",
                    summary.minion,
                    summary.jid
                );
            }
            return;
        }
        state.bytes += summary.bytes();
        state.queue.push(summary);
        if state.queue.len() == 1 || state.bytes >= QUEUE_BYTES / 2 {
            self.changed.notify_all();
        }
    }

    /// Calls `read_job_cache` if the history is behind. That is to [`add`](Self::add) what the file lacks.
    pub fn catch_up(&self, read_job_cache: impl FnOnce() -> Result<(), String>) -> Result<(), String> {
        {
            let mut state = self.state.lock();
            if !state.is_behind || state.is_catching_up || state.damage.is_some() {
                return Ok(());
            }
            (state.is_behind, state.is_catching_up) = (false, true);
        }
        let outcome = read_job_cache();
        let mut state = self.state.lock();
        state.is_catching_up = false;
        state.is_behind |= outcome.is_err();
        self.changed.notify_all();
        outcome
    }

    /// Whether the last write went wrong. Catching up is of no use then.
    pub fn has_fault(&self) -> bool {
        self.state.lock().fault.is_some()
    }

    /// Waits until the file has all runs so far. Otherwise it says why it may not.
    pub fn flush(&self, patience: Duration) -> Result<(), String> {
        let deadline = Instant::now() + patience;
        let mut state = self.state.lock();
        loop {
            let is_behind = |state: &mut State| (state.is_behind || state.is_catching_up) && state.fault.is_none();
            self.changed.wait_while_until(&mut state, is_behind, deadline);
            state.asked += 1;
            let asked = state.asked;
            self.changed.notify_all();
            let is_late = self.changed.wait_while_until(&mut state, |state| state.done < asked, deadline).timed_out();
            match state.fault.clone() {
                Some(fault) => {
                    return Err(format!("the latest runs are missing, since the history cannot be written: {fault}"));
                }
                None if !is_late && !is_behind(&mut state) => return Ok(()),
                None if Instant::now() >= deadline => {
                    return Err("runs may be missing, since the history is still catching up with the job cache".into());
                }
                None => {}
            }
        }
    }

    /// For when the daemon stops. What is not written in time is caught up on at the next start.
    pub fn finish(&self) {
        let mut state = self.state.lock();
        state.asked += 1;
        let asked = state.asked;
        self.changed.notify_all();
        self.changed.wait_while_for(&mut state, |state| state.done < asked, ROOM_TIME);
    }

    /// For a reader. If the error shows damage, the file is set aside, and this says so.
    pub fn take_error(&self, error: &Error) -> bool {
        if error.is_damage() {
            self.state.lock().damage = Some(error.to_string());
            self.changed.notify_all();
        }
        error.is_damage()
    }
}

pub fn file_in(cachedir: &Path) -> PathBuf {
    cachedir.join("saltern/history/runs.sqlite")
}
