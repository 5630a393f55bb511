//! `salt.runner`, `salt.parallel_runners` and `salt.wheel`. They run on the orchestration's own threads.

use super::{ANY, Outcome, State, Task};
use crate::automation::orchestration::Orchestration;
use crate::automation::orchestration::lineage::Work;
use crate::automation::orchestration::steps::is_global;
use crate::automation::{runners, wheel};
use crate::jobs::RunRequest;
use crate::jobs::peers::Invocation;
use crate::model::argument::{given, listed};
use crate::model::pack::Map;
use crate::model::{Arena, CallError, Dict, Jid, Packed, Value, budget};

pub const STATES: &[State] = &[
    State {
        screen: |arguments| runners::named(&Value::from(arguments.field("name")).to_string()).map(drop),
        ..State::new("salt.runner", &[ANY], runner)
    },
    State { required: 1, screen: screen_several, ..State::new("salt.parallel_runners", &["runners"], several) },
    State { screen: screen_wheel, ..State::new("salt.wheel", &[ANY], wheel) },
];

fn runner(task: &Task<'_>) -> Result<Outcome, String> {
    let name = &task.step.name;
    if task.is_test() {
        return Ok(Outcome::new(None, format!("Runner function '{name}' would be executed.")));
    }
    let ending = run(task.orchestration, &request(task, name, own_arguments(task))?)?;
    Ok(outcome("Runner", name, &ending.outline.jid, ending.result.to_value(task.arena), ending.is_success()))
}

fn screen_wheel(arguments: &Dict<'_>) -> Result<(), CallError> {
    let name = arguments.field("name").and_then(Value::as_str).unwrap_or_default();
    match wheel::Call::new(&RunRequest::new(name, "", Packed::EMPTY_ARRAY, Packed::EMPTY_MAP))?.name {
        name @ ("key.gen" | "key.gen_accept") => {
            Err(format!("'{name}' is not supported here: its private key would reach events and the job cache").into())
        }
        _ => Ok(()),
    }
}

fn wheel(task: &Task<'_>) -> Result<Outcome, String> {
    let (name, Orchestration { master, order, .. }) = (&task.step.name, task.orchestration);
    if task.is_test() {
        return Ok(Outcome::new(None, format!("Wheel function '{name}' would be executed.")));
    }
    let named = Value::Dict(own_arguments(task));
    task.orchestration.announce(|| Map::new().with("type", "wheel").with("name", name).with("args", named));
    let request = RunRequest::new(name, order.user, Packed::EMPTY_ARRAY, named);
    let ending = wheel::Call::new(&request)?.run(master, &Arena::default(), &master.jobs.new_jid());
    Ok(outcome("Wheel", name, &ending.jid, ending.result.to_value(task.arena), ending.is_success))
}

fn own_arguments<'a>(task: &Task<'a>) -> &'a Dict<'a> {
    task.arena.dict(task.arguments.iter().filter(|(name, _)| !is_global(&name.to_string())))
}

fn outcome(kind: &str, name: &str, jid: &Jid, result: Value<'_>, says_success: bool) -> Outcome {
    let succeeded = says_success && !holds_error(result);
    let comment = format!("{kind} function '{name}' {}.", if succeeded { "executed" } else { "failed" });
    let outcome = Outcome::new(Some(succeeded), comment).changing(Map::new().with("return", result));
    Outcome { jid: Some(jid.to_string()), ..outcome }
}

/// Salt's `salt.runner` and `salt.wheel` take such a result for a failure, whatever the function says.
fn holds_error(result: Value<'_>) -> bool {
    result.field("Error").is_some()
}

/// `arguments` are the runner's keywords, among which may be `arg` and `kwarg`.
fn request<'a>(task: &Task<'a>, name: &'a str, arguments: &'a Dict<'a>) -> Result<RunRequest, String> {
    let words = given(arguments.remove("arg")).map(listed).unwrap_or_default();
    let order = &task.orchestration.order;
    let named = task.arena.empty_dict();
    if let Some(keywords) = given(arguments.remove("kwarg")) {
        named.update(keywords.as_dict().ok_or("'kwarg' must be a dictionary")?);
    }
    named.update(arguments);
    let runner = runners::find(&task.orchestration.master.config, name)?;
    if let Some(keyword) = runner.saltenv_keyword() {
        named.insert(keyword, task.arena.str(&task.step.saltenv));
    }
    if runner.is_orchestration() {
        named.insert("orchestration_jid", task.arena.str(order.jid.as_str()));
    }
    let step = || Map::new().with("type", "runner").with("name", name).with("args", &words[..]);
    task.orchestration.announce(|| step().with("kwargs", Value::Dict(named)));
    let call = Invocation::read(task.arena, name, words, &[]);
    call.named.update(named);
    Ok(RunRequest::new(name, order.user, &call.positional[..], Value::Dict(call.named)))
}

/// The runner's warnings become the orchestration's.
fn run(orchestration: &Orchestration<'_>, request: &RunRequest) -> Result<runners::Ending, String> {
    let master = orchestration.master;
    let ending = runners::run(master, &Arena::default(), request, master.jobs.new_jid())?;
    for warning in &ending.warnings {
        orchestration.warn(warning.clone());
    }
    Ok(ending)
}

/// Each entry of `runners`: its ID, the runner's name and the `kwarg`.
fn entries(runners: Value<'_>) -> Option<Vec<(Value<'_>, Value<'_>, Option<Value<'_>>)>> {
    if runners.as_str().is_some() {
        return Some(vec![(runners, runners, None)]);
    }
    let entries = runners.as_dict()?.iter().map(|(id, options)| {
        let option = |name| listed(options).into_iter().rev().find_map(|option| option.field(name));
        (id, option("name").unwrap_or(id), option("kwarg"))
    });
    Some(entries.collect())
}

fn screen_several(arguments: &Dict<'_>) -> Result<(), CallError> {
    let entries = arguments.field("runners").and_then(entries).unwrap_or_default();
    entries.iter().try_for_each(|(_, name, _)| runners::named(&name.to_string()).map(drop))
}

fn several<'a>(task: &Task<'a>) -> Result<Outcome, String> {
    let arena = task.arena;
    let orchestration = task.orchestration;
    let Some(entries) = task.get("runners").and_then(entries) else {
        return Ok(Outcome::failure("The runners parameter must be a string or dict."));
    };
    if task.is_test() {
        return Ok(Outcome::new(None, "The runner functions would be executed."));
    }
    let request_of = |&(_, name, keywords): &(Value<'a>, Value<'a>, Option<Value<'a>>)| {
        let named = arena.empty_dict();
        if let Some(keywords) = given(keywords) {
            named.update(keywords.as_dict().ok_or("'kwarg' must be a dictionary")?);
        }
        request(task, arena.text(&name.to_string()), named)
    };
    let requests = entries.iter().map(request_of).collect::<Result<Vec<_>, _>>()?;
    let endings = std::thread::scope(|scope| {
        let start = |request| Work::start(scope, move || run(orchestration, request));
        let started: Vec<_> = requests.iter().map(start).collect();
        started.into_iter().map(Work::finish).collect::<Result<Vec<_>, String>>()
    })?;

    let results = arena.empty_dict();
    let mut failed = Vec::new();
    for ((id, ..), ending) in entries.into_iter().zip(endings) {
        let result = ending.result.to_value(arena);
        if !ending.is_success() || holds_error(result) || result.field("exit_code").is_some_and(Value::is_truthy) {
            failed.push(id.to_string());
        }
        results.insert(id, result);
    }
    let outcome = match &failed[..] {
        [] => Outcome::success("All runner functions executed successfully."),
        [id] => Outcome::failure(format!("Runner {id} failed.")),
        ids => Outcome::failure(format!("Runners {} failed.", ids.join(", "))),
    };
    let states =
        |result: Value<'a>| result.field("data").filter(|_| result.field("outputter") == Some("highstate".into()));
    Ok(match results.iter().map(|(id, result)| Some((id, states(result)?))).collect::<Option<Vec<_>>>() {
        Some(runs) => outcome.changing(changes_in(arena, arena.dict(runs).into())),
        None => outcome.changing(Map::new().with("ret", Value::Dict(results))),
    })
}

/// The results of state runs, cut down to their changes.
fn changes_in<'a>(arena: &'a Arena, results: Value<'a>) -> Value<'a> {
    let _level = budget::descend();
    let parts = results.as_dict().into_iter().flat_map(Dict::iter).map(|(key, part)| match part.field("changes") {
        Some(changes) if changes.field("out") == Some("highstate".into()) => {
            (key, changes.field("ret").unwrap_or(changes))
        }
        Some(changes) => (key, changes),
        None => (key, changes_in(arena, part)),
    });
    arena.dict(parts.filter(|(_, changes)| changes.is_truthy())).into()
}
