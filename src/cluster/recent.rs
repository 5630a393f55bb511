//! What a node has lately seen go into the database. A standby that takes over may lack the last of it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Far more than a sound standby lags behind.
const KEPT_FOR: Duration = Duration::from_secs(600);
const MOST_ITEMS: usize = 20_000;

/// Items with the numbers of their records, in the order of those.
pub struct Recent<T> {
    items: VecDeque<(i64, Instant, T)>,
}

impl<T> Recent<T> {
    pub fn new() -> Self {
        Recent { items: VecDeque::new() }
    }

    pub fn add(&mut self, seq: i64, item: T) {
        if self.items.len() == MOST_ITEMS {
            self.items.pop_front();
        }
        self.items.push_back((seq, Instant::now(), item));
    }

    /// Only for a node that has its connection: it may take hours until a standby is promoted.
    pub fn forget_old(&mut self) {
        while self.items.pop_front_if(|(_, time, _)| time.elapsed() > KEPT_FOR).is_some() {}
    }

    pub fn last_seq(&self) -> Option<i64> {
        self.items.back().map(|(seq, ..)| *seq)
    }

    pub fn after(&self, seq: i64) -> impl DoubleEndedIterator<Item = &T> {
        self.items.iter().filter(move |(own, ..)| *own > seq).map(|(.., item)| item)
    }

    pub fn forget_after(&mut self, seq: i64) {
        self.items.retain(|(own, ..)| *own <= seq);
    }
}
