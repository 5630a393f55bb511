//! Whose turn it is in a batch run. Each minion that finishes makes room for the next.
//!
//! In Salt 3007: `salt.cli.batch.Batch.run`.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

/// How many minions of a batch run work at once.
#[derive(Clone, Copy)]
pub enum Size {
    Count(usize),
    Percent(f64),
}

/// The minions of a batch run that wait and that are at work.
pub struct Batch {
    waiting: BTreeSet<String>,
    active: BTreeSet<String>,
    /// When each place that was given up may be taken again.
    resting: VecDeque<Instant>,
    places: usize,
    rest: Duration,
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
    pub fn new(minions: Vec<String>, size: Size, rest: Duration) -> Self {
        let waiting = BTreeSet::from_iter(minions);
        let places = match size {
            Size::Count(count) => count,
            Size::Percent(share) => ((share / 100.0 * waiting.len() as f64) as usize).max(1),
        };
        Batch { waiting, active: BTreeSet::new(), resting: VecDeque::new(), places, rest }
    }

    pub fn is_done(&self) -> bool {
        self.waiting.is_empty() && self.active.is_empty()
    }

    /// Those that are at work, and those that wait for their turn.
    pub fn unfinished(&self) -> Vec<String> {
        self.active.union(&self.waiting).cloned().collect()
    }

    /// The minions to start now.
    pub fn due(&mut self, now: Instant) -> Vec<String> {
        self.resting.retain(|until| *until > now);
        let room = self.places - self.active.len() - self.resting.len();
        let next: Vec<_> = std::iter::from_fn(|| self.waiting.pop_first()).take(room).collect();
        self.active.extend(next.iter().cloned());
        next
    }

    pub fn next_opening(&self) -> Option<Instant> {
        self.resting.front().copied()
    }

    pub fn finished(&mut self, id: &str, now: Instant) {
        if self.active.remove(id) {
            self.resting.push_back(now + self.rest);
        }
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
