//! What waits for a returner, so that one which is slow or down holds up no minion.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tracing::error;

use crate::config::Config;
use crate::util::metrics::LIMIT_HITS;
use crate::util::spill::{Parked, Spill};

/// What a record costs beside its own bytes.
const OVERHEAD_BYTES: usize = 96;
/// Records go to disk once those in memory take this fraction of `returner_backlog_bytes`.
const MEMORY_DIVISOR: usize = 16;
/// A batch ends early once it has this much, since it is in memory as a whole.
const BATCH_BYTES: usize = 4 << 20;

/// A queue between the daemon and a returner. Its start is in memory, and the rest on disk.
pub struct Outbox {
    spill: Spill,
    queue: Mutex<Queue>,
    has_changed: Condvar,
}

/// The limits of an [`Outbox`].
#[derive(Clone, Copy)]
pub struct Room {
    memory_bytes: usize,
    disk_bytes: usize,
}

#[derive(Default)]
struct Queue {
    /// A record stays until its delivery has ended.
    records: VecDeque<Arc<Waiting>>,
    /// In memory.
    bytes: usize,
    delivered: u64,
    dropped: u64,
    is_urgent: bool,
}

/// Records of one kind that are delivered together.
pub struct Batch {
    /// The kind of call that delivers them.
    pub kind: &'static str,
    pub records: Vec<Vec<u8>>,
    /// With those that could not be read back.
    taken: usize,
}

struct Waiting {
    kind: &'static str,
    packed: Parked,
    posted: Instant,
}

impl Room {
    pub fn of(config: &Config) -> Self {
        Room { memory_bytes: config.limits.returner_backlog_bytes, disk_bytes: config.limits.spill_bytes }
    }
}

impl Outbox {
    /// `option` is the one that names its returner.
    pub fn new(option: &'static str, config: &Config) -> Self {
        let spill = Spill::new(option, config.cachedir.join("saltern"));
        Outbox { spill, queue: Mutex::default(), has_changed: Condvar::new() }
    }

    /// May wait for the disk, but never for the returner. A record for which there is no room is dropped, and counted.
    pub fn post(&self, kind: &'static str, packed: Vec<u8>, room: Room) {
        let is_for_disk = self.queue.lock().bytes > room.memory_bytes / MEMORY_DIVISOR;
        let packed = if is_for_disk { self.spill.park(packed, room.disk_bytes) } else { Parked::InMemory(packed) };
        let bytes = packed.bytes_in_memory() + OVERHEAD_BYTES;
        let mut queue = self.queue.lock();
        // No batch is worth waiting for once it has reached the disk.
        queue.is_urgent |= is_for_disk;
        if queue.bytes + bytes > room.memory_bytes && !queue.records.is_empty() {
            LIMIT_HITS.count("returner_backlog_bytes");
            (queue.dropped, queue.is_urgent) = (queue.dropped + 1, true);
        } else {
            queue.bytes += bytes;
            queue.records.push_back(Arc::new(Waiting { kind, packed, posted: Instant::now() }));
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
    pub fn next(&self, count: usize, time_limit: Duration, timeout: Duration) -> Option<Batch> {
        let is_due = |queue: &Queue| {
            let is_late = |oldest: &Arc<Waiting>| queue.is_urgent || oldest.posted.elapsed() >= time_limit;
            queue.records.len() >= count || queue.records.front().is_some_and(is_late)
        };
        let mut queue = self.queue.lock();
        self.has_changed.wait_while_for(&mut queue, |queue| !is_due(queue), timeout);
        let due: Vec<_> = queue.records.iter().take(if is_due(&queue) { count } else { 0 }).cloned().collect();
        drop(queue);
        let mut batch = Batch { kind: due.first()?.kind, records: Vec::new(), taken: 0 };
        let mut bytes = 0;
        for record in due {
            batch.taken += 1;
            match record.packed.clone().into_bytes() {
                Ok(packed) => {
                    bytes += packed.len();
                    batch.records.push(packed);
                }
                Err(error) => error!("A returner loses a record that cannot be read back from disk: {error}"),
            }
            if bytes >= BATCH_BYTES {
                break;
            }
        }
        Some(batch)
    }

    /// Removes the records that `next` gave. Gives how many were dropped since the last time.
    pub fn finish(&self, batch: Batch) -> u64 {
        let count = batch.taken;
        let mut queue = self.queue.lock();
        // They are dropped after the lock, since that may close a file.
        let finished: Vec<_> = queue.records.drain(..count).collect();
        let bytes: usize = finished.iter().map(|record| record.packed.bytes_in_memory() + OVERHEAD_BYTES).sum();
        (queue.bytes, queue.delivered) = (queue.bytes - bytes, queue.delivered + count as u64);
        if queue.records.is_empty() {
            queue.is_urgent = false;
            queue.records.shrink_to(64);
        }
        self.has_changed.notify_all();
        let dropped = std::mem::take(&mut queue.dropped);
        drop(queue);
        dropped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outbox(name: &'static str, directory: &tempfile::TempDir) -> Outbox {
        Outbox {
            spill: Spill::new(name, directory.path().into()),
            queue: Mutex::default(),
            has_changed: Condvar::new(),
        }
    }

    #[test]
    fn a_batch_waits_until_it_is_full_or_the_outbox_is() {
        let directory = tempfile::tempdir().unwrap();
        let outbox = outbox("a test of batches", &directory);
        let next = |count| outbox.next(count, Duration::MAX, Duration::ZERO);
        (1..=2).for_each(|number| outbox.post("events", vec![number], Room { memory_bytes: 1 << 20, disk_bytes: 0 }));
        assert!(next(3).is_none());
        assert_eq!(next(2).unwrap().records, [[1], [2]]);
        outbox.post("events", vec![3], Room { memory_bytes: 2 * (OVERHEAD_BYTES + 1), disk_bytes: 0 });
        let batch = next(3).unwrap();
        assert_eq!(batch.records, [[1], [2]]);
        assert_eq!((outbox.flush(Duration::ZERO), outbox.finish(batch), outbox.flush(Duration::ZERO)), (2, 1, 0));
    }

    #[test]
    fn a_slow_returner_gets_far_more_than_fits_in_memory() {
        let directory = tempfile::tempdir().unwrap();
        let outbox = outbox("a test of slow returners", &directory);
        let room = Room { memory_bytes: 1 << 20, disk_bytes: 1 << 30 };
        (0..100).for_each(|number| outbox.post("events", vec![number; 100_000], room));
        let mut delivered = Vec::new();
        while let Some(batch) = outbox.next(1000, Duration::MAX, Duration::ZERO) {
            assert!(batch.records.len() < 50);
            delivered.extend(batch.records.iter().map(|record| record[99_999]));
            assert_eq!(outbox.finish(batch), 0);
        }
        assert_eq!(delivered, Vec::from_iter(0..100));
    }
}
