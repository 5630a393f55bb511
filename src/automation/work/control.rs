//! Cancelling, pausing, resuming and retrying. One may steer one's own work, and work that one may see and could start.

use super::overview::{Selection, outstanding};
use super::scan::Found;
use super::start::Asker;
use super::text;
use crate::events::audit;
use crate::jobs::marks::{self, Marks};
use crate::model::pack::Map;
use crate::model::time::Time;
use crate::model::{Fields, Jid, Packed};
use crate::store::work::{Kind, Rollout, Status, Work};

impl Asker<'_> {
    /// With `kill`, the right to `saltutil.kill_job` is checked before anything changes.
    pub fn cancel(&self, id: &Jid, kill: bool) -> Result<(), String> {
        let master = self.master;
        let found = self.find_to_steer(id)?;
        if kill {
            self.kill_orders(&found)?;
        }
        let reason = format!("by {}", self.user);
        let goes_on = match found.kind {
            Kind::Job if kill => true,
            Kind::Job => return Err(format!("job {id} has been sent to all its minions; killing it ends it there")),
            _ if found.work.as_ref().is_some_and(|work| work.is_in_python && work.goes_on()) => {
                return Err(format!("the orchestration {id} runs in Python, and cannot be cancelled"));
            }
            Kind::Batch if found.batch_state.is_some() => master.jobs.batch_runs.stop(id).map_err(text)?.is_some(),
            Kind::Batch if found.work.is_none() => {
                let goes_on = self.describe(&found)?.status != Status::Done;
                goes_on.then(|| self.record_cancellation(&found, &reason)).transpose()?.is_some()
            }
            _ => self.change(id, |work| work.goes_on().then(|| work.halt(Status::Cancelled, &reason)).is_some())?,
        };
        // More may have been started meanwhile.
        let orders = if kill { self.kill_orders(&self.find(id)?)? } else { Vec::new() };
        if orders.is_empty() && (!goes_on || found.kind == Kind::Job) {
            return Err(format!("the {} {id} has ended already", found.kind));
        }
        if found.kind == Kind::Job && found.work.is_none() {
            self.record_cancellation(&found, &reason)?;
        }
        audit::steered(self.user, "cancel", &found.kind.to_string(), id);
        orders.iter().try_for_each(|order| master.jobs.publish_packed(order).map(drop))
    }

    /// For work that has no record otherwise.
    fn record_cancellation(&self, found: &Found, reason: &str) -> Result<(), String> {
        let mut work = Work { kind: found.kind, ended: Some(Time::now()), ..Work::default() };
        work.halt(Status::Cancelled, reason);
        self.master.stores.work.create(&found.id, &work).map_err(text)
    }

    pub fn pause(&self, id: &Jid) -> Result<(), String> {
        let reason = format!("by {}", self.user);
        self.switch(id, "pause", Status::Running, |work| work.halt(Status::Paused, &reason))
    }

    pub fn resume(&self, id: &Jid) -> Result<(), String> {
        self.switch(id, "resume", Status::Paused, |work| {
            (work.status, work.reason, work.last_sent) = (Status::Running, None, Time::now());
        })
    }

    /// Starts a rollout that is as careful as the first run.
    pub fn retry(&self, id: &Jid, lists: Selection) -> Result<Jid, String> {
        let found = self.find(id)?;
        if found.kind == Kind::Orchestration {
            return Err(format!("{id} is an orchestration, which can only be run again as a whole"));
        }
        let overview = self.describe(&found)?;
        // A queued job will still be sent to those that wait for it.
        let is_left = |id: &&String| overview.waiting.binary_search(id).is_err();
        let minions = Vec::from_iter(overview.select(lists).into_iter().filter(is_left).cloned());
        if minions.is_empty() {
            let reason = overview.reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
            return Err(format!("the {} {id} has no such minions to retry{reason}", found.kind));
        }
        if found.kind == Kind::Batch && found.batch_state.is_none() && found.parts.is_empty() {
            return Err(format!("the batch run {id} has sent no batch, so its call is not known"));
        }
        let load = found.load();
        let size = Marks::of(&load).batch.map(|(_, size)| size);
        let size =
            size.or(found.batch_state.as_ref().and_then(|state| Some(state.setting("batch_size").int()?.to_string())));
        let rollout = match &found.work {
            Some(Work { kind: Kind::Rollout | Kind::Retry, rollout, .. }) => Rollout {
                has_called_roll: false,
                commits: Vec::new(),
                unchecked: Default::default(),
                check_id: None,
                ..rollout.clone()
            },
            _ => Rollout { batch: size.unwrap_or("100%".into()), max_fail: "100%".into(), ..Rollout::default() },
        };
        // A minion that did not answer to such a target may be one that does not match it.
        let aim = found.aim();
        let (job, only) = match aim.str("tgt_type").unwrap_or("glob") {
            "glob" | "pcre" | "list" => (call_in(&load).with("tgt", &minions[..]).with("tgt_type", "list"), Vec::new()),
            kind => (call_in(&load).with("tgt", aim.get("tgt")).with("tgt_type", kind), minions),
        };
        self.start_rollout(Kind::Retry, job, Rollout { only: only.into_iter().collect(), ..rollout })
    }

    fn switch(&self, id: &Jid, action: &str, from: Status, mut switch: impl FnMut(&mut Work)) -> Result<(), String> {
        let found = self.find_to_steer(id)?;
        if !matches!(found.kind, Kind::Rollout | Kind::Retry | Kind::Queued) {
            return Err(format!("cannot {action} the {} {id}: that is for rollouts and queued jobs", found.kind));
        }
        let before = self.change(id, |work| {
            let before = work.status;
            if before == from {
                switch(work);
            }
            before
        })?;
        if before != from {
            return Err(format!("cannot {action} the {} {id}: it is {before}", found.kind));
        }
        audit::steered(self.user, action, &found.kind.to_string(), id);
        Ok(())
    }

    fn change<T>(&self, id: &Jid, change: impl FnMut(&mut Work) -> T) -> Result<T, String> {
        self.master.stores.work.change(id, change).map_err(text)?.ok_or_else(|| format!("{id} has just been removed"))
    }

    fn find_to_steer(&self, id: &Jid) -> Result<Found, String> {
        let found = self.find(id)?;
        let could_start = || match found.kind {
            Kind::Orchestration => self.rights.may_call_runner("state.orchestrate"),
            _ => {
                let (load, aim) = (found.load(), found.aim());
                self.rights
                    .authorize(call_in(&load).with("tgt", aim.get("tgt")).with("tgt_type", aim.get("tgt_type")))
                    .is_ok()
            }
        };
        match self.rights.owns(found.user()) || could_start() {
            true => Ok(found),
            false => {
                Err(format!("the {} {id} is another user's, and {} could not have started it", found.kind, self.user))
            }
        }
    }

    fn kill_orders(&self, found: &Found) -> Result<Vec<Vec<u8>>, String> {
        let mut at_work = Vec::new();
        match (found.kind, &found.work) {
            (Kind::Rollout | Kind::Retry | Kind::Queued, Some(work)) => {
                let Rollout { unchecked, check_id, .. } = &work.rollout;
                at_work.push((found.id.as_str(), &work.turns.active - unchecked));
                at_work.extend(check_id.as_deref().map(|jid| (jid, unchecked.clone())));
            }
            _ => {
                let own = found.own.iter().filter(|_| found.kind == Kind::Job || found.batch_state.is_some());
                for sent in own.chain(&found.parts) {
                    at_work.push((sent.jid.as_str(), outstanding(sent)?));
                }
            }
        }
        let orders = at_work.into_iter().filter(|(_, minions)| !minions.is_empty()).map(|(jid, minions)| {
            let order =
                Map::new().with("cmd", "publish").with("tgt", &Vec::from_iter(minions)[..]).with("tgt_type", "list");
            let order = order.with("fun", "saltutil.kill_job").with("arg", &[jid][..]).with("user", self.user);
            self.rights.authorize(order.with("kwargs", Marks::within("kill").put_in(None))).map_err(text)
        });
        orders.collect()
    }
}

/// A job's function, arguments and options, without its target, user or marks.
fn call_in(load: &Fields<'_>) -> Map {
    let options = load.get("kwargs").and_then(|options| Fields::parse(options.raw()).ok()).unwrap_or_default();
    let arguments = load.get("arg").or(load.get("fun_args")).unwrap_or(Packed::EMPTY_ARRAY);
    let call = Map::new().with("cmd", "publish").with("fun", load.get("fun")).with("arg", arguments);
    call.with_some("ret", load.get("ret")).with("kwargs", Map::copy_of(&options, &[marks::OPTION, "id", "auth_list"]))
}
