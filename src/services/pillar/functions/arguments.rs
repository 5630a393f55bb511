//! Reading the arguments of a function.

use crate::model::Value;
use crate::model::text::{brief, suggestion};
use crate::render::jinja::Args;

pub fn text<'a>(name: &str, value: Value<'a>) -> Result<&'a str, String> {
    value.as_str().ok_or_else(|| wrong_type(name, "text", value))
}

pub fn wrong_type(name: &str, wanted: &str, value: Value<'_>) -> String {
    match value {
        Value::Undefined(missing) => missing.message(),
        _ => format!("'{name}' must be {wanted}, not {}", value.type_name()),
    }
}

/// Passing `None` is the same as passing nothing.
pub fn given(value: Option<Value<'_>>) -> Option<Value<'_>> {
    value.filter(|value| !value.is_none())
}

pub fn text_or<'a>(name: &str, value: Option<Value<'a>>, default: &'a str) -> Result<&'a str, String> {
    given(value).map_or(Ok(default), |value| text(name, value))
}

pub fn flag(value: Option<Value<'_>>, default: bool) -> bool {
    value.map_or(default, Value::is_truthy)
}

pub fn delimiter<'a>(value: Option<Value<'a>>) -> Result<&'a str, String> {
    Some(text_or("delimiter", value, ":")?).filter(|text| !text.is_empty()).ok_or("'delimiter' is empty".into())
}

/// For a function with `*args`: its keyword parameters. Any other is refused.
pub fn keywords<'a, const N: usize>(
    function: &str,
    args: &Args<'a>,
    names: [&str; N],
) -> Result<[Option<Value<'a>>; N], String> {
    if let Some((name, _)) = args.named.iter().find(|(name, _)| !names.contains(name)) {
        return Err(format!(
            "{function}() does not support the parameter '{}'{}",
            brief(name),
            suggestion(name, names)
        ));
    }
    Ok(names.map(|name| args.named.iter().find(|(other, _)| *other == name).map(|&(_, value)| value)))
}
