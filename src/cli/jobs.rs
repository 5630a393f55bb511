//! `master jobs`.

use std::collections::BTreeMap;
use std::process::ExitCode;

use super::inspecting::{Out, clock_time, decode, first_of, print_ids, with_commas};
use super::{fail, login, rollout};
use crate::automation::work::overview::{Overview, Selection};
use crate::client::{self, Proof};
use crate::config::Config;
use crate::model::Jid;
use crate::model::pack::Map;
use crate::model::text::sanitize;
use crate::model::time::Time;
use crate::store::work::Kind;

const NAMES_SHOWN: usize = 8;

/// The arguments of `master jobs`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// How many to list, beside all unfinished rollouts, queued jobs and orchestrations
    #[arg(short = 'n', long, default_value = "20")]
    count: u32,
    #[arg(long, visible_alias = "output", value_name = "FORMAT", default_value = "text", global = true)]
    out: Out,
    #[command(flatten, next_help_heading = "Login")]
    login: login::Options,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show which minions are ok, failed and missing
    Show {
        #[command(flatten)]
        work: Named,
        /// Print only the ids of the failed and the missing minions, as -L reads them
        #[arg(long)]
        ids: bool,
        #[command(flatten)]
        only: Selection,
    },
    /// Start nothing further of it
    Cancel {
        #[command(flatten)]
        work: Named,
        /// Also end what runs on minions
        #[arg(long)]
        kill: bool,
    },
    /// Hold a rollout or a queued job. What runs on minions goes on
    Pause(Named),
    /// Go on after a pause, with the commits that are served now
    Resume(Named),
    /// Run the same call on the minions that failed or were missing. Exits 1 if it stops or anything fails
    Retry {
        #[command(flatten)]
        work: Named,
        #[command(flatten)]
        only: Selection,
        /// Print the new id and do not wait
        #[arg(long = "async")]
        is_async: bool,
    },
}

#[derive(clap::Args)]
struct Named {
    /// As `master jobs` lists it
    #[arg(value_parser = Jid::new)]
    id: Jid,
    #[command(flatten, next_help_heading = "Login")]
    login: login::Options,
}

pub fn run(arguments: &Arguments, config: &Config) -> ExitCode {
    super::block_on(perform(arguments, config)).unwrap_or_else(|problem| fail(problem, 1))
}

async fn perform(arguments: &Arguments, config: &Config) -> Result<ExitCode, String> {
    let out = arguments.out;
    let Some(command) = &arguments.command else {
        let proof = arguments.login.proof(config).await?;
        let result =
            client::call(config, &proof, "saltern.jobs", Map::new().with("count", u64::from(arguments.count))).await?;
        let all: Vec<Overview> = decode(&result)?;
        return out.print(|| table(&all), || &result).map(|()| ExitCode::SUCCESS);
    };
    let (Command::Show { work, .. }
    | Command::Cancel { work, .. }
    | Command::Retry { work, .. }
    | Command::Pause(work)
    | Command::Resume(work)) = command;
    let proof = if work.login.is_given() { &work.login } else { &arguments.login }.proof(config).await?;
    let keywords = Map::new().with("id", &work.id);
    let steer = async |function, keywords, done: &str| {
        let result = client::call(config, &proof, function, keywords).await?;
        out.print(|| format!("{done} {}.\n", work.id), || &result)
    };
    match command {
        Command::Show { ids, only, .. } => {
            let result = client::call(config, &proof, "saltern.job", keywords).await?;
            let overview: Overview = decode(&result)?;
            match ids {
                true if overview.kind == Kind::Orchestration => {
                    Err("an orchestration has steps; give the id of one of its jobs".into())
                }
                true => print_ids(overview.select(*only)),
                false if *only != Selection::default() => Err("--failed, --missing and --skipped go with --ids".into()),
                false => out.print(|| details(&overview), || &result),
            }
        }
        Command::Cancel { kill, .. } => steer("saltern.cancel", keywords.with("kill", *kill), "Cancelled").await,
        Command::Pause(_) => steer("saltern.pause", keywords, "Paused").await,
        Command::Resume(_) => steer("saltern.resume", keywords, "Resumed").await,
        Command::Retry { only, is_async, .. } => {
            let keywords =
                keywords.with("failed", only.failed).with("missing", only.missing).with("skipped", only.skipped);
            let started = client::call(config, &proof, "saltern.retry", keywords).await?;
            return rollout::follow(config, &proof, &started, out, *is_async).await;
        }
    }
    .map(|()| ExitCode::SUCCESS)
}

/// For Ctrl-C. The command does not know the id, so it looks for the one orchestration that has started since.
pub async fn say_that_orchestration_goes_on(config: &Config, proof: &Proof, began: Time) {
    let asked = client::call(config, proof, "saltern.jobs", Map::new().with("count", 0_u64));
    let result = tokio::time::timeout(std::time::Duration::from_secs(3), asked).await;
    let mut all: Vec<Overview> = result.ok().and_then(|result| decode(&result.ok()?).ok()).unwrap_or_default();
    all.retain(|it| {
        it.kind == Kind::Orchestration && Jid::new(&it.id).ok().and_then(|id| Time::of_job(&id)) >= Some(began)
    });
    match &all[..] {
        [only] => eprintln!(
            "\nThe orchestration goes on in the daemon. To cancel it: master jobs cancel {}",
            sanitize(&only.id)
        ),
        _ => eprintln!(
            "\nThe orchestration goes on in the daemon. `master jobs` lists it, and `master jobs cancel ID` cancels it."
        ),
    }
}

fn table(all: &[Overview]) -> String {
    let line = |it: &Overview| {
        let step = match it.kind {
            Kind::Orchestration if !it.running.is_empty() => format!("; at {}", first_of(&it.running, 3)),
            _ => String::new(),
        };
        let started = it.started.map(clock_time).unwrap_or_default();
        let line = format!(
            "{:<20}  {started:<12}  {:<13}  {:<11}  {}: {}{step}",
            it.id,
            it.kind,
            it.status,
            call(it),
            counts(it)
        );
        format!("{}\n", sanitize(&line))
    };
    if all.is_empty() { "There are no jobs.\n".into() } else { all.iter().map(line).collect() }
}

fn call(it: &Overview) -> String {
    let link = if it.kind == Kind::Orchestration { "" } else { " on" };
    let user = if it.user.is_empty() { String::new() } else { format!(" by {}", it.user) };
    format!("{}{link} {:.40}{user}", it.function, it.target)
}

fn lists(it: &Overview) -> [(&'static str, &Vec<String>); 6] {
    static NONE: Vec<String> = Vec::new();
    // Those of a queued job are among the missing.
    let [waiting, skipped] = [&it.waiting, &it.skipped].map(|list| if it.kind == Kind::Queued { &NONE } else { list });
    [
        ("ok", &it.ok),
        ("failed", &it.failed),
        ("missing", &it.missing),
        ("running", &it.running),
        ("waiting", waiting),
        ("skipped", skipped),
    ]
}

/// Such as `28 ok, 2 failed`.
pub fn counts(it: &Overview) -> String {
    let shown = lists(it).into_iter().filter(|(name, ids)| *name == "ok" || !ids.is_empty());
    Vec::from_iter(shown.map(|(name, ids)| format!("{} {name}", with_commas(ids.len())))).join(", ")
}

pub fn details(it: &Overview) -> String {
    let started = it.started.map(|time| format!(", started {}", clock_time(time))).unwrap_or_default();
    let reason = it.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
    let mut lines =
        vec![format!("{} {}: {}{started}", it.kind, it.id, call(it)), format!("{}{reason}: {}", it.status, counts(it))];
    let queued =
        it.expires.filter(|_| !it.waiting.is_empty()).map(|time| format!("it is queued until {}", clock_time(time)));
    for (name, ids) in lists(it) {
        let mut by_cause = BTreeMap::<_, Vec<_>>::new();
        for id in ids {
            by_cause.entry(it.causes.get(id).or(queued.as_ref().filter(|_| name == "missing"))).or_default().push(id);
        }
        for (cause, ids) in by_cause {
            let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
            lines.push(format!("  {name:<8} {}{cause}", first_of(&ids, NAMES_SHOWN)));
        }
    }
    lines.extend((!it.jobs.is_empty()).then(|| format!("  jobs     {}", first_of(&it.jobs, NAMES_SHOWN))));
    lines.iter().map(|line| format!("{}\n", sanitize(line))).collect()
}
