//! The options of a Jinja environment that a site or a file may set.

use crate::model::Value;
use crate::model::text::{shorten, split_lines, suggestion};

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

const HEADER: &str = "#jinja2:";

/// In the order of [`MARKERS`].
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Marker {
    BlockStart,
    BlockEnd,
    VariableStart,
    VariableEnd,
    CommentStart,
    CommentEnd,
    LineStatement,
    LineComment,
    Newline,
}

/// A `#jinja2: {JSON}` line, which sets options for its file and is not part of the template.
pub(super) struct Header<'t> {
    pub line: u32,
    pub json: &'t str,
    /// The text before and after the line.
    pub around: [&'t str; 2],
}

impl<'t> Header<'t> {
    pub fn of(text: &'t str) -> Option<Self> {
        let has_shebang = text.starts_with("#!") && !text.starts_with("#!/");
        let (before, rest) = text.split_at(if has_shebang { split_lines(text, true).next()?.len() } else { 0 });
        let rest = rest.strip_prefix(HEADER)?;
        let json = split_lines(rest, true).next().filter(|json| !json.trim().is_empty())?;
        Some(Header { line: 1 + u32::from(has_shebang), json, around: [before, &rest[json.len()..]] })
    }
}

/// Jinja's delimiters and its switches, such as `trim_blocks`.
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
            return Err(format!("'{}' is not a Jinja option{}", shorten(&key), suggestion(&key, Self::keys())));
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

    pub(super) fn marker(&self, marker: Marker) -> &str {
        self.markers[marker as usize].as_deref().unwrap_or(MARKERS[marker as usize].1)
    }

    pub(super) fn trims_blocks(&self) -> bool {
        self.flags[0]
    }

    pub(super) fn lstrips_blocks(&self) -> bool {
        self.flags[1]
    }

    pub(super) fn keeps_trailing_newline(&self) -> bool {
        self.flags[2]
    }

    /// Whether Jinja would find no tag in this text and no line ending to change.
    pub(super) fn leaves_alone(&self, text: &str) -> bool {
        let bytes = text.as_bytes();
        let is_active = |at: usize| bytes[at] == b'\r' || matches!(bytes.get(at + 1), Some(b'{' | b'%' | b'#'));
        self.markers.iter().all(Option::is_none)
            && !self.keeps_trailing_newline()
            && !memchr::memchr2_iter(b'{', b'\r', bytes).any(is_active)
    }

    /// Appends bytes that differ wherever the options do.
    pub(super) fn write_key(&self, key: &mut Vec<u8>) {
        key.extend(self.flags.map(u8::from));
        for marker in &self.markers {
            key.extend(marker.as_deref().unwrap_or("").bytes().chain([0xff]));
        }
    }

    fn keys() -> impl Iterator<Item = &'static str> {
        MARKERS.iter().map(|(name, _)| *name).chain(FLAGS)
    }
}
