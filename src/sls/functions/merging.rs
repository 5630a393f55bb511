//! The functions of `slsutil` and `defaults` that merge data.

use super::Function;
use super::arguments::{dict, text_or};
use crate::model::argument::flag;
use crate::model::merge::{Strategy, copy_dict, deep_copy, update};
use crate::model::text::shorten;
use crate::model::wrong_type;
use crate::model::{Arena, Dict, Value};

const MERGE_OPTIONS: [&str; 3] = ["strategy", "renderer", "merge_lists"];
const DEFAULTS_OPTIONS: [&str; 3] = ["merge_lists", "in_place", "convert_none"];

pub const FUNCTIONS: &[(&str, Function)] = &[
    ("slsutil.update", |scope, args| {
        let ([target, source], [recursive, merge_lists]) =
            args.split("slsutil.update", ["dest", "upd"], ["recursive_update", "merge_lists"])?;
        let target = dict("dest", target)?;
        let source = dict("upd", source)?;
        match flag(recursive, true) {
            true => update(scope.arena, target, source, flag(merge_lists, false)),
            false => target.update(source),
        }
        Ok(target.into())
    }),
    ("slsutil.merge", |scope, args| {
        let ([first, second], options) = args.split("slsutil.merge", ["obj_a", "obj_b"], MERGE_OPTIONS)?;
        Ok(merged(scope.arena, dict("obj_a", first)?, dict("obj_b", second)?, options)?.into())
    }),
    ("slsutil.merge_all", |scope, args| {
        let ([all], options) = args.split("slsutil.merge_all", ["lst"], MERGE_OPTIONS)?;
        let mut all = all.as_items().ok_or_else(|| wrong_type("lst", "a list", all))?.into_iter();
        let add = |so_far, next| merged(scope.arena, so_far, dict("each item", next)?, options);
        Ok(all.try_fold(scope.arena.empty_dict(), add)?.into())
    }),
    ("defaults.deepcopy", |scope, args| Ok(deep_copy(scope.arena, args.exactly("defaults.deepcopy", ["source"])?[0]))),
    ("defaults.merge", |scope, args| {
        let ([target, source], [merge_lists, in_place, converts]) =
            args.split("defaults.merge", ["dest", "src"], DEFAULTS_OPTIONS)?;
        let target = destination(scope.arena, target, in_place, converts)?;
        update(scope.arena, target, or_empty(scope.arena, "src", source, converts)?, flag(merge_lists, false));
        Ok(target.into())
    }),
    ("defaults.update", |scope, args| {
        let ([nodes, defaults], [merge_lists, in_place, converts]) =
            args.split("defaults.update", ["dest", "defaults"], DEFAULTS_OPTIONS)?;
        let arena = scope.arena;
        let nodes = destination(scope.arena, nodes, in_place, converts)?;
        for (name, own) in nodes.iter() {
            let both = copy_dict(arena, or_empty(arena, "defaults", defaults, converts)?);
            update(arena, both, or_empty(arena, "each value of dest", own, converts)?, flag(merge_lists, true));
            nodes.insert(name, both.into());
        }
        Ok(nodes.into())
    }),
];

fn merged<'a>(
    arena: &'a Arena,
    first: &'a Dict<'a>,
    second: &'a Dict<'a>,
    [strategy, renderer, merge_lists]: [Option<Value<'a>>; 3],
) -> Result<&'a Dict<'a>, String> {
    let renderer = text_or("renderer", renderer, "yaml")?;
    let is_yamlex = renderer.rsplit('|').next() == Some("yamlex") || renderer.starts_with("yamlex_");
    let recursed = |merge_lists| {
        let both = copy_dict(arena, first);
        update(arena, both, second, merge_lists);
        both
    };
    Ok(match (text_or("strategy", strategy, "smart")?, is_yamlex) {
        ("aggregate", _) | ("smart", true) => {
            let both = copy_dict(arena, first);
            Strategy::Aggregate.merge_into(arena, both, second);
            both
        }
        ("smart" | "recurse", _) => recursed(flag(merge_lists, false)),
        ("none", _) => recursed(false),
        ("overwrite", _) => {
            // Salt replaces these in the caller's dict too.
            for (key, value) in second.iter().filter(|&(key, _)| first.contains(key)) {
                _ = first.insert(key, value);
            }
            recursed(flag(merge_lists, false))
        }
        ("list", _) => {
            arena.dict(first.iter().map(|(key, own)| (key, second.get(key).map_or(own, |new| arena.list([own, new])))))
        }
        (other, _) => return Err(format!("there is no strategy '{}'", shorten(other))),
    })
}

fn destination<'a>(
    arena: &'a Arena,
    value: Value<'a>,
    in_place: Option<Value<'a>>,
    converts: Option<Value<'a>>,
) -> Result<&'a Dict<'a>, String> {
    if flag(in_place, true) {
        dict("dest", value)
    } else {
        Ok(copy_dict(arena, or_empty(arena, "dest", value, converts)?))
    }
}

fn or_empty<'a>(
    arena: &'a Arena,
    name: &str,
    value: Value<'a>,
    converts: Option<Value<'a>>,
) -> Result<&'a Dict<'a>, String> {
    if value.is_none() && flag(converts, true) { Ok(arena.empty_dict()) } else { dict(name, value) }
}
