//! Writing a document as JSON, YAML or Python, with the same text as for the whole value.

use super::{Document, Entries, Opened, Part};
use crate::model::{Arena, Value, budget, json, sort_by_key};
use crate::yaml;

/// Takes the text as it is made.
pub type Sink<'s> = &'s mut dyn FnMut(&str) -> Result<(), String>;

/// A notation with brackets and commas.
struct Brackets<'b> {
    indent: Option<&'b str>,
    sorts_keys: bool,
    key: &'b dyn Fn(Value<'_>) -> Result<String, String>,
    /// Also gets the number of lists and maps around the value.
    value: &'b dyn Fn(Value<'_>, usize) -> Result<String, String>,
}

/// As Python's `json.dumps` with its usual separators.
pub fn json(document: &Document, style: json::Style<'_>, sink: Sink<'_>) -> Result<(), String> {
    let brackets = Brackets {
        indent: style.indent,
        sorts_keys: style.sort_keys,
        key: &|key| json::dump_key(key, style),
        value: &|value, depth| json::dump_within(value, style, depth),
    };
    brackets.write(document, 0, sink)
}

/// As Python's `repr`.
pub fn python(document: &Document, sink: Sink<'_>) -> Result<(), String> {
    let key = &|key: Value<'_>| Ok(format!("{key:?}"));
    Brackets { indent: None, sorts_keys: false, key, value: &|value, _| key(value) }.write(document, 0, sink)
}

/// As [`yaml::dump`], in block or in flow style throughout.
pub fn yaml(document: &Document, style: yaml::Style, sink: Sink<'_>) -> Result<(), String> {
    yaml::dump_in_parts(style, sink, |dumper| yaml_node(document, style, dumper))
}

/// Calls `work` with the decoded part, whose memory is freed afterwards.
pub fn with_value<T>(part: &Part, work: impl FnOnce(Value<'_>) -> T) -> T {
    budget::lend(|| work(part.get().to_value(&Arena::default())))
}

fn yaml_node(document: &Document, style: yaml::Style, dumper: &mut yaml::Dumper<'_>) -> Result<(), String> {
    match document.open()? {
        Opened::Whole(part) => with_value(&part, |value| dumper.write(value)),
        Opened::List(items) => {
            dumper.sequence(|dumper| items.iter().try_for_each(|item| yaml_node(item, style, dumper)))
        }
        Opened::Map(entries) => dumper.mapping(|dumper| {
            // As in PyYAML, keys that cannot be compared keep their order.
            for index in order(&entries, style.sort_keys).or_else(|_| order(&entries, false))? {
                let (key, value) = &entries[index];
                with_value(key, |key| dumper.write(key))?;
                yaml_node(value, style, dumper)?;
            }
            Ok(())
        }),
    }
}

/// The entries' indices, in the order in which to write them.
pub fn order(entries: &Entries, sorts: bool) -> Result<Vec<usize>, String> {
    let mut order = Vec::from_iter(0..entries.len());
    if sorts {
        let arena = Arena::default();
        let keys: Vec<_> = entries.iter().map(|(key, _)| key.get().to_value(&arena)).collect();
        sort_by_key(&mut order, false, |index| keys[index])?;
    }
    Ok(order)
}

impl Brackets<'_> {
    fn write(&self, document: &Document, depth: usize, sink: Sink<'_>) -> Result<(), String> {
        match document.open()? {
            Opened::Whole(part) => {
                let text = with_value(&part, |value| (self.value)(value, depth))?;
                drop(part);
                sink(&text)
            }
            Opened::List(items) => {
                self.members(["[", "]"], items.len(), depth, sink, |at, sink| self.write(&items[at], depth + 1, sink))
            }
            Opened::Map(entries) => {
                let order = order(&entries, self.sorts_keys)?;
                self.members(["{", "}"], entries.len(), depth, sink, |at, sink| {
                    let (key, value) = &entries[order[at]];
                    sink(&(with_value(key, self.key)? + ": "))?;
                    self.write(value, depth + 1, sink)
                })
            }
        }
    }

    fn members(
        &self,
        [open, close]: [&str; 2],
        count: usize,
        depth: usize,
        sink: Sink<'_>,
        member: impl Fn(usize, Sink<'_>) -> Result<(), String>,
    ) -> Result<(), String> {
        let new_line = |depth| self.indent.map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default();
        let comma = if self.indent.is_some() { "," } else { ", " };
        sink(open)?;
        for at in 0..count {
            if at > 0 {
                sink(comma)?;
            }
            sink(&new_line(depth + 1))?;
            member(at, sink)?;
        }
        if count > 0 {
            sink(&new_line(depth))?;
        }
        sink(close)
    }
}
