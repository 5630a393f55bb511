//! How much one minion has sent of late. Each byte puts it in debt for a time, by `minion_bytes_per_second`.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::warn;

use crate::model::MinionId;
use crate::util::metrics::LIMIT_HITS;

const SLOWED_PAST: Duration = Duration::from_secs(16);
const REFUSED_PAST: Duration = Duration::from_secs(32);
/// A minion repeats a return that is not answered in 5 s.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const WARNING_PERIOD: Duration = Duration::from_secs(60);
/// What a request costs beside its own bytes.
const OVERHEAD_BYTES: usize = 1024;

/// Each has an account of its own, so that a runaway beacon does not cost a minion its returns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    Events,
    Returns,
    Mine,
}

/// The refusal of a minion that has sent more than its share.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it sends {} too fast (saltern: minion_bytes_per_second)", .0.name())]
pub struct TooFast(Stream);

/// One minion's use of its allowance, and its requests under way.
#[derive(Default)]
pub struct Pace {
    accounts: Mutex<Accounts>,
    under_way: AtomicUsize,
}

#[derive(Default)]
struct Accounts {
    /// By [`Stream`].
    paid_off: [Option<Instant>; 3],
    last_warning: Option<(Stream, Instant)>,
}

impl Stream {
    fn name(self) -> &'static str {
        ["events", "returns", "mine data"][self as usize]
    }
}

impl Pace {
    /// How many are under way with this one.
    pub fn begin_request(&self) -> usize {
        self.under_way.fetch_add(1, Relaxed) + 1
    }

    pub fn end_request(&self) {
        self.under_way.fetch_sub(1, Relaxed);
    }

    /// None costs more than a pause pays off, so a minion that waits for its replies is never refused here.
    pub fn charge_request(&self, stream: Stream, bytes: usize, rate: usize) -> Result<(), TooFast> {
        // Events are charged as they are fired, since a batch may grow on its way to the bus.
        let bytes = OVERHEAD_BYTES + if stream == Stream::Events { 0 } else { bytes };
        self.charge(stream, cost(bytes, rate).min(LONGEST_PAUSE), Instant::now())
    }

    pub fn charge_event(&self, bytes: usize, rate: usize) -> Result<(), TooFast> {
        self.charge(Stream::Events, cost(bytes, rate), Instant::now())
    }

    /// How long to hold back a reply.
    pub fn pause(&self, stream: Stream, id: &MinionId) -> Duration {
        let mut accounts = self.accounts.lock();
        let now = Instant::now();
        let pause = accounts.pause(stream, now);
        if !pause.is_zero() {
            LIMIT_HITS.count("minion_bytes_per_second");
            if accounts.last_warning.is_none_or(|(about, time)| about != stream || now - time > WARNING_PERIOD) {
                accounts.last_warning = Some((stream, now));
                drop(accounts);
                warn!("Slowing {id}: {}", TooFast(stream));
            }
        }
        pause
    }

    fn charge(&self, stream: Stream, cost: Duration, now: Instant) -> Result<(), TooFast> {
        let mut accounts = self.accounts.lock();
        let debt = accounts.debt(stream, now) + cost;
        if debt > REFUSED_PAST {
            LIMIT_HITS.count("minion_bytes_per_second");
            return Err(TooFast(stream));
        }
        accounts.paid_off[stream as usize] = Some(now + debt);
        Ok(())
    }
}

impl Accounts {
    fn debt(&self, stream: Stream, now: Instant) -> Duration {
        self.paid_off[stream as usize].map_or(Duration::ZERO, |time| time.saturating_duration_since(now))
    }

    fn pause(&self, stream: Stream, now: Instant) -> Duration {
        self.debt(stream, now).saturating_sub(SLOWED_PAST).min(LONGEST_PAUSE)
    }
}

fn cost(bytes: usize, rate: usize) -> Duration {
    Duration::from_secs_f64(bytes as f64 / rate as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_minion_that_does_not_wait_is_refused_and_only_what_it_floods() {
        let pace = Pace::default();
        let mut now = Instant::now();
        for _ in 0..1000 {
            assert_eq!(pace.charge(Stream::Returns, LONGEST_PAUSE, now), Ok(()));
            now += pace.accounts.lock().pause(Stream::Returns, now);
        }
        let taken = (0..1000).filter(|_| pace.charge(Stream::Events, Duration::from_secs(1), now).is_ok());
        assert_eq!(taken.count(), 32);
        assert_eq!(pace.charge(Stream::Returns, LONGEST_PAUSE, now), Ok(()));
        assert_eq!(pace.charge(Stream::Events, LONGEST_PAUSE, now + LONGEST_PAUSE), Ok(()));
    }
}
