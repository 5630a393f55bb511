use super::{Dialect, load};
use crate::model::{Arena, Value};

/// A word of the command line as Salt types it (`yamlify_arg`): YAML where that is surely meant.
pub fn argument<'a>(arena: &'a Arena, word: &str) -> Value<'a> {
    let trimmed = word.trim();
    let is_grouped_digits = trimmed.contains('_') && trimmed.chars().all(|c| c.is_ascii_digit() || c == '_');
    if ["", "---", "...", "|", "!"].contains(&trimmed) || is_grouped_digits || word.contains(['\t', '\r', '\n']) {
        return arena.str(word);
    }
    if word == "None" {
        return Value::None;
    }
    let has_comment = word.contains('#');
    let is_meant = |value: &Value<'_>| match value {
        Value::None | Value::Str(_) => !has_comment,
        Value::Dict(_) => has_comment || word.starts_with('{'),
        Value::List(_) => has_comment || word.starts_with('['),
        other => other.is_number(),
    };
    load(arena, word, Dialect::Plain).ok().filter(is_meant).unwrap_or_else(|| arena.str(word))
}

/// The two halves of `NAME=VALUE`. As in Salt, a value of several lines makes the whole word a positional argument.
pub fn keyword(word: &str) -> Option<(&str, &str)> {
    let (name, value) = word.split_once('=')?;
    let value = value.strip_suffix('\n').unwrap_or(value);
    let is_name = name.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c));
    (is_name && !value.starts_with('=') && !value.contains('\n')).then_some((name, value))
}
