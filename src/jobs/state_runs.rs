//! Feeding the history of state runs: from each return, and from the job cache where it is behind.

use std::time::Duration;

use parking_lot::Mutex;
use tracing::warn;

use super::marks::Marks;
use super::{Jobs, commits};
use crate::history::{Call, Origin, Outcome, Reader, Summary};
use crate::model::pack::{Map, Pack, encode};
use crate::model::time::Time;
use crate::model::{Fields, Jid, MinionId, Packed};
use crate::store::activity::Highstate;
use crate::store::job_history::{JobHistory, PastJob};
use crate::util::metrics::STATE_RUNS;

/// Another node's clock may have made a job's id.
const CLOCK_SKEW: Duration = Duration::from_secs(5);

/// One return of a job that runs states.
pub(super) struct StateRun {
    pub summary: Summary,
    /// Its commits or its time are not those of its job, so they are kept beside its return.
    has_own_record: bool,
}

/// What a job's record says of all its runs.
#[derive(Clone)]
struct Setting {
    /// A packed list, as it was when the job was last sent.
    commits: Vec<u8>,
    /// It may be sent long after its id was made, so its runs have times of their own.
    is_sent_in_parts: bool,
}

/// The setting of the job that was last asked about. Returns come in bursts of one job.
#[derive(Default)]
pub struct LastSetting(Mutex<Option<(Jid, Setting)>>);

impl StateRun {
    pub fn own_record(&self) -> Option<Map> {
        self.has_own_record.then(|| commits::record(&self.summary.commits).with("time", self.summary.time.0))
    }
}

impl Setting {
    fn of(load: &Fields<'_>) -> Self {
        Setting {
            commits: commits_in(load.get(commits::FIELD)).unwrap_or_default(),
            is_sent_in_parts: Marks::of(load).is_sent_in_parts,
        }
    }
}

impl Jobs {
    /// `None` for a return of another kind of job. `load` is the `_return` request, and `shared` is for a return that another
    /// node took: the run's own record that came with it, or else nil.
    pub(super) fn state_run(
        &self,
        id: &MinionId,
        jid: &Jid,
        load: &Fields<'_>,
        shared: Option<Packed<'_>>,
    ) -> Option<StateRun> {
        let arguments = load.get("fun_args").or(load.get("arg"));
        if load.str("fun").is_some_and(only_reads_states) && !load.flag("retcode") {
            self.take_reading(id, Time::default());
        }
        let call = Call::of(load.get("fun"), arguments)?;
        let result = load.raw("return").unwrap_or(Packed::NIL);
        let mut summary = Summary::of(id, jid, call, result, load.get("retcode"))?;
        let setting = self.setting_of(jid);
        let start = setting.as_ref().and(Time::of_job(jid)).map(|time| time.before(CLOCK_SKEW)).unwrap_or_default();
        let read = commits_in(shared).or(self.take_reading(id, start).map(|list| encode(&list)));
        let is_sent_in_parts = setting.as_ref().is_some_and(|setting| setting.is_sent_in_parts);
        let time_of_job = summary.time;
        summary.time = self.note_run_time(id, |last_run| match shared {
            Some(_) => time_in(shared).unwrap_or(time_of_job),
            None if is_sent_in_parts => Time::now(),
            // A job that has waited on the minion for another run is the later one, whatever their ids.
            None => time_of_job.max(last_run.after(Duration::from_micros(1))),
        });
        let of_job = setting.map(|setting| setting.commits);
        summary.commits = read.or(of_job.clone()).unwrap_or_else(|| self.commits(arguments));
        let has_own_record = summary.time != time_of_job || of_job.is_some_and(|list| list != summary.commits);
        Some(StateRun { summary, has_own_record })
    }

    pub(super) fn note_state_run(&self, StateRun { summary, .. }: StateRun, origin: Origin) {
        STATE_RUNS.count(match () {
            () if summary.is_test => "test",
            () if summary.failures() > 0 => "failed",
            () if summary.count(Outcome::Changed) > 0 => "changed",
            () => "unchanged",
        });
        self.keep(summary, Time::now(), origin);
    }

    fn keep(&self, summary: Summary, returned: Time, origin: Origin) {
        if summary.is_highstate && !summary.is_test {
            let (failed, changed) = (summary.failures(), summary.count(Outcome::Changed));
            let (jid, time) = (summary.jid.to_string(), returned.seconds() as u64);
            let highstate =
                Highstate { jid, time, success: failed == 0, states: summary.states.into(), changed, failed };
            self.activity.note_highstate(&summary.minion, highstate);
        }
        self.history.add(summary, origin);
    }

    fn setting_of(&self, jid: &Jid) -> Option<Setting> {
        if let Some((_, setting)) = self.last_setting.0.lock().as_ref().filter(|(last, _)| last == jid) {
            return Some(setting.clone());
        }
        let load = JobHistory::new(&self.config.cachedir, self.config.hash_type)
            .job(jid)
            .ok()?
            .load_without_return()
            .ok()??;
        let setting = Setting::of(&Fields::parse(&load).ok()?);
        *self.last_setting.0.lock() = (!setting.is_sent_in_parts).then(|| (jid.clone(), setting.clone()));
        Some(setting)
    }

    /// Blocks while it reads the job cache, if the history is behind that.
    pub fn catch_up_history(&self) -> Result<(), String> {
        if self.history.has_fault() {
            return Ok(());
        }
        self.history.catch_up(|| {
            let mut known = None;
            let cache = JobHistory::new(&self.config.cachedir, self.config.hash_type);
            let outcome = cache.visit(|jid, job| self.catch_up_on(&jid, &job, &mut known));
            match outcome.map_err(crate::history::Error::from).flatten() {
                Err(error) if self.history.take_error(&error) => Ok(()),
                outcome => {
                    outcome.map_err(|error| format!("The history of state runs is behind the job cache: {error}"))
                }
            }
        })
    }

    /// `known` is opened for the first state run, so a master without any never loads SQLite.
    fn catch_up_on(
        &self,
        jid: &Jid,
        job: &PastJob,
        known: &mut Option<Option<Reader>>,
    ) -> Result<(), crate::history::Error> {
        let skip = |error: &crate::store::Error| warn!("The history lacks a run of job {jid}: {error}");
        let load = job.load_without_return().inspect_err(skip).ok().flatten().unwrap_or_default();
        let load = Fields::parse(&load).unwrap_or_default();
        let Some(call) = Call::of(load.get("fun"), load.get("arg").or(load.get("fun_args"))) else { return Ok(()) };
        let reader = match known {
            Some(reader) => reader.as_ref(),
            None => known.insert(Reader::open(&self.config.cachedir)?).as_ref(),
        };
        let oldest = reader.map(Reader::horizon).transpose()?.unwrap_or_default().max(self.history.oldest());
        let is_sent_in_parts = Marks::of(&load).is_sent_in_parts;
        if !is_sent_in_parts && Time::of_job(jid).is_some_and(|time| time < oldest) {
            return Ok(());
        }
        for id in job.returners().inspect_err(skip).unwrap_or_default().iter().flat_map(|id| MinionId::new(id)) {
            if reader.map(|reader| reader.has(id.as_str(), jid)).transpose()? == Some(true) {
                continue;
            }
            let stored = job.return_of(id.as_str()).inspect_err(skip).ok().flatten().unwrap_or_default();
            let Ok(stored) = Fields::parse(&stored) else { continue };
            let result = stored.raw("return").unwrap_or(Packed::NIL);
            let Some(mut summary) = Summary::of(&id, jid, call, result, stored.get("retcode")) else { continue };
            let own = job.own_record_of(id.as_str()).inspect_err(skip).ok().flatten().unwrap_or_default();
            let own = Packed::parse(&own).ok();
            let time = time_in(own).unwrap_or(summary.time);
            if time >= oldest {
                let commits = commits_in(own.or(load.get(commits::FIELD)));
                (summary.time, summary.commits) = (time, commits.unwrap_or_default());
                self.keep(summary, time, Origin::JobCache);
            }
        }
        Ok(())
    }
}

/// The packed list in a [`commits::record`].
fn commits_in(record: Option<Packed<'_>>) -> Option<Vec<u8>> {
    Some(record?.get("commits")?.packed())
}

fn time_in(record: Option<Packed<'_>>) -> Option<Time> {
    Some(Time(record?.get("time")?.int()?))
}

/// The files that such a function has asked for are no part of the minion's next run.
fn only_reads_states(function: &str) -> bool {
    function.strip_prefix("state.").is_some_and(|name| name.starts_with("show_") || name.ends_with("_exists"))
}
