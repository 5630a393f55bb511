//! The thread of the control stream: keys, tokens, publications, and this node's heartbeat.
//!
//! It goes through three states. While *disconnected*, it tries to connect every half second; meanwhile it remembers changed
//! files, and fails every other request at once. Once connected it is *joining* (see `decisions`), and requests wait. Then it
//! is *serving*, in rounds: each round sends what is queued, applies a page of the log, and answers those who wait if that
//! page was the last. Any error from the database, other than a rejected record, makes it disconnected again.

mod following;
mod import;
mod joining;
mod key_changes;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use tracing::info;

use super::database::{Database, DatabaseError};
use super::decisions::{self, Role};
use super::key_copy::KeyCopy;
use super::recent::Recent;
use super::sender::Sender;
use super::threads::{RETRY_PERIOD, Setup, Timer, start_thread};
use crate::model::pack::encode;
use crate::store::replication::{ClusterClient, ClusterError, Done, Entry, Position, Progress, Record, Stream};

/// How often the key files are compared, and the log is read even without a notification.
const TICK: Duration = Duration::from_millis(500);
const HEARTBEAT: Duration = Duration::from_secs(2);
/// How often the content of every key file is read.
const THOROUGH_PERIOD: Duration = Duration::from_secs(60);

struct Control {
    setup: Arc<Setup>,
    client: Arc<ClusterClient>,
    role: Role,
    sender: Sender,
    keys: KeyCopy,
    /// The changes to keys that it has lately applied, whichever node made them.
    recent_keys: Recent<Record>,
    position: Option<Position>,
    /// As its file has it.
    saved: Option<Progress>,
    /// Whether this process has compared all keys in this epoch.
    has_joined: bool,
    has_new_keys: bool,
    /// Is told how the first connection went.
    starter: Option<SyncSender<Result<String, String>>>,
    /// What an import has to say.
    report: String,
}

/// The work that recurs on one connection.
struct Chores {
    keys: Timer,
    thorough: Timer,
    heartbeat: Timer,
}

/// A request that is answered once this node has caught up.
struct Waiter {
    done: Done,
    /// For a commit or a claim, whether the database took it.
    was_written: Option<bool>,
}

/// Blocks until the process has caught up on control, and gives what an import has to say. A daemon that has followed the
/// database before also starts while it is unavailable.
pub fn start(setup: Arc<Setup>, role: Role, saved: Option<Progress>) -> Result<String, String> {
    let client = setup.client.clone();
    let sender = Sender::new(client.clone(), Stream::Control, setup.files.clone());
    let (starter, started) = sync_channel(1);
    let control = Control {
        client,
        role,
        sender,
        keys: KeyCopy::new(&setup.config.pki_dir),
        recent_keys: Recent::new(),
        position: saved.map(|saved| saved.control),
        saved,
        has_joined: false,
        has_new_keys: false,
        starter: Some(starter),
        report: String::new(),
        setup,
    };
    start_thread(Stream::Control, control, Control::run, Control::note_outage)?;
    started.recv().map_err(|error| error.to_string())?
}

impl Control {
    async fn run(&mut self) {
        loop {
            let error = match self.sender.connect(&self.setup.config, &self.setup.identity).await {
                Ok(database) => self.serve(&database).await.expect_err("it serves until there is an error"),
                Err(error) => error,
            };
            self.note_outage(&error);
            self.sender.while_disconnected(tokio::time::sleep(RETRY_PERIOD)).await;
        }
    }

    async fn serve(&mut self, database: &Database) -> Result<(), DatabaseError> {
        if self.role == Role::Node {
            let slot = database.take_node_slot().await?;
            self.client.status_mut().node_slot = slot;
        }
        self.join(database).await?;
        let mut chores = Chores {
            keys: Timer::due_now(TICK),
            // Joining has just read every key.
            thorough: Timer::due_after(THOROUGH_PERIOD),
            heartbeat: Timer::due_now(HEARTBEAT),
        };
        let mut waiters = Vec::new();
        loop {
            let mut entries = self.sender.queue().take_batch();
            match self.round(database, &mut chores, &mut entries, &mut waiters).await {
                Ok(true) => {}
                Ok(false) => continue,
                Err(error) => {
                    self.note_outage(&error);
                    self.sender.spool_or_fail(entries);
                    for waiter in waiters {
                        waiter.fail(self.sender.outage());
                    }
                    return Err(error);
                }
            }
            self.note_caught_up();
            for waiter in waiters.drain(..) {
                waiter.answer();
            }
            if !self.sender.queue().has_entries() {
                _ = tokio::time::timeout(TICK, self.sender.queue().has_work.notified()).await;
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
            self.recent_keys.forget_old();
        }
        let began = Instant::now();
        self.sender.send_changed_files(database).await?;
        while !self.sender.has_sent_files(began) {
            self.sender.send_changed_files(database).await?;
        }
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
            self.sender.send_front(database, entries).await?;
            let (outcome, done) = match entries.pop_front() {
                Some(Entry::CatchUp(done) | Entry::Flush(done)) => (Ok(None), done),
                Some(Entry::Claim(claim, done)) => (database.claim(&claim).await.map(Some), done),
                Some(Entry::Commit(records, condition, done)) => {
                    (self.sender.commit(database, &records, &condition).await.map(Some), done)
                }
                Some(Entry::Record(..)) | None => continue,
            };
            match outcome {
                Ok(was_written) => waiters.push(Waiter { done, was_written }),
                Err(error @ DatabaseError::Rejected(_)) => done(Err(ClusterError::Rejected(error.to_string()))),
                Err(error) => {
                    done(Err(ClusterError::Indeterminate(self.client.describe_outage(&error))));
                    return Err(error);
                }
            }
        }
        Ok(())
    }

    async fn heartbeat(&mut self, database: &Database) -> Result<(), DatabaseError> {
        let facts = self.setup.follower.as_ref().map(|follower| encode(&follower.facts())).unwrap_or_default();
        let asked = Instant::now();
        let was_leader = self.client.status_mut().leader_confirmed.is_some();
        let nodes = database.heartbeat(&self.client.node_name, was_leader, &facts).await?;
        let is_leader = nodes.iter().any(|node| node.instance == self.client.instance && node.is_leader);
        if is_leader && !was_leader {
            info!("This node leads: it runs the schedule and heals pillars");
        }
        {
            let mut status = self.client.status_mut();
            status.nodes = nodes;
            status.leader_confirmed = is_leader.then_some(asked);
        }
        self.save_progress();
        Ok(())
    }

    fn note_caught_up(&mut self) {
        let had_outage = self.client.status_mut().of(Stream::Control).outage.take().is_some();
        if had_outage && self.role == Role::Node {
            info!("The store {} is in use", self.client.name);
            self.sender.forget_fault();
        }
        if let Some(starter) = self.starter.take() {
            _ = starter.send(Ok(std::mem::take(&mut self.report)));
        }
    }

    fn note_outage(&mut self, error: &DatabaseError) {
        let reason = self.client.describe_outage(error);
        {
            let mut status = self.client.status_mut();
            status.of(Stream::Control).outage = Some(reason.clone());
            status.leader_confirmed = None;
        }
        if let Some(starter) = self.starter.take() {
            if !decisions::starts_despite(error, self.role, self.saved.map(|saved| saved.control)) {
                _ = starter.send(Err(reason));
                return;
            }
            _ = starter.send(Ok(String::new()));
        }
        if self.role == Role::Node {
            self.sender.note_fault(&format!("Jobs and key changes are refused, and returns are spooled: {reason}"));
        }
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
