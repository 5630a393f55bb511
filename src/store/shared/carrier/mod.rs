//! The thread that sends this node's records and applies those of the others. Each round sends, and then follows.

mod following;
mod joining;
mod sending;

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use tracing::{error, info};

use super::database::{Database, Stored, Trouble};
use super::file_copy::FileCopy;
use super::key_copy::KeyCopy;
use super::position::{Position, PositionFile};
use super::postponed::Postponed;
use super::spool::Spool;
use super::{Done, Entry, IS_CARRIER, Identity, LINK, Link, Standing, runtime, time_limit};
use crate::config::Config;
use crate::model::budget::{self, STACK_BYTES};
use crate::store::jobs::JobCache;
use crate::store::minion_data::MinionData;
use crate::wire::crypto::MasterKey;

/// How often the key files are looked at, and the store without having been told to.
const TICK: Duration = Duration::from_millis(500);
const HEARTBEAT: Duration = Duration::from_secs(2);
const THOROUGH_PERIOD: Duration = Duration::from_secs(60);
const TIDYING_PERIOD: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// The daemon.
    Node,
    /// `master key` beside a running daemon, which keeps the files.
    Guest,
    /// `master key` without one.
    Keys,
    Import,
    Export,
}

/// The daemon's side. The carrier calls it, so it must not wait for anything that waits for the store.
pub trait Follower: Send {
    /// The files have the record by now. `is_news` is false for what happened before the daemon started, or before the history changed.
    fn take(&mut self, stored: &Stored, is_news: bool);
    /// What `master status` shows of this node, packed.
    fn facts(&mut self) -> Vec<u8>;
    fn config(&self) -> Arc<Config>;
}

struct Carrier {
    link: &'static Link,
    config: Arc<Config>,
    identity: Identity,
    follower: Option<Box<dyn Follower>>,
    files: FileCopy,
    keys: KeyCopy,
    /// Only the daemon and an export have these two.
    spool: Option<Spool>,
    postponed: Option<Postponed>,
    position: Option<Position>,
    saved: Option<Position>,
    /// Whether this process has compared all keys in this epoch.
    has_joined: bool,
    has_new_keys: bool,
    /// Is told how the first connection went.
    starter: Option<SyncSender<Result<String, String>>>,
    report: String,
    last_fault: String,
}

/// When each chore is next due.
struct Chores {
    keys: Instant,
    thorough: Instant,
    beat: Instant,
    tidying: Instant,
    tidied_to: i64,
}

/// Blocks until the process has caught up, and gives what an import or export has to say. A daemon that has followed
/// the store before also starts while it is away.
pub fn start(
    config: &Arc<Config>,
    master: &MasterKey,
    role: Role,
    stores: (Arc<MinionData>, Arc<JobCache>),
    follower: Option<Box<dyn Follower>>,
) -> Result<String, String> {
    let options = config.store.as_ref().ok_or("`saltern: store` names no database")?;
    let identity = Identity::of(master).map_err(|error| error.to_string())?;
    let spool = matches!(role, Role::Node | Role::Export)
        .then(|| Spool::open(&config.cachedir, config.limits.store_spool_bytes));
    let spool = spool.transpose().map_err(|error| error.to_string())?;
    let postponed = spool.as_ref().map(|_| Postponed::open(&config.cachedir));
    let postponed = postponed.transpose().map_err(|error| error.to_string())?;
    let trouble = Some("the store has not been reached yet".into());
    let spool_bytes = spool.as_ref().map_or(0, |spool| spool.bytes);
    let link = LINK.get_or_init(|| Link {
        queue: Default::default(),
        standing: Standing { trouble, spool_bytes, ..Standing::default() }.into(),
        has_work: Arc::default(),
        queue_bytes: config.limits.store_queue_bytes,
        brief_wait: time_limit(config) / 5,
        name: options.to_string(),
        instance: identity.instance,
        role,
    });
    let ((starter, started), position) = (sync_channel(1), PositionFile::new(&config.cachedir).read());
    let mut carrier = Carrier {
        link,
        identity,
        follower,
        files: FileCopy::new(config.clone(), stores.0, stores.1),
        keys: KeyCopy::new(&config.pki_dir),
        spool,
        postponed,
        position,
        saved: position,
        has_joined: false,
        has_new_keys: false,
        starter: Some(starter),
        report: String::new(),
        last_fault: String::new(),
        config: config.clone(),
    };
    let runtime = runtime()?;
    let work = move || {
        IS_CARRIER.set(true);
        while let Err(fault) = budget::catch(|| runtime.block_on(carrier.run())) {
            carrier.note_trouble(&Trouble::Away(fault.to_string()));
            std::thread::sleep(TICK);
        }
    };
    let thread = std::thread::Builder::new().name("store".into()).stack_size(STACK_BYTES).spawn(work);
    thread.map_err(|error| format!("cannot start a thread: {error}"))?;
    started.recv().map_err(|error| error.to_string())?
}

impl Carrier {
    async fn run(&mut self) {
        loop {
            let trouble = match self.connect().await {
                Ok(database) => self.serve(&database).await.expect_err("it serves until there is trouble"),
                Err(trouble) => trouble,
            };
            self.note_trouble(&trouble);
            self.do_without(tokio::time::sleep(TICK)).await;
        }
    }

    async fn connect(&mut self) -> Result<Database, Trouble> {
        let (config, identity, news) = (self.config.clone(), self.identity.clone(), self.link.has_work.clone());
        let options = config.store.as_ref().expect("it was checked at the start");
        self.do_without(Database::connect(options, &identity, time_limit(&config), news)).await
    }

    /// Answers all who ask while `work` goes on.
    async fn do_without<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            let entries = self.take_entries();
            self.turn_away(entries);
            tokio::select! {
                outcome = &mut work => return outcome,
                () = self.link.has_work.notified() => {}
            }
        }
    }

    async fn serve(&mut self, database: &Database) -> Result<(), Trouble> {
        if self.link.role == Role::Node {
            let seat = database.take_seat().await?;
            self.link.standing.lock().seat = seat;
        }
        self.join(database).await?;
        let now = Instant::now();
        let mut chores = Chores { keys: now, thorough: now + THOROUGH_PERIOD, beat: now, tidying: now, tidied_to: 0 };
        let mut waiting = Vec::new();
        loop {
            let mut entries = self.take_entries();
            match self.round(database, &mut chores, &mut entries, &mut waiting).await {
                Ok(true) => {}
                Ok(false) => continue,
                Err(trouble) => {
                    self.note_trouble(&trouble);
                    waiting.into_iter().for_each(|(done, held)| done(self.outcome_despite_trouble(held)));
                    self.turn_away(entries);
                    return Err(trouble);
                }
            }
            if self.link.standing.lock().trouble.take().is_some() && self.link.role == Role::Node {
                info!("The store {} is in use", self.link.name);
                self.last_fault.clear();
            }
            self.starter.take().map(|starter| starter.send(Ok(std::mem::take(&mut self.report))));
            std::mem::take(&mut waiting).into_iter().for_each(|(done, held)| done(Ok(held.unwrap_or(true))));
            if self.spool.as_ref().is_none_or(|spool| spool.bytes == 0) && self.link.queue.lock().changed.is_empty() {
                _ = tokio::time::timeout(TICK, self.link.has_work.notified()).await;
            }
        }
    }

    /// Says whether it has caught up. Leaves in `entries` what it has not dealt with. Those `waiting` have the outcome of
    /// their commit, if any.
    async fn round(
        &mut self,
        database: &Database,
        chores: &mut Chores,
        entries: &mut VecDeque<Entry>,
        waiting: &mut Vec<(Done, Option<bool>)>,
    ) -> Result<bool, Trouble> {
        let (wants_keys, wants_beat) = {
            let mut queue = self.link.queue.lock();
            (std::mem::take(&mut queue.wants_keys_compared), std::mem::take(&mut queue.wants_roll_call))
        };
        let is_due =
            |time: &mut Instant, period| (Instant::now() >= *time).then(|| *time = Instant::now() + period).is_some();
        if self.link.role == Role::Node && is_due(&mut chores.keys, TICK) | wants_keys {
            self.restore_key_folders(database).await?;
            self.send_key_changes(database, is_due(&mut chores.thorough, THOROUGH_PERIOD)).await?;
        }
        self.send_spool(database).await?;
        self.send_changed_files(database).await?;
        while !entries.is_empty() {
            self.send_records(database, entries).await?;
            match entries.pop_front_if(|entry| !matches!(entry, Entry::Record(..))) {
                Some(Entry::CatchUp(done)) => waiting.push((done, None)),
                Some(Entry::Claim(claim, done)) => settle(database.claim(&claim).await, done, waiting, self.link)?,
                Some(Entry::Commit(records, condition, done)) => {
                    settle(database.append(&records, &condition).await, done, waiting, self.link)?
                }
                _ => {}
            }
        }
        let mut has_caught_up = true;
        if matches!(self.link.role, Role::Node | Role::Export) {
            has_caught_up = self.follow(database).await?;
        } else if self.link.role == Role::Keys && !waiting.is_empty() {
            self.follow_keys(database).await?;
        }
        let is_serving = self.link.role == Role::Node && (has_caught_up || self.starter.is_none());
        if is_serving && is_due(&mut chores.beat, HEARTBEAT) | wants_beat {
            self.beat(database).await?;
            if self.link.is_leader() && (chores.tidied_to > 0 || is_due(&mut chores.tidying, TIDYING_PERIOD)) {
                let keep =
                    self.follower.as_ref().map_or(Duration::ZERO, |follower| follower.config().keep_jobs_seconds);
                chores.tidied_to = database.tidy(chores.tidied_to, keep).await?;
            }
        }
        Ok(has_caught_up)
    }

    /// A commit that went through stands, even if this node has not seen it take effect.
    fn outcome_despite_trouble(&self, held: Option<bool>) -> Result<bool, String> {
        held.filter(|held| *held).ok_or_else(|| self.link.standing().trouble.unwrap_or_default())
    }

    fn take_entries(&self) -> VecDeque<Entry> {
        let mut queue = self.link.queue.lock();
        queue.bytes = 0;
        std::mem::take(&mut queue.entries)
    }

    async fn beat(&mut self, database: &Database) -> Result<(), Trouble> {
        let (facts, asked) =
            (self.follower.as_mut().map(|follower| follower.facts()).unwrap_or_default(), Instant::now());
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let name = match self.config.interface {
            any if any.is_unspecified() => format!("{host}:{}", self.config.ret_port),
            address => format!("{host}/{}", std::net::SocketAddr::new(address, self.config.ret_port)),
        };
        let was_leader = self.link.standing.lock().led.is_some();
        let nodes = database.beat(&name, was_leader, &facts).await?;
        let is_leader = nodes.iter().any(|node| node.instance == self.identity.instance && node.is_leader);
        if is_leader && !was_leader {
            info!("This node leads: it runs the schedule and heals pillars");
        }
        {
            let mut standing = self.link.standing.lock();
            (standing.nodes, standing.led) = (nodes, is_leader.then_some(asked));
        }
        self.save_position();
        Ok(())
    }

    fn note_trouble(&mut self, trouble: &Trouble) {
        let reason = self.link.away(trouble);
        {
            let mut standing = self.link.standing.lock();
            (standing.trouble, standing.led) = (Some(reason.clone()), None);
        }
        let goes_on = self.link.role == Role::Node && self.saved.is_some() && matches!(trouble, Trouble::Away(_));
        match self.starter.take() {
            Some(starter) if !goes_on => {
                _ = starter.send(Err(reason));
                return;
            }
            Some(starter) => _ = starter.send(Ok(String::new())),
            None => {}
        }
        if self.link.role == Role::Node {
            self.note_fault(&format!("Jobs and key changes are refused, and returns are spooled: {reason}"));
        }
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

fn settle(
    outcome: Result<bool, Trouble>,
    done: Done,
    waiting: &mut Vec<(Done, Option<bool>)>,
    link: &Link,
) -> Result<(), Trouble> {
    match outcome {
        Ok(held) => waiting.push((done, Some(held))),
        Err(trouble) => {
            done(Err(format!("{}; whether this took effect is not known", link.away(&trouble))));
            return Err(trouble);
        }
    }
    Ok(())
}
