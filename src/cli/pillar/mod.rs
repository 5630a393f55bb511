//! `master pillar ...`: renders without the daemon, by the path that minions' requests take.

mod diff;
mod errors;
mod explain;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use super::inspecting::{AsMinion, Reporting, labelled, minion, warn};
use crate::config::Config;
use crate::inspect::Proposal;
use crate::model::{Arena, MinionId};
use crate::output::{self, Format};
use crate::sls::RenderOptions;

/// The subcommands of `master pillar`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the pillar that a minion would get, secrets included. Exits 1 if it has _errors
    Render {
        #[arg(value_parser = MinionId::new)]
        id: MinionId,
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
    /// Show which targets match a minion, which files are read, and who sets a key
    Explain {
        #[arg(value_parser = MinionId::new)]
        id: MinionId,
        /// Such as users:alice:shell
        key: Option<String>,
        #[command(flatten)]
        options: Reporting,
    },
    /// Show what a commit would change. Exits 0 for nothing, 1 for changes, 2 for trouble
    Diff {
        /// A branch, a tag or a commit
        #[arg(value_name = "REF", required_unless_present = "dir", conflicts_with = "dir")]
        reference: Option<String>,
        /// Compare a working copy instead
        #[arg(long, value_name = "PATH")]
        dir: Option<PathBuf>,
        /// What REF or PATH stands in for: a remote's name, URL or 'BRANCH URL', or one of pillar_roots
        #[arg(long)]
        remote: Option<String>,
        #[command(flatten)]
        options: Reporting,
    },
}

pub fn run(command: Command, config: Arc<Config>) -> ExitCode {
    let status = match command {
        Command::Render { id, minion, output } => render(&id, &minion, &output, config),
        Command::Errors { id, options } => errors::run(id.as_ref(), &options, config),
        Command::Explain { id, key, options } => explain::run(&id, key.as_deref(), &options, config),
        Command::Diff { reference, dir, remote, options } => {
            let proposal =
                dir.map_or_else(|| Proposal::Reference(reference.unwrap_or_default()), Proposal::WorkingCopy);
            diff::run(&proposal, remote.as_deref(), &options, config)
        }
    };
    status.map_or_else(|problem| super::fail(problem, super::USAGE), ExitCode::from)
}

fn render(id: &MinionId, options: &AsMinion, output: &output::Options, config: Arc<Config>) -> Result<u8, String> {
    let inspector = options.inspector(config.clone(), false)?;
    let minion = minion(&inspector, id)?;
    let arena = Arena::default();
    let request = minion.request();
    let render_options = RenderOptions { views: inspector.current_views(warn), ..RenderOptions::default() };
    let rendered = inspector.evaluator.render(&arena, &request, &render_options);
    let pillar = rendered.pillar(&arena);
    output.print(&config, pillar, Format::Nested)?;
    for (label, reports) in [("warning", &rendered.warnings), ("error", &rendered.errors)] {
        for report in reports.iter() {
            _ = std::io::stderr().write_all(labelled(label, report).as_bytes());
        }
    }
    Ok(pillar.field("_errors").is_some().into())
}
