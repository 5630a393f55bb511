//! Runs the steps in their order, each after those that it depends on.
//!
//! In Salt 3007: `salt.state.State.call_chunk`, `salt.state.State.check_requisite`.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::thread::Scope;
use std::time::Duration;

use super::Orchestration;
use super::attempt::{self, Record};
use super::lineage::Work;
use super::requisites::{self, Ending, Verdict};
use super::states::Outcome;
use super::steps::Step;
use crate::document::{Builder, Document};
use crate::model::budget;

/// How often steps that are put off are looked at, once no other is left.
const GLANCE: Duration = Duration::from_millis(50);

struct Engine<'scope, 'e> {
    orchestration: &'e Orchestration<'e>,
    steps: &'e [Step],
    pillar: &'e [u8],
    scope: &'scope Scope<'scope, 'e>,
    progress: Vec<Progress<'scope>>,
    /// The places of the steps in the order of their turns, each with its `__run_num__`.
    turns: Vec<(usize, usize)>,
    calls: usize,
}

enum Progress<'scope> {
    Waiting,
    /// What it depends on is being run.
    Due,
    Started(Work<'scope, Record>),
    /// With the step's result, but for its `__run_num__`.
    Ended(Ending, Builder),
}

pub fn run(orchestration: &Orchestration<'_>, steps: &[Step], pillar: &[u8]) -> Document {
    std::thread::scope(|scope| {
        let progress = steps.iter().map(|_| Progress::Waiting).collect();
        let mut engine = Engine { orchestration, steps, pillar, scope, progress, turns: Vec::new(), calls: 0 };
        _ = engine.visit_all();
        let mut results = Vec::new();
        for (place, number) in std::mem::take(&mut engine.turns) {
            engine.finish(place);
            if let Progress::Ended(_, result) = std::mem::replace(&mut engine.progress[place], Progress::Due) {
                results.push((steps[place].tag(), result.with("__run_num__", Document::of(number as u64)).finish()));
            }
        }
        Document::map(results)
    })
}

impl<'scope, 'e: 'scope> Engine<'scope, 'e> {
    fn visit_all(&mut self) -> ControlFlow<()> {
        let mut put_off = Vec::new();
        for place in 0..self.steps.len() {
            put_off.push(place);
            put_off = self.visit_ready(put_off)?;
        }
        while !put_off.is_empty() {
            std::thread::sleep(GLANCE);
            put_off = self.visit_ready(put_off)?;
        }
        ControlFlow::Continue(())
    }

    /// Gives the rest.
    fn visit_ready(&mut self, places: Vec<usize>) -> ControlFlow<(), Vec<usize>> {
        let mut rest = Vec::new();
        for place in places {
            match self.is_put_off(&self.steps[place]) {
                true => rest.push(place),
                false => self.visit(place)?,
            }
        }
        ControlFlow::Continue(rest)
    }

    /// From Salt 3008, later steps pass a parallel one that waits for another, and all that depends on it.
    fn is_put_off(&self, step: &Step) -> bool {
        let holds_up = |needed: usize| match &self.progress[needed] {
            Progress::Waiting => true,
            Progress::Started(work) => step.is_parallel && !work.is_done(),
            _ => false,
        };
        self.orchestration.master.is_like_3008() && step.needed().any(holds_up)
    }

    /// Breaks for `failhard`.
    fn visit(&mut self, place: usize) -> ControlFlow<()> {
        if !matches!(self.progress[place], Progress::Waiting) {
            return ControlFlow::Continue(());
        }
        let _level = budget::descend();
        let step = &self.steps[place];
        self.progress[place] = Progress::Due;
        match self.prepare(step)? {
            Some(obstacle) => self.record(place, Record::without_running(Outcome::failure(obstacle))),
            None => self.decide(place),
        }
        let has_failed = matches!(self.progress[place], Progress::Ended(Ending { result: Some(false), .. }, _));
        match has_failed && step.fails_hard && !self.orchestration.order.is_test {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    }

    /// Runs what the step depends on, or says why that cannot be done.
    fn prepare(&mut self, step: &Step) -> ControlFlow<(), Option<String>> {
        if let Some(comment) = requisites::not_found(step) {
            return ControlFlow::Continue(Some(comment));
        }
        for needed in step.needed() {
            if matches!(self.progress[needed], Progress::Due) {
                return ControlFlow::Continue(Some("Recursive requisite found".into()));
            }
            self.visit(needed)?;
        }
        for needed in step.needed() {
            self.finish(needed);
        }
        ControlFlow::Continue(None)
    }

    fn decide(&mut self, place: usize) {
        let steps = self.steps;
        let step = &self.steps[place];
        let skipped = |why: &str| Record::skipped(Outcome::success(format!("State was not run because {why}")));
        match requisites::judge(step, |needed| self.ending(needed)) {
            Verdict::Run => self.start(place, None),
            Verdict::React => {
                let watched =
                    step.requisites.iter().filter(|list| list.kind.name == "watch").flat_map(|list| &list.steps);
                let changed = watched.filter(|&&other| self.ending(other).has_changes).map(|&other| &steps[other]);
                self.start(
                    place,
                    Some(changed.map(|other| format!("{}: {}", other.state.module(), other.id)).collect()),
                );
            }
            Verdict::Blocked => {
                let failed = step.needed().filter(|&other| self.ending(other).result == Some(false));
                let names: BTreeSet<_> =
                    failed.map(|other| format!("{}.{}", steps[other].sls, steps[other].id)).collect();
                let comment = format!("One or more requisite failed: {}", Vec::from_iter(names).join(", "));
                let record =
                    if self.orchestration.master.is_like_3008() { Record::skipped } else { Record::without_running };
                self.record(place, record(Outcome::failure(comment)));
            }
            Verdict::NothingFailed => self.record(place, skipped("onfail req did not change")),
            Verdict::NothingChanged => self.record(place, skipped("none of the onchanges reqs changed")),
        }
    }

    fn start(&mut self, place: usize, watched: Option<Vec<String>>) {
        let orchestration = self.orchestration;
        let step = &self.steps[place];
        let pillar = self.pillar;
        let calls = 1 + usize::from(watched.is_some());
        let work = move || attempt::perform(orchestration, step, pillar, watched.as_deref());
        if !step.is_parallel {
            return self.record(place, work());
        }
        // So that their results count towards the memory of this run, and their threads are gone.
        for other in 0..self.steps.len() {
            if matches!(&self.progress[other], Progress::Started(work) if work.is_done()) {
                self.finish(other);
            }
        }
        self.take_turn(place, calls);
        self.progress[place] = Progress::Started(Work::start(self.scope, work));
    }

    fn record(&mut self, place: usize, record: Record) {
        self.take_turn(place, record.calls);
        self.keep(place, &record);
    }

    /// Salt numbers each call of a state, and keeps the last number.
    fn take_turn(&mut self, place: usize, calls: usize) {
        self.calls += calls;
        self.turns.push((place, self.calls - 1));
    }

    /// Waits for a parallel step.
    fn finish(&mut self, place: usize) {
        match std::mem::replace(&mut self.progress[place], Progress::Due) {
            Progress::Started(work) => self.keep(place, &work.finish()),
            other => self.progress[place] = other,
        }
    }

    fn keep(&mut self, place: usize, record: &Record) {
        budget::take(record.bytes());
        self.progress[place] = Progress::Ended(record.ending(), record.result(&self.steps[place]));
    }

    fn ending(&self, place: usize) -> Ending {
        match self.progress[place] {
            Progress::Ended(ending, _) => ending,
            _ => unreachable!("a step is judged after those that it depends on"),
        }
    }
}
