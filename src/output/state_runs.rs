//! Reads the results of state runs for the `highstate` outputter, one host at a time.

use crate::document::text::with_value;
use crate::document::{Document, Entries, Opened, find};
use crate::model::{Arena, Dict, Value, budget};

/// Hosts and their results, all of which are known to be state runs.
pub struct Runs {
    pub hosts: Entries,
    has_changed: bool,
}

/// One host's result.
pub enum Run<'a> {
    /// In the order in which they ran.
    States(Vec<State<'a>>),
    /// The files did not compile.
    Errors(Vec<Value<'a>>),
    Text(String),
}

/// One state's result.
pub struct State<'a> {
    pub module: &'a str,
    pub id: &'a str,
    pub name: &'a str,
    pub function: &'a str,
    /// `None` for what a test run would change.
    pub result: Option<bool>,
    /// All but the changes.
    pub fields: &'a Dict<'a>,
    pub changes: Changes,
}

/// What a state has changed. In an orchestration that may be the returns of a whole fleet, so they stay unread.
pub enum Changes {
    None,
    /// Something other than a map, as Python prints it.
    Invalid(String),
    /// The state runs that a step of an orchestration caused.
    Runs(Runs),
    /// The steps of an orchestration that this step ran.
    Steps(Runs),
    Other(Document),
}

impl Runs {
    /// Reads through `result`, which may name its outputter. `None` unless it holds only state runs.
    pub fn of(result: &Document) -> Result<Option<Runs>, String> {
        let Some(entries) = result.entries()? else { return Ok(None) };
        match (find(&entries, "data"), find(&entries, "outputter")) {
            (Some(data), Some(_)) => Runs::by_host(data),
            _ => Runs::by_host(&Opened::Map(entries).into()),
        }
    }

    fn by_host(hosts: &Document) -> Result<Option<Runs>, String> {
        let _level = budget::descend();
        let Some(hosts) = hosts.entries()? else { return Ok(None) };
        let mut has_changed = false;
        for (_, run) in hosts.iter() {
            has_changed |= match Run::read(&Arena::default(), run)? {
                Some(Run::States(states)) => states.iter().any(State::has_changed),
                Some(Run::Errors(_)) => false,
                Some(Run::Text(_)) => true,
                None => return Ok(None),
            };
        }
        Ok(Some(Runs { hosts, has_changed }))
    }
}

impl<'a> Run<'a> {
    /// `None` if it is no state run.
    pub fn read(arena: &'a Arena, run: &Document) -> Result<Option<Self>, String> {
        let Some(entries) = run.entries()? else {
            return Ok(match run.load()?.to_value(arena) {
                Value::List(errors) => Some(Run::Errors(errors.to_vec())),
                text @ (Value::Str(_) | Value::Int(_) | Value::Bool(_)) => Some(Run::Text(text.to_string())),
                _ => None,
            });
        };
        let mut states = Vec::new();
        for (key, state) in entries.iter() {
            let Some(state) = State::read(arena, key.to_value(arena), state)? else { return Ok(None) };
            states.push(state);
        }
        states.sort_by_key(|state| state.field("__run_num__").as_int());
        Ok(Some(Run::States(states)))
    }
}

impl<'a> State<'a> {
    fn read(arena: &'a Arena, key: Value<'a>, state: &Document) -> Result<Option<Self>, String> {
        let Some([module, id, name, function]) = key.as_str().and_then(parts_of) else { return Ok(None) };
        let Some(entries) = state.entries()? else { return Ok(None) };
        let fields = arena.empty_dict();
        fields.reserve(entries.len());
        let mut changes = Changes::None;
        for (name, value) in entries.iter() {
            match name.to_value(arena) {
                Value::Str("changes") => changes = Changes::read(value, function)?,
                name => _ = fields.insert(name, value.load()?.to_value(arena)),
            }
        }
        let Some(result) = fields.field("result") else { return Ok(None) };
        let result = (!result.is_none()).then(|| result.is_truthy());
        Ok(Some(State { module, id, name, function, result, fields, changes }))
    }

    pub fn field(&self, name: &str) -> Value<'a> {
        self.fields.field(name).unwrap_or(Value::None)
    }

    pub fn has_changed(&self) -> bool {
        match &self.changes {
            Changes::None => false,
            Changes::Runs(runs) => runs.has_changed,
            Changes::Invalid(_) | Changes::Steps(_) | Changes::Other(_) => true,
        }
    }
}

impl Changes {
    /// `function` is the state's.
    fn read(changes: &Document, function: &str) -> Result<Changes, String> {
        let Some(entries) = changes.entries()? else {
            let invalid = |value: Value<'_>| value.is_truthy().then(|| Changes::Invalid(value.to_string()));
            return Ok(with_value(&changes.load()?, invalid).unwrap_or(Changes::None));
        };
        if entries.is_empty() {
            return Ok(Changes::None);
        }
        if function == "runner"
            && let Some(result) = find(&entries, "return")
            && let Some(result) = result.entries()?
            && let (Some(data), Some(_)) = (find(&result, "data"), find(&result, "outputter"))
            && let Some(steps) = Runs::of(data)?
        {
            return Ok(Changes::Steps(steps));
        }
        if let (Some(outputter), Some(runs)) = (find(&entries, "out"), find(&entries, "ret"))
            && outputter.load()?.get().str() == Some("highstate")
            && let Some(runs) = Runs::by_host(runs)?
        {
            return Ok(Changes::Runs(runs));
        }
        Ok(Changes::Other(changes.clone()))
    }
}

/// The module, ID, name and function in a state's key.
fn parts_of(key: &str) -> Option<[&str; 4]> {
    let (module, rest) = key.split_once("_|-")?;
    let (id, rest) = rest.split_once("_|-")?;
    let (name, function) = rest.rsplit_once("_|-")?;
    Some([module, id, name, function])
}
