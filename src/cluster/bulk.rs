//! The threads of the streams other than control: one for the minions' data, and one for history.
//!
//! Each works in rounds, in which it sends a batch and applies a few pages. It reads the log only as far as control has,
//! so a node has a minion's key before its data, and as a rule a job before its returns. When history has fallen far behind,
//! the thread goes on with the newest records, and works off the *backlog* that it has skipped beside them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use super::database::{Database, DatabaseError, Expiry};
use super::decisions;
use super::sender::Sender;
use super::threads::{RETRY_PERIOD, Setup, Timer, start_thread};
use crate::store::replication::{Done, Entry, Kind, Position, Stored, Stream};
use crate::util::metrics::STORE_RECORDS;

/// Well within the time after which the database ends an idle session.
const IDLE_PERIOD: Duration = Duration::from_secs(5);
const EXPIRY_PERIOD: Duration = Duration::from_secs(60);
/// Whoever waited for older returns has given up, and those who wait for new ones must not.
const BACKLOG_AGE: Duration = Duration::from_secs(30);
/// A node reads what all the others write, so reading gets more of a round than sending does.
const PAGES_IN_ROUND: usize = 4;

struct Bulk {
    setup: Arc<Setup>,
    stream: Stream,
    sender: Sender,
    /// The last record that it has applied or put into the backlog.
    position: Option<Position>,
    backlog: VecDeque<Stretch>,
    /// The records up to here were written before the process started.
    started_at: i64,
    /// When the record at `position` was written, unless it has caught up.
    behind_since: Option<Instant>,
    /// Is dropped when the first attempt to connect has ended.
    starter: Option<SyncSender<()>>,
}

/// Records of the backlog.
struct Stretch {
    after: i64,
    until: i64,
    behind_since: Instant,
}

/// The work that recurs on one connection.
struct Chores {
    idle: Timer,
    expiry: Timer,
    /// How the removal of expired records goes on, if it is under way.
    step: Option<Expiry>,
}

enum Waiter {
    /// Until the records up to this one are applied.
    CatchUp(Position, Done),
    /// Until the files that had changed by then are sent.
    Flush(Instant, Done),
}

/// Blocks until the thread has tried to connect. It goes on from the stream's position in the status.
pub fn start(setup: Arc<Setup>, stream: Stream) -> Result<(), String> {
    let position = setup.client.status_mut().of(stream).position;
    let sender = Sender::new(setup.client.clone(), stream, setup.files.clone());
    let started_at = setup.client.status_mut().of(Stream::Control).position.map_or(0, |control| control.seq);
    let (starter, started) = sync_channel(0);
    let bulk = Bulk {
        setup,
        stream,
        sender,
        position,
        backlog: VecDeque::new(),
        started_at,
        behind_since: None,
        starter: Some(starter),
    };
    start_thread(stream, bulk, Bulk::run, Bulk::note_outage)?;
    _ = started.recv();
    Ok(())
}

impl Bulk {
    async fn run(&mut self) {
        loop {
            // Control goes first, since it migrates the schema and notices lost records.
            let outage = self.setup.client.status_mut().of(Stream::Control).outage.clone();
            if outage.is_some() {
                self.setup.client.status_mut().of(self.stream).outage = outage;
                self.starter = None;
                self.sender.while_disconnected(tokio::time::sleep(RETRY_PERIOD / 10)).await;
                continue;
            }
            let error = match self.sender.connect(&self.setup.config, &self.setup.identity).await {
                Ok(database) => self.serve(&database).await.expect_err("it serves until there is an error"),
                Err(error) => error,
            };
            self.note_outage(&error);
            self.sender.while_disconnected(tokio::time::sleep(RETRY_PERIOD)).await;
        }
    }

    async fn serve(&mut self, database: &Database) -> Result<(), DatabaseError> {
        self.sender.resume(database).await?;
        self.setup.client.status_mut().of(self.stream).outage = None;
        self.starter = None;
        let mut waiters = Vec::new();
        let mut chores =
            Chores { idle: Timer::due_now(IDLE_PERIOD), expiry: Timer::due_now(EXPIRY_PERIOD), step: None };
        loop {
            let mut entries = self.sender.queue().take_batch();
            if let Err(error) = self.round(database, &mut chores, &mut entries, &mut waiters).await {
                self.note_outage(&error);
                self.sender.spool_or_fail(entries);
                for Waiter::CatchUp(_, done) | Waiter::Flush(_, done) in waiters {
                    done(Err(self.sender.outage()));
                }
                return Err(error);
            }
            for Waiter::CatchUp(_, done) | Waiter::Flush(_, done) in
                waiters.extract_if(.., |waiter| self.has_done(waiter))
            {
                done(Ok(()));
            }
            if !self.has_work() && chores.step.is_none() {
                _ = tokio::time::timeout(IDLE_PERIOD, self.sender.queue().has_work.notified()).await;
            }
        }
    }

    /// After an error, `entries` has those that it has not dealt with.
    async fn round(
        &mut self,
        database: &Database,
        chores: &mut Chores,
        entries: &mut VecDeque<Entry>,
        waiters: &mut Vec<Waiter>,
    ) -> Result<(), DatabaseError> {
        let control = self.setup.client.status_mut().of(Stream::Control).position;
        let control = control.ok_or(DatabaseError::Unavailable("it has not been read yet".into()))?;
        while !entries.is_empty() {
            self.sender.send_front(database, entries).await?;
            match entries.pop_front() {
                Some(Entry::CatchUp(done)) => waiters.push(Waiter::CatchUp(control, done)),
                Some(Entry::Flush(done)) => waiters.push(Waiter::Flush(Instant::now(), done)),
                _ => {}
            }
        }
        self.sender.send_changed_files(database).await?;
        if self.stream == Stream::History {
            self.sender.send_spool(database).await?;
            self.expire(database, chores).await?;
        }
        self.follow(database, control).await?;
        if chores.idle.fire() || database.is_closed() {
            database.head().await?;
        }
        Ok(())
    }

    async fn follow(&mut self, database: &Database, control: Position) -> Result<(), DatabaseError> {
        let mut position = self.position.filter(|own| own.epoch == control.epoch).unwrap_or_else(|| {
            self.backlog.clear();
            Position { seq: 0, ..control }
        });
        for _ in 0..PAGES_IN_ROUND {
            if position.seq >= control.seq {
                break;
            }
            (position.seq, self.behind_since) = self.apply_page(database, position, control.seq).await?;
            if let Some(behind_since) = self.behind_since
                && self.stream == Stream::History
                && (behind_since.elapsed() > BACKLOG_AGE || position.seq <= self.started_at)
            {
                self.backlog.push_back(Stretch { after: position.seq, until: control.seq, behind_since });
                (position.seq, self.behind_since) = (control.seq, None);
            }
            self.position = Some(position);
        }
        self.position = Some(position);
        if let Some(&Stretch { after, until, .. }) = self.backlog.front() {
            match self.apply_page(database, Position { seq: after, ..control }, until).await? {
                (after, Some(behind_since)) => self.backlog[0] = Stretch { after, until, behind_since },
                (_, None) => _ = self.backlog.pop_front(),
            }
        }
        let mut status = self.setup.client.status_mut();
        status.of(self.stream).position = self.applied();
        status.of(self.stream).behind_since =
            self.backlog.front().map(|stretch| stretch.behind_since).or(self.behind_since);
        Ok(())
    }

    /// Gives the number that it has reached, and unless that is `until`, when its record was written.
    async fn apply_page(
        &mut self,
        database: &Database,
        from: Position,
        until: i64,
    ) -> Result<(i64, Option<Instant>), DatabaseError> {
        let is_in_epoch = |stored: &Stored| decisions::is_in_epoch(Some(from), stored.seq);
        // A job's record may be replaced, so only one from before a restore is known to be the same.
        let has = |stored: &Stored| {
            (stored.record.kind == Kind::Return || !is_in_epoch(stored)) && self.setup.files.has(&stored.record)
        };
        let page = database.page(self.stream, from, Some(until), has).await?;
        for stored in page.records {
            let record = &stored.record;
            STORE_RECORDS.count("received");
            // This node's own file is newer.
            if self.stream == Stream::MinionData
                && self.sender.queue().has_change(record.kind, record.key.as_deref().unwrap_or_default())
            {
                continue;
            }
            match (self.setup.files.write(record), &self.setup.follower) {
                (Ok(()), _) => {}
                (Err(error), Some(_)) => self.sender.note_fault(&error),
                // An export must be whole.
                (Err(error), None) => return Err(error.into()),
            }
            if let Some(follower) = &self.setup.follower {
                follower.take(&stored, stored.seq > self.started_at && is_in_epoch(&stored));
            }
        }
        Ok((page.reached, page.more_since.filter(|_| page.reached < until)))
    }

    async fn expire(&self, database: &Database, chores: &mut Chores) -> Result<(), DatabaseError> {
        let Some(follower) = self.setup.follower.as_ref().filter(|_| self.setup.client.is_leader()) else {
            chores.step = None;
            return Ok(());
        };
        if let Some(step) = chores.step.or_else(|| chores.expiry.fire().then_some(Expiry::START)) {
            chores.step = database.expire(step, follower.config().keep_jobs_seconds).await?;
        }
        Ok(())
    }

    /// Every record up to here.
    fn applied(&self) -> Option<Position> {
        let position = self.position?;
        Some(Position { seq: self.backlog.front().map_or(position.seq, |stretch| stretch.after), ..position })
    }

    fn has_done(&self, waiter: &Waiter) -> bool {
        match waiter {
            // An export also sends what the daemon has left.
            Waiter::CatchUp(..) if self.setup.follower.is_none() && self.has_work() => false,
            Waiter::CatchUp(goal, _) => self.applied().is_some_and(|own| own.seq >= goal.seq) || !self.is_behind(),
            Waiter::Flush(time, _) => self.sender.has_sent_files(*time),
        }
    }

    fn has_work(&self) -> bool {
        let queue = self.sender.queue();
        let has_spool = self.stream == Stream::History && self.setup.client.spool.iter().any(|spool| !spool.is_empty());
        queue.has_entries() || queue.oldest_change().is_some() || has_spool || self.is_behind()
    }

    fn is_behind(&self) -> bool {
        self.behind_since.is_some() || !self.backlog.is_empty()
    }

    fn note_outage(&mut self, error: &DatabaseError) {
        let reason = self.setup.client.describe_outage(error);
        self.setup.client.status_mut().of(self.stream).outage = Some(reason.clone());
        self.starter = None;
        if self.setup.follower.is_some() {
            let what = if self.stream == Stream::History { "Returns" } else { "Grains, pillars and mine data" };
            self.sender.note_fault(&format!("{what} wait on this node: {reason}"));
        }
    }
}
