//! `master pillar diff`.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::cli::changes;
use crate::cli::inspecting::{Reporting, counted, labelled, naming, show_progress, with_minions};
use crate::config::Config;
use crate::inspect::diff::Diff;
use crate::inspect::{Proposal, Shared};
use crate::model::MinionId;
use crate::model::pack::Map;
use crate::model::text::sanitize;

pub fn run(proposal: &Proposal, remote: Option<&str>, options: &Reporting, config: Arc<Config>) -> Result<u8, String> {
    let diff = options.inspector(config)?.diff(proposal, remote, &show_progress)?;
    options.out.print(|| as_text(&diff), || as_json(&diff))?;
    if diff.compared == 0 {
        return Err("no minion's grains are known, so nothing was compared; give --grains a file with an id".into());
    }
    let has_trouble = !diff.errors.is_empty() || diff.skipped.iter().any(|(_, problem)| problem.is_some());
    Ok(if has_trouble { 2 } else { (!diff.groups.is_empty()).into() })
}

fn as_text(diff: &Diff) -> String {
    let mut out = format!("--- {}\n+++ {}\n\n", sanitize(&diff.names[0]), sanitize(&diff.names[1]));
    out += &changes::as_text(&diff.groups);
    for (label, shared) in [("warning", &diff.warnings), ("error", &diff.errors)] {
        out.extend(
            shared.iter().map(|(report, ids)| format!("{}    for {}\n\n", labelled(label, report), naming(ids))),
        );
    }
    out.extend(diff.skipped.iter().filter_map(|(id, problem)| Some(format!("error: {id}: {}\n", problem.as_ref()?))));
    if !diff.skipped.is_empty() {
        out += &format!("Not compared, for lack of grains, {}\n", naming(&skipped(diff)));
    }
    let changed = distinct(diff.groups.iter().map(|group| &group.minions));
    let failed = failed(diff);
    out + &format!(
        "Of {}, {} would change and {} would fail.\n",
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
    map.with("warnings", &list(&diff.warnings)[..]).with("skipped", &skipped(diff)[..])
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
