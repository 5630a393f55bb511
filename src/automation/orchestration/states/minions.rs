//! `salt.state` and `salt.function`.
//!
//! In Salt 3007: `salt.states.saltmod.state`, `salt.states.saltmod.function`.

use std::collections::BTreeSet;

use super::{Outcome, State, Task, screen_function};
use crate::automation::orchestration::has_succeeded;
use crate::document::Document;
use crate::document::text::with_value;
use crate::jobs::follow::{Plan, return_in};
use crate::jobs::marks::Marks;
use crate::model::argument::listed;
use crate::model::batch::Size;
use crate::model::pack::Map;
use crate::model::{CallError, Dict, Packed, Value, merge};

#[rustfmt::skip]
pub const STATES: &[State] = &[
    State { required: 1, screen, ..State::new("salt.state", &[
        "tgt", "tgt_type", "ssh", "ret", "ret_config", "ret_kwargs", "expect_minions", "fail_minions", "timeout", "batch",
        "subset", "highstate", "sls", "top", "test", "pillar", "pillarenv", "exclude", "allow_fail", "concurrent",
        "queue", "orchestration_jid",
    ], state) },
    State { required: 1, screen, ..State::new("salt.function", &[
        "tgt", "tgt_type", "ssh", "ret", "ret_config", "ret_kwargs", "expect_minions", "fail_minions", "timeout", "batch",
        "subset", "arg", "kwarg", "fail_function",
    ], function) },
];

/// A job, and what became of it.
struct Returns {
    jid: Option<String>,
    minions: Vec<Return>,
    /// Those that `failhard` kept from running it.
    abandoned: Vec<String>,
}

struct Return {
    id: String,
    /// `None` if the minion stayed silent.
    result: Option<Document>,
    has_bad_status: bool,
}

fn screen(arguments: &Dict<'_>) -> Result<(), CallError> {
    if arguments.field("ssh").is_some_and(Value::is_truthy) {
        return Err("the argument 'ssh' is not supported".into());
    }
    let function = arguments.field("fail_function").filter(|function| function.is_truthy());
    function.map_or(Ok(()), |function| screen_function("fail_function", &function.to_string()))
}

fn state(task: &Task<'_>) -> Result<Outcome, String> {
    let given = |name| task.get(name).filter(|value| value.is_truthy());
    let allowed =
        |value: Value<'_>| value.as_float().or_else(|| Some(value.as_str()?.trim().parse::<i32>().ok()?.into()));
    let Some(allowed) = task.get("allow_fail").map_or(Some(0.0), allowed) else {
        return Ok(Outcome::failure("Passed invalid value for 'allow_fail', must be an int"));
    };
    let (function, positional) = match (given("highstate"), given("top"), given("sls")) {
        (Some(_), ..) => ("state.highstate", vec![]),
        (_, Some(top), _) => ("state.top", vec![top]),
        (.., Some(sls)) => {
            let names: Vec<_> = listed(sls).iter().map(Value::to_string).collect();
            ("state.sls", vec![task.arena.str(names.join(","))])
        }
        _ => return Ok(Outcome::failure("No highstate or sls specified, no execution made")),
    };
    let concurrent @ Value::Bool(_) = task.get("concurrent").unwrap_or(false.into()) else {
        return Ok(Outcome::failure("Must pass in boolean for value of 'concurrent'"));
    };
    let named = [
        ("test", task.get("test").or(task.is_test().then_some(true.into()))),
        ("pillar", given("pillar")),
        ("pillarenv", task.get("pillarenv")),
        ("saltenv", task.get("saltenv")),
        ("exclude", task.get("exclude")),
        ("queue", task.get("queue").or(Some(false.into()))),
        ("concurrent", Some(concurrent)),
    ];
    let named = task.arena.dict(named.into_iter().filter_map(|(name, value)| Some((name, value?))));
    let expects_minions = task.flag("expect_minions", true);
    let returns = publish(task, function, positional, named, expects_minions)?;
    if returns.minions.is_empty() && expects_minions {
        return Ok(Outcome::failure("No minions returned"));
    }

    let (excused, warnings) = excused(task);
    let mut changed = vec![];
    let mut failed = vec![];
    let mut details = String::new();
    let mut unchanged = vec![];
    for minion in &returns.minions {
        let id = minion.id.as_str();
        minion.inspect(|result| {
            let states = result.unwrap_or(false.into());
            let mut each = states.as_dict().into_iter().flat_map(Dict::values);
            if has_succeeded(states) && !each.any(|state| state.field("changes").is_some_and(Value::is_truthy)) {
                return unchanged.push(id);
            }
            changed.push(minion);
            if !has_succeeded(states) && !excused.iter().any(|other| other == id) {
                failed.push(id);
                details.extend(why_no_states(result).map(|reason| format!("\nMinion {id} {reason}")));
            }
        })?;
    }
    let sentence = |words: &str, ids: Vec<&str>| match ids.is_empty() {
        true => String::new(),
        false => format!(" {words} {}.", ids.join(", ")),
    };
    let mut outcome = match failed.len() as f64 > allowed {
        true => Outcome::failure(format!("Run failed on minions: {}{details}", failed.join(", "))),
        false => Outcome::new(
            Some(true).filter(|_| changed.is_empty() || !(task.is_test() || task.flag("test", false))),
            format!(
                "States ran successfully.{}{}",
                sentence("Updating", changed.iter().map(|minion| minion.id.as_str()).collect()),
                sentence("No changes made to", unchanged)
            ),
        ),
    };
    if !changed.is_empty() {
        outcome = outcome.reporting(Some("highstate"), "ret", by_minion(changed));
    }
    Ok(returns.conclude(Outcome { warnings, ..outcome }))
}

fn why_no_states(result: Option<Value<'_>>) -> Option<String> {
    let Some(result) = result else { return Some("did not return a state result.".into()) };
    let errors = result.as_items().map(|items| items.into_iter().filter(|item| item.is_truthy()));
    match errors.map(|errors| errors.map(|error| error.to_string()).collect::<Vec<_>>()) {
        Some(errors) if errors.is_empty() => Some("returned an empty error list.".into()),
        Some(errors) => Some(format!("returned errors: {}", errors.join("; "))),
        None => result.as_dict().is_none().then(|| format!("returned {result:?} instead of a state result.")),
    }
}

fn function(task: &Task<'_>) -> Result<Outcome, String> {
    let (name, (excused, mut warnings)) = (&task.step.name, excused(task));
    let positional = match task.get("arg") {
        Some(Value::Str(words)) => {
            warnings.insert(0, "Please specify 'arg' as a list of arguments.".into());
            words.split_whitespace().map(Value::from).collect()
        }
        arguments => arguments.map(listed).unwrap_or_default(),
    };
    if task.is_test() {
        let comment = format!("Function {name} would be executed on target {}", Value::from(task.get("tgt")));
        return Ok(Outcome { warnings, ..Outcome::new(None, comment) });
    }
    let named = task.get("kwarg").map_or(Some(task.arena.empty_dict()), Value::as_dict);
    let named = named.ok_or("'kwarg' must be a dictionary")?;
    let returns = publish(task, name, positional, named, task.flag("expect_minions", false))?;
    if returns.minions.is_empty() {
        return Ok(Outcome { warnings, ..Outcome::failure("No minions responded") });
    }
    let judge = task.text("fail_function").filter(|name| !name.is_empty());
    let mut failed = Vec::new();
    for minion in &returns.minions {
        let id = minion.id.as_str();
        let is_good = minion.inspect(|result| match (result, &judge) {
            (None | Some(Value::Bool(false)), _) => Ok(false),
            (Some(result), Some(judge)) => {
                task.call_on_master(judge, &[result], task.arena.empty_dict()).map(Value::is_truthy)
            }
            (Some(_), None) => Ok(true),
        })??;
        failed.extend((minion.has_bad_status || !is_good && !excused.iter().any(|other| other == id)).then_some(id));
    }
    let verdict = match failed.is_empty() {
        true => "Function ran successfully.".into(),
        false => format!("Running function {name} failed on minions: {}", failed.join(", ")),
    };
    let ids: Vec<_> = returns.minions.iter().map(|minion| minion.id.as_str()).collect();
    let outcome =
        Outcome::new(Some(failed.is_empty()), format!("{verdict} Function {name} ran on {}.", ids.join(", ")));
    let outcome = outcome.reporting(None, "ret", by_minion(&returns.minions));
    Ok(returns.conclude(Outcome { warnings, ..outcome }))
}

/// One that stayed silent has `False`.
fn by_minion<'r>(minions: impl IntoIterator<Item = &'r Return>) -> Document {
    let result = |minion: &Return| minion.result.clone().unwrap_or_else(|| Document::of(false));
    Document::map(minions.into_iter().map(|minion| (&minion.id, result(minion))))
}

/// `fail_minions`, and the warning if that is of no use.
fn excused(task: &Task<'_>) -> (Vec<String>, Vec<String>) {
    match task.get("fail_minions") {
        None => (vec![], vec![]),
        Some(Value::Str(ids)) => (ids.split(',').map(|id| id.trim().to_owned()).collect(), vec![]),
        Some(Value::List(ids)) => (ids.iter().map(|id| id.to_string()).collect(), vec![]),
        Some(_) => (vec![], vec!["'fail_minions' needs to be a list or a comma separated string. Ignored.".into()]),
    }
}

fn publish<'a>(
    task: &Task<'a>,
    function: &str,
    mut arguments: Vec<Value<'a>>,
    named: &'a Dict<'a>,
    expects_minions: bool,
) -> Result<Returns, String> {
    let orchestration = task.orchestration;
    let arena = task.arena;
    let plan = plan(task)?;
    let target = Value::from(task.get("tgt"));
    let kind = task.text("tgt_type").unwrap_or("glob".into());
    let returners = task.get("ret").unwrap_or("".into());
    let options =
        || Map::new().with_some("ret_config", task.get("ret_config")).with_some("ret_kwargs", task.get("ret_kwargs"));
    orchestration.announce(|| {
        let details = options().with("arg", &arguments[..]).with("kwarg", Value::Dict(named)).with("ret", returners);
        let details = details.with("timeout", task.get("timeout")).with("tgt_type", &kind).with("ssh", false);
        let details = details.with("expect_minions", expects_minions).with_some("batch", task.text("batch"));
        let details =
            details.with_some("subset", task.get("subset")).with_some("failhard", plan.failhard.then_some(true));
        let step = Map::new().with("type", task.step.state.function()).with("tgt", target);
        step.with("name", &task.step.name).with("args", details)
    });
    if !named.is_empty() {
        let marked = merge::shallow_copy(arena, named);
        marked.insert("__kwarg__", true.into());
        arguments.push(marked.into());
    }
    let load = Map::new().with("cmd", "publish").with("tgt", target).with("tgt_type", kind).with("fun", function);
    let load = load.with("arg", &arguments[..]).with("ret", returners).with("user", orchestration.order.user);
    let marks = orchestration.tracker.as_ref().map(|tracker| Marks::within(&tracker.id)).unwrap_or_default();
    let options = marks.put_in(Packed::parse(&options().finish()).ok());
    let gathered = orchestration.master.jobs.run(&load.with("kwargs", options).finish(), &plan)?.unwrap_or_default();

    // A batch run in Salt hands on neither the job's id, nor exit statuses, nor the minions that it could not reach.
    let is_batch = plan.batch.is_some();
    let finished = BTreeSet::from_iter(&gathered.finished);
    let mut minions = Vec::new();
    let unknown = gathered.missing.iter().filter(|id| !gathered.answers.contains_key(*id)).map(|id| (id, &None));
    for (id, answer) in gathered.answers.iter().chain(unknown) {
        let event = answer.as_ref().map(Document::load).transpose()?;
        let has_bad_status = event.is_some_and(|event| event.get().get("retcode").is_some_and(Packed::is_truthy));
        let is_counted = match is_batch {
            true => finished.contains(id),
            false => answer.is_some() || expects_minions || gathered.missing.contains(id),
        };
        if !is_counted {
            task.warn(&format!("{id} did not answer, which does not fail this step"));
            continue;
        }
        if is_batch && has_bad_status && task.step.state.function() == "function" {
            task.warn(&format!("{function} failed on {id}, but with 'batch' its exit status does not fail the step"));
        }
        let result = answer.as_ref().map(return_in).transpose()?;
        minions.push(Return { id: id.clone(), result, has_bad_status: has_bad_status && !is_batch });
    }
    let jid = gathered.jid.filter(|_| !is_batch).map(|jid| jid.to_string());
    Ok(Returns { jid, minions, abandoned: gathered.abandoned })
}

fn plan(task: &Task<'_>) -> Result<Plan, String> {
    let config = &task.orchestration.master.config;
    let batch = task.text("batch").map(|size| Size::parse(&size).map_err(|problem| format!("'batch': {problem}")));
    let subset = task.get("subset").filter(|count| count.is_truthy() && batch.is_none());
    let subset = subset.map(|count| count.to_string().parse().map_err(|_| "'subset' must be a number of minions"));
    Ok(Plan {
        timeout: task.seconds("timeout")?.unwrap_or(task.orchestration.order.timeout),
        batch: batch.transpose()?.map(|size| (size, Default::default())),
        failhard: task.flag("failhard", false) || config.display.failhard,
        subset: subset.transpose()?,
        ..Plan::new(config)
    })
}

impl Return {
    /// The result is in memory only while `look` runs.
    fn inspect<T>(&self, look: impl FnOnce(Option<Value<'_>>) -> T) -> Result<T, String> {
        match &self.result {
            Some(result) => Ok(with_value(&result.load()?, |result| look(Some(result)))),
            None => Ok(look(None)),
        }
    }
}

impl Returns {
    /// A step that has left minions out cannot count as a success.
    fn conclude(self, outcome: Outcome) -> Outcome {
        if self.abandoned.is_empty() || outcome.result == Some(false) {
            return Outcome { jid: self.jid, ..outcome };
        }
        let comment =
            format!("{}\nfailhard ended the batch run without {}.", outcome.comment, self.abandoned.join(", "));
        Outcome { result: Some(false), comment, ..outcome }
    }
}
