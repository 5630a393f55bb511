//! A run of calls that share a worker, which is replaced between two of them when it is spent. No worker outlasts its
//! session, so a process that has seen one minion's data never serves another.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{debug, info};

use super::{Python, PythonError};
use crate::exec::lane;
use crate::host::python::{Parent, Terms, Worker, roster};
use crate::model::pack::{Map, Verbatim};
use crate::model::{Fields, budget};
use crate::util::metrics::{LIMIT_HITS, PYTHON_CALLS};

type Answer<'a> = &'a dyn Fn(&Fields<'_>) -> Result<Vec<u8>, String>;

/// What a session's calls are for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose<'n> {
    /// A render or `master_tops`.
    Minion,
    Login,
    /// A backend of the file server.
    Files,
    Runner,
    Orchestration,
    Check,
    /// With the option's name.
    Returner(&'static str),
    /// With the name that `status` shows.
    Engine(&'n str),
}

/// The calls of one render, login or other task, and the worker that runs them.
pub struct Session<'p> {
    python: &'p Python,
    purpose: Purpose<'p>,
    worker: Option<(Worker, Arc<Parent>)>,
    /// Whose render it is, packed, and whether the worker has been told.
    minion: Option<(Vec<u8>, bool)>,
}

/// The start of a request. `kind` is a method in `saltern_calls.py`, and further fields are its arguments.
pub fn call(kind: &str) -> Map {
    Map::new().with("call", kind)
}

impl<'n> Purpose<'n> {
    fn name(self) -> &'n str {
        match self {
            Purpose::Minion => "pillar",
            Purpose::Login => "login",
            Purpose::Files => "fileserver",
            Purpose::Runner | Purpose::Orchestration => "runner",
            Purpose::Check => "check",
            Purpose::Returner(name) | Purpose::Engine(name) => name,
        }
    }

    fn in_words(self) -> String {
        match self {
            Purpose::Minion => "a template, a pillar source or master_tops".into(),
            Purpose::Login => "a login".into(),
            Purpose::Files => "fileserver_backend".into(),
            Purpose::Runner => "a runner".into(),
            Purpose::Orchestration => "an orchestration".into(),
            Purpose::Check => "the check".into(),
            Purpose::Returner(name) | Purpose::Engine(name) => name.into(),
        }
    }
}

impl Python {
    /// Starts nothing before the first call.
    pub fn session<'p>(&'p self, purpose: Purpose<'p>) -> Session<'p> {
        Session { python: self, purpose, worker: None, minion: None }
    }
}

impl Session<'_> {
    /// `minion` is a packed map of `data`, `extra` and changes to `opts`. Modules are loaded anew for other `opts`.
    pub fn serve(&mut self, minion: Vec<u8>) {
        if self.minion.as_ref().is_none_or(|(known, _)| *known != minion) {
            self.minion = Some((minion, false));
        }
    }

    /// Blocks. Gives the packed reply, whose `result` is in the form of [`crate::model::exact`].
    pub fn call(&mut self, request: Map) -> Result<Vec<u8>, PythonError> {
        let python = self.python;
        self.call_with(request, &|question| python.answer(question), &|| true)
    }

    pub fn call_with(
        &mut self,
        request: Map,
        answer: Answer<'_>,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Vec<u8>, PythonError> {
        let outcome = self.attempt(request, answer, is_wanted);
        let is_answered = outcome.as_ref().err().is_none_or(|fault| fault.is_missing);
        PYTHON_CALLS.count(if is_answered { "ok" } else { "failed" });
        if let Some(reason) = self.worker.as_ref().and_then(|(worker, _)| self.why_spent(worker)) {
            self.retire(&reason);
        }
        outcome
    }

    fn attempt(
        &mut self,
        request: Map,
        answer: Answer<'_>,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Vec<u8>, PythonError> {
        if self.worker.as_ref().is_some_and(|(worker, _)| worker.has_ended()) {
            self.retire("it has ended");
        }
        let engaged = match self.worker.take() {
            Some(engaged) => engaged,
            None => self.engage()?,
        };
        let terms = self.terms(answer, is_wanted);
        // A worker that computes keeps its slot, so that no more of them compete for the CPU than there are slots.
        let wait = Cell::new(None);
        let step_aside = || wait.set(wait.take().or_else(|| lane::step_aside(terms.time_left)));
        let terms = Terms { on_sleep: (self.purpose == Purpose::Minion).then_some(&step_aside), ..terms };
        let (worker, _) = self.worker.insert(engaged);
        let untold =
            self.minion.as_mut().and_then(|(minion, is_told)| (!std::mem::replace(is_told, true)).then_some(minion));
        let reply = worker.call(&request.with_some("minion", untold.map(|minion| Verbatim(minion))).finish(), &terms);
        if let (Some(mut wait), Ok(reply)) = (wait.take(), &reply) {
            wait.answer_bytes = reply.len();
        }
        reply
    }

    fn engage(&mut self) -> Result<(Worker, Arc<Parent>), String> {
        for (_, is_told) in self.minion.iter_mut() {
            *is_told = false;
        }
        let mut may_retry = true;
        loop {
            let parent = self.python.parent(&self.purpose.in_words()).map_err(String::from)?;
            // The next session finds its worker waiting.
            let swap = |running: &mut Option<super::Running>| {
                std::mem::replace(&mut running.as_mut()?.spare, parent.fork().ok())
            };
            let spare = self.python.with_running(&parent, swap).flatten();
            let seconds = self.python.config.limits.python_seconds;
            let terms = Terms {
                time_left: seconds,
                time: (seconds, "python_seconds"),
                ..self.terms(&|_| Ok(Vec::new()), &|| true)
            };
            let started = Instant::now();
            match Worker::new(&parent, spare, self.purpose.name(), &terms) {
                Ok(worker) => return Ok((worker, parent)),
                Err(problem) => {
                    self.python.with_running(&parent, |running| {
                        roster::count_restart(Parent::NAME);
                        *running = None;
                    });
                    // One that had died is replaced at once.
                    if !std::mem::take(&mut may_retry) || started.elapsed() > seconds {
                        return Err(problem);
                    }
                }
            }
        }
    }

    fn terms<'t>(&self, answer: Answer<'t>, is_wanted: &'t dyn Fn() -> bool) -> Terms<'t> {
        let limits = &self.python.config.limits;
        let time = match self.purpose {
            Purpose::Engine(_) | Purpose::Orchestration => (Duration::MAX, ""),
            Purpose::Runner | Purpose::Files => (limits.python_runner_seconds, "python_runner_seconds"),
            _ => (limits.python_seconds, "python_seconds"),
        };
        Terms {
            time_left: time.0.min(budget::time_left()),
            time: if budget::time_left() < time.0 { (limits.render_seconds, "render_seconds") } else { time },
            memory_bytes: match self.purpose {
                Purpose::Engine(_) => (limits.python_engine_memory_bytes, "python_engine_memory_bytes"),
                _ => (limits.python_call_memory_bytes, "python_call_memory_bytes"),
            },
            message_bytes: match self.purpose {
                Purpose::Minion => (limits.render_output_bytes, "render_output_bytes"),
                _ => (limits.frame_bytes, "frame_bytes"),
            },
            answer,
            is_wanted,
            on_sleep: None,
        }
    }

    fn why_spent(&self, worker: &Worker) -> Option<String> {
        let limits = &self.python.config.limits;
        let option = match () {
            () if worker.is_broken => return Some("its call was cut short".into()),
            () if worker.calls >= limits.python_calls => "python_calls",
            () if worker.own_bytes() > limits.python_memory_bytes => "python_memory_bytes",
            () => return None,
        };
        LIMIT_HITS.count(option);
        info!("Replacing the Python worker {} (saltern: {option})", worker.pid());
        Some(format!("it has reached {option}"))
    }

    fn retire(&mut self, reason: &str) {
        let Some((worker, _)) = self.worker.take() else { return };
        debug!("Ended the Python worker {}: {reason}", worker.pid());
        // Whoever supervises an engine counts its restarts.
        if !matches!(self.purpose, Purpose::Engine(_)) {
            roster::count_restart(self.purpose.name());
        }
    }
}
