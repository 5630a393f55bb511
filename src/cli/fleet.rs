//! `master fleet export`.

use std::io::{BufWriter, Write};
use std::process::ExitCode;
use std::sync::Arc;

use super::inspecting::{inspector, naming, progress_of, warn};
use crate::config::Config;
use crate::inspect::Given;
use crate::inspect::fleet_file::Extras;
use crate::output::Stdout;

/// The subcommands of `master fleet`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Print what `master pillar ... --fleet` needs: grains, options and key ids, but no pillar, key or credential
    Export {
        /// Add each minion's mine, for templates that call mine.get
        #[arg(long)]
        mine: bool,
        /// Add an option of the site's own that templates read. It may be given again
        #[arg(long = "option", value_name = "NAME")]
        options: Vec<String>,
        #[arg(long, visible_alias = "output", value_name = "FORMAT", value_parser = ["json"], default_value = "json")]
        out: String,
    },
}

pub fn run(Command::Export { mine, options, .. }: &Command, config: Arc<Config>) -> ExitCode {
    let export = || {
        let mut out = BufWriter::new(Stdout);
        let extras = Extras { mine: *mine, options };
        let unknown = inspector(config, Given::default(), false)?.export(
            &extras,
            &mut out,
            &progress_of("Exported", "minions"),
        )?;
        if !unknown.is_empty() {
            warn(&format!("no grains are cached, so no pillar can be rendered, for {}", naming(&unknown)));
        }
        out.flush().map_err(|error| format!("cannot print: {error}"))
    };
    export().map_or_else(|problem: String| super::fail(problem, super::USAGE), |()| ExitCode::SUCCESS)
}
