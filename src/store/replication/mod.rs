//! How the rest of the master talks to a cluster: a handle, the queues and the spool behind it, and the records that go
//! into them. Nothing here does any network I/O. The threads that empty the queues are in `cluster`.

mod answers;
mod client;
mod marks;
mod position;
mod queue;
mod record;
mod rejects;
pub mod shared_job;
mod spool;
mod unsent;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::client::{ClusterClient, Confirmation, Node, Purpose};
pub use self::position::{Position, PositionFile, Progress};
pub use self::queue::{Claim, Condition, Done, Entry, Queue, Receipt};
pub use self::record::{BATCH_BYTES, BATCH_RECORDS, Kind, MAX_RECORD_BYTES, Record, Secrets, Stored, Stream};
pub use self::unsent::Unsent;
use crate::config::Config;

/// How long a command waits for the daemon to write the key files.
pub const FOLLOWING_TIME: Duration = Duration::from_secs(5);
/// A node's job ids end in the number of its slot, so that no two nodes make the same.
pub const NODE_SLOTS: i64 = 100;

/// Whether changes stay on this machine. Every method does the right thing for a master without a cluster.
#[derive(Clone)]
pub enum Replication {
    Local,
    Postgres(Arc<ClusterClient>),
}

/// Why the cluster did not do what was asked.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ClusterError {
    /// The database cannot be used, or too much is waiting for it.
    #[error("{0}")]
    Unavailable(String),
    /// The database does not take this, so nothing was written.
    #[error("the store rejects it: {0}")]
    Rejected(String),
    /// Another node came first, so nothing was written.
    #[error("another node has just changed this")]
    Conflict,
    /// The connection failed after the request had been sent.
    #[error("{0}; whether this took effect is not known")]
    Indeterminate(String),
}

/// While it lives, this node has what the others wrote before it began. Dropping it waits for the database to have what
/// this node wrote. If the database is unavailable, neither holds, and the work goes on with this node's files.
#[must_use]
pub struct Session<'r>(&'r Replication);

impl Replication {
    /// Whatever waits for the cluster blocks until `cluster::join` has started its threads.
    pub fn for_daemon(config: &Config) -> Result<Self, String> {
        match config.store {
            Some(_) => Ok(Replication::Postgres(Arc::new(ClusterClient::new(config, Purpose::Everything)?))),
            None => Ok(Replication::Local),
        }
    }

    pub fn client(&self) -> Option<&ClusterClient> {
        match self {
            Replication::Local => None,
            Replication::Postgres(client) => Some(client),
        }
    }

    pub fn is_local(&self) -> bool {
        self.client().is_none()
    }

    /// Whether this node is the one to do what must be done only once, such as running the schedule.
    pub fn is_leader(&self) -> bool {
        self.client().is_none_or(ClusterClient::is_leader)
    }

    /// The first microsecond from `earliest` on that no other node makes a job id of.
    pub fn own_microsecond(&self, earliest: i64) -> i64 {
        match self.client() {
            Some(client) => earliest + (client.status_mut().node_slot - earliest).rem_euclid(NODE_SLOTS),
            None => earliest,
        }
    }

    /// Blocks. For work that may read and write anything, such as a runner. Only work that `reads_jobs` waits for the job
    /// cache, which may be gigabytes behind.
    pub fn session(&self, reads_jobs: bool) -> Session<'_> {
        if let Some(client) = self.client() {
            _ = client.catch_up_on(if reads_jobs { &Stream::ALL } else { &[Stream::MinionData] });
        }
        Session(self)
    }

    /// Blocks. For work that reads all of a stream, before its [`Replication::session`]: waits for what other nodes have
    /// not written yet. Gives a warning for each node that cannot, since it is down.
    pub fn await_senders(&self, stream: Stream) -> Result<Vec<String>, String> {
        let Some(client) = self.client() else { return Ok(Vec::new()) };
        client.await_senders(stream)?;
        let warning =
            |name| format!("the node {name} went down with records that only it has, so this may be incomplete");
        Ok(client.down_with_unsent(stream).into_iter().map(warning).collect())
    }

    /// For how long the oldest return that is on its way from another node has been so.
    pub fn delay_of_returns(&self) -> Option<Duration> {
        let client = self.client()?;
        let unread = client.status_mut().of(Stream::History).behind_since.map(|time| time.elapsed());
        unread.max(client.slowest_sender(Stream::History).map(|(_, age)| age))
    }

    /// A warning for whoever goes by cached grains or pillar, if another node has held some back for long.
    pub fn doubt_of_minion_data(&self) -> Option<String> {
        let client = self.client()?;
        let (name, age) = client.slowest_sender(Stream::MinionData).filter(|(_, age)| *age > client.time_limit)?;
        let seconds = age.as_secs();
        Some(format!(
            "the node {name} is {seconds} s behind in sharing grains and pillar, so other minions may answer than expected"
        ))
    }

    /// Does `write` to a token, and blocks until the database has the change. If it is unavailable, the change is sent later.
    pub fn write_through<T>(&self, write: impl FnOnce() -> T) -> T {
        let outcome = write();
        _ = self.flush();
        outcome
    }

    /// Blocks until the database has what this node has done to keys and tokens, and all that a command has done.
    pub fn flush(&self) -> Result<(), ClusterError> {
        self.client().map_or(Ok(()), |client| client.catch_up_on(&[]))
    }

    /// Blocks until all that this node has done is in the database or on disk. For a daemon that is about to end.
    pub fn finish(&self) {
        if let Some(client) = self.client() {
            client.flush(Duration::MAX);
        }
    }

    /// Blocks for a short while at most. For a job whose target depends on grains or pillar.
    pub fn sync_minion_data(&self) {
        if let Some(client) = self.client() {
            client.catch_up_on_minion_data_briefly();
        }
    }

    /// Blocks until the key files and the database agree, including what other programs have done to the files.
    pub fn sync_keys(&self) -> Result<(), ClusterError> {
        self.client().map_or(Ok(()), ClusterClient::catch_up_on_keys)
    }

    /// For a request that reads what another node may have just written. It goes on regardless after a short wait.
    pub async fn catch_up_briefly(&self) {
        if let Some(client) = self.client() {
            Box::pin(client.catch_up_briefly()).await;
        }
    }

    /// A subscriber may come from another node, and must not be sent again what it got there. So this node catches up
    /// first. If it cannot, this gives the time before which publications are not for that subscriber.
    pub async fn subscriber_cutoff(&self) -> Option<Instant> {
        let came = Instant::now();
        let has_caught_up = Box::pin(self.client()?.catch_up_briefly()).await;
        if has_caught_up { None } else { Some(came) }
    }

    /// Tells the other nodes of a changed file. Never waits.
    pub(super) fn note_change(&self, kind: Kind, key: &str) {
        if let Some(client) = self.client() {
            client.note_change(kind, key);
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if let Some(client) = self.0.client() {
            client.flush(client.time_limit);
        }
    }
}
