//! `publisher_acl` and its blacklist.

use super::reader::{Reader, as_entries};
use crate::model::Value;
use crate::model::regex::{Flags, Regex};
use crate::model::text::shorten;

const OPTION: &str = "publisher_acl";

/// What is wrong with an entry.
pub(super) type Flaw = String;

/// Which of the host's users may publish which functions.
pub struct PublisherAcl {
    /// By a glob or regular expression for the user's name.
    pub users: Vec<(String, Vec<Grant>)>,
    pub blacklisted_users: Vec<String>,
    pub blacklisted_functions: Vec<String>,
    pub sudo_acl: bool,
}

/// Permission to call the functions that match a pattern, perhaps only on some minions or with some arguments.
pub struct Grant {
    /// A compound target, or `None` for all minions.
    pub target: Option<String>,
    pub function: Pattern,
    /// A call must meet one of them. `None` allows any arguments.
    pub conditions: Option<Vec<Condition>>,
}

/// The arguments that must be there. One without a pattern may have any value.
pub struct Condition {
    pub positional: Vec<Option<Pattern>>,
    pub keywords: Vec<(String, Option<Pattern>)>,
}

/// A regular expression for a whole text. Salt is content with the start of one.
pub struct Pattern {
    whole: Regex,
    is_any: bool,
}

impl PublisherAcl {
    pub(super) fn read(reader: &Reader<'_, '_>) -> Self {
        let mut users = Vec::new();
        for (user, entries) in reader.entries(OPTION) {
            let mut grants = Vec::new();
            for entry in one_or_many(entries) {
                match Grant::read(entry) {
                    Ok(read) => grants.extend(read),
                    Err(flaw) => {
                        let user = shorten(&user);
                        reader.warn(OPTION, format!("has a faulty entry for '{user}', which grants nothing: {flaw}"));
                    }
                }
            }
            users.push((user, grants));
        }
        let lists = reader.value("publisher_acl_blacklist");
        let blacklist = lists.as_dict().map(|lists| reader.nested("publisher_acl_blacklist: ", lists));
        match &blacklist {
            Some(blacklist) => blacklist.heed_only(&["users", "modules"]),
            None if lists.is_truthy() => reader.expected("publisher_acl_blacklist", "a mapping"),
            None => {}
        }
        let listed = |name| blacklist.map(|blacklist| blacklist.texts(name)).unwrap_or_default();
        PublisherAcl {
            users,
            blacklisted_users: listed("users"),
            blacklisted_functions: listed("modules"),
            sudo_acl: reader.flag("sudo_acl"),
        }
    }
}

impl Grant {
    /// A function, or a target with its functions.
    pub(super) fn read(entry: Value<'_>) -> Result<Vec<Grant>, Flaw> {
        match entry {
            // Rights to runners, which count only for `external_auth`.
            Value::Str(name) if name.starts_with('@') => Ok(Vec::new()),
            Value::Str(_) => Ok(vec![Grant::of_function(None, entry)?]),
            _ => {
                let (target, functions) = sole_entry(entry)?;
                let grant = |function| Grant::of_function(Some(target.clone()), function);
                one_or_many(functions).into_iter().map(grant).collect()
            }
        }
    }

    /// Every function on every minion.
    pub fn is_unlimited(&self) -> bool {
        self.target.as_deref().is_none_or(|target| target == "*") && self.function.is_any && self.conditions.is_none()
    }

    pub(super) fn of_function(target: Option<String>, function: Value<'_>) -> Result<Grant, Flaw> {
        if let Value::Str(name) = function {
            return Ok(Grant { target, function: Pattern::new(name)?, conditions: None });
        }
        let (name, conditions) = sole_entry(function)?;
        let conditions = one_or_many(conditions).into_iter().map(Condition::read).collect::<Result<_, _>>()?;
        Ok(Grant { target, function: Pattern::new(&name)?, conditions: Some(conditions) })
    }
}

impl Condition {
    fn read(condition: Value<'_>) -> Result<Condition, Flaw> {
        let is_known = |key: Value<'_>| matches!(key, Value::Str("args" | "kwargs"));
        if !condition.as_dict().is_some_and(|parts| parts.keys().all(is_known)) {
            return Err("a function's limits must be a mapping with args, kwargs or both".into());
        }
        let part = |name| condition.field(name).unwrap_or(Value::None);
        let pattern = |value: Value<'_>| (!value.is_none()).then(|| Pattern::new(&value.to_string())).transpose();
        let keywords = as_entries(part("kwargs")).ok_or("kwargs must be a mapping")?.into_iter();
        Ok(Condition {
            positional: one_or_many(part("args")).into_iter().map(pattern).collect::<Result<_, _>>()?,
            keywords: keywords.map(|(name, value)| Ok((name, pattern(value)?))).collect::<Result<_, Flaw>>()?,
        })
    }
}

impl Pattern {
    fn new(pattern: &str) -> Result<Pattern, Flaw> {
        // Alone first, so that an error quotes what was written, and a stray bracket cannot end the group.
        Regex::new(pattern, Flags::default())?;
        let whole = Regex::new(&format!(r"\A(?:{pattern})\Z"), Flags::default())?;
        Ok(Pattern { whole, is_any: matches!(pattern.trim_start_matches('^').trim_end_matches('$'), ".*" | ".+") })
    }

    pub fn matches(&self, text: &str) -> bool {
        self.whole.is_match(text) == Ok(true)
    }
}

pub(super) fn one_or_many(value: Value<'_>) -> Vec<Value<'_>> {
    match value {
        Value::None => Vec::new(),
        Value::List(list) => list.iter().collect(),
        one => vec![one],
    }
}

pub(super) fn sole_entry(value: Value<'_>) -> Result<(String, Value<'_>), Flaw> {
    let entries = as_entries(value).filter(|entries| value.as_dict().is_some() && entries.len() == 1);
    entries.and_then(|mut entries| entries.pop()).ok_or_else(|| "it must be text, or a mapping with one key".into())
}
