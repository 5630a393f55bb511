//! A lane: a pool of threads behind a queue that is limited in bytes. Senders take turns, so one that floods the lane
//! waits for itself alone.
//!
//! A piece of work is *waiting* from when it is queued. It is then either *dropped*, because the queue is full and its
//! sender has the most in it, or taken by a thread. Work that somebody awaits has a deadline: if that has passed, or
//! the caller has gone, the thread skips it. Otherwise it is *running* until it returns, and a panic ends only it.
//!
//! Running work holds one of the lane's *slots*. In a lane with a waiting room, it can [`step_aside`] while it waits for
//! the outside world. It keeps its thread and takes a *seat* in the room, and another thread gets the slot.

mod waiting;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::oneshot;
use tracing::error;

pub use self::waiting::{KeptSlot, keep_slot, step_aside, was_turned_away};
use super::waiting_room::{RoomSize, Seat, WaitingRoom};
use super::{Owner, SENDER};
use crate::model::Arena;
use crate::model::budget::{self, Abort, STACK_BYTES};
use crate::util::fair_queue::FairQueue;
use crate::util::metrics::LANE_REFUSALS;

/// What waiting work costs beside its own bytes.
const REQUEST_OVERHEAD_BYTES: usize = 1024;
const TASK_OVERHEAD_BYTES: usize = 512;
const LOW_PRIORITY_NICENESS: i32 = 5;
/// A thread that was started on demand ends after this long without work.
const IDLE_LIFE: Duration = Duration::from_secs(10);

/// How the kernel schedules a lane's threads.
#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    Normal,
    /// For work that can fill every core, so that pings and returns still get their turn.
    Low,
}

/// How much a lane does at once, and how much may wait.
#[derive(Clone, Copy, Default)]
pub struct Size {
    pub slots: usize,
    pub queue_bytes: usize,
}

/// What becomes of work that wants to wait while the waiting room is full.
#[derive(Clone, Copy, PartialEq)]
pub enum WhenFull {
    /// It waits in its slot.
    KeepSlot,
    /// It is stopped, and its caller repeats it with [`Lane::run_seated`].
    Stop,
}

/// Why work gave no result.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum LaneError {
    #[error("the master is overloaded: too many requests are waiting (saltern: {0}_queue_bytes)")]
    Full(&'static str),
    #[error("the master is overloaded: the request waited too long (saltern: queue_seconds, {0}_slots)")]
    Expired(&'static str),
    #[error("cannot start a thread: {0}")]
    NoThread(String),
    #[error(transparent)]
    Failed(Abort),
}

/// See the module's description. Its threads start when there is work, unless [`Lane::start_threads`] is called.
pub struct Lane {
    /// As in the names of its limits, and the label of its metrics.
    pub name: &'static str,
    time_limit: Duration,
    shared: Arc<Shared>,
}

/// What a lane is doing at one moment.
pub struct Load {
    pub waiting: usize,
    pub waiting_bytes: usize,
    pub busy: usize,
    pub slots: usize,
    /// Work that has a seat in the waiting room.
    pub seated: usize,
}

struct Shared {
    name: &'static str,
    /// For its threads, if they are to have a low priority.
    niceness: Option<i32>,
    queue: Mutex<Queue>,
    /// Wakes an idle thread.
    has_work: Condvar,
    /// Wakes a thread whose wait is over.
    has_slot: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: FairQueue<Owner, Job>,
    /// Work that starts only once it has a seat.
    unseated: FairQueue<Owner, Job>,
    /// The two queues take turns.
    prefers_unseated: bool,
    size: Size,
    taken_slots: usize,
    /// Threads whose wait is over, and that have no slot yet.
    returning: usize,
    room: WaitingRoom,
    /// `None` without a waiting room.
    when_full: Option<WhenFull>,
    threads: usize,
    keeps_threads: bool,
    is_closed: bool,
    /// Whose work each busy thread does, and since when.
    running: Vec<(Owner, Instant)>,
    last_slot_taken: Option<Instant>,
    last_seat_change: Option<Instant>,
}

struct Job {
    owner: Owner,
    bytes: usize,
    work: Box<dyn FnOnce(&Arena) + Send>,
}

impl Lane {
    /// `time_limit` is how long the work of [`Lane::run`] may wait.
    pub fn new(name: &'static str, size: Size, time_limit: Duration, priority: Priority) -> Self {
        let own_niceness = rustix::process::getpriority_process(None).unwrap_or(0);
        let niceness = (priority == Priority::Low).then_some(own_niceness + LOW_PRIORITY_NICENESS);
        let queue = Mutex::new(Queue { size, ..Queue::default() });
        let shared = Shared { name, niceness, queue, has_work: Condvar::new(), has_slot: Condvar::new() };
        Lane { name, time_limit, shared: Arc::new(shared) }
    }

    pub(super) fn with_waiting_room(self, size: RoomSize, when_full: WhenFull) -> Self {
        let mut queue = self.shared.queue.lock();
        queue.room = WaitingRoom::new(size, queue.size.slots);
        queue.when_full = Some(when_full);
        drop(queue);
        self
    }

    /// Starts all its threads and keeps them, so that it goes on serving when no more can be started.
    pub fn start_threads(self) -> io::Result<Self> {
        let mut queue = self.shared.queue.lock();
        queue.keeps_threads = true;
        while queue.threads < queue.size.slots {
            self.shared.add_thread(&mut queue)?;
        }
        drop(queue);
        Ok(self)
    }

    pub fn resize(&self, size: Size) {
        self.shared.queue.lock().size = size;
    }

    /// Queues `work` at once. If the future is dropped before the work starts, it never does.
    pub fn run<T: Send + 'static, W: FnOnce(&Arena) -> T + Send + 'static>(
        &self,
        owner: Owner,
        bytes: usize,
        work: W,
    ) -> impl Future<Output = Result<T, LaneError>> + use<T, W> {
        self.run_or_expire(true, owner, bytes, work)
    }

    /// The same. Work that must not be lost, however long it waits, is not one that `may_expire`.
    pub fn run_or_expire<T: Send + 'static, W: FnOnce(&Arena) -> T + Send + 'static>(
        &self,
        may_expire: bool,
        owner: Owner,
        bytes: usize,
        work: W,
    ) -> impl Future<Output = Result<T, LaneError>> + use<T, W> {
        self.run_from(|queue| &mut queue.jobs, may_expire, owner, bytes, work)
    }

    /// Like [`Lane::run`], for work that is known to wait. It starts once the waiting room has a seat for it.
    pub fn run_seated<T: Send + 'static, W: FnOnce(&Arena) -> T + Send + 'static>(
        &self,
        owner: Owner,
        bytes: usize,
        work: W,
    ) -> impl Future<Output = Result<T, LaneError>> + use<T, W> {
        self.run_from(|queue| &mut queue.unseated, true, owner, bytes, work)
    }

    fn run_from<T: Send + 'static, W: FnOnce(&Arena) -> T + Send + 'static>(
        &self,
        line: fn(&mut Queue) -> &mut FairQueue<Owner, Job>,
        may_expire: bool,
        owner: Owner,
        bytes: usize,
        work: W,
    ) -> impl Future<Output = Result<T, LaneError>> + use<T, W> {
        let (sender, receiver) = oneshot::channel();
        let name = self.name;
        let deadline = Instant::now().checked_add(self.time_limit).filter(|_| may_expire);
        let work = Box::new(move |arena: &Arena| {
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                _ = sender.send(Err(LaneError::Expired(name)));
            } else if !sender.is_closed() {
                _ = sender.send(budget::catch(|| work(arena)).map_err(LaneError::Failed));
            }
        });
        let (_, no_thread) = self.enqueue(line, Job { owner, bytes: bytes + REQUEST_OVERHEAD_BYTES, work });
        async move {
            if let Some(error) = no_thread {
                return Err(LaneError::NoThread(error.to_string()));
            }
            let outcome = receiver.await.unwrap_or(Err(LaneError::Full(name)));
            match outcome {
                Err(LaneError::Full(_)) => LANE_REFUSALS.of(&[name, "full"]).inc(),
                Err(LaneError::Expired(_)) => LANE_REFUSALS.of(&[name, "expired"]).inc(),
                _ => {}
            }
            outcome
        }
    }

    /// For work that nobody awaits. It has no deadline, since nobody would try again. Gives the owner of each piece of
    /// work that was dropped for want of room.
    pub fn spawn(&self, owner: Owner, bytes: usize, work: impl FnOnce(&Arena) + Send + 'static) -> Vec<Owner> {
        let job = Job { owner, bytes: bytes + TASK_OVERHEAD_BYTES, work: Box::new(work) };
        let (dropped, no_thread) = self.enqueue(|queue| &mut queue.jobs, job);
        if let Some(error) = no_thread {
            error!("The queue '{}' cannot start a thread, and tries again with its next work: {error}", self.name);
        }
        dropped
    }

    pub fn load(&self) -> Load {
        let queue = self.shared.queue.lock();
        Load {
            waiting: queue.jobs.len() + queue.unseated.len(),
            waiting_bytes: queue.jobs.bytes() + queue.unseated.bytes(),
            busy: queue.taken_slots.min(queue.size.slots),
            slots: queue.size.slots,
            seated: queue.room.seated(),
        }
    }

    /// A line on the queue, which starts with `title`, and one on each thread that is at work.
    pub fn describe(&self, title: &str) -> Vec<String> {
        let Load { waiting, waiting_bytes, busy, slots, seated } = self.load();
        let mut lines =
            vec![format!("{title}: {busy} of {slots} threads busy, {waiting} waiting in {waiting_bytes} bytes")];
        if seated > 0 {
            lines[0] += &format!(", {seated} in the waiting room");
        }
        for (owner, since) in &self.shared.queue.lock().running {
            lines.push(format!("  at work for {owner}, since {:.1} s", since.elapsed().as_secs_f32()));
        }
        lines
    }

    /// Work waits for a slot or for a seat, and none has come free for longer than `allowance`.
    pub fn is_stuck(&self, allowance: Duration) -> bool {
        let queue = self.shared.queue.lock();
        let is_late = |last: Option<Instant>| last.is_some_and(|time| time.elapsed() > allowance);
        let wants_slot = !queue.jobs.is_empty() || !queue.unseated.is_empty() || queue.returning > 0;
        let lacks_slot = wants_slot && queue.taken_slots >= queue.size.slots;
        let lacks_seat = !queue.unseated.is_empty() && !queue.room.has_space();
        // The system may refuse to start one.
        let lacks_thread = queue.startable() > 0 && queue.idle_threads() == 0;
        (lacks_slot || lacks_thread) && is_late(queue.last_slot_taken) || lacks_seat && is_late(queue.last_seat_change)
    }

    /// Gives the owners of what was dropped, and the error if there is no thread at all to do the work.
    fn enqueue(&self, line: fn(&mut Queue) -> &mut FairQueue<Owner, Job>, job: Job) -> (Vec<Owner>, Option<io::Error>) {
        let mut queue = self.shared.queue.lock();
        let limit = queue.size.queue_bytes;
        let bytes = job.bytes;
        let dropped = line(&mut queue).push(job.owner.clone(), job, bytes, limit);
        let no_thread = self.shared.wake_thread(&mut queue).err().filter(|_| queue.threads == 0);
        (dropped, no_thread)
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.shared.queue.lock().is_closed = true;
        self.shared.has_work.notify_all();
    }
}

impl Shared {
    /// Call it when a slot or a seat may be free. If no thread can be started, the work waits for one that exists.
    fn hand_out_slots(self: &Arc<Self>, queue: &mut Queue) {
        if queue.returning > 0 && queue.taken_slots < queue.size.slots {
            self.has_slot.notify_one();
        }
        _ = self.wake_thread(queue);
    }

    /// Finds a thread for the next work that can start. That thread does the same for the work after it.
    fn wake_thread(self: &Arc<Self>, queue: &mut Queue) -> io::Result<()> {
        if queue.startable() == 0 {
            return Ok(());
        }
        self.has_work.notify_one();
        if queue.idle_threads() == 0 { self.add_thread(queue) } else { Ok(()) }
    }

    fn add_thread(self: &Arc<Self>, queue: &mut Queue) -> io::Result<()> {
        let shared = self.clone();
        std::thread::Builder::new().name(self.name.into()).stack_size(STACK_BYTES).spawn(move || {
            if let Some(niceness) = shared.niceness {
                // On Linux this touches only the thread that calls it.
                _ = rustix::process::setpriority_process(None, niceness);
            }
            shared.work();
        })?;
        queue.threads += 1;
        Ok(())
    }

    /// One thread's life. It ends as soon as there is an idle thread for each slot without it.
    fn work(self: &Arc<Self>) {
        let mut arena = Arena::default();
        let mut queue = self.queue.lock();
        while queue.startable() > 0 || queue.idle_threads() <= queue.size.slots {
            let is_idle = |queue: &mut Queue| queue.startable() == 0 && !queue.is_closed;
            if queue.keeps_threads {
                self.has_work.wait_while(&mut queue, is_idle);
            } else {
                self.has_work.wait_while_for(&mut queue, is_idle, IDLE_LIFE);
            }
            let Some((job, seat)) = queue.start_next() else { break };
            let running = (job.owner.clone(), Instant::now());
            queue.running.push(running.clone());
            self.hand_out_slots(&mut queue);
            let has_room = queue.when_full.is_some();
            let seat = MutexGuard::unlocked(&mut queue, || {
                let mut seat = seat;
                match has_room {
                    true => seat = waiting::host(self, job.bytes + arena.bytes(), seat, || job.run(&arena)),
                    false => job.run(&arena),
                }
                arena.reset();
                seat
            });
            if let Some(own) = queue.running.iter().position(|other| *other == running) {
                queue.running.swap_remove(own);
            }
            queue.end_work(seat);
            if queue.returning > 0 {
                self.hand_out_slots(&mut queue);
            }
        }
        queue.threads -= 1;
    }
}

impl Queue {
    fn idle_threads(&self) -> usize {
        self.threads - self.running.len()
    }

    fn can_seat(&self) -> bool {
        !self.unseated.is_empty() && self.room.has_space()
    }

    /// So much of the queued work is sure to get a slot now.
    fn startable(&self) -> usize {
        let free_slots = self.size.slots.saturating_sub(self.taken_slots + self.returning);
        free_slots.min(self.jobs.len() + usize::from(self.can_seat()))
    }

    fn start_next(&mut self) -> Option<(Job, Option<Seat>)> {
        if self.startable() == 0 {
            return None;
        }
        self.take_slot();
        self.prefers_unseated = !self.prefers_unseated;
        if self.can_seat() && (self.prefers_unseated || self.jobs.is_empty()) {
            return Some((self.unseated.pop()?, Some(self.take_seat())));
        }
        Some((self.jobs.pop()?, None))
    }

    fn end_work(&mut self, seat: Option<Seat>) {
        self.taken_slots -= 1;
        if let Some(seat) = seat {
            self.room.leave(seat);
            self.last_seat_change = Some(Instant::now());
        }
    }

    fn take_slot(&mut self) {
        self.taken_slots += 1;
        self.last_slot_taken = Some(Instant::now());
    }

    fn take_seat(&mut self) -> Seat {
        self.last_seat_change = Some(Instant::now());
        self.room.enter()
    }
}

impl Job {
    fn run(self, arena: &Arena) {
        let work = || budget::lend(|| budget::catch(|| (self.work)(arena)));
        if let Err(abort) = SENDER.sync_scope(self.owner, work) {
            error!("Work in the background failed: {abort}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::MinionId;

    fn minion(id: &str) -> Owner {
        Owner::Minion(MinionId::new(id).unwrap())
    }

    /// A lane whose work waits until the test calls `drain`.
    fn held(jobs: usize, time_limit: Duration) -> Lane {
        Lane::new("test", Size { slots: 0, queue_bytes: jobs * REQUEST_OVERHEAD_BYTES }, time_limit, Priority::Normal)
    }

    fn drain(lane: &Lane) {
        let mut queue = lane.shared.queue.lock();
        queue.is_closed = true;
        queue.size.slots = 1;
        queue.threads = 1;
        drop(queue);
        lane.shared.work();
        assert_eq!(lane.shared.queue.lock().jobs.bytes(), 0);
    }

    #[tokio::test]
    async fn a_flood_neither_delays_nor_displaces_another_sender() {
        let lane = held(4, Duration::from_secs(3600));
        let order = Arc::new(Mutex::new(Vec::new()));
        let senders = ["flood", "flood", "flood", "flood", "flood", "calm"];
        let waiting = senders.map(|id| {
            let order = order.clone();
            lane.run(minion(id), 0, move |_| order.lock().push(id))
        });
        drain(&lane);
        let mut served = Vec::new();
        for outcome in waiting {
            served.push(outcome.await.is_ok());
        }
        assert_eq!(served, [true, true, true, false, false, true]);
        assert_eq!(*order.lock(), ["flood", "calm", "flood", "flood"]);
    }

    #[tokio::test]
    async fn abandoned_work_is_skipped_and_a_panic_costs_one_request() {
        let lane = held(4, Duration::from_secs(3600));
        let has_run = Arc::new(Mutex::new(false));
        let flag = has_run.clone();
        drop(lane.run(minion("a"), 0, move |_| *flag.lock() = true));
        let broken = lane.run(minion("a"), 0, |_| panic!("fault"));
        let sound = lane.run(minion("a"), 0, |_| 7);
        drain(&lane);
        assert_eq!(broken.await, Err::<(), _>(LaneError::Failed(Abort::Panic("fault".into()))));
        assert_eq!((sound.await, *has_run.lock()), (Ok(7), false));
    }

    #[tokio::test]
    async fn work_that_waits_holds_no_slot_and_a_full_room_holds_up_only_its_like() {
        let room = RoomSize { least: 2, most: 0, bytes: 0 };
        let lane = Lane::new("test", Size { slots: 1, queue_bytes: 1 << 20 }, Duration::MAX, Priority::Normal);
        let lane = lane.with_waiting_room(room, WhenFull::Stop).start_threads().unwrap();
        let gate = Arc::new(tokio::sync::Mutex::new(()));
        let closed = gate.lock().await;
        let waits = || {
            let gate = gate.clone();
            move |_: &Arena| {
                let _wait = step_aside(Duration::MAX);
                drop(gate.blocking_lock());
            }
        };
        let [first, second, third] = ["a", "b", "c"].map(|id| lane.run(minion(id), 0, waits()));
        assert_eq!(third.await, Err(LaneError::Failed(Abort::NeedsRoom)));
        let third = lane.run_seated(minion("c"), 0, waits());
        assert_eq!(lane.run(minion("d"), 0, |_| 7).await, Ok(7));
        assert_eq!((lane.load().seated, lane.load().waiting), (2, 1));
        assert!(lane.is_stuck(Duration::ZERO) && !lane.is_stuck(Duration::MAX));
        drop(closed);
        assert_eq!([first.await, second.await, third.await], [Ok(()), Ok(()), Ok(())]);
        while lane.shared.queue.lock().threads > 1 {
            std::thread::yield_now();
        }
    }

    #[tokio::test]
    async fn work_past_its_deadline_is_refused() {
        let lane = held(1, Duration::ZERO);
        let late = lane.run(minion("a"), 0, |_| ());
        tokio::time::sleep(Duration::from_millis(1)).await;
        drain(&lane);
        assert_eq!(late.await, Err(LaneError::Expired("test")));
    }
}
