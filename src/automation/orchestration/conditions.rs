//! `onlyif`, `unless` and `creates`. They are checked on the master, with the functions that templates have.
//!
//! In Salt 3007: `salt.state.State._run_check`.

use std::path::Path;

use super::states::{Task, screen_function};
use crate::model::argument::listed;
use crate::model::lookup::traverse;
use crate::model::{CallError, Dict, Value, merge};

/// The arguments of a step that its commands get too.
const PASSED_ON: [&str; 6] = ["cwd", "env", "shell", "prepend_path", "timeout", "success_retcodes"];

pub fn screen(arguments: &Dict<'_>) -> Result<(), CallError> {
    for name in ["onlyif", "unless"] {
        for entry in arguments.field(name).map(listed).unwrap_or_default() {
            match entry.field("fun").map(|function| function.to_string()) {
                // Salt goes by their exit status, which they do not return.
                Some(function) if function.starts_with("cmd.") => {
                    return Err(format!("'{function}' is not supported in '{name}'; give the command as text").into());
                }
                Some(function) => screen_function(name, &function)?,
                None if entry.as_str().is_some() => {}
                None => {
                    return Err(format!("'{name}' takes commands and dictionaries with 'fun', not {entry:?}").into());
                }
            }
        }
    }
    Ok(())
}

/// The comment, if any of the conditions says that there is nothing to do.
pub fn reason_to_skip(task: &Task<'_>) -> Result<Option<String>, String> {
    let mut comments = Vec::new();
    let mut skips = false;
    for (name, skips_if) in [("onlyif", false), ("unless", true)] {
        let Some(entries) = task.get(name).filter(|entries| entries.is_truthy()) else { continue };
        let mut holds = true;
        for entry in listed(entries) {
            holds = holds && is_true(task, entry).map_err(|problem| format!("{name}: {problem}"))?;
        }
        comments.push(format!("{name} condition is {holds}"));
        skips |= holds == skips_if;
    }
    if let Some(paths) = task.get("creates") {
        let exist = listed(paths).iter().all(|path| Path::new(&path.to_string()).exists());
        comments.push(match paths.as_items() {
            _ if !exist => "Creates files not found".into(),
            Some(_) => "All files in creates exist".into(),
            None => format!("{paths} exists"),
        });
        skips |= exist;
    }
    Ok(skips.then(|| comments.join("\n")))
}

fn is_true<'a>(task: &Task<'a>, entry: Value<'a>) -> Result<bool, String> {
    let Some(call) = entry.as_dict() else {
        let excluded = task.get("cmd_opts_exclude").map(listed).unwrap_or_default();
        let passed = PASSED_ON.into_iter().filter(|&name| !excluded.contains(&name.into()));
        let options = task.arena.dict(passed.filter_map(|name| Some((name, task.get(name)?))));
        options.update(task.arena.dict([("python_shell", true.into()), ("ignore_retcode", true.into())]));
        return Ok(task.call_on_master("cmd.retcode", &[entry], options)?.as_int() == Some(0));
    };
    let named = merge::shallow_copy(task.arena, call);
    let [function, positional, part] = ["fun", "args", "get_return"].map(|name| named.remove(name));
    let positional = positional.map(listed).unwrap_or_default();
    let result = task.call_on_master(&Value::from(function).to_string(), &positional, named)?;
    let result =
        part.filter(|part| part.is_truthy()).map_or(Some(result), |part| traverse(result, &part.to_string(), ":"));
    Ok(result.is_some_and(Value::is_truthy))
}
