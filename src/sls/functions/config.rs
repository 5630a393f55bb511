//! `config.*`: a key from the options, the grains or the pillar, whichever has it first.

use super::arguments::{delimiter, text};
use super::lookup::find;
use super::{Function, Outcome};
use crate::config::sdb;
use crate::model::argument::{flag, given};
use crate::model::merge::Strategy;
use crate::model::{CallError, Dict, Value, glob, json};
use crate::render::jinja::Args;
use crate::sls::scope::Scope;

/// What Salt's modules default to; it is searched last.
const MODULE_DEFAULTS: &str = include_str!("module_defaults.json");

pub const FUNCTIONS: &[(&str, Function)] = &[
    ("config.get", |scope, args| without_sdb(get(scope, args)?)),
    ("config.option", option),
    ("config.merge", merge),
    ("config.items", |scope, args| {
        args.exactly("config.items", [])?;
        Ok(scope.compilation.opts().into())
    }),
    ("config.dot_vals", |scope, args| {
        let start = format!("{}.", args.exactly("config.dot_vals", ["value"])?[0]);
        let [opts, _, _, master] = places(scope);
        let entries = master.iter().chain(opts.iter());
        Ok(scope.arena.dict(entries.filter(|(key, _)| key.as_str().is_some_and(|key| key.starts_with(&start)))).into())
    }),
];

/// The options, the grains, the pillar, and the master's options within the pillar.
fn places<'a>(scope: &Scope<'_, 'a>) -> [&'a Dict<'a>; 4] {
    let compilation = scope.compilation;
    let pillar = scope.compilation.pillar.get();
    let master = pillar.field("master").and_then(Value::as_dict).unwrap_or_else(|| scope.arena.empty_dict());
    [compilation.opts(), compilation.grains(), pillar, master]
}

/// Those of [`places`] that are not omitted, and then the defaults, if they may have a key that starts so.
fn searched<'a>(scope: &Scope<'_, 'a>, omitted: [Option<Value<'a>>; 4], start: &str) -> Vec<&'a Dict<'a>> {
    let kept = places(scope).into_iter().zip(omitted).filter(|&(_, omit)| !flag(omit, false)).map(|(place, _)| place);
    let defaults = Some(MODULE_DEFAULTS).filter(|defaults| defaults.contains(&format!("\"{start}")));
    kept.chain(defaults.and_then(|defaults| json::parse(scope.arena, defaults).ok()?.as_dict())).collect()
}

fn get<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let optional = ["default", "delimiter", "merge", "omit_opts", "omit_pillar", "omit_master", "omit_grains"];
    let ([key], [default, separator, strategy, opts, pillar, master, grains]) =
        args.split("config.get", ["key"], optional)?;
    let separator = delimiter(separator)?;
    let start = key.as_str().and_then(|key| key.split(separator).next()).unwrap_or_default();
    let places = match given(strategy) {
        None => searched(scope, [opts, grains, pillar, master], start),
        Some(strategy) => {
            let merge_lists = scope.run.config.opts().get("pillar_merge_lists").is_some_and(|on| on.is_truthy());
            let strategy =
                if strategy == "overwrite".into() { Strategy::Overwrite } else { Strategy::Recurse { merge_lists } };
            let merged = scope.arena.empty_dict();
            for place in searched(scope, [None; 4], start).into_iter().rev() {
                let wanted = place.iter().filter(|(key, _)| key.as_str().is_none_or(|key| key.starts_with(start)));
                strategy.merge_into(scope.arena, merged, scope.arena.dict(wanted));
            }
            vec![merged]
        }
    };
    let found = places.into_iter().find_map(|place| find(place, key, separator).transpose()).transpose()?;
    Ok(found.or(default).unwrap_or("".into()))
}

/// Only `config.get` looks up a URI that it finds in the grains or the pillar.
fn without_sdb(value: Value<'_>) -> Outcome<'_> {
    if sdb::is_uri(value) { Err(CallError::needs_python("the key takes its value from sdb, which")) } else { Ok(value) }
}

fn option<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let optional = ["default", "omit_opts", "omit_grains", "omit_pillar", "omit_master", "omit_all", "wildcard"];
    let ([name], [default, opts, grains, pillar, master, all, wildcard]) =
        args.split("config.option", ["value"], optional)?;
    let name = text("value", name)?;
    let default = given(default);
    let omitted = if flag(all, false) { [all; 4] } else { [opts, grains, pillar, master] };
    if !flag(wildcard, false) {
        let found = searched(scope, omitted, name).into_iter().find_map(|place| place.field(name));
        return Ok(found.or(default).unwrap_or("".into()));
    }
    let fits = |(key, _): &(Value<'a>, Value<'a>)| key.as_str().is_some_and(|key| glob::matches(name, key));
    let mut places = searched(scope, omitted, "");
    let defaults = places.pop();
    let found = scope.arena.dict(places.into_iter().rev().flat_map(Dict::iter).filter(fits));
    for (key, value) in defaults.into_iter().flat_map(Dict::iter).filter(fits).filter(|&(key, _)| !found.contains(key))
    {
        found.push_new(key, value);
    }
    Ok(default.filter(|_| found.is_empty()).unwrap_or(found.into()))
}

fn merge<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let ([name], [default, omit_opts, omit_master, omit_pillar]) =
        args.split("config.merge", ["value"], ["default", "omit_opts", "omit_master", "omit_pillar"])?;
    let (name, [opts, _, pillar, master]) = (text("value", name)?, places(scope));
    let places = [(opts, omit_opts), (master, omit_master), (pillar, omit_pillar)].into_iter();
    let values = places.filter(|&(_, omit)| !flag(omit, false)).filter_map(|(place, _)| given(place.field(name)));
    let joined = values.reduce(|first, next| match (first, next, first.as_items().zip(next.as_items())) {
        (Value::Dict(first), Value::Dict(next), _) => {
            // Salt changes the later one in place.
            next.update(first);
            next.into()
        }
        (_, _, Some((first, next))) => scope.arena.list([first, next].concat()),
        _ => first,
    });
    let of_module = || searched(scope, [Some(true.into()); 4], name).first()?.field(name);
    Ok(joined.or_else(of_module).or(default).unwrap_or("".into()))
}
