//! `master cmd`: what `salt` does.

use std::process::ExitCode;
use std::time::Duration;

use super::function_docs::FunctionDocs;
use super::{USAGE, fail, print};
use crate::client::{Client, Job};
use crate::config::Config;
use crate::model::budget::{self, Budget};
use crate::model::pack::Pack;
use crate::model::text::harmless;
use crate::model::{Arena, Fields, Packed, Value};
use crate::output::Format;
use crate::yaml;

/// Salt's words, which scripts match.
const NO_MATCH: &str = "No minions matched the target. No command was sent, no jid was assigned.\n";
const NO_RESPONSE: &str = "Minion did not return. [No response]\nThe minions may not have all finished running and any \
    remaining minions will return upon completion. To look up the return data for this job later, run the following \
    command:\n\nsalt-run jobs.lookup_jid";

#[derive(clap::Args)]
pub struct Arguments {
    /// A glob on minion ids
    target: String,
    /// Such as test.ping or state.apply
    function: String,
    /// Each is read as YAML; NAME=VALUE is a keyword argument
    #[arg(value_name = "ARGUMENT", allow_negative_numbers = true)]
    arguments: Vec<String>,
    /// Take the target as ids separated by commas or spaces
    #[arg(short = 'L', long)]
    list: bool,
    /// How long to wait before asking minions whether they are still at work [default: timeout in the configuration]
    #[arg(short, long, value_name = "SECONDS")]
    timeout: Option<u32>,
    /// How to print each return [default: nested]
    #[arg(long, visible_alias = "output", value_name = "FORMAT")]
    out: Option<Format>,
    #[command(flatten)]
    pub(super) log: super::LogLevel,
}

pub fn run(arguments: &Arguments, config: &Config) -> ExitCode {
    let job = match job(arguments, config.limits.render_budget()) {
        Ok(job) => job,
        Err(problem) => return fail(problem, USAGE),
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| format!("cannot start the runtime: {error}"));
    runtime
        .and_then(|runtime| runtime.block_on(call(arguments, &job, config)))
        .unwrap_or_else(|problem| fail(problem, 1))
}

async fn call(arguments: &Arguments, job: &Job<'_>, config: &Config) -> Result<ExitCode, String> {
    let format = arguments.out.unwrap_or(Format::Nested);
    let mut client = Client::connect(config).await?;
    let Some(published) = client.publish(job).await? else {
        print(NO_MATCH)?;
        print(&format.write(Arena::default().empty_dict().into())?)?;
        eprintln!("ERROR: No return received");
        return Ok(ExitCode::from(2));
    };
    let timeout = arguments.timeout.filter(|&seconds| seconds > 0).map(|seconds| Duration::from_secs(seconds.into()));
    let (jid, mut any_failed) = (published.jid.clone(), false);
    let show = |id: &str, result: Packed<'_>| {
        let arena = Arena::default();
        let written = budget::catch(|| format.write(arena.dict([(id, result.to_value(&arena))]).into()));
        print(&written.map_err(|abort| format!("cannot print the return of {id}: {abort}"))??)
    };
    let mut docs = (job.function == "sys.doc").then(FunctionDocs::default);
    let on_return = |id: &str, data: &Fields<'_>| {
        let result = data.get("return").unwrap_or(Packed::NIL);
        any_failed |= data.flag("retcode");
        match &mut docs {
            Some(docs) => docs.add(id, result),
            None => show(id, result)?,
        }
        Ok(())
    };
    let silent = client.gather(published, timeout.unwrap_or(config.timeout), on_return).await;
    let silent = silent.map_err(|problem| format!("stopped waiting for job {jid}: {problem}"))?;
    if let Some(docs) = docs {
        silent.iter().for_each(|id| tracing::warn!("{} did not return", harmless(id)));
        return print(&docs.write(arguments.out)?).map(|()| ExitCode::SUCCESS);
    }
    let no_response = format!("{NO_RESPONSE} {jid}").packed();
    for id in &silent {
        show(id, Packed::parse(&no_response).expect("it was packed just now"))?;
    }
    if any_failed || !silent.is_empty() {
        eprintln!("ERROR: Minions returned with non-zero exit code");
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

fn job(arguments: &Arguments, budget: Budget) -> Result<Job<'_>, String> {
    let Arguments { target, function, .. } = arguments;
    if function.contains(',') {
        return Err("several functions in one job are not supported".into());
    }
    let (target, target_type) = match (arguments.list, target.contains(',')) {
        (false, _) => (target.packed(), "glob"),
        (true, true) => (target.replace(' ', "").split(',').collect::<Vec<_>>()[..].packed(), "list"),
        (true, false) => (target.split_whitespace().collect::<Vec<_>>()[..].packed(), "list"),
    };
    let arena = Arena::default();
    let packed = budget.run(|| typed(&arena, &arguments.arguments).packed());
    Ok(Job { target, target_type, function, arguments: packed.map_err(|abort| format!("the arguments: {abort}"))? })
}

/// Keyword arguments come last, in one map.
fn typed<'a>(arena: &'a Arena, words: &'a [String]) -> Value<'a> {
    let (positional, keywords) = (arena.new_list(), arena.dict([("__kwarg__", Value::Bool(true))]));
    for word in words {
        match keyword(word) {
            Some((name, value)) => _ = keywords.insert(name, yaml::argument(arena, value)),
            None => positional.push(yaml::argument(arena, word)),
        }
    }
    if keywords.len() > 1 {
        positional.push(keywords.into());
    }
    Value::List(positional)
}

/// As in Salt, a value of several lines makes the whole word a positional argument.
fn keyword(word: &str) -> Option<(&str, &str)> {
    let (name, value) = word.split_once('=')?;
    let value = value.strip_suffix('\n').unwrap_or(value);
    let is_name = name.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c));
    (is_name && !value.starts_with('=') && !value.contains('\n')).then_some((name, value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_typed_as_salt_types_them() {
        let words = ["1", "a==b", "test=True", "x y=1", "p={k: [1]}", "2x=1", "m=a\nb", "e="].map(String::from);
        // salt.utils.args.parse_input(words)
        let expected =
            r"[1, 'a==b', 'x y=1', '2x=1', 'm=a\nb', {'__kwarg__': True, 'test': True, 'p': {'k': [1]}, 'e': ''}]";
        assert_eq!(typed(&Arena::default(), &words).to_string(), expected);
    }
}
