//! Running one step: its conditions, its state, what it watches, and `retry`.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use super::requisites::Ending;
use super::states::{self, Outcome, State, Task};
use super::steps::Step;
use super::{Orchestration, conditions, unpack};
use crate::document::{Builder, Document};
use crate::model::budget::{self, Budget};
use crate::model::pack::Map;
use crate::model::text::{shorten, suggestion};
use crate::model::{Arena, Value};

/// A step's `retry` argument.
#[derive(Clone, Copy)]
pub struct Retry {
    attempts: u32,
    until: bool,
    /// Seconds, as `splay` is.
    interval: u32,
    splay: u32,
}

/// A step's result.
pub struct Record {
    outcome: Outcome,
    /// How often a state was called, or 1.
    pub calls: usize,
    is_skipped: bool,
    is_parallel: bool,
    start_time: String,
    duration: Duration,
}

/// `watched` lists the watched steps that have changes, if the step is to react.
pub fn perform(orchestration: &Orchestration<'_>, step: &Step, pillar: &[u8], watched: Option<&[String]>) -> Record {
    let began = Instant::now();
    let tracker = orchestration.tracker.as_ref();
    if tracker.is_some_and(|tracker| !tracker.begin_step(&step.id)) {
        return Record::without_running(Outcome::failure("State was not run because the orchestration was cancelled"));
    }
    let mut record = Record::without_running(Outcome::success(""));
    let mut calls = 0;
    let mut persist = |state: &State| {
        let mut call = || {
            calls += 1;
            if calls > 1 && orchestration.is_cancelled() {
                return Outcome::failure("The orchestration was cancelled");
            }
            call(orchestration, step, state, pillar, watched.unwrap_or_default())
        };
        match step.retry {
            None => call(),
            Some(retry) if orchestration.order.is_test => retry.describe(call()),
            Some(retry) => retry.repeat(step.is_parallel, call),
        }
    };
    record.outcome = persist(step.state);
    if watched.is_some() && !record.ending().has_changes && !record.outcome.skips_watch {
        record.outcome = persist(&states::REACTION);
    }
    if let Some(tracker) = tracker {
        let failure =
            (record.outcome.result == Some(false)).then(|| orchestration.secrets.lock().mask(&record.outcome.comment));
        tracker.end_step(&step.id, failure.as_deref());
    }
    Record { calls, is_parallel: step.is_parallel, duration: began.elapsed(), ..record }
}

/// Has an arena and a budget of its own, so a fault or a flood of returns costs only this step.
fn call(orchestration: &Orchestration<'_>, step: &Step, state: &State, pillar: &[u8], watched: &[String]) -> Outcome {
    let arena = Arena::default();
    let memory_bytes = orchestration.master.config.limits.runner_memory_bytes;
    let outcome = Budget { memory_bytes, output_bytes: memory_bytes, ..Budget::UNLIMITED }.run(|| {
        let arguments = unpack(&arena, &step.arguments).as_dict().unwrap_or_else(|| arena.empty_dict());
        let task = Task { orchestration, step, arena: &arena, arguments, pillar, watched };
        if let Some(name) = state.parameters[..state.required].iter().find(|name| arguments.field(name).is_none()) {
            return Ok(Outcome::failure(format!("Missing parameter {name} for state {}\n", state.name)));
        }
        match conditions::reason_to_skip(&task)? {
            Some(reason) => Ok(Outcome { skips_watch: true, ..Outcome::success(reason) }),
            None => (state.run)(&task),
        }
    });
    let outcome = outcome.unwrap_or_else(|abort| Err(abort.for_option("runner_memory_bytes")));
    outcome.unwrap_or_else(|problem| Outcome::failure(format!("An exception occurred in this state: {problem}")))
}

impl Retry {
    pub fn read(value: Value<'_>) -> Result<Self, String> {
        let mut retry = Retry { attempts: 2, until: true, interval: 30, splay: 0 };
        let options = match value {
            Value::Dict(options) => options,
            Value::Bool(false) => return Ok(Retry { attempts: 0, ..retry }),
            Value::Bool(true) | Value::None => return Ok(retry),
            _ => return Err("'retry' must be True, False or a dictionary".into()),
        };
        for (name, value) in options.iter() {
            let number = value.as_int().and_then(|number| u32::try_from(number).ok());
            let number = || number.ok_or_else(|| format!("'{name}' of 'retry' must be a whole number, not {value:?}"));
            match (name.to_string().as_str(), value) {
                ("attempts", _) => retry.attempts = number()?,
                ("interval", _) => retry.interval = number()?,
                ("splay", _) => retry.splay = number()?,
                ("until", Value::Bool(until)) => retry.until = until,
                ("until", _) => return Err("'until' of 'retry' must be True or False".into()),
                (name, _) => {
                    let near = suggestion(name, ["attempts", "interval", "splay", "until"]);
                    return Err(format!("'retry' has no option '{}'{near}", shorten(name)));
                }
            }
        }
        Ok(retry)
    }

    /// In Salt a parallel step gets one more attempt, and its comment has the first in the place of the last.
    fn repeat(self, is_parallel: bool, mut call: impl FnMut() -> Outcome) -> Outcome {
        let mut outcome = call();
        let mut lines = Vec::new();
        let line = |attempt: u32, Outcome { result, comment, .. }: &Outcome| {
            let result = Value::from(*result);
            format!("Attempt {attempt}: Returned a result of \"{result}\", with the following comment: \"{comment}\"")
        };
        lines.extend(is_parallel.then(|| outcome.comment.clone()));
        for attempt in 1..self.attempts.saturating_add(is_parallel.into()) {
            if outcome.result == Some(self.until) {
                break;
            }
            let splay = RandomState::new().hash_one(attempt) % (u64::from(self.splay) + 1);
            std::thread::sleep(Duration::from_secs(u64::from(self.interval) + splay));
            let previous = std::mem::replace(&mut outcome, call());
            lines.push(line(attempt, if is_parallel { &outcome } else { &previous }));
            budget::take(lines.last().map_or(0, String::len));
        }
        lines.extend((!is_parallel).then(|| outcome.comment.clone()));
        Outcome { comment: lines.join("\n"), ..outcome }
    }

    fn describe(self, outcome: Outcome) -> Outcome {
        let Retry { attempts, until, interval, splay } = self;
        let comment = format!(
            "{}  The state would be retried every {interval} seconds (with a splay of up to {splay} seconds) a maximum \
             of {attempts} times or until a result of {} is returned",
            outcome.comment,
            Value::Bool(until)
        );
        Outcome { comment, ..outcome }
    }
}

impl Record {
    pub fn without_running(outcome: Outcome) -> Self {
        let start_time = chrono::Local::now().format("%H:%M:%S%.6f").to_string();
        Record { outcome, calls: 1, is_skipped: false, is_parallel: false, start_time, duration: Duration::ZERO }
    }

    pub fn skipped(outcome: Outcome) -> Self {
        Record { is_skipped: true, ..Record::without_running(outcome) }
    }

    pub fn ending(&self) -> Ending {
        let has_changes = self.outcome.changes.is_some();
        Ending { result: self.outcome.result, has_changes, has_run: !self.is_skipped }
    }

    /// What it takes of memory. Minions' returns are on disk.
    pub fn bytes(&self) -> usize {
        self.outcome.comment.len() + self.outcome.changes.as_ref().map_or(0, |changes| changes.outline("").raw().len())
    }

    /// All but `__run_num__`.
    pub fn result(&self, step: &Step) -> Builder {
        let Outcome { result, comment, changes, warnings, jid, skips_watch } = &self.outcome;
        let changes = changes.clone().unwrap_or_else(|| Document::of(Map::new()));
        let rest = Map::new()
            .with("result", result)
            .with("comment", comment)
            .with_some("warnings", Some(&warnings[..]).filter(|warnings| !warnings.is_empty()))
            .with_some("skip_watch", skips_watch.then_some(true))
            .with_some("__jid__", jid.as_ref())
            .with_some("__state_ran__", self.is_skipped.then_some(false))
            .with_some("__parallel__", self.is_parallel.then_some(true))
            .with("__sls__", &step.sls)
            .with("start_time", &self.start_time)
            .with("duration", Value::Float(self.duration.as_micros() as f64 / 1000.0))
            .with("__id__", &step.id);
        Builder::default().with("name", Document::of(&step.name)).with("changes", changes).with_all(rest)
    }
}
