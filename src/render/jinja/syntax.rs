//! The options of a Jinja environment that a site or a file may set.

use crate::model::Value;
use crate::model::text::{brief, suggestion};

/// The options that hold text, with their defaults. An empty prefix is an unset one.
const MARKERS: [(&str, &str); 9] = [
    ("block_start_string", "{%"),
    ("block_end_string", "%}"),
    ("variable_start_string", "{{"),
    ("variable_end_string", "}}"),
    ("comment_start_string", "{#"),
    ("comment_end_string", "#}"),
    ("line_statement_prefix", ""),
    ("line_comment_prefix", ""),
    ("newline_sequence", "\n"),
];
const FLAGS: [&str; 3] = ["trim_blocks", "lstrip_blocks", "keep_trailing_newline"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Syntax {
    markers: [Option<Box<str>>; MARKERS.len()],
    flags: [bool; FLAGS.len()],
}

impl Syntax {
    /// Whether Salt would pass this option on to Jinja. It ignores others with a warning.
    pub fn knows(key: &str) -> bool {
        Self::keys().any(|known| known.eq_ignore_ascii_case(key))
    }

    /// Sets one key of `jinja_env`, `jinja_sls_env` or a `#jinja2:` header.
    pub fn set(&mut self, key: &str, value: Value<'_>) -> Result<(), String> {
        let key = key.to_lowercase();
        if let Some(position) = FLAGS.iter().position(|flag| *flag == key) {
            self.flags[position] = value.is_truthy();
            return Ok(());
        }
        let Some(position) = MARKERS.iter().position(|(name, _)| *name == key) else {
            return Err(format!("'{}' is not a Jinja option{}", brief(&key), suggestion(&key, Self::keys())));
        };
        self.markers[position] = match value.as_str() {
            None if value.is_none() && key.ends_with("prefix") => None,
            Some(text) if key == "newline_sequence" && !["\n", "\r\n", "\r"].contains(&text) => {
                return Err("newline_sequence must be \\n, \\r\\n or \\r".into());
            }
            Some(text) if !text.is_empty() => Some(text.into()),
            _ => return Err(format!("the Jinja option {key} must be text, and not empty")),
        };
        Ok(())
    }

    fn keys() -> impl Iterator<Item = &'static str> {
        MARKERS.iter().map(|(name, _)| *name).chain(FLAGS)
    }
}
