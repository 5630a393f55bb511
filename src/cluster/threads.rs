//! What the threads of all streams have in common.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::database::{DatabaseError, Identity};
use super::facts::NodeFacts;
use super::file_copy::FileCopy;
use super::runtime;
use crate::config::Config;
use crate::model::budget::{self, STACK_BYTES};
use crate::store::replication::{ClusterClient, Stored, Stream};

/// The time between attempts to connect.
pub const RETRY_PERIOD: Duration = Duration::from_millis(500);

/// What they start from.
pub struct Setup {
    pub config: Arc<Config>,
    pub client: Arc<ClusterClient>,
    pub identity: Identity,
    pub files: FileCopy,
    /// Only the daemon has one.
    pub follower: Option<Box<dyn Follower>>,
}

/// The daemon's side. These threads call it, so it must not wait for anything that waits for the cluster.
pub trait Follower: Send + Sync {
    /// The files have the record by now. `is_live` is false for what happened before the daemon started, or before a restore.
    fn take(&self, stored: &Stored, is_live: bool);
    /// What `master status` shows of this node.
    fn facts(&self) -> NodeFacts;
    fn config(&self) -> Arc<Config>;
}

/// For work that recurs.
pub struct Timer {
    due: Instant,
    period: Duration,
}

/// Has `run` work on `state` for ever. A panic counts as an outage.
pub fn start_thread<S: Send + 'static>(
    stream: Stream,
    mut state: S,
    run: impl AsyncFn(&mut S) + Send + 'static,
    note_outage: fn(&mut S, &DatabaseError),
) -> Result<(), String> {
    let runtime = runtime()?;
    let work = move || {
        while let Err(fault) = budget::catch(|| runtime.block_on(run(&mut state))) {
            note_outage(&mut state, &DatabaseError::Unavailable(fault.to_string()));
            std::thread::sleep(RETRY_PERIOD);
        }
    };
    let thread = std::thread::Builder::new().name(format!("store_{}", stream.name())).stack_size(STACK_BYTES);
    thread.spawn(work).map(drop).map_err(|error| format!("cannot start a thread: {error}"))
}

impl Timer {
    pub fn due_now(period: Duration) -> Self {
        Timer { due: Instant::now(), period }
    }

    pub fn due_after(period: Duration) -> Self {
        Timer { due: Instant::now() + period, period }
    }

    /// Says whether it is due, and if so starts the next period.
    pub fn fire(&mut self) -> bool {
        let now = Instant::now();
        let is_due = now >= self.due;
        if is_due {
            self.due = now + self.period;
        }
        is_due
    }
}
