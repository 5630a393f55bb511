//! Salt's `a:b:c` paths into nested data, for reading a value and for matching one.
//!
//! In Salt 3007: `salt.utils.data.traverse_dict_and_list`, `salt.utils.data.subdict_match`.

use super::regex::Regex;
use super::{Dict, Value, budget, glob};

/// The value at `path`. A list is entered by position, or through the first dict in it with the key.
pub fn traverse<'a>(data: Value<'a>, path: &str, delimiter: &str) -> Option<Value<'a>> {
    path.split(delimiter).try_fold(data, step)
}

pub fn step<'a>(data: Value<'a>, part: &str) -> Option<Value<'a>> {
    budget::spend(1);
    match data.unless_faulty() {
        Value::Dict(dict) => dict.field(part).or_else(|| dict.get(typed_key(part)?)),
        Value::List(list) => {
            let mut dicts = list.iter().filter_map(Value::as_dict);
            let Ok(index) = part.trim().parse::<i64>() else { return dicts.find_map(|dict| dict.field(part)) };
            let position = if index < 0 { index + list.len() as i64 } else { index };
            dicts.find_map(|dict| dict.get(Value::Int(index))).or_else(|| list.get(position.try_into().ok()?))
        }
        _ => None,
    }
}

/// The key that YAML would have made of this word, so that `ports:80` finds the integer.
fn typed_key<'a>(word: &str) -> Option<Value<'a>> {
    match word {
        "true" | "True" | "TRUE" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => Some(Value::Bool(true)),
        "false" | "False" | "FALSE" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => Some(Value::Bool(false)),
        "None" | "null" | "Null" | "NULL" | "~" => Some(Value::None),
        _ if word.contains('.') => word.parse().ok().map(Value::Float),
        _ => word.parse().ok().map(Value::Int),
    }
}

/// How a target's value is compared with a grain or a pillar key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pattern {
    Glob,
    Regex,
    Exact,
}

impl Pattern {
    /// Whether `expression`, split anywhere into a path and a pattern, finds a match in `data`.
    pub fn finds(self, data: Value<'_>, expression: &str, delimiter: &str) -> bool {
        let _level = budget::descend();
        expression.rmatch_indices(delimiter).any(|(at, _)| {
            let path = &expression[..at];
            let pattern = &expression[at + delimiter.len()..];
            let (found, pattern) =
                if path == "*" { (Some(data), expression) } else { (traverse(data, path, delimiter), pattern) };
            match found {
                None => false,
                Some(Value::Dict(dict)) => !dict.is_empty() && self.matches_dict(dict, pattern),
                Some(Value::List(list)) => list.iter().any(|member| {
                    member.as_dict().is_some_and(|dict| self.matches_dict(dict, pattern))
                        || self.matches(member, pattern)
                }),
                Some(value) => self.matches(value, pattern),
            }
        })
    }

    fn matches_dict<'a>(self, dict: &'a Dict<'a>, pattern: &str) -> bool {
        let _level = budget::descend();
        let below_any_key = pattern.strip_prefix("*:");
        let pattern = below_any_key.unwrap_or(pattern);
        let matches_value = |value: Value<'a>| match value {
            Value::Dict(inner) => self.matches_dict(inner, pattern),
            Value::List(list) => list.iter().any(|item| self.matches(item, pattern)),
            other => self.matches(other, pattern),
        };
        pattern == "*"
            || dict.field(pattern).is_some()
            || dict.keys().any(|key| self.matches(key, pattern))
            || self.finds(Value::Dict(dict), pattern, ":")
            || below_any_key.is_some() && dict.values().any(matches_value)
    }

    fn matches(self, value: Value<'_>, pattern: &str) -> bool {
        let text = value.to_string().to_lowercase();
        let pattern = pattern.to_lowercase();
        budget::scan(text.len());
        match self {
            Pattern::Glob => glob::matches(&pattern, &text),
            // A split inside a valid expression often leaves an invalid one, which just fails to match.
            Pattern::Regex => Regex::matches_start(&pattern, &text).unwrap_or(false),
            Pattern::Exact => text == pattern,
        }
    }
}
