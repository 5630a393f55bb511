//! The table of Salt's options, and what follows from an option's class.

use super::reader::Reader;
use crate::model::text::{brief, suggestion};
use crate::model::{Arena, Dict, Value};
use crate::yaml::{self, Dialect};

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Class {
    Supported,
    Harmless,
    Ignored,
    Refused,
}

pub struct Table<'a> {
    classes: [(Class, &'a Dict<'a>); 4],
}

impl<'a> Table<'a> {
    pub fn new(arena: &'a Arena) -> Self {
        let table = yaml::load(arena, include_str!("options.yaml"), Dialect::Plain).expect("the table is valid YAML");
        let section =
            |name| table.field(name).and_then(Value::as_dict).expect("the table has a section for each class");
        Table {
            classes: [
                (Class::Supported, section("supported")),
                (Class::Harmless, section("harmless")),
                (Class::Ignored, section("ignored")),
                (Class::Refused, section("refused")),
            ],
        }
    }

    pub fn defaults(&self) -> impl Iterator<Item = (Value<'a>, Value<'a>)> {
        self.entries().filter_map(|(name, default)| Some((name, *default.as_items()?.first()?)))
    }

    fn entries(&self) -> impl Iterator<Item = (Value<'a>, Value<'a>)> {
        self.classes.iter().flat_map(|(_, options)| options.iter())
    }

    /// Warns of or refuses each option that was set and that we would not honour.
    pub fn review(&self, set: &Dict<'a>, reader: &Reader<'a, '_>) {
        for (key, value) in set.iter() {
            let name = key.to_string();
            let found = self.classes.iter().find_map(|(class, options)| Some((*class, options.get(key)?.as_items()?)));
            let Some((class, default)) = found else {
                let near = suggestion(&name, self.entries().filter_map(|(known, _)| known.as_str()));
                reader.warn(&name, format!("is not an option of Salt's master, so only templates see it{near}"));
                continue;
            };
            let default = default.first().copied().unwrap_or(Value::None);
            if value == default || !(value.is_truthy() || default.is_truthy()) {
                continue;
            }
            match class {
                Class::Supported if value.as_str().is_some_and(|text| text.starts_with("sdb://")) => {
                    reader.refuse(&name, "takes its value from sdb, which is not supported");
                }
                Class::Supported | Class::Harmless => {}
                Class::Ignored => reader.warn(&name, "is not supported and has no effect"),
                Class::Refused if default.is_truthy() => {
                    reader
                        .refuse(&name, format!("is supported only with its default, {}", brief(&default.to_string())));
                }
                Class::Refused => reader.refuse(&name, "is not supported; remove it to start"),
            }
        }
    }
}
