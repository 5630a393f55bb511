//! The outputters that take a few lines each.

use super::colour::{Colour, Painter};
use super::harmless_lines;
use super::table::sorted_entries;
use crate::config::display::Indent;
use crate::document::text::{self, Sink, with_value};
use crate::document::{Document, Opened, Part};
use crate::model::pack::Verbatim;
use crate::model::text::{sanitize, split_lines};
use crate::model::{Arena, Value, budget, json};
use crate::render::jinja::pprint_indented;
use crate::yaml;

/// A larger dict is printed an entry at a time.
const MOST_PIECE_BYTES: usize = 1 << 20;
/// The start of a packed map with one entry.
const ONE_ENTRY: u8 = 0x81;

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

pub fn stream_raw(document: &Document, sink: Sink<'_>) -> Result<(), String> {
    match document.open()? {
        Opened::Whole(part) => sink(&harmless_lines(&with_value(&part, |value| value.to_string())))?,
        large => text::python(&large.into(), &mut |text| sink(&sanitize(text)))?,
    }
    sink("\n")
}

/// Each entry of a large dict is laid out as it would be alone, since its comma takes as much room as a brace.
pub fn stream_pprint(document: &Document, indent: Option<Indent>, sink: Sink<'_>) -> Result<(), String> {
    let indent = if let Some(Indent::Spaces(count)) = indent { count.into() } else { 1 };
    let comma = if indent == 0 { ",\n" } else { ",\n " };
    let mut separator = "{";
    let is_split = in_pieces(document, &mut |piece, is_entry| {
        let arena = Arena::default();
        let text =
            budget::lend(|| harmless_lines(&pprint_indented(&arena, piece.get().to_value(&arena), indent, is_entry)));
        match is_entry {
            true => sink(&[std::mem::replace(&mut separator, comma), &text[1..text.len() - 1]].concat()),
            false => sink(&text),
        }
    })?;
    sink(if is_split { "}\n" } else { "\n" })
}

/// For an outputter that prints a dict's entries one after the other, by their sorted keys.
pub fn by_entry(document: &Document, sink: Sink<'_>, write: &dyn Fn(Value<'_>) -> String) -> Result<(), String> {
    in_pieces(document, &mut |piece, _| sink(&with_value(piece, write))).map(drop)
}

/// Gives `take` the whole document, or for a large dict each entry as a dict of its own. Says whether it was split.
fn in_pieces(document: &Document, take: &mut dyn FnMut(&Part, bool) -> Result<(), String>) -> Result<bool, String> {
    if let Some(whole) = document.load_up_to(MOST_PIECE_BYTES)? {
        return take(&whole, false).map(|()| false);
    }
    let Some(entries) = document.entries()? else { return take(&document.load()?, false).map(|()| false) };
    for index in text::order(&entries, true)? {
        let (key, value) = &entries[index];
        let entry = [&[ONE_ENTRY], key.get().raw(), value.load()?.get().raw()].concat();
        take(&Part::of(Verbatim(&entry)), true)?;
    }
    Ok(true)
}

/// Keys and texts alone, which is all that a minion's silence comes to.
pub fn no_return(value: Value<'_>, indent: usize, painter: Painter) -> String {
    let indented = |colour, text: &str| painter.wrap(colour, &format!("{:indent$}{}", "", sanitize(text)));
    match (value, sorted_entries(value)) {
        (Value::Str(text), _) => text.split('\n').map(|line| indented(Colour::Red, line) + "\n").collect(),
        (_, entries) => {
            let entry = |(key, value): (Value<'_>, _)| {
                format!("{}:\n{}", indented(Colour::Cyan, &key.to_string()), no_return(value, indent + 4, painter))
            };
            entries.into_iter().flatten().map(entry).collect()
        }
    }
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
            out += &(painter.wrap(colour, &format!("{}{}", sanitize(&id), harmless_lines(&key))) + "\n");
        }
    }
    Some(out)
}
