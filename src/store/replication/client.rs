//! The queue between the master's threads and the replicator, and the status that the replicator reports back.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::answers::Answers;
use super::{ClusterError, Kind, Record};
use crate::config::Config;
use crate::store::keys::Status;
use crate::util::metrics::LIMIT_HITS;

/// Longer than between two heartbeats, and shorter than the database takes to drop a silent leader.
const LEADER_LEASE: Duration = Duration::from_secs(6);

/// One process's way to the cluster. Any thread adds to its queue, and the replicator takes from it. So the replicator's
/// own thread must call no method that blocks.
pub struct ClusterClient {
    queue: Mutex<Queue>,
    status: Mutex<ClusterStatus>,
    queue_bytes: usize,
    /// How long a sign-in or a call waits to hear what other nodes have done, before it goes by what this one knows.
    brief_wait: Duration,
    /// Wakes the replicator.
    pub has_work: Arc<Notify>,
    /// The database as messages name it.
    pub name: String,
    /// Tells this process from every other.
    pub instance: i64,
    /// This is a command, and a running daemon writes the key files a moment after each commit.
    pub is_beside_daemon: bool,
    pub answers: Answers,
}

#[derive(Default)]
struct Queue {
    entries: VecDeque<Entry>,
    bytes: usize,
    /// Files that have changed. Each is read when its turn comes, so there is at most one for each minion and kind.
    changed: HashSet<(Kind, String)>,
    wants_keys_compared: bool,
    wants_heartbeat: bool,
}

/// What this node knows of the cluster.
#[derive(Clone, Default)]
pub struct ClusterStatus {
    /// Why the database cannot be used, if it cannot.
    pub outage: Option<String>,
    /// The sequence number of the last change that concerns the publish key: a new one, or an accepted key that is removed or
    /// replaced. While it is beyond `secrets_seq`, the publish key must be replaced.
    pub key_epoch: i64,
    /// The sequence number of the record that has the publish key.
    pub secrets_seq: i64,
    pub nodes: Vec<Node>,
    pub spool_bytes: usize,
    /// See [`super::NODE_SLOTS`].
    pub node_slot: i64,
    /// When this node last learned that it is the leader.
    pub leader_confirmed: Option<Instant>,
}

/// A daemon that has sent a heartbeat.
#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub instance: i64,
    pub is_leader: bool,
    pub is_up: bool,
    /// The time since its last heartbeat.
    pub silence: Duration,
    /// What `master status` shows of it, packed.
    pub facts: Vec<u8>,
}

/// Is called with the outcome of an [`Entry`], as a rule on the replicator's thread.
pub type Done = Box<dyn FnOnce(Result<(), ClusterError>) + Send>;

/// A request to the replicator.
pub enum Entry {
    /// `Done` is called once it is in the database or the spool.
    Record(Record, Option<Done>),
    /// `Done` is called once they have taken effect on this node.
    Commit(Vec<Record>, Condition, Done),
    Claim(Claim, Done),
    CatchUp(Done),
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
    /// The minion that must have a key of the status `present`, and none of those `absent`.
    pub subject: Option<String>,
    pub present: Option<Status>,
    pub absent: Vec<Status>,
}

/// The master's side.
impl ClusterClient {
    pub fn new(config: &Config, is_beside_daemon: bool) -> Result<Self, String> {
        let options = config.store.as_ref().ok_or("`saltern: store` names no database")?;
        let mut random = [0; 8];
        openssl::rand::rand_bytes(&mut random).map_err(|error| error.to_string())?;
        let outage = Some("the store has not been reached yet".into());
        Ok(ClusterClient {
            queue: Mutex::default(),
            status: Mutex::new(ClusterStatus { outage, ..ClusterStatus::default() }),
            queue_bytes: config.limits.store_queue_bytes,
            brief_wait: config.limits.store_seconds / 5,
            has_work: Arc::default(),
            name: options.to_string(),
            instance: i64::from_le_bytes(random),
            is_beside_daemon,
            answers: Answers::default(),
        })
    }

    pub fn status(&self) -> ClusterStatus {
        self.status.lock().clone()
    }

    pub fn is_leader(&self) -> bool {
        self.status.lock().leader_confirmed.is_some_and(|time| time.elapsed() < LEADER_LEASE)
    }

    /// Has the file sent to the other nodes. Never waits.
    pub fn note_change(&self, kind: Kind, key: &str) {
        self.queue.lock().changed.insert((kind, key.into()));
        self.has_work.notify_one();
    }

    /// Never waits. While the database is unavailable, jobs and returns go to the spool, and all else is dropped.
    pub fn post(&self, record: Record, done: Option<Done>) {
        let mut queue = self.queue.lock();
        if queue.bytes > 0 && queue.bytes + record.bytes() > self.queue_bytes {
            drop(queue);
            LIMIT_HITS.count("store_queue_bytes");
            if let Some(done) = done {
                let problem = "too much is waiting for the store (saltern: store_queue_bytes)";
                done(Err(ClusterError::Unavailable(problem.into())));
            }
            return;
        }
        queue.bytes += record.bytes();
        queue.entries.push_back(Entry::Record(record, done));
        self.has_work.notify_one();
    }

    /// Blocks. After a [`ClusterError::Conflict`], as after success, this node has caught up.
    pub fn commit(&self, records: Vec<Record>, condition: Condition) -> Result<(), ClusterError> {
        self.wait_for(|done| Entry::Commit(records, condition, done))
    }

    /// Blocks. Gives [`ClusterError::Conflict`] if another node has just claimed the same.
    pub fn claim(&self, claim: Claim) -> Result<(), ClusterError> {
        self.wait_for(|done| Entry::Claim(claim, done))
    }

    /// Blocks. Asks the database which nodes are up.
    pub fn live_nodes(&self) -> Result<Vec<Node>, ClusterError> {
        self.queue.lock().wants_heartbeat = true;
        self.catch_up()?;
        Ok(self.status().nodes.into_iter().filter(|node| node.is_up).collect())
    }

    /// Blocks until what this node has done so far is in the database, and what others have done is on this node.
    pub(super) fn catch_up(&self) -> Result<(), ClusterError> {
        self.wait_for(Entry::CatchUp)
    }

    pub(super) fn catch_up_on_keys(&self) -> Result<(), ClusterError> {
        self.queue.lock().wants_keys_compared = true;
        self.catch_up()
    }

    /// Says whether it has caught up in time.
    pub(super) async fn catch_up_briefly(&self) -> bool {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        self.enqueue(Entry::CatchUp(Box::new(move |outcome| _ = sender.send(outcome))));
        matches!(tokio::time::timeout(self.brief_wait, receiver).await, Ok(Ok(Ok(()))))
    }

    fn wait_for(&self, entry: impl FnOnce(Done) -> Entry) -> Result<(), ClusterError> {
        let (sender, receiver) = sync_channel(1);
        self.enqueue(entry(Box::new(move |outcome| _ = sender.send(outcome))));
        let failed = |_| ClusterError::Unavailable(self.describe_outage("its thread has failed"));
        receiver.recv().map_err(failed)?
    }

    fn enqueue(&self, entry: Entry) {
        self.queue.lock().entries.push_back(entry);
        self.has_work.notify_one();
    }
}

/// The replicator's side.
impl ClusterClient {
    pub fn status_mut(&self) -> MutexGuard<'_, ClusterStatus> {
        self.status.lock()
    }

    pub fn take_entries(&self) -> VecDeque<Entry> {
        let mut queue = self.queue.lock();
        queue.bytes = 0;
        std::mem::take(&mut queue.entries)
    }

    pub fn take_changed(&self) -> HashSet<(Kind, String)> {
        std::mem::take(&mut self.queue.lock().changed)
    }

    /// For changes that could not be sent.
    pub fn put_back_changed(&self, names: Vec<(Kind, String)>) {
        self.queue.lock().changed.extend(names);
    }

    pub fn has_unsent_changes(&self) -> bool {
        !self.queue.lock().changed.is_empty()
    }

    pub fn has_unsent_change(&self, kind: Kind, key: &str) -> bool {
        self.queue.lock().changed.contains(&(kind, key.into()))
    }

    /// Whether the key files must be compared now, without waiting for their turn.
    pub fn take_wish_for_keys(&self) -> bool {
        std::mem::take(&mut self.queue.lock().wants_keys_compared)
    }

    /// Whether a heartbeat must be sent now, without waiting for its turn.
    pub fn take_wish_for_heartbeat(&self) -> bool {
        std::mem::take(&mut self.queue.lock().wants_heartbeat)
    }

    pub fn describe_outage(&self, cause: impl std::fmt::Display) -> String {
        format!("cannot use the store {}: {cause}", self.name)
    }
}
