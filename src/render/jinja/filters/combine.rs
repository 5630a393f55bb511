//! The parts of Python's `itertools` that Salt offers as filters.

use super::Table;
use super::serialize::if_defined;
use crate::model::argument::given;
use crate::model::{Value, budget};
use crate::render::jinja::python::{self, integer, truth};
use crate::render::jinja::run::Engine;
use crate::render::jinja::{Args, Outcome};

pub const SALT: Table = &[
    ("zip", |engine, value, args| if_defined(value, || zip(engine, "zip", value, args))),
    ("zip_longest", |engine, value, args| if_defined(value, || zip(engine, "zip_longest", value, args))),
    ("compress", |engine, value, args| if_defined(value, || compress(engine, value, args))),
    ("product", |engine, value, args| if_defined(value, || product(engine, value, args))),
    ("permutations", |engine, value, args| {
        choose(engine, value, args.bind("permutations", ["r"], 0)?[0], false, |earlier, next| !earlier.contains(&next))
    }),
    ("combinations", |engine, value, args| {
        choose(engine, value, args.bind("combinations", ["r"], 1)?[0], false, |earlier, next| {
            earlier.last() < Some(&next)
        })
    }),
    ("combinations_with_replacement", |engine, value, args| {
        let [size] = args.bind("combinations_with_replacement", ["r"], 1)?;
        choose(engine, value, size, true, |earlier, next| earlier.last() <= Some(&next))
    }),
];

/// Whether the item at a position may follow those at the earlier ones.
type Rule = fn(&[usize], usize) -> bool;

fn columns<'a>(engine: &Engine<'a, '_>, name: &str, first: Value<'a>, args: &Args<'a>) -> Outcome<Vec<Vec<Value<'a>>>> {
    let all = std::iter::once(&first).chain(args.only_positional(name)?);
    all.map(|&column| engine.collect(column).inspect(|items| python::allow_items(items.len()))).collect()
}

fn zip<'a>(engine: &Engine<'a, '_>, name: &str, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let mut args = args.clone();
    let option = args.take_named(if name == "zip" { "strict" } else { "fillvalue" });
    let columns = columns(engine, name, value, &args)?;
    let shortest = columns.iter().map(Vec::len).min();
    let longest = columns.iter().map(Vec::len).max();
    if name == "zip" && python::flag(option)? && shortest != longest {
        return Err("zip() was given lists of different lengths".into());
    }
    let row = |row: usize| Vec::from_iter(columns.iter().map(|column| column.get(row).copied().or(option).into()));
    let rows = if name == "zip" { shortest } else { longest };
    engine.generator_of((0..rows.unwrap_or(0)).map(|number| engine.arena.tuple(&row(number))))
}

fn compress<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let mut pairs = engine.iterate(value)?.zip(engine.iterate(args.exactly("compress", ["selectors"])?[0])?);
    engine.generator(|add| {
        pairs.try_for_each(|(item, selector)| {
            if truth(selector?)? {
                add(item?);
            }
            Ok(())
        })
    })
}

fn product<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let mut args = args.clone();
    let times = args.take_named("repeat").map_or(Ok(1), size)?;
    let columns = columns(engine, "product", value, &args)?;
    arrange(engine, &columns, columns.len().saturating_mul(times), |_, _| true)
}

fn choose<'a>(
    engine: &Engine<'a, '_>,
    value: Value<'a>,
    length: Option<Value<'a>>,
    repeats: bool,
    rule: Rule,
) -> Outcome<Value<'a>> {
    if_defined(value, || {
        let items = engine.collect(value)?;
        match given(length).map_or(Ok(items.len()), size)? {
            length if length > items.len() && !repeats => engine.generator_of([]),
            length => arrange(engine, &[items], length, rule),
        }
    })
}

fn size(value: Value<'_>) -> Outcome<usize> {
    integer(value)?.try_into().map_err(|_| "expected a size that is not negative".into())
}

/// Every tuple of this length that takes from each column in turn and obeys the rule.
fn arrange<'a>(engine: &Engine<'a, '_>, columns: &[Vec<Value<'a>>], length: usize, rule: Rule) -> Outcome<Value<'a>> {
    python::allow_items(length);
    let column = |place: usize| &columns[place % columns.len()];
    engine.generator(|add| {
        let mut chosen = Vec::new();
        let mut from = 0;
        loop {
            let place = chosen.len();
            let is_allowed = |&next: &usize| {
                budget::spend(1 + place / 16);
                rule(&chosen, next)
            };
            if place == length {
                add(engine.arena.tuple(&Vec::from_iter((0..length).map(|place| column(place)[chosen[place]]))));
            } else if let Some(next) = (from..column(place).len()).find(is_allowed) {
                chosen.push(next);
                from = 0;
                continue;
            }
            let Some(last) = chosen.pop() else { return Ok(()) };
            from = last + 1;
        }
    })
}
