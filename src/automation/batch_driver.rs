//! Sends the later batches of Salt 3008's `salt --async --batch`. Each run has a thread, which ends with it.
//!
//! A minion is pending, then active, then done or failed. It is saved as active before it is sent the job, so no restart
//! sends a job twice. It keeps its place for as long as it says that it is at work, as in any other batch run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::error;

use super::work::RECONNECT_TIME;
use crate::jobs::batch_runs::now;
use crate::jobs::follow::{Plan, block_on, exit_status};
use crate::master::Master;
use crate::model::batch::Batch;
use crate::model::budget::STACK_BYTES;
use crate::model::pack::Map;
use crate::model::{Fields, Jid, MinionId};
use crate::store::batch_runs::BatchState;
use crate::store::job_history::JobHistory;
use crate::util::live::Live;

/// A run's state is saved at least this often, which shows that somebody drives it.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// A step reads and writes a state that names every minion. While minions are at work, their endings are collected for
/// so many times as long as the last step took, so that a large run takes fewer steps and not more of the CPU.
const COLLECTING_FACTOR: u32 = 20;
/// A run that nobody has driven for longer is not taken up again: its operator no longer expects it to act.
const STALE: Duration = Duration::from_secs(600);

/// Each minion's exit status, or `None` for one that stayed silent.
type Endings = BTreeMap<String, Option<u8>>;

/// Keeps track of the batch runs that have a thread in this process.
pub struct BatchDriver {
    live: Arc<Live<Master>>,
    driven: Mutex<BTreeSet<Jid>>,
    /// When the daemon started, in seconds since 1970.
    started: f64,
}

impl BatchDriver {
    pub fn new(live: Arc<Live<Master>>) -> Self {
        BatchDriver { live, driven: Mutex::default(), started: now() }
    }

    pub fn adopt_new_runs(self: &Arc<Self>) -> Result<(), String> {
        let mut outcome = Ok(());
        let mut driven = self.driven.lock();
        for (jid, state) in self.live.get().jobs.batch_runs.unfinished().map_err(text)? {
            match state {
                Err(error) => outcome = Err(format!("The batch run {jid} cannot go on: {error}")),
                Ok(state) if state.is_left_to_master() && !driven.contains(&jid) => {
                    let driver = self.clone();
                    let own = jid.clone();
                    let thread = std::thread::Builder::new().name("batch".into()).stack_size(STACK_BYTES);
                    thread.spawn(move || driver.see_through(&own, &state)).map_err(text)?;
                    driven.insert(jid);
                }
                Ok(_) => {}
            }
        }
        outcome
    }

    fn see_through(&self, jid: &Jid, state: &BatchState) {
        if let Err(problem) = self.take_up(state).and_then(|()| block_on(self.drive(jid, state))) {
            error!("Halted the batch run {jid}: {problem}");
            if let Err(error) = self.live.get().jobs.batch_runs.halt(jid, &problem) {
                // It stays among the driven, so that it is not tried again each second.
                return error!("The state of the batch run {jid} is out of date: {error}");
            }
        }
        self.driven.lock().remove(jid);
    }

    /// Returns once the run may go on. After a restart, that is when its minions answer pings again.
    fn take_up(&self, state: &BatchState) -> Result<(), String> {
        if now() - state.last_progress > STALE.as_secs_f64() {
            return Err(format!("no master has driven it for over {} minutes", STALE.as_secs() / 60));
        }
        if state.last_progress > self.started {
            return Ok(());
        }
        let ids = state.active.keys().chain(&state.pending);
        let mut silent: Vec<_> = ids.filter_map(|id| MinionId::new(id).ok()).collect();
        while !silent.is_empty() && now() - self.started < RECONNECT_TIME.as_secs_f64() {
            let master = self.live.get();
            let answers = master.jobs.ping(&silent, &master.config.user, &Plan::new(&master.config))?;
            silent.retain(|id| answers.get(id.as_str()).is_some_and(Option::is_none));
        }
        Ok(())
    }

    async fn drive(&self, jid: &Jid, state: &BatchState) -> Result<(), String> {
        let master = self.live.get();
        let config = master.config.clone();
        let jobs = master.jobs.clone();
        drop(master);
        // Each batch repeats the request that was authorized for the first.
        let history = JobHistory::new(&config.cachedir, config.hash_type).job(jid).map_err(text)?;
        let load = history.load().map_err(text)?.ok_or("its first batch is not in the job cache")?;
        let seconds = |name| Duration::try_from_secs_f64(state.setting(name).float()?.min(u32::MAX.into())).ok();
        let plan = Plan {
            timeout: seconds("timeout").unwrap_or(config.timeout),
            gather_job_timeout: seconds("gather_job_timeout").unwrap_or(config.gather_job_timeout),
            ..Plan::new(&config)
        };
        let publish = |load: Vec<u8>| std::future::ready(self.live.get().jobs.publish_packed(&load));
        let mut follower = jobs.follower(&load, &plan, publish)?;

        // The first returns may have come before anybody listened.
        let stored = |id: &str| Some(exit_status(&Fields::parse(&history.return_of(id).ok()??).ok()?));
        let returned = history.returners().map_err(text)?;
        let (ended, awaited): (Vec<_>, Vec<_>) = state.active.keys().cloned().partition(|id| returned.contains(id));
        let mut endings: Endings = ended.into_iter().map(|id| (id.clone(), stored(&id))).collect();
        follower.expect(jid, awaited);
        loop {
            let step_began = Instant::now();
            let advanced = jobs.batch_runs.change(jid, |state| advance(state, std::mem::take(&mut endings), now()));
            let Some(Next { minions, active, pause }) = advanced.map_err(text)? else { return Ok(()) };
            if !minions.is_empty() {
                let reached = self.publish(&load, &minions)?;
                endings.extend(minions.into_iter().filter(|id| !reached.contains(id)).map(|id| (id, None)));
                follower.expect(jid, reached.into_iter().collect());
            }
            let wake = Instant::now() + pause;
            let collected = wake.min(Instant::now() + step_began.elapsed() * COLLECTING_FACTOR);
            loop {
                let until = if endings.is_empty() { wake } else { collected };
                if Instant::now() >= until || endings.len() >= active.max(1) {
                    break;
                }
                let note = |id: &str, data: Option<&Fields<'_>>| {
                    endings.insert(id.to_owned(), data.map(exit_status));
                    Ok(())
                };
                follower.step(Some(until), note).await?;
            }
        }
    }

    /// Gives those of `minions` that still have a key, or may be below a syndic.
    fn publish(&self, first_batch: &[u8], minions: &[String]) -> Result<BTreeSet<String>, String> {
        let master = self.live.get();
        let load = Map::copy_of(&Fields::parse(first_batch).map_err(text)?, &["tgt", "tgt_type"]);
        let load = master.access.authorize_next_batch(load.with("tgt", minions).with("tgt_type", "list"));
        let published = master.jobs.publish_packed(&load.map_err(text)?)?;
        if master.config.syndics.is_some() {
            return Ok(minions.iter().cloned().collect());
        }
        Ok(published.iter().flat_map(|job| &job.minions).map(ToString::to_string).collect())
    }
}

/// What to do after a step.
#[derive(Debug, PartialEq)]
struct Next {
    /// To be sent the job now.
    minions: Vec<String>,
    /// How many are at work, these included.
    active: usize,
    /// Until the next step, unless a minion ends first.
    pause: Duration,
}

/// As in Salt's `progress_batch`, `failhard` halts at an exit status above 0, and not at a minion that stays silent.
fn advance(state: &mut BatchState, endings: Endings, now: f64) -> Next {
    let mut batch = Batch {
        pending: std::mem::take(&mut state.pending),
        active: state.active.keys().cloned().collect(),
        resting: std::mem::take(&mut state.wait),
        places: state.setting("batch_size").int().unwrap_or(1).max(1) as usize,
        rest: state.setting("batch_wait").float().unwrap_or_default(),
        allowed_failures: state.setting("failhard").is_truthy().then_some(0),
        ..Batch::default()
    };
    for (id, status) in endings {
        match (batch.finished(&id, status.is_some_and(|status| status > 0), now), status) {
            (true, Some(status)) => _ = state.done.insert(id, status.into()),
            (true, None) => _ = state.failed.insert(id, "timeout".into()),
            (false, _) => {}
        }
    }
    let minions = batch.due(now);
    let pause = batch.pause(now).map_or(HEARTBEAT, |pause| pause.min(HEARTBEAT));
    state.halted_reason = batch.is_stopped().then(|| "failhard".into());
    state.active.retain(|id, _| batch.active.contains(id));
    state.active.extend(minions.iter().map(|id| (id.clone(), now)));
    (state.pending, state.wait) = (batch.pending, batch.resting);
    Next { minions, active: state.active.len(), pause: if state.is_over() { Duration::ZERO } else { pause } }
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run_of_four(settings: Map) -> BatchState {
        let state = settings.with("pending", &["a", "b", "c", "d"][..]).with("batch_size", 2_i64);
        BatchState::parse(&state.finish()).unwrap()
    }

    #[test]
    fn a_place_is_filled_again_after_batch_wait() {
        let mut state = run_of_four(Map::new().with("batch_wait", 2_i64));
        assert_eq!(advance(&mut state, Endings::new(), 0.0).minions, ["a", "b"]);
        let endings = Endings::from([("a".into(), Some(1)), ("d".into(), Some(0))]);
        assert_eq!(
            advance(&mut state, endings, 10.0),
            Next { minions: vec![], active: 1, pause: Duration::from_secs(2) }
        );
        assert_eq!(advance(&mut state, Endings::new(), 12.0).minions, ["c"]);
    }

    #[test]
    fn failhard_halts_at_a_failure_and_not_at_silence() {
        let mut state = run_of_four(Map::new().with("failhard", true));
        advance(&mut state, Endings::new(), 0.0);
        assert_eq!(advance(&mut state, Endings::from([("a".into(), None)]), 1.0).minions, ["c"]);
        assert!(advance(&mut state, Endings::from([("b".into(), Some(2))]), 2.0).minions.is_empty());
        assert_eq!((state.halted_reason.as_deref(), state.pending.len()), (Some("failhard"), 1));
    }
}
