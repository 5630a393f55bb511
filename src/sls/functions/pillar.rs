//! `pillar.*`, over the pillar that templates see. Those that would compile it again are refused.

use super::arguments::{delimiter, keywords, text};
use super::lookup::{filter_by, find, find_each};
use super::{Function, Outcome};
use crate::model::argument::{flag, given};
use crate::model::{Value, budget, merge};
use crate::render::jinja::Args;
use crate::sls::location::{Location, Node, join};
use crate::sls::scope::Scope;

pub const FUNCTIONS: &[(&str, Function)] = &[
    ("pillar.get", get),
    ("pillar.fetch", get),
    ("pillar.item", item),
    ("pillar.items", items),
    ("pillar.data", items),
    ("pillar.ls", |scope, args| {
        Ok(scope.arena.list(items(scope, args)?.as_dict().into_iter().flat_map(|found| found.keys())))
    }),
    ("pillar.raw", |scope, args| {
        let [key, unmask] = args.bind("pillar.raw", ["key", "unmask"], 0)?;
        as_it_is([None, None], unmask)?;
        let pillar = scope.compilation.pillar.get();
        Ok(match key.filter(|key| key.is_truthy()) {
            Some(key) => pillar.get(key).unwrap_or_else(|| scope.arena.empty_dict().into()),
            None => merge::shallow_copy(scope.arena, pillar).into(),
        })
    }),
    ("pillar.keys", |scope, args| {
        let ([key], [separator, _]) = args.split("pillar.keys", ["key"], ["delimiter", "unmask"])?;
        let found = find(scope.compilation.pillar.get(), key, delimiter(separator)?)?.ok_or_else(|| not_found(key))?;
        let found = found.as_dict().ok_or_else(|| format!("the pillar key {key:?} does not hold a dict"))?;
        Ok(scope.arena.list(found.keys()))
    }),
    ("pillar.filter_by", |scope, args| {
        filter_by(scope.arena, scope.compilation.pillar.get(), "pillar.filter_by", "pillar", args)
    }),
    ("pillar.file_exists", |scope, args| {
        let ([path], [saltenv]) = args.split("pillar.file_exists", ["path"], ["saltenv"])?;
        let path = text("path", path)?;
        let saltenv = saltenv.filter(|env| env.is_truthy());
        let environments = scope.compilation.environments.iter();
        let environments = environments.filter(|env| saltenv.is_none_or(|name| name.as_str() == Some(&env.name)));
        for root in environments.flat_map(|environment| &environment.roots) {
            if Location::new(scope.compilation, &join(&root.path, path))?.node()? == Some(Node::File) {
                return Ok(true.into());
            }
        }
        Ok(false.into())
    }),
];

fn get<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let optional = ["default", "merge", "merge_nested_lists", "delimiter", "pillarenv", "saltenv", "unmask"];
    let ([key], [default, merges, merge_lists, separator, pillarenv, saltenv, unmask]) =
        args.split("pillar.get", ["key"], optional)?;
    as_it_is([pillarenv, saltenv], unmask)?;
    let option = |name| scope.run.config.opts().get(name).is_some_and(|value| value.is_truthy());
    let found = find(scope.compilation.pillar.get(), key, delimiter(separator)?)?;
    Ok(match (default, found) {
        (Some(Value::Dict(default)), None | Some(Value::Dict(_))) if flag(merges, false) => {
            let merged = merge::copy_dict(scope.arena, default);
            if let Some(Value::Dict(found)) = found {
                let merge_lists = given(merge_lists).map_or_else(|| option("pillar_merge_lists"), Value::is_truthy);
                merge::update(scope.arena, merged, found, merge_lists);
            }
            merged.into()
        }
        (Some(default @ Value::List(_)), None | Some(Value::List(_))) if flag(merges, false) => {
            let own = merge::deep_copy(scope.arena, default).as_items().unwrap_or_default();
            let found = found.and_then(Value::as_items).unwrap_or_default();
            budget::spend(own.len() * found.len() / 4);
            scope.arena.list(own.iter().chain(found.iter().filter(|item| !own.contains(item))).copied())
        }
        (_, Some(value)) | (Some(value), None) => value,
        (None, None) if option("pillar_raise_on_missing") => return Err(not_found(key).into()),
        (None, None) => "".into(),
    })
}

fn item<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let [default, separator, pillarenv, saltenv, unmask] =
        keywords("pillar.item", &args, ["default", "delimiter", "pillarenv", "saltenv", "unmask"])?;
    as_it_is([pillarenv, saltenv], unmask)?;
    let pillar = scope.compilation.pillar.get();
    let default = given(default).unwrap_or("".into());
    Ok(find_each(scope.arena, pillar, &args.positional, default, delimiter(separator)?)?.into())
}

fn items<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let [pillarenv, saltenv, unmask] = keywords("pillar.items", &args, ["pillarenv", "saltenv", "unmask"])?;
    if !args.positional.is_empty() {
        return item(scope, args);
    }
    if !scope.compilation.has_whole_pillar {
        return Err("without keys it would compile the pillar within itself, which is not supported".into());
    }
    as_it_is([pillarenv, saltenv], unmask)?;
    Ok(merge::copy_dict(scope.arena, scope.compilation.pillar.get()).into())
}

fn as_it_is(environments: [Option<Value<'_>>; 2], unmask: Option<Value<'_>>) -> Result<(), String> {
    if environments.into_iter().any(|env| given(env).is_some()) {
        return Err("'pillarenv' and 'saltenv' would compile the pillar within itself, which is not supported".into());
    }
    if flag(given(unmask), true) { Ok(()) } else { Err("'unmask=False' is not supported".into()) }
}

fn not_found(key: Value<'_>) -> String {
    format!("there is no pillar key {key:?}")
}
