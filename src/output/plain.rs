//! The outputters that take a few lines each.

use super::colour::{Colour, Painter};
use crate::config::display::Indent;
use crate::document::text::{self, Sink, with_value};
use crate::document::{Document, Opened};
use crate::model::text::{sanitize, split_lines};
use crate::model::{Value, json};
use crate::yaml;

pub fn json(value: Value<'_>, indent: Option<Indent>) -> Result<String, String> {
    Ok(with_json_style(indent, |style| json::dump(value, style))? + "\n")
}

pub fn stream_json(document: &Document, indent: Option<Indent>, sink: Sink<'_>) -> Result<(), String> {
    with_json_style(indent, |style| text::json(document, style, sink))?;
    sink("\n")
}

fn with_json_style<T>(indent: Option<Indent>, write: impl FnOnce(json::Style<'_>) -> T) -> T {
    let spaces = match indent {
        None | Some(Indent::Pretty) => Some(" ".repeat(4)),
        Some(Indent::Spaces(count)) => Some(" ".repeat(count.into())),
        Some(Indent::OneLine) => None,
    };
    let sort_keys = matches!(indent, Some(Indent::Pretty));
    write(json::Style { indent: spaces.as_deref(), sort_keys, lenient: true, ..json::Style::default() })
}

/// JSON lets some characters through that a terminal obeys. Escaped, they are the same data.
pub fn json_for_terminal(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if c > '~' && sanitize(c.encode_utf8(&mut [0; 4])).starts_with('\\') {
            out += &format!("\\u{:04x}", u32::from(c));
        } else {
            out.push(c);
        }
    }
    out
}

pub fn yaml_style(indent: Option<Indent>) -> yaml::Style {
    match indent {
        None | Some(Indent::Pretty) => yaml::Style::BLOCK,
        Some(Indent::Spaces(count)) => yaml::Style { indent: count.into(), ..yaml::Style::BLOCK },
        Some(Indent::OneLine) => yaml::Style { flow: Some(true), ..yaml::Style::BLOCK },
    }
}

pub fn txt(value: Value<'_>) -> String {
    match value {
        Value::Dict(dict) => dict.iter().map(|(key, value)| txt_lines(&txt_prefix(key), value)).collect(),
        other => txt_lines("", other),
    }
}

pub fn stream_txt(document: &Document, sink: Sink<'_>) -> Result<(), String> {
    let mut write = |prefix: &str, value: &Document| match value.open()? {
        Opened::Whole(part) => sink(&with_value(&part, |value| txt_lines(prefix, value))),
        // Python prints a list or a dict on one line.
        large => {
            sink(prefix)?;
            text::python(&large.into(), &mut |text| sink(&sanitize(text)))?;
            sink("\n")
        }
    };
    match document.entries()? {
        Some(entries) => entries.iter().try_for_each(|(key, value)| write(&with_value(key, txt_prefix), value)),
        None => write("", document),
    }
}

fn txt_prefix(key: Value<'_>) -> String {
    sanitize(&format!("{key}: ")).into_owned()
}

fn txt_lines(prefix: &str, value: Value<'_>) -> String {
    split_lines(&value.to_string(), false).map(|line| format!("{prefix}{}\n", sanitize(line))).collect()
}

/// For a dict of sections that each hold names, or names with their keys or fingerprints. `None` for other data.
pub fn keys(sections: Value<'_>, painter: Painter) -> Option<String> {
    let known = [
        ("local", "Local", Colour::LightMagenta, Colour::Magenta),
        ("minions", "Accepted", Colour::LightGreen, Colour::Green),
        ("minions_denied", "Denied", Colour::LightMagenta, Colour::Magenta),
        ("minions_pre", "Unaccepted", Colour::LightRed, Colour::Red),
        ("minions_rejected", "Rejected", Colour::LightBlue, Colour::Blue),
    ];
    if !sections.as_dict()?.keys().all(|key| known.iter().any(|(name, ..)| key.as_str() == Some(name))) {
        return None;
    }
    let mut out = String::new();
    for (name, title, title_colour, colour) in known {
        let mut entries: Vec<(String, String)> = match sections.field(name) {
            None => continue,
            Some(Value::Dict(keys)) => keys.iter().map(|(id, key)| (id.to_string(), format!(":  {key}"))).collect(),
            Some(ids) => ids.as_items()?.iter().map(|id| (id.to_string(), String::new())).collect(),
        };
        entries.sort();
        out += &(painter.line(title_colour, &format!("{title} Keys:")) + "\n");
        for (id, key) in entries {
            out += &(painter.wrap(colour, &format!("{}{}", sanitize(&id), super::harmless_lines(&key))) + "\n");
        }
    }
    Some(out)
}
