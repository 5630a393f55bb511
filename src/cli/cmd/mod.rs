//! `master cmd`: what `salt` does.

pub(super) mod order;
mod report;
pub(super) mod target;

use std::process::ExitCode;
use std::time::Duration;

use self::report::Report;
use self::target::Target;
use super::{USAGE, fail, print};
use crate::client::{Answer, Client, Job};
use crate::config::Config;
use crate::jobs::follow::some_of;
use crate::jobs::gather::LOOK_UP;
use crate::jobs::marks::Marks;
use crate::model::batch::{Batch, Size};
use crate::model::pack::Pack;
use crate::model::text::sanitize;
use crate::model::time::{Time, parse_span};
use crate::model::{Arena, Packed, Value};
use crate::output::{self, Format};

/// Salt's words, which scripts match.
const NO_MATCH: &str = "No minions matched the target. No command was sent, no jid was assigned.\n";
const SWITCHING_TO_BATCHES: &str = "\nNOTICE: Too many minions targeted, switching to batch execution.\n";

/// The arguments of `master cmd`.
#[derive(clap::Args)]
pub struct Arguments {
    /// A glob on minion ids, unless an option says otherwise
    #[arg(required_unless_present = "doc", default_value_if("doc", "true", "*"))]
    target: Option<String>,
    /// Such as test.ping or state.apply, or several separated by commas
    #[arg(required_unless_present_any = ["preview_target", "doc"])]
    function: Option<String>,
    /// Each is read as YAML; NAME=VALUE is a keyword argument
    #[arg(value_name = "ARGUMENT", allow_negative_numbers = true)]
    arguments: Vec<String>,
    /// Print the documentation of FUNCTION, or of all functions, as sys.doc does
    #[arg(short, long, visible_alias = "documentation")]
    doc: bool,
    /// How long to wait before asking minions whether they are still at work [default: timeout in the configuration]
    #[arg(short, long, value_name = "SECONDS")]
    timeout: Option<u32>,
    /// Print the job's id and do not wait
    #[arg(long = "async", conflicts_with_all = ["batch", "is_static"])]
    is_async: bool,
    /// Print all returns as one document, at the end
    #[arg(short = 's', long = "static")]
    is_static: bool,
    /// Run on so many minions at a time: a number or a percentage
    #[arg(short, long, alias = "batch-size", value_name = "SIZE", value_parser = Size::parse)]
    batch: Option<Size>,
    /// How long a minion's place in the batch stays empty after it has returned
    #[arg(long, value_name = "SECONDS", value_parser = seconds, default_value = "0")]
    batch_wait: Duration,
    /// Run in batches if the target matches at least so many minions [default: batch_safe_limit in the configuration]
    #[arg(long, value_name = "COUNT")]
    batch_safe_limit: Option<usize>,
    /// The size of those batches [default: batch_safe_size in the configuration, or 8]
    #[arg(long, value_name = "SIZE", value_parser = Size::parse)]
    batch_safe_size: Option<Size>,
    /// Stop a batch run at the first failure
    #[arg(long)]
    failhard: bool,
    /// Also run it on each minion that is away, if that connects within this time, such as 24h
    #[arg(long, value_name = "TIME", value_parser = parse_span, conflicts_with_all = ["batch", "is_static", "subset"])]
    queue_for: Option<Duration>,
    /// Run on so many of the minions, picked at random
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    subset: Option<u32>,
    /// List the minions that the target would match, and run nothing
    #[arg(long)]
    preview_target: bool,
    /// End with the numbers of minions that returned and failed
    #[arg(long)]
    summary: bool,
    /// Print the job's id first
    #[arg(long)]
    show_jid: bool,
    /// Print the job's id, and name minions in the summary
    #[arg(short, long)]
    verbose: bool,
    /// Count returns instead of printing them, and end with the summary
    #[arg(short, long, conflicts_with_all = ["batch", "is_static"])]
    progress: bool,
    /// Leave out minions that do not return
    #[arg(long)]
    hide_timeout: bool,
    /// Print minions that do not return [default: show_timeout in the configuration]
    #[arg(long, overrides_with = "hide_timeout")]
    show_timeout: bool,
    #[command(flatten)]
    pub(super) log: super::LogLevel,
    #[command(flatten, next_help_heading = "Target")]
    targeting: target::Options,
    #[command(flatten, next_help_heading = "Job")]
    extras: order::Options,
    #[command(flatten, next_help_heading = "Login")]
    login: super::login::Options,
    #[command(flatten, next_help_heading = "Output")]
    output: output::Options,
}

struct Run<'r> {
    arguments: &'r Arguments,
    config: &'r Config,
    client: Client<'r>,
}

pub fn run(mut arguments: Arguments, config: &Config) -> ExitCode {
    if arguments.doc {
        let topic = arguments.function.replace("sys.doc".into()).filter(|function| function != "sys.doc");
        arguments.arguments.splice(..0, topic);
    }
    let target = match arguments.targeting.read(arguments.target.as_deref().unwrap_or_default(), config) {
        Ok(target) => target,
        Err(problem) => return fail(problem, USAGE),
    };
    if arguments.preview_target {
        return preview(&target, &arguments.output, config).unwrap_or_else(|problem| fail(problem, 1));
    }
    let function = arguments.function.as_deref().unwrap_or_default();
    let job = match arguments.extras.job(&target, function, &arguments.arguments, config) {
        Ok(job) => job,
        Err((problem, status)) => return fail(problem, status),
    };
    arguments.output.filter_states_by(&arguments.arguments);
    if arguments.reaches_safe_limit(&target, config) {
        if arguments.queue_for.is_some() {
            return fail("the target reaches batch_safe_limit, and a queued job cannot be run in batches", USAGE);
        }
        arguments.batch = Some(arguments.batch_safe_size.unwrap_or(config.batch_safe_size));
        arguments.is_async = false;
        arguments.progress = false;
        if let Err(problem) = print(SWITCHING_TO_BATCHES) {
            return fail(problem, 1);
        }
    }
    super::block_on(until_interrupted(&arguments, job, config)).unwrap_or_else(|problem| fail(problem, 1))
}

impl Arguments {
    /// As in Salt, a limit below 2 is none, and `--batch` and `--static` are left as they are.
    fn reaches_safe_limit(&self, target: &Target, config: &Config) -> bool {
        let limit = self.batch_safe_limit.unwrap_or(config.batch_safe_limit);
        let is_small_subset = self.subset.is_some_and(|count| (count as usize) < limit);
        if limit < 2 || self.batch.is_some() || self.is_static || is_small_subset {
            return false;
        }
        match target.preview(config) {
            Ok(minions) => minions.len() >= limit,
            Err(problem) => {
                eprintln!("warning: cannot count the minions for batch_safe_limit, so it counts as reached: {problem}");
                true
            }
        }
    }
}

fn preview(target: &Target, output: &output::Options, config: &Config) -> Result<ExitCode, String> {
    let minions = target.preview(config)?;
    output.print(config, Arena::default().strs(minions.iter().map(|id| id.as_str())), Format::Nested)?;
    Ok(if minions.is_empty() { no_return() } else { ExitCode::SUCCESS })
}

async fn until_interrupted(arguments: &Arguments, job: Job, config: &Config) -> Result<ExitCode, String> {
    let timeout = arguments.timeout.filter(|&seconds| seconds > 0).map(|seconds| Duration::from_secs(seconds.into()));
    let proof = arguments.login.proof(config).await?;
    let timeout = timeout.unwrap_or(config.timeout);
    let mut run =
        Run { arguments, config, client: Client::connect(config, proof, timeout, !arguments.is_async).await? };
    let ending = tokio::select! {
        biased;
        Ok(()) = tokio::signal::ctrl_c() => None,
        ending = run.call(job) => Some(ending),
    };
    let jids = run.client.unfinished();
    match ending {
        Some(Err(problem)) if !jids.is_empty() => {
            Err(format!("stopped waiting for job {}: {problem}", jids.join(", ")))
        }
        Some(ending) => ending,
        None => {
            eprintln!("\nExiting gracefully on Ctrl-c");
            for jid in jids.iter() {
                eprintln!("This job's jid is: {jid}\n{LOOK_UP} {jid}");
            }
            Ok(ExitCode::FAILURE)
        }
    }
}

impl Run<'_> {
    async fn call(&mut self, mut job: Job) -> Result<ExitCode, String> {
        let arguments = self.arguments;
        let mut report = Report::new(self.arguments, self.config);
        if let Some(count) = arguments.subset {
            job = job.aimed_at(&self.subset(&job, count).await?);
        }
        if let Some(size) = arguments.batch.or(arguments.is_static.then_some(Size::Percent(100.0))) {
            return self.in_batches(&job, size, report).await;
        }
        let started = match arguments.queue_for {
            Some(span) => {
                let (started, expires) = self.client.start_queued(&job, span).await?;
                eprintln!(
                    "Queued as job {0} until {expires}; `master jobs show {0}` says who has run it.",
                    started.jid
                );
                Some(started)
            }
            None => self.client.start(&job).await?,
        };
        let Some(started) = started else {
            print(NO_MATCH)?;
            arguments.output.print(self.config, Arena::default().empty_dict().into(), Format::Nested)?;
            return Ok(no_return());
        };
        // A user who may not listen to events cannot wait for a queued job.
        if arguments.is_async || arguments.queue_for.is_some() && self.client.unfinished().is_empty() {
            return print(&format!("Executed command with job ID: {}\n", started.jid)).map(|()| ExitCode::SUCCESS);
        }
        report.begin(&started)?;
        self.client.gather(|answer| report.add(&answer)).await?;
        report.finish()
    }

    /// As in Salt, only minions that answer and have the function are picked.
    async fn subset(&mut self, job: &Job, count: u32) -> Result<Vec<String>, String> {
        let wanted: Vec<_> = self.arguments.function.iter().flat_map(|names| names.split(',')).collect();
        let mut able = Vec::new();
        self.client.start(&job.asking("sys.list_functions", Packed::EMPTY_ARRAY.packed())).await?;
        let note = |answer: Answer<'_>| {
            let has = |name: &&str| answer.result().items().any(|known| known.str() == Some(name));
            able.extend(wanted.iter().all(has).then(|| answer.id.to_owned()));
            Ok(())
        };
        self.client.gather(note).await?;
        Ok(some_of(able, count as usize))
    }

    /// The id of the ping, and the minions that answer it. The others go into the report.
    async fn roll_call(&mut self, ping: &Job, report: &mut Report<'_>) -> Result<(String, Vec<String>), String> {
        let Some(started) = self.client.start(ping).await? else { return print(NO_MATCH).map(|()| Default::default()) };
        let mut up = Vec::new();
        let is_static = self.arguments.is_static;
        let note = |answer: Answer<'_>| {
            if answer.data.is_some() {
                up.push(answer.id.to_owned());
                return Ok(());
            }
            report.count_silent(&answer);
            let line = format!("Minion {} did not respond. No job will be sent.\n", sanitize(answer.id));
            if !is_static {
                return print(&line);
            }
            eprint!("{line}");
            Ok(())
        };
        self.client.gather(note).await?;
        Ok((started.jid, up))
    }

    async fn in_batches(&mut self, job: &Job, size: Size, mut report: Report<'_>) -> Result<ExitCode, String> {
        let marked = |job: Job, id: String| match self.arguments.batch {
            Some(size) => job.marked(&Marks { batch: Some((id, size.to_string())), ..Marks::default() }),
            None => job,
        };
        let ping = marked(job.asking("test.ping", Packed::EMPTY_ARRAY.packed()), String::new());
        let (id, up) = self.roll_call(&ping, &mut report).await?;
        let job = marked(job.clone(), id);
        let mut batch = Batch::new(up, size, self.arguments.batch_wait, false);
        let fails_hard = self.arguments.failhard || self.config.display.failhard;
        let mut culprit = None;
        while !batch.is_done() {
            let next = batch.due(Time::now().seconds());
            if !next.is_empty() {
                if !self.arguments.is_static {
                    let names = Value::to_string(&Arena::default().strs(&next));
                    print(&format!("\nExecuting run on {}\n\n", sanitize(&names)))?;
                }
                let started = self.client.start(&job.aimed_at(&next)).await?;
                report.begin(&started.ok_or_else(|| format!("the keys of {} are gone", next.join(", ")))?)?;
            }
            let wake = batch.next_opening();
            let note = |answer: Answer<'_>| {
                batch.finished(answer.id, answer.code() != 0, Time::now().seconds());
                if fails_hard && self.arguments.batch.is_some() && answer.code() != 0 {
                    culprit = Some(sanitize(answer.id).into_owned());
                }
                report.add(&answer)
            };
            self.client.step(wake, note).await?;
            if let Some(id) = &culprit {
                eprintln!("ERROR: Minion {id} returned with non-zero exit code. Batch run stopped due to failhard");
                report.count_abandoned(batch.unfinished());
                break;
            }
        }
        report.finish()
    }
}

fn no_return() -> ExitCode {
    eprintln!("ERROR: No return received");
    ExitCode::from(2)
}

pub(super) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..1e9).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it must be a number of seconds")
}
