//! The states that an orchestration may use. Their comments are Salt's word for word, since scripts match them.

mod events;
mod minions;
mod runners;
mod test;

use std::time::Duration;

pub use self::test::REACTION;
use super::Orchestration;
use super::steps::Step;
use crate::document::{Builder, Document, Part};
use crate::model::argument::{flag, given, loose_duration, word};
use crate::model::pack::{Map, Pack};
use crate::model::text::shorten;
use crate::model::{Arena, CallError, Dict, Value};
use crate::sls::function_names;

/// Among `parameters`, says that any other argument is passed on, or is there to be ignored.
const ANY: &str = "**";

/// A built-in state function, such as `salt.state`.
pub struct State {
    pub name: &'static str,
    pub parameters: &'static [&'static str],
    /// How many of the first parameters must be given.
    pub required: usize,
    /// Whether Salt refuses other arguments, rather than ignoring them.
    pub is_strict: bool,
    /// Names what Salt could do with these arguments and we cannot.
    pub screen: for<'a> fn(&'a Dict<'a>) -> Result<(), CallError>,
    pub run: for<'a> fn(&Task<'a>) -> Result<Outcome, String>,
}

/// What a state works with.
pub struct Task<'a> {
    pub orchestration: &'a Orchestration<'a>,
    pub step: &'a Step,
    pub arena: &'a Arena,
    pub arguments: &'a Dict<'a>,
    pub pillar: &'a [u8],
    /// The watched steps that have changes.
    pub watched: &'a [String],
}

/// What a state returns, in the fields of Salt's state result.
pub struct Outcome {
    /// `None` for what a test run would change.
    pub result: Option<bool>,
    pub comment: String,
    /// A map that is not empty.
    pub changes: Option<Document>,
    pub warnings: Vec<String>,
    pub jid: Option<String>,
    pub skips_watch: bool,
}

pub fn named(name: &str) -> Result<&'static State, CallError> {
    let all = || [minions::STATES, runners::STATES, events::STATES, test::STATES].into_iter().flatten();
    let unknown = || CallError::not_built_in("state", name, all().map(|state| state.name));
    all().find(|state| state.name == name).ok_or_else(unknown)
}

/// For an argument that names a function to run on the master.
pub fn screen_function(argument: &str, function: &str) -> Result<(), CallError> {
    match function_names().contains(&function) {
        true => Ok(()),
        false => Err(CallError::needs_python(format!("the function '{}' in '{argument}'", shorten(function)))),
    }
}

impl State {
    const fn new(
        name: &'static str,
        parameters: &'static [&'static str],
        run: for<'a> fn(&Task<'a>) -> Result<Outcome, String>,
    ) -> Self {
        State { name, parameters, required: 0, is_strict: false, screen: |_| Ok(()), run }
    }

    pub fn module(&self) -> &'static str {
        self.name.split_once('.').unwrap_or_default().0
    }

    pub fn function(&self) -> &'static str {
        self.name.split_once('.').unwrap_or_default().1
    }

    pub fn takes(&self, argument: &str) -> bool {
        self.parameters.contains(&argument) || self.parameters.contains(&ANY)
    }

    /// For the others, `watch` is the same as `require`.
    pub fn reacts(&self) -> bool {
        self.module() == REACTION.module()
    }
}

impl<'a> Task<'a> {
    /// Passing `None` is the same as passing nothing.
    pub fn get(&self, name: &str) -> Option<Value<'a>> {
        given(self.arguments.field(name))
    }

    pub fn call_on_master(
        &self,
        function: &str,
        positional: &[Value<'_>],
        named: &Dict<'_>,
    ) -> Result<Value<'a>, String> {
        self.orchestration.call_on_master(self.arena, self.pillar, function, positional, named)
    }

    fn text(&self, name: &str) -> Option<String> {
        word(self.arguments.field(name))
    }

    fn flag(&self, name: &str, default: bool) -> bool {
        flag(self.arguments.field(name), default)
    }

    fn seconds(&self, name: &str) -> Result<Option<Duration>, String> {
        let read = |value| loose_duration(value).ok_or_else(|| format!("'{name}' must be a number of seconds"));
        self.get(name).map(read).transpose()
    }

    fn is_test(&self) -> bool {
        self.orchestration.order.is_test
    }

    fn warn(&self, message: &str) {
        self.orchestration.warn(format!("ID '{}' in SLS '{}': {message}", self.step.id, self.step.sls));
    }
}

impl Outcome {
    pub fn new(result: Option<bool>, comment: impl Into<String>) -> Self {
        Outcome { result, comment: comment.into(), changes: None, warnings: Vec::new(), jid: None, skips_watch: false }
    }

    pub fn success(comment: impl Into<String>) -> Self {
        Outcome::new(Some(true), comment)
    }

    pub fn failure(comment: impl Into<String>) -> Self {
        Outcome::new(Some(false), comment)
    }

    fn changing(self, changes: impl Pack) -> Self {
        let changes = Part::of(changes);
        Outcome { changes: changes.get().is_truthy().then(|| changes.into()), ..self }
    }

    /// With changes whose one field may be of any size. `outputter` is for showing it.
    fn reporting(self, outputter: Option<&str>, field: &str, content: Document) -> Self {
        let changes = Builder::from(Map::new().with_some("out", outputter)).with(field, content);
        Outcome { changes: Some(changes.finish()), ..self }
    }
}
