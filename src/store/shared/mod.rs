//! Several masters on PostgreSQL. The database has the truth, as records in one order, and each node's disk a copy in
//! Salt's layout, from which it serves. One thread, the carrier, does all the talking.

mod carrier;
mod connect;
mod database;
mod file_copy;
mod key_copy;
mod position;
mod postponed;
mod record;
mod spool;

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::mpsc::sync_channel;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::sync::Notify;

pub use self::carrier::{Follower, Role, start};
pub use self::database::{Node, Stored};
pub use self::position::PositionFile;
pub use self::record::{Kind, Record, Secrets};
use super::keys::Status;
use crate::config::Config;
use crate::util::metrics::LIMIT_HITS;
use crate::wire::crypto::{MasterKey, SharedKey, sha256};

static LINK: OnceLock<Link> = OnceLock::new();

thread_local! {
    static IS_CARRIER: Cell<bool> = const { Cell::new(false) };
}

/// How long a command waits for the daemon to write the key files.
pub(super) const FOLLOWING_TIME: Duration = Duration::from_secs(5);
/// Longer than between two heartbeats, and shorter than the database takes to drop a silent leader.
const LEADER_LEASE: Duration = Duration::from_secs(6);

/// The process's way to the store, if it has one. What the carrier writes to disk came from there, so it has none.
pub fn link() -> Option<&'static Link> {
    LINK.get().filter(|_| !IS_CARRIER.get())
}

/// Whether it falls to this node to do what must be done once.
pub fn is_leader() -> bool {
    link().is_none_or(|link| link.is_leader())
}

/// Blocks, to read what other nodes have just written. While the store is away, this node's copy must do.
pub fn catch_up() {
    _ = link().map(|link| link.catch_up());
}

pub struct Link {
    queue: Mutex<Queue>,
    standing: Mutex<Standing>,
    has_work: Arc<Notify>,
    queue_bytes: usize,
    /// How long a sign-in or a call waits to hear what other nodes have done, before it goes by what this one knows.
    brief_wait: Duration,
    /// The store as messages name it.
    name: String,
    pub instance: i64,
    role: Role,
}

#[derive(Default)]
struct Queue {
    entries: VecDeque<Entry>,
    bytes: usize,
    /// Files that have changed. Each is read when its turn comes, so there is at most one for each minion and kind.
    changed: HashSet<(Kind, String)>,
    wants_keys_compared: bool,
    wants_roll_call: bool,
}

#[derive(Clone, Default)]
pub struct Standing {
    /// Why the store cannot be used.
    pub trouble: Option<String>,
    /// As of the last record applied. While it is beyond the publish key's record, that key must be replaced.
    pub guard: i64,
    pub secrets_seq: i64,
    pub nodes: Vec<Node>,
    pub spool_bytes: usize,
    seat: i64,
    /// When this node last learned that it leads.
    led: Option<Instant>,
}

/// Is told whether the condition held, or why nothing can be promised.
pub type Done = Box<dyn FnOnce(Result<bool, String>) + Send>;

enum Entry {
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

#[derive(Default)]
pub struct Condition {
    pub guard: Option<i64>,
    /// The minion that must have a key of the status `present`, and none of those `absent`.
    pub subject: Option<String>,
    pub present: Option<Status>,
    pub absent: Vec<Status>,
}

#[derive(Clone)]
struct Identity {
    /// Tells this process from every other.
    instance: i64,
    master: [u8; 32],
    key: SharedKey,
}

impl Identity {
    fn of(master: &MasterKey) -> Result<Self, crate::wire::crypto::Error> {
        let random = sha256(SharedKey::random()?.text().expose());
        let instance = i64::from_le_bytes(std::array::from_fn(|index| random[index]));
        Ok(Identity { instance, master: sha256(master.public_pem().as_bytes()), key: master.derive(b"saltern store")? })
    }
}

/// The nodes, if the store can be reached and is `master`'s. Changes nothing.
pub fn look(config: &Config, master: Option<&MasterKey>) -> Result<Vec<Node>, String> {
    let Some(options) = &config.store else { return Ok(Vec::new()) };
    let (digest, time_limit) = (master.map(|master| sha256(master.public_pem().as_bytes())), time_limit(config));
    let nodes = runtime()?.block_on(database::look(options, digest.as_ref(), time_limit));
    nodes.map_err(|trouble| format!("cannot use the store {options}: {trouble}"))
}

fn runtime() -> Result<tokio::runtime::Runtime, String> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| format!("cannot start a runtime: {error}"))
}

fn time_limit(config: &Config) -> Duration {
    Duration::from_secs(config.limits.store_seconds as u64)
}

impl Link {
    pub fn standing(&self) -> Standing {
        self.standing.lock().clone()
    }

    pub fn is_leader(&self) -> bool {
        self.standing.lock().led.is_some_and(|time| time.elapsed() < LEADER_LEASE)
    }

    /// The first microsecond from `earliest` on that no other node makes a job id of.
    pub fn own_microsecond(&self, earliest: i64) -> i64 {
        earliest + (self.standing.lock().seat - earliest).rem_euclid(database::SEATS)
    }

    /// Never waits.
    pub fn note_change(&self, kind: Kind, key: &str) {
        self.queue.lock().changed.insert((kind, key.into()));
        self.has_work.notify_one();
    }

    /// Never waits. While the store is away, jobs and returns go to the spool, and all else is dropped.
    pub fn post(&self, record: Record, done: Option<Done>) {
        let mut queue = self.queue.lock();
        if queue.bytes > 0 && queue.bytes + record.bytes() > self.queue_bytes {
            drop(queue);
            LIMIT_HITS.count("store_queue_bytes");
            let problem = "too much is waiting for the store (saltern: store_queue_bytes)";
            return done.into_iter().for_each(|done| done(Err(problem.into())));
        }
        queue.bytes += record.bytes();
        queue.entries.push_back(Entry::Record(record, done));
        self.has_work.notify_one();
    }

    /// Blocks. Says whether the condition held; either way this node has then caught up.
    pub fn commit(&self, records: Vec<Record>, condition: Condition) -> Result<bool, String> {
        self.wait_for(|done| Entry::Commit(records, condition, done))
    }

    /// Blocks. False if another node has just done the same.
    pub fn claim(&self, claim: Claim) -> Result<bool, String> {
        self.wait_for(|done| Entry::Claim(claim, done))
    }

    /// Blocks until what this node has done so far is in the store, and what others have is on this node.
    pub fn catch_up(&self) -> Result<(), String> {
        self.wait_for(Entry::CatchUp).map(drop)
    }

    /// The same, with what other programs have done to the key files.
    pub fn catch_up_on_keys(&self) -> Result<(), String> {
        self.queue.lock().wants_keys_compared = true;
        self.catch_up()
    }

    /// The same, and gives the nodes that are up.
    pub fn roll_call(&self) -> Result<Vec<Node>, String> {
        self.queue.lock().wants_roll_call = true;
        self.catch_up().map(|()| self.standing().nodes.into_iter().filter(|node| node.is_up).collect())
    }

    /// For work that goes on without the store. Says whether it has caught up.
    async fn catch_up_briefly(&self) -> bool {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        self.enqueue(Entry::CatchUp(Box::new(move |outcome| _ = sender.send(outcome))));
        matches!(tokio::time::timeout(self.brief_wait, receiver).await, Ok(Ok(Ok(_))))
    }

    /// The disk is another process's copy, which follows a moment later.
    pub fn is_guest(&self) -> bool {
        self.role == Role::Guest
    }

    fn wait_for(&self, entry: impl FnOnce(Done) -> Entry) -> Result<bool, String> {
        let (sender, receiver) = sync_channel(1);
        self.enqueue(entry(Box::new(move |outcome| _ = sender.send(outcome))));
        receiver.recv().unwrap_or_else(|_| Err(self.away("its thread has failed")))
    }

    fn enqueue(&self, entry: Entry) {
        self.queue.lock().entries.push_back(entry);
        self.has_work.notify_one();
    }

    fn away(&self, cause: impl std::fmt::Display) -> String {
        format!("cannot use the store {}: {cause}", self.name)
    }
}

/// For a request that reads what another node may have just written. Without the store it goes on regardless.
pub async fn catch_up_briefly() {
    if let Some(link) = link() {
        Box::pin(link.catch_up_briefly()).await;
    }
}

/// A subscriber may come from another node, and must not be sent again what it got there. So this node catches up first,
/// or else gives the time before which publications are not for it.
pub async fn vet_subscriber() -> Option<Instant> {
    let came = Instant::now();
    (!Box::pin(link()?.catch_up_briefly()).await).then_some(came)
}

/// Tells the other nodes of a changed file, if there are any.
pub(super) fn note_change(kind: Kind, key: &str) {
    link().inspect(|link| link.note_change(kind, key));
}
