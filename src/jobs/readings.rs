//! The commits that each minion has read for its state run. A job does not say in which environments it runs: the top files
//! and the minion's own settings choose them. So they are noted when the minion asks for its pillar and its SLS files.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Jobs, commits};
use crate::config::git::Role;
use crate::history::Served;
use crate::model::time::Time;
use crate::model::{Fields, MinionId, SaltEnv};

/// A run asks for many files at once, and the commits are looked up no more often than this.
const FRESH: Duration = Duration::from_secs(1);
/// What no return has come for is forgotten after this.
const KEPT_FOR: Duration = Duration::from_secs(86_400);
const MOST_ENVIRONMENTS: usize = 32;
const MOST_SHARED_LISTS: usize = 32;

#[derive(Default)]
pub struct Readings(Mutex<State>);

#[derive(Default)]
struct State {
    minions: foldhash::HashMap<MinionId, Reading>,
    /// The latest different lists, so that minions which read the same share one.
    lists: VecDeque<Arc<[Served]>>,
    /// Old readings are removed when there are this many.
    next_sweep: usize,
}

#[derive(Default)]
struct Reading {
    time: Time,
    /// The saltenv and the pillarenv of its last request for pillar.
    pillar: [Option<String>; 2],
    /// By saltenv.
    visits: BTreeMap<String, Visit>,
    /// The time that the run which it last returned has in the history.
    last_run: Time,
}

struct Visit {
    time: Time,
    /// Every environment's top file is read, also where none of its states apply.
    is_only_top: bool,
    /// Those of the pillar, and then those of this environment.
    commits: Arc<[Served]>,
}

impl State {
    fn reading(&mut self, id: &MinionId) -> &mut Reading {
        if self.minions.len() >= self.next_sweep {
            self.minions.retain(|_, reading| reading.time.elapsed() < KEPT_FOR);
            self.next_sweep = 2 * self.minions.len() + 1000;
        }
        let reading = self.minions.entry(id.clone()).or_default();
        reading.time = Time::now();
        reading
    }

    fn share(&mut self, list: Vec<Served>) -> Arc<[Served]> {
        self.lists.iter().find(|known| ***known == *list).cloned().unwrap_or_else(|| {
            self.lists.truncate(MOST_SHARED_LISTS - 1);
            self.lists.push_front(list.into());
            self.lists[0].clone()
        })
    }
}

impl Jobs {
    /// `load` is a request for pillar.
    pub fn note_pillar_request(&self, id: &MinionId, load: &Fields<'_>) {
        let names = ["saltenv", "pillarenv"].map(|field| environment(load, field));
        let mut state = self.readings.0.lock();
        if names.iter().any(Option::is_some) || state.minions.contains_key(id) {
            state.reading(id).pillar = names;
        }
    }

    /// `load` asks for a file's hash, as a minion does each time that it needs an SLS.
    pub fn note_file_request(&self, id: &MinionId, load: &Fields<'_>) {
        let Some(path) = load.str("path").filter(|path| path.ends_with(".sls")) else { return };
        let Some(saltenv) = environment(load, "saltenv") else { return };
        let is_top = self.config.pillar.state_top == path;
        let pillar = {
            let mut state = self.readings.0.lock();
            let reading = state.reading(id);
            if let Some(visit) = reading.visits.get_mut(&saltenv).filter(|visit| visit.time.elapsed() < FRESH) {
                visit.is_only_top &= is_top;
                return;
            }
            reading.pillar.clone()
        };
        let pillar = pillar.each_ref().map(Option::as_deref);
        let list = commits::of_run(&self.config, &self.mirrors, pillar, &saltenv);
        let mut state = self.readings.0.lock();
        let visit = Visit { time: Time::now(), is_only_top: is_top, commits: state.share(list) };
        let visits = &mut state.reading(id).visits;
        visits.insert(saltenv, visit);
        if visits.len() > MOST_ENVIRONMENTS {
            let rank = |(name, visit): &(&String, &Visit)| (*name == "base" || !visit.is_only_top, visit.time);
            let least = visits.iter().min_by_key(rank).map(|(name, _)| name.clone());
            visits.remove(&least.unwrap_or_default());
        }
    }

    /// `time` makes the time of a run that has just returned out of that of the minion's run before.
    pub(super) fn note_run_time(&self, id: &MinionId, time: impl FnOnce(Time) -> Time) -> Time {
        let mut state = self.readings.0.lock();
        let reading = state.reading(id);
        let time = time(reading.last_run);
        reading.last_run = reading.last_run.max(time);
        time
    }

    /// For the return of a run that began no earlier than `start`. `None` if this node has not seen it read an SLS.
    pub(super) fn take_reading(&self, id: &MinionId, start: Time) -> Option<Vec<Served>> {
        let mut visits = std::mem::take(&mut self.readings.0.lock().minions.get_mut(id)?.visits);
        visits.retain(|_, visit| visit.time >= start);
        let has_states = visits.values().any(|visit| !visit.is_only_top);
        visits.retain(|name, visit| !visit.is_only_top || !has_states || name == "base");
        let is_of_pillar = |served: &&Served| served.role == Role::GitPillar.name();
        let latest = visits.values().max_by_key(|visit| visit.time)?;
        let mut all = Vec::from_iter(latest.commits.iter().filter(is_of_pillar).cloned());
        for served in visits.values().flat_map(|visit| visit.commits.iter()).filter(|it| !is_of_pillar(it)) {
            if !all.contains(served) {
                all.push(served.clone());
            }
        }
        Some(all)
    }
}

/// YAML makes a number of a branch such as `2024`.
fn environment(load: &Fields<'_>, field: &str) -> Option<String> {
    let name = load.str(field).map(str::to_owned).or_else(|| Some(load.int(field)?.to_string()));
    name.filter(|name| SaltEnv::new(name).is_ok())
}
