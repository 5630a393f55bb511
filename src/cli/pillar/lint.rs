//! `master pillar lint`.

use super::review::{Fault, Review, Reviewing};
use crate::cli::inspecting::{counted, findings_as_json, progress_of, show_progress, warn};
use crate::inspect::check::Finding;
use crate::inspect::{Inspector, Proposal};
use crate::model::pack::Map;

pub fn run(inspector: &Inspector, proposal: Proposal<'_>, options: &Reviewing) -> Result<u8, String> {
    let render_options = inspector.render_options(proposal, warn)?;
    let (findings, files) = inspector.lint(render_options, [&progress_of("Examined", "files"), &show_progress])?;
    if files == 0 && findings.errors.is_empty() {
        return Err("there is no top file and no SLS to examine; --dir names the tree".into());
    }
    let [errors, warnings] =
        [(&findings.errors, "error"), (&findings.warnings, "warning")].map(|(found, noun)| counted(found.len(), noun));
    let summary = format!(
        "Examined {} and {}: {errors}, {warnings}.\n",
        counted(files, "file"),
        counted(findings.minions, "minion")
    );
    let review = Review {
        changes: String::new(),
        warnings: faults(&findings.warnings),
        errors: faults(&findings.errors),
        summary,
    };
    options.print(&review, || {
        let map = Map::new()
            .with("ok", findings.is_ok())
            .with("files", files as u64)
            .with("minions", findings.minions as u64);
        map.with("errors", &findings_as_json(&findings.errors)[..])
            .with("warnings", &findings_as_json(&findings.warnings)[..])
    })?;
    Ok((!findings.is_ok()).into())
}

fn faults(found: &[Finding]) -> Vec<Fault<'_>> {
    found.iter().map(|finding| (&finding.report, &finding.minions[..])).collect()
}
