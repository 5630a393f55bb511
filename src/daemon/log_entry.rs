//! One entry of the log, as a line of text or of JSON.

use std::fmt::{Debug, Write};

use tracing::field::{Field, Visit};
use tracing::{Event, Level};

use crate::events::audit;
use crate::model::text::sanitize;

/// A message with its level and fields, before it is formatted.
pub struct Entry {
    level: &'static str,
    message: String,
    /// Each name with its value as JSON. The message says the same in words.
    fields: Vec<(&'static str, String)>,
}

impl Entry {
    pub fn of(event: &Event<'_>) -> Self {
        let level = match *event.metadata().level() {
            _ if event.metadata().target() == audit::TARGET => "AUDIT",
            Level::WARN => "WARNING",
            other => other.as_str(),
        };
        let mut entry = Entry { level, message: String::new(), fields: Vec::new() };
        event.record(&mut entry);
        entry
    }

    pub fn warning(message: String) -> Self {
        Entry { level: "WARNING", message, fields: Vec::new() }
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    /// Further lines are indented, so that none can pass for an entry of its own.
    pub fn as_text(&self) -> String {
        let message = match self.level {
            "AUDIT" => sanitize(&self.message).into_owned(),
            _ => self.message.split('\n').map(sanitize).collect::<Vec<_>>().join("\n    "),
        };
        format!("{} [{:<8}] {message}\n", chrono::Local::now().format("%F %T,%3f"), self.level)
    }

    pub fn as_json(&self) -> String {
        let time = chrono::Utc::now().format("%FT%T%.3fZ");
        let level = self.level.to_lowercase();
        let fields: String = self.fields.iter().map(|(name, value)| format!(r#","{name}":{value}"#)).collect();
        format!(r#"{{"time":"{time}","level":"{level}","message":{}{fields}}}"#, quoted(&self.message)) + "\n"
    }
}

impl Visit for Entry {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.fields.push((field.name(), value.to_string()));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.fields.push((field.name(), quoted(value)));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        match field.name() {
            "message" => _ = write!(self.message, "{value:?}"),
            _ => self.record_str(field, &format!("{value:?}")),
        }
    }
}

/// All but printable ASCII is escaped. `model::json` would charge the budget of the render that is logging.
fn quoted(text: &str) -> String {
    let mut out = String::from('"');
    for unit in text.encode_utf16() {
        match u8::try_from(unit).map(char::from) {
            Ok(special @ ('"' | '\\')) => out.extend(['\\', special]),
            Ok(plain @ ' '..='~') => out.push(plain),
            Ok('\n') => out.push_str("\\n"),
            _ => _ = write!(out, "\\u{unit:04x}"),
        }
    }
    out + "\""
}
