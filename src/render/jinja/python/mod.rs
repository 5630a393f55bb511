//! Python's operators, conversions and methods. Most need only an arena, so functions can share them.

mod braces;
mod bytes;
mod containers;
mod operators;
mod percent;
mod sequences;
mod spec;
pub mod strings;

use num_bigint::BigInt;
use num_traits::FromPrimitive;

pub use bytes::encode;
pub(super) use containers::{dict_entries, set_operation, update};
pub(super) use operators::{Operator, signed};
pub use percent::percent;
pub use sequences::{char_range, item, item_at, slice};

use super::run::Engine;
use super::{Args, Outcome};
use crate::model::text::{parse_float, parse_int};
use crate::model::{Arena, Value, budget};

/// Fails for a value that is strictly undefined.
#[inline]
pub fn usable(value: Value<'_>) -> Outcome<Value<'_>> {
    match value {
        Value::Undefined(missing) if missing.strict => Err(missing.message()),
        _ => Ok(value),
    }
}

#[inline]
pub fn truth(value: Value<'_>) -> Outcome<bool> {
    Ok(usable(value)?.is_truthy())
}

/// An optional argument that switches something on.
pub fn flag(value: Option<Value<'_>>) -> Outcome<bool> {
    value.map_or(Ok(false), truth)
}

/// Text that is about to be read, which is charged for.
pub fn text(value: Value<'_>) -> Outcome<&str> {
    value.as_str().inspect(|text| budget::scan(text.len())).ok_or_else(|| wrong_type("text", value))
}

/// Bytes, or the UTF-8 of text.
pub fn binary(value: Value<'_>) -> Outcome<&[u8]> {
    value.as_bytes().inspect(|bytes| budget::scan(bytes.len())).ok_or_else(|| wrong_type("text or bytes", value))
}

pub fn integer(value: Value<'_>) -> Outcome<i64> {
    let wanted = if value.is_integer() { "an integer of at most 64 bits" } else { "an integer" };
    value.as_int().ok_or_else(|| wrong_type(wanted, value))
}

/// An integer, with a negative one counting as zero.
pub fn count(value: Value<'_>) -> Outcome<usize> {
    Ok(usize::try_from(integer(value)?).unwrap_or(0))
}

pub fn number(value: Value<'_>) -> Outcome<f64> {
    match value.as_float() {
        Some(number) if number.is_infinite() && value.is_integer() => {
            Err("the integer is too large for a float".into())
        }
        found => found.ok_or_else(|| wrong_type("a number", value)),
    }
}

pub fn mapping(value: Value<'_>) -> Outcome<&crate::model::Dict<'_>> {
    value.as_dict().ok_or_else(|| wrong_type("a mapping", value))
}

pub fn hashable(value: Value<'_>) -> Outcome<Value<'_>> {
    if value.is_hashable() { Ok(value) } else { Err(wrong_type("a value that can be a key", value)) }
}

/// Never shows the value, which may be a secret.
pub fn wrong_type(wanted: &str, value: Value<'_>) -> String {
    match value {
        Value::Undefined(missing) => missing.message(),
        _ => format!("expected {wanted}, got '{}'", value.type_name()),
    }
}

/// Says in a [`wrong_type`] message who expected it.
pub(super) fn naming(function: &str, cause: String) -> String {
    if cause.starts_with("expected ") { format!("{function}() {cause}") } else { cause }
}

/// Call before building this many values outside the arena.
pub(super) fn allow_items(items: usize) {
    budget::take(items.saturating_mul(size_of::<Value<'_>>()));
}

/// Python's `str(value)`.
pub fn str_of<'a>(arena: &'a Arena, value: Value<'a>) -> Outcome<&'a str> {
    match usable(value)? {
        Value::Str(_) | Value::Markup(_) => text(value),
        Value::Object(object) => object.text.ok_or_else(|| match object.class {
            "generator" => "a generator cannot be turned into text; add '| list'".into(),
            class => format!("a '{class}' object cannot be turned into text"),
        }),
        _ => Ok(arena.text(&value.to_string())),
    }
}

/// Python's `int(value)`. `None` where that raises `ValueError` or `TypeError`.
pub fn int_of<'a>(arena: &'a Arena, value: Value<'a>) -> Outcome<Option<Value<'a>>> {
    Ok(match value {
        Value::Undefined(missing) => return Err(missing.message()),
        Value::Float(number) if number.is_infinite() => return Err("infinity cannot be turned into an integer".into()),
        Value::Float(number) => BigInt::from_f64(number.trunc()).map(|whole| arena.integer(whole)),
        Value::Bool(flag) => Some(Value::Int(flag.into())),
        Value::Int(_) | Value::Big(_) => Some(value),
        _ => numeral(value).and_then(|text| parse_int(arena, text, 10)),
    })
}

/// Python's `float(value)`, likewise.
pub fn float_of(value: Value<'_>) -> Outcome<Option<f64>> {
    if value.is_number() || value.is_undefined() {
        return number(value).map(Some);
    }
    Ok(numeral(value).and_then(parse_float))
}

fn numeral(value: Value<'_>) -> Option<&str> {
    std::str::from_utf8(binary(value).ok()?).ok()
}

/// The text of a value, HTML-escaped unless it is marked as safe.
pub fn escape<'a>(arena: &'a Arena, value: Value<'a>) -> Outcome<&'a str> {
    let text = str_of(arena, value)?;
    Ok(if matches!(value, Value::Markup(_) | Value::Object(_)) { text } else { arena.text(&escape_html(text)) })
}

pub fn escape_html(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&#34;"), ('\'', "&#39;")];
    entities.iter().fold(text.to_owned(), |text, (c, entity)| text.replace(*c, entity))
}

/// New text that is marked as safe if `original` is.
pub fn like<'a>(original: Value<'a>, text: &'a str) -> Value<'a> {
    if matches!(original, Value::Markup(_)) { Value::Markup(text) } else { Value::Str(text) }
}

pub fn join<'a, T: AsRef<str>>(
    arena: &'a Arena,
    separator: &str,
    parts: impl IntoIterator<Item = Outcome<T>>,
) -> Outcome<&'a str> {
    let mut out = String::new();
    for (index, part) in parts.into_iter().enumerate() {
        budget::spend(1);
        out.extend([if index > 0 { separator } else { "" }, part?.as_ref()]);
        budget::allow_output(out.len());
    }
    Ok(arena.text(&out))
}

pub fn repeat(text: &str, times: usize) -> String {
    budget::allow_output(text.len().saturating_mul(times));
    budget::scan(text.len() * times);
    text.repeat(times)
}

pub fn method_names(owner: Value<'_>) -> [&'static [&'static str]; 2] {
    match owner {
        Value::Str(_) | Value::Markup(_) => [strings::METHODS, strings::TEXT_METHODS],
        Value::Bytes(_) => [strings::METHODS, &["decode", "hex"]],
        Value::Bool(_) | Value::Int(_) | Value::Big(_) => [&["bit_length", "bit_count", "to_bytes"], &[]],
        Value::Float(_) => [&["is_integer"], &[]],
        _ => containers::method_names(owner),
    }
}

/// `name` is among [`method_names`].
pub(super) fn call_method<'a>(
    engine: &Engine<'a, '_>,
    owner: Value<'a>,
    name: &str,
    args: &Args<'a>,
) -> Outcome<Value<'a>> {
    // Python's own types take few arguments by name.
    const TAKING_NAMES: &str = "format split rsplit splitlines expandtabs encode decode hex to_bytes sort";
    if !args.named.is_empty() && owner.as_dict().is_none() && !TAKING_NAMES.split(' ').any(|other| other == name) {
        return Err(format!("{name}() takes no arguments by name"));
    }
    match (owner, owner.is_integer().then(|| owner.as_big()).flatten()) {
        (Value::Str(_) | Value::Markup(_), _) => strings::call(engine, owner, name, args),
        (Value::Bytes(data), _) => bytes::call(engine, data, name, args),
        (Value::Float(number), _) => args.exactly(name, []).map(|_| (number.fract() == 0.0).into()),
        (_, Some(whole)) if name == "to_bytes" => bytes::of_integer(engine.arena, &whole, args),
        (_, Some(whole)) => {
            args.exactly(name, [])?;
            Ok(Value::Int(if name == "bit_count" { whole.magnitude().count_ones() } else { whole.bits() } as i64))
        }
        _ => containers::call(engine, owner, name, args),
    }
}

/// The attributes of built-in values that are not methods.
pub(super) fn plain_attribute<'a>(owner: Value<'a>, name: &str) -> Option<Value<'a>> {
    Some(match (owner, name) {
        (Value::Range(range), "start") => range.start.into(),
        (Value::Range(range), "stop") => range.stop.into(),
        (Value::Range(range), "step") => range.step.into(),
        (Value::Int(_) | Value::Big(_) | Value::Float(_), "real") | (Value::Int(_) | Value::Big(_), "numerator") => {
            owner
        }
        (Value::Int(_) | Value::Big(_), "denominator") => Value::Int(1),
        // The pairs that `groupby` gives.
        (Value::Tuple(&[key, Value::List(_)]), "grouper") => key,
        (Value::Tuple(&[_, members @ Value::List(_)]), "list") => members,
        _ => return None,
    })
}
