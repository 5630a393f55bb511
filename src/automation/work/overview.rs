//! How each piece of work stands, whatever its kind.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::scan::{self, Found, Sent};
use super::start::Asker;
use super::text;
use crate::config::Config;
use crate::jobs::ending::{SILENT, failure};
use crate::jobs::follow::exit_status;
use crate::jobs::running::{Running, needs_idle_minion};
use crate::model::text::shorten;
use crate::model::time::Time;
use crate::model::{Arena, Fields, Jid, Packed};
use crate::store::work::{Kind, Status, Work};

/// A job that is younger may not have been taken up by its minions yet.
const START_TIME: Duration = Duration::from_secs(2);
/// A list waits no longer for minions to say what they are running.
const LIST_PATIENCE: Duration = Duration::from_secs(2);
/// A batch run whose command has sent nothing for longer, though it could, counts as given up.
const BATCH_SILENCE: Duration = Duration::from_secs(60);

/// One piece of work. The lists hold minions, or for an orchestration its steps.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Overview {
    pub id: String,
    pub kind: Kind,
    pub status: Status,
    pub reason: Option<String>,
    pub started: Option<Time>,
    pub expires: Option<Time>,
    pub user: String,
    pub function: String,
    /// For an orchestration, its SLS names.
    pub target: String,
    pub ok: Vec<String>,
    pub failed: Vec<String>,
    pub missing: Vec<String>,
    pub running: Vec<String>,
    /// Those whose turn is still to come.
    pub waiting: Vec<String>,
    /// Those whose turn never came.
    pub skipped: Vec<String>,
    /// Why each has failed or is missing.
    pub causes: BTreeMap<String, String>,
    /// The ids of a batch run's or an orchestration's jobs.
    pub jobs: Vec<String>,
}

/// By minion.
type AtWork = BTreeMap<String, Running>;

/// Which of an overview's lists are meant. With none, the failed and the missing are.
#[derive(Clone, Copy, Default, PartialEq, clap::Args)]
pub struct Selection {
    /// The minions that failed
    #[arg(long)]
    pub failed: bool,
    /// The minions that were missing
    #[arg(long)]
    pub missing: bool,
    /// The minions whose turn never came
    #[arg(long)]
    pub skipped: bool,
}

impl Overview {
    pub fn select(&self, lists: Selection) -> BTreeSet<&String> {
        let is_default = lists == Selection::default();
        let all = [
            (lists.failed || is_default, &self.failed),
            (lists.missing || is_default, &self.missing),
            (lists.skipped, &self.skipped),
        ];
        all.into_iter().filter(|(is_meant, _)| *is_meant).flat_map(|(_, ids)| ids).collect()
    }

    /// Nothing of it runs or will run.
    pub fn is_over(&self) -> bool {
        !matches!(self.status, Status::Running | Status::Paused) && self.running.is_empty()
    }
}

impl Asker<'_> {
    /// Without causes. With a `count` of 0 it has only the unfinished rollouts, queued jobs and orchestrations.
    pub fn list(&self, count: usize) -> Result<Vec<Overview>, String> {
        let all = scan::latest(self.master, count, |found| self.sees(found))?;
        let at_work = self.at_work(&all, LIST_PATIENCE)?;
        all.iter()
            .map(|found| {
                Ok(Overview { causes: BTreeMap::new(), ..describe(&self.master.config, found, &at_work, false)? })
            })
            .collect()
    }

    pub fn show(&self, id: &Jid) -> Result<Overview, String> {
        self.describe(&self.find(id)?)
    }

    pub(super) fn describe(&self, found: &Found) -> Result<Overview, String> {
        describe(
            &self.master.config,
            found,
            &self.at_work(std::slice::from_ref(found), self.master.config.timeout)?,
            true,
        )
    }

    /// What the asker may not see does not exist.
    pub(super) fn find(&self, id: &Jid) -> Result<Found, String> {
        let found = scan::one(self.master, id)?.filter(|found| self.sees(found));
        scan::with_parts(self.master, found.ok_or_else(|| format!("there is no job, rollout or orchestration {id}"))?)
    }

    fn sees(&self, found: &Found) -> bool {
        self.rights.sees_all_jobs() || self.rights.owns(found.user())
    }

    /// Asks those that have not returned. Only that tells a minion at work from one that missed the job.
    fn at_work(&self, all: &[Found], timeout: Duration) -> Result<AtWork, String> {
        let master = self.master;
        let mut minions = BTreeSet::new();
        for sent in all.iter().filter(|found| has_returns(&master.config, found)).flat_map(judged_jobs) {
            minions.extend(outstanding(sent)?);
        }
        if master.config.store.is_none() && master.config.syndics.is_none() {
            let census = master.presence.census();
            minions.retain(|id| census.present.contains_key(id.as_str()) || census.uncertain.contains_key(id.as_str()));
        }
        master.jobs.running_on(&Vec::from_iter(minions), timeout)
    }
}

/// The jobs whose outcome is read from the job cache, since no record has it.
fn judged_jobs(found: &Found) -> Vec<&Sent> {
    match found.kind {
        Kind::Batch if found.batch_state.is_none() => found.parts.iter().collect(),
        Kind::Job | Kind::Batch => found.own.iter().collect(),
        _ => Vec::new(),
    }
}

fn has_returns(config: &Config, found: &Found) -> bool {
    config.job_cache && judged_jobs(found).iter().all(|sent| sent.job.keeps_returns())
}

pub(super) fn outstanding(sent: &Sent) -> Result<BTreeSet<String>, String> {
    Ok(&sent.job.targeted().map_err(text)? - &BTreeSet::from_iter(sent.job.returners().map_err(text)?))
}

fn describe(config: &Config, found: &Found, at_work: &AtWork, with_causes: bool) -> Result<Overview, String> {
    let load = found.load();
    let target = if found.kind == Kind::Orchestration { load.get("arg") } else { found.aim().get("tgt") };
    let mut overview = Overview {
        id: found.id.to_string(),
        kind: found.kind,
        started: Time::of_job(&found.id),
        user: found.user().into(),
        function: in_words(load.get("fun")),
        target: in_words(target),
        jobs: found.parts.iter().map(|part| part.jid.to_string()).collect(),
        ..Overview::default()
    };
    if matches!(found.kind, Kind::Job | Kind::Batch) && !has_returns(config, found) {
        let status = found.work.as_ref().map_or(Status::Done, |work| work.status);
        return Ok(Overview {
            status,
            reason: Some("its returns are not kept, so its outcome is not known".into()),
            ..overview
        });
    }
    for sent in judged_jobs(found) {
        add_job(&mut overview, sent, at_work, with_causes)?;
    }
    match (found.kind, &found.work) {
        (Kind::Batch, _) => add_batch_run(&mut overview, found)?,
        (_, Some(work)) => add_record(&mut overview, &with_late_returns(found, work)?),
        (_, None) => overview.status = if overview.running.is_empty() { Status::Done } else { Status::Running },
    }
    if !matches!(overview.status, Status::Running | Status::Paused) {
        overview.skipped = std::mem::take(&mut overview.waiting);
    }
    let Overview { ok, failed, missing, running, waiting, skipped, .. } = &mut overview;
    [ok, failed, missing, running, waiting, skipped].into_iter().for_each(|list| list.sort());
    Ok(overview)
}

/// A minion that was given up on may have returned since. Where a check was due, it has still not passed that.
fn with_late_returns(found: &Found, work: &Work) -> Result<Work, String> {
    let mut now = work.clone();
    let Some(own) = found.own.as_ref().filter(|_| work.kind != Kind::Orchestration) else { return Ok(now) };
    for (id, _) in work.failed.iter().filter(|(_, cause)| *cause == SILENT) {
        let Some(stored) = own.job.return_of(id).map_err(text)? else { continue };
        let unchecked = (!work.rollout.check.is_empty()).then(|| "it succeeded too late to be checked".into());
        match failure(&own.fields(), &own.jid, id, &Fields::parse(&stored).unwrap_or_default()).or(unchecked) {
            Some(cause) => _ = now.failed.insert(id.clone(), cause),
            None => now.ok.extend(now.failed.remove(id).map(|_| id.clone())),
        }
    }
    Ok(now)
}

fn add_record(overview: &mut Overview, work: &Work) {
    (overview.status, overview.reason, overview.expires) = (work.status, work.reason.clone(), work.expires);
    overview.ok.extend(work.ok.iter().cloned());
    overview.failed.extend(work.failed.keys().cloned());
    overview.missing.extend(work.missing.keys().cloned());
    overview.running.extend(work.turns.active.iter().cloned());
    overview.waiting.extend(work.turns.pending.iter().cloned());
    overview.causes.extend(work.failed.clone().into_iter().chain(work.missing.clone()));
    overview.causes.extend(work.unmatched.iter().map(|id| (id.clone(), "it does not match the target".into())));
    // A queued job waits for exactly the minions that it has missed.
    if work.kind == Kind::Queued {
        overview.missing.extend(work.turns.pending.iter().cloned());
    }
}

fn add_job(overview: &mut Overview, sent: &Sent, at_work: &AtWork, with_causes: bool) -> Result<(), String> {
    let is_young = Time::of_job(&sent.jid).is_some_and(|time| time.elapsed() < START_TIME);
    let returners = BTreeSet::from_iter(sent.job.returners().map_err(text)?);
    let (jid, may_wait) = (sent.jid.as_str(), needs_idle_minion(&sent.fields()));
    for id in &sent.job.targeted().map_err(text)? - &returners {
        if is_young || at_work.get(&id).is_some_and(|it| it.has(jid) || may_wait && it.has_state_job_before(jid)) {
            overview.running.push(id);
        } else {
            overview.causes.insert(id.clone(), SILENT.into());
            overview.missing.push(id);
        }
    }
    for id in returners {
        let status = sent.job.status_of(&id).map_err(text)?.unwrap_or_default();
        if exit_status(&Fields::parse(&status).unwrap_or_default()) == 0 {
            overview.ok.push(id);
            continue;
        }
        if with_causes && let Some(stored) = sent.job.return_of(&id).map_err(text)? {
            let cause = failure(&sent.fields(), &sent.jid, &id, &Fields::parse(&stored).unwrap_or_default());
            overview.causes.extend(cause.map(|cause| (id.clone(), cause)));
        }
        overview.failed.push(id);
    }
    Ok(())
}

fn add_batch_run(overview: &mut Overview, found: &Found) -> Result<(), String> {
    let Some(own) = &found.own else { return Ok(()) };
    let (halt, is_driven) = match &found.batch_state {
        Some(state) => {
            overview.waiting.extend(state.pending.iter().cloned());
            (
                state
                    .halted_reason
                    .as_ref()
                    .map(|reason| (if reason == "stop" { Status::Cancelled } else { Status::Stopped }, reason.clone())),
                true,
            )
        }
        None => {
            let started = BTreeSet::from_iter(
                [&overview.ok, &overview.failed, &overview.missing, &overview.running].into_iter().flatten(),
            );
            let waiting =
                Vec::from_iter(own.job.returners().map_err(text)?.into_iter().filter(|id| !started.contains(id)));
            overview.waiting = waiting;
            for id in outstanding(own)? {
                overview.causes.insert(id.clone(), "it was away at the start".into());
                overview.missing.push(id);
            }
            let last = found.parts.last().unwrap_or(own);
            let returned = last
                .job
                .returners()
                .map_err(text)?
                .into_iter()
                .filter_map(|id| last.job.return_time(&id))
                .map(Time::from);
            let last_sign = returned.chain(Time::of_job(&last.jid)).max().unwrap_or_default();
            (
                found.work.as_ref().map(|work| (work.status, work.reason.clone().unwrap_or_default())),
                last_sign.elapsed() < BATCH_SILENCE,
            )
        }
    };
    (overview.status, overview.reason) = match halt {
        Some((status, reason)) => (status, Some(reason)),
        None if !overview.running.is_empty() || is_driven && !overview.waiting.is_empty() => (Status::Running, None),
        None if overview.waiting.is_empty() => (Status::Done, None),
        None => (Status::Stopped, Some("its command has sent no further batch".into())),
    };
    Ok(())
}

fn in_words(value: Option<Packed<'_>>) -> String {
    let Some(value) = value else { return String::new() };
    match value.is_array() {
        true => shorten(&Vec::from_iter(value.items().take(100).filter_map(Packed::str)).join(",")),
        false => shorten(&value.to_value(&Arena::default()).to_string()),
    }
}
