//! `master git ...`: the commits that were served, and pins.

use std::process::ExitCode;
use std::time::SystemTime;

use super::inspecting::{Out, utc, warn};
use crate::client;
use crate::config::Config;
use crate::config::git::Remote;
use crate::document::find;
use crate::model::pack::{Map, Verbatim};
use crate::model::text::sanitize;
use crate::model::{Packed, PackedBuf};
use crate::remotes::pins::{self, describe_hold, describe_pin};
use crate::source::git::{Mirrors, Rulings, Served, without_remote};

/// The arguments of `master git`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// A remote's name, its URL or a part of that, its branch, or 'BRANCH URL'
    #[arg(long, global = true)]
    remote: Option<String>,
    #[arg(long, visible_alias = "output", value_name = "FORMAT", default_value = "text", global = true)]
    out: Out,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the commits that were served, newest first
    Log {
        /// At most so many for each remote [default: 20, and all in JSON]
        #[arg(short = 'n', long, value_name = "COUNT")]
        max_count: Option<usize>,
    },
    /// Serve a commit from now on, whatever is pushed
    Pin {
        /// An id, or a revision such as master~1
        commit: String,
        /// The branch or tag to pin [default: the one that the commit is of]
        #[arg(long)]
        branch: Option<String>,
        #[command(flatten, next_help_heading = "Login")]
        login: super::login::Options,
    },
    /// Serve the newest commits again
    Unpin {
        /// End only the pin of this branch or tag
        #[arg(long)]
        branch: Option<String>,
        #[command(flatten, next_help_heading = "Login")]
        login: super::login::Options,
    },
}

/// One remote in the log.
struct Log {
    remote: Remote,
    rulings: Rulings,
    /// Newest first, each with the first line of its message and whether it is in service.
    lines: Vec<(Served, Option<String>, bool)>,
}

const USUAL_COUNT: usize = 20;

pub fn run(arguments: &Arguments, config: &Config) -> ExitCode {
    let Arguments { command, remote, out } = arguments;
    let options = |branch: &Option<String>| {
        Map::new().with("remote", remote).with("branch", branch.as_deref().map(|name| as_remote_has_it(config, name)))
    };
    let outcome = match command {
        Command::Log { max_count } => {
            let count = max_count.unwrap_or(if *out == Out::Text { USUAL_COUNT } else { usize::MAX });
            logs(config, remote.as_deref(), count).and_then(|logs| {
                let as_json = || Map::new().with("remotes", &Vec::from_iter(logs.iter().map(log_as_json))[..]);
                out.print(|| Vec::from_iter(logs.iter().map(log_as_text)).join("\n"), as_json)
            })
        }
        Command::Pin { commit, branch, login } => {
            call(config, login, "saltern.pin", options(branch).with("commit", commit)).and_then(|pin| {
                let as_text = || format!("Serving {} until `master git unpin`.\n", in_words(pin.get()));
                out.print(as_text, || Map::new().with("pinned", Verbatim(pin.get().raw())))
            })
        }
        Command::Unpin { branch, login } => call(config, login, "saltern.unpin", options(branch)).and_then(|ended| {
            let lines: String = ended.get().items().map(|pin| format!("Unpinned {}.\n", in_words(pin))).collect();
            let as_text = || if lines.is_empty() { "Nothing was pinned.\n".into() } else { lines };
            out.print(as_text, || Map::new().with("unpinned", Verbatim(ended.get().raw())))
        }),
    };
    outcome.map_or_else(|problem| super::fail(problem, 1), |()| ExitCode::SUCCESS)
}

/// `origin/dev` is `dev`, unless a branch has just that name.
fn as_remote_has_it<'n>(config: &Config, name: &'n str) -> &'n str {
    let has_it = |mirrors: Mirrors| {
        config.git_remotes().iter().any(|remote| mirrors.view(remote).is_ok_and(|view| view.commit(name).is_some()))
    };
    if without_remote(name) == name || Mirrors::new(config).is_ok_and(has_it) { name } else { without_remote(name) }
}

fn call(config: &Config, login: &super::login::Options, runner: &str, keywords: Map) -> Result<PackedBuf, String> {
    let ending = client::block_on(async {
        let proof = login.proof(config).await?;
        client::run_runner(config, &proof, runner, Packed::EMPTY_ARRAY.raw(), &keywords.finish(), None, true).await
    })?;
    let result = find(&ending, "return").ok_or("the daemon gave no result")?.load()?;
    match result.get().str() {
        Some(problem) => Err(problem.trim_start_matches(&format!("Exception occurred in runner {runner}: ")).into()),
        None => Ok(PackedBuf::of(&result)),
    }
}

fn in_words(pin: Packed<'_>) -> String {
    let [commit, reference, url] =
        ["commit", "reference", "url"].map(|name| pin.get(name).and_then(Packed::str).unwrap_or_default());
    sanitize(&format!("{commit:.8} as {reference} of {url}")).into_owned()
}

fn logs(config: &Config, chosen: Option<&str>, count: usize) -> Result<Vec<Log>, String> {
    let mirrors = Mirrors::new(config)?;
    mirrors.stray_pins().iter().for_each(|stray| warn(stray));
    let mut logs: Vec<Log> = Vec::new();
    for remote in pins::branches(config, chosen)?.iter().map(|branch| branch.remote) {
        let view = mirrors.view(remote).ok();
        let mut lines: Vec<(Served, _, _)> = Vec::new();
        for line in mirrors.journal(remote).into_iter().rev().take(count) {
            let summary = view.as_ref().and_then(|view| view.summary_of(view.find(&line.commit)?));
            let served = view.as_ref().and_then(|view| view.commit(&line.reference));
            let is_last = lines.iter().all(|(later, ..)| later.reference != line.reference);
            let is_served = is_last && served.is_some_and(|commit| commit.to_string() == line.commit);
            lines.push((line, summary, is_served));
        }
        // Other settings give a repository a second mirror. That of git_pillar comes first, and has the gate's verdict.
        let Some(log) = logs.iter_mut().find(|log| log.remote.to_string() == remote.to_string()) else {
            logs.push(Log { remote: remote.clone(), rulings: mirrors.rulings(remote), lines });
            continue;
        };
        let is_same = |one: &Served, other: &Served| {
            (&one.reference, &one.commit, &one.reason) == (&other.reference, &other.commit, &other.reason)
        };
        lines.retain(|(line, ..)| !log.lines.iter().any(|(known, ..)| is_same(known, line)));
        log.lines.extend(lines);
        log.lines.sort_by_key(|(line, ..)| std::cmp::Reverse(line.time));
        log.lines.truncate(count);
    }
    Ok(logs)
}

fn log_as_text(Log { remote, rulings, lines }: &Log) -> String {
    let mut out = format!("{}\n", sanitize(&remote.to_string())) + &rulings_as_text(&remote.to_string(), rulings, "  ");
    let width = lines.iter().map(|(line, ..)| line.reference.chars().count()).max().unwrap_or_default();
    for (Served { time, commit, reference, reason }, summary, is_served) in lines {
        let reason = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
        let mark = if *is_served { '*' } else { ' ' };
        let summary = summary.as_deref().unwrap_or("[no longer in the mirror]");
        out += &sanitize(&format!("{mark} {}  {commit:.8}  {reference:width$}  {summary}{reason}", utc(*time)));
        out.push('\n');
    }
    if lines.is_empty() { out + "  Nothing has been served yet.\n" } else { out }
}

/// A line for each pin, and some for each commit that is held back.
pub fn rulings_as_text(url: &str, rulings: &Rulings, indent: &str) -> String {
    let pins = rulings.pins.iter().map(|pin| format!("PINNED: {}", describe_pin(pin)));
    let held = rulings.held().map(|(name, held)| format!("HELD: {}", describe_hold(url, name, held)));
    let indented = |text: String| Vec::from_iter(text.lines().map(sanitize)).join(&format!("\n{indent}    "));
    pins.chain(held).map(|text| format!("{indent}{}\n", indented(text))).collect()
}

/// Adds the lists `pins` and `held`.
pub fn with_rulings(map: Map, rulings: &Rulings) -> Map {
    let time =
        |seconds: i64| utc(chrono::DateTime::from_timestamp(seconds, 0).map_or(SystemTime::UNIX_EPOCH, Into::into));
    let pins = rulings.pins.iter().map(|pin| {
        Map::new()
            .with("ref", &pin.reference)
            .with("commit", &pin.commit)
            .with("user", &pin.user)
            .with("time", time(pin.time))
    });
    let held = rulings.held().map(|(name, held)| {
        let map = Map::new().with("ref", name).with("commit", &held.commit).with("time", time(held.time));
        map.with("failing", held.failing).with("rendered", held.rendered).with("errors", &held.errors[..])
    });
    map.with("pins", &Vec::from_iter(pins)[..]).with("held", &Vec::from_iter(held)[..])
}

fn log_as_json(Log { remote, rulings, lines }: &Log) -> Map {
    let lines = lines.iter().map(|(line, summary, is_served)| {
        let map = Map::new().with("commit", &line.commit).with("ref", &line.reference).with("time", utc(line.time));
        let reason = Some(&line.reason).filter(|reason| !reason.is_empty());
        map.with("summary", summary).with("reason", reason).with("served", *is_served)
    });
    let map = Map::new().with("url", remote.to_string()).with("name", &remote.name);
    with_rulings(map, rulings).with("commits", &Vec::from_iter(lines)[..])
}
