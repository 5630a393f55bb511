//! Salt's runners. They run in the daemon, so what they fetch or change is served at once.

mod fetching;
mod fileserver;
mod git_pillar;

use std::cell::RefCell;

use crate::config::Config;
use crate::model::budget::Budget;
use crate::model::pack::{Map, Pack, Verbatim};
use crate::model::text::{brief, suggestion};
use crate::model::{Arena, Fields, Jid, Packed, Value};
use crate::render::jinja::Args;
use crate::services::Services;

type Outcome<'a> = Result<Value<'a>, String>;

pub struct Runner {
    /// The name and parameters, such as `fileserver.file_list saltenv=base backend=None`.
    pub usage: &'static str,
    pub summary: &'static str,
    run: for<'a> fn(&Context<'a>, Args<'a>) -> Outcome<'a>,
}

const MODULES: &[&[Runner]] = &[fileserver::RUNNERS, git_pillar::RUNNERS];

/// What a runner works with.
struct Context<'a> {
    services: &'a Services,
    config: &'a Config,
    arena: &'a Arena,
    /// Faults that Salt's result has no room for; the caller's terminal shows them.
    warnings: RefCell<Vec<String>>,
}

/// A `runner` request, checked for form.
pub struct Call<'c> {
    runner: &'static Runner,
    positional: Packed<'c>,
    named: Packed<'c>,
    user: &'c str,
}

pub fn all() -> impl Iterator<Item = &'static Runner> {
    MODULES.iter().copied().flatten()
}

pub fn named(name: &str) -> Result<&'static Runner, String> {
    let unknown =
        || format!("the runner '{}' is not supported{}", brief(name), suggestion(name, all().map(Runner::name)));
    all().find(|runner| runner.name() == name).ok_or_else(unknown)
}

impl Runner {
    pub fn name(&self) -> &'static str {
        self.usage.split(' ').next().unwrap_or(self.usage)
    }
}

impl<'c> Call<'c> {
    pub fn read(load: &Fields<'c>) -> Result<Self, String> {
        let (positional, named) = (load.get("arg"), load.get("kwarg"));
        if positional.is_some_and(|arguments| !arguments.is_array())
            || named.is_some_and(|arguments| !arguments.is_map())
        {
            return Err("'arg' must be a list and 'kwarg' a map".into());
        }
        Ok(Call {
            runner: self::named(load.str("fun").unwrap_or_default())?,
            positional: positional.unwrap_or(Packed::EMPTY_ARRAY),
            named: named.unwrap_or(Packed::EMPTY_MAP),
            user: load.str("user").unwrap_or("UNKNOWN"),
        })
    }

    /// Blocks, between Salt's two events. Gives what the last one holds, and the `warnings`.
    pub fn run(&self, services: &Services, arena: &Arena, jid: &Jid) -> Map {
        let config = &*services.config;
        let context = Context { services, config, arena, warnings: RefCell::default() };
        let shown: Vec<_> = self.positional.items().chain(self.named.is_truthy().then_some(self.named)).collect();
        let outline = || {
            let function = Map::new().with("fun", format!("runner.{}", self.runner.name())).with("jid", jid);
            function.with("user", self.user).with("fun_args", &shown[..])
        };
        services.events.fire(&format!("{}/new", tag(jid)), outline);

        let memory_bytes = config.limits.runner_memory_bytes;
        let budget = Budget { memory_bytes, output_bytes: memory_bytes, ..Budget::UNLIMITED };
        let outcome = budget.run(|| (self.runner.run)(&context, self.arguments(arena)).map(|result| result.packed()));
        let outcome = outcome.unwrap_or_else(|abort| Err(abort.for_option("runner_memory_bytes")));
        let ending = || match &outcome {
            Ok(result) => outline().with("return", Verbatim(result)).with("success", true),
            Err(problem) => {
                let sentence = format!("Exception occurred in runner {}: {problem}", self.runner.name());
                outline().with("return", sentence).with("success", false).with("retcode", 1_i64)
            }
        };
        services.events.fire(&format!("{}/ret", tag(jid)), ending);
        ending().with("warnings", &context.warnings.take()[..])
    }

    fn arguments<'a>(&'a self, arena: &'a Arena) -> Args<'a> {
        let named = self.named.entries().filter_map(|(name, value)| Some((name.str()?, value.to_value(arena))));
        Args { positional: self.positional.items().map(|item| item.to_value(arena)).collect(), named: named.collect() }
    }
}

pub fn tag(jid: &Jid) -> String {
    format!("salt/run/{jid}")
}

impl Context<'_> {
    fn warn(&self, message: String) {
        self.warnings.borrow_mut().push(message);
    }
}

/// An argument that may be absent or `None`. The command line makes numbers of words such as `2024`.
fn word(argument: Option<Value<'_>>) -> Option<String> {
    argument.filter(|value| !value.is_none()).map(|value| value.to_string())
}

/// A list, or words with commas between them.
fn words(argument: Option<Value<'_>>) -> Option<Vec<String>> {
    match argument.and_then(Value::as_items) {
        Some(items) => Some(items.iter().map(Value::to_string).collect()),
        None => word(argument).map(|text| text.split(',').map(|part| part.trim().to_owned()).collect()),
    }
}
