//! `master status`.

mod minions;

use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use self::minions::Choice;
use super::inspecting::{Out, counted, labelled, print_ids, utc};
use crate::cluster::{Node, NodeFacts};
use crate::config::Config;
use crate::inspect::status::{FleetStatus, MinionLine, Status};
use crate::model::pack::Map;
use crate::model::text::sanitize;
use crate::remotes::status::RemoteLine;

/// The arguments of `master status`.
#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, visible_alias = "output", value_name = "FORMAT", default_value = "text")]
    out: Out,
    #[command(flatten)]
    choice: Choice,
    /// Print only the ids of the minions that would be listed, as -L reads them
    #[arg(long, conflicts_with = "out")]
    ids: bool,
}

pub fn run(arguments: &Arguments, config: &Config) -> ExitCode {
    let shown = Status::read(config).and_then(|mut status| {
        if status.is_disk_full {
            eprintln!("warning: the disk of {} is full, so this status may be out of date", config.cachedir.display());
        }
        status.stray_pins.iter().for_each(|pin| super::inspecting::warn(pin));
        let choice = &arguments.choice;
        if choice.is_narrow() {
            status.fleet.minions = choice.pick(std::mem::take(&mut status.fleet.minions))?;
        }
        if arguments.ids {
            return print_ids(choice.listed(&status).map(|minion| &minion.id));
        }
        let text = || if choice.is_narrow() { choice.lines(&status) } else { as_text(&status, choice) };
        arguments.out.print(text, || as_json(&status))
    });
    shown.map_or_else(|problem| super::fail(problem, 1), |()| ExitCode::SUCCESS)
}

fn as_text(status: &Status, choice: &Choice) -> String {
    let mut out = format!("The daemon is {}.\n", if status.is_running { "running" } else { "not running" });
    out += &minions::counts(&status.fleet);
    if !status.remotes.is_empty() {
        out += "\nRemotes\n";
    }
    for (place, remote) in status.remotes.iter().enumerate() {
        let commit = remote.commit.as_ref().map_or("-", |commit| &commit[..8]);
        let fetched = age(remote).map_or("never fetched".into(), |seconds| format!("fetched {} ago", span(seconds)));
        let role = remote.role;
        let reference = sanitize(&remote.reference);
        let url = sanitize(&remote.url);
        out += &format!("  {role:<10}  {commit:<8}  {fetched:<19}  {reference} {url}\n");
        out.extend(remote.error.iter().map(|error| format!("      error: {}\n", sanitize(error))));
        if !status.remotes[..place].iter().any(|other| other.url == remote.url && other.rulings == remote.rulings) {
            out += &super::git::rulings_as_text(&remote.url, &remote.rulings, "      ");
        }
    }
    out += &nodes_as_text(&status.nodes);
    if status.nodes.as_ref().is_ok_and(|nodes| nodes.len() > 1) {
        out += "\nThe minions' connections and contacts are those of this node alone.\n";
    }
    out + &choice.section(status) + &faults_as_text(&status.fleet)
}

fn nodes_as_text(nodes: &Result<Vec<Node>, String>) -> String {
    let mut out = match nodes {
        Ok(nodes) if nodes.is_empty() => return String::new(),
        Ok(_) => "\nNodes\n".to_owned(),
        Err(problem) => format!("\nNodes\n  error: {}\n", sanitize(problem)),
    };
    for node in nodes.iter().flatten() {
        let state = match (node.is_up, node.is_leader) {
            (true, true) => "up, leading".into(),
            (true, false) => "up".into(),
            (false, _) => format!("DOWN for {}", span(node.silence.as_secs())),
        };
        out += &format!("  {}  {state}\n", sanitize(&node.name));
        let facts = NodeFacts::of(node);
        if node.is_up && facts.behind_seconds > 0 {
            out += &format!("    catching up, {} behind\n", span(facts.behind_seconds));
        }
        if facts.spool_bytes > 0 {
            out += &format!("    {} MiB wait on its disk for the database\n", facts.spool_bytes.div_ceil(1 << 20));
        }
        if facts.rejected > 0 {
            let files = counted(facts.rejected, "file");
            out += &format!("    error: the database rejected records; its cachedir has {files} in saltern/rejected\n");
        }
        for remote in facts.remotes.unwrap_or_default() {
            let [role, reference, url] = [&remote.role, &remote.reference, &remote.url].map(|text| sanitize(text));
            let commit = sanitize(remote.commit.as_deref().unwrap_or("-"));
            out += &format!("    {role:<10}  {commit:<8.8}  {reference} {url}\n");
            if let Some(error) = &remote.error {
                out += &format!("        error: {}\n", sanitize(error));
            }
        }
    }
    out
}

fn node_as_json(node: &Node) -> Map {
    let map = Map::new().with("name", &node.name).with("up", node.is_up).with("leader", node.is_leader);
    let facts = NodeFacts::of(node);
    let map = map.with("silent_seconds", node.silence.as_secs()).with("version", &facts.version);
    let map = map.with("behind_seconds", facts.behind_seconds).with("spool_bytes", facts.spool_bytes as u64);
    map.with("rejected", facts.rejected as u64).with("remotes", facts.remotes.as_deref())
}

fn faults_as_text(fleet: &FleetStatus) -> String {
    let mut out = String::new();
    if !fleet.python.is_empty() {
        out += "\nPython\n";
    }
    for child in &fleet.python {
        let state =
            child.process.map_or("not running".into(), |(pid, bytes)| format!("{:>4} MiB, process {pid}", bytes >> 20));
        out +=
            &format!("  {:<20}  {state:<26}  {}\n", sanitize(&child.name), counted(child.restarts as usize, "restart"));
    }
    if !fleet.reactions.is_empty() {
        out += "\nReactions that failed at their latest event\n";
    }
    for (file, failed) in &fleet.reactions {
        out += &format!("  {}, {} ago, on '{}'\n", sanitize(file), ago(failed.time), sanitize(&failed.tag));
        out += &labelled("    error", &failed.error);
    }
    let faults = faults(fleet).into_iter().filter(|(_, count)| *count > 0);
    let faults: String = faults.map(|(name, count)| format!("  {}: {count}\n", name.replace('_', " "))).collect();
    if faults.is_empty() { out } else { out + "\nFaults since the daemon started\n" + &faults }
}

fn faults(fleet: &FleetStatus) -> [(&'static str, u64); 6] {
    [
        ("listeners_cut_off", fleet.faults.listeners_cut_off),
        ("subscribers_cut_off", fleet.faults.subscribers_cut_off),
        ("jobs_not_stored", fleet.faults.jobs_not_stored),
        ("returns_not_stored", fleet.faults.returns_not_stored),
        ("reactions_failed", fleet.faults.reactions_failed),
        ("reactions_dropped", fleet.faults.reactions_dropped),
    ]
}

fn minion_as_json(minion: &MinionLine) -> Map {
    let run = minion.seen.as_ref().and_then(|seen| seen.last_highstate.as_ref()).map(|run| {
        let map = Map::new().with("jid", &run.jid).with("time", utc(at(run.time))).with("success", run.success);
        map.with("states", run.states).with("changed", run.changed).with("failed", run.failed)
    });
    let map = Map::new().with("id", &minion.id).with("connected", minion.is_connected);
    let map = map.with("address", &minion.address).with("pillar_failed", minion.pillar_failed);
    map.with("last_contact", minion.seen.as_ref().map(|seen| utc(at(seen.last_contact)))).with("last_highstate", run)
}

fn at(unix_seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(unix_seconds)).unwrap_or(SystemTime::UNIX_EPOCH)
}

fn as_json(status: &Status) -> Map {
    let remotes = status.remotes.iter().map(|remote| {
        let map = Map::new().with("role", remote.role).with("url", &remote.url).with("name", &remote.name);
        let map = map.with("ref", &remote.reference).with("commit", &remote.commit).with("age_seconds", age(remote));
        let map =
            map.with("last_success", remote.last_success.map(utc)).with("last_attempt", remote.last_attempt.map(utc));
        super::git::with_rulings(map.with("error", &remote.error), &remote.rulings)
    });
    let keys = status.fleet.keys.iter().fold(Map::new(), |map, (state, count)| map.with(state, *count as u64));
    let faults = faults(&status.fleet).iter().fold(Map::new(), |map, (name, count)| map.with(name, count));
    let minions: Vec<_> = status.fleet.minions.iter().map(minion_as_json).collect();
    let map = Map::new().with("running", status.is_running).with("remotes", &remotes.collect::<Vec<_>>()[..]);
    let reactions = status.fleet.reactions.iter().map(|(file, failed)| {
        let map = Map::new().with("sls", file).with("tag", &failed.tag);
        map.with("time", utc(at(failed.time))).with("error", &failed.error)
    });
    let map = map.with("keys", keys).with("minions", &minions[..]).with("faults", faults);
    let python = status.fleet.python.iter().map(|child| {
        let (pid, bytes) = child.process.unzip();
        let map = Map::new().with("name", &child.name).with("pid", pid.map(u64::from));
        map.with("memory_bytes", bytes).with("restarts", child.restarts)
    });
    let map = map.with("python", &python.collect::<Vec<_>>()[..]);
    let nodes: Vec<_> = status.nodes.iter().flatten().map(node_as_json).collect();
    let map = map.with("nodes", &nodes[..]).with("store_error", status.nodes.as_ref().err());
    map.with("failed_reactions", &reactions.collect::<Vec<_>>()[..])
}

fn age(remote: &RemoteLine) -> Option<u64> {
    remote.last_success.map(|time| SystemTime::now().duration_since(time).unwrap_or_default().as_secs())
}

fn ago(unix_seconds: u64) -> String {
    span(at(unix_seconds).elapsed().unwrap_or_default().as_secs())
}

fn span(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds} s"),
        120..7200 => format!("{} min", seconds / 60),
        7200..172_800 => format!("{} h", seconds / 3600),
        _ => format!("{} days", seconds / 86_400),
    }
}
