//! The thread that acts on the records of work: it drives rollouts and the queue while this node leads, and clears up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use tracing::error;

use super::assignment::hold_up;
use super::queue::Queue;
use super::{orchestrations, rollout, text};
use crate::master::Master;
use crate::model::Jid;
use crate::model::budget::{self, STACK_BYTES};
use crate::model::time::Time;
use crate::store::work::{Kind, Work};
use crate::util::live::Live;

const BUSY_PAUSE: Duration = Duration::from_millis(100);
const IDLE_PAUSE: Duration = Duration::from_secs(1);
/// After a fault.
const RETRY_PAUSE: Duration = Duration::from_secs(3);
/// A node that has just started may not be among those that this one knows for so long.
const JOINING_TIME: Duration = Duration::from_secs(10);
/// How often all records are read, to remove the old ones.
const SWEEP_PAUSE: Duration = Duration::from_secs(600);

/// When minions may last have been cut off: at the start, or when the leader or the nodes changed.
pub struct Unrest(AtomicI64);

struct Supervisor {
    live: Arc<Live<Master>>,
    unrest: Arc<Unrest>,
    /// Whether this node leads, and the instances of the nodes that are up.
    nodes: (bool, BTreeSet<i64>),
    /// The rollouts with something to do.
    rollouts: BTreeSet<Jid>,
    drivers: BTreeMap<Jid, JoinHandle<()>>,
    queue: Queue,
    next_sweep: Instant,
}

impl Unrest {
    pub fn since(&self) -> Time {
        Time(self.0.load(Relaxed))
    }
}

pub fn start(live: Arc<Live<Master>>) -> std::io::Result<()> {
    let unrest = Arc::new(Unrest(Time::now().0.into()));
    let (rollouts, drivers, queue, nodes) = Default::default();
    let mut supervisor = Supervisor { live, unrest, nodes, rollouts, drivers, queue, next_sweep: Instant::now() };
    let work = move || {
        let mut last_fault = None;
        loop {
            let fault = budget::catch(|| supervisor.round()).map_err(text).flatten().err();
            if let Some(fault) = &fault {
                if last_fault.as_ref() != Some(fault) {
                    error!("{fault}");
                }
                std::thread::sleep(IDLE_PAUSE);
            }
            last_fault = fault;
        }
    };
    Builder::new().name("work".into()).stack_size(STACK_BYTES).spawn(work).map(drop)
}

impl Supervisor {
    fn round(&mut self) -> Result<(), String> {
        let store = self.live.get().stores.work.clone();
        // The queue's own saves are news too, and must not make it spin.
        if !self.queue.is_empty() {
            std::thread::sleep(BUSY_PAUSE);
        }
        let is_due = !self.queue.is_empty() || Instant::now() >= self.next_sweep;
        let mut ids = store.take_news(if is_due { Duration::ZERO } else { IDLE_PAUSE });
        let master = self.live.get();
        self.follow_nodes(&master);
        if Instant::now() >= self.next_sweep {
            let is_unsettled = master.config.store.is_some() && self.unrest.since().elapsed() < 2 * JOINING_TIME;
            self.next_sweep = Instant::now() + if is_unsettled { JOINING_TIME / 2 } else { SWEEP_PAUSE };
            ids.extend(store.ids().map_err(text)?);
        }
        for id in ids {
            let outcome = store.read(&id).map_err(text).and_then(|work| self.note(&master, &id, work));
            _ = outcome.inspect_err(|problem| error!("The work {id} is left as it is: {problem}"));
        }
        self.drivers.retain(|_, thread| !thread.is_finished());
        if !self.nodes.0 {
            self.queue = Queue::default();
            master.jobs.watch.retain(|_| false);
            return Ok(());
        }
        for id in self.rollouts.iter().filter(|id| !self.drivers.contains_key(*id)).cloned().collect::<Vec<_>>() {
            let (live, unrest, own) = (self.live.clone(), self.unrest.clone(), id.clone());
            let thread = Builder::new()
                .name("rollout".into())
                .stack_size(STACK_BYTES)
                .spawn(move || drive(&live, &own, &unrest));
            self.drivers.insert(id, thread.map_err(|error| format!("Cannot start a thread for a rollout: {error}"))?);
        }
        self.queue.round(&master, &self.unrest)
    }

    fn follow_nodes(&mut self, master: &Master) {
        let replication = &master.stores.replication;
        let nodes = replication.client().map(|client| client.status().nodes.clone()).unwrap_or_default();
        let nodes =
            (replication.is_leader(), nodes.iter().filter(|node| node.is_up).map(|node| node.instance).collect());
        if nodes != self.nodes {
            self.unrest.0.store(Time::now().0, Relaxed);
            (self.nodes, self.next_sweep) = (nodes, Instant::now());
        }
    }

    fn note(&mut self, master: &Master, id: &Jid, work: Option<Work>) -> Result<(), String> {
        let (is_leader, nodes_up) = &self.nodes;
        self.rollouts.remove(id);
        self.queue
            .note(id, work.clone().filter(|work| *is_leader && work.kind == Kind::Queued && work.ended.is_none()));
        let Some(work) = work else { return Ok(()) };
        let keep = master.config.keep_jobs_seconds;
        match work.kind {
            _ if work.ended.is_some_and(|time| *is_leader && !keep.is_zero() && time.elapsed() > keep) => {
                master.stores.work.remove(id).map_err(text)?;
            }
            Kind::Rollout | Kind::Retry if rollout::has_something_to_do(&work) => _ = self.rollouts.insert(id.clone()),
            Kind::Orchestration if work.ended.is_none() => {
                let is_new = !nodes_up.is_empty() && Time::of_job(id).is_some_and(|time| time.elapsed() < JOINING_TIME);
                let is_node_lost = *is_leader && !is_new && !nodes_up.contains(&work.node);
                orchestrations::close_if_cut_off(master, id, &work, is_node_lost)?;
            }
            _ => {}
        }
        Ok(())
    }
}

/// After a fault it is started again, since the database or the disk may come back.
fn drive(live: &Live<Master>, id: &Jid, unrest: &Unrest) {
    let Err(problem) = budget::catch(|| rollout::drive(live, id, unrest)).map_err(text).flatten() else { return };
    hold_up(&live.get(), id, &problem);
    std::thread::sleep(RETRY_PAUSE);
}
