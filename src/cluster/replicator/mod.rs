//! The thread that sends this node's records to the database, and applies those of the other nodes.
//!
//! It goes through three states. While *disconnected*, it tries to connect every half second; meanwhile it spools jobs and
//! returns, remembers changed files, and fails every other request at once. Once connected it is *joining* (see
//! `decisions`), and requests wait. Then it is *serving*, in rounds: each round sends what is queued, applies a page of the
//! log, and answers those who wait if that page was the last. Any error from the database makes it disconnected again.

mod following;
mod import;
mod joining;
mod sending;

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use tracing::{error, info};

use super::database::{Database, DatabaseError, Identity};
use super::decisions::{self, Role};
use super::facts::NodeFacts;
use super::file_copy::FileCopy;
use super::key_copy::KeyCopy;
use super::postponed::Postponed;
use super::spool::Spool;
use super::{digest_of, runtime, time_limit};
use crate::config::Config;
use crate::model::budget::{self, STACK_BYTES};
use crate::model::pack::encode;
use crate::store::Stores;
use crate::store::replication::{
    ClusterClient, ClusterError, Done, Entry, Position, PositionFile, Replication, Stored,
};
use crate::wire::crypto::MasterKey;

/// How often the key files are compared, and the log is read even without a notification.
const TICK: Duration = Duration::from_millis(500);
const HEARTBEAT: Duration = Duration::from_secs(2);
/// How often the content of every key file is read.
const THOROUGH_PERIOD: Duration = Duration::from_secs(60);
const EXPIRY_PERIOD: Duration = Duration::from_secs(60);

/// The daemon's side. The replicator calls it, so it must not wait for anything that waits for the cluster.
pub trait Follower: Send {
    /// The files have the record by now. `is_live` is false for what happened before the daemon started, or before a restore.
    fn take(&mut self, stored: &Stored, is_live: bool);
    /// What `master status` shows of this node.
    fn facts(&mut self) -> NodeFacts;
    fn config(&self) -> Arc<Config>;
}

struct Replicator {
    client: Arc<ClusterClient>,
    role: Role,
    config: Arc<Config>,
    identity: Identity,
    follower: Option<Box<dyn Follower>>,
    files: FileCopy,
    keys: KeyCopy,
    /// Only the daemon and an export have these two.
    spool: Option<Spool>,
    postponed: Option<Postponed>,
    position: Option<Position>,
    /// The position as its file has it.
    saved: Option<Position>,
    /// Whether this process has compared all keys in this epoch.
    has_joined: bool,
    has_new_keys: bool,
    /// Is told how the first connection went.
    starter: Option<SyncSender<Result<String, String>>>,
    /// What an import has to say.
    report: String,
    last_fault: String,
}

/// The work that recurs on one connection.
struct Chores {
    keys: Timer,
    thorough: Timer,
    heartbeat: Timer,
    expiry: Timer,
    /// The record after which the removal of expired ones goes on, or 0 if none is under way.
    expired_to: i64,
}

struct Timer {
    due: Instant,
    period: Duration,
}

/// A request that is answered once this node has caught up.
struct Waiter {
    done: Done,
    /// For a commit or a claim, whether the database took it.
    was_written: Option<bool>,
}

/// Blocks until the process has caught up, and gives what an import has to say. A daemon that has followed the database
/// before also starts while it is unavailable.
pub fn start(
    config: &Arc<Config>,
    master: &MasterKey,
    role: Role,
    stores: &Stores,
    follower: Option<Box<dyn Follower>>,
) -> Result<String, String> {
    let Replication::Postgres(client) = &stores.replication else { return Ok(String::new()) };
    // While it started, the daemon may have rewritten files, as for another release of Salt. They can be older than the
    // database's records, so they are not sent.
    client.take_changed();
    let key = master.derive(b"saltern store").map_err(|error| error.to_string())?;
    let (starter, started) = sync_channel(1);
    let position = PositionFile::new(&config.cachedir).read();
    let mut replicator = Replicator {
        client: client.clone(),
        role,
        identity: Identity { instance: client.instance, master: digest_of(master), key },
        follower,
        files: FileCopy::new(config.clone(), stores),
        keys: KeyCopy::new(&config.pki_dir),
        spool: None,
        postponed: None,
        position,
        saved: position,
        has_joined: false,
        has_new_keys: false,
        starter: Some(starter),
        report: String::new(),
        last_fault: String::new(),
        config: config.clone(),
    };
    if matches!(role, Role::Node | Role::Export) {
        let spool =
            Spool::open(&config.cachedir, config.limits.store_spool_bytes).map_err(|error| error.to_string())?;
        client.status_mut().spool_bytes = spool.bytes;
        replicator.spool = Some(spool);
        replicator.postponed = Some(Postponed::open(&config.cachedir).map_err(|error| error.to_string())?);
    }
    let runtime = runtime()?;
    let work = move || {
        while let Err(fault) = budget::catch(|| runtime.block_on(replicator.run())) {
            replicator.note_outage(&DatabaseError::Unavailable(fault.to_string()));
            std::thread::sleep(TICK);
        }
    };
    let thread = std::thread::Builder::new().name("store".into()).stack_size(STACK_BYTES).spawn(work);
    thread.map_err(|error| format!("cannot start a thread: {error}"))?;
    started.recv().map_err(|error| error.to_string())?
}

impl Replicator {
    async fn run(&mut self) {
        loop {
            let error = match self.connect().await {
                Ok(database) => self.serve(&database).await.expect_err("it serves until there is an error"),
                Err(error) => error,
            };
            self.note_outage(&error);
            self.while_disconnected(tokio::time::sleep(TICK)).await;
        }
    }

    async fn connect(&mut self) -> Result<Database, DatabaseError> {
        let config = self.config.clone();
        let identity = self.identity.clone();
        let options = config.store.as_ref().expect("a client is made only with these options");
        let connecting = Database::connect(options, &identity, time_limit(&config), self.client.has_work.clone());
        self.while_disconnected(connecting).await
    }

    /// Awaits `work`, and meanwhile spools or fails every request, so that nobody waits for a database that is unavailable.
    async fn while_disconnected<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            let entries = self.client.take_entries();
            self.spool_or_fail(entries);
            tokio::select! {
                outcome = &mut work => return outcome,
                () = self.client.has_work.notified() => {}
            }
        }
    }

    async fn serve(&mut self, database: &Database) -> Result<(), DatabaseError> {
        if self.role == Role::Node {
            let slot = database.take_node_slot().await?;
            self.client.status_mut().node_slot = slot;
        }
        self.join(database).await?;
        let mut chores = Chores::new();
        let mut waiters = Vec::new();
        loop {
            let mut entries = self.client.take_entries();
            match self.round(database, &mut chores, &mut entries, &mut waiters).await {
                Ok(true) => {}
                Ok(false) => continue,
                Err(error) => {
                    self.note_outage(&error);
                    for waiter in waiters {
                        waiter.fail(self.outage());
                    }
                    self.spool_or_fail(entries);
                    return Err(error);
                }
            }
            self.note_caught_up();
            for waiter in waiters.drain(..) {
                waiter.answer();
            }
            if self.spool.as_ref().is_none_or(|spool| spool.bytes == 0) && !self.client.has_unsent_changes() {
                _ = tokio::time::timeout(TICK, self.client.has_work.notified()).await;
            }
        }
    }

    /// Says whether it has caught up. After an error, `entries` has those that it has not dealt with.
    async fn round(
        &mut self,
        database: &Database,
        chores: &mut Chores,
        entries: &mut VecDeque<Entry>,
        waiters: &mut Vec<Waiter>,
    ) -> Result<bool, DatabaseError> {
        let wants_keys = self.client.take_wish_for_keys();
        let wants_heartbeat = self.client.take_wish_for_heartbeat();
        if self.role == Role::Node && (chores.keys.fire() || wants_keys) {
            self.restore_key_folders(database).await?;
            self.send_key_changes(database, chores.thorough.fire()).await?;
        }
        self.send_spool(database).await?;
        self.send_changed_files(database).await?;
        self.send_entries(database, entries, waiters).await?;
        let mut has_caught_up = true;
        if matches!(self.role, Role::Node | Role::Export) {
            has_caught_up = self.follow(database).await?;
        } else if self.role == Role::KeysAlone && !waiters.is_empty() {
            self.follow_keys(database).await?;
        }
        let is_serving = self.role == Role::Node && (has_caught_up || self.starter.is_none());
        if is_serving && (chores.heartbeat.fire() || wants_heartbeat) {
            self.heartbeat(database).await?;
            if self.client.is_leader() && (chores.expired_to > 0 || chores.expiry.fire()) {
                let keep =
                    self.follower.as_ref().map_or(Duration::ZERO, |follower| follower.config().keep_jobs_seconds);
                chores.expired_to = database.remove_expired(chores.expired_to, keep).await?;
            }
        }
        Ok(has_caught_up)
    }

    async fn send_entries(
        &mut self,
        database: &Database,
        entries: &mut VecDeque<Entry>,
        waiters: &mut Vec<Waiter>,
    ) -> Result<(), DatabaseError> {
        while !entries.is_empty() {
            self.send_records(database, entries).await?;
            let (outcome, done) = match entries.pop_front_if(|entry| !matches!(entry, Entry::Record(..))) {
                Some(Entry::CatchUp(done)) => (Ok(None), done),
                Some(Entry::Claim(claim, done)) => (database.claim(&claim).await.map(Some), done),
                Some(Entry::Commit(records, condition, done)) => {
                    (database.append(&records, &condition).await.map(Some), done)
                }
                _ => continue,
            };
            match outcome {
                Ok(was_written) => waiters.push(Waiter { done, was_written }),
                Err(error) => {
                    done(Err(ClusterError::Indeterminate(self.client.describe_outage(&error))));
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    async fn heartbeat(&mut self, database: &Database) -> Result<(), DatabaseError> {
        let facts = self.follower.as_mut().map(|follower| encode(&follower.facts())).unwrap_or_default();
        let asked = Instant::now();
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let name = match self.config.interface {
            any if any.is_unspecified() => format!("{host}:{}", self.config.ret_port),
            address => format!("{host}/{}", std::net::SocketAddr::new(address, self.config.ret_port)),
        };
        let was_leader = self.client.status_mut().leader_confirmed.is_some();
        let nodes = database.heartbeat(&name, was_leader, &facts).await?;
        let is_leader = nodes.iter().any(|node| node.instance == self.identity.instance && node.is_leader);
        if is_leader && !was_leader {
            info!("This node leads: it runs the schedule and heals pillars");
        }
        {
            let mut status = self.client.status_mut();
            status.nodes = nodes;
            status.leader_confirmed = is_leader.then_some(asked);
        }
        self.save_position();
        Ok(())
    }

    fn note_caught_up(&mut self) {
        let had_outage = self.client.status_mut().outage.take().is_some();
        if had_outage && self.role == Role::Node {
            info!("The store {} is in use", self.client.name);
            self.last_fault.clear();
        }
        if let Some(starter) = self.starter.take() {
            _ = starter.send(Ok(std::mem::take(&mut self.report)));
        }
    }

    fn note_outage(&mut self, error: &DatabaseError) {
        let reason = self.client.describe_outage(error);
        {
            let mut status = self.client.status_mut();
            status.outage = Some(reason.clone());
            status.leader_confirmed = None;
        }
        if let Some(starter) = self.starter.take() {
            if !decisions::starts_despite(error, self.role, self.saved) {
                _ = starter.send(Err(reason));
                return;
            }
            _ = starter.send(Ok(String::new()));
        }
        if self.role == Role::Node {
            self.note_fault(&format!("Jobs and key changes are refused, and returns are spooled: {reason}"));
        }
    }

    /// The answer to a request while this node is disconnected.
    fn outage(&self) -> ClusterError {
        ClusterError::Unavailable(self.client.status_mut().outage.clone().unwrap_or_default())
    }

    /// Logs a fault when it first appears.
    fn note_fault(&mut self, fault: &dyn std::fmt::Display) {
        let fault = fault.to_string();
        if fault != self.last_fault {
            error!("{fault}");
            self.last_fault = fault;
        }
    }
}

impl Chores {
    fn new() -> Self {
        let now = Instant::now();
        Chores {
            keys: Timer { due: now, period: TICK },
            // Joining has just read every key.
            thorough: Timer { due: now + THOROUGH_PERIOD, period: THOROUGH_PERIOD },
            heartbeat: Timer { due: now, period: HEARTBEAT },
            expiry: Timer { due: now, period: EXPIRY_PERIOD },
            expired_to: 0,
        }
    }
}

impl Timer {
    /// Says whether it is due, and if so starts the next period.
    fn fire(&mut self) -> bool {
        let now = Instant::now();
        let is_due = now >= self.due;
        if is_due {
            self.due = now + self.period;
        }
        is_due
    }
}

impl Waiter {
    fn answer(self) {
        (self.done)(if self.was_written == Some(false) { Err(ClusterError::Conflict) } else { Ok(()) });
    }

    /// A commit that went through stands, even if this node has not seen it take effect.
    fn fail(self, error: ClusterError) {
        (self.done)(if self.was_written == Some(true) { Ok(()) } else { Err(error) });
    }
}
