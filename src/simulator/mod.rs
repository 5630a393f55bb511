//! A simulated fleet, with which to size a master. `docs/sizing.md` says what it models.

mod estate;
mod key;
mod life;
mod line;
mod minion;
mod stages;
mod tally;
mod workload;

use std::net::SocketAddr;
use std::time::Duration;

pub use self::stages::run;
pub use self::tally::Counts;
use crate::host::usage::Usage;

/// The settings of a simulation.
pub struct Plan {
    pub minions: usize,
    /// In the throw-away master's pillar.
    pub sls_files: usize,
    /// Of each minion, packed.
    pub grains_bytes: usize,
    /// What the throw-away master's pillar has beside those files.
    pub pillar_bytes: usize,
    /// Of a highstate's return.
    pub return_bytes: usize,
    /// The request port of a master to use instead.
    pub master: Option<SocketAddr>,
    pub restarts: bool,
    /// How long the fleet stays connected at the end.
    pub linger: Duration,
    /// A stage ends when nothing has happened for this long.
    pub time_limit: Duration,
}

/// The measurements of one stage of a simulation.
pub struct Stage {
    pub name: &'static str,
    pub time: Duration,
    pub counts: Counts,
    /// How many minions should have been served.
    pub expected: usize,
    pub events_lost: usize,
    /// From a job's request to the list of the minions that its target means.
    pub publishing: Option<Duration>,
    /// Of the throw-away master; its CPU time is that of this stage alone.
    pub usage: Option<Usage>,
    /// What the throw-away master's `cachedir` takes at the end.
    pub disk_bytes: Option<u64>,
}

/// What the simulation tells as it goes.
pub enum News<'n> {
    Progress {
        doing: &'n str,
        done: usize,
        all: usize,
    },
    /// The glob of the minions whose keys will be left on a given master.
    Visiting(&'n str),
    /// The glob of the minions whose keys are pending.
    Pending(&'n str),
    Ended(Stage),
}

impl Stage {
    pub fn has_passed(&self) -> bool {
        self.counts.served == self.expected && self.events_lost == 0 && self.counts.faults.is_empty()
    }

    pub fn ping_p99(&self) -> Option<Duration> {
        let mut pings = self.counts.pings.clone();
        pings.sort();
        pings.get((pings.len() * 99).div_ceil(100).checked_sub(1)?).copied()
    }
}
