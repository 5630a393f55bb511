//! `match.*`: whether a target means this minion.

use super::arguments::{delimiter, dict, text_or};
use super::{Function, Outcome};
use crate::model::argument::{flag, given};
use crate::model::lookup::Pattern;
use crate::model::target::{Error, Kind, Subject};
use crate::model::wrong_type;
use crate::model::{Value, merge};
use crate::render::jinja::{Args, TemplateHost};
use crate::sls::scope::Scope;
use crate::targeting::target_text;

pub const FUNCTIONS: &[(&str, Function)] = &[
    ("match.glob", |scope, args| by_id(scope, "match.glob", Kind::Glob, args)),
    ("match.pcre", |scope, args| by_id(scope, "match.pcre", Kind::Pcre, args)),
    ("match.list", |scope, args| by_id(scope, "match.list", Kind::List, args)),
    ("match.compound", |scope, args| by_id(scope, "match.compound", Kind::Compound(Pattern::Glob), args)),
    ("match.grain", |scope, args| by_data(scope, "match.grain", Kind::Grain(Pattern::Glob), args)),
    ("match.grain_pcre", |scope, args| by_data(scope, "match.grain_pcre", Kind::Grain(Pattern::Regex), args)),
    ("match.pillar", |scope, args| by_data(scope, "match.pillar", Kind::Pillar(Pattern::Glob), args)),
    ("match.pillar_pcre", |scope, args| by_data(scope, "match.pillar_pcre", Kind::Pillar(Pattern::Regex), args)),
    ("match.ipcidr", |scope, args| {
        let [target] = args.exactly("match.ipcidr", ["tgt"])?;
        Ok(matches(scope, Kind::Subnet, target, None, ":")?.into())
    }),
    ("match.filter_by", |scope, args| {
        let optional = ["tgt_type", "minion_id", "merge", "merge_lists", "default"];
        let ([table], [kind, id, extra, merge_lists, default]) = args.split("match.filter_by", ["lookup"], optional)?;
        let table = dict("lookup", table)?;
        let kind = named_kind(kind)?;
        for (target, value) in table.iter() {
            if !matches(scope, kind, target, id, ":")? {
                continue;
            }
            let Some(extra) = extra.filter(|extra| extra.is_truthy()) else { return Ok(value) };
            let extra = merge::copy_dict(scope.arena, dict("merge", extra)?);
            if value.is_none() {
                return Ok(extra.into());
            }
            merge::update(scope.arena, dict("the chosen value", value)?, extra, flag(merge_lists, false));
            return Ok(value);
        }
        Ok(table.get(default.unwrap_or("default".into())).into())
    }),
    ("match.search_by", |scope, args| {
        let ([table], [kind, id]) = args.split("match.search_by", ["lookup"], ["tgt_type", "minion_id"])?;
        let kind = named_kind(kind)?;
        let found = scope.arena.new_list();
        for (name, targets) in dict("lookup", table)?.iter() {
            for target in targets.as_items().ok_or_else(|| wrong_type("each value", "a list of targets", targets))? {
                found.extend(matches(scope, kind, target, id, ":")?.then_some(name));
            }
        }
        Ok(Some(Value::List(found)).filter(|found| found.is_truthy()).into())
    }),
];

fn named_kind(name: Option<Value<'_>>) -> Result<Kind, String> {
    // The function that Salt looks up under this name is spelled `list_`.
    Kind::named(text_or("tgt_type", name, "compound")?.trim_end_matches('_')).map_err(|error| error.to_string())
}

fn by_id<'a>(scope: &Scope<'_, 'a>, function: &str, kind: Kind, args: Args<'a>) -> Outcome<'a> {
    let ([target], [id]) = args.split(function, ["tgt"], ["minion_id"])?;
    Ok(matches(scope, kind, target, id, ":")?.into())
}

fn by_data<'a>(scope: &Scope<'_, 'a>, function: &str, kind: Kind, args: Args<'a>) -> Outcome<'a> {
    let ([target], [separator]) = args.split(function, ["tgt"], ["delimiter"])?;
    Ok(matches(scope, kind, target, None, delimiter(separator)?)?.into())
}

fn matches<'a>(
    scope: &Scope<'_, 'a>,
    kind: Kind,
    target: Value<'a>,
    id: Option<Value<'a>>,
    delimiter: &str,
) -> Result<bool, String> {
    let id = given(id).map(|id| id.to_string()).filter(|id| !id.is_empty());
    let own = scope.compilation.subject();
    // Salt's functions match against no pillar, even with `ext_pillar_first`.
    let subject = Subject { id: id.as_deref().unwrap_or(own.id), pillar: scope.arena.empty_dict().into(), ..own };
    match subject.matches(kind, &target_text(kind, target)?, delimiter) {
        Err(error @ Error::Malformed(_)) => {
            scope.warn(&format!("{target:?} matches nothing: {error}"));
            Ok(false)
        }
        outcome => outcome.map_err(|error| error.to_string()),
    }
}
