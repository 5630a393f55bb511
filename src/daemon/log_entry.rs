//! One entry of the log, as a line of text or of JSON.

use std::fmt::{Debug, Write};

use tracing::field::{Field, Visit};
use tracing::{Event, Level, Metadata};

use crate::config::log::{self, LineFormat, Padding, Piece};
use crate::events::audit;
use crate::model::text::sanitize;

/// A message with its level and fields, before it is formatted.
pub struct Entry {
    level: &'static str,
    /// Where in the code it was made.
    source: Option<&'static Metadata<'static>>,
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
        let mut entry = Entry { level, source: Some(event.metadata()), message: String::new(), fields: Vec::new() };
        event.record(&mut entry);
        entry
    }

    pub fn warning(message: String) -> Self {
        Entry { level: "WARNING", source: None, message, fields: Vec::new() }
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    /// The level's numbers in Python's `logging` and in syslog.
    pub fn level_numbers(&self) -> (u8, u8) {
        match self.level {
            "ERROR" => (40, 3),
            "WARNING" => (30, 4),
            "AUDIT" => (25, 5),
            "INFO" => (20, 6),
            _ => (10, 7),
        }
    }

    pub fn as_text(&self, format: &LineFormat) -> String {
        let now = chrono::Local::now();
        let name = self.source.and_then(Metadata::module_path).unwrap_or("saltern").replace("::", ".");
        let text_of = |field| match field {
            log::Field::Time => now.format(&format.date_format).to_string(),
            log::Field::Milliseconds => now.timestamp_subsec_millis().to_string(),
            log::Field::Seconds => now.format("%s%.6f").to_string(),
            log::Field::Level => self.level.into(),
            log::Field::LevelNumber => self.level_numbers().0.to_string(),
            log::Field::BracketLevel => format!("[{:<8}]", self.level),
            log::Field::Message => self.safe_message(),
            log::Field::Name => name.clone(),
            log::Field::BracketName => format!("[{name:<17}]"),
            log::Field::File => self.source.and_then(Metadata::file).unwrap_or_default().into(),
            log::Field::Line => self.source.and_then(Metadata::line).unwrap_or_default().to_string(),
            log::Field::Process => std::process::id().to_string(),
            log::Field::BracketProcess => format!("[{:>5}]", std::process::id()),
            log::Field::ProcessName => "master".into(),
            log::Field::Thread => std::thread::current().name().unwrap_or_default().into(),
            log::Field::Empty => String::new(),
        };
        let pieces = format.pieces.iter().map(|piece| match piece {
            Piece::Text(text) => text.clone(),
            Piece::Field(field, padding) => padded(&text_of(*field), *padding),
        });
        pieces.collect::<String>() + "\n"
    }

    /// Further lines are indented, so that none can pass for an entry of its own.
    fn safe_message(&self) -> String {
        match self.level {
            "AUDIT" => sanitize(&self.message).into_owned(),
            _ => self.message.split('\n').map(sanitize).collect::<Vec<_>>().join("\n    "),
        }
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

fn padded(text: &str, Padding { width, is_left_aligned, has_zeros, cut }: Padding) -> String {
    let text: String = text.chars().take(cut.unwrap_or(usize::MAX)).collect();
    match (is_left_aligned, has_zeros) {
        (true, _) => format!("{text:<width$}"),
        (false, true) => format!("{text:0>width$}"),
        (false, false) => format!("{text:>width$}"),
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
