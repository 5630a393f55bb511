//! Prints the changes between two pillars.

use super::inspecting::{naming, one_line};
use crate::inspect::changes::{Change, Group};
use crate::model::pack::{Map, Verbatim};
use crate::model::text::sanitize;
use crate::model::{Arena, Packed, Value};

pub fn as_text(groups: &[Group]) -> String {
    let section = |group: &Group| {
        format!("{}\n{}\n", naming(&group.minions), group.changes.iter().map(lines).collect::<String>())
    };
    groups.iter().map(section).collect()
}

pub fn as_json(groups: &[Group]) -> Vec<Map> {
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
    let groups = groups.iter().map(|group| {
        Map::new()
            .with("minions", &group.minions[..])
            .with("changes", &group.changes.iter().map(change).collect::<Vec<_>>()[..])
    });
    groups.collect()
}

fn lines(change: &Change) -> String {
    let arena = Arena::default();
    let key = change.key.join(":");
    let key = sanitize(if key.is_empty() { "(top level)" } else { &key });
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
