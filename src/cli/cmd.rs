//! `master cmd`: what `salt` does.

use std::process::ExitCode;
use std::time::Duration;

use super::function_docs::FunctionDocs;
use super::{USAGE, fail, print, words};
use crate::client::{Client, Job};
use crate::config::Config;
use crate::model::budget::{self, Budget};
use crate::model::pack::Pack;
use crate::model::text::harmless;
use crate::model::{Arena, Fields, Packed};
use crate::output::{self, Format};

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
    #[command(flatten)]
    output: output::Options,
    #[command(flatten)]
    pub(super) log: super::LogLevel,
}

pub fn run(arguments: &Arguments, config: &Config) -> ExitCode {
    let job = match job(arguments, config.limits.render_budget()) {
        Ok(job) => job,
        Err(problem) => return fail(problem, USAGE),
    };
    super::block_on(call(arguments, &job, config)).unwrap_or_else(|problem| fail(problem, 1))
}

async fn call(arguments: &Arguments, job: &Job<'_>, config: &Config) -> Result<ExitCode, String> {
    let output = &arguments.output;
    let mut client = Client::connect(config).await?;
    let Some(published) = client.publish(job).await? else {
        print(NO_MATCH)?;
        output.print(config, Arena::default().empty_dict().into(), Format::Nested)?;
        eprintln!("ERROR: No return received");
        return Ok(ExitCode::from(2));
    };
    let timeout = arguments.timeout.filter(|&seconds| seconds > 0).map(|seconds| Duration::from_secs(seconds.into()));
    let (jid, mut any_failed) = (published.jid.clone(), false);
    let show = |id: &str, result: Packed<'_>| {
        let arena = Arena::default();
        let written =
            budget::catch(|| output.print(config, arena.dict([(id, result.to_value(&arena))]).into(), Format::Nested));
        written.map_err(|abort| format!("cannot print the return of {id}: {abort}"))?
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
        return docs.print(output, config).map(|()| ExitCode::SUCCESS);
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
    let packed = budget.run(|| words::for_job(&arena, &arguments.arguments).packed());
    Ok(Job { target, target_type, function, arguments: packed.map_err(|abort| format!("the arguments: {abort}"))? })
}
