//! The methods of `list`, `tuple`, `dict` and `set`.

use super::sequences::positions;
use super::{flag, hashable, integer};
use crate::model::argument::given;
use crate::model::merge::shallow_copy;
use crate::model::text::shorten;
use crate::model::{Dict, Flavor, List, Value, View, ViewKind, budget, sort_by_key};
use crate::render::jinja::run::Engine;
use crate::render::jinja::{Args, Outcome};

const OF_SEQUENCES: &[&str] = &["index", "count"];
const OF_LISTS: &[&str] = &["append", "extend", "insert", "pop", "remove", "sort", "reverse", "copy", "clear"];
const OF_DICTS: &[&str] =
    &["get", "items", "keys", "values", "update", "pop", "setdefault", "copy", "clear", "popitem", "fromkeys"];
#[rustfmt::skip]
const OF_SETS: &[&str] = &[
    "add", "remove", "discard", "pop", "copy", "clear", "union", "intersection", "difference", "symmetric_difference",
    "update", "intersection_update", "difference_update", "symmetric_difference_update", "issubset", "issuperset",
];

pub fn method_names(owner: Value<'_>) -> [&'static [&'static str]; 2] {
    match owner {
        Value::Dict(dict) if dict.flavor.get() == Flavor::Plain => [OF_DICTS, &[]],
        Value::Dict(_) => [OF_DICTS, &["move_to_end"]],
        Value::List(_) => [OF_LISTS, OF_SEQUENCES],
        Value::Tuple(_) | Value::Range(_) => [OF_SEQUENCES, &[]],
        Value::Set(_) => [OF_SETS, &["isdisjoint"]],
        Value::View(view) if view.kind != ViewKind::Values => [&["isdisjoint"], &[]],
        _ => [&[], &[]],
    }
}

pub fn call<'a>(engine: &Engine<'a, '_>, owner: Value<'a>, name: &str, args: &Args<'a>) -> Outcome<Value<'a>> {
    match (owner, name) {
        (Value::Dict(dict), _) => of_dict(engine, dict, name, args),
        (_, "count") => {
            let [wanted] = args.exactly(name, ["value"])?;
            Ok(engine.collect(owner)?.iter().filter(|item| **item == wanted).count().into())
        }
        (_, "index") => {
            let ([wanted], [start, stop]) = args.split(name, ["value"], ["start", "stop"])?;
            let items = engine.collect(owner)?;
            let range = positions(items.len(), [start.into(), stop.into(), Value::None])?;
            let found = range.iter().find(|&index| items[index as usize] == wanted);
            found.map(Value::Int).ok_or_else(|| "index() did not find the value".into())
        }
        (Value::List(list), _) => of_list(engine, list, name, args),
        (Value::Set(members), _) if name != "isdisjoint" => of_set(engine, members, name, args),
        _ => Ok((!set_operation(engine, "intersection", owner, args.exactly(name, ["other"])?[0])?.is_truthy()).into()),
    }
}

fn of_list<'a>(engine: &Engine<'a, '_>, list: &'a List<'a>, name: &str, args: &Args<'a>) -> Outcome<Value<'a>> {
    let from_start = |index: i64| if index < 0 { index + list.len() as i64 } else { index };
    let remove = |index: usize| {
        budget::spend((list.len() - index) / 16);
        list.edit(|items| items.remove(index))
    };
    match name {
        "append" => list.push(args.exactly(name, ["object"])?[0]),
        "extend" => list.extend(engine.collect(args.exactly(name, ["iterable"])?[0])?),
        "insert" => {
            let [index, item] = args.exactly(name, ["index", "object"])?;
            let index = from_start(integer(index)?).clamp(0, list.len() as i64) as usize;
            budget::spend((list.len() - index) / 16);
            list.push(item);
            list.edit(|items| items[index..].rotate_right(1));
        }
        "pop" => {
            let index = from_start(args.bind(name, ["index"], 0)?[0].map_or(Ok(-1), integer)?);
            let index = usize::try_from(index).ok().filter(|&index| index < list.len());
            return Ok(remove(index.ok_or("pop() found no item at that position")?));
        }
        "remove" => {
            let [wanted] = args.exactly(name, ["value"])?;
            remove(list.to_vec().iter().position(|item| *item == wanted).ok_or("remove() did not find the value")?);
        }
        "sort" => {
            let [key, reverse] = args.bind(name, ["key", "reverse"], 0)?;
            if given(key).is_some() {
                return Err("sort(key=...) is not supported; use the 'sort' filter".into());
            }
            let mut items = list.to_vec();
            sort_by_key(&mut items, flag(reverse)?, |item| item)?;
            list.replace_all(items);
        }
        _ => match args.exactly(name, []).map(|_| name)? {
            "copy" => return Ok(engine.arena.list(list.to_vec())),
            "reverse" => list.replace_all(list.to_vec().into_iter().rev()),
            _ => list.replace_all([]),
        },
    }
    Ok(Value::None)
}

fn of_dict<'a>(engine: &Engine<'a, '_>, dict: &'a Dict<'a>, name: &str, args: &Args<'a>) -> Outcome<Value<'a>> {
    let arena = engine.arena;
    let no_key = |key: Value<'a>| format!("{name}() did not find the key {}", shorten(&format!("{key:?}")));
    let view = |kind| args.exactly(name, []).map(|_| Value::View(arena.alloc(View { kind, dict })));
    match name {
        "get" | "pop" | "setdefault" => {
            // Unlike `OrderedDict`, `dict` takes nothing by name.
            if dict.flavor.get() == Flavor::Plain || name == "get" {
                args.only_positional(name)?;
            }
            let ([key], [default]) = args.split(name, ["key"], ["default"])?;
            match (name, dict.get(hashable(key)?)) {
                ("pop", _) => dict.remove(key).or(default).ok_or_else(|| no_key(key)),
                ("setdefault", None) => {
                    dict.push_new(key, default.into());
                    Ok(default.into())
                }
                (_, found) => Ok(found.or(default).into()),
            }
        }
        "items" => view(ViewKind::Items),
        "keys" => view(ViewKind::Keys),
        "values" => view(ViewKind::Values),
        "update" => update(engine, name, dict, args).map(|()| Value::None),
        "copy" => args.exactly(name, []).map(|_| shallow_copy(arena, dict).into()),
        "clear" => args.exactly(name, []).map(|_| dict.clear()).map(|()| Value::None),
        "popitem" => {
            let last = args.bind(name, ["last"], 0)?[0].is_none_or(Value::is_truthy);
            let entry = dict.entry_at(if last { dict.len().wrapping_sub(1) } else { 0 });
            let (key, value) = entry.ok_or("popitem() found the mapping empty")?;
            dict.remove(key);
            Ok(arena.tuple(&[key, value]))
        }
        "fromkeys" => {
            let ([keys], [value]) = args.split(name, ["iterable"], ["value"])?;
            let made = arena.new_dict(dict.flavor.get());
            for key in engine.iterate(keys)? {
                made.insert(hashable(key?)?, value.into());
            }
            Ok(made.into())
        }
        _ => {
            let ([key], [last]) = args.split(name, ["key"], ["last"])?;
            let value = dict.remove(hashable(key)?).ok_or_else(|| no_key(key))?;
            let after = if last.is_none_or(Value::is_truthy) { arena.empty_dict() } else { shallow_copy(arena, dict) };
            if !after.is_empty() {
                dict.clear();
            }
            dict.push_new(key, value);
            dict.update(after);
            Ok(Value::None)
        }
    }
}

/// What `dict(...)` and `dict.update(...)` do with their arguments.
pub fn update<'a>(engine: &Engine<'a, '_>, name: &str, dict: &'a Dict<'a>, args: &Args<'a>) -> Outcome<()> {
    match args.positional[..] {
        [] => {}
        [Value::Dict(other)] => dict.update(other),
        [Value::Undefined(missing)] => return Err(missing.message()),
        [pairs] => {
            for (key, value) in dict_entries(engine, pairs)? {
                dict.insert(hashable(key)?, value);
            }
        }
        _ => return Err(format!("{name}() takes at most 1 argument without a name")),
    }
    for &(key, value) in args.named.iter() {
        _ = dict.insert(key, value);
    }
    Ok(())
}

/// The entries of a mapping or of a sequence of pairs.
pub fn dict_entries<'a>(engine: &Engine<'a, '_>, value: Value<'a>) -> Outcome<Vec<(Value<'a>, Value<'a>)>> {
    if let Value::Dict(dict) = value {
        budget::spend(dict.len());
        return Ok(dict.iter().collect());
    }
    engine.iterate(value)?.map(|pair| engine.unpack(pair?, 2).map(|pair| (pair[0], pair[1]))).collect()
}

fn of_set<'a>(engine: &Engine<'a, '_>, members: &'a Dict<'a>, name: &str, args: &Args<'a>) -> Outcome<Value<'a>> {
    let own = Value::Set(members);
    let member = || hashable(args.exactly(name, ["element"])?[0]);
    match name {
        "add" => _ = members.insert(member()?, Value::None),
        "discard" => _ = members.remove(member()?),
        "remove" => _ = members.remove(member()?).ok_or("remove() did not find the value")?,
        "clear" => args.exactly(name, []).map(|_| members.clear())?,
        "pop" => {
            let first = args.exactly(name, []).map(|_| members.keys().next())?.ok_or("pop() found the set empty")?;
            members.remove(first);
            return Ok(first);
        }
        "issubset" | "issuperset" => {
            let [other] = args.exactly(name, ["other"])?;
            let (part, whole) = if name == "issubset" { (own, other) } else { (other, own) };
            return Ok((!set_operation(engine, "difference", part, whole)?.is_truthy()).into());
        }
        _ => {
            let operation = name.strip_suffix("_update").unwrap_or(name);
            let combine = |result, &other| set_operation(engine, operation, result, other);
            let copy = Value::Set(shallow_copy(engine.arena, members));
            let result = args.only_positional(name)?.iter().try_fold(copy, combine)?;
            let (Value::Set(result), true) = (result, name.ends_with("update")) else { return Ok(result) };
            members.clear();
            members.update(result);
        }
    }
    Ok(Value::None)
}

/// A new set. Any `operation` but `intersection` and the differences is a union.
pub fn set_operation<'a>(
    engine: &Engine<'a, '_>,
    operation: &str,
    left: Value<'a>,
    right: Value<'a>,
) -> Outcome<Value<'a>> {
    let members = |value| -> Outcome<&'a Dict<'a>> {
        let entries = engine.iterate(value)?.map(|member| Ok((hashable(member?)?, Value::None)));
        Ok(engine.arena.dict(entries.collect::<Outcome<Vec<_>>>()?))
    };
    let left = members(left)?;
    let right = members(right)?;
    let stays = |member: &Value<'a>| match (operation, left.contains(*member), right.contains(*member)) {
        ("intersection", in_left, in_right) => in_left && in_right,
        ("difference", _, in_right) => !in_right,
        ("symmetric_difference", in_left, in_right) => in_left != in_right,
        _ => true,
    };
    let mut kept: Vec<_> = left.keys().chain(right.keys()).filter(stays).collect();
    // Python orders a set by hash, which for small integers is their value and for text is random.
    if kept.iter().all(|member| member.as_int().is_some()) {
        kept.sort_by_key(|member| member.as_int());
    }
    Ok(engine.arena.set(kept))
}
