//! What waits in memory for the thread of one stream.

use std::collections::VecDeque;
use std::time::Instant;

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{BATCH_BYTES, BATCH_RECORDS, ClusterError, Kind, Record};

/// Any thread adds to it, and the thread of its stream takes from it.
#[derive(Default)]
pub struct Queue {
    waiting: Mutex<Waiting>,
    /// Wakes that thread.
    pub has_work: Notify,
}

#[derive(Default)]
struct Waiting {
    entries: VecDeque<Entry>,
    bytes: usize,
    /// Files that have changed, oldest first. Each is read when its turn comes, so none is here twice.
    /// Cached pillars may be large and many, so they are in the second queue, which waits for the first.
    changed: [VecDeque<((Kind, String), Instant)>; 2],
    is_changed: HashSet<(Kind, String)>,
}

/// Is called with the outcome of an [`Entry`], on the thread of its stream.
pub type Done = Box<dyn FnOnce(Result<(), ClusterError>) + Send>;

/// Is called once a record is in the database or on disk, or cannot be. It is lent the record, so it needs no copy.
pub type Receipt = Box<dyn FnOnce(&Record, Result<(), ClusterError>) + Send>;

/// A request to the thread of a stream.
pub enum Entry {
    Record(Record, Option<Receipt>),
    /// `Done` is called once they have taken effect on this node. Only for control, as is a claim.
    Commit(Vec<Record>, Condition, Done),
    Claim(Claim, Done),
    /// `Done` is called once this node has what the others have written to the stream so far.
    CatchUp(Done),
    /// `Done` is called once the database has the entries and the changed files before it.
    Flush(Done),
}

/// A node's bid to be the one that reacts to a minion's event.
pub struct Claim {
    /// A digest of the minion, the tag and the content.
    pub event: String,
    /// A digest of the minion and the tag.
    pub topic: String,
    /// When the minion sent it, in seconds. An earlier claim has lapsed if another event of the topic was sent in a
    /// second between the two. With `None` it lapses only by age.
    pub time: Option<u64>,
}

/// What must be true of the database for a commit to go through. The default always is.
#[derive(Default)]
pub struct Condition {
    pub key_epoch: Option<i64>,
    /// The key, such as a minion's id, that must have a record of the kind `present`, and none of those `absent`.
    pub subject: Option<String>,
    pub present: Option<Kind>,
    pub absent: Vec<Kind>,
}

impl Queue {
    /// Gives the entry back if its record would take the queue past `max_bytes`. An empty queue takes any.
    pub(super) fn add(&self, entry: Entry, max_bytes: usize) -> Option<Entry> {
        let mut waiting = self.waiting.lock();
        if waiting.bytes > 0 && waiting.bytes + entry.bytes() > max_bytes {
            return Some(entry);
        }
        waiting.bytes += entry.bytes();
        waiting.entries.push_back(entry);
        self.has_work.notify_one();
        None
    }

    /// The oldest entries, with up to one batch of records among them.
    pub fn take_batch(&self) -> VecDeque<Entry> {
        let mut waiting = self.waiting.lock();
        let mut batch = VecDeque::new();
        let mut bytes = 0;
        while bytes < BATCH_BYTES
            && batch.len() < BATCH_RECORDS
            && let Some(entry) = waiting.entries.pop_front()
        {
            bytes += entry.bytes();
            batch.push_back(entry);
        }
        waiting.bytes -= bytes;
        batch
    }

    pub fn has_entries(&self) -> bool {
        !self.waiting.lock().entries.is_empty()
    }

    /// Says whether it was not waiting already.
    pub(super) fn note_change(&self, name: (Kind, String)) -> bool {
        let mut waiting = self.waiting.lock();
        let is_new = waiting.is_changed.insert(name.clone());
        if is_new {
            waiting.changed[usize::from(name.0 == Kind::Data)].push_back((name, Instant::now()));
        }
        self.has_work.notify_one();
        is_new
    }

    pub fn take_change(&self) -> Option<(Kind, String)> {
        let mut waiting = self.waiting.lock();
        let (name, _) = waiting.changed.iter_mut().find_map(VecDeque::pop_front)?;
        waiting.is_changed.remove(&name);
        Some(name)
    }

    /// When the file changed that has waited for longest.
    pub fn oldest_change(&self) -> Option<Instant> {
        self.waiting.lock().changed.iter().filter_map(|changed| Some(changed.front()?.1)).min()
    }

    pub fn has_change(&self, kind: Kind, key: &str) -> bool {
        self.waiting.lock().is_changed.contains(&(kind, key.into()))
    }
}

impl Entry {
    /// The others are bounded by the threads and connections that wait for them.
    fn bytes(&self) -> usize {
        if let Entry::Record(record, _) = self { record.bytes() } else { 0 }
    }

    pub fn fail(self, error: ClusterError) {
        match self {
            Entry::Record(record, Some(receipt)) => receipt(&record, Err(error)),
            Entry::Record(_, None) => {}
            Entry::Commit(.., done) | Entry::Claim(_, done) | Entry::CatchUp(done) | Entry::Flush(done) => {
                done(Err(error));
            }
        }
    }
}
