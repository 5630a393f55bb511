//! `master run`: what `salt-run` does.

mod events;

use std::process::ExitCode;

use super::inspecting::warn;
use super::{USAGE, fail, words};
use crate::automation::runners;
use crate::client;
use crate::config::Config;
use crate::model::pack::Pack;
use crate::model::{Arena, Fields, Packed, Value};
use crate::output::{self, Format};
use crate::render::jinja::Args;

/// The arguments of `master run`.
#[derive(clap::Args)]
#[command(after_help = listing())]
pub struct Arguments {
    /// Such as git_pillar.update
    function: String,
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
    let arena = Arena::default();
    let typed = config.limits.render_budget().run(|| {
        let (positional, keywords) = words::typed(&arena, &arguments.arguments);
        (positional[..].packed(), Value::Dict(keywords).packed())
    });
    match (runners::find(config, &arguments.function), typed) {
        (Err(problem), _) => fail(problem, 1),
        (_, Err(abort)) => fail(format!("the arguments: {abort}"), USAGE),
        (Ok(_), Ok((positional, keywords))) => {
            let call = super::block_on(call(arguments, config, &arguments.function, &positional, &keywords));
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
    let ending =
        client::run_runner(config, &proof, name, positional, keywords, arguments.timeout, !arguments.detach).await?;
    let ending = Fields::parse(&ending).map_err(|error| format!("the master's reply is unreadable: {error}"))?;
    if arguments.detach {
        let tag = ending.str("tag").unwrap_or_default();
        let jid = ending.str("jid").unwrap_or_default();
        warn(&format!(
            "Running in asynchronous mode under tag {tag}; for the result: master run jobs.lookup_jid {jid}"
        ));
        return Ok(ExitCode::SUCCESS);
    }
    ending.get("warnings").into_iter().flat_map(Packed::items).filter_map(Packed::str).for_each(warn);
    let result = ending.get("return").unwrap_or(Packed::NIL).to_value(&arena);
    let (shown, format) = match (result.field("data"), result.field("outputter"), result.length()) {
        (Some(data), Some(outputter), Some(2)) => (data, outputter.as_str().and_then(Format::named)),
        // An orchestration's result, which outputters for scripts show with its `retcode`.
        (Some(_), Some(outputter), _) => (result, outputter.as_str().and_then(Format::named)),
        _ => (result, None),
    };
    arguments.output.print(config, shown, format.unwrap_or(Format::Nested))?;
    // As in Salt, a result with a `retcode`, such as that of cmd.run_all, sets the status.
    let own = result.field("retcode").or_else(|| result.field("data")?.field("retcode")).and_then(Value::as_int);
    Ok(ExitCode::from(own.map_or(u8::from(!ending.flag("success")), |code| code.try_into().unwrap_or(1))))
}

fn listing() -> String {
    let mut all: Vec<_> = runners::all().collect();
    all.sort_by_key(|runner| runner.name());
    let lines = all.iter().map(|runner| format!("\n  {}\n          {}", runner.usage, runner.summary));
    format!("Runners:{}", lines.collect::<String>())
}
