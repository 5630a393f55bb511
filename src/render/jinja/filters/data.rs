//! Salt's filters for lists and mappings.

use std::cmp::Ordering;

use super::{Table, bare, numbers, sequences};
use crate::model::argument::given;
use crate::model::text::{is_space, shorten};
use crate::model::{Dict, Flavor, List, Value, ViewKind, budget, lookup};
use crate::render::jinja::python::{self, Operator, count, flag, hashable, mapping, text, truth, wrong_type};
use crate::render::jinja::run::Engine;
use crate::render::jinja::{Args, Outcome};

pub const SALT: Table = &[
    ("is_list", |_, value, args| bare("is_list", args, matches!(value, Value::List(_)))),
    ("is_iter", |engine, value, args| bare("is_iter", args, is_nested(engine, value)?)),
    ("sequence", |engine, value, args| {
        let is_one = !matches!(value, Value::List(_) | Value::Tuple(_) | Value::Set(_) | Value::Dict(_));
        bare("sequence", args, if is_one { engine.arena.list([value]) } else { value })
    }),
    ("min", |engine, value, args| bare("min", args, extreme(engine, value, Ordering::Less)?)),
    ("max", |engine, value, args| bare("max", args, extreme(engine, value, Ordering::Greater)?)),
    ("unique", |engine, value, args| bare("unique", args, unique(engine, value)?)),
    ("union", |engine, value, args| combine(engine, "union", value, args)),
    ("intersect", |engine, value, args| combine(engine, "intersection", value, args)),
    ("difference", |engine, value, args| combine(engine, "difference", value, args)),
    ("symmetric_difference", |engine, value, args| combine(engine, "symmetric_difference", value, args)),
    ("exactly_one_true", |engine, value, args| bare("exactly_one_true", args, count_true(engine, value)? == 1)),
    ("exactly_n_true", |engine, value, args| {
        Ok((count_true(engine, value)? == args.bind("exactly_n_true", ["amount"], 0)?[0].map_or(Ok(1), count)?).into())
    }),
    ("substring_in_list", |engine, value, args| {
        let mut texts = engine.iterate(args.exactly("substring_in_list", ["list_to_search"])?[0])?;
        texts.try_fold(false, |found, text| Ok(found || engine.contains(text?, value)?)).map(Value::Bool)
    }),
    ("flatten", |engine, value, args| {
        let [levels, keeps_nulls] = args.bind("flatten", ["levels", "preserve_nulls"], 0)?;
        let flat = engine.arena.new_list();
        let levels = given(levels).map_or(Ok(usize::MAX), count)?;
        flatten(engine, value, levels, flag(keeps_nulls)?, flat).map(|()| Value::List(flat))
    }),
    ("traverse", traverse),
    ("compare_lists", compare_lists),
    ("compare_dicts", compare_dicts),
    ("set_dict_key_value", |engine, value, args| change_nested(engine, "set", value, args)),
    ("update_dict_key_value", |engine, value, args| change_nested(engine, "update", value, args)),
    ("append_dict_key_value", |engine, value, args| change_nested(engine, "append", value, args)),
    ("extend_dict_key_value", |engine, value, args| change_nested(engine, "extend", value, args)),
    ("to_entries", to_entries),
    ("from_entries", from_entries),
    ("mysql_to_dict", mysql_to_dict),
    ("method_call", method_call),
];

/// Salt takes values of these types for sets, and the others for lists.
pub fn is_hashable_type(value: Value<'_>) -> bool {
    match value {
        Value::View(view) => view.kind == ViewKind::Values,
        _ => !matches!(value, Value::List(_) | Value::Dict(_) | Value::Set(_)),
    }
}

fn is_nested<'a>(engine: &Engine<'a, '_>, value: Value<'a>) -> Outcome<bool> {
    Ok(value.as_str().is_none() && engine.is_iterable(value)?)
}

fn extreme<'a>(engine: &Engine<'a, '_>, value: Value<'a>, direction: Ordering) -> Outcome<Value<'a>> {
    sequences::best(engine.collect(value)?, direction, Ok)?.ok_or_else(|| "expected at least one item".into())
}

fn unique<'a>(engine: &Engine<'a, '_>, value: Value<'a>) -> Outcome<Value<'a>> {
    if is_hashable_type(value) {
        return python::set_operation(engine, "union", value, Value::Tuple(&[]));
    }
    let kept = engine.arena.new_list();
    let seen = engine.arena.empty_dict();
    for item in engine.collect(value)? {
        let is_new =
            if item.is_hashable() { seen.insert(item, item).is_none() } else { !kept.to_vec().contains(&item) };
        kept.extend(is_new.then_some(item));
    }
    Ok(Value::List(kept))
}

/// The items that are, or are not, in `other`.
fn sift<'a>(engine: &Engine<'a, '_>, items: Value<'a>, other: Value<'a>, wanted: bool) -> Outcome<Value<'a>> {
    let kept = engine.arena.new_list();
    for item in engine.collect(items)? {
        kept.extend((engine.contains(other, item)? == wanted).then_some(item));
    }
    Ok(Value::List(kept))
}

fn combine<'a>(engine: &Engine<'a, '_>, operation: &str, left: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let [right] = args.exactly(operation, ["lst2"])?;
    if is_hashable_type(left) && is_hashable_type(right) {
        return python::set_operation(engine, operation, left, right);
    }
    let both = || Operator::Add.apply(engine, left, right);
    let combined = match operation {
        "union" => both()?,
        "symmetric_difference" => sift(engine, both()?, sift(engine, left, right, true)?, false)?,
        _ => sift(engine, left, right, operation == "intersection")?,
    };
    unique(engine, combined)
}

fn count_true<'a>(engine: &Engine<'a, '_>, value: Value<'a>) -> Outcome<usize> {
    engine.iterate(value)?.map(|item| truth(item?).map(usize::from)).sum()
}

fn flatten<'a>(
    engine: &Engine<'a, '_>,
    value: Value<'a>,
    levels: usize,
    keeps_nulls: bool,
    flat: &List<'a>,
) -> Outcome<()> {
    let _level = budget::descend();
    for item in engine.collect(value)? {
        if !keeps_nulls && (item.is_none() || matches!(item.as_str(), Some("None" | "null"))) {
            continue;
        }
        if is_nested(engine, item)? && levels > 0 {
            flatten(engine, item, levels - 1, keeps_nulls, flat)?;
        } else {
            flat.push(item);
        }
    }
    Ok(())
}

fn traverse<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let ([path], [default, delimiter]) = args.split("traverse", ["key"], ["default", "delimiter"])?;
    let parts = match path {
        Value::Str(_) | Value::Markup(_) => {
            engine.collect(engine.call_method(path, "split", &Args::of(&[delimiter.unwrap_or(":".into())]))?)?
        }
        _ if path.is_integer() => vec![path],
        _ => engine.collect(path)?,
    };
    let mut found = value;
    for part in parts {
        let next = match (found, part.as_str()) {
            (Value::Dict(_) | Value::List(_), Some(part)) => lookup::step(found, part),
            (Value::List(_), None) => lookup::step(found, &python::integer(part)?.to_string()),
            _ => python::item(found, part)?,
        };
        let Some(next) = next else { return Ok(default.into()) };
        found = next;
    }
    Ok(found)
}

fn compare_lists<'a>(engine: &Engine<'a, '_>, old: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let [new] = args.exactly("compare_lists", ["new"])?;
    let changes = [("new", sift(engine, new, old, false)?), ("old", sift(engine, old, new, false)?)];
    Ok(engine.arena.dict(changes.into_iter().filter(|(_, items)| items.is_truthy())).into())
}

fn compare_dicts<'a>(engine: &Engine<'a, '_>, old: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let old = mapping(old)?;
    let new = mapping(args.exactly("compare_dicts", ["new"])?[0])?;
    budget::spend(old.len() + new.len());
    let changes = new.keys().chain(old.keys()).filter_map(|key| {
        let change = match (old.get(key), new.get(key)) {
            (Some(old), None) => [("new", "".into()), ("old", old)],
            (old, new) if old != new => [("old", old.unwrap_or("".into())), ("new", new?)],
            _ => return None,
        };
        Some((key, engine.arena.dict(change).into()))
    });
    Ok(engine.arena.dict(changes).into())
}

/// `how` is `set`, or the method to call on the value at the path.
fn change_nested<'a>(engine: &Engine<'a, '_>, how: &str, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let name = format!("{how}_dict_key_value");
    let ([path, new], [delimiter, ordered]) = args.split(&name, ["keys", "value"], ["delimiter", "ordered_dict"])?;
    let flavor = if flag(ordered)? { Flavor::Ordered } else { Flavor::Plain };
    let mut parts = text(path)?.split(delimiter.map_or(Ok(":"), text)?);
    let (mut owner, mut key): (&Dict<'a>, _) = (mapping(value)?, parts.next().unwrap_or_default());
    for part in parts {
        let inner = owner.field(key).and_then(Value::as_dict).unwrap_or_else(|| engine.arena.new_dict(flavor));
        owner.insert(key, inner.into());
        (owner, key) = (inner, part);
    }
    let target = match (how, given(owner.field(key))) {
        ("set", _) => new,
        (_, Some(present)) => present,
        ("update", None) => engine.arena.new_dict(flavor).into(),
        (_, None) => Value::List(engine.arena.new_list()),
    };
    owner.insert(key, target);
    match how {
        "set" => Ok(value),
        _ if engine.has_method(target, how) => engine.call_method(target, how, &Args::of(&[new])).map(|_| value),
        _ => Err(format!("{name}() cannot {how} the '{}' at '{}'", target.type_name(), shorten(key))),
    }
}

fn to_entries<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let entries: Vec<_> = match value {
        Value::Dict(dict) => dict.iter().collect(),
        Value::List(list) => list.iter().enumerate().map(|(index, item)| (index.into(), item)).collect(),
        _ => return Err(wrong_type("a mapping or a list", value)),
    };
    let entry = |(key, value)| engine.arena.dict([("key", key), ("value", value)]);
    bare("to_entries", args, engine.arena.list(entries.into_iter().map(entry)))
}

fn from_entries<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let made = engine.arena.empty_dict();
    for entry in engine.iterate(value)? {
        let entry = mapping(entry?)?;
        let field = |name: &str| {
            entry.iter().filter(|(key, _)| key.as_str().is_some_and(|key| key.eq_ignore_ascii_case(name))).last()
        };
        let key = ["key", "name"].into_iter().filter_map(field).map(|(_, key)| key).find(|key| key.is_truthy());
        if let Some(key) = key {
            made.insert(hashable(key)?, field("value").map(|(_, value)| value).into());
        }
    }
    bare("from_entries", args, made)
}

/// Reads the table that the `mysql` client prints.
fn mysql_to_dict<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let ([key], rows) = (args.exactly("mysql_to_dict", ["key"])?, engine.arena.empty_dict());
    let mut headers = Vec::new();
    for line in engine.iterate(value)? {
        let Some(line) = Some(text(line?)?).filter(|line| !line.is_empty() && !line.starts_with('+')) else { continue };
        python::allow_items(line.matches('|').count());
        let cells: Vec<_> = line.split('|').map(|cell| cell.trim_matches(is_space)).collect();
        if headers.len() < 2 {
            headers = cells;
            continue;
        }
        let row = engine.arena.empty_dict();
        for (column, &header) in headers[..headers.len() - 1].iter().enumerate().skip(1) {
            let cell = *cells.get(column).ok_or("a row of the table has too few cells")?;
            row.insert(header, numbers::to_num(engine.arena, cell.into())?);
        }
        rows.insert(row.get(key).ok_or("the table has no such column")?, row.into());
    }
    Ok(rows.into())
}

/// A method that the value lacks gives `None`, as in Salt.
fn method_call<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let (&name, rest) = args.positional.split_first().ok_or("method_call() needs the name of a method")?;
    match text(name)? {
        name if engine.has_method(value, name) => {
            engine.call_method(value, name, &Args { positional: rest.to_vec(), named: args.named.clone() })
        }
        name if name.starts_with('_') || engine.true_attribute(value, name)?.is_some() => {
            Err(format!("method_call() cannot call '{}'", shorten(name)))
        }
        _ => Ok(Value::None),
    }
}
