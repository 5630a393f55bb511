//! Salt's default outputter.
//!
//! In Salt 3007: `salt.output.nested.NestDisplay`.

use super::colour::{Colour, Painter};
use crate::model::Value;
use crate::model::text::split_lines;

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

impl Writer {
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
                    if matches!(item, Value::List(_) | Value::Dict(_)) {
                        self.line(indent, self.unless_failed(Colour::Green), "|_", "");
                        self.value(item, indent + 2, if item.as_dict().is_some() { "" } else { "- " });
                    } else {
                        self.value(item, indent, "- ");
                    }
                }
            }
            Value::Dict(dict) => {
                let colour = self.unless_failed(Colour::Cyan);
                if indent > 0 {
                    self.line(indent, colour, "----------", "");
                }
                let mut entries: Vec<_> = dict.iter().collect();
                match entries.iter().all(|(key, _)| key.as_int().is_some()) {
                    true => entries.sort_by_key(|(key, _)| key.as_int()),
                    false => entries.sort_by_cached_key(|(key, _)| key.to_string()),
                }
                for (key, value) in entries {
                    self.line(indent, colour, &format!("{prefix}{key}"), ":");
                    self.value(value, indent + 4, "");
                }
            }
            scalar => self.line(indent, Colour::LightYellow, &format!("{prefix}{scalar}"), ""),
        }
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
    use crate::model::{Arena, json};

    #[test]
    fn it_is_laid_out_as_salt_does_and_cannot_drive_the_terminal() {
        let arena = Arena::default();
        let value = json::parse(&arena, r#"{"m": {"z": [1, "a\nb", {"k": null}, [true]], "a": "\u001b[2J"}}"#).unwrap();
        let expected = "m:\n    ----------\n    a:\n        \\x1b[2J\n    z:\n        - 1\n        - a\n          b\n        |_\n          \
            ----------\n          k:\n              None\n        |_\n          - True\n";
        assert_eq!(super::write(value, 0, super::Painter { enabled: false }, false), expected);
    }
}
