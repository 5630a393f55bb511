//! Logs each distinct fault in full once, and from then on only how often it has recurred.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::fault::Kind;
use crate::model::MinionId;
use crate::model::text::shorten;
use crate::store::pillar_errors::Report;
use crate::util::cache::Cache;

const COUNT_ERRORS_EVERY: Duration = Duration::from_secs(60);
/// So that a log which has been rotated comes to hold the details too.
const REPEAT_IN_FULL_EVERY: Duration = Duration::from_secs(24 * 3600);

/// How often each fault has come up, in a cache of bounded size.
pub struct FaultLog(Mutex<Cache<Arc<Mutex<Tally>>>>);

struct Tally {
    count: u64,
    shown: Instant,
    counted: Instant,
}

impl FaultLog {
    pub fn new(limit_bytes: usize) -> Self {
        FaultLog(Mutex::new(Cache::new("error_log", limit_bytes)))
    }

    pub fn note(&self, id: &MinionId, fault: &Report) {
        let is_warning = fault.kind == Kind::Warning.name();
        match self.recurrence(&format!("{:?}", (&fault.environment, &fault.sls, &fault.place, &fault.cause))) {
            Some(1) if is_warning => tracing::warn!("Pillar for {id}: {fault}"),
            Some(1) => tracing::error!("Pillar for {id} failed: {fault}"),
            Some(count) if !is_warning => {
                let place = if fault.place.path.is_some() { fault.place.to_string() } else { shorten(&fault.cause) };
                tracing::error!("Pillar has failed {count} times with the same error, now for {id}: {place}");
            }
            _ => {}
        }
    }

    /// Counts the fault that `key` stands for, and gives the count if it is time for a line. At 1, tell it in full.
    pub fn recurrence(&self, key: &str) -> Option<u64> {
        let now = Instant::now();
        let key = openssl::sha::sha256(key.as_bytes());
        let seen = self.0.lock();
        let Some(tally) = seen.get(&key).filter(|tally| now - tally.lock().shown < REPEAT_IN_FULL_EVERY) else {
            seen.insert(&key, Arc::new(Mutex::new(Tally { count: 1, shown: now, counted: now })), size_of::<Tally>());
            return Some(1);
        };
        drop(seen);
        let mut tally = tally.lock();
        tally.count += 1;
        let is_round = tally.count == 10_u64.pow(tally.count.ilog10());
        (is_round || now - tally.counted >= COUNT_ERRORS_EVERY).then(|| {
            tally.counted = now;
            tally.count
        })
    }
}
