//! The table of Salt's options, and what follows from an option's class and type.

use super::reader::Reader;
use super::sdb::{self, Unresolved};
use crate::model::text::{WITHOUT_PYTHON, shorten, suggestion};
use crate::model::{Arena, Dict, Value};
use crate::yaml::{self, Dialect};

/// What saltern does with one of Salt's options. docs/options.md explains each.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Class {
    Supported,
    Harmless,
    Ignored,
    Refused,
}

/// `options.yaml`, parsed.
pub struct Table<'a> {
    pub groups: Vec<Group<'a>>,
}

/// Options that are treated alike.
pub struct Group<'a> {
    pub class: Class,
    /// What differs from Salt, and what to do about it.
    pub advice: Option<&'a str>,
    /// As `options.yaml` has it.
    pub written: &'a Dict<'a>,
}

/// One option in the table.
pub struct Entry<'a> {
    pub name: &'a str,
    /// Such as `text|list`.
    types: &'a str,
    pub default: Option<Value<'a>>,
}

impl<'a> Table<'a> {
    pub fn new(arena: &'a Arena) -> Self {
        let table = yaml::load(arena, include_str!("options.yaml"), Dialect::Plain).ok().and_then(Value::as_items);
        let groups = table.and_then(|groups| groups.into_iter().map(Group::new).collect());
        Table { groups: groups.expect("the table is a list of groups, each with a class") }
    }

    pub fn defaults(&self) -> impl Iterator<Item = (&'a str, Value<'a>)> {
        self.entries().filter_map(|entry| Some((entry.name, entry.default?)))
    }

    /// Gives each number that was left without a value its default.
    pub fn fill_in_numbers(&self, reader: &Reader<'a, '_>) {
        for Entry { name, default, .. } in self.entries().filter(|entry| entry.types == "number") {
            if let Some(default) = default.filter(|default| !default.is_none())
                && reader.options.field(name).is_some_and(Value::is_none)
            {
                reader.tolerate(name, "a number", &format!("It counts as {default}"));
                reader.options.insert(name, default);
            }
        }
    }

    fn entries(&self) -> impl Iterator<Item = Entry<'a>> {
        self.groups.iter().flat_map(Group::entries)
    }

    /// Tells of each option in `set` that has a wrong type, or that we would not honour as Salt does.
    /// Call it once the settings have been read, which checks those in use more closely.
    pub fn review(&self, set: &Dict<'a>, unresolved: &[Unresolved], reader: &Reader<'a, '_>) {
        for Unresolved { option, problem, .. } in unresolved {
            let is_read =
                |group: &Group<'a>| group.class == Class::Supported && group.options().field(option).is_some();
            let is_idle = match option.as_str() {
                "engines" => !reader.has_python(),
                // Such as a password, where every remote is on this machine or has its own.
                name => name.starts_with("git") && !reader.has_read(name),
            };
            match self.groups.iter().any(is_read) && !is_idle {
                true => reader.refuse(option, problem),
                false => reader.warn(option, format!("{problem}; whatever uses it will fail")),
            }
        }
        for (key, value) in set.iter() {
            let name = key.to_string();
            match self.groups.iter().find_map(|group| Some((group, Entry::new(key, group.options().get(key)?)))) {
                Some((group, entry)) => group.review(&entry, value, reader),
                // SaltGUI reads its settings through the wheel.
                None if name.starts_with("saltgui_") => {}
                None => {
                    let near = suggestion(&name, self.entries().map(|entry| entry.name));
                    match reader.has_python() && near.is_empty() {
                        true => {
                            reader.note(&name, "is not an option of Salt's master, so only templates and Python see it")
                        }
                        false => reader
                            .warn(&name, format!("is not an option of Salt's master, so only templates see it{near}")),
                    }
                }
            }
        }
    }
}

impl<'a> Group<'a> {
    fn new(written: Value<'a>) -> Option<Self> {
        let class = match written.field("class")?.as_str()? {
            "supported" => Class::Supported,
            "harmless" => Class::Harmless,
            "ignored" => Class::Ignored,
            "refused" => Class::Refused,
            _ => return None,
        };
        Some(Group { class, advice: written.field("advice").and_then(Value::as_str), written: written.as_dict()? })
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'a>> {
        self.options().iter().map(|(name, details)| Entry::new(name, details))
    }

    fn options(&self) -> &'a Dict<'a> {
        self.written.field("options").and_then(Value::as_dict).expect("each group of the table has options")
    }

    fn review(&self, entry: &Entry<'a>, value: Value<'a>, reader: &Reader<'a, '_>) {
        let name = entry.name;
        let default = entry.default.unwrap_or(Value::None);
        let is_for_python = self.written.field("with_python").is_some();
        if value == default || is_for_python && reader.has_python() {
            return;
        }
        let verdict = if is_for_python { WITHOUT_PYTHON } else { "is not supported" };
        let is_from_sdb = sdb::is_uri(value);
        let is_off = !(value.is_truthy() || default.is_truthy());
        let tell = |verdict: &str| format!("{verdict}. {}", self.advice.unwrap_or_default());
        if self.class != Class::Refused && !(is_off || is_from_sdb || reader.has_read(name) || entry.takes(value)) {
            reader.tolerate(name, &entry.types_in_words(), "As in Salt, this alone does not stop the start");
        }
        match self.class {
            _ if is_off => {}
            Class::Refused if default.is_truthy() => {
                let default = shorten(&default.to_string());
                reader.refuse(name, tell(&format!("is supported only with its default, {default}")));
            }
            Class::Refused => reader.refuse(name, tell(verdict)),
            Class::Ignored => reader.warn(name, tell(&format!("{verdict} and has no effect"))),
            _ if self.advice.is_none() => {}
            Class::Harmless => reader.note(name, tell("has no effect")),
            Class::Supported => reader.note(name, tell("works differently")),
        }
    }
}

impl<'a> Entry<'a> {
    fn new(name: Value<'a>, details: Value<'a>) -> Self {
        let details = details.as_items().unwrap_or_default();
        let types = details.first().and_then(|types| types.as_str()).expect("each option of the table has a type");
        Entry { name: name.as_str().unwrap_or_default(), types, default: details.get(1).copied() }
    }

    pub fn types_in_words(&self) -> String {
        let in_words = |name| match name {
            "flag" => "true or false",
            "number" => "a number",
            "text" => "text",
            "list" => "a list",
            "mapping" => "a mapping",
            _ => "anything",
        };
        self.types.split('|').map(in_words).collect::<Vec<_>>().join(", or ")
    }

    /// Salt takes what Python can convert, such as `'5'` for a number. A key may also be left without a value.
    fn takes(&self, value: Value<'_>) -> bool {
        self.types.split('|').any(|name| match (name, value) {
            ("any", _) | (_, Value::None) => true,
            ("flag", Value::Bool(_) | Value::Int(0 | 1)) => true,
            ("number", Value::Int(_) | Value::Big(_) | Value::Float(_)) => true,
            ("number", Value::Str(text)) => text.trim().parse::<f64>().is_ok(),
            ("text", _) => !matches!(value, Value::List(_) | Value::Dict(_)),
            ("list", Value::List(_)) | ("mapping", Value::Dict(_)) => true,
            _ => false,
        })
    }
}
