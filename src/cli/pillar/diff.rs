//! `master pillar diff`.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::cli::inspecting::{Reporting, counted, labelled, naming, one_line, show_progress, with_minions};
use crate::config::Config;
use crate::model::pack::{Map, Verbatim};
use crate::model::text::harmless;
use crate::model::{Arena, MinionId, Packed, Value};
use crate::services::inspect::diff::{Change, Diff};
use crate::services::inspect::{Proposal, Shared};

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
    let mut out = format!("--- {}\n+++ {}\n\n", harmless(&diff.names[0]), harmless(&diff.names[1]));
    for group in &diff.groups {
        out += &format!("{}\n{}\n", naming(&group.minions), group.changes.iter().map(lines).collect::<String>());
    }
    for (label, shared) in [("warning", &diff.warnings), ("error", &diff.errors)] {
        out.extend(
            shared.iter().map(|(report, ids)| format!("{}    for {}\n\n", labelled(label, report), naming(ids))),
        );
    }
    out.extend(diff.skipped.iter().filter_map(|(id, problem)| Some(format!("error: {id}: {}\n", problem.as_ref()?))));
    if !diff.skipped.is_empty() {
        out += &format!("Not compared, for lack of grains, {}\n", naming(&skipped(diff)));
    }
    let (changed, failed) = (distinct(diff.groups.iter().map(|group| &group.minions)), failed(diff));
    out + &format!(
        "Of {}, {} would change and {} would fail.\n",
        counted(diff.compared, "minion"),
        changed.len(),
        failed.len()
    )
}

fn lines(change: &Change) -> String {
    let (arena, key) = (Arena::default(), change.key.join(":"));
    let key = harmless(if key.is_empty() { "(top level)" } else { &key });
    let sides =
        [&change.before, &change.after].map(|side| Some(Packed::parse(side.as_deref()?).ok()?.to_value(&arena)));
    match sides {
        [Some(old), Some(new)] if change.reordered => {
            format!("  ~ {key}: order {} -> {}\n", one_line(old), one_line(new))
        }
        [Some(Value::List(old)), Some(Value::List(new))] => {
            let [old, new] = [old, new].map(|list| list.iter().map(one_line).collect::<Vec<_>>());
            let only = |sign, items: &[String], others: &[String]| {
                items
                    .iter()
                    .filter(|item| !others.contains(item))
                    .map(|item| format!("      {sign} {item}\n"))
                    .collect::<String>()
            };
            let kept = |items: &[String], others: &[String]| {
                items.iter().filter(|item| others.contains(item)).cloned().collect::<Vec<_>>()
            };
            match kept(&old, &new) == kept(&new, &old) && old != new {
                true => format!("  ~ {key}:\n{}{}", only('-', &old, &new), only('+', &new, &old)),
                false => format!("  ~ {key}: [{}] -> [{}]\n", old.join(", "), new.join(", ")),
            }
        }
        [Some(old), Some(new)] => format!("  ~ {key}: {} -> {}\n", one_line(old), one_line(new)),
        [Some(old), None] => format!("  - {key}: {}\n", one_line(old)),
        [None, new] => format!("  + {key}: {}\n", one_line(new.into())),
    }
}

fn as_json(diff: &Diff) -> Map {
    let change = |change: &Change| {
        let kind = match (&change.before, &change.after) {
            (None, _) => "added",
            (_, None) => "removed",
            _ if change.reordered => "reordered",
            _ => "changed",
        };
        let map = Map::new().with("key", change.key.join(":")).with("change", kind);
        map.with_some("before", change.before.as_deref().map(Verbatim))
            .with_some("after", change.after.as_deref().map(Verbatim))
    };
    let groups = diff.groups.iter().map(|group| {
        Map::new()
            .with("minions", &group.minions[..])
            .with("changes", &group.changes.iter().map(change).collect::<Vec<_>>()[..])
    });
    let list = |shared: &Shared| shared.iter().map(|(report, ids)| with_minions(report, ids)).collect::<Vec<_>>();
    let map =
        Map::new().with("before", &diff.names[0]).with("after", &diff.names[1]).with("compared", diff.compared as u64);
    let map = map.with("groups", &groups.collect::<Vec<_>>()[..]).with("errors", &list(&diff.errors)[..]);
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
