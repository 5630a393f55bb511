//! `master check`.

mod cache;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use super::inspecting::{Reporting, counted, findings_as_json as list, inspector, labelled, naming, show_progress};
use crate::access;
use crate::automation::{orchestration, reactor, schedule};
use crate::config::{Config, Diagnostic, Location};
use crate::inspect::check::{Finding, Findings};
use crate::model::pack::Map;
use crate::model::text::sanitize;

/// The arguments of `master check`.
#[derive(clap::Args)]
pub struct Arguments {
    /// Also compare each minion's pillar with the one that Salt last served it. Exits 1 on a difference
    #[arg(long, conflicts_with = "grains")]
    against_cache: bool,
    #[command(flatten)]
    reporting: Reporting,
}

pub fn run(arguments: &Arguments, config_path: Option<&Path>) -> ExitCode {
    let (config, faults) = Config::load_despite_faults(config_path, crate::host::python::sdb::resolve);
    let options = &arguments.reporting;
    let is_read = config.is_some();
    let mut findings = Findings::default();
    findings.add_all(faults);
    if let Some(config) = config {
        findings.add_all(&config.warnings);
        findings.add_all(&config.notes);
        findings.add_all(crate::api::check_api(&config).into_iter().map(Diagnostic::error));
        let config = Arc::new(config);
        match options.minion.given().and_then(|given| inspector(config.clone(), given, options.show_secrets)) {
            Ok(inspector) => {
                findings.add_all(closed_to_user(&config));
                findings.add_all(access::obstacles(&config).into_iter().map(Diagnostic::warning));
                inspector.check(&mut findings, arguments.against_cache, &show_progress);
                reactor::check::check(&inspector.evaluator, &mut findings);
                orchestration::check::check(&inspector.evaluator, &mut findings);
                inspector.evaluator.python.check(schedule::foreign(&config), &mut findings);
                findings.add_all(schedule::faults(&config));
            }
            Err(problem) => findings.add(&problem),
        }
    }
    match options.out.print(|| as_text(&findings, is_read), || as_json(&findings)) {
        Ok(()) => ExitCode::from(u8::from(!findings.is_ok())),
        Err(problem) => super::fail(problem, super::USAGE),
    }
}

/// The start reads the files as root, but a reload as `user`, who this process is by now.
fn closed_to_user(config: &Config) -> impl Iterator<Item = Diagnostic> {
    config.files_read.iter().filter(|file| std::fs::File::open(file).is_err()).map(|file| {
        let message = format!("{} cannot read it, so a reload would fail; give that user read access", config.user);
        Diagnostic::warning(message).at(&Location::of_file(file))
    })
}

fn as_text(findings: &Findings, is_read: bool) -> String {
    let mut out = String::new();
    let Findings { python, notes, warnings, errors, .. } = findings;
    for (label, found) in [("python", python), ("note", notes), ("warning", warnings), ("error", errors)] {
        for Finding { area, report, minions } in found {
            out += &match *area {
                "pillar" | "reactor" => labelled(label, report),
                _ => format!("{label}: {}\n", sanitize(&report.cause)),
            };
            if !minions.is_empty() {
                out += &format!("    for {}\n", naming(minions));
            }
        }
    }
    let tested = match is_read {
        true => {
            format!(", the keys, {} and {}", counted(findings.remotes, "remote"), counted(findings.minions, "minion"))
        }
        false => " as far as it can be read".into(),
    };
    let found = [counted(findings.errors.len(), "error"), counted(findings.warnings.len(), "warning")];
    out += &format!("Checked the configuration{tested}: {}.\n", found.join(", "));
    out + &findings.comparison.as_ref().map(cache::as_text).unwrap_or_default()
}

fn as_json(findings: &Findings) -> Map {
    let map = Map::new().with("ok", findings.is_ok()).with("remotes", findings.remotes as u64);
    let map = map.with("minions", findings.minions as u64).with("errors", &list(&findings.errors)[..]);
    let map = map.with("warnings", &list(&findings.warnings)[..]).with("notes", &list(&findings.notes)[..]);
    map.with("python", &list(&findings.python)[..]).with_some("cache", findings.comparison.as_ref().map(cache::as_json))
}
