//! What the simulated minions have done and met in the current stage.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;

/// Faults of further kinds are counted together.
const KINDS_OF_FAULT: usize = 8;

/// The counts that all simulated minions add to.
#[derive(Default)]
pub struct Tally(Mutex<Counts>);

/// What happened in one stage.
#[derive(Default)]
pub struct Counts {
    /// Minions that have done what the stage asks.
    pub served: usize,
    /// Minions that met a fault, after which they stay away.
    pub failed: usize,
    pub sign_ins: usize,
    /// Sign-ins that were told to wait for the key to be accepted.
    pub kept_waiting: usize,
    pub timeouts: usize,
    /// Start events and returns that came out on the master's event bus.
    pub events: usize,
    pub pings: Vec<Duration>,
    pub faults: BTreeMap<String, usize>,
}

/// Something that a simulated minion found wrong.
pub struct Fault(pub String);

impl<E: ToString> From<E> for Fault {
    fn from(cause: E) -> Self {
        Fault(cause.to_string())
    }
}

impl Tally {
    pub fn note<T>(&self, change: impl FnOnce(&mut Counts) -> T) -> T {
        change(&mut self.0.lock())
    }

    pub fn note_fault(&self, Fault(cause): Fault) {
        let faults = &mut self.0.lock().faults;
        let has_room = faults.len() < KINDS_OF_FAULT || faults.contains_key(&cause);
        *faults.entry(if has_room { cause } else { "other faults".into() }).or_default() += 1;
    }
}
