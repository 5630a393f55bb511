//! The ways to read a loosely typed argument, which functions, runners, states, reactions and the API share.
//!
//! Nothing here words an error, since each caller has its own.

use std::time::Duration;

use super::Value;

/// For an argument where passing `None` is the same as passing nothing.
pub fn given(argument: Option<Value<'_>>) -> Option<Value<'_>> {
    argument.filter(|value| !value.is_none())
}

/// A flag from a template or an SLS file. As in Python, any text is true, even `'false'`.
pub fn flag(argument: Option<Value<'_>>, default: bool) -> bool {
    argument.map_or(default, Value::is_truthy)
}

/// A flag from a client, which may only be able to send text. So `'false'`, `'no'`, `'off'` and `'0'` are false.
pub fn switch(argument: Option<Value<'_>>, default: bool) -> bool {
    argument.map_or(default, Value::is_on)
}

/// Any value but `None`, as text. The command line makes numbers of words such as `2024`.
pub fn word(argument: Option<Value<'_>>) -> Option<String> {
    given(argument).map(|value| value.to_string())
}

/// A list, or words with commas between them.
pub fn words(argument: Option<Value<'_>>) -> Option<Vec<String>> {
    let value = given(argument)?;
    Some(match value.as_items() {
        Some(items) => items.iter().map(Value::to_string).collect(),
        None => value.to_string().split(',').map(|part| part.trim().to_owned()).collect(),
    })
}

/// A list's items, or anything else as the only one.
pub fn listed(value: Value<'_>) -> Vec<Value<'_>> {
    value.as_items().unwrap_or_else(|| vec![value])
}

/// A number of seconds. `None` if it is negative, or so large that a deadline could overflow.
pub fn duration(value: Value<'_>) -> Option<Duration> {
    let seconds = value.as_float()?;
    (0.0..=f64::from(u32::MAX)).contains(&seconds).then(|| Duration::from_secs_f64(seconds))
}

/// As [`duration`], but the number may also be written as text.
pub fn loose_duration(value: Value<'_>) -> Option<Duration> {
    match value.as_str() {
        Some(text) => duration(Value::Float(text.trim().parse().ok()?)),
        None => duration(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_strict_and_the_loose_readings_differ_only_for_text() {
        assert!(flag(Some("false".into()), false));
        assert!(!switch(Some("false".into()), true));
        assert_eq!(duration(" 2 ".into()), None);
        assert_eq!(loose_duration(" 2 ".into()), Some(Duration::from_secs(2)));
        for wrong in [Value::Int(-1), Value::Float(1e10), Value::None, "nan".into()] {
            assert_eq!(loose_duration(wrong), None);
        }
    }
}
