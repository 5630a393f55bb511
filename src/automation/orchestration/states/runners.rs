//! `salt.runner`, `salt.parallel_runners` and `salt.wheel`. They run on the orchestration's own threads.

use super::{ANY, Outcome, State, Task};
use crate::automation::orchestration::Orchestration;
use crate::automation::orchestration::lineage::Work;
use crate::automation::orchestration::steps::is_global;
use crate::automation::{runners, wheel};
use crate::document::Document;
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
    outcome("Runner", name, &ending.outline.jid, ending.result.clone(), ending.is_success())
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
    outcome("Wheel", name, &ending.jid, Document::of(ending.result.get()), ending.is_success)
}

fn own_arguments<'a>(task: &Task<'a>) -> &'a Dict<'a> {
    task.arena.dict(task.arguments.iter().filter(|(name, _)| !is_global(&name.to_string())))
}

fn outcome(kind: &str, name: &str, jid: &Jid, result: Document, says_success: bool) -> Result<Outcome, String> {
    let succeeded = says_success && !holds_error(&result)?;
    let comment = format!("{kind} function '{name}' {}.", if succeeded { "executed" } else { "failed" });
    let outcome = Outcome::new(Some(succeeded), comment).reporting(None, "return", result);
    Ok(Outcome { jid: Some(jid.to_string()), ..outcome })
}

/// Salt's `salt.runner` and `salt.wheel` take such a result for a failure, whatever the function says.
fn holds_error(result: &Document) -> Result<bool, String> {
    Ok(result.field("Error")?.is_some())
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

    let mut results = Vec::new();
    let mut state_runs = Vec::new();
    let mut failed = Vec::new();
    for ((id, ..), ending) in entries.into_iter().zip(endings) {
        let result = &ending.result;
        let has_exit_code = result.field("exit_code")?.map_or(Ok(false), |code| code.is_truthy())?;
        if !ending.is_success() || holds_error(result)? || has_exit_code {
            failed.push(id.to_string());
        }
        if names_highstate(result, "outputter")? {
            state_runs.extend(result.field("data")?.map(|data| (id, data)));
        }
        results.push((id, ending.result));
    }
    let outcome = match &failed[..] {
        [] => Outcome::success("All runner functions executed successfully."),
        [id] => Outcome::failure(format!("Runner {id} failed.")),
        ids => Outcome::failure(format!("Runners {} failed.", ids.join(", "))),
    };
    if state_runs.len() < results.len() {
        return Ok(outcome.reporting(None, "ret", Document::map(results)));
    }
    Ok(Outcome { changes: changes_in(&Document::map(state_runs))?, ..outcome })
}

fn names_highstate(result: &Document, field: &str) -> Result<bool, String> {
    let outputter = result.field(field)?.map(|name| name.load()).transpose()?;
    Ok(outputter.is_some_and(|name| name.get().str() == Some("highstate")))
}

/// The results of state runs, cut down to their changes. `None` if there are none.
fn changes_in(results: &Document) -> Result<Option<Document>, String> {
    let _level = budget::descend();
    let mut kept = Vec::new();
    for (key, part) in results.entries()?.unwrap_or_default().iter() {
        let changes = match part.field("changes")? {
            Some(changes) if names_highstate(&changes, "out")? => changes.field("ret")?.or(Some(changes)),
            Some(changes) => Some(changes),
            None => changes_in(part)?,
        };
        if let Some(changes) = changes
            && changes.is_truthy()?
        {
            kept.push((key.clone(), changes));
        }
    }
    Ok((!kept.is_empty()).then(|| Document::map(kept)))
}
