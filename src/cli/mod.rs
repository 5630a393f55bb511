//! Parses arguments, calls, and prints.

mod changes;
mod check;
mod cmd;
mod fleet;
mod function_docs;
mod git;
mod inspecting;
mod jobs;
mod key;
mod login;
mod pillar;
mod reload;
mod report;
mod rollout;
mod run;
mod secret;
mod shell_support;
mod simulate;
mod status;
mod store;
mod words;

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;

use crate::client::block_on;
use crate::config::{Config, Errors, LOG_LEVELS};
use crate::daemon::{self, Invocation, logging};
use crate::host::python::sdb;
use crate::model::budget::STACK_BYTES;
use crate::model::text::sanitize;
use crate::output::Stdout;

/// The exit status for a bad command line or configuration.
const USAGE: u8 = 2;

/// A Salt master in one binary. Without a command it runs the daemon, in the foreground.
#[derive(Parser)]
#[command(name = "master", version, propagate_version = true, args_override_self = true)]
struct Arguments {
    /// The configuration file or its directory [default: /etc/master, then /etc/salt/master]
    #[arg(short, long, visible_alias = "config-dir", value_name = "PATH", global = true)]
    config: Option<PathBuf>,
    #[command(flatten)]
    log: LogLevel,
    #[command(subcommand)]
    command: Option<Command>,
}

/// Each command takes this for itself, because `key` has another use for `-l`.
#[derive(clap::Args)]
struct LogLevel {
    /// What to log on stderr [default: log_level in the configuration]
    #[arg(short, long, value_name = "LEVEL", value_parser = LOG_LEVELS)]
    log_level: Option<String>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run a function on minions, as `salt` does
    #[command(display_name = "master")]
    Cmd(Box<cmd::Arguments>),
    /// List and change minions' keys, as `salt-key` does
    #[command(display_name = "master")]
    Key(key::Arguments),
    /// Run a function on the master, as `salt-run` does
    #[command(display_name = "master")]
    Run(run::Arguments),
    /// Show which minions' latest state runs failed, and why. Exits 1 if any did
    Report(report::Arguments),
    /// List running and recent work, and cancel, pause or retry it
    Jobs(jobs::Arguments),
    /// Run a function wave by wave, canaries first, and stop at failures. Exits 1 if it stopped or anything failed
    Rollout(Box<rollout::Arguments>),
    /// Show whether the daemon runs, how each git remote is doing, and which minions need attention
    Status(status::Arguments),
    /// Have the daemon apply a changed configuration, and wait until it has. Exits 1 if it refuses
    Reload,
    /// Render and examine pillar
    #[command(subcommand)]
    Pillar(Box<pillar::Command>),
    /// Export what a pipeline needs to test pillar without the master
    #[command(subcommand)]
    Fleet(fleet::Command),
    /// List the commits that were served, and pin one
    Git(git::Arguments),
    /// Encrypt, list and rotate the secrets in pillar
    Secret(secret::Arguments),
    /// Test the configuration, remotes, keys and every minion's pillar. Exits 1 if anything is wrong
    Check(check::Arguments),
    /// Move everything between this machine's disk and the PostgreSQL that several masters share
    #[command(subcommand)]
    Store(store::Command),
    /// Put a master under the load of a simulated fleet, and check its answers. Exits 1 if any is wrong or missing
    Simulate(simulate::Arguments),
    #[command(flatten)]
    ShellSupport(shell_support::Command),
}

/// Runs the `master` program with the process's arguments.
pub fn main() -> ExitCode {
    crate::host::init();
    let arguments = Arguments::parse_from(command_line());
    // Reading YAML and rendering go deeper than the main thread's stack allows.
    match std::thread::Builder::new().name("main".into()).stack_size(STACK_BYTES).spawn(|| run(arguments)) {
        Ok(thread) => thread.join().unwrap_or(ExitCode::FAILURE),
        Err(error) => fail(format!("cannot start a thread: {error}"), 1),
    }
}

/// Under the name of one of Salt's programs, it is that program. `salt-master` needs no command.
fn command_line() -> Vec<OsString> {
    let mut words: Vec<_> = std::env::args_os().collect();
    let command = match words.first().and_then(|program| Path::new(program).file_name()?.to_str()) {
        Some("salt") => "cmd",
        Some("salt-key") => "key",
        Some("salt-run") => "run",
        _ => return words,
    };
    words.splice(..1, ["master".into(), command.into()]);
    words
}

fn run(arguments: Arguments) -> ExitCode {
    let path = arguments.config.as_deref();
    match (&arguments.command, path) {
        (Some(Command::Check(options)), _) => return check::run(options, path),
        (Some(Command::Secret(options)), _) => return secret::run(options, path),
        (Some(Command::Pillar(command)), _) => {
            return pillar::run(
                command,
                pillar::Global { config_path: path, log_level: arguments.log.log_level.as_deref() },
            );
        }
        (Some(Command::ShellSupport(command)), _) => return shell_support::run(command),
        (Some(Command::Simulate(simulation)), None) => return simulate::run(simulation),
        (Some(Command::Simulate(_)), Some(_)) => {
            return fail("simulate reads no configuration; name a running master with --master HOST:PORT", USAGE);
        }
        _ => {}
    }
    let loaded = match arguments.command {
        None => Config::load_with(path, sdb::resolve),
        Some(Command::Cmd(_) | Command::Run(_) | Command::Jobs(_) | Command::Rollout(_)) => {
            for_command(path).or_else(|faults| despite(faults, path))
        }
        Some(_) => for_command(path),
    };
    let config = match loaded {
        Ok(config) => Arc::new(config),
        Err(faults) if matches!(arguments.command, Some(Command::Reload)) => {
            return fail(format!("{faults}\n{}", reload::KEPT), 1);
        }
        Err(faults) => return fail(faults, USAGE),
    };
    let own_level = match &arguments.command {
        Some(Command::Cmd(cmd)) => cmd.log.log_level.as_deref(),
        Some(Command::Run(run)) => run.log.log_level.as_deref(),
        _ => None,
    };
    let log_level = own_level.or(arguments.log.log_level.as_deref());
    logging::start(&config, log_level);
    match arguments.command {
        Some(Command::Fleet(command)) => fleet::run(&command, config),
        Some(Command::Git(arguments)) => git::run(&arguments, &config),
        Some(Command::Cmd(arguments)) => cmd::run(*arguments, &config),
        Some(Command::Run(arguments)) => run::run(&arguments, &config),
        Some(Command::Status(arguments)) => status::run(&arguments, &config),
        Some(Command::Report(arguments)) => report::run(&arguments, &config),
        Some(Command::Jobs(arguments)) => jobs::run(&arguments, &config),
        Some(Command::Rollout(arguments)) => rollout::run(&arguments, &config),
        Some(Command::Key(arguments)) => key::run(&arguments, &config),
        Some(Command::Store(command)) => store::run(&command, &config),
        Some(Command::Check(_) | Command::Pillar(_) | Command::Secret(_)) => {
            unreachable!("it reads the configuration itself")
        }
        Some(Command::ShellSupport(_) | Command::Simulate(_)) => unreachable!("it needs no configuration"),
        Some(Command::Reload) => reload::run(&config),
        None => {
            let invocation =
                Invocation { config_path: arguments.config.as_deref(), log_level: arguments.log.log_level.as_deref() };
            daemon::run(config, invocation).map_or_else(|problem| fail(problem, 1), |()| ExitCode::SUCCESS)
        }
    }
}

/// It asks sdb only if it must.
fn for_command(path: Option<&Path>) -> Result<Config, Errors> {
    Config::load(path).or_else(|_| Config::load_with(path, sdb::resolve))
}

/// A job must be possible while a file is broken, if only the one that mends it.
fn despite(faults: Errors, path: Option<&Path>) -> Result<Config, Errors> {
    let Some((config, faults)) = Config::load_for_client(path) else { return Err(faults) };
    for fault in faults {
        inspecting::warn(&format!("going on despite a fault in the configuration: {fault}"));
    }
    Ok(config)
}

/// Unlike `print!`, it does not panic on a closed pipe.
fn print(text: &str) -> Result<(), String> {
    let mut out = Stdout;
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).map_err(|error| format!("cannot print: {error}"))
}

fn fail(problem: impl ToString, status: u8) -> ExitCode {
    for line in problem.to_string().lines() {
        eprintln!("master: {}", sanitize(line));
    }
    ExitCode::from(status)
}
