//! What minions say they are running.
//!
//! A minion runs one state job at a time. It declines another, or with `queue=True` or `state_queue` keeps it for later.
//! Recent releases keep it in a file, where `saltutil.find_job` does not find it, so only the run before it shows.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Jobs;
use super::follow::Plan;
use super::marks::Marks;
use crate::history::Call;
use crate::model::pack::Map;
use crate::model::{Fields, Packed};

/// One minion's answer to `saltutil.running`.
#[derive(Default)]
pub struct Running {
    jobs: Vec<String>,
    /// The id of the oldest of them that runs states.
    state_job: Option<String>,
}

impl Running {
    pub(super) fn read(result: Packed<'_>) -> Running {
        let id = |job: Packed<'_>| Some(job.get("jid")?.str()?.to_owned());
        let state_job = result.items().filter(|job| is_state_job(job.get("fun"))).filter_map(id).min();
        Running { jobs: result.items().filter_map(id).collect(), state_job }
    }

    pub fn has(&self, jid: &str) -> bool {
        self.jobs.iter().any(|own| own == jid)
    }

    pub fn has_state_job(&self) -> bool {
        self.state_job.is_some()
    }

    pub fn has_state_job_before(&self, jid: &str) -> bool {
        self.state_job.as_deref().is_some_and(|own| own < jid)
    }
}

/// Whether the job in `load` cannot start while the minion runs another state job.
pub fn needs_idle_minion(load: &Fields<'_>) -> bool {
    Call::of(load.get("fun"), load.get("arg")).is_some_and(|call| !call.is_concurrent())
}

/// `function` is a job's `fun`, which may be a list. Any function of `state` holds up a run.
fn is_state_job(function: Option<Packed<'_>>) -> bool {
    function.into_iter().flat_map(Packed::texts).any(|name| name.starts_with("state."))
}

impl Jobs {
    /// The answers have the arguments of everybody's jobs, so it is asked in no user's name but the master's.
    pub fn question_of_running(&self, minions: &[String]) -> Vec<u8> {
        let load = Map::new().with("cmd", "publish").with("tgt", minions).with("tgt_type", "list");
        let load = load.with("fun", "saltutil.running").with("arg", Packed::EMPTY_ARRAY);
        load.with("user", &self.config.user).with("kwargs", Marks::within("lookup").put_in(None)).finish()
    }

    /// Blocks. It has the minions that answer within `timeout`.
    pub fn running_on(&self, minions: &[String], timeout: Duration) -> Result<BTreeMap<String, Running>, String> {
        let mut all = BTreeMap::new();
        if minions.is_empty() {
            return Ok(all);
        }
        let plan = Plan { timeout, gather_job_timeout: Duration::ZERO, ..Plan::new(&self.config) };
        for (id, answer) in self.run(&self.question_of_running(minions), &plan)?.unwrap_or_default().answers {
            let Some(answer) = answer.map(|answer| answer.load()).transpose()? else { continue };
            all.insert(id, answer.get().get("return").map(Running::read).unwrap_or_default());
        }
        Ok(all)
    }
}
