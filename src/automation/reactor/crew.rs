//! A queue with threads that are started when there is work, and end when there has been none for a while.
//! Unlike a lane's work, this has nobody waiting for it who would try again, so it waits for as long as it takes.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use prometheus::IntGauge;
use tracing::error;

use crate::model::budget::{self, STACK_BYTES};
use crate::model::{Arena, MinionId};
use crate::util::fair_queue::FairQueue;
use crate::util::metrics::{REACTOR_DROPS, REACTOR_WAITING, REACTOR_WAITING_BYTES};

/// What waiting work costs beside its own bytes.
const OVERHEAD_BYTES: usize = 512;
const IDLE_LIFE: Duration = Duration::from_secs(10);

type Work = Box<dyn FnOnce(&Arena) + Send>;

/// Whose turn an event takes, and its reactions after it. Strangers can cause sign-ins and webhooks.
#[derive(Clone, Hash, PartialEq, Eq)]
pub enum Origin {
    Minion(MinionId),
    SignIns,
    Webhooks,
    Master,
}

pub struct Crew {
    /// The label of its metrics.
    pub name: &'static str,
    state: Mutex<State>,
    has_work: Condvar,
    waiting: IntGauge,
    waiting_bytes: IntGauge,
}

#[derive(Default)]
struct State {
    queue: FairQueue<Origin, Work>,
    threads: usize,
    busy: usize,
    most_threads: usize,
}

pub struct Bounds {
    pub threads: usize,
    pub queue_bytes: usize,
}

impl Crew {
    pub fn new(name: &'static str) -> Arc<Self> {
        REACTOR_DROPS.of(&[name]);
        let [waiting, waiting_bytes] = [&REACTOR_WAITING, &REACTOR_WAITING_BYTES].map(|gauge| gauge.of(&[name]));
        Arc::new(Crew { name, state: Mutex::default(), has_work: Condvar::new(), waiting, waiting_bytes })
    }

    /// Never waits. Gives the origin of each piece of work that was dropped for want of room.
    pub fn push(self: &Arc<Self>, origin: Origin, bytes: usize, bounds: Bounds, work: Work) -> Vec<Origin> {
        let mut state = self.state.lock();
        let losers = state.queue.push(origin, work, bytes + OVERHEAD_BYTES, bounds.queue_bytes);
        self.measure(&state);
        state.most_threads = bounds.threads;
        if state.threads < bounds.threads.min(state.busy + state.queue.len()) {
            let crew = self.clone();
            match std::thread::Builder::new().name("reactor".into()).stack_size(STACK_BYTES).spawn(move || crew.work())
            {
                Ok(_) => state.threads += 1,
                Err(fault) => error!("The reactor cannot start a thread, and tries again at the next event: {fault}"),
            }
        }
        drop(state);
        self.has_work.notify_one();
        losers.iter().for_each(|_| REACTOR_DROPS.count(self.name));
        losers
    }

    fn work(&self) {
        let mut arena = Arena::default();
        let mut state = self.state.lock();
        while state.threads <= state.most_threads {
            self.has_work.wait_while_for(&mut state, |state| state.queue.is_empty(), IDLE_LIFE);
            let Some(work) = state.queue.pop() else { break };
            self.measure(&state);
            state.busy += 1;
            MutexGuard::unlocked(&mut state, || {
                _ = budget::catch(|| work(&arena)).inspect_err(|abort| error!("A reaction failed: {abort}"));
                arena.reset();
            });
            state.busy -= 1;
        }
        state.threads -= 1;
    }

    fn measure(&self, state: &State) {
        self.waiting.set(state.queue.len() as i64);
        self.waiting_bytes.set(state.queue.bytes() as i64);
    }
}

impl Origin {
    pub fn of(tag: &str, minion: Option<&MinionId>) -> Self {
        match minion {
            Some(id) => Origin::Minion(id.clone()),
            None if tag == "salt/auth" => Origin::SignIns,
            None if tag.starts_with("salt/netapi/") => Origin::Webhooks,
            None => Origin::Master,
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Origin::Minion(id) => write!(out, "the minion {id}"),
            Origin::SignIns => out.write_str("sign-ins"),
            Origin::Webhooks => out.write_str("webhooks"),
            Origin::Master => out.write_str("the master"),
        }
    }
}
