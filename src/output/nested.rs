//! Salt's default outputter.
//!
//! In Salt 3007: `salt.output.nested.NestDisplay`.

use super::colour::{Colour, Painter};
use crate::document::text::{Sink, with_value};
use crate::document::{Document, Opened};
use crate::model::shape::Shape;
use crate::model::text::split_lines;
use crate::model::{Arena, Value};

struct Writer {
    out: String,
    painter: Painter,
    has_failed: bool,
}

pub fn write(value: Value<'_>, indent: usize, painter: Painter, has_failed: bool) -> String {
    let mut writer = Writer { out: String::new(), painter, has_failed };
    writer.value(value, indent, "");
    writer.out
}

/// The same text, a part at a time.
pub fn stream(
    document: &Document,
    indent: usize,
    painter: Painter,
    has_failed: bool,
    sink: Sink<'_>,
) -> Result<(), String> {
    let mut writer = Writer { out: String::new(), painter, has_failed };
    writer.document(document.open()?, indent, "", sink)
}

/// Numbers go by their value if all keys are numbers.
fn sort<T>(entries: &mut [(Value<'_>, T)]) {
    match entries.iter().all(|(key, _)| key.as_int().is_some()) {
        true => entries.sort_by_key(|(key, _)| key.as_int()),
        false => entries.sort_by_cached_key(|(key, _)| key.to_string()),
    }
}

impl Writer {
    fn document(&mut self, opened: Opened, indent: usize, prefix: &str, sink: Sink<'_>) -> Result<(), String> {
        match opened {
            Opened::Whole(part) => with_value(&part, |value| self.value(value, indent, prefix)),
            Opened::List(items) => {
                for item in items.iter() {
                    let item = item.open()?;
                    let shape = match &item {
                        Opened::Whole(part) => part.shape(),
                        Opened::List(items) => Shape::List(items.len()),
                        Opened::Map(entries) => Shape::Map(entries.len()),
                    };
                    let (indent, prefix) = self.begin_item(shape, indent);
                    self.document(item, indent, prefix, sink)?;
                }
            }
            Opened::Map(entries) => {
                let arena = Arena::default();
                let mut entries: Vec<_> =
                    entries.iter().map(|(key, value)| (key.get().to_value(&arena), value)).collect();
                sort(&mut entries);
                self.begin_map(indent);
                for (key, value) in entries {
                    self.key(key, indent, prefix);
                    self.document(value.open()?, indent + 4, "", sink)?;
                }
            }
        }
        sink(&std::mem::take(&mut self.out))
    }

    fn value(&mut self, value: Value<'_>, indent: usize, prefix: &str) {
        match value {
            Value::Str(text) => {
                for (number, line) in split_lines(text, false).enumerate() {
                    let prefix = if number == 0 { prefix.into() } else { " ".repeat(prefix.len()) };
                    self.line(indent, Colour::Green, &(prefix + line), "");
                }
            }
            Value::List(items) => {
                for item in items.iter() {
                    let shape = match item {
                        Value::List(items) => Shape::List(items.len()),
                        Value::Dict(dict) => Shape::Map(dict.len()),
                        _ => Shape::Scalar,
                    };
                    let (indent, prefix) = self.begin_item(shape, indent);
                    self.value(item, indent, prefix);
                }
            }
            Value::Dict(dict) => {
                let mut entries: Vec<_> = dict.iter().collect();
                sort(&mut entries);
                self.begin_map(indent);
                for (key, value) in entries {
                    self.key(key, indent, prefix);
                    self.value(value, indent + 4, "");
                }
            }
            scalar => self.line(indent, Colour::LightYellow, &format!("{prefix}{scalar}"), ""),
        }
    }

    /// Gives the item's indent and prefix.
    fn begin_item(&mut self, shape: Shape, indent: usize) -> (usize, &'static str) {
        if shape == Shape::Scalar {
            return (indent, "- ");
        }
        self.line(indent, self.unless_failed(Colour::Green), "|_", "");
        (indent + 2, if matches!(shape, Shape::Map(_)) { "" } else { "- " })
    }

    fn begin_map(&mut self, indent: usize) {
        if indent > 0 {
            self.line(indent, self.unless_failed(Colour::Cyan), "----------", "");
        }
    }

    fn key(&mut self, key: Value<'_>, indent: usize, prefix: &str) {
        self.line(indent, self.unless_failed(Colour::Cyan), &format!("{prefix}{key}"), ":");
    }

    fn unless_failed(&self, colour: Colour) -> Colour {
        if self.has_failed { Colour::Red } else { colour }
    }

    fn line(&mut self, indent: usize, colour: Colour, text: &str, suffix: &str) {
        self.out.extend(std::iter::repeat_n(" ", indent).chain([&self.painter.line(colour, text), suffix, "\n"]));
    }
}

#[cfg(test)]
mod tests {
    use crate::document::Document;
    use crate::model::{Arena, Value, json};

    #[test]
    fn it_is_laid_out_as_salt_does_and_cannot_drive_the_terminal() {
        let arena = Arena::default();
        let value = json::parse(&arena, r#"{"m": {"z": [1, "a\nb", {"k": null}, [true]], "a": "\u001b[2J"}}"#).unwrap();
        let expected = "m:\n    ----------\n    a:\n        \\x1b[2J\n    z:\n        - 1\n        - a\n          b\n        |_\n          \
            ----------\n          k:\n              None\n        |_\n          - True\n";
        let painter = super::Painter { enabled: false };
        assert_eq!(super::write(value, 0, painter, false), expected);

        let mut streamed = String::new();
        let mut sink = |text: &str| {
            streamed += text;
            Ok(())
        };
        super::stream(&split_throughout(value), 0, painter, false, &mut sink).unwrap();
        assert_eq!(streamed, expected);
    }

    fn split_throughout(value: Value<'_>) -> Document {
        match value {
            Value::Dict(dict) => Document::map(dict.iter().map(|(key, value)| (key, split_throughout(value)))),
            Value::List(items) => Document::list(items.iter().map(split_throughout)),
            scalar => Document::of(scalar),
        }
    }
}
