//! From declarations to the steps that run, in their order.

use super::attempt::Retry;
use super::declaration::{self, Declaration};
use super::ordering::{self, Wish};
use super::requisites::{self, Kind, Requisite};
use super::states::{self, State};
use super::tree::Tree;
use super::{Orchestration, Refusal, amend, conditions};
use crate::model::argument::listed;
use crate::model::pack::Pack;
use crate::model::text::{shorten, suggestion};
use crate::model::{Arena, Dict, Value, budget, merge};

/// The arguments that any state takes, beside requisites and their `_in` forms.
const GLOBAL: [&str; 12] = [
    "name",
    "names",
    "order",
    "parallel",
    "retry",
    "failhard",
    "saltenv",
    "use",
    "onlyif",
    "unless",
    "creates",
    "cmd_opts_exclude",
];
/// Those that only Salt has.
const UNSUPPORTED: [&str; 13] = [
    "prereq",
    "prereq_in",
    "prerequired",
    "listen",
    "listen_in",
    "onfail_stop",
    "check_cmd",
    "runas",
    "runas_password",
    "umask",
    "provider",
    "reload_pillar",
    "reload_grains",
];
/// Those that do nothing in an orchestration, in Salt too.
const IDLE: [&str; 4] = ["fire_event", "reload_modules", "fun", "state"];

/// Owns all that it has, since it may run on another thread.
pub struct Step {
    pub state: &'static State,
    pub id: String,
    pub name: String,
    pub sls: String,
    pub included_from: Vec<String>,
    pub saltenv: String,
    /// A packed map of all its arguments.
    pub arguments: Vec<u8>,
    pub requisites: Vec<Requisite>,
    pub retry: Option<Retry>,
    pub is_parallel: bool,
    pub fails_hard: bool,
}

struct Planner<'p, 'a> {
    orchestration: &'p Orchestration<'p>,
    arena: &'a Arena,
    steps: Vec<(Step, Wish<'a>)>,
    faults: Vec<String>,
    unsupported: Vec<String>,
}

pub fn plan<'a>(orchestration: &Orchestration<'_>, arena: &'a Arena, tree: Tree<'a>) -> Result<Vec<Step>, Refusal> {
    let files = tree.files.iter().map(|(_, sls)| sls.to_string()).collect();
    let mut planner = Planner { orchestration, arena, steps: Vec::new(), faults: Vec::new(), unsupported: Vec::new() };
    for declaration in amend::settle(orchestration, arena, tree)?.values() {
        for state in declaration.states.iter() {
            planner.add(declaration, state);
        }
    }
    let Planner { steps, mut faults, mut unsupported, .. } = planner;
    unsupported.dedup();
    if !unsupported.is_empty() {
        return Err(Refusal::Unsupported(unsupported));
    }
    let (mut steps, wishes): (Vec<_>, Vec<_>) = steps.into_iter().unzip();
    let ranks = ordering::ranks(&wishes);
    let is_like_3008 = orchestration.master.is_like_3008();
    if !is_like_3008 {
        steps = ordering::by_rank(steps, &ranks);
    }
    requisites::resolve(&mut steps, &files);
    faults.extend(if is_like_3008 { requisites::faults(&steps) } else { requisites::mutual_faults(&steps) });
    if !faults.is_empty() {
        return Err(Refusal::Faulty(faults));
    }
    Ok(if is_like_3008 { ordering::by_graph(steps, &ranks) } else { steps })
}

/// Whether the argument is the engine's, and not the state's own.
pub fn is_global(name: &str) -> bool {
    let stem = name.strip_suffix("_in").filter(|stem| *stem == "use" || Kind::named(stem).is_some()).unwrap_or(name);
    [&GLOBAL[..], &UNSUPPORTED, &IDLE].iter().any(|names| names.contains(&stem)) || Kind::named(stem).is_some()
}

impl Step {
    /// The key of its result.
    pub fn tag(&self) -> String {
        format!("{}_|-{}_|-{}_|-{}", self.state.module(), self.id, self.name, self.state.function())
    }

    /// The places of the steps that it depends on.
    pub fn needed(&self) -> impl Iterator<Item = usize> {
        self.requisites.iter().flat_map(|requisite| requisite.steps.iter().copied())
    }
}

impl<'a> Planner<'_, 'a> {
    fn add(&mut self, declaration: &Declaration<'a>, declared: &declaration::State<'a>) {
        let name = format!("{}.{}", declared.module, declared.functions().next().unwrap_or_default());
        let state = match states::named(&name) {
            Ok(state) => state,
            Err(error) => return self.unsupported.push(declaration.blame(&error.to_string())),
        };
        let common = self.arena.dict(declared.arguments());
        let mut names = Vec::new();
        for entry in common.remove("names").map(listed).unwrap_or_default() {
            names.extend((!names.contains(&entry)).then_some(entry));
        }
        if names.is_empty() {
            let name = common.field("name").and_then(Value::as_str).unwrap_or(declaration.id);
            return self.add_one(declaration, state, name.into(), common, 0);
        }
        for (place, entry) in names.into_iter().enumerate() {
            let (name, own) = entry.as_dict().and_then(|entry| entry.entry_at(0)).unwrap_or((entry, Value::None));
            let arguments = merge::shallow_copy(self.arena, common);
            for more in listed(own).into_iter().filter_map(Value::as_dict) {
                arguments.update(more);
            }
            self.add_one(declaration, state, name.to_string(), arguments, place + 1);
        }
    }

    fn add_one(
        &mut self,
        declaration: &Declaration<'a>,
        state: &'static State,
        name: String,
        arguments: &'a Dict<'a>,
        place: usize,
    ) {
        arguments.insert("name", self.arena.str(&name));
        self.screen(declaration, state, arguments);
        let flag = |name| arguments.field(name).map(Value::is_truthy);
        let retry = arguments.field("retry").map(Retry::read).transpose().unwrap_or_else(|cause| {
            self.faults.push(declaration.blame(&cause));
            None
        });
        let packed = Value::Dict(arguments).packed();
        budget::take(packed.len());
        let step = Step {
            state,
            name,
            retry,
            id: declaration.id.into(),
            sls: declaration.file.sls.into(),
            included_from: declaration.included_from.iter().map(|sls| sls.to_string()).collect(),
            saltenv: arguments
                .field("saltenv")
                .filter(|env| !env.is_none())
                .unwrap_or(declaration.file.env.into())
                .to_string(),
            arguments: packed,
            requisites: Kind::all().into_iter().filter_map(|kind| requisite(kind, arguments)).collect(),
            is_parallel: flag("parallel").unwrap_or(false),
            fails_hard: flag("failhard").unwrap_or(self.orchestration.master.config.display.failhard),
        };
        self.steps.push((step, (arguments.field("order"), place)));
    }

    /// Notes what we could not do as Salt does, and what would be ignored.
    fn screen(&mut self, declaration: &Declaration<'a>, state: &State, arguments: &'a Dict<'a>) {
        let has_python = self.orchestration.master.python.is_on();
        let mut unsupported = Vec::new();
        for screened in [(state.screen)(arguments), conditions::screen(arguments)] {
            match screened {
                Ok(()) => {}
                // A runner or a function goes to Python by itself, without the rest of the orchestration.
                Err(error) if has_python && error.is_for_python() => {}
                Err(error) => unsupported.push(error.to_string()),
            }
        }
        for (name, value) in arguments.iter() {
            let name = name.to_string();
            if UNSUPPORTED.contains(&name.as_str()) && value.is_truthy() {
                unsupported.push(format!("the argument '{name}' is not supported"));
            } else if has_slot(value, 2) {
                unsupported.push(format!("'{}' holds a __slot__, which is not supported", shorten(&name)));
            } else if IDLE.contains(&name.as_str()) || !is_global(&name) && !state.takes(&name) {
                let near = suggestion(&name, state.parameters.iter().chain(&GLOBAL));
                let blame =
                    |verb| declaration.blame(&format!("{} {verb} argument '{}'{near}", state.name, shorten(&name)));
                match state.is_strict && !is_global(&name) {
                    true => self.faults.push(blame("has no")),
                    false => self.orchestration.warn(blame("ignores the")),
                }
            }
        }
        self.unsupported.extend(unsupported.iter().map(|cause| declaration.blame(cause)));
    }
}

fn requisite(kind: Kind, arguments: &Dict<'_>) -> Option<Requisite> {
    let entries = listed(arguments.field(kind.name)?).into_iter().filter_map(requisites::reference);
    let references = entries
        .filter(|(_, name)| !name.is_none())
        .map(|(key, name)| (key.split('.').next().unwrap_or(key).to_owned(), name.to_string()));
    Some(Requisite { kind, references: references.collect(), steps: Vec::new(), lost: Vec::new() })
}

/// Salt looks for slots only so far down. One that lies deeper is a minion's to fill.
fn has_slot(value: Value<'_>, levels: usize) -> bool {
    match value {
        Value::Dict(dict) if levels > 0 => dict.values().any(|value| has_slot(value, 0)),
        Value::List(list) if levels > 1 => list.iter().any(|item| has_slot(item, 1)),
        _ => value.as_str().is_some_and(|text| text.starts_with("__slot__:")),
    }
}
