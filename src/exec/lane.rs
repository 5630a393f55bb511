//! A lane: a fixed number of threads behind a queue that is limited in bytes and in time.
//! Senders take turns, so one that floods the lane waits for itself alone.

use std::fmt;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::oneshot;

use crate::model::budget::{self, Abort, STACK_BYTES};
use crate::model::{Arena, MinionId};
use crate::util::fair_queue::FairQueue;
use crate::util::metrics::LANE_REFUSALS;

/// What a waiting request costs beside its own bytes.
const OVERHEAD_BYTES: usize = 1024;
const LOW_PRIORITY_NICENESS: i32 = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    Normal,
    /// For work that can fill every core, so that pings and returns still get their turn.
    Low,
}

/// Whose turn a request takes.
#[derive(Clone, Hash, PartialEq, Eq)]
pub enum Owner {
    Minion(MinionId),
    Address(IpAddr),
    /// One who signs in with this minion's accepted key, which anyone may have seen.
    Claimant(MinionId, IpAddr),
}

tokio::task_local! {
    /// Whose connection or request the running code serves. The log gives each of them an allowance of its own.
    pub static SENDER: Owner;
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum LaneError {
    #[error("the master is overloaded: too many requests are waiting (saltern: {0}_queue_bytes)")]
    Full(&'static str),
    #[error("the master is overloaded: the request waited too long (saltern: queue_seconds, {0}_slots)")]
    Expired(&'static str),
    #[error(transparent)]
    Failed(Abort),
}

pub struct Lane {
    /// As in the names of its limits.
    pub name: &'static str,
    slots: usize,
    queue_bytes: usize,
    time_limit: Duration,
    shared: Arc<Shared>,
}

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
    is_closed: bool,
    /// For each thread, whose work it does and since when.
    threads: Vec<Option<(Owner, Instant)>>,
    last_start: Option<Instant>,
}

type Job = Box<dyn FnOnce(&Arena) + Send>;

impl Lane {
    pub fn start(
        name: &'static str,
        slots: usize,
        queue_bytes: usize,
        time_limit: Duration,
        priority: Priority,
    ) -> io::Result<Self> {
        let lane = Lane { name, slots, queue_bytes, time_limit, shared: Arc::default() };
        for _ in 0..slots {
            let shared = lane.shared.clone();
            let work = move || {
                if priority == Priority::Low {
                    // On Linux this touches only the thread that calls it.
                    _ = rustix::process::nice(LOW_PRIORITY_NICENESS);
                }
                shared.work();
            };
            std::thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(work)?;
        }
        Ok(lane)
    }

    /// Queues `work` at once. If the future is dropped before the work starts, it never does.
    pub fn run<T: Send + 'static>(
        &self,
        owner: Owner,
        bytes: usize,
        work: impl FnOnce(&Arena) -> T + Send + 'static,
    ) -> impl Future<Output = Result<T, LaneError>> {
        let (sender, receiver) = oneshot::channel();
        let (name, deadline) = (self.name, Instant::now() + self.time_limit);
        let work = Box::new(move |arena: &Arena| {
            if Instant::now() > deadline {
                _ = sender.send(Err(LaneError::Expired(name)));
            } else if !sender.is_closed() {
                _ = sender.send(budget::catch(|| work(arena)).map_err(LaneError::Failed));
            }
        });
        self.shared.queue.lock().jobs.push(owner.clone(), (owner, work), bytes + OVERHEAD_BYTES, self.queue_bytes);
        self.shared.has_work.notify_one();
        async move {
            let outcome = receiver.await.unwrap_or(Err(LaneError::Full(name)));
            match outcome {
                Err(LaneError::Full(_)) => LANE_REFUSALS.of(&[name, "full"]).inc(),
                Err(LaneError::Expired(_)) => LANE_REFUSALS.of(&[name, "expired"]).inc(),
                _ => {}
            }
            outcome
        }
    }

    pub fn load(&self) -> Load {
        let queue = self.shared.queue.lock();
        Load { waiting: queue.jobs.len(), waiting_bytes: queue.jobs.bytes(), busy: queue.busy(), slots: self.slots }
    }

    /// A line on the queue, and one on each thread that is at work.
    pub fn describe(&self) -> Vec<String> {
        let Load { waiting, waiting_bytes, busy, slots } = self.load();
        let mut lines = vec![format!(
            "The {} lane: {busy} of {slots} threads busy, {waiting} waiting in {waiting_bytes} bytes",
            self.name
        )];
        for (owner, since) in self.shared.queue.lock().threads.iter().flatten() {
            lines.push(format!("  at work for {owner}, since {:.1} s", since.elapsed().as_secs_f32()));
        }
        lines
    }

    /// Work waits, and every thread has been on its own piece for longer than `allowance`.
    pub fn is_stuck(&self, allowance: Duration) -> bool {
        let queue = self.shared.queue.lock();
        let is_late = queue.last_start.is_some_and(|time| time.elapsed() > allowance);
        is_late && queue.busy() == self.slots && !queue.jobs.is_empty()
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.shared.queue.lock().is_closed = true;
        self.shared.has_work.notify_all();
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Owner::Minion(id) => write!(out, "{id}"),
            Owner::Address(address) if address.is_unspecified() => write!(out, "the master itself"),
            Owner::Address(address) => write!(out, "{address}"),
            Owner::Claimant(id, address) => write!(out, "{id} at {address}"),
        }
    }
}

impl Queue {
    fn busy(&self) -> usize {
        self.threads.iter().flatten().count()
    }
}

impl Shared {
    fn work(&self) {
        let mut arena = Arena::default();
        let mut queue = self.queue.lock();
        let own = queue.threads.len();
        queue.threads.push(None);
        loop {
            self.has_work.wait_while(&mut queue, |queue| queue.jobs.is_empty() && !queue.is_closed);
            let Some((owner, job)) = queue.jobs.pop() else { return };
            let now = Instant::now();
            queue.last_start = Some(now);
            queue.threads[own] = Some((owner.clone(), now));
            MutexGuard::unlocked(&mut queue, || {
                SENDER.sync_scope(owner, || job(&arena));
                arena.reset();
            });
            queue.threads[own] = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn minion(id: &str) -> Owner {
        Owner::Minion(MinionId::new(id).unwrap())
    }

    /// A lane whose work waits until the test calls `drain`.
    fn held(jobs: usize, time_limit: Duration) -> Lane {
        Lane::start("test", 0, jobs * OVERHEAD_BYTES, time_limit, Priority::Normal).unwrap()
    }

    fn drain(lane: &Lane) {
        lane.shared.queue.lock().is_closed = true;
        lane.shared.work();
        assert_eq!(lane.shared.queue.lock().jobs.bytes(), 0);
    }

    #[tokio::test]
    async fn a_flood_neither_delays_nor_displaces_another_sender() {
        let (lane, order) = (held(4, Duration::from_secs(3600)), Arc::new(Mutex::new(Vec::new())));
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
        let (lane, has_run) = (held(4, Duration::from_secs(3600)), Arc::new(Mutex::new(false)));
        let flag = has_run.clone();
        drop(lane.run(minion("a"), 0, move |_| *flag.lock() = true));
        let (broken, sound) = (lane.run(minion("a"), 0, |_| panic!("fault")), lane.run(minion("a"), 0, |_| 7));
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
