//! A lane: a pool of threads behind a queue that is limited in bytes. Senders take turns, so one that floods the lane
//! waits for itself alone.
//!
//! A piece of work is *waiting* from when it is queued. It is then either *dropped*, because the queue is full and its
//! sender has the most in it, or taken by a thread. Work that somebody awaits has a deadline: if that has passed, or
//! the caller has gone, the thread skips it. Otherwise it is *running* until it returns, and a panic ends only it.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::oneshot;
use tracing::error;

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
    priority: Priority,
    time_limit: Duration,
    shared: Arc<Shared>,
}

/// What a lane is doing at one moment.
pub struct Load {
    pub waiting: usize,
    pub waiting_bytes: usize,
    pub busy: usize,
    pub slots: usize,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    has_work: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: FairQueue<Owner, (Owner, Job)>,
    size: Size,
    threads: usize,
    keeps_threads: bool,
    is_closed: bool,
    /// Whose work each busy thread does, and since when.
    running: Vec<(Owner, Instant)>,
    last_start: Option<Instant>,
}

type Job = Box<dyn FnOnce(&Arena) + Send>;

impl Lane {
    /// `time_limit` is how long the work of [`Lane::run`] may wait.
    pub fn new(name: &'static str, size: Size, time_limit: Duration, priority: Priority) -> Self {
        let lane = Lane { name, priority, time_limit, shared: Arc::default() };
        lane.resize(size);
        lane
    }

    /// Starts all its threads and keeps them, so that it goes on serving when no more can be started.
    pub fn start_threads(self) -> io::Result<Self> {
        let mut queue = self.shared.queue.lock();
        queue.keeps_threads = true;
        while queue.threads < queue.size.slots {
            self.add_thread(&mut queue)?;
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
        let (sender, receiver) = oneshot::channel();
        let name = self.name;
        let deadline = Instant::now() + self.time_limit;
        let job = Box::new(move |arena: &Arena| {
            if may_expire && Instant::now() > deadline {
                _ = sender.send(Err(LaneError::Expired(name)));
            } else if !sender.is_closed() {
                _ = sender.send(budget::catch(|| work(arena)).map_err(LaneError::Failed));
            }
        });
        let (_, no_thread) = self.enqueue(owner, bytes + REQUEST_OVERHEAD_BYTES, job);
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
        let (dropped, no_thread) = self.enqueue(owner, bytes + TASK_OVERHEAD_BYTES, Box::new(work));
        if let Some(error) = no_thread {
            error!("The queue '{}' cannot start a thread, and tries again with its next work: {error}", self.name);
        }
        dropped
    }

    pub fn load(&self) -> Load {
        let queue = self.shared.queue.lock();
        let busy = queue.running.len();
        Load { waiting: queue.jobs.len(), waiting_bytes: queue.jobs.bytes(), busy, slots: queue.size.slots }
    }

    /// A line on the queue, which starts with `title`, and one on each thread that is at work.
    pub fn describe(&self, title: &str) -> Vec<String> {
        let Load { waiting, waiting_bytes, busy, slots } = self.load();
        let mut lines =
            vec![format!("{title}: {busy} of {slots} threads busy, {waiting} waiting in {waiting_bytes} bytes")];
        for (owner, since) in &self.shared.queue.lock().running {
            lines.push(format!("  at work for {owner}, since {:.1} s", since.elapsed().as_secs_f32()));
        }
        lines
    }

    /// Work waits, and every thread has been on its own piece for longer than `allowance`.
    pub fn is_stuck(&self, allowance: Duration) -> bool {
        let queue = self.shared.queue.lock();
        let is_late = queue.last_start.is_some_and(|time| time.elapsed() > allowance);
        is_late && queue.running.len() >= queue.size.slots && !queue.jobs.is_empty()
    }

    /// Gives the owners of what was dropped, and the error if there is no thread at all to do the work.
    fn enqueue(&self, owner: Owner, bytes: usize, job: Job) -> (Vec<Owner>, Option<io::Error>) {
        let mut queue = self.shared.queue.lock();
        let Size { slots, queue_bytes } = queue.size;
        let dropped = queue.jobs.push(owner.clone(), (owner, job), bytes, queue_bytes);
        let mut no_thread = None;
        if queue.threads < slots.min(queue.running.len() + queue.jobs.len())
            && let Err(error) = self.add_thread(&mut queue)
            && queue.threads == 0
        {
            no_thread = Some(error);
        }
        drop(queue);
        self.shared.has_work.notify_one();
        (dropped, no_thread)
    }

    fn add_thread(&self, queue: &mut Queue) -> io::Result<()> {
        let shared = self.shared.clone();
        let priority = self.priority;
        std::thread::Builder::new().name(self.name.into()).stack_size(STACK_BYTES).spawn(move || {
            if priority == Priority::Low {
                // On Linux this touches only the thread that calls it.
                _ = rustix::process::nice(LOW_PRIORITY_NICENESS);
            }
            shared.work();
        })?;
        queue.threads += 1;
        Ok(())
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.shared.queue.lock().is_closed = true;
        self.shared.has_work.notify_all();
    }
}

impl Shared {
    /// One thread's life.
    fn work(&self) {
        let mut arena = Arena::default();
        let mut queue = self.queue.lock();
        while queue.threads <= queue.size.slots {
            let is_idle = |queue: &mut Queue| queue.jobs.is_empty() && !queue.is_closed;
            if queue.keeps_threads {
                self.has_work.wait_while(&mut queue, is_idle);
            } else {
                self.has_work.wait_while_for(&mut queue, is_idle, IDLE_LIFE);
            }
            let Some((owner, job)) = queue.jobs.pop() else { break };
            let running = (owner.clone(), Instant::now());
            queue.last_start = Some(running.1);
            queue.running.push(running.clone());
            MutexGuard::unlocked(&mut queue, || {
                if let Err(abort) = SENDER.sync_scope(owner, || budget::catch(|| job(&arena))) {
                    error!("Work in the background failed: {abort}");
                }
                arena.reset();
            });
            if let Some(own) = queue.running.iter().position(|other| *other == running) {
                queue.running.swap_remove(own);
            }
        }
        queue.threads -= 1;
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
    async fn work_past_its_deadline_is_refused() {
        let lane = held(1, Duration::ZERO);
        let late = lane.run(minion("a"), 0, |_| ());
        tokio::time::sleep(Duration::from_millis(1)).await;
        drain(&lane);
        assert_eq!(late.await, Err(LaneError::Expired("test")));
    }
}
