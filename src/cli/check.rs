//! `master check`.

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use super::inspecting::{Reporting, counted, naming, show_progress, with_minions};
use crate::config::Config;
use crate::model::pack::Map;
use crate::model::text::harmless;
use crate::services::inspect::check::{Finding, Findings};

pub fn run(options: &Reporting, config_path: Option<&Path>) -> ExitCode {
    let (config, faults) = Config::load_despite_faults(config_path);
    let mut findings = Findings::default();
    findings.errors.extend(faults.iter().map(|fault| Finding::new("config", fault)));
    if let Some(config) = config {
        findings.warnings.extend(config.warnings.iter().map(|warning| Finding::new("config", warning)));
        match options.inspector(Arc::new(config)) {
            Ok(inspector) => inspector.check(&mut findings, &show_progress),
            Err(problem) => findings.errors.push(Finding::new("config", problem)),
        }
    }
    match options.out.print(|| as_text(&findings), || as_json(&findings)) {
        Ok(()) => ExitCode::from(u8::from(!findings.errors.is_empty())),
        Err(problem) => super::fail(problem, super::USAGE),
    }
}

fn as_text(findings: &Findings) -> String {
    let mut out = String::new();
    for (label, found) in [("warning", &findings.warnings), ("error", &findings.errors)] {
        for Finding { area, report, minions } in found {
            out += &match *area {
                "pillar" => super::inspecting::labelled(label, report),
                _ => format!("{label}: {}\n", harmless(&report.cause)),
            };
            if !minions.is_empty() {
                out += &format!("    for {}\n", naming(minions));
            }
        }
    }
    let tested = [counted(findings.remotes, "remote"), counted(findings.minions, "minion")];
    let found = [counted(findings.errors.len(), "error"), counted(findings.warnings.len(), "warning")];
    out + &format!("Checked the configuration, the keys, {}: {}.\n", tested.join(" and "), found.join(", "))
}

fn as_json(findings: &Findings) -> Map {
    let list = |found: &[Finding]| {
        found
            .iter()
            .map(|finding| with_minions(&finding.report, &finding.minions).with("area", finding.area))
            .collect::<Vec<_>>()
    };
    let counts = Map::new().with("ok", findings.errors.is_empty()).with("remotes", findings.remotes as u64);
    let counts = counts.with("minions", findings.minions as u64);
    counts.with("errors", &list(&findings.errors)[..]).with("warnings", &list(&findings.warnings)[..])
}
