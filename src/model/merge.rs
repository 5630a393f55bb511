//! Copying and merging data, as `pillar_source_merging_strategy` has it.
//!
//! In Salt 3007: `salt.utils.dictupdate.merge`, `salt.utils.dictupdate.update`.

use foldhash::HashMap;

use super::{Arena, Dict, Flavor, Value, budget};

/// A value of `pillar_source_merging_strategy`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    Recurse { merge_lists: bool },
    Overwrite,
    Aggregate,
}

impl Strategy {
    /// Merges `source` into `target`, which the caller must own: it is changed at every depth.
    /// `source` is left as it is and shares nothing with the result.
    pub fn merge_into<'a>(self, arena: &'a Arena, target: &'a Dict<'a>, source: &'a Dict<'a>) {
        let source = copy_dict(arena, source);
        match self {
            Strategy::Recurse { merge_lists } => update(arena, target, source, merge_lists),
            Strategy::Overwrite => target.update(source),
            Strategy::Aggregate => aggregate_entries(arena, target, target, source),
        }
    }
}

/// Python's `copy.deepcopy`: parts that were one object stay one object.
pub fn deep_copy<'a>(arena: &'a Arena, value: Value<'a>) -> Value<'a> {
    Copier { arena, copies: HashMap::default() }.copy(value)
}

pub fn copy_dict<'a>(arena: &'a Arena, dict: &'a Dict<'a>) -> &'a Dict<'a> {
    deep_copy(arena, Value::Dict(dict)).as_dict().expect("a copy has its original's type")
}

pub fn shallow_copy<'a>(arena: &'a Arena, dict: &Dict<'a>) -> &'a Dict<'a> {
    let copy = arena.new_dict(dict.flavor.get());
    copy.reserve(dict.len());
    for (key, value) in dict.iter() {
        copy.push_new(key, value);
    }
    copy
}

struct Copier<'a> {
    arena: &'a Arena,
    copies: HashMap<usize, Value<'a>>,
}

impl<'a> Copier<'a> {
    fn copy(&mut self, value: Value<'a>) -> Value<'a> {
        let address = match value {
            Value::List(list) => std::ptr::from_ref(list).addr(),
            Value::Dict(dict) => std::ptr::from_ref(dict).addr(),
            _ => return value,
        };
        if let Some(&copy) = self.copies.get(&address) {
            return copy;
        }
        let _level = budget::descend();
        match value {
            Value::Dict(dict) => {
                let copy = self.arena.new_dict(dict.flavor.get());
                self.copies.insert(address, Value::Dict(copy));
                copy.folded.set(value.folded());
                if value.folded().is_none() {
                    copy.reserve(dict.len());
                    for (key, value) in dict.iter() {
                        copy.push_new(key, self.copy(value));
                    }
                }
                Value::Dict(copy)
            }
            Value::List(list) => {
                let copy = self.arena.new_list();
                self.copies.insert(address, Value::List(copy));
                copy.flavor.set(list.flavor.get());
                copy.folded.set(value.folded());
                if value.folded().is_none() {
                    copy.extend(list.to_vec().into_iter().map(|item| self.copy(item)));
                }
                Value::List(copy)
            }
            _ => value,
        }
    }
}

/// Salt's `dictupdate.update`: in place, and `target` comes to share parts of `source`.
pub fn update<'a>(arena: &'a Arena, target: &'a Dict<'a>, source: &'a Dict<'a>, merge_lists: bool) {
    let _level = budget::descend();
    for (key, new) in source.iter() {
        budget::spend(1);
        match (target.get(key), new) {
            (Some(Value::Dict(old)), Value::Dict(new)) => update(arena, old, new, merge_lists),
            (Some(old @ Value::List(_)), Value::List(_)) if merge_lists => {
                target.insert(key, with_new_items(arena, deep_copy(arena, old), new));
            }
            (Some(_), _) => _ = target.insert(key, new),
            (None, _) => target.push_new(key, new),
        }
    }
}

fn with_new_items<'a>(arena: &'a Arena, old: Value<'a>, new: Value<'a>) -> Value<'a> {
    let old = old.as_items().unwrap_or_default();
    let added = new.as_items().unwrap_or_default().into_iter().filter(|item| {
        budget::spend(old.len() / 4);
        !old.contains(item)
    });
    arena.list(old.iter().copied().chain(added))
}

/// yamlex's rule: values join where both are marked `!aggregate`, and otherwise `new` wins.
pub fn aggregate<'a>(arena: &'a Arena, old: Value<'a>, new: Value<'a>) -> Value<'a> {
    let _level = budget::descend();
    match (old, new) {
        (Value::Dict(old), Value::Dict(new)) => {
            let marked = [old, new].iter().all(|dict| dict.flavor.get() == Flavor::Aggregate);
            let result = shallow_copy(arena, if marked { old } else { new });
            aggregate_entries(arena, result, old, new);
            Value::Dict(result)
        }
        (Value::List(a), Value::List(b)) if [a, b].iter().all(|list| list.flavor.get() == Flavor::Aggregate) => {
            let joined = with_new_items(arena, old, new);
            if let Value::List(list) = joined {
                list.flavor.set(Flavor::Aggregate);
            }
            joined
        }
        _ => new,
    }
}

fn aggregate_entries<'a>(arena: &'a Arena, result: &Dict<'a>, old: &Dict<'a>, new: &Dict<'a>) {
    for (key, value) in new.iter() {
        result.insert(key, old.get(key).map_or(value, |old| aggregate(arena, old, value)));
    }
}
