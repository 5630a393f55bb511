//! Drives one rollout, on a thread of its own: a roll call, and then wave after wave.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::assignment::{Assignment, Endings, finish, mark_unconfirmed, question};
use super::start::{allowed_failures, check_job};
use super::supervisor::Unrest;
use super::{RECONNECT_TIME, text};
use crate::cluster::fetches;
use crate::history::Call;
use crate::jobs::ending::{SILENT, failure};
use crate::jobs::follow::{Plan, block_on};
use crate::jobs::running::needs_idle_minion;
use crate::master::Master;
use crate::model::batch::{Batch, Size};
use crate::model::pack::Map;
use crate::model::time::Time;
use crate::model::{Fields, Jid, Packed};
use crate::store::work::{Status, Work};
use crate::util::live::Live;

const AWAY: &str = "it did not answer to the target at the start";
const WENT_AWAY: &str = "it no longer answered when its turn came";
const NEW_COMMITS: &str = "the served commits have changed since its first wave";
/// How often endings are saved, and how soon a pause or a cancellation ends a rest.
const GLANCE: Duration = Duration::from_millis(500);
/// A rollout that no master has driven for longer is paused, since nobody expects it to act.
const STALE: Duration = Duration::from_secs(86_400);

struct Driver<'d> {
    job: Assignment<'d>,
    unrest: &'d Unrest,
    plan: Plan,
}

/// Returns when there is nothing to do for now, or another node leads.
pub fn drive(live: &Live<Master>, id: &Jid, unrest: &Unrest) -> Result<(), String> {
    loop {
        let master = live.get();
        let Some(work) = master.stores.work.read(id).map_err(text)? else { return Ok(()) };
        if !master.stores.replication.is_leader() || !has_something_to_do(&work) {
            return Ok(());
        }
        Driver { job: Assignment::new(&master, id, &work)?, unrest, plan: Plan::new(&master.config) }.step()?;
    }
}

pub fn has_something_to_do(work: &Work) -> bool {
    work.status == Status::Running || !work.turns.active.is_empty()
}

impl Driver<'_> {
    fn step(&self) -> Result<(), String> {
        let Work { turns, rollout, last_sent, .. } = self.job.work;
        let rest = turns.pause(Time::now().seconds()).filter(|rest| !rest.is_zero());
        if turns.active.len() > rollout.unchecked.len() {
            self.await_wave_of_others()
        } else if !turns.active.is_empty() && self.job.work.status == Status::Cancelled {
            self.job.change(|work| {
                let unchecked = work.rollout.unchecked.clone();
                unchecked.iter().for_each(|id| finish(work, id, None));
                work.reason = work.reason.take().map(|by| format!("{by}; {} ran and had no check", unchecked.len()));
            })
        } else if !turns.active.is_empty() {
            self.check()
        } else if turns.is_stopped() {
            let reason = match turns.canaries {
                0 => format!("{} failed, and {} may", turns.failures, turns.allowed_failures.unwrap_or_default()),
                _ => "a canary failed".into(),
            };
            self.halt(Status::Stopped, &reason)
        } else if rollout.has_called_roll && turns.pending.is_empty() {
            self.job.change(|work| work.finish())
        } else if self.unrest.since() > *last_sent
            && last_sent.after(Duration::from_secs_f64(rollout.wait)).elapsed() > STALE
        {
            self.halt(Status::Paused, "no master has driven it for over a day")
        } else if !rollout.has_called_roll {
            self.call_roll()
        } else if self.commits().is_some_and(|now| !rollout.commits.is_empty() && now != rollout.commits) {
            // Whoever resumes it now knows, and accepts the new ones.
            tracing::warn!("The rollout {} is paused: {NEW_COMMITS}", self.job.id);
            self.job.change(|work| {
                work.halt(Status::Paused, NEW_COMMITS);
                work.rollout.commits.clear();
            })
        } else if let Some(rest) = rest {
            std::thread::sleep(rest.min(GLANCE));
            Ok(())
        } else {
            self.run_wave()
        }
    }

    fn halt(&self, status: Status, reason: &str) -> Result<(), String> {
        tracing::warn!("The rollout {} is {status}: {reason}", self.job.id);
        self.job.change(|work| work.halt(status, reason))
    }

    fn commits_matter(&self) -> bool {
        !self.job.work.rollout.follows_commits && Call::of(self.job.load.get("fun"), self.job.load.get("arg")).is_some()
    }

    /// `None` if they do not matter.
    fn commits(&self) -> Option<Vec<u8>> {
        self.commits_matter().then(|| self.job.master.jobs.digest_of_commits(self.job.load.get("arg")).to_vec())
    }

    /// `None` once it has stopped the rollout for lack of rights.
    fn authorize(&self, job: Map) -> Result<Option<Vec<u8>>, String> {
        match self.job.authorize(job)? {
            Ok(job) => Ok(Some(job)),
            Err(refusal) => self.halt(Status::Stopped, &refusal).map(|()| None),
        }
    }

    /// Whether each minion answers. Those that a restart or the loss of a node has cut off get time to come back.
    fn presence(&self, ping: &[u8]) -> Result<BTreeMap<String, bool>, String> {
        let mut found = BTreeMap::new();
        let mut ping = ping.to_vec();
        loop {
            let gathered = self.job.master.jobs.run(&ping, &self.plan)?.unwrap_or_default();
            let has_asked = !gathered.answers.is_empty();
            found.extend(gathered.missing.into_iter().map(|id| (id, false)));
            found.extend(gathered.answers.into_iter().map(|(id, answer)| (id, answer.is_some())));
            let silent = Vec::from_iter(found.iter().filter(|(_, is_up)| !**is_up).map(|(id, _)| id.clone()));
            let unrest = self.unrest.since();
            let is_cut_off = Time::of_job(self.job.id) < Some(unrest) && unrest.elapsed() < RECONNECT_TIME;
            // Only a roll call has another target than a list, and a silent minion may not match it.
            let is_by_list = self.job.work.rollout.has_called_roll;
            if silent.is_empty() || !has_asked || !is_cut_off {
                return Ok(found);
            } else if is_by_list {
                ping = self.job.ping(&silent)?;
            }
        }
    }

    /// Each minion matches the target itself, as for any job.
    fn call_roll(&self) -> Result<(), String> {
        let Some(job) = self.authorize(self.job.job(None))? else { return Ok(()) };
        let mut found = self.presence(&question(&job, self.job.id, "test.ping", Packed::EMPTY_ARRAY)?.finish())?;
        let only = &self.job.work.rollout.only;
        if !only.is_empty() {
            found = only.iter().map(|id| (id.clone(), found.get(id) == Some(&true))).collect();
        }
        let (up, away): (Vec<_>, Vec<_>) = found.keys().cloned().partition(|id| found[id]);
        let rollout = &self.job.work.rollout;
        let allowed_failures = Some(allowed_failures(&rollout.max_fail, up.len())?);
        let turns = Batch::new(up, Size::parse(&rollout.batch)?, Duration::from_secs_f64(rollout.wait), false);
        let turns = Batch { in_waves: true, canaries: rollout.canary, allowed_failures, ..turns };
        self.job.change(|work| {
            (work.turns, work.rollout.has_called_roll) = (turns.clone(), true);
            work.missing = away.iter().map(|id| (id.clone(), AWAY.into())).collect();
            if turns.pending.is_empty() {
                work.halt(Status::Stopped, "no minion answered");
            }
        })
    }

    /// A job for a minion that is not connected would be lost, and must not be sent again. So they are pinged first.
    fn run_wave(&self) -> Result<(), String> {
        let now = Time::now().seconds();
        let due = self.job.work.turns.clone().due(now);
        if due.is_empty() {
            std::thread::sleep(GLANCE);
            return Ok(());
        }
        if self.commits_matter() {
            fetches::level_commits(self.job.master)?;
        }
        let found = self.presence(&self.job.ping(&due)?)?;
        let (up, away): (Vec<_>, Vec<_>) = due.into_iter().partition(|id| found.get(id) == Some(&true));
        let aimed = Some(&up[..]).filter(|up| !up.is_empty());
        let Some(job) = self.authorize(self.job.job(aimed))? else { return Ok(()) };
        let commits = self.commits().unwrap_or_default();
        let goes_ahead = self.job.change(|work| {
            let has_same_commits = work.rollout.commits.is_empty() || work.rollout.commits == commits;
            if work.status != Status::Running || work.turns != self.job.work.turns || !has_same_commits {
                return false;
            }
            work.turns.due(now);
            (work.rollout.commits, work.reason) = (commits.clone(), None);
            away.iter().for_each(|id| finish(work, id, Some(WENT_AWAY)));
            if work.turns.is_stopped() {
                up.iter().rev().for_each(|id| work.turns.put_back(id));
                return false;
            }
            mark_unconfirmed(work, &up);
            !up.is_empty()
        })?;
        if goes_ahead { self.follow(|| self.job.send(&job, &up)) } else { Ok(()) }
    }

    /// For a wave that was sent before a restart, by another node, or before a fault.
    fn await_wave_of_others(&self) -> Result<(), String> {
        let at_work = || {
            self.save(self.job.take_up()?)?;
            let work = self.job.master.stores.work.read(self.job.id).map_err(text)?.unwrap_or_default();
            Ok::<_, String>(Vec::from_iter(&work.turns.active - &work.rollout.unchecked))
        };
        let minions = at_work()?;
        if !minions.is_empty() {
            self.presence(&self.job.ping(&minions)?)?;
        }
        self.follow(at_work)
    }

    /// Listens, and then waits for the minions that `begin` gives.
    fn follow(&self, begin: impl FnOnce() -> Result<Vec<String>, String>) -> Result<(), String> {
        let began = Time::now();
        let jobs = &self.job.master.jobs;
        let load = self.job.ping(&[])?;
        let mut follower =
            jobs.follower(&load, &self.plan, |load: Vec<u8>| std::future::ready(jobs.publish_packed(&load)))?;
        let minions = begin()?;
        if !minions.is_empty() {
            follower.expect(self.job.id, minions);
        }
        let mut seen_idle = BTreeSet::new();
        while follower.is_waiting() && self.job.master.stores.replication.is_leader() {
            let (mut endings, mut silent) = (Endings::new(), Vec::new());
            let until = Instant::now() + GLANCE;
            block_on(async {
                while follower.is_waiting() && Instant::now() < until {
                    let note = |id: &str, data: Option<&Fields<'_>>| {
                        match data {
                            Some(data) => _ = endings.insert(id.into(), self.job.failure(id, data)),
                            // Its node may be gone. It stays active, and is waited for again.
                            None if self.unrest.since() > began => {}
                            None => silent.push(id.to_owned()),
                        }
                        Ok(())
                    };
                    follower.step(Some(until), note).await?;
                }
                Ok(())
            })?;
            let in_line = self.may_be_in_line(&silent, &mut seen_idle)?;
            endings.extend(silent.into_iter().filter(|id| !in_line.contains(id)).map(|id| (id, Some(SILENT.into()))));
            if !in_line.is_empty() {
                follower.expect(self.job.id, Vec::from_iter(in_line));
            }
            self.save(endings)?;
        }
        Ok(())
    }

    /// Those of `silent` that may be keeping the job until another state run has ended. One that has none under way may be
    /// between the two, so it is given up only when it is seen idle for the second time.
    fn may_be_in_line(&self, silent: &[String], seen_idle: &mut BTreeSet<String>) -> Result<BTreeSet<String>, String> {
        if !needs_idle_minion(&self.job.load) {
            return Ok(BTreeSet::new());
        }
        let mut answers = self.job.master.jobs.running_on(silent, self.plan.timeout)?;
        answers.retain(|id, running| match running.has_state_job() {
            true => {
                seen_idle.remove(id);
                true
            }
            false => seen_idle.insert(id.clone()),
        });
        Ok(answers.into_keys().collect())
    }

    fn save(&self, endings: Endings) -> Result<(), String> {
        if endings.is_empty() {
            return Ok(());
        }
        self.job.change(|work| {
            for (id, failure) in &endings {
                match failure {
                    None if !work.rollout.check.is_empty() && work.turns.active.contains(id) => {
                        work.rollout.unchecked.insert(id.clone());
                    }
                    failure => finish(work, id, failure.as_deref()),
                }
            }
        })
    }

    /// Unlike the job, a check may be repeated.
    fn check(&self) -> Result<(), String> {
        let began = Time::now();
        let work = self.job.work;
        let minions = Vec::from_iter(work.rollout.unchecked.iter().cloned());
        let job = check_job(&self.job.job(Some(&minions)).finish(), self.job.id, &work.rollout.check)?;
        let mut endings: Endings = minions.iter().map(|id| (id.clone(), Some(SILENT.into()))).collect();
        let jid = self.job.master.jobs.new_jid();
        match self.job.authorize(job.with("jid", &jid))? {
            Ok(job) => {
                if self.unrest.since().elapsed() < RECONNECT_TIME {
                    self.presence(&self.job.ping(&minions)?)?;
                }
                let goes_ahead = self.job.change(|work| {
                    work.rollout.check_id = (work.status != Status::Cancelled).then(|| jid.to_string());
                    work.rollout.check_id.is_some()
                })?;
                if !goes_ahead {
                    return Ok(());
                }
                let answers = self.job.master.jobs.run(&job, &self.plan)?.unwrap_or_default().answers;
                for (id, answer) in answers.iter().filter_map(|(id, answer)| Some((id, answer.as_ref()?))) {
                    let answer = answer.load()?;
                    let data = Fields::parse(answer.raw()).map_err(text)?;
                    let is_false = data.get("return").is_some_and(|result| result.raw() == [0xc2]);
                    let cause = failure(&data, self.job.id, id, &data).or(is_false.then(|| "it gave False".into()));
                    endings.insert(id.clone(), cause);
                }
            }
            Err(refusal) => {
                self.halt(Status::Stopped, &refusal)?;
                endings.values_mut().for_each(|cause| *cause = Some(refusal.clone()));
            }
        }
        let is_in_doubt = |cause: &Option<String>| cause.as_deref() == Some(SILENT) && self.unrest.since() > began;
        let decided = BTreeSet::from_iter(endings.iter().filter(|(_, cause)| !is_in_doubt(cause)));
        self.job.change(|work| {
            work.rollout.check_id = None;
            for (id, cause) in &decided {
                finish(work, id, cause.as_ref().map(|cause| format!("the check failed: {cause}")).as_deref());
            }
        })
    }
}
