//! `grains.*` and `pillar.get`.

use super::{Function, Outcome};
use crate::model::{Dict, Value, lookup};

pub const FUNCTIONS: &[(&str, Function)] = &[
    ("grains.get", |scope, args| {
        let ([key], [default, delimiter, _]) =
            args.split("grains.get", ["key"], ["default", "delimiter", "ordered"])?;
        get(scope.compilation.grains(), key, default, delimiter)
    }),
    ("pillar.get", |scope, args| {
        let ([key], [default]) = args.split("pillar.get", ["key"], ["default"])?;
        get(scope.compilation.pillar.get(), key, default, None)
    }),
];

fn get<'a>(
    data: &'a Dict<'a>,
    key: Value<'a>,
    default: Option<Value<'a>>,
    delimiter: Option<Value<'a>>,
) -> Outcome<'a> {
    let delimiter = delimiter.and_then(Value::as_str).unwrap_or(":");
    Ok(lookup::traverse(data.into(), &key.to_string(), delimiter).or(default).unwrap_or("".into()))
}
