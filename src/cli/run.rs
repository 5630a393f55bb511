//! `master run`: what `salt-run` does.

mod events;

use std::process::ExitCode;

use super::inspecting::warn;
use super::{USAGE, fail, words};
use crate::automation::runners::{self, Runner};
use crate::client;
use crate::config::Config;
use crate::document::text::with_value;
use crate::document::{Document, find};
use crate::model::pack::Pack;
use crate::model::text::shorten;
use crate::model::time::Time;
use crate::model::{Arena, Packed, Value};
use crate::output::{self, Format};
use crate::render::jinja::Args;

/// The arguments of `master run`.
#[derive(clap::Args)]
#[command(after_help = listing())]
pub struct Arguments {
    /// Such as git_pillar.update
    #[arg(required_unless_present = "doc")]
    function: Option<String>,
    /// Describe the built-in runners whose names start with FUNCTION
    #[arg(short, long, visible_alias = "documentation")]
    doc: bool,
    /// Each is read as YAML; NAME=VALUE is a keyword argument
    #[arg(value_name = "ARGUMENT", allow_negative_numbers = true)]
    arguments: Vec<String>,
    /// Start the runner and print its job id, without waiting
    #[arg(long = "async")]
    detach: bool,
    /// How long a runner waits for minions [default: timeout in the configuration]
    #[arg(short, long, value_name = "SECONDS")]
    timeout: Option<u32>,
    #[command(flatten)]
    output: output::Options,
    #[command(flatten)]
    pub(super) log: super::LogLevel,
    #[command(flatten, next_help_heading = "Login")]
    login: super::login::Options,
}

pub fn run(arguments: &Arguments, config: &Config) -> ExitCode {
    let function = arguments.function.as_deref().unwrap_or_default();
    if arguments.doc {
        let printed = descriptions(function).and_then(|text| super::print(&text));
        return printed.map_or_else(|problem| fail(problem, 1), |()| ExitCode::SUCCESS);
    }
    let arena = Arena::default();
    let typed = config.limits.render_budget().run(|| {
        let (positional, keywords) = words::typed(&arena, &arguments.arguments);
        (positional[..].packed(), Value::Dict(keywords).packed())
    });
    match (runners::find(config, function), typed) {
        (Err(problem), _) => fail(problem, 1),
        (_, Err(abort)) => fail(format!("the arguments: {abort}"), USAGE),
        (Ok(_), Ok((positional, keywords))) => {
            let call = super::block_on(call(arguments, config, function, &positional, &keywords));
            call.unwrap_or_else(|problem| fail(problem, 1))
        }
    }
}

async fn call(
    arguments: &Arguments,
    config: &Config,
    name: &str,
    positional: &[u8],
    keywords: &[u8],
) -> Result<ExitCode, String> {
    let arena = Arena::default();
    if name == runners::STREAMING {
        let read = |packed| Packed::parse(packed).map_err(|error| format!("the arguments: {error}"));
        if arguments.detach {
            return Err(format!("{name} prints as it goes, so it cannot be used with --async"));
        }
        if arguments.login.is_given() {
            return Err(format!("{name} reads the event socket, which a login does not open; the API has /events"));
        }
        events::follow(config, &Args::unpacked(&arena, read(positional)?, read(keywords)?)).await?;
        return Ok(ExitCode::SUCCESS);
    }
    let proof = arguments.login.proof(config).await?;
    let is_orchestration = runners::named(name).is_ok_and(Runner::is_orchestration);
    let began = Time::now();
    let ending = tokio::select! {
        biased;
        Ok(()) = tokio::signal::ctrl_c(), if is_orchestration => {
            super::jobs::say_that_orchestration_goes_on(config, &proof, began).await;
            return Ok(ExitCode::FAILURE);
        }
        ending = client::run_runner(config, &proof, name, positional, keywords, arguments.timeout, !arguments.detach) => ending?,
    };
    let field =
        |name| find(&ending, name).map_or(Ok(Value::None), |value| value.load().map(|part| part.to_value(&arena)));
    if arguments.detach {
        let tag = field("tag")?;
        let jid = field("jid")?;
        warn(&format!(
            "Running in asynchronous mode under tag {tag}; for the result: master run jobs.lookup_jid {jid}"
        ));
        return Ok(ExitCode::SUCCESS);
    }
    field("warnings")?.as_items().unwrap_or_default().into_iter().filter_map(Value::as_str).for_each(warn);
    super::print(&output::harmless_lines(field("printed")?.as_str().unwrap_or_default()))?;
    let result = find(&ending, "return").cloned().unwrap_or_else(Document::nil);
    let retcode = print(arguments, config, &result)?;
    Ok(ExitCode::from(retcode.map_or(u8::from(!field("success")?.is_truthy()), |code| code.try_into().unwrap_or(1))))
}

/// Gives the result's `retcode`. As in Salt, that sets the status, even if it is only that of `cmd.run_all`.
fn print(arguments: &Arguments, config: &Config, result: &Document) -> Result<Option<i64>, String> {
    // Each is split here once, since that reads through all of it.
    let result = Document::from(result.open()?);
    let fields = result.entries()?.unwrap_or_default();
    let data = find(&fields, "data").map(Document::open).transpose()?.map(Document::from);
    let outputter = find(&fields, "outputter").filter(|_| data.is_some()).map(Document::load).transpose()?;
    let format = outputter.as_ref().and_then(|name| Format::named(name.get().str()?));
    let shown = match &data {
        Some(data) if outputter.is_some() && fields.len() == 2 => data,
        // Outputters for scripts show an orchestration's result with its `retcode`.
        _ => &result,
    };
    arguments.output.stream(config, shown, format.unwrap_or(Format::Nested), false)?;
    let of_data = data.as_ref().map(|data| data.field("retcode")).transpose()?.flatten();
    let retcode = find(&fields, "retcode").or(of_data.as_ref()).map(Document::load).transpose()?;
    Ok(retcode.and_then(|code| with_value(&code, |code| code.as_int())))
}

/// In the form of `salt-run -d`.
fn descriptions(start: &str) -> Result<String, String> {
    let mut all: Vec<_> = runners::all().filter(|runner| runner.name().starts_with(start)).collect();
    all.sort_by_key(|runner| runner.name());
    let describe =
        |runner: &Runner| format!("{}:\n\n    {}\n\n        {}\n\n", runner.name(), runner.summary, runner.usage);
    match all.is_empty() {
        true => Err(format!("no built-in runner has a name that starts with '{}'", shorten(start))),
        false => Ok(all.into_iter().map(describe).collect()),
    }
}

fn listing() -> String {
    let mut all: Vec<_> = runners::all().collect();
    all.sort_by_key(|runner| runner.name());
    let lines = all.iter().map(|runner| format!("\n  {}\n          {}", runner.usage, runner.summary));
    format!("Runners:{}", lines.collect::<String>())
}
