//! Copies of jobs and returns for `master_job_cache`. The cache on disk is kept as well.

use std::time::Duration;

use super::Jobs;
use crate::exec::outbox::Room;
use crate::model::MinionId;
use crate::model::pack::{Map, Pack};

/// A returner that is further behind is not waited for.
const TIMEOUT: Duration = Duration::from_secs(10);

impl Jobs {
    pub fn has_returner(&self) -> bool {
        self.config.python.as_ref().is_some_and(|python| python.job_cache.is_some())
    }

    /// Blocks until the returner has what was copied so far. Salt's own `salt` looks for its job there at once.
    pub fn await_returner(&self) {
        if self.has_returner() {
            self.outbox.flush(TIMEOUT);
        }
    }

    pub(super) fn copy_job(&self, load: impl Pack, minions: &[MinionId]) {
        self.copy("job", || Map::new().with("load", load).with("minions", minions));
    }

    pub(super) fn copy_return(&self, load: impl FnOnce() -> Map) {
        self.copy("job_return", load);
    }

    fn copy(&self, kind: &'static str, record: impl FnOnce() -> Map) {
        if self.has_returner() {
            self.outbox.post(kind, record().finish(), Room::of(&self.config));
        }
    }
}
