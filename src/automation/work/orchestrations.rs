//! The record of a running orchestration, through which it is seen and cancelled. Those within it share that record.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use tracing::warn;

use super::text;
use crate::jobs::ending::in_one_line;
use crate::master::Master;
use crate::model::pack::Map;
use crate::model::{Fields, Jid};
use crate::store::work::{Kind, Status, Work, WorkStore};

/// Those that run in this process.
static RUNNING: Mutex<BTreeSet<Jid>> = Mutex::new(BTreeSet::new());

/// Keeps the record up to date, and closes it when it is dropped. A record that cannot be written holds nothing up.
pub struct Tracker {
    pub id: Jid,
    store: WorkStore,
    /// The record as it should be, and whether it can be written.
    state: Mutex<(Work, bool)>,
}

impl Tracker {
    pub fn begin(master: &Master, id: Jid, user: &str, mods: &[String]) -> Tracker {
        RUNNING.lock().insert(id.clone());
        let load = Map::new().with("fun", "state.orchestrate").with("arg", mods).with("user", user).finish();
        let work = Work { kind: Kind::Orchestration, load, node: own_node(master), ..Work::default() };
        let store = master.stores.work.clone();
        let created = store
            .create(&id, &work)
            .inspect_err(|error| warn!("The orchestration {id} cannot be seen or cancelled: {error}"));
        Tracker { id, store, state: Mutex::new((work, created.is_ok())) }
    }

    /// False if the step is not to run, since the orchestration has been cancelled.
    pub fn begin_step(&self, step: &str) -> bool {
        self.state.lock().0.turns.active.insert(step.into());
        let goes_on = self.save(|work| work.status != Status::Cancelled).unwrap_or(true);
        if !goes_on {
            let work = &mut self.state.lock().0;
            work.turns.active.remove(step);
            work.turns.pending.push_back(step.into());
        }
        goes_on
    }

    /// It is saved with the next step, unless others are still running.
    pub fn end_step(&self, step: &str, failure: Option<&str>) {
        let has_others = {
            let work = &mut self.state.lock().0;
            work.turns.active.remove(step);
            match failure {
                Some(comment) => _ = work.failed.insert(step.into(), in_one_line(comment)),
                None => _ = work.ok.insert(step.into()),
            }
            !work.turns.active.is_empty()
        };
        if has_others {
            self.save(|_| ());
        }
    }

    pub fn is_cancelled(&self) -> bool {
        self.store.read(&self.id).ok().flatten().is_some_and(|work| work.status == Status::Cancelled)
    }

    pub fn hand_to_python(&self) {
        self.save(|work| work.is_in_python = true);
    }

    /// For a failure that is not a step's.
    pub fn stop(&self, reason: &str) {
        self.save(|work| work.halt(Status::Stopped, in_one_line(reason)));
    }

    fn save<T>(&self, mut change: impl FnMut(&mut Work) -> T) -> Option<T> {
        let mut state = self.state.lock();
        let (own, is_writable) = &mut *state;
        let changed = is_writable.then(|| {
            self.store.change(&self.id, |work| {
                (work.turns, work.ok, work.failed) = (own.turns.clone(), own.ok.clone(), own.failed.clone());
                change(work)
            })
        });
        let changed = changed?.inspect_err(|error| {
            warn!("The orchestration {} can no longer be followed or cancelled: {error}", self.id)
        });
        *is_writable = changed.is_ok();
        changed.ok().flatten()
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        let (own, is_writable) = self.state.get_mut();
        own.turns.active.clear();
        *is_writable = true;
        self.save(Work::finish);
        RUNNING.lock().remove(&self.id);
    }
}

/// For when the daemon stops.
pub fn close_all(master: &Master) {
    for id in RUNNING.lock().clone() {
        _ = close(master, &id)
            .inspect_err(|problem| warn!("The orchestration {id} is cut off, and not recorded as such: {problem}"));
    }
}

pub(super) fn close_if_cut_off(master: &Master, id: &Jid, work: &Work, is_node_lost: bool) -> Result<(), String> {
    let is_cut_off = if work.node == own_node(master) { !RUNNING.lock().contains(id) } else { is_node_lost };
    if is_cut_off { close(master, id) } else { Ok(()) }
}

fn close(master: &Master, id: &Jid) -> Result<(), String> {
    let closed = master.stores.work.change(id, |work| {
        work.ended.is_none().then(|| {
            let steps = std::mem::take(&mut work.turns.active);
            let place = if steps.is_empty() {
                String::new()
            } else {
                format!(" during {}", Vec::from_iter(steps.clone()).join(", "))
            };
            work.failed.extend(steps.into_iter().map(|step| (step, "it was cut off".into())));
            work.halt(Status::Interrupted, format!("its master stopped{place}"));
            let load = Fields::parse(&work.load).unwrap_or_default();
            let mods = load.get("arg").into_iter().flat_map(|mods| mods.items()).filter_map(|name| name.str());
            (Vec::from_iter(mods).join(","), place)
        })
    });
    if let Some((mods, place)) = closed.map_err(text)?.flatten() {
        warn!("The orchestration {id} ({mods}) was cut off{place}, and its remaining steps will not run");
    }
    Ok(())
}

fn own_node(master: &Master) -> i64 {
    master.stores.replication.client().map_or(0, |client| client.instance)
}
