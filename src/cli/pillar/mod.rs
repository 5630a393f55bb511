//! `master pillar ...`: renders without the daemon, by the path that minions' requests take.

mod basis;
mod diff;
mod errors;
mod explain;
mod lint;
mod outdated;
mod review;

use std::io::Write;
use std::process::ExitCode;

pub use self::basis::Global;
use self::basis::{Basis, Manner};
use self::review::Reviewing;
use super::inspecting::{AsMinion, Reporting, labelled, minion, warn};
use crate::inspect::{Inspector, Proposal};
use crate::model::{Arena, MinionId};
use crate::output::{self, Format};

/// The subcommands of `master pillar`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the pillar that a minion would get, secrets included. Exits 1 if it has _errors
    Render {
        #[arg(value_parser = MinionId::new)]
        id: MinionId,
        #[command(flatten)]
        version: Version,
        #[command(flatten)]
        minion: AsMinion,
        #[command(flatten)]
        output: output::Options,
    },
    /// List the minions that were sent a failed pillar. Exits 1 if there are any
    Errors {
        #[arg(value_parser = MinionId::new)]
        id: Option<MinionId>,
        #[command(flatten)]
        options: Reporting,
    },
    /// Show who sets a key, which targets match a minion, and which files are read
    Explain {
        #[arg(value_parser = MinionId::new)]
        id: MinionId,
        /// Such as users:alice:shell
        key: Option<String>,
        #[command(flatten)]
        version: Version,
        #[command(flatten)]
        options: Reporting,
    },
    /// Show what a commit or a working copy would change. Exits 0 for nothing, 1 for changes, 2 for trouble
    Diff {
        /// A branch, a tag or a commit, as git writes them: main~1, origin/topic
        #[arg(value_name = "REF", required_unless_present_any = ["dir", "fleet"])]
        reference: Option<String>,
        /// Compare with this revision [default: what is served, and HEAD with --fleet]
        #[arg(long, value_name = "REF")]
        base: Option<String>,
        #[command(flatten)]
        basis: Basis,
        #[command(flatten)]
        options: Reviewing,
    },
    /// Examine every file, also those that no minion reaches yet. Exits 1 for a fault that a top file can lead to
    Lint {
        #[command(flatten)]
        version: Version,
        #[command(flatten)]
        options: Reviewing,
    },
    /// List the minions that hold another pillar than they would get now. Exits 1 if any is left
    Outdated(outdated::Arguments),
}

/// The flags that choose which version of the tree is read.
#[derive(clap::Args)]
pub struct Version {
    /// Read this branch, tag or commit: of the remote, or with --dir or --fleet of the working copy's repository
    #[arg(long = "ref", value_name = "REF")]
    reference: Option<String>,
    #[command(flatten)]
    basis: Basis,
}

impl Version {
    fn proposal(&self) -> Proposal<'_> {
        self.basis.proposal(self.reference.as_deref())
    }
}

pub fn run(command: &Command, global: Global<'_>) -> ExitCode {
    let reporting = |basis: &Basis, options: &Reporting| {
        basis.open(global, &options.minion, Manner { show_secrets: options.show_secrets, ..Manner::default() })
    };
    let reviewing = |basis: &Basis, options: &Reviewing, is_lint| {
        let manner = Manner { show_secrets: options.show_secrets, target: options.target.clone(), is_lint };
        basis.open(global, &options.minion, manner)
    };
    let status = || match command {
        Command::Render { id, version, minion, output } => {
            render(&version.basis.open(global, minion, Manner::default())?.inspector, id, version.proposal(), output)
        }
        Command::Errors { id, options } => {
            errors::run(&reporting(&Basis::default(), options)?.inspector, id.as_ref(), options.out)
        }
        Command::Explain { id, key, version, options } => explain::run(
            &reporting(&version.basis, options)?.inspector,
            id,
            key.as_deref(),
            version.proposal(),
            options.out,
        ),
        Command::Diff { reference, base, basis, options } => {
            let base = base.as_deref().or(basis.fleet.as_ref().map(|_| "HEAD"));
            diff::run(&reviewing(basis, options, false)?.inspector, basis.proposal(reference.as_deref()), base, options)
        }
        Command::Lint { version, options } => {
            lint::run(&reviewing(&version.basis, options, true)?.inspector, version.proposal(), options)
        }
        Command::Outdated(arguments) => {
            let manner = Manner { target: arguments.target.clone(), ..Manner::default() };
            outdated::run(&Basis::default().open(global, &AsMinion::default(), manner)?.inspector, arguments)
        }
    };
    status().map_or_else(|problem| super::fail(problem, super::USAGE), ExitCode::from)
}

fn render(
    inspector: &Inspector,
    id: &MinionId,
    proposal: Proposal<'_>,
    output: &output::Options,
) -> Result<u8, String> {
    let minion = minion(inspector, id)?;
    let arena = Arena::default();
    let request = minion.request();
    let render_options = inspector.render_options(proposal, warn)?;
    let rendered = inspector.evaluator.render(&arena, &request, &render_options);
    let pillar = rendered.pillar(&arena);
    output.print(&inspector.evaluator.config, pillar, Format::Nested)?;
    for (label, reports) in [("warning", &rendered.warnings), ("error", &rendered.errors)] {
        for report in reports.iter() {
            _ = std::io::stderr().write_all(labelled(label, report).as_bytes());
        }
    }
    Ok(pillar.field("_errors").is_some().into())
}
