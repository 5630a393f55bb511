//! `master pillar lint`: what the files show by themselves, and what the known minions meet in them.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::check::{Finding, Findings};
use super::{Inspector, Progress, Sharing};
use crate::pillar::lint::Survey;
use crate::sls::RenderOptions;
use crate::sls::trace::Trace;
use crate::store::pillar_errors::{Place, Report};

/// The files that renders have read, by path and source.
#[derive(Default)]
pub(super) struct FilesRead(Mutex<BTreeSet<(String, Option<String>)>>);

impl Inspector {
    /// Gives the findings, and how many files were examined.
    pub fn lint(
        &self,
        options: RenderOptions,
        [of_files, of_minions]: [Progress<'_>; 2],
    ) -> Result<(Findings, usize), String> {
        let options = RenderOptions { traced: true, ..options };
        let [errors, warnings] = [Sharing::default(), Sharing::default()];
        let read = FilesRead::default();
        let ids = self.known()?;
        let skipped = self.for_each(&ids, of_minions, |arena, request| {
            let rendered = self.evaluator.render(arena, request, &options);
            read.note(&rendered.trace);
            let (unknown, faults): (Vec<_>, Vec<_>) = rendered.errors.into_iter().partition(Report::needs_master);
            errors.add(&request.id, faults);
            warnings.add(&request.id, [unknown, rendered.warnings].concat());
        })?;
        let mut findings = Findings { minions: ids.len() - skipped.len(), ..Findings::default() };
        for (found, shared) in [(&mut findings.errors, errors), (&mut findings.warnings, warnings)] {
            found.extend(shared.finish().into_iter().map(|(report, minions)| Finding {
                area: "pillar",
                report,
                minions,
            }));
        }
        let unreadable = skipped
            .into_iter()
            .filter_map(|(id, problem)| Some(Finding { minions: vec![id], ..Finding::new("minions", problem?) }));
        findings.errors.extend(unreadable);
        let Survey { errors, warnings, unused, files } = self.evaluator.survey(&options, of_files);
        for report in errors {
            // A minion's render only warns of some faults, such as a target that never matches.
            let warned = Vec::from_iter(findings.warnings.extract_if(.., |known| is_same(&known.report, &report)));
            let minions = warned.into_iter().next().map(|known| known.minions).unwrap_or_default();
            if !findings.errors.iter().any(|known| is_same(&known.report, &report)) {
                findings.errors.push(Finding { area: "pillar", report, minions });
            }
        }
        findings.add_doubts(warnings, unused, &read);
        for found in [&mut findings.errors, &mut findings.warnings] {
            found.sort_by(|a, b| {
                (&a.report.place.path, a.report.place.line).cmp(&(&b.report.place.path, b.report.place.line))
            });
        }
        Ok((findings, files))
    }
}

impl Findings {
    /// As warnings, unless they are known already.
    pub(super) fn add_doubts(&mut self, reports: Vec<Report>, unused: Vec<Place>, read: &FilesRead) {
        let read = read.0.lock();
        let unused = unused
            .into_iter()
            .filter(|place| !read.contains(&(place.path.clone().unwrap_or_default(), place.source.clone())));
        let unused = unused.map(|place| Report {
            place,
            stage: "lint".into(),
            ..Finding::new("unused", "nothing leads to this file, so it is unused").report
        });
        for report in reports.into_iter().chain(unused) {
            if !self.errors.iter().chain(&self.warnings).any(|known| is_same(&known.report, &report)) {
                self.warnings.push(Finding { area: "pillar", report, minions: Vec::new() });
            }
        }
    }
}

impl FilesRead {
    pub fn note(&self, trace: &Trace<'_>) {
        self.0.lock().extend(trace.files.iter().map(|file| (file.spot.path.clone(), file.spot.origin.clone())));
    }
}

/// A render and a sketch may word one fault differently.
fn is_same(one: &Report, other: &Report) -> bool {
    let is_same_line = one.place.line.is_some() && one.place == other.place && one.stage == other.stage;
    is_same_line || one.cause == other.cause && (one.place == other.place || one.needs_master())
}
