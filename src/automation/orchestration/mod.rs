//! Orchestration: state runs on the master, of the states that direct minions and runners.
//!
//! Files are rendered into declarations (`tree`, `declaration`), which `extend` and the `_in` requisites amend
//! (`amend`). Those become sorted steps (`steps`, `ordering`), and `engine` runs them. Whatever can be refused is
//! refused before the first step.

mod amend;
mod attempt;
pub mod check;
mod conditions;
mod declaration;
mod engine;
mod lineage;
mod ordering;
mod requisites;
mod states;
mod steps;
mod tree;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::lineage::Lineage;
use self::tree::Tree;
use super::work::orchestrations::Tracker;
use crate::document::Document;
use crate::master::Master;
use crate::model::pack::{Map, Pack};
use crate::model::{Arena, Dict, Jid, Packed, Value, budget};
use crate::render::Secrets;
use crate::sls::{RenderOptions, Request};
use crate::util::metrics::ORCHESTRATIONS;

/// What to orchestrate.
pub struct Order<'o> {
    pub mods: Vec<String>,
    pub saltenv: String,
    pub pillarenv: Option<String>,
    /// Merged over the master's own pillar.
    pub pillar: Option<Packed<'o>>,
    /// Globs of SLS names.
    pub exclude: Vec<String>,
    pub is_test: bool,
    /// Tags the events that announce the steps.
    pub jid: Jid,
    pub user: &'o str,
    /// How long a step that names no `timeout` waits for minions.
    pub timeout: Duration,
}

/// Why no step was run.
pub enum Refusal {
    /// Salt would not run these files either.
    Faulty(Vec<String>),
    /// They use what only Salt has.
    Unsupported(Vec<String>),
}

/// One run, as its steps see it, on whichever thread.
pub struct Orchestration<'o> {
    master: &'o Master,
    order: Order<'o>,
    warnings: Mutex<Vec<String>>,
    /// The plaintexts in the master's pillar, which no error or warning may quote.
    secrets: Mutex<Secrets>,
    tracker: Option<Arc<Tracker>>,
}

impl<'o> Orchestration<'o> {
    pub fn new(master: &'o Master, order: Order<'o>) -> Self {
        Orchestration { master, order, warnings: Mutex::default(), secrets: Mutex::default(), tracker: None }
    }

    pub fn tracked_by(self, tracker: Option<Arc<Tracker>>) -> Self {
        Orchestration { tracker, ..self }
    }

    /// That of the orchestration whose step this thread is running.
    pub fn tracker_of_outer() -> Option<Arc<Tracker>> {
        Lineage::tracker()
    }

    fn is_cancelled(&self) -> bool {
        self.tracker.as_ref().is_some_and(|tracker| tracker.is_cancelled())
    }

    /// Each step's result under Salt's key for it. Blocks until all have ended.
    pub fn run(&self) -> Result<Document, Refusal> {
        let _inside = Lineage::enter(&self.master.config.limits, self.tracker.clone())
            .map_err(|problem| Refusal::Faulty(vec![problem]))?;
        let pillar = self.pillar()?;
        let plan = budget::lend(|| {
            let arena = Arena::default();
            steps::plan(self, &arena, Tree::render(self, &arena, &pillar)?)
        })?;
        Ok(engine::run(self, &plan, &pillar))
    }

    /// The rendered files, as `state.show_sls` has them.
    pub fn show<'a>(&self, arena: &'a Arena) -> Result<Value<'a>, Refusal>
    where
        'o: 'a,
    {
        Tree::render(self, arena, &self.pillar()?)?.shown(arena)
    }

    /// For when the daemon stops.
    pub fn report_unfinished() {
        let count: i64 = ["running", "waiting"].iter().map(|state| ORCHESTRATIONS.of(&[state]).get()).sum();
        if count > 0 {
            tracing::warn!("Orchestrations that are cut off, and whose remaining steps will not run: {count}");
        }
    }

    /// Logs it, and gives the messages that take the place of the results.
    pub fn report(&self, refusal: &Refusal) -> Vec<String> {
        let (Refusal::Faulty(messages) | Refusal::Unsupported(messages)) = refusal;
        let messages: Vec<_> = messages.iter().map(|message| self.secrets.lock().mask(message)).collect();
        tracing::warn!("Refused the orchestration {}: {}", self.order.jid, messages.join("; "));
        messages
    }

    /// What the results have no room for.
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.warnings.lock())
    }

    /// The master's own, with the inline one merged in; packed.
    fn pillar(&self) -> Result<Vec<u8>, Refusal> {
        let arena = Arena::default();
        let render_options = RenderOptions::default();
        let evaluator = &self.master.pillar.evaluator;
        let request = Request { overrides: self.order.pillar, ..self.request().map_err(|e| Refusal::Faulty(vec![e]))? };
        let rendered = evaluator.render(&arena, &request, &render_options);
        if !rendered.errors.is_empty() {
            let heading = "Pillar failed to render with the following messages:".to_owned();
            for error in rendered.errors.iter() {
                self.warn(error.to_string());
            }
            let messages = rendered.errors.into_iter().map(|error| error.message);
            return Err(Refusal::Faulty([heading].into_iter().chain(messages).collect()));
        }
        *self.secrets.lock() = rendered.secrets;
        Ok(rendered.packed)
    }

    fn request(&self) -> Result<Request<'o>, String> {
        let request = self.master.pillar.evaluator.own_request()?;
        let configured = self.master.config.pillar.pillarenv.as_ref();
        let pillarenv = self.order.pillarenv.as_ref().or(configured).cloned();
        Ok(Request { saltenv: Some(self.order.saltenv.clone()), pillarenv, ..request })
    }

    /// Calls one of the templates' `salt[...]` functions.
    fn call_on_master<'a>(
        &self,
        arena: &'a Arena,
        pillar: &[u8],
        function: &str,
        positional: &[Value<'_>],
        named: &Dict<'_>,
    ) -> Result<Value<'a>, String> {
        let named = named.iter().fold(Map::new(), |map, (name, value)| map.with(&name.to_string(), value)).finish();
        let positional = positional.packed();
        let evaluator = &self.master.pillar.evaluator;
        let request = Request { overrides: Packed::parse(pillar).ok(), ..self.request()? };
        let positional = read(&positional);
        let named = read(&named);
        let result =
            evaluator.config.limits.render_budget().run(|| evaluator.call(&request, function, positional, named));
        let result = result.map_err(|abort| abort.to_string())?;
        Ok(unpack(arena, &result.map_err(|error| error.message_for(function))?))
    }

    fn announce(&self, step: impl FnOnce() -> Map) {
        self.master.events.fire(&format!("salt/run/{}/args", self.order.jid), step);
    }

    fn warn(&self, message: String) {
        const MOST: usize = 500;
        let (message, mut warnings) = (self.secrets.lock().mask(&message), self.warnings.lock());
        if warnings.len() < MOST && !warnings.contains(&message) {
            tracing::warn!("Orchestration {}: {message}", self.order.jid);
            warnings.push(message);
        }
    }
}

/// Salt's `check_result`: there are results, and none of them is `False`.
pub fn has_succeeded(results: Value<'_>) -> bool {
    let is_good = |step: Value<'_>| match step.field("result") {
        Some(result) => !matches!(result, Value::Bool(false)),
        None => step.as_dict().is_none() || has_succeeded(step),
    };
    results.as_dict().is_some_and(|steps| !steps.is_empty() && steps.values().all(is_good))
}

/// For what we packed ourselves.
fn read(packed: &[u8]) -> Packed<'_> {
    Packed::parse(packed).unwrap_or(Packed::NIL)
}

fn unpack<'a>(arena: &'a Arena, packed: &[u8]) -> Value<'a> {
    read(arena.slice(packed)).to_value(arena)
}
