//! What the options `peer` and `peer_run` allow. Patterns match whole names.

use crate::model::argument::listed;
use crate::model::regex::Regex;
use crate::model::{Arena, Dict, MinionId, Packed, Value};
use crate::yaml;

pub const KEYWORDS_MARK: &str = "__kwarg__";

/// A function with its arguments as they will run.
pub struct Invocation<'a> {
    pub function: &'a str,
    pub positional: Vec<Value<'a>>,
    pub named: &'a Dict<'a>,
}

impl<'a> Invocation<'a> {
    /// Reads `words` as the command line would. The keywords in `verbatim` stay text.
    pub fn read(arena: &'a Arena, function: &'a str, words: Vec<Value<'a>>, verbatim: &[&str]) -> Self {
        let mut positional = Vec::new();
        let named = arena.empty_dict();
        for word in words {
            if let Some((name, text)) = word.as_str().and_then(keyword) {
                named
                    .insert(name, if verbatim.contains(&name) { arena.str(text) } else { yaml::argument(arena, text) });
                continue;
            }
            match word.as_str().map_or(word, |text| yaml::argument(arena, text)) {
                Value::Dict(keywords) if keywords.field(KEYWORDS_MARK).is_some() => {
                    for (name, value) in keywords.iter().filter(|(name, _)| name.as_str() != Some(KEYWORDS_MARK)) {
                        named.insert(name, value);
                    }
                }
                value => positional.push(value),
            }
        }
        Invocation { function, positional, named }
    }

    /// Whether one of `entries` is a pattern for the function, or maps one to limits that the arguments keep.
    pub fn is_among(&self, entries: &[Value<'_>]) -> Result<bool, String> {
        for &entry in entries {
            let is_granted = match only_pair(entry) {
                Some((pattern, limits)) => matches(pattern, self.function)? && self.keeps_any(limits)?,
                None => matches(entry, self.function)?,
            };
            if is_granted {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn keeps_any(&self, limits: Value<'_>) -> Result<bool, String> {
        // A minion reads such text once more, as a keyword that would replace the one we checked.
        let mut names = self.positional.iter().filter_map(|value| Some(value.as_str()?.split_once('=')?.0));
        if names.any(|name| !name.is_empty() && !name.contains([' ', '/', ':'])) {
            return Ok(false);
        }
        for limit in listed(limits).into_iter().filter(|limit| limit.as_dict().is_some()) {
            let by_place = limit.field("args").map(listed).unwrap_or_default().into_iter().enumerate();
            let mut checks: Vec<_> =
                by_place.map(|(place, pattern)| (pattern, self.positional.get(place).map(Value::to_string))).collect();
            for (name, pattern) in limit.field("kwargs").and_then(Value::as_dict).iter().flat_map(|named| named.iter())
            {
                checks.push((pattern, self.named.field(&name.to_string()).map(|value| value.to_string())));
            }
            let mut is_kept = true;
            for (pattern, given) in checks {
                is_kept &=
                    given.map_or(Ok(false), |given| Ok::<_, String>(pattern.is_none() || matches(pattern, &given)?))?;
            }
            if is_kept {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// The entries of an option that apply to a minion.
pub fn of<'a>(arena: &'a Arena, option: Option<Packed<'a>>, id: &MinionId) -> Result<Vec<Value<'a>>, String> {
    let mut entries = Vec::new();
    for (minions, granted) in option.into_iter().flat_map(Packed::entries) {
        if matches(minions.to_value(arena), id.as_str())? {
            entries.extend(granted.items().map(|entry| entry.to_value(arena)));
        }
    }
    Ok(entries)
}

pub fn only_pair(entry: Value<'_>) -> Option<(Value<'_>, Value<'_>)> {
    let mut pairs = entry.as_dict()?.iter();
    pairs.next().filter(|_| pairs.next().is_none())
}

fn matches(pattern: Value<'_>, text: &str) -> Result<bool, String> {
    Ok(pattern.as_dict().is_none() && Regex::matches_start(&format!("(?:{pattern})\\Z"), text)?)
}

fn keyword(word: &str) -> Option<(&str, &str)> {
    let (name, text) = word.split_once('=')?;
    let is_name = name.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c));
    (is_name && !text.starts_with('=')).then_some((name, text))
}
