//! Whose turn it is, in every kind of batch run and in a rollout. Times are seconds since 1970.
//!
//! In Salt 3007: `salt.cli.batch.Batch.run`.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::time::Time;

/// How many minions of a batch run work at once.
#[derive(Clone, Copy)]
pub enum Size {
    Count(usize),
    Percent(f64),
}

/// The minions that wait and that are at work. As in Salt, each one that finishes makes room for the next.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Batch {
    pub pending: VecDeque<String>,
    pub active: BTreeSet<String>,
    /// When each place that was given up may be taken again.
    pub resting: Vec<f64>,
    pub places: usize,
    /// How long a place stays empty.
    pub rest: f64,
    /// No place is taken again until all are free, so that one wave's failures are known before the next begins.
    pub in_waves: bool,
    /// So many make up the first wave, in which no failure is allowed. It is 0 once the next has begun.
    pub canaries: usize,
    pub started: usize,
    pub failures: u64,
    /// More failures than this stop it.
    pub allowed_failures: Option<u64>,
}

impl Size {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let size = match text.contains('%') {
            true => text.trim_matches('%').parse().ok().filter(|share| *share > 0.0).map(Size::Percent),
            false => text.parse().ok().filter(|count| *count > 0).map(Size::Count),
        };
        size.ok_or("it must be a number or a percentage above zero, such as 3 or 10%")
    }
}

impl Batch {
    /// With `failhard`, the first failure stops it.
    pub fn new(minions: Vec<String>, size: Size, rest: Duration, failhard: bool) -> Self {
        let pending = VecDeque::from_iter(BTreeSet::from_iter(minions));
        let places = match size {
            Size::Count(count) => count,
            Size::Percent(share) => ((share / 100.0 * pending.len() as f64) as usize).max(1),
        };
        Batch { pending, places, rest: rest.as_secs_f64(), allowed_failures: failhard.then_some(0), ..Batch::default() }
    }

    pub fn is_done(&self) -> bool {
        self.pending.is_empty() && self.active.is_empty()
    }

    /// By its failures.
    pub fn is_stopped(&self) -> bool {
        let allowed = if self.canaries > 0 { Some(0) } else { self.allowed_failures };
        allowed.is_some_and(|allowed| self.failures > allowed)
    }

    /// Those that are at work, and those that wait for their turn.
    pub fn unfinished(&self) -> Vec<String> {
        Vec::from_iter(BTreeSet::from_iter(self.active.iter().chain(&self.pending).cloned()))
    }

    /// The minions to start now.
    pub fn due(&mut self, now: f64) -> Vec<String> {
        self.resting.retain(|until| *until > now);
        let taken = self.active.len() + self.resting.len();
        if self.is_stopped() || self.in_waves && taken > 0 {
            return Vec::new();
        }
        let room = match self.canaries.saturating_sub(self.started) {
            0 => {
                self.canaries = 0;
                self.places.saturating_sub(taken)
            }
            canaries => canaries,
        };
        let next = Vec::from_iter(self.pending.drain(..room.min(self.pending.len())));
        self.started += next.len();
        self.active.extend(next.iter().cloned());
        next
    }

    /// For one that was due, and was then not sent the job after all.
    pub fn put_back(&mut self, id: &str) {
        if let Some(id) = self.active.take(id) {
            self.pending.push_front(id);
            self.started = self.started.saturating_sub(1);
        }
    }

    /// How long it is until the next place is free, if one is resting.
    pub fn pause(&self, now: f64) -> Option<Duration> {
        self.resting.iter().map(|until| Duration::try_from_secs_f64(until - now).unwrap_or_default()).min()
    }

    pub fn next_opening(&self) -> Option<Instant> {
        self.pause(Time::now().seconds()).map(|pause| Instant::now() + pause)
    }

    /// Says whether it was at work.
    pub fn finished(&mut self, id: &str, has_failed: bool, now: f64) -> bool {
        let was_active = self.active.remove(id);
        if was_active {
            self.resting.push(now + self.rest);
            self.failures += u64::from(has_failed);
        }
        was_active
    }
}

impl std::fmt::Display for Size {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Size::Count(count) => write!(out, "{count}"),
            Size::Percent(share) => write!(out, "{share}%"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rollout() -> Batch {
        let minions = ["a", "b", "c", "d", "e", "f"].map(String::from).into();
        let batch = Batch::new(minions, Size::Count(2), Duration::from_secs(5), false);
        Batch { in_waves: true, canaries: 1, allowed_failures: Some(1), ..batch }
    }

    #[test]
    fn a_wave_waits_for_all_of_the_last_and_for_the_rest() {
        let mut batch = rollout();
        assert_eq!(batch.due(0.0), ["a"]);
        batch.finished("a", false, 1.0);
        assert!(batch.due(5.0).is_empty());
        assert_eq!(batch.due(6.0), ["b", "c"]);
        batch.finished("b", true, 7.0);
        assert!(batch.due(20.0).is_empty() && !batch.is_stopped());
        batch.finished("c", true, 21.0);
        assert!(batch.due(30.0).is_empty() && batch.is_stopped());
    }

    #[test]
    fn a_canary_may_not_fail_even_if_it_was_put_back() {
        let mut batch = rollout();
        batch.due(0.0);
        batch.put_back("a");
        assert_eq!(batch.due(0.0), ["a"]);
        batch.finished("a", true, 1.0);
        assert!(batch.is_stopped());
    }
}
