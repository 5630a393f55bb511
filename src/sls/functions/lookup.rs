//! The look-ups that `grains`, `pillar` and `config` share.

use super::Outcome;
use crate::model::wrong_type;
use crate::model::{Arena, Dict, Value, glob, lookup, merge};
use crate::render::jinja::Args;

/// `key` is a delimited path, a number, or a list of a path's parts.
pub fn find<'a>(data: &'a Dict<'a>, key: Value<'a>, delimiter: &str) -> Result<Option<Value<'a>>, String> {
    if let Some(path) = key.as_str() {
        return Ok(lookup::traverse(data.into(), path, delimiter));
    }
    let parts = key.as_items().or(key.is_integer().then(|| vec![key])).ok_or_else(|| wrong_type("key", "text", key))?;
    Ok(parts.into_iter().try_fold(data.into(), |data: Value<'a>, part| match (data, part.as_str()) {
        (_, Some(part)) => lookup::step(data, part),
        (Value::Dict(dict), None) => dict.get(part),
        (_, None) => lookup::step(data, &part.to_string()),
    }))
}

/// Each key with its value.
pub fn find_each<'a>(
    arena: &'a Arena,
    data: &'a Dict<'a>,
    keys: &[Value<'a>],
    default: Value<'a>,
    delimiter: &str,
) -> Result<&'a Dict<'a>, String> {
    let found = arena.empty_dict();
    for &key in keys {
        if matches!(key, Value::List(_)) {
            return Err(wrong_type("key", "text", key));
        }
        found.insert(key, find(data, key, delimiter)?.unwrap_or(default));
    }
    Ok(found)
}

/// `grains.filter_by` and `pillar.filter_by`, whose second parameter is named `selector`.
pub fn filter_by<'a>(
    arena: &'a Arena,
    data: &'a Dict<'a>,
    function: &str,
    selector: &str,
    args: Args<'a>,
) -> Outcome<'a> {
    let required = if selector == "grain" { 1 } else { 2 };
    let [table, key, extra, default, base] =
        args.bind(function, ["lookup_dict", selector, "merge", "default", "base"], required)?;
    let table = Value::from(table);
    let table = table.as_dict().ok_or_else(|| wrong_type("lookup_dict", "a dict", table))?;
    let candidates = match find(data, key.unwrap_or("os_family".into()), ":")? {
        Some(Value::List(list)) => list.to_vec(),
        other => other.into_iter().collect(),
    };
    let entry_for = |candidate: Value<'a>| {
        let candidate = candidate.to_string();
        let fits = |pattern: &str| pattern == candidate || glob::matches(pattern, &candidate);
        let entry = table.iter().find(|(key, _)| key.as_str().map_or_else(|| fits(&key.to_string()), fits));
        entry.map(|(_, value)| value).filter(|value| !value.is_none())
    };
    let chosen = candidates.into_iter().find_map(entry_for).or_else(|| table.get(default.unwrap_or("default".into())));
    let chosen = match (base.filter(|base| base.is_truthy()).and_then(|base| table.get(base)), chosen.into()) {
        (Some(base), Value::None) => base,
        (Some(Value::Dict(base)), Value::Dict(chosen)) => {
            let both = merge::copy_dict(arena, base);
            merge::update(arena, both, chosen, false);
            both.into()
        }
        (Some(Value::Dict(_)), _) => return Err("the base entry is a dict, so the chosen one must be too".into()),
        (_, chosen) => chosen,
    };
    match (chosen, extra.filter(|extra| extra.is_truthy() || extra.is_undefined())) {
        (_, Some(Value::Undefined(missing))) if missing.strict => Err(missing.message().into()),
        (_, None | Some(Value::Undefined(_))) => Ok(chosen),
        (Value::None, Some(extra @ Value::Dict(_))) => Ok(extra),
        (Value::Dict(dict), Some(Value::Dict(extra))) => {
            merge::update(arena, dict, merge::copy_dict(arena, extra), false);
            Ok(chosen)
        }
        (_, Some(Value::Dict(_))) => Err(format!("cannot merge a dict into the chosen {}", chosen.type_name()).into()),
        (_, Some(extra)) => Err(wrong_type("merge", "a dict", extra).into()),
    }
}
