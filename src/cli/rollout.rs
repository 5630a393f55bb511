//! `master rollout`. The daemon does the work, and this only starts it and looks on.

use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use super::cmd::{order, seconds, target};
use super::inspecting::{Out, decode, warn};
use super::jobs::{counts, details};
use super::{USAGE, fail, login};
use crate::automation::work::overview::Overview;
use crate::automation::work::start::allowed_failures;
use crate::client::{self, Proof};
use crate::config::Config;
use crate::document::Part;
use crate::model::Packed;
use crate::model::batch::Size;
use crate::model::pack::Map;
use crate::model::text::sanitize;
use crate::store::work::Status;

const GLANCE: Duration = Duration::from_millis(400);
/// How long the daemon may be out of reach, as it is during a restart.
const PATIENCE: Duration = Duration::from_secs(120);
const BAR_WIDTH: usize = 24;

/// The arguments of `master rollout`.
#[derive(clap::Args)]
pub struct Arguments {
    /// A glob on minion ids, unless an option says otherwise
    target: String,
    /// Such as state.apply
    function: String,
    /// Each is read as YAML; NAME=VALUE is a keyword argument
    #[arg(value_name = "ARGUMENT", allow_negative_numbers = true)]
    arguments: Vec<String>,
    /// Run on so many minions first, and stop if any of them fails
    #[arg(long, value_name = "COUNT", default_value = "0")]
    canary: u32,
    /// The size of each later wave: a number or a percentage
    #[arg(short, long, value_name = "SIZE", value_parser = Size::parse, default_value = "10%")]
    batch: Size,
    /// Stop once more minions than this have failed: a number or a percentage
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| allowed_failures(text, 0).map(|_| text.to_owned()), default_value = "0")]
    max_fail: String,
    /// The rest between one wave and the next
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "0")]
    wait: Duration,
    /// A health check after each minion's run, such as 'service.status nginx'. It fails by its exit status or by False
    #[arg(long, value_name = "FUNCTION", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    check: Option<String>,
    /// Go on when the served commits change, and do not pause
    #[arg(long)]
    follow_commits: bool,
    /// Print the rollout's id and do not wait
    #[arg(long = "async")]
    is_async: bool,
    #[arg(long, visible_alias = "output", value_name = "FORMAT", default_value = "text")]
    out: Out,
    #[command(flatten, next_help_heading = "Target")]
    targeting: target::Options,
    #[command(flatten, next_help_heading = "Job")]
    extras: order::Options,
    #[command(flatten, next_help_heading = "Login")]
    login: login::Options,
}

pub fn run(arguments: &Arguments, config: &Config) -> ExitCode {
    let target = arguments.targeting.read(&arguments.target, config).map_err(|problem| (problem, USAGE));
    let job = match target
        .and_then(|target| arguments.extras.job(&target, &arguments.function, &arguments.arguments, config))
    {
        Ok(job) => job,
        Err((problem, status)) => return fail(problem, status),
    };
    let keywords =
        job.keywords().with("canary", u64::from(arguments.canary)).with("batch", arguments.batch.to_string());
    let keywords = keywords.with("max_fail", &arguments.max_fail).with("wait", arguments.wait.as_secs_f64());
    let keywords = keywords.with("check", &arguments.check).with("follow_commits", arguments.follow_commits);
    let work = async {
        let proof = arguments.login.proof(config).await?;
        let started = client::call(config, &proof, "saltern.rollout", keywords).await?;
        follow(config, &proof, &started, arguments.out, arguments.is_async).await
    };
    super::block_on(work).unwrap_or_else(|problem| fail(problem, 1))
}

/// `started` is the result of the runner that has started it.
pub async fn follow(
    config: &Config,
    proof: &Proof,
    started: &Part,
    out: Out,
    is_async: bool,
) -> Result<ExitCode, String> {
    let id = sanitize(started.get().get("id").and_then(Packed::str).unwrap_or_default());
    if is_async {
        return out.print(|| format!("{id}\n"), || started).map(|()| ExitCode::SUCCESS);
    }
    match out {
        Out::Text => super::print(&format!("Started as {id}\n"))?,
        Out::Json => eprintln!("Started as {id}"),
    }
    let ending = tokio::select! {
        biased;
        Ok(()) = tokio::signal::ctrl_c() => Err("stopped following".into()),
        ending = until_over(config, proof, &id) => ending,
    };
    show_progress(None);
    let goes_on =
        |problem| format!("{problem}\nIt goes on in the daemon: master jobs show {id}, or master jobs cancel {id}");
    let (overview, result) = ending.map_err(goes_on)?;
    out.print(|| details(&overview), || &result)?;
    Ok(ExitCode::from(u8::from(overview.status != Status::Done || !overview.failed.is_empty())))
}

async fn until_over(config: &Config, proof: &Proof, id: &str) -> Result<(Overview, Part), String> {
    let mut last_heard = Instant::now();
    let mut last_reason = None;
    loop {
        // A request that the daemon has taken is never answered if it is killed then.
        let asked =
            tokio::time::timeout(PATIENCE / 4, client::call(config, proof, "saltern.job", Map::new().with("id", id)));
        match asked.await.unwrap_or_else(|_| Err("the master did not answer".into())) {
            Ok(result) => {
                let overview: Overview = decode(&result)?;
                if overview.is_over() {
                    return Ok((overview, result));
                }
                if let Some(reason) = overview.reason.as_ref().filter(|_| overview.reason != last_reason) {
                    show_progress(None);
                    let way_on = if overview.status == Status::Paused {
                        format!("; to go on: master jobs resume {id}")
                    } else {
                        String::new()
                    };
                    warn(&format!("{} ({reason}){way_on}", overview.status));
                }
                show_progress(Some(&overview));
                (last_heard, last_reason) = (Instant::now(), overview.reason);
            }
            Err(problem) if last_heard.elapsed() > PATIENCE => return Err(problem),
            Err(_) => {}
        }
        // A password is checked with each request.
        tokio::time::sleep(if matches!(proof, Proof::Password { .. }) { 5 * GLANCE } else { GLANCE }).await;
    }
}

/// On a terminal. `None` clears the line.
fn show_progress(overview: Option<&Overview>) {
    let bar = overview.map(|it| {
        let done = it.ok.len() + it.failed.len();
        let filled = BAR_WIDTH * done / (done + it.running.len() + it.waiting.len() + it.skipped.len()).max(1);
        format!("[{:<BAR_WIDTH$}] {}", "#".repeat(filled), counts(it))
    });
    let mut terminal = std::io::stderr().lock();
    if terminal.is_terminal() {
        _ = write!(terminal, "\r\x1b[K{}", bar.unwrap_or_default());
    }
}
