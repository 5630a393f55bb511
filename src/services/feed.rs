//! One stream of items for many readers, each with a backlog limited in bytes.
//! Readers share the items, so the limit also bounds all backlogs together.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

/// What an item costs beside its own bytes.
const OVERHEAD_BYTES: usize = 64;

type Readers<T> = Mutex<HashMap<u64, Arc<Backlog<T>>>>;

pub struct Feed<T: ?Sized> {
    backlog_bytes: usize,
    readers: Arc<Readers<T>>,
    next_number: AtomicU64,
}

pub struct Reader<T: ?Sized> {
    number: u64,
    backlog: Arc<Backlog<T>>,
    readers: Arc<Readers<T>>,
}

struct Backlog<T: ?Sized> {
    /// `None` once it has overflowed.
    waiting: Mutex<Option<Waiting<T>>>,
    changed: Notify,
}

struct Waiting<T: ?Sized> {
    items: VecDeque<(Arc<T>, usize)>,
    bytes: usize,
}

impl<T: ?Sized> Feed<T> {
    pub fn new(backlog_bytes: usize) -> Self {
        Feed { backlog_bytes, readers: Arc::default(), next_number: AtomicU64::new(0) }
    }

    pub fn has_readers(&self) -> bool {
        !self.readers.lock().is_empty()
    }

    /// The reader gets what is sent from now on.
    pub fn reader(&self) -> Reader<T> {
        let waiting = Mutex::new(Some(Waiting { items: VecDeque::new(), bytes: 0 }));
        let backlog = Arc::new(Backlog { waiting, changed: Notify::new() });
        let number = self.next_number.fetch_add(1, Ordering::Relaxed);
        self.readers.lock().insert(number, backlog.clone());
        Reader { number, backlog, readers: self.readers.clone() }
    }

    /// Never waits: a reader that is too far behind is cut off.
    pub fn send(&self, item: &Arc<T>, bytes: usize) {
        let bytes = bytes + OVERHEAD_BYTES;
        for backlog in self.readers.lock().values() {
            match &mut *backlog.waiting.lock() {
                Some(waiting) if waiting.bytes < self.backlog_bytes => {
                    waiting.items.push_back((item.clone(), bytes));
                    waiting.bytes += bytes;
                }
                full => *full = None,
            }
            backlog.changed.notify_one();
        }
    }
}

impl<T: ?Sized> Reader<T> {
    /// `None` once the reader is cut off. Safe to cancel.
    pub async fn next(&mut self) -> Option<Arc<T>> {
        loop {
            if let Some(item) = self.backlog.waiting.lock().as_mut()?.pop() {
                return Some(item);
            }
            self.backlog.changed.notified().await;
        }
    }

    pub async fn cut_off(&mut self) {
        while self.backlog.waiting.lock().is_some() {
            self.backlog.changed.notified().await;
        }
    }
}

impl<T: ?Sized> Waiting<T> {
    fn pop(&mut self) -> Option<Arc<T>> {
        let (item, bytes) = self.items.pop_front()?;
        self.bytes -= bytes;
        if self.items.is_empty() {
            self.items.shrink_to(4);
        }
        Some(item)
    }
}

impl<T: ?Sized> Drop for Reader<T> {
    fn drop(&mut self) {
        self.readers.lock().remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_reader_that_falls_behind_is_cut_off_and_holds_nothing() {
        let feed = Feed::new(1000);
        let (mut quick, mut slow) = (feed.reader(), feed.reader());
        let items: Vec<_> = (0..5).map(Arc::new).collect();
        for item in &items {
            feed.send(item, 400);
            assert_eq!(quick.next().await.as_ref(), Some(item));
        }
        slow.cut_off().await;
        assert_eq!(slow.next().await, None);
        assert!(items.iter().all(|item| Arc::strong_count(item) == 1));
        drop((quick, slow));
        assert!(!feed.has_readers());
    }
}
