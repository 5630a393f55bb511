//! The options that shape what commands print.

use super::reader::Reader;
use crate::model::Value;

pub const STATE_OUTPUTS: [&str; 10] =
    ["full", "terse", "mixed", "changes", "filter", "full_id", "terse_id", "mixed_id", "changes_id", "filter_id"];
const OUTPUTTERS: [&str; 8] = ["nested", "highstate", "json", "yaml", "txt", "text", "key", "quiet"];

pub struct Display {
    pub output: Option<String>,
    pub output_indent: Option<Indent>,
    pub color: bool,
}

#[derive(Clone, Copy)]
pub enum Indent {
    Spaces(u8),
    OneLine,
    /// Four spaces, and sorted keys.
    Pretty,
}

impl Indent {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match text.parse::<i64>() {
            Ok(..0) => Ok(Indent::OneLine),
            Ok(spaces @ 0..=255) => Ok(Indent::Spaces(spaces as u8)),
            _ if text == "pretty" => Ok(Indent::Pretty),
            _ => Err("a whole number up to 255, or pretty"),
        }
    }
}

impl Display {
    pub(super) fn read(reader: &Reader<'_, '_>) -> Self {
        let output = reader.optional_text("output");
        if output.as_deref().is_some_and(|name| !OUTPUTTERS.contains(&name)) {
            reader.warn("output", format!("has no effect unless it is one of {}", OUTPUTTERS.join(", ")));
        }
        let output_indent = match reader.value("output_indent") {
            Value::None => reader.options.field("output_indent").map(|_| Indent::OneLine),
            value => Indent::parse(&value.to_string()).map_or_else(|what| reader.expected("output_indent", what), Some),
        };
        Display { output, output_indent, color: reader.value("color").is_none() || reader.flag("color") }
    }
}
