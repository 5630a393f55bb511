//! `master status`.

use std::process::ExitCode;
use std::time::SystemTime;

use super::inspecting::{Out, utc};
use crate::config::Config;
use crate::model::pack::Map;
use crate::model::text::harmless;
use crate::services::status::{RemoteLine, Status};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, visible_alias = "output", value_name = "FORMAT", default_value = "text")]
    out: Out,
}

pub fn run(arguments: &Arguments, config: &Config) -> ExitCode {
    let shown = Status::read(config).and_then(|status| arguments.out.print(|| as_text(&status), || as_json(&status)));
    shown.map_or_else(|problem| super::fail(problem, 1), |()| ExitCode::SUCCESS)
}

fn as_text(status: &Status) -> String {
    let mut out = format!("The daemon is {}.\n", if status.is_running { "running" } else { "not running" });
    if !status.remotes.is_empty() {
        out += "\nRemotes\n";
    }
    for remote in &status.remotes {
        let commit = remote.commit.as_ref().map_or("-", |commit| &commit[..8]);
        let fetched = age(remote).map_or("never fetched".into(), |seconds| format!("fetched {} ago", span(seconds)));
        let (role, reference, url) = (remote.role, harmless(&remote.reference), harmless(&remote.url));
        out += &format!("  {role:<10}  {commit:<8}  {fetched:<19}  {reference} {url}\n");
        out.extend(remote.error.iter().map(|error| format!("      error: {}\n", harmless(error))));
    }
    out
}

fn as_json(status: &Status) -> Map {
    let remotes = status.remotes.iter().map(|remote| {
        let map = Map::new().with("role", remote.role).with("url", &remote.url).with("name", &remote.name);
        let map = map.with("ref", &remote.reference).with("commit", &remote.commit).with("age_seconds", age(remote));
        let map =
            map.with("last_success", remote.last_success.map(utc)).with("last_attempt", remote.last_attempt.map(utc));
        map.with("error", &remote.error)
    });
    Map::new().with("running", status.is_running).with("remotes", &remotes.collect::<Vec<_>>()[..])
}

fn age(remote: &RemoteLine) -> Option<u64> {
    remote.last_success.map(|time| SystemTime::now().duration_since(time).unwrap_or_default().as_secs())
}

fn span(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds} s"),
        120..7200 => format!("{} min", seconds / 60),
        7200..172_800 => format!("{} h", seconds / 3600),
        _ => format!("{} days", seconds / 86_400),
    }
}
