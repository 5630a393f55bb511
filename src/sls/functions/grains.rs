//! `grains.*`, over the minion's grains.

use super::Function;
use super::arguments::{delimiter, keywords};
use super::lookup::{filter_by, find, find_each};
use crate::model::text::parse_int;
use crate::model::{Arena, Dict, Value, merge, sort_by_key};

pub const FUNCTIONS: &[(&str, Function)] = &[
    ("grains.get", GET),
    ("grains.fetch", GET),
    ("grains.has_value", |scope, args| {
        let [key] = args.exactly("grains.has_value", ["key"])?;
        Ok(find(scope.compilation.grains(), key, ":")?.is_some().into())
    }),
    ("grains.equals", |scope, args| {
        let [key, value] = args.exactly("grains.equals", ["key", "value"])?;
        let found = find(scope.compilation.grains(), key, ":")?.unwrap_or("".into());
        Ok((found.to_string() == value.to_string()).into())
    }),
    ("grains.items", |scope, args| {
        let [sanitize] = args.bind("grains.items", ["sanitize"], 0)?;
        Ok(sanitized(scope.arena, merge::shallow_copy(scope.arena, scope.compilation.grains()), sanitize))
    }),
    ("grains.item", |scope, args| {
        let [default, separator, sanitize] = keywords("grains.item", &args, ["default", "delimiter", "sanitize"])?;
        let grains = scope.compilation.grains();
        let default = default.unwrap_or("".into());
        let found = find_each(scope.arena, grains, &args.positional, default, delimiter(separator)?)?;
        Ok(sanitized(scope.arena, found, sanitize))
    }),
    ("grains.ls", |scope, args| {
        args.exactly("grains.ls", [])?;
        let mut names: Vec<_> = scope.compilation.grains().keys().collect();
        sort_by_key(&mut names, false, |name| name)?;
        Ok(scope.arena.list(names))
    }),
    ("grains.filter_by", |scope, args| {
        filter_by(scope.arena, scope.compilation.grains(), "grains.filter_by", "grain", args)
    }),
];

const GET: Function = |scope, args| {
    let ([key], [default, separator, ordered]) =
        args.split("grains.get", ["key"], ["default", "delimiter", "ordered"])?;
    let found = find(scope.compilation.grains(), key, delimiter(separator)?)?;
    let is_shared = matches!(ordered, None | Some(Value::Bool(true)));
    let found = found.map(|found| if is_shared { found } else { merge::deep_copy(scope.arena, found) });
    Ok(found.or(default).unwrap_or("".into()))
};

fn sanitized<'a>(arena: &'a Arena, grains: &'a Dict<'a>, sanitize: Option<Value<'a>>) -> Value<'a> {
    let is_on = |value: Value<'a>| match value.as_str().and_then(|text| parse_int(arena, text, 10)).unwrap_or(value) {
        Value::Str(text) => text.eq_ignore_ascii_case("true"),
        other => other.as_float().map_or(other.is_truthy(), |number| number >= 1.0),
    };
    for (key, value) in grains.iter().filter(|_| sanitize.is_some_and(is_on)) {
        let blanked = match key.as_str() {
            Some("id" | "host" | "localhost" | "nodename") => "MINION".into(),
            Some("domain") => "DOMAINNAME".into(),
            Some("fqdn") => "MINION.DOMAINNAME".into(),
            Some("serialnumber") => {
                let serial = value.to_string();
                let kept = serial.chars().count() * 3 / 4;
                arena.str(serial.chars().enumerate().map(|(at, c)| if at < kept { c } else { 'X' }).collect::<String>())
            }
            _ => continue,
        };
        grains.insert(key, blanked);
    }
    grains.into()
}
