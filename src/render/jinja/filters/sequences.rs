//! Jinja's filters for lists and mappings.

use std::cmp::Ordering;

use super::{Table, bare, find};
use crate::model::argument::given;
use crate::model::{Value, View, ViewKind, budget, sort_by_key};
use crate::render::jinja::python::{self, Operator, flag, hashable, integer, mapping, text, truth, wrong_type};
use crate::render::jinja::run::{Engine, RuntimeObject};
use crate::render::jinja::{Args, Outcome};

pub const JINJA: Table = &[
    ("default d", |_, value, args| {
        let [default, if_false] = args.bind("default", ["default_value", "boolean"], 0)?;
        Ok(if value.is_undefined() || flag(if_false)? && !value.is_truthy() {
            default.unwrap_or("".into())
        } else {
            value
        })
    }),
    ("attr", |engine, value, args| {
        let [name] = args.exactly("attr", ["name"])?;
        Ok(engine.true_attribute(value, text(name)?)?.unwrap_or_else(|| engine.undefined(value, name)))
    }),
    ("length count", |engine, value, args| bare("length", args, length(engine, value)?)),
    ("list", |engine, value, args| bare("list", args, engine.arena.list(engine.collect(value)?))),
    ("first", |engine, value, args| {
        let first = engine.iterate(value)?.next().transpose()?;
        bare(
            "first",
            args,
            first.unwrap_or_else(|| engine.undefined_because("there is no first item: the list is empty")),
        )
    }),
    ("last", last),
    ("reverse", reverse),
    ("items", |engine, value, args| {
        let entries = engine.generator(|add| {
            if !value.is_undefined() {
                let view = Value::View(engine.arena.alloc(View { kind: ViewKind::Items, dict: mapping(value)? }));
                engine.collect(view)?.into_iter().for_each(add);
            }
            Ok(())
        });
        bare("items", args, entries?)
    }),
    ("join", |engine, value, args| {
        let [separator, attribute] = args.bind("join", ["d", "attribute"], 0)?;
        engine.join_values(separator.unwrap_or("".into()), &Key::new(attribute)?.of_each(engine, value)?)
    }),
    ("sum", sum),
    ("sort", sort),
    ("dictsort", dictsort),
    ("groupby", groupby),
    ("unique", unique),
    ("min", |engine, value, args| extreme(engine, value, args, Ordering::Less)),
    ("max", |engine, value, args| extreme(engine, value, args, Ordering::Greater)),
    ("batch", batch),
    ("slice", slice),
    ("map", map),
    ("select", |engine, value, args| select(engine, value, args, false, true)),
    ("reject", |engine, value, args| select(engine, value, args, false, false)),
    ("selectattr", |engine, value, args| select(engine, value, args, true, true)),
    ("rejectattr", |engine, value, args| select(engine, value, args, true, false)),
];

/// The part of each item that a filter looks at: its `attribute='a.0.b'`.
struct Key<'a> {
    path: Vec<Value<'a>>,
    default: Option<Value<'a>>,
    ignores_case: bool,
}

impl<'a> Key<'a> {
    fn new(attribute: Option<Value<'a>>) -> Outcome<Self> {
        let part = |part: &'a str| match part.parse() {
            Ok(index) if !part.starts_with(['-', '+']) => Value::Int(index),
            _ => Value::Str(part),
        };
        let path = match given(attribute) {
            Some(Value::Str(path) | Value::Markup(path)) => {
                python::allow_items(path.matches('.').count());
                path.split('.').map(part).collect()
            }
            other => Vec::from_iter(other),
        };
        Ok(Key { path, default: None, ignores_case: false })
    }

    fn for_order(attribute: Option<Value<'a>>, case_sensitive: Option<Value<'a>>) -> Outcome<Self> {
        Ok(Key { ignores_case: !flag(case_sensitive)?, ..Key::new(attribute)? })
    }

    fn of(&self, engine: &Engine<'a, '_>, mut item: Value<'a>) -> Outcome<Value<'a>> {
        for &part in &self.path {
            item = engine.item(item, part)?;
            item = self.default.filter(|_| item.is_undefined()).unwrap_or(item);
        }
        Ok(match item.as_str() {
            Some(text) if self.ignores_case && text.contains(|c: char| !c.is_ascii() || c.is_ascii_uppercase()) => {
                engine.arena.str(text.to_lowercase())
            }
            _ => item,
        })
    }

    fn of_each(&self, engine: &Engine<'a, '_>, items: Value<'a>) -> Outcome<Vec<Value<'a>>> {
        engine.collect(items)?.into_iter().map(|item| self.of(engine, item)).collect()
    }
}

/// The items in order, each after its key.
pub fn sorted<'a>(
    items: Vec<Value<'a>>,
    reverse: bool,
    key: impl Fn(Value<'a>) -> Outcome<Value<'a>>,
) -> Outcome<Vec<(Value<'a>, Value<'a>)>> {
    let mut keyed = items.into_iter().map(|item| Ok((key(item)?, item))).collect::<Outcome<Vec<_>>>()?;
    sort_by_key(&mut keyed, reverse, |(key, _)| key)?;
    Ok(keyed)
}

/// The first item whose key no other's key beats in this direction.
pub fn best<'a>(
    items: Vec<Value<'a>>,
    direction: Ordering,
    key: impl Fn(Value<'a>) -> Outcome<Value<'a>>,
) -> Outcome<Option<Value<'a>>> {
    let mut best: Option<(Value<'a>, Value<'a>)> = None;
    for item in items {
        let key = key(item)?;
        if best.map_or(Ok(Some(direction)), |(leading, _)| key.compare(leading))? == Some(direction) {
            best = Some((key, item));
        }
    }
    Ok(best.map(|(_, item)| item))
}

pub fn length<'a>(engine: &Engine<'a, '_>, value: Value<'a>) -> Outcome<usize> {
    budget::scan(value.as_str().map_or(0, str::len));
    match (python::usable(value)?, engine.runtime_object(value)) {
        (Value::Undefined(_), _) => Ok(0),
        (_, Some(RuntimeObject::Loop(state))) => engine.loop_length(state),
        (_, Some(RuntimeObject::Generator(_))) => Err("a generator has no length; add '| list'".into()),
        _ => value.length().ok_or_else(|| wrong_type("something with a length", value)),
    }
}

fn last<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let last = match value {
        Value::Object(_) | Value::Set(_) => return Err(wrong_type("a list (add '| list')", value)),
        Value::List(_) | Value::Markup(_) => python::item(value, Value::Int(-1))?,
        _ => engine.collect(value)?.pop(),
    };
    bare("last", args, last.unwrap_or_else(|| engine.undefined_because("there is no last item: the list is empty")))
}

fn reverse<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    args.exactly("reverse", [])?;
    if value.as_str().is_some() {
        return python::slice(engine.arena, value, [Value::None, Value::None, Value::Int(-1)]);
    }
    let items = engine.collect(value)?.into_iter().rev();
    if matches!(value, Value::Object(_) | Value::Set(_)) {
        Ok(engine.arena.list(items))
    } else {
        engine.generator_of(items)
    }
}

fn sum<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let [attribute, start] = args.bind("sum", ["attribute", "start"], 0)?;
    if start.and_then(Value::as_bytes).is_some() {
        return Err("sum() cannot add text; use 'join'".into());
    }
    let add = |total, item| Operator::Add.apply(engine, total, item);
    Key::new(attribute)?.of_each(engine, value)?.into_iter().try_fold(start.unwrap_or(Value::Int(0)), add)
}

fn sort<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let [reverse, case_sensitive, attribute] = args.bind("sort", ["reverse", "case_sensitive", "attribute"], 0)?;
    let keys = match attribute.and_then(Value::as_str) {
        Some(paths) => paths.split(',').map(|path| Key::for_order(Some(path.into()), case_sensitive)).collect(),
        None => Key::for_order(attribute, case_sensitive).map(|key| vec![key]),
    }?;
    let key = |item| Ok(engine.arena.tuple(&keys.iter().map(|key| key.of(engine, item)).collect::<Outcome<Vec<_>>>()?));
    Ok(engine.arena.list(sorted(engine.collect(value)?, flag(reverse)?, key)?.into_iter().map(|(_, item)| item)))
}

fn dictsort<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let [case_sensitive, by, reverse] = args.bind("dictsort", ["case_sensitive", "by", "reverse"], 0)?;
    let by = by.map_or(Ok("key"), text)?;
    let part = ["key", "value"].iter().position(|part| *part == by).ok_or("dictsort() sorts by 'key' or by 'value'")?;
    let key = Key::for_order(Some(part.into()), case_sensitive)?;
    let entries = mapping(value)?.iter().map(|(key, value)| engine.arena.tuple(&[key, value])).collect();
    Ok(engine
        .arena
        .list(sorted(entries, flag(reverse)?, |entry| key.of(engine, entry))?.into_iter().map(|pair| pair.1)))
}

fn groupby<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let ([attribute], [default, case_sensitive]) =
        args.split("groupby", ["attribute"], ["default", "case_sensitive"])?;
    let key = Key { default: given(default), ..Key::for_order(Some(attribute), case_sensitive)? };
    let keyed = sorted(engine.collect(value)?, false, |item| key.of(engine, item))?;
    let as_written = Key { ignores_case: false, ..key };
    let groups = engine.arena.new_list();
    for group in keyed.chunk_by(|a, b| a.0 == b.0) {
        let members = engine.arena.list(group.iter().map(|(_, item)| *item));
        groups.push(engine.arena.tuple(&[as_written.of(engine, group[0].1)?, members]));
    }
    Ok(Value::List(groups))
}

fn unique<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let [case_sensitive, attribute] = args.bind("unique", ["case_sensitive", "attribute"], 0)?;
    let key = Key::for_order(attribute, case_sensitive)?;
    let seen = engine.arena.empty_dict();
    engine.generator(|add| {
        for item in engine.iterate(value)? {
            let item = item?;
            if seen.insert(hashable(key.of(engine, item)?)?, Value::None).is_none() {
                add(item);
            }
        }
        Ok(())
    })
}

fn extreme<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>, direction: Ordering) -> Outcome<Value<'a>> {
    let [case_sensitive, attribute] = args.bind("min or max", ["case_sensitive", "attribute"], 0)?;
    let key = Key::for_order(attribute, case_sensitive)?;
    let found = best(engine.collect(value)?, direction, |item| key.of(engine, item))?;
    Ok(found.unwrap_or_else(|| engine.undefined_because("an empty list has no least or greatest item")))
}

fn batch<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let ([size], [fill]) = args.split("batch", ["linecount"], ["fill_with"])?;
    engine.generator(|add| {
        let size = positive(size)?;
        for row in engine.collect(value)?.chunks(size) {
            let padding = given(fill).map(|fill| std::iter::repeat_n(fill, size - row.len()));
            add(engine.arena.list(row.iter().copied().chain(padding.into_iter().flatten())));
        }
        Ok(())
    })
}

fn slice<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let ([columns], [fill]) = args.split("slice", ["slices"], ["fill_with"])?;
    engine.generator(|add| {
        let columns = positive(columns)?;
        let mut items = engine.collect(value)?.into_iter();
        let height = items.len() / columns;
        let taller = items.len() % columns;
        for column in 0..columns {
            let own = items.by_ref().take(height + usize::from(column < taller));
            add(engine.arena.list(own.chain(given(fill).filter(|_| column >= taller))));
        }
        Ok(())
    })
}

fn positive(value: Value<'_>) -> Outcome<usize> {
    usize::try_from(integer(value)?).ok().filter(|&size| size > 0).ok_or_else(|| "expected a size above zero".into())
}

/// Calls `visit` for each item, of which a false value such as `None` has none.
fn each<'a>(engine: &Engine<'a, '_>, value: Value<'a>, mut visit: impl FnMut(Value<'a>) -> Outcome<()>) -> Outcome<()> {
    if truth(value)? { engine.iterate(value)?.try_for_each(|item| visit(item?)) } else { Ok(()) }
}

/// The filter or test that the argument at `position` names, bound to the arguments after it.
fn named_step<'a>(
    engine: &Engine<'a, '_>,
    args: &Args<'a>,
    position: usize,
    is_test: bool,
) -> Option<impl Fn(Value<'a>) -> Outcome<Value<'a>>> {
    let name = *args.positional.get(position)?;
    let function = text(name).and_then(|name| find(name, is_test, engine.options.salt_extensions));
    let rest = Args { positional: args.positional[position + 1..].to_vec(), named: args.named.clone() };
    Some(move |item: Value<'a>| {
        let _level = budget::descend();
        let item = item.unless_faulty();
        function.clone()?(engine, item, &rest).map_err(|cause| python::naming(name.as_str().unwrap_or_default(), cause))
    })
}

fn map<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    engine.generator(|add| {
        if let Some(filter) = named_step(engine, args, 0, false) {
            return each(engine, value, |item| filter(item).map(&mut *add));
        }
        if !truth(value)? {
            return Ok(());
        }
        let ([attribute], [default]) = args.split("map", ["attribute"], ["default"])?;
        let key = Key { default: given(default), ..Key::new(Some(attribute))? };
        each(engine, value, |item| key.of(engine, item).map(&mut *add))
    })
}

fn select<'a>(
    engine: &Engine<'a, '_>,
    value: Value<'a>,
    args: &Args<'a>,
    by_attribute: bool,
    wanted: bool,
) -> Outcome<Value<'a>> {
    engine.generator(|add| {
        let attribute = by_attribute.then(|| args.positional.first().copied().ok_or("expected an attribute's name"));
        let key = Key::new(attribute.transpose()?)?;
        let test = named_step(engine, args, by_attribute.into(), true);
        each(engine, value, |item| {
            let subject = key.of(engine, item)?;
            if truth(test.as_ref().map_or(Ok(subject), |test| test(subject))?)? == wanted {
                add(item);
            }
            Ok(())
        })
    })
}
