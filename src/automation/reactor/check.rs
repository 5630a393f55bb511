//! What `master check` can tell of the reactor without an event.

use std::collections::BTreeSet;

use super::response::{files_named, missing, source_of};
use crate::automation::runners;
use crate::inspect::check::{Finding, Findings};
use crate::inspect::mentions;
use crate::master::reactor_map::ReactorMap;
use crate::model::Arena;
use crate::render::jinja::SourceFile;
use crate::sls::Evaluator;

/// Reads the map, and each file as far as its Jinja syntax. Runs no template.
pub fn check(evaluator: &Evaluator, findings: &mut Findings) {
    let map = ReactorMap::new(evaluator.config.clone());
    if let Err(fault) = map.read(|warning| findings.add(&warning)) {
        findings.add(&fault);
    }
    for reference in BTreeSet::from_iter(map.rules().into_iter().flat_map(|rule| rule.files)) {
        let arena = Arena::default();
        let mut mentioned = Vec::new();
        let review = |name: String| {
            let (source, saltenv) = source_of(&name);
            let mut look = |file: SourceFile<'_>, origin: Option<&str>| {
                mentioned.extend(mentions::in_file(
                    evaluator,
                    file,
                    origin,
                    Some(&|name| runners::named(name).is_ok()),
                ));
            };
            evaluator
                .review_own(&arena, source, saltenv, &mut look)
                .map_or_else(Some, |exists| (!exists).then(|| missing(&name)))
        };
        let faults = match files_named(evaluator, &arena, &reference) {
            Ok(names) => names.into_iter().filter_map(review).collect(),
            Err(fault) => vec![fault],
        };
        let finding = |report: Box<_>| Finding { area: "reactor", report: *report, minions: Vec::new() };
        findings.errors.extend(faults.into_iter().map(finding));
        mentions::add(findings, mentioned);
    }
}
