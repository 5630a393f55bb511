//! Prints the changes between two pillars.

use std::collections::{BTreeMap, BTreeSet};

use super::inspecting::{naming, one_line};
use crate::inspect::changes::{Change, Group};
use crate::model::pack::{Map, Verbatim};
use crate::model::text::sanitize;
use crate::model::{Arena, MinionId, Packed, Value};

/// Of the different changes to one key, so many are shown.
const MOST_VARIANTS: usize = 3;
/// More keys than this under one parent, of which each is one minion's, count as one key.
const MOST_OWN_KEYS: usize = 20;

/// One change, with the minions that have it.
type Variant<'g> = (&'g Change, &'g [MinionId]);

/// Changes that happen to the same minions stand together. So do those of a key whose value differs by minion.
pub fn as_text(groups: &[Group]) -> String {
    let mut sections = BTreeMap::<BTreeSet<&MinionId>, String>::new();
    for ((key, kind), mut variants) in by_key(groups) {
        if variants.len() <= MOST_VARIANTS {
            variants
                .iter()
                .for_each(|(change, ids)| *sections.entry(ids.iter().collect()).or_default() += &lines(change));
            continue;
        }
        variants.sort_by_key(|(_, ids)| std::cmp::Reverse(ids.len()));
        let text = sections.entry(variants.iter().flat_map(|(_, ids)| *ids).collect()).or_default();
        let sign = [("added", '+'), ("removed", '-')]
            .into_iter()
            .find(|(name, _)| *name == kind)
            .map_or('~', |(_, sign)| sign);
        *text += &format!("  {sign} {}: {kind} in {} ways, such as\n", sanitize(&key.join(":")), variants.len());
        for (change, ids) in &variants[..MOST_VARIANTS] {
            let whom = if let [id] = ids { sanitize(id.as_str()).into_owned() } else { naming(ids) };
            let lines = lines(change);
            let (first, rest) = lines.split_once('\n').unwrap_or((&lines, ""));
            *text += &format!("    {first}    ({whom})\n");
            text.extend(rest.lines().map(|line| format!("    {line}\n")));
        }
    }
    let mut sections = Vec::from_iter(sections);
    sections.sort_by_key(|(ids, _)| std::cmp::Reverse(ids.len()));
    let section = |(ids, text): (BTreeSet<&MinionId>, String)| {
        format!("{}\n{text}\n", naming(&Vec::from_iter(ids.into_iter().cloned())))
    };
    sections.into_iter().map(section).collect()
}

/// By the key and the kind of change. A key has `<id>` where it has the id of its one minion.
fn by_key(groups: &[Group]) -> BTreeMap<(Vec<String>, &'static str), Vec<Variant<'_>>> {
    let mut found = BTreeMap::<_, Vec<Variant<'_>>>::new();
    for Group { minions, changes } in groups {
        let general =
            |part: &String| if let [id] = &minions[..] { part.replace(id.as_str(), "<id>") } else { part.clone() };
        for change in changes {
            found
                .entry((change.key.iter().map(general).collect(), kind_of(change)))
                .or_default()
                .push((change, minions));
        }
    }
    let parent_of =
        |(key, kind): &(Vec<String>, &'static str), variants: &[Variant<'_>]| match (variants, key.split_last()) {
            ([(_, [id])], Some((_, parent))) => Some((([parent, &["*".into()]].concat(), *kind), id.clone())),
            _ => None,
        };
    let mut owners = BTreeMap::<_, BTreeSet<MinionId>>::new();
    for (parent, id) in found.iter().filter_map(|(key, variants)| parent_of(key, variants)) {
        owners.entry(parent).or_default().insert(id);
    }
    let mut folded = BTreeMap::<_, Vec<Variant<'_>>>::new();
    for (key, variants) in found {
        let parent =
            parent_of(&key, &variants).map(|(parent, _)| parent).filter(|parent| owners[parent].len() > MOST_OWN_KEYS);
        folded.entry(parent.unwrap_or(key)).or_default().extend(variants);
    }
    folded
}

fn kind_of(change: &Change) -> &'static str {
    match (&change.before, &change.after) {
        (None, _) => "added",
        (_, None) => "removed",
        _ if change.reordered => "reordered",
        _ => "changed",
    }
}

pub fn as_json(groups: &[Group]) -> Vec<Map> {
    let change = |change: &Change| {
        let map = Map::new().with("key", change.key.join(":")).with("change", kind_of(change));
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
