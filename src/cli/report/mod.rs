//! `master report`.

mod html;
mod text;

use std::process::ExitCode;
use std::time::Duration;

use super::cmd::target::{self, Target};
use super::inspecting::{Out, decode, print_ids, warn};
use super::{USAGE, fail, login};
use crate::client::{self, Proof};
use crate::config::Config;
use crate::inspect::report::{Question, Report};
use crate::model::pack::Map;
use crate::model::time::parse_span;
use crate::source::git::Mirrors;
use crate::store::lock;

/// The arguments of `master report`.
#[derive(clap::Args)]
pub struct Arguments {
    /// A glob on minion ids, unless an option says otherwise
    #[arg(default_value = "*")]
    target: String,
    /// How far to look back, such as 90m or 7d
    #[arg(long, value_name = "TIME", value_parser = parse_span, default_value = "24h")]
    since: Duration,
    /// Show what test runs would change, the states that change on every run, and who ran an older commit
    #[arg(long)]
    drift: bool,
    /// Show each state's median duration and 95th percentile
    #[arg(long)]
    slow: bool,
    /// Print only the ids of the minions that failed, or with --drift of those that drift, as -L reads them
    #[arg(long, conflicts_with_all = ["out", "slow"])]
    ids: bool,
    /// html has all parts, and a plot
    #[arg(long, visible_alias = "output", value_name = "FORMAT", default_value = "text")]
    out: Format,
    #[command(flatten, next_help_heading = "Target")]
    targeting: target::Options,
    #[command(flatten, next_help_heading = "Login")]
    login: login::Options,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Html,
}

pub fn run(arguments: &Arguments, config: &Config) -> ExitCode {
    let target = match arguments.targeting.read(&arguments.target, config) {
        Ok(target) => target,
        Err(problem) => return fail(problem, USAGE),
    };
    let printed = obtain(arguments, &target, config).and_then(|report| {
        report.warnings.iter().for_each(|warning| warn(warning));
        print(arguments, &report).map(|()| ExitCode::from(u8::from(!report.failed.is_empty())))
    });
    printed.unwrap_or_else(|problem| fail(problem, USAGE))
}

fn obtain(arguments: &Arguments, target: &Target, config: &Config) -> Result<Report, String> {
    let timeline = arguments.out == Format::Html;
    let (span, drift, slow) = (arguments.since, arguments.drift || timeline, arguments.slow || timeline);
    let nobody = || format!("no minion matches '{}'", arguments.target);
    let mut report = super::block_on(async {
        let proof = arguments.login.proof(config).await?;
        if matches!(proof, Proof::Key)
            && !lock::is_held(&config.cachedir)
            && client::require_master(config).await.is_err()
        {
            let question = Question { minions: target.preview(config)?, span, drift, slow, timeline };
            let report = Report::make(config, &Mirrors::new(config)?, &question);
            let mut report = report.map_err(|error| format!("cannot read the history of state runs: {error}"))?;
            report.warnings.push("the daemon is not running, so the latest runs may be missing".into());
            return Ok(report);
        }
        let keywords = Map::new().with("tgt", &target.expanded).with("tgt_type", target.expanded.type_name());
        let keywords = keywords.with("delimiter", &target.delimiter).with("since", span.as_secs_f64());
        let keywords = keywords.with("drift", drift).with("slow", slow).with("timeline", timeline);
        decode::<Report>(&client::call(config, &proof, "saltern.report", keywords).await?)
    })?;
    let is_empty = report.ok.is_empty() && report.failed.is_empty() && report.did_not_run.is_empty();
    report.warnings.extend(is_empty.then(nobody));
    Ok(report)
}

fn print(arguments: &Arguments, report: &Report) -> Result<(), String> {
    match arguments.out {
        _ if arguments.ids && arguments.drift => {
            let states = [&report.pending, &report.always_changing].into_iter().flatten().flatten();
            let behind = report.older_commits.iter().flatten().flat_map(|it| &it.minions);
            let untested = report.failed_tests.iter().flatten().flat_map(|it| &it.minions);
            print_ids(states.flat_map(|it| &it.minions).chain(behind).chain(untested))
        }
        _ if arguments.ids => print_ids(&report.failed),
        Format::Text => super::print(&text::of(report)),
        Format::Json => Out::Json.print(String::new, || Map::new().with_fields(report)),
        Format::Html => super::print(&html::page(report)),
    }
}
