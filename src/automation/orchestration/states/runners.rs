//! `salt.runner`, `salt.parallel_runners` and `salt.wheel`. They run on the orchestration's own threads.

use super::{ANY, Outcome, State, Task};
use crate::automation::orchestration::lineage::Work;
use crate::automation::orchestration::steps::is_global;
use crate::automation::orchestration::{Orchestration, read, unpack};
use crate::automation::{runners, wheel};
use crate::jobs::peers::Invocation;
use crate::model::argument::{given, listed};
use crate::model::pack::Map;
use crate::model::{Arena, CallError, Dict, Fields, Value, budget};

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
    Ok(outcome("Runner", name, unpack(task.arena, &ending)))
}

fn screen_wheel(arguments: &Dict<'_>) -> Result<(), CallError> {
    let load = Map::new().with("fun", arguments.field("name")).finish();
    match wheel::Call::read(&Fields::parse(&load).map_err(|error| error.to_string())?)?.name {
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
    let load = Map::new().with("fun", name).with("kwarg", named).with("user", order.user).finish();
    let load = Fields::parse(&load).map_err(|error| error.to_string())?;
    let ending = wheel::Call::read(&load)?.run(master, &Arena::default(), &master.jobs.new_jid()).finish();
    Ok(outcome("Wheel", name, unpack(task.arena, &ending)))
}

fn own_arguments<'a>(task: &Task<'a>) -> &'a Dict<'a> {
    task.arena.dict(task.arguments.iter().filter(|(name, _)| !is_global(&name.to_string())))
}

fn outcome(kind: &str, name: &str, ending: Value<'_>) -> Outcome {
    let (result, succeeded) = (Value::from(ending.field("return")), is_success(ending));
    let comment = format!("{kind} function '{name}' {}.", if succeeded { "executed" } else { "failed" });
    let outcome = Outcome::new(Some(succeeded), comment).changing(Map::new().with("return", result));
    Outcome { jid: ending.field("jid").map(|jid| jid.to_string()), ..outcome }
}

fn is_success(ending: Value<'_>) -> bool {
    ending.field("success").is_some_and(Value::is_truthy)
        && ending.field("return").and_then(|r| r.field("Error")).is_none()
}

/// The packed request for a runner. `arguments` are its keywords, among which may be `arg` and `kwarg`.
fn request<'a>(task: &Task<'a>, name: &'a str, arguments: &'a Dict<'a>) -> Result<Vec<u8>, String> {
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
    let load = Map::new().with("fun", name).with("user", order.user).with("arg", &call.positional[..]);
    Ok(load.with("kwarg", Value::Dict(call.named)).finish())
}

/// The packed result of [`runners::Call::run`].
fn run(orchestration: &Orchestration<'_>, load: &[u8]) -> Result<Vec<u8>, String> {
    let (master, load) = (orchestration.master, Fields::parse(load).map_err(|error| error.to_string())?);
    let ending =
        runners::Call::read(&master.config, &load)?.run(master, &Arena::default(), &master.jobs.new_jid()).finish();
    let warnings = read(&ending).get("warnings");
    warnings
        .iter()
        .flat_map(|list| list.items())
        .filter_map(|text| text.str())
        .for_each(|text| orchestration.warn(text.into()));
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
    let (arena, orchestration) = (task.arena, task.orchestration);
    let Some(entries) = task.get("runners").and_then(entries) else {
        return Ok(Outcome::failure("The runners parameter must be a string or dict."));
    };
    if task.is_test() {
        return Ok(Outcome::new(None, "The runner functions would be executed."));
    }
    let load = |&(_, name, keywords): &(Value<'a>, Value<'a>, Option<Value<'a>>)| {
        let named = arena.empty_dict();
        if let Some(keywords) = given(keywords) {
            named.update(keywords.as_dict().ok_or("'kwarg' must be a dictionary")?);
        }
        request(task, arena.text(&name.to_string()), named)
    };
    let loads = entries.iter().map(load).collect::<Result<Vec<_>, _>>()?;
    let endings = std::thread::scope(|scope| {
        let started: Vec<_> = loads.iter().map(|load| Work::start(scope, move || run(orchestration, load))).collect();
        started.into_iter().map(|work| Ok(unpack(arena, &work.finish()?))).collect::<Result<Vec<_>, String>>()
    })?;

    let (results, mut failed) = (arena.empty_dict(), Vec::new());
    for ((id, ..), ending) in entries.into_iter().zip(endings) {
        let result = Value::from(ending.field("return"));
        failed.extend(
            (!is_success(ending) || result.field("exit_code").is_some_and(Value::is_truthy)).then(|| id.to_string()),
        );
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
