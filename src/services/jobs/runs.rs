//! What runners need of jobs: a place in the cache, and asking minions from inside the daemon.

use std::time::Duration;

use super::Jobs;
use super::follow::{Answers, Plan};
use crate::model::pack::{Map, Verbatim};
use crate::model::{Jid, MinionId, Packed};
use crate::store::shared::{self, Record};

/// A function without arguments for minions to run.
pub struct Question<'q> {
    pub target: Packed<'q>,
    pub target_type: &'q str,
    pub function: &'q str,
    pub user: &'q str,
    pub timeout: Duration,
    pub gather_job_timeout: Duration,
}

impl Jobs {
    /// Stores a finished runner as Salt's `store_job` does: as a return of the master's id. `ending` is its last event.
    pub fn record_run(&self, jid: &Jid, function: &str, user: &str, ending: &[u8]) -> Result<(), String> {
        let id = MinionId::new(&self.config.id).map_err(|error| error.to_string())?;
        let result = || Map::new().with("return", Verbatim(ending));
        let load =
            || result().with("id", &id).with("tgt", &id).with("jid", jid).with("fun", function).with("user", user);
        self.copy_job(load(), &[]);
        self.copy_return(load);
        if let Some(link) = shared::link() {
            self.share_job(jid, &load().finish(), &[], true, false);
            link.post(Record::job_return(jid.as_str(), id.as_str(), load().finish()), None);
        }
        let job = self.cache.job(jid).map_err(|error| error.to_string())?;
        job.record(&load().finish(), Some(&[]), true).map_err(|error| error.to_string())?;
        job.add_return(&id, &result().finish(), None).map(drop).map_err(|error| error.to_string())
    }

    /// Blocks as long as `salt` would wait. Not for a thread of the runtime.
    pub fn ask(&self, question: &Question<'_>) -> Result<Answers, String> {
        let Question { target, target_type, function, user, timeout, gather_job_timeout } = *question;
        let load = Map::new().with("cmd", "publish").with("tgt", target).with("tgt_type", target_type);
        let load = load.with("fun", function).with("arg", Packed::EMPTY_ARRAY).with("ret", "").with("user", user);
        let plan = Plan { timeout, gather_job_timeout, ..Plan::new(&self.config) };
        Ok(self.run(&load.finish(), &plan)?.unwrap_or_default().answers)
    }
}
