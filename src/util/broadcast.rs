//! One stream of items for many readers, with a backlog limited in bytes.
//! Readers share the backlog and keep only their place in it, so those that never read cost no more than one does.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

/// What an item costs beside its own bytes.
const OVERHEAD_BYTES: usize = 64;

/// The sending end.
pub struct Broadcast<T: ?Sized> {
    backlog_bytes: usize,
    shared: Arc<Shared<T>>,
}

/// One reader's place in the stream.
pub struct Reader<T: ?Sized> {
    /// The number of its next item. It is cut off once that has left the backlog.
    place: u64,
    shared: Arc<Shared<T>>,
}

struct Shared<T: ?Sized> {
    backlog: Mutex<Backlog<T>>,
    has_grown: Notify,
    has_overflowed: Notify,
}

struct Backlog<T: ?Sized> {
    entries: VecDeque<Entry<T>>,
    /// The number of the first entry.
    first: u64,
    bytes: usize,
    readers: usize,
}

struct Entry<T: ?Sized> {
    item: Arc<T>,
    bytes: usize,
    /// Readers that have yet to take it.
    owed: usize,
}

impl<T: ?Sized> Broadcast<T> {
    pub fn new(backlog_bytes: usize) -> Self {
        let backlog = Mutex::new(Backlog { entries: VecDeque::new(), first: 0, bytes: 0, readers: 0 });
        let shared = Shared { backlog, has_grown: Notify::new(), has_overflowed: Notify::new() };
        Broadcast { backlog_bytes, shared: Arc::new(shared) }
    }

    /// The reader gets what is sent from now on.
    pub fn reader(&self) -> Reader<T> {
        let mut backlog = self.shared.backlog.lock();
        backlog.readers += 1;
        Reader { place: backlog.first + backlog.entries.len() as u64, shared: self.shared.clone() }
    }

    /// Never waits: a reader that is too far behind is cut off.
    pub fn send(&self, item: &Arc<T>, bytes: usize) {
        let mut backlog = self.shared.backlog.lock();
        let overflows = backlog.bytes >= self.backlog_bytes;
        backlog.drop_first_while(|_, bytes| bytes >= self.backlog_bytes);
        if backlog.readers > 0 {
            let entry = Entry { item: item.clone(), bytes: bytes + OVERHEAD_BYTES, owed: backlog.readers };
            backlog.bytes += entry.bytes;
            backlog.entries.push_back(entry);
        }
        drop(backlog);
        self.shared.has_grown.notify_waiters();
        if overflows {
            self.shared.has_overflowed.notify_waiters();
        }
    }
}

impl<T: ?Sized> Reader<T> {
    /// `None` once the reader is cut off. Safe to cancel.
    pub async fn next(&mut self) -> Option<Arc<T>> {
        loop {
            let has_grown = self.shared.has_grown.notified();
            {
                let mut backlog = self.shared.backlog.lock();
                let index = self.place.checked_sub(backlog.first)?;
                if let Some(entry) = backlog.entries.get_mut(index as usize) {
                    let item = entry.item.clone();
                    (entry.owed, self.place) = (entry.owed - 1, self.place + 1);
                    backlog.drop_first_while(|entry, _| entry.owed == 0);
                    return Some(item);
                }
            }
            has_grown.await;
        }
    }

    pub async fn cut_off(&mut self) {
        loop {
            let has_overflowed = self.shared.has_overflowed.notified();
            if self.place < self.shared.backlog.lock().first {
                return;
            }
            has_overflowed.await;
        }
    }
}

impl<T: ?Sized> Backlog<T> {
    /// `goes` is given the first entry and the bytes of all.
    fn drop_first_while(&mut self, goes: impl Fn(&Entry<T>, usize) -> bool) {
        while let Some(entry) = self.entries.pop_front_if(|entry| goes(entry, self.bytes)) {
            (self.first, self.bytes) = (self.first + 1, self.bytes - entry.bytes);
        }
        if self.entries.is_empty() {
            self.entries.shrink_to(64);
        }
    }
}

impl<T: ?Sized> Drop for Reader<T> {
    fn drop(&mut self) {
        let mut backlog = self.shared.backlog.lock();
        let taken = self.place.saturating_sub(backlog.first) as usize;
        backlog.readers -= 1;
        for entry in backlog.entries.range_mut(taken..) {
            entry.owed -= 1;
        }
        backlog.drop_first_while(|entry, _| entry.owed == 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_reader_that_falls_behind_is_cut_off_and_leaves_nothing() {
        let feed = Broadcast::new(1000);
        let mut quick = feed.reader();
        let mut slow = feed.reader();
        let items: Vec<_> = (0..5).map(Arc::new).collect();
        for item in &items {
            feed.send(item, 400);
            assert_eq!(quick.next().await.as_ref(), Some(item));
        }
        slow.cut_off().await;
        assert_eq!(slow.next().await, None);
        drop(slow);
        assert!(items.iter().all(|item| Arc::strong_count(item) == 1));
        drop(quick);
        assert_eq!(feed.shared.backlog.lock().readers, 0);
    }
}
