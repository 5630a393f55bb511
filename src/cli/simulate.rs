//! `master simulate`.

use std::io::{IsTerminal, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use tokio::signal::unix::{SignalKind, signal};

use super::inspecting::{Out, counted};
use super::{block_on, fail};
use crate::model::Value;
use crate::model::pack::Map;
use crate::model::text::sanitize;
use crate::simulator;
use crate::simulator::{News, Plan, Stage};

const REDRAW: Duration = Duration::from_millis(100);
const KB: usize = 1000;
const HEADING: &str =
    "stage             served  seconds  sign-ins  time-outs  ping p99 ms  master CPU s     MB  peak MB  disk MB\n";

/// The arguments of `master simulate`.
#[derive(clap::Args)]
pub struct Arguments {
    /// The size of the fleet; each minion holds two connections
    #[arg(long, value_name = "COUNT", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    minions: u32,
    /// Use the master with this request port, such as salt.example.net:4506, and start none
    #[arg(long, value_name = "HOST[:PORT]", value_parser = address, conflicts_with_all = ["sls", "pillar_kb", "no_restarts"])]
    master: Option<SocketAddr>,
    /// Small templates in each minion's pillar
    #[arg(long, value_name = "COUNT", default_value_t = 12, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    sls: u32,
    /// Further pillar for each minion: half plain YAML, half from a loop in Jinja
    #[arg(long, value_name = "KB", default_value_t = 100, value_parser = clap::value_parser!(u32).range(0..=10_000))]
    pillar_kb: u32,
    /// The size of each minion's grains
    #[arg(long, value_name = "KB", default_value_t = 30, value_parser = clap::value_parser!(u32).range(3..=1000))]
    grains_kb: u32,
    /// The size of each minion's return of a highstate; the default is that of 750 states
    #[arg(long, value_name = "KB", default_value_t = 245, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    return_kb: u32,
    /// Leave out the two restarts of the master
    #[arg(long)]
    no_restarts: bool,
    /// Stay connected for this long at the end, answering test.ping and state.apply
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    idle: u32,
    /// Give up on a stage in which no minion has got further for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 120, value_parser = clap::value_parser!(u32).range(1..))]
    patience: u32,
    #[arg(long, visible_alias = "output", value_name = "FORMAT", default_value = "text")]
    out: Out,
}

/// Progress goes to stderr: redrawn in place on a terminal, and else one line for each stage.
struct Teller {
    is_terminal: bool,
    drawn: Instant,
    stages: Vec<Stage>,
}

pub fn run(arguments: &Arguments) -> ExitCode {
    let plan = Plan {
        minions: arguments.minions as usize,
        sls_files: arguments.sls as usize,
        grains_bytes: arguments.grains_kb as usize * KB,
        pillar_bytes: arguments.pillar_kb as usize * KB,
        return_bytes: arguments.return_kb as usize * KB,
        master: arguments.master,
        restarts: !arguments.no_restarts,
        linger: Duration::from_secs(arguments.idle.into()),
        time_limit: Duration::from_secs(arguments.patience.into()),
    };
    let mut teller = Teller { is_terminal: std::io::stderr().is_terminal(), drawn: Instant::now(), stages: Vec::new() };
    let outcome = block_on(async {
        let catch = |kind| signal(kind).map_err(|error| format!("cannot catch signals: {error}"));
        let mut interrupt = catch(SignalKind::interrupt())?;
        let mut terminate = catch(SignalKind::terminate())?;
        let mut tell = |news: News<'_>| teller.tell(news);
        tokio::select! {
            outcome = simulator::run(&plan, &mut tell) => outcome,
            _ = interrupt.recv() => Err("interrupted".into()),
            _ = terminate.recv() => Err("terminated".into()),
        }
    });
    teller.say("");
    let stages = teller.stages;
    let has_passed = outcome.is_ok() && stages.iter().all(Stage::has_passed);
    let json = || {
        let stages: Vec<_> = stages.iter().map(as_json).collect();
        Map::new().with("ok", has_passed).with("minions", plan.minions as u64).with("stages", &stages[..])
    };
    match arguments.out.print(|| as_text(&stages, plan.minions, has_passed), json).and(outcome) {
        Ok(()) => ExitCode::from(u8::from(!has_passed)),
        Err(problem) => fail(problem, 1),
    }
}

impl Teller {
    fn tell(&mut self, news: News<'_>) {
        match news {
            News::Progress { doing, done, all } if self.is_terminal && self.drawn.elapsed() >= REDRAW => {
                self.drawn = Instant::now();
                self.say(&format!("{doing}: {done} of {all}"));
            }
            News::Progress { .. } => {}
            News::Visiting(glob) => self.say(&format!("Afterwards, remove the keys: master key -y -d '{glob}'\n")),
            News::Pending(glob) => self.say(&format!("The keys are pending; accept them: master key -y -a '{glob}'\n")),
            News::Ended(stage) => {
                if !self.is_terminal && stage.expected > 0 {
                    self.say(&format!("{}: {} of {}\n", stage.name, stage.counts.served, stage.expected));
                }
                self.stages.push(stage);
            }
        }
    }

    fn say(&self, text: &str) {
        _ = write!(std::io::stderr(), "{}{text}", if self.is_terminal { "\r\x1b[K" } else { "" });
    }
}

fn as_text(stages: &[Stage], minions: usize, has_passed: bool) -> String {
    let mut table = String::from(if stages.is_empty() { "" } else { HEADING });
    let mut notes = String::new();
    for stage in stages {
        let shown = |figure: Option<f64>| figure.map_or("-".into(), |figure| format!("{figure:.1}"));
        let name = stage.name;
        let counts = &stage.counts;
        let seconds = stage.time.as_secs_f64();
        let ping = shown(stage.ping_p99().map(|time| time.as_secs_f64() * 1e3));
        let cpu = shown(stage.usage.map(|usage| usage.cpu.as_secs_f64()));
        let megabytes =
            stage.usage.map(|usage| [usage.resident_bytes, usage.peak_bytes].map(|bytes| bytes as f64 / 1e6));
        let [now, peak] = [0, 1].map(|index| shown(megabytes.map(|both| both[index])));
        let disk = shown(stage.disk_bytes.map(|bytes| bytes as f64 / 1e6));
        table += &format!("{name:<16}{:>8}{seconds:>9.2}{:>10}{:>11}", counts.served, counts.sign_ins, counts.timeouts);
        table += &format!("{ping:>13}{cpu:>14}{now:>7}{peak:>9}{disk:>9}\n");
        let unserved = stage.expected.saturating_sub(counts.served);
        for (count, what) in [(unserved, "minion"), (stage.events_lost, "event")] {
            notes.extend((count > 0).then(|| format!("{name}: {} missing\n", counted(count, what))));
        }
        notes
            .extend(counts.faults.iter().map(|(cause, count)| format!("{name}: {count} times: {}\n", sanitize(cause))));
    }
    let verdict = has_passed.then(|| format!("{} served, and every answer was right.\n", counted(minions, "minion")));
    table + &notes + &verdict.unwrap_or_default()
}

fn as_json(stage: &Stage) -> Map {
    let counts = &stage.counts;
    let seconds = |time: Duration| Value::Float(time.as_secs_f64());
    let numbers = [
        ("expected", stage.expected),
        ("served", counts.served),
        ("sign_ins", counts.sign_ins),
        ("timeouts", counts.timeouts),
        ("events", counts.events),
        ("events_lost", stage.events_lost),
        ("pings", counts.pings.len()),
    ];
    let map = Map::new().with("name", stage.name).with("ok", stage.has_passed()).with("seconds", seconds(stage.time));
    numbers
        .into_iter()
        .fold(map, |map, (name, number)| map.with(name, number as u64))
        .with("ping_p99_seconds", stage.ping_p99().map(seconds))
        .with("publish_seconds", stage.publishing.map(seconds))
        .with("master_cpu_seconds", stage.usage.map(|usage| seconds(usage.cpu)))
        .with("master_bytes", stage.usage.map(|usage| usage.resident_bytes))
        .with("master_peak_bytes", stage.usage.map(|usage| usage.peak_bytes))
        .with("master_disk_bytes", stage.disk_bytes)
        .with("faults", counts.faults.iter().fold(Map::new(), |map, (cause, count)| map.with(cause, *count as u64)))
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text.to_socket_addrs().or_else(|_| (text, 4506).to_socket_addrs());
    found.map_err(|error| error.to_string())?.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "it has no address".into())
}
