//! What runners need of jobs: a place in the cache, and asking minions from inside the daemon.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::gather::Gathering;
use super::publish::Published;
use super::{Jobs, Order};
use crate::model::pack::{Map, Pack, Verbatim};
use crate::model::{Fields, Jid, MinionId, Packed};

/// A function without arguments for minions to run.
pub struct Question<'q> {
    pub target: Packed<'q>,
    pub target_type: &'q str,
    pub function: &'q str,
    pub user: &'q str,
    pub timeout: Duration,
    pub gather_job_timeout: Duration,
}

/// Each targeted minion's return event, packed; `None` for one that stayed silent.
pub type Answers = BTreeMap<String, Option<Vec<u8>>>;

impl Jobs {
    /// Stores a finished runner as Salt's `store_job` does: as a return of the master's id. `ending` is its last event.
    pub fn record_run(&self, jid: &Jid, function: &str, user: &str, ending: &[u8]) -> Result<(), String> {
        let id = MinionId::new(&self.config.id).map_err(|error| error.to_string())?;
        let result = || Map::new().with("return", Verbatim(ending));
        let load = result().with("id", &id).with("tgt", &id).with("jid", jid).with("fun", function).with("user", user);
        let job = self.cache.job(jid).map_err(|error| error.to_string())?;
        job.record(&load.finish(), Some(&[]), true).map_err(|error| error.to_string())?;
        job.add_return(&id, &result().finish(), None).map(drop).map_err(|error| error.to_string())
    }

    /// Blocks as long as `salt` would wait. Not for a thread of the runtime.
    pub fn ask(&self, question: &Question<'_>) -> Result<Answers, String> {
        let clock = tokio::runtime::Builder::new_current_thread().enable_time().build();
        let clock = clock.map_err(|error| format!("cannot start a timer: {error}"))?;
        let mut events = self.events.listen();
        let Question { target, target_type, function, user, timeout, gather_job_timeout } = *question;
        let Some(job) = self.publish_own(user, target.raw(), target_type, function, &[])? else {
            return Ok(Answers::new());
        };
        let minions: Vec<_> = job.minions.iter().map(MinionId::to_string).collect();
        let mut answers: Answers = minions.iter().map(|id| (id.clone(), None)).collect();
        let mut gathering = Gathering::new(job.jid.to_string(), minions, Vec::new(), Instant::now(), timeout);
        while !gathering.is_complete() {
            let deadline = gathering.deadline().into();
            let Ok(event) = clock.block_on(async { tokio::time::timeout_at(deadline, events.next()).await }) else {
                let Some(silent) = gathering.worth_asking() else { break };
                let enquiry = self.publish_own(user, &silent[..].packed(), "list", "saltutil.find_job", &[&job.jid])?;
                gathering.asked(enquiry.map(|enquiry| enquiry.jid.to_string()), Instant::now(), gather_job_timeout);
                continue;
            };
            let event = event.ok_or("events came faster than they were read (saltern: listener_backlog_bytes)")?;
            if let Some((id, data)) = gathering.take(&event, Instant::now()) {
                answers.insert(id.to_owned(), Some(Map::copy_of(&data, &[]).finish()));
            }
        }
        Ok(answers)
    }

    fn publish_own(
        &self,
        user: &str,
        target: &[u8],
        target_type: &str,
        function: &str,
        arguments: &[&Jid],
    ) -> Result<Option<Published>, String> {
        let load = Map::new().with("cmd", "publish").with("tgt", Verbatim(target)).with("tgt_type", target_type);
        let load = load.with("fun", function).with("arg", arguments).with("ret", "").with("user", user).finish();
        let load = Fields::parse(&load).map_err(|error| error.to_string())?;
        Order::read(&load).and_then(|order| self.publish(&order)).map_err(|error| error.to_string())
    }
}
