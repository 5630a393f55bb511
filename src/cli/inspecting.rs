//! What the commands that print reports have in common: their options, and how they print.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use chrono::{DateTime, Local, Utc};

use crate::client::{self, Proof};
use crate::config::{Config, Diagnostic, Location};
use crate::document::{Part, find};
use crate::host::user::User;
use crate::inspect::check::Finding;
use crate::inspect::{Given, Inspector};
use crate::model::PackedBuf;
use crate::model::budget::Budget;
use crate::model::pack::{Map, Pack};
use crate::model::text::{sanitize, suggestion, without_bom};
use crate::model::time::Time;
use crate::model::{Arena, MinionId, Packed, SaltEnv, Value, json};
use crate::output;
use crate::pillar::records::Minion;
use crate::sls::ReadingRunners;
use crate::store::disk;
use crate::store::pillar_errors::Report;
use crate::yaml::{self, Dialect};

const MOST_GRAINS_BYTES: u64 = 16 << 20;
const MOST_NAMES_SHOWN: usize = 8;

/// The flags that stand in for what a minion would send.
#[derive(clap::Args, Default)]
pub struct AsMinion {
    /// Grains as JSON or YAML [default: those that the minion last sent]
    #[arg(long, value_name = "FILE")]
    grains: Option<PathBuf>,
    /// [default: the one that the minion usually sends]
    #[arg(long, value_name = "ENV", value_parser = SaltEnv::new)]
    pillarenv: Option<SaltEnv>,
    /// [default: the one that the minion usually sends]
    #[arg(long, value_name = "ENV", value_parser = SaltEnv::new)]
    saltenv: Option<SaltEnv>,
}

/// The flags of the commands that print a report.
#[derive(clap::Args)]
pub struct Reporting {
    #[command(flatten)]
    pub minion: AsMinion,
    #[arg(long, visible_alias = "output", value_name = "FORMAT", default_value = "text")]
    pub out: Out,
    /// Do not mask decrypted values
    #[arg(long)]
    pub show_secrets: bool,
}

/// The format of a report.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Out {
    Text,
    Json,
}

impl AsMinion {
    pub fn given(&self) -> Result<Given, Diagnostic> {
        let text = |env: &Option<SaltEnv>| env.as_ref().map(SaltEnv::to_string);
        let grains = self.grains.as_deref().map(read_grains).transpose()?;
        Ok(Given { grains, saltenv: text(&self.saltenv), pillarenv: text(&self.pillarenv), target: None })
    }
}

/// Run by root it becomes `user`, to render with the daemon's rights and leave mirrors that the daemon can use.
pub fn inspector(config: Arc<Config>, given: Given, show_secrets: bool) -> Result<Inspector, Diagnostic> {
    if rustix::process::geteuid().is_root() {
        match User::to_become(&config.user) {
            Ok(user) => _ = user.as_ref().map(User::assume).transpose()?,
            Err(problem) => warn(&format!("{problem}; going on as root")),
        }
    }
    let inspector = Inspector::new(config.clone(), given, show_secrets)?;
    _ = inspector.evaluator.reading_runners.set(runners_of_daemon(config));
    Ok(inspector)
}

impl Out {
    pub fn print<P: Pack>(self, as_text: impl FnOnce() -> String, as_json: impl FnOnce() -> P) -> Result<(), String> {
        let packed = match self {
            Out::Text => return super::print(&as_text()),
            Out::Json => as_json().packed(),
        };
        let document = Packed::parse(&packed).map_err(|error| error.to_string())?;
        super::print(&output::json(document.to_value(&Arena::default()), None)?)
    }
}

/// A template that calls one needs the daemon to be running.
fn runners_of_daemon(config: Arc<Config>) -> ReadingRunners {
    Arc::new(move |name, positional, named| {
        let proof = Proof::at_hand(&config);
        let call = client::run_runner(&config, &proof, name, positional.raw(), named.raw(), None, true);
        let ending =
            client::block_on(call).map_err(|problem| format!("the runner {name} needs the daemon: {problem}"))?;
        let [result, retcode] = ["return", "retcode"].map(|field| find(&ending, field));
        let result = result.ok_or("the daemon gave no result")?.load()?;
        match result.get().str() {
            Some(problem) if retcode.is_some() => Err(problem.into()),
            _ => Ok(PackedBuf::of(&result)),
        }
    })
}

fn read_grains(path: &Path) -> Result<Vec<u8>, Diagnostic> {
    let name = path.display();
    let bytes = disk::read_any(path, MOST_GRAINS_BYTES).map_err(|error| error.to_string())?;
    let text = str::from_utf8(&bytes).map(without_bom).map_err(|_| format!("{name} is not UTF-8; save it as UTF-8"))?;
    let arena = Arena::default();
    let budget = Budget { memory_bytes: 256 << 20, ..Budget::UNLIMITED };
    let read = || {
        let grains =
            json::parse(&arena, text).or_else(|_| yaml::load(&arena, text, Dialect::Plain)).map_err(|error| {
                let line = text.bytes().take(error.offset).filter(|&byte| byte == b'\n').count() + 1;
                Diagnostic::error(error.problem).at(&Location { path: name.to_string(), line: line.try_into().ok() })
            })?;
        let problem =
            || Diagnostic::error(format!("{name} must map grains to values, but holds a {}", grains.type_name()));
        grains.as_dict().map(|_| grains.packed()).ok_or_else(problem)
    };
    budget.run(read).map_err(|abort| format!("{name}: {abort}"))?
}

pub fn minion(inspector: &Inspector, id: &MinionId) -> Result<Minion, String> {
    let minion = inspector.minion(id)?;
    if minion.grains.is_none() {
        let near = suggestion(id.as_str(), inspector.accepted().unwrap_or_default().iter().map(MinionId::as_str));
        warn(&format!("no grains are cached for '{id}', so it has only its id; --grains gives it others{near}"));
    }
    Ok(minion)
}

pub fn warn(message: &str) {
    let lines: Vec<_> = message.split('\n').map(sanitize).collect();
    // With stderr closed there is nowhere to say so.
    _ = writeln!(std::io::stderr(), "warning: {}", lines.join("\n    "));
}

pub fn show_progress(done: usize, all: usize) {
    progress_of("Rendered", "minions")(done, all);
}

/// Shows such as `Read 3 of 40 files` on a terminal, until all are done.
pub fn progress_of(verb: &'static str, things: &'static str) -> impl Fn(usize, usize) + Sync {
    move |done, all| {
        let mut terminal = std::io::stderr().lock();
        if terminal.is_terminal() {
            _ = if done < all {
                write!(terminal, "\r{verb} {done} of {all} {things}")
            } else {
                write!(terminal, "\r\x1b[K")
            };
        }
    }
}

pub fn findings_as_json(found: &[Finding]) -> Vec<Map> {
    found.iter().map(|finding| with_minions(&finding.report, &finding.minions).with("area", finding.area)).collect()
}

pub fn labelled(label: &str, report: &Report) -> String {
    format!("{label}: {}\n", report.to_string().replace('\n', "\n    "))
}

/// Such as `3 minions: a, b, c`.
pub fn naming(ids: &[MinionId]) -> String {
    format!("{}: {}", counted(ids.len(), "minion"), first_of(ids, MOST_NAMES_SHOWN))
}

/// Such as `a, b and 3 more`.
pub fn first_of(ids: &[impl ToString], most: usize) -> String {
    let shown = Vec::from_iter(ids.iter().take(most).map(ToString::to_string)).join(", ");
    let more = if ids.len() > most { format!(" and {} more", with_commas(ids.len() - most)) } else { String::new() };
    format!("{}{more}", sanitize(&shown))
}

/// As `-L` reads it.
pub fn print_ids(ids: impl IntoIterator<Item = impl ToString>) -> Result<(), String> {
    let ids = std::collections::BTreeSet::from_iter(ids.into_iter().map(|id| id.to_string()));
    super::print(&format!("{}\n", sanitize(&Vec::from_iter(ids).join(","))))
}

/// Such as `1,961`.
pub fn with_commas(number: usize) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", with_commas(number / 1000), number % 1000) }
}

/// In local time, and with the day unless that is today.
pub fn clock_time(time: Time) -> String {
    let local = time.utc().with_timezone(&Local);
    local.format(if local.date_naive() == Local::now().date_naive() { "%H:%M" } else { "%b %-d %H:%M" }).to_string()
}

/// One of our own records, as a runner has given it.
pub fn decode<T: serde::de::DeserializeOwned>(result: &Part) -> Result<T, String> {
    rmp_serde::from_slice(result.raw()).map_err(|error| format!("the master's reply is unreadable: {error}"))
}

pub fn utc(time: impl Into<DateTime<Utc>>) -> String {
    time.into().format("%Y-%m-%dT%H:%M:%SZ").to_string()
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A value on one line, as JSON.
pub fn one_line(value: Value<'_>) -> String {
    let text = json::dump(value, json::Style { lenient: true, ..json::Style::default() });
    sanitize(&text.unwrap_or_else(|_| format!("{value:?}"))).into_owned()
}

/// A report's fields, and the minions that it is about.
pub fn with_minions(report: &Report, ids: &[MinionId]) -> Map {
    Map::new().with_fields(report).with("minions", ids)
}
