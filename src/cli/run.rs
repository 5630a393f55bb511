//! `master run`: what `salt-run` does.

use std::process::ExitCode;

use super::inspecting::warn;
use super::{USAGE, fail, words};
use crate::automation::runners;
use crate::client;
use crate::config::Config;
use crate::model::pack::Pack;
use crate::model::{Arena, Fields, Packed, Value};
use crate::output::{self, Format};

#[derive(clap::Args)]
#[command(after_help = listing())]
pub struct Arguments {
    /// Such as git_pillar.update
    function: String,
    /// Each is read as YAML; NAME=VALUE is a keyword argument
    #[arg(value_name = "ARGUMENT", allow_negative_numbers = true)]
    arguments: Vec<String>,
    #[command(flatten)]
    output: output::Options,
    #[command(flatten)]
    pub(super) log: super::LogLevel,
}

pub fn run(arguments: &Arguments, config: &Config) -> ExitCode {
    let arena = Arena::default();
    let typed = config.limits.render_budget().run(|| {
        let (positional, keywords) = words::typed(&arena, &arguments.arguments);
        (positional[..].packed(), Value::Dict(keywords).packed())
    });
    match (runners::named(&arguments.function), typed) {
        (Err(problem), _) => fail(problem, 1),
        (_, Err(abort)) => fail(format!("the arguments: {abort}"), USAGE),
        (Ok(runner), Ok((positional, keywords))) => {
            let ending = super::block_on(client::run_runner(config, runner.name(), &positional, &keywords));
            ending
                .and_then(|ending| show(&ending, &arguments.output, config))
                .unwrap_or_else(|problem| fail(problem, 1))
        }
    }
}

fn show(ending: &[u8], output: &output::Options, config: &Config) -> Result<ExitCode, String> {
    let ending = Fields::parse(ending).map_err(|error| format!("the master's reply is unreadable: {error}"))?;
    ending.get("warnings").into_iter().flat_map(Packed::items).filter_map(Packed::str).for_each(warn);
    output.print(config, ending.get("return").unwrap_or(Packed::NIL).to_value(&Arena::default()), Format::Nested)?;
    Ok(ExitCode::from(u8::from(!ending.flag("success"))))
}

fn listing() -> String {
    let lines = runners::all().map(|runner| format!("\n  {}\n          {}", runner.usage, runner.summary));
    format!("Runners:{}", lines.collect::<String>())
}
