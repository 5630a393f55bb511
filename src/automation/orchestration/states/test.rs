//! `test.*`.

use std::hash::{BuildHasher, RandomState};

use hashlink::LinkedHashMap;

use super::{ANY, Outcome, State, Task};
use crate::automation::orchestration::unpack;
use crate::model::Value;
use crate::model::argument::listed;
use crate::model::lookup::traverse;
use crate::model::pack::Map;

/// What a step without changes of its own does when a step that it watches has some.
pub const REACTION: State = State::new("test.mod_watch", &[ANY], react);

pub const STATES: &[State] = &[
    State::new("test.nop", &[ANY], |_| Ok(Outcome::success("Success!"))),
    State::new("test.succeed_without_changes", &[ANY], |task| Ok(plain(task, true))),
    State::new("test.fail_without_changes", &[ANY], |task| match task.is_test() {
        true => Ok(Outcome::failure("If we weren't testing, this would be a failure!")),
        false => Ok(plain(task, false)),
    }),
    State::new("test.succeed_with_changes", &[ANY], |task| Ok(with_changes(task, true))),
    State::new("test.fail_with_changes", &[ANY], |task| Ok(with_changes(task, false))),
    State {
        is_strict: true,
        ..State::new(
            "test.configurable_test_state",
            &["changes", "result", "comment", "warnings", "allow_test_mode_failure"],
            configurable,
        )
    },
    State::new("test.show_notification", &["text"], |task| match task.flag("text", false) {
        true => Ok(Outcome::success(comment(task, "text", ""))),
        false => Err("Missing required argument text.".into()),
    }),
    State {
        is_strict: true,
        ..State::new(
            "test.check_pillar",
            &["present", "boolean", "integer", "string", "listing", "dictionary", "verbose"],
            check_pillar,
        )
    },
    REACTION,
];

/// The argument, the type as Salt prints it, and the test.
type PillarCheck = (&'static str, &'static str, fn(Value<'_>) -> bool);

const PILLAR_CHECKS: [PillarCheck; 6] = [
    ("present", "None", |_| true),
    ("boolean", "<class 'bool'>", |value| matches!(value, Value::Bool(_))),
    ("integer", "<class 'int'>", |value| value.is_integer()),
    ("string", "(<class 'str'>,)", |value| value.as_str().is_some()),
    ("listing", "<class 'list'>", |value| value.as_items().is_some()),
    ("dictionary", "<class 'dict'>", |value| value.as_dict().is_some()),
];

fn comment(task: &Task<'_>, argument: &str, default: &str) -> String {
    let lines = |value| listed(value).iter().map(Value::to_string).collect::<Vec<_>>().join("\n");
    task.get(argument).map_or(default.into(), lines)
}

fn plain(task: &Task<'_>, succeeds: bool) -> Outcome {
    Outcome::new(Some(succeeds), comment(task, "comment", if succeeds { "Success!" } else { "Failure!" }))
}

fn with_changes(task: &Task<'_>, succeeds: bool) -> Outcome {
    let word = if succeeds { "successful" } else { "failed" };
    pretending(match task.is_test() {
        true => Outcome::new(None, format!("If we weren't testing, this would be {word} with changes")),
        false => plain(task, succeeds),
    })
}

fn pretending(outcome: Outcome) -> Outcome {
    let change = Map::new().with("old", "Unchanged").with("new", "Something pretended to change");
    outcome.changing(Map::new().with("testing", change))
}

fn configurable(task: &Task<'_>) -> Result<Outcome, String> {
    let choice = |name| match task.arguments.field(name).unwrap_or(true.into()) {
        Value::Bool(chosen) => Ok(chosen),
        other if other.to_string().eq_ignore_ascii_case("random") => Ok(RandomState::new().hash_one(name) & 1 == 0),
        _ => Err(format!("'{name}' must be True, False or 'Random'")),
    };
    let has_changes = choice("changes")?;
    let result = choice("result")?;
    let mut outcome = Outcome::new(Some(result), comment(task, "comment", ""));
    outcome.warnings = task.get("warnings").into_iter().flat_map(listed).map(|line| line.to_string()).collect();
    if task.is_test() {
        let is_off = |name| matches!(task.get(name), Some(Value::Bool(false)));
        let fails = task.flag("allow_test_mode_failure", false) && is_off("result");
        outcome.result = if fails { Some(false) } else { is_off("changes").then_some(true) };
        if outcome.comment.is_empty() {
            outcome.comment = "This is a test".into();
        }
    }
    Ok(if has_changes { pretending(outcome) } else { outcome })
}

fn react(task: &Task<'_>) -> Result<Outcome, String> {
    let result =
        task.arguments.field("result").map_or(Some(true), |result| (!result.is_none()).then(|| result.is_truthy()));
    let outcome = Outcome::new(result, comment(task, "comment", "Watch statement fired."));
    match task.get("changes") {
        None => Ok(outcome.changing(Map::new().with("Requisites with changes", task.watched))),
        Some(changes @ Value::Dict(_)) => Ok(outcome.changing(changes)),
        Some(_) => Err("'Changes' should be a dictionary.".into()),
    }
}

fn check_pillar(task: &Task<'_>) -> Result<Outcome, String> {
    let pillar = unpack(task.arena, task.pillar);
    let mut failed = LinkedHashMap::new();
    let mut passed = LinkedHashMap::new();
    for (argument, class, suits) in PILLAR_CHECKS {
        for key in task.get(argument).filter(|keys| keys.is_truthy()).into_iter().flat_map(listed) {
            let key = key.to_string();
            match traverse(pillar, &key, ":").filter(|value| !value.is_none()) {
                None => _ = failed.replace(key, "missing".to_owned()),
                Some(value) if suits(value) => _ = passed.replace(key, class),
                Some(_) => _ = failed.replace(key, format!("not {class}")),
            }
        }
    }
    if failed.is_empty() && passed.is_empty() {
        return Err("no pillar key is named".into());
    }
    let mut comment: String = failed.iter().map(|(key, fault)| format!("Pillar key \"{key}\" is {fault}.\n")).collect();
    if task.flag("verbose", false) && !passed.is_empty() {
        comment += "Those keys passed the check:\n";
        comment.extend(passed.iter().map(|(key, class)| format!("- {key} ({class})\n")));
    }
    Ok(Outcome::new(Some(failed.is_empty()), comment))
}
