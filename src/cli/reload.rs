//! `master reload`.

use std::process::ExitCode;

use super::inspecting::warn;
use super::{block_on, fail, print};
use crate::client;
use crate::config::Config;
use crate::model::{Fields, Packed};

pub fn run(config: &Config) -> ExitCode {
    let report = block_on(client::reload(config)).and_then(|report| {
        let report = Fields::parse(&report).map_err(|error| format!("the master's report is unreadable: {error}"))?;
        let texts = |name| report.get(name).into_iter().flat_map(Packed::items).filter_map(Packed::str).collect();
        let [errors, warnings, restart]: [Vec<_>; 3] = ["errors", "warnings", "needs_restart"].map(texts);
        if !report.flag("success") {
            return Err(format!("{}\n{KEPT}", errors.join("\n")));
        }
        warnings.into_iter().for_each(warn);
        if !restart.is_empty() {
            warn(&format!("these options keep their old values until a restart: {}", restart.join(", ")));
        }
        print("Reloaded the configuration.\n")
    });
    report.map_or_else(|problem| fail(problem, 1), |()| ExitCode::SUCCESS)
}

pub const KEPT: &str = "nothing was reloaded; a running daemon keeps the configuration that it has";
