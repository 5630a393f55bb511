//! The queues between the master's threads and those that talk to the database, and the status that those report back.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tracing::warn;

use super::answers::Answers;
use super::marks::Marks;
use super::rejects::Rejects;
use super::spool::Spool;
use super::{Claim, ClusterError, Condition, Done, Entry, Kind, Position, Queue, Receipt, Record, Stream};
use crate::config::Config;
use crate::store::disk::{Error, Survives};
use crate::util::metrics::LIMIT_HITS;

/// Longer than between two heartbeats, and shorter than the database takes to drop a silent leader.
const LEADER_LEASE: Duration = Duration::from_secs(6);

/// One process's way to the cluster. Any thread adds to its queues, and the threads of the streams take from them. So those
/// must call no method that blocks.
pub struct ClusterClient {
    queues: [Queue; 3],
    status: Mutex<ClusterStatus>,
    confirmations: Mutex<Vec<Confirmation>>,
    wants_keys_compared: AtomicBool,
    wants_heartbeat: AtomicBool,
    queue_bytes: usize,
    /// `store_seconds`.
    pub time_limit: Duration,
    /// The database as messages name it.
    pub name: String,
    /// This node as messages name it.
    pub node_name: String,
    /// Tells this process from every other.
    pub instance: i64,
    pub purpose: Purpose,
    pub answers: Answers,
    /// Only for [`Purpose::Everything`].
    pub spool: Option<Spool>,
    pub rejects: Rejects,
    /// It is locked while a mark and its queue are brought into line.
    marks: OnceLock<Mutex<Marks>>,
}

/// What a process needs of the cluster.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The daemon and an export follow all streams.
    Everything,
    /// Other commands have only the thread of control, which sends all that they write.
    Command,
    /// The same, while a running daemon writes the key files a moment after each commit.
    CommandBesideDaemon,
}

/// What this node knows of the cluster.
#[derive(Clone, Default)]
pub struct ClusterStatus {
    streams: [StreamStatus; 3],
    /// The sequence number of the last change that concerns the publish key: a new one, or an accepted key that is removed or
    /// replaced. While it is beyond `secrets_seq`, the publish key must be replaced.
    pub key_epoch: i64,
    /// The sequence number of the record that has the publish key.
    pub secrets_seq: i64,
    pub nodes: Vec<Node>,
    /// See [`super::NODE_SLOTS`].
    pub node_slot: i64,
    /// When this node last learned that it is the leader.
    pub leader_confirmed: Option<Instant>,
}

/// What the thread of one stream reports.
#[derive(Clone, Default)]
pub struct StreamStatus {
    /// Why it cannot use the database, if it cannot.
    pub outage: Option<String>,
    /// It has applied every record up to here.
    pub position: Option<Position>,
    /// While it has not caught up, about when the oldest record that it lacks was written.
    pub behind_since: Option<Instant>,
}

/// A daemon that has sent a heartbeat.
#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub instance: i64,
    pub is_leader: bool,
    /// Its connection to the database stands, though it may be silent.
    pub is_connected: bool,
    pub is_up: bool,
    /// The time since its last heartbeat.
    pub silence: Duration,
    /// What `master status` shows of it, packed.
    pub facts: Vec<u8>,
}

/// Tells the node that published a job what became of it on this one.
pub struct Confirmation {
    /// As in [`Answers`]. It has no space in it.
    pub request: String,
    pub problem: Option<String>,
}

/// The master's side.
impl ClusterClient {
    pub fn new(config: &Config, purpose: Purpose) -> Result<Self, String> {
        let options = config.store.as_ref().ok_or("`saltern: store` names no database")?;
        let mut random = [0; 8];
        openssl::rand::rand_bytes(&mut random).map_err(|error| error.to_string())?;
        let mut status = ClusterStatus::default();
        for stream in &mut status.streams {
            stream.outage = Some("the store has not been reached yet".into());
        }
        let limits = &config.limits;
        let spool = (purpose == Purpose::Everything).then(|| Spool::open(&config.cachedir, limits.store_spool_bytes));
        Ok(ClusterClient {
            queues: Default::default(),
            status: Mutex::new(status),
            confirmations: Mutex::default(),
            wants_keys_compared: false.into(),
            wants_heartbeat: false.into(),
            queue_bytes: limits.store_queue_bytes,
            time_limit: limits.store_seconds,
            name: options.to_string(),
            node_name: node_name(config),
            instance: i64::from_le_bytes(random),
            purpose,
            answers: Answers::default(),
            spool: spool.transpose().map_err(|error| error.to_string())?,
            rejects: Rejects::new(&config.cachedir, limits.store_spool_bytes),
            marks: OnceLock::new(),
        })
    }

    pub fn status(&self) -> ClusterStatus {
        self.status.lock().clone()
    }

    pub fn is_leader(&self) -> bool {
        self.status.lock().leader_confirmed.is_some_and(|time| time.elapsed() < LEADER_LEASE)
    }

    pub fn spool_bytes(&self) -> usize {
        self.spool.as_ref().map_or(0, Spool::bytes)
    }

    /// Has the file sent to the other nodes, if need be after a restart. Never waits for the database.
    pub fn note_change(&self, kind: Kind, key: &str) {
        let marks = self.marks.get().map(Mutex::lock);
        if self.queue(kind.stream()).note_change((kind, key.into()))
            && let Some(Err(error)) = marks.map(|marks| marks.add(kind, key))
        {
            warn!("A restart would now keep a changed file from the other nodes: {error}");
        }
    }

    /// Never waits for the database. What the queue has no room for goes to the spool. While the database is unavailable, so
    /// do jobs and returns, and all else is dropped.
    pub fn post(&self, record: Record, receipt: Option<Receipt>) {
        // Events keep their order only in the queue, so returns leave them room there.
        let room = if record.kind.is_history() { self.queue_bytes / 2 } else { self.queue_bytes };
        let queue = self.queue(record.kind.stream());
        let Some(Entry::Record(record, receipt)) = queue.add(Entry::Record(record, receipt), room) else { return };
        LIMIT_HITS.count("store_queue_bytes");
        // Waiting for the disk would hold up a lane just when it is busiest.
        let outcome = self.add_to_spool(std::slice::from_ref(&record), Survives::Kill);
        match (receipt, outcome) {
            (Some(receipt), outcome) => receipt(&record, outcome),
            (None, Err(error)) => warn!("The other nodes do not get the {record}: {error}"),
            (None, Ok(())) => {}
        }
    }

    /// Blocks. After a [`ClusterError::Conflict`], as after success, this node has caught up on control.
    pub fn commit(&self, records: Vec<Record>, condition: Condition) -> Result<(), ClusterError> {
        self.wait_for(Stream::Control, |done| Entry::Commit(records, condition, done))
    }

    /// Blocks. Gives [`ClusterError::Conflict`] if another node has just claimed the same.
    pub fn claim(&self, claim: Claim) -> Result<(), ClusterError> {
        self.wait_for(Stream::Control, |done| Entry::Claim(claim, done))
    }

    /// Never waits.
    pub fn confirm(&self, confirmation: Confirmation) {
        self.confirmations.lock().push(confirmation);
    }

    /// Has the nodes in the status brought up to date. Never waits.
    pub fn ask_for_heartbeat(&self) {
        self.wants_heartbeat.store(true, SeqCst);
        self.queue(Stream::Control).has_work.notify_one();
    }

    /// Blocks. Asks the database which nodes are up.
    pub fn live_nodes(&self) -> Result<Vec<Node>, ClusterError> {
        self.ask_for_heartbeat();
        self.catch_up_on(&[])?;
        Ok(self.status().nodes.into_iter().filter(|node| node.is_up).collect())
    }

    /// Blocks until this node has what the others have written so far, to control and to `streams`. By then the database has
    /// all that this node had queued for control.
    pub fn catch_up_on(&self, streams: &[Stream]) -> Result<(), ClusterError> {
        // The other streams go only as far as control has.
        self.wait_for(Stream::Control, Entry::CatchUp)?;
        let mut others = streams.iter().filter(|&&stream| stream != Stream::Control);
        others.try_for_each(|&stream| self.wait_for(stream, Entry::CatchUp))
    }

    pub(super) fn catch_up_on_keys(&self) -> Result<(), ClusterError> {
        self.wants_keys_compared.store(true, SeqCst);
        self.catch_up_on(&[])
    }

    /// Only as far as control has come.
    pub(super) fn catch_up_on_minion_data_briefly(&self) {
        _ = self.ask(Stream::MinionData, Entry::CatchUp).recv_timeout(self.brief_wait());
    }

    /// Says whether it has caught up on control in time.
    pub(super) async fn catch_up_briefly(&self) -> bool {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let entry = Entry::CatchUp(Box::new(move |outcome| _ = sender.send(outcome)));
        self.queue(Stream::Control).add(entry, usize::MAX);
        matches!(tokio::time::timeout(self.brief_wait(), receiver).await, Ok(Ok(Ok(()))))
    }

    /// Blocks until what this node has queued so far is sent, but for each stream no longer than `time_limit`.
    pub(super) fn flush(&self, time_limit: Duration) {
        for answer in Stream::ALL.map(|stream| self.ask(stream, Entry::Flush)) {
            _ = answer.recv_timeout(time_limit);
        }
    }

    /// How long a sign-in or a call waits to hear what other nodes have done, before it goes by what this one knows.
    fn brief_wait(&self) -> Duration {
        self.time_limit / 5
    }

    fn wait_for(&self, stream: Stream, entry: impl FnOnce(Done) -> Entry) -> Result<(), ClusterError> {
        let failed = |_| ClusterError::Unavailable(self.describe_outage("its thread has failed"));
        self.ask(stream, entry).recv().map_err(failed)?
    }

    fn ask(&self, stream: Stream, entry: impl FnOnce(Done) -> Entry) -> Receiver<Result<(), ClusterError>> {
        let (sender, receiver) = sync_channel(1);
        self.queue(stream).add(entry(Box::new(move |outcome| _ = sender.send(outcome))), usize::MAX);
        receiver
    }
}

/// The side of the streams' threads.
impl ClusterClient {
    pub fn queue(&self, stream: Stream) -> &Queue {
        &self.queues[if self.purpose == Purpose::Everything { stream } else { Stream::Control } as usize]
    }

    /// Queues the changed files that an earlier process has left, and marks those that change from now on. A command
    /// does neither.
    pub fn take_up_marks(&self, cachedir: &Path) -> Result<(), Error> {
        if self.purpose == Purpose::Everything {
            for (kind, key) in self.marks.get_or_init(|| Marks::new(cachedir).into()).lock().list()? {
                self.queue(kind.stream()).note_change((kind, key));
            }
        }
        Ok(())
    }

    /// The file has been dealt with, unless it has changed again.
    pub fn note_sent(&self, kind: Kind, key: &str) {
        if let Some(marks) = self.marks.get().map(Mutex::lock)
            && !self.queue(kind.stream()).has_change(kind, key)
        {
            marks.remove(kind, key);
        }
    }

    pub fn status_mut(&self) -> MutexGuard<'_, ClusterStatus> {
        self.status.lock()
    }

    pub fn add_to_spool(&self, records: &[Record], survives: Survives) -> Result<(), ClusterError> {
        let spool = self.spool.as_ref().ok_or_else(|| self.describe_outage("a command has no spool"));
        let was_empty = spool.as_ref().is_ok_and(|spool| spool.is_empty());
        spool.and_then(|spool| spool.add(records, survives)).map_err(ClusterError::Unavailable)?;
        if was_empty {
            // The other nodes must learn at once that there is something to wait for.
            self.ask_for_heartbeat();
        }
        self.queue(Stream::History).has_work.notify_one();
        Ok(())
    }

    pub fn take_confirmations(&self) -> Vec<Confirmation> {
        std::mem::take(&mut self.confirmations.lock())
    }

    /// Whether the key files must be compared now, without waiting for their turn.
    pub fn take_wish_for_keys(&self) -> bool {
        self.wants_keys_compared.swap(false, SeqCst)
    }

    /// Whether a heartbeat must be sent now, without waiting for its turn.
    pub fn take_wish_for_heartbeat(&self) -> bool {
        self.wants_heartbeat.swap(false, SeqCst)
    }

    pub fn describe_outage(&self, cause: impl std::fmt::Display) -> String {
        format!("cannot use the store {}: {cause}", self.name)
    }
}

impl ClusterStatus {
    pub fn of(&mut self, stream: Stream) -> &mut StreamStatus {
        &mut self.streams[stream as usize]
    }

    /// Why some stream cannot use the database.
    pub fn outage(&self) -> Option<String> {
        self.streams.iter().find_map(|stream| stream.outage.clone())
    }

    /// How far the slowest stream is behind the database.
    pub fn lag(&self) -> Duration {
        let oldest = self.streams.iter().filter_map(|stream| stream.behind_since).min();
        oldest.map_or(Duration::ZERO, |time| time.elapsed())
    }
}

fn node_name(config: &Config) -> String {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    match config.interface {
        any if any.is_unspecified() => format!("{host}:{}", config.ret_port),
        address => format!("{host}/{}", SocketAddr::new(address, config.ret_port)),
    }
}
