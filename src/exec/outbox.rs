//! What waits for a returner, so that one which is slow or down holds up no minion.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::util::metrics::LIMIT_HITS;

/// What a record costs beside its own bytes.
const OVERHEAD_BYTES: usize = 96;

/// A queue, limited in bytes, between the daemon and a returner.
#[derive(Default)]
pub struct Outbox {
    queue: Mutex<Queue>,
    has_changed: Condvar,
}

#[derive(Default)]
struct Queue {
    /// A record stays until its delivery has ended.
    records: VecDeque<Arc<Record>>,
    bytes: usize,
    delivered: u64,
    dropped: u64,
    is_urgent: bool,
}

/// One item that waits in an [`Outbox`].
pub struct Record {
    /// The kind of call that delivers it.
    pub kind: &'static str,
    pub packed: Vec<u8>,
    posted: Instant,
}

impl Outbox {
    /// Never waits. A record for which there is no room is dropped, and counted.
    pub fn post(&self, kind: &'static str, packed: Vec<u8>, limit_bytes: usize) {
        let mut queue = self.queue.lock();
        let bytes = packed.len() + OVERHEAD_BYTES;
        if queue.bytes + bytes > limit_bytes && !queue.records.is_empty() {
            LIMIT_HITS.count("returner_backlog_bytes");
            (queue.dropped, queue.is_urgent) = (queue.dropped + 1, true);
        } else {
            queue.bytes += bytes;
            queue.records.push_back(Arc::new(Record { kind, packed, posted: Instant::now() }));
        }
        self.has_changed.notify_all();
    }

    /// Waits for what has been posted so far, until the oldest record is `time_limit` old. Gives how many are left.
    pub fn flush(&self, time_limit: Duration) -> usize {
        let mut queue = self.queue.lock();
        let goal = queue.delivered + queue.records.len() as u64;
        queue.is_urgent |= !queue.records.is_empty();
        self.has_changed.notify_all();
        if let Some(deadline) = queue.records.front().map(|oldest| oldest.posted + time_limit) {
            self.has_changed.wait_while_until(&mut queue, |queue| queue.delivered < goal, deadline);
        }
        goal.saturating_sub(queue.delivered) as usize
    }

    /// As `flush`, for the daemon's end: `time_limit` counts from now.
    pub fn drain(&self, time_limit: Duration) -> usize {
        let age = self.queue.lock().records.front().map(|oldest| oldest.posted.elapsed());
        self.flush(age.unwrap_or_default() + time_limit)
    }

    /// The next `count` records, or fewer once the first has waited for `time_limit`. Gives none after `timeout`.
    pub fn next(&self, count: usize, time_limit: Duration, timeout: Duration) -> Vec<Arc<Record>> {
        let is_due = |queue: &Queue| {
            let is_late = |oldest: &Arc<Record>| queue.is_urgent || oldest.posted.elapsed() >= time_limit;
            queue.records.len() >= count || queue.records.front().is_some_and(is_late)
        };
        let mut queue = self.queue.lock();
        self.has_changed.wait_while_for(&mut queue, |queue| !is_due(queue), timeout);
        queue.records.iter().take(if is_due(&queue) { count } else { 0 }).cloned().collect()
    }

    /// Removes the records that `next` gave. Gives how many were dropped since the last time.
    pub fn finish(&self, count: usize) -> u64 {
        let mut queue = self.queue.lock();
        let bytes: usize = queue.records.drain(..count).map(|record| record.packed.len() + OVERHEAD_BYTES).sum();
        (queue.bytes, queue.delivered) = (queue.bytes - bytes, queue.delivered + count as u64);
        if queue.records.is_empty() {
            queue.is_urgent = false;
            queue.records.shrink_to(64);
        }
        self.has_changed.notify_all();
        std::mem::take(&mut queue.dropped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_waits_until_it_is_full_or_the_outbox_is() {
        let outbox = Outbox::default();
        let limit = 2 * (OVERHEAD_BYTES + 1);
        let next =
            |count| outbox.next(count, Duration::MAX, Duration::ZERO).iter().map(|it| it.packed[0]).collect::<Vec<_>>();
        (1..=2).for_each(|number| outbox.post("events", vec![number], limit));
        assert_eq!((next(3), next(2)), (vec![], vec![1, 2]));
        outbox.post("events", vec![3], limit);
        assert_eq!(next(3), [1, 2]);
        assert_eq!((outbox.flush(Duration::ZERO), outbox.finish(2), outbox.flush(Duration::ZERO)), (2, 1, 0));
    }
}
