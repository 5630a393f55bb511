//! `master pillar diff`.

use std::collections::BTreeSet;

use super::review::{Fault, Review, Reviewing};
use crate::cli::changes;
use crate::cli::inspecting::{counted, naming, show_progress, with_minions};
use crate::inspect::diff::Diff;
use crate::inspect::{Inspector, Proposal, Shared};
use crate::model::MinionId;
use crate::model::pack::Map;
use crate::model::text::sanitize;

pub fn run(
    inspector: &Inspector,
    proposal: Proposal<'_>,
    base: Option<&str>,
    options: &Reviewing,
) -> Result<u8, String> {
    let diff = inspector.diff(proposal, base, &show_progress)?;
    let heading = format!("--- {}\n+++ {}\n\n", sanitize(&diff.names[0]), sanitize(&diff.names[1]));
    let changes = heading + &changes::as_text(&diff.groups);
    let review =
        Review { changes, warnings: faults(&diff.warnings), errors: faults(&diff.errors), summary: summary(&diff) };
    options.print(&review, || as_json(&diff))?;
    if diff.compared == 0 {
        return Err("no minion's grains are known, so nothing was compared; give --grains a file with an id".into());
    }
    let has_trouble = !diff.errors.is_empty() || diff.skipped.iter().any(|(_, problem)| problem.is_some());
    Ok(if has_trouble { 2 } else { (!diff.groups.is_empty()).into() })
}

fn faults(shared: &Shared) -> Vec<Fault<'_>> {
    shared.iter().map(|(report, ids)| (report, &ids[..])).collect()
}

fn summary(diff: &Diff) -> String {
    let mut out = String::new();
    out.extend(diff.skipped.iter().filter_map(|(id, problem)| Some(format!("error: {id}: {}\n", problem.as_ref()?))));
    if !diff.skipped.is_empty() {
        out += &format!("Not compared, for lack of grains, {}\n", naming(&skipped(diff)));
    }
    let changed = distinct(diff.groups.iter().map(|group| &group.minions));
    let failed = failed(diff);
    let in_part = match diff.in_part {
        0 => String::new(),
        count => format!(" For {count}, a part that needs the master was not compared."),
    };
    out + &format!(
        "Of {}, {} would change and {} would fail.{in_part}\n",
        counted(diff.compared, "minion"),
        changed.len(),
        failed.len()
    )
}

fn as_json(diff: &Diff) -> Map {
    let list = |shared: &Shared| shared.iter().map(|(report, ids)| with_minions(report, ids)).collect::<Vec<_>>();
    let map =
        Map::new().with("before", &diff.names[0]).with("after", &diff.names[1]).with("compared", diff.compared as u64);
    let map = map.with("groups", &changes::as_json(&diff.groups)[..]).with("errors", &list(&diff.errors)[..]);
    map.with("warnings", &list(&diff.warnings)[..])
        .with("skipped", &skipped(diff)[..])
        .with("compared_in_part", diff.in_part as u64)
}

fn skipped(diff: &Diff) -> Vec<MinionId> {
    diff.skipped.iter().map(|(id, _)| id.clone()).collect()
}

fn failed(diff: &Diff) -> BTreeSet<&MinionId> {
    distinct(diff.errors.iter().map(|(_, ids)| ids))
}

fn distinct<'d>(lists: impl Iterator<Item = &'d Vec<MinionId>>) -> BTreeSet<&'d MinionId> {
    lists.flatten().collect()
}
