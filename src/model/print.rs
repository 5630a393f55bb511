//! Python's `str` (`Display`) and `repr` (`Debug`).

use std::fmt::{self, Write};

use super::budget::{self, Abort};
use super::{Dict, Flavor, Value, ViewKind};

#[derive(Clone, Copy, PartialEq)]
enum Style {
    Python,
    /// Salt's `PrintableDict`: every dict in braces, its multi-line texts quoted for YAML.
    Template,
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        write_str(&mut text, *self, Style::Python);
        out.pad(&text)
    }
}

impl fmt::Debug for Value<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        write_repr(&mut text, *self, Style::Python);
        out.write_str(&text)
    }
}

/// Appends what `{{ value }}` prints.
pub fn write_output(out: &mut String, value: Value<'_>) {
    write_str(out, value, Style::Template);
}

fn write_str(out: &mut String, value: Value<'_>, style: Style) {
    match value {
        Value::Str(text) | Value::Markup(text) => {
            budget::allow_output(out.len() + text.len());
            out.push_str(text);
        }
        Value::Undefined(missing) if missing.strict => budget::abort(Abort::Unusable(missing.message())),
        Value::Undefined(_) => {}
        Value::Dict(dict) if style == Style::Template => write_dict(out, dict, style, true),
        other => write_repr(out, other, style),
    }
}

fn write_repr(out: &mut String, value: Value<'_>, style: Style) {
    let _level = budget::descend();
    budget::allow_output(out.len());
    match value {
        Value::None => out.push_str("None"),
        Value::Bool(flag) => out.push_str(if flag { "True" } else { "False" }),
        Value::Int(number) => push(out, format_args!("{number}")),
        Value::Big(digits) => out.push_str(digits),
        Value::Float(number) => out.push_str(&float(number)),
        Value::Str(text) => write_quoted(out, text),
        Value::Markup(text) => write_items(out, "Markup(", [Value::Str(text)], ")", style),
        Value::Bytes(bytes) => write_bytes(out, bytes),
        Value::List(list) => write_items(out, "[", list.iter(), "]", style),
        Value::Tuple(items) => write_tuple(out, items, style),
        Value::Set(members) if members.is_empty() => out.push_str("set()"),
        Value::Set(members) => write_items(out, "{", members.keys(), "}", style),
        Value::Dict(dict) if style == Style::Template || dict.flavor.get() == Flavor::Plain => {
            write_dict(out, dict, style, false);
        }
        Value::Dict(dict) if dict.is_empty() => out.push_str("OrderedDict()"),
        Value::Dict(dict) => write_pairs(out, "OrderedDict([", dict),
        Value::Range(range) if range.step == 1 => push(out, format_args!("range({}, {})", range.start, range.stop)),
        Value::Range(range) => push(out, format_args!("range({}, {}, {})", range.start, range.stop, range.step)),
        Value::View(view) => {
            let ordered = if view.dict.flavor.get() == Flavor::Plain { "" } else { "o" };
            let open = format!("{ordered}{}([", value.type_name());
            match view.kind {
                ViewKind::Keys => write_items(out, &open, view.dict.keys(), "])", Style::Python),
                ViewKind::Values => write_items(out, &open, view.dict.values(), "])", Style::Python),
                ViewKind::Items => write_pairs(out, &open, view.dict),
            }
        }
        Value::Undefined(_) => out.push_str(value.unless_faulty().type_name()),
        Value::Object(object) => match object.text {
            Some(text) => out.push_str(text),
            None => push(out, format_args!("<{} object>", object.class)),
        },
    }
}

/// `write!` for a `String`, which cannot fail.
pub fn push(out: &mut String, text: fmt::Arguments<'_>) {
    out.write_fmt(text).expect("writing to a String cannot fail");
}

fn write_items<'a>(
    out: &mut String,
    open: &str,
    items: impl IntoIterator<Item = Value<'a>>,
    close: &str,
    style: Style,
) {
    out.push_str(open);
    for (index, item) in items.into_iter().enumerate() {
        out.push_str(if index > 0 { ", " } else { "" });
        write_repr(out, item, style);
    }
    out.push_str(close);
}

fn write_tuple(out: &mut String, items: &[Value<'_>], style: Style) {
    write_items(out, "(", items.iter().copied(), if items.len() == 1 { ",)" } else { ")" }, style);
}

fn write_pairs(out: &mut String, open: &str, dict: &Dict<'_>) {
    out.push_str(open);
    for (index, (key, value)) in dict.iter().enumerate() {
        out.push_str(if index > 0 { ", " } else { "" });
        write_tuple(out, &[key, value], Style::Python);
    }
    out.push_str("])");
}

/// With `as_text`, Salt takes the `str` of each value, which fails for an undefined one.
fn write_dict(out: &mut String, dict: &Dict<'_>, style: Style, as_text: bool) {
    let _level = budget::descend();
    budget::allow_output(out.len());
    out.push('{');
    for (index, (key, value)) in dict.iter().enumerate() {
        out.push_str(if index > 0 { ", " } else { "" });
        write_repr(out, key, Style::Python);
        out.push_str(": ");
        match value {
            Value::Str(text) if style == Style::Template && text.contains(['\n', '\r', '\t']) => {
                write_yaml_double_quoted(out, text, true);
            }
            // Salt quotes it with its YAML writer, which has no form for safe text.
            Value::Markup(text) if style == Style::Template && text.contains(['\n', '\r', '\t']) => {
                out.push_str("! \"NULL\"");
            }
            Value::Dict(inner) if as_text => write_dict(out, inner, style, true),
            Value::Undefined(_) if as_text => write_str(out, value, style),
            other => write_repr(out, other, style),
        }
    }
    out.push('}');
}

fn write_quoted(out: &mut String, text: &str) {
    budget::scan(text.len());
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    out.push(quote);
    for c in text.chars() {
        match c {
            '\\' => out.push_str("\\\\"),
            '\n' => out.push_str("\\n"),
            '\r' => out.push_str("\\r"),
            '\t' => out.push_str("\\t"),
            c if c == quote => out.extend(['\\', c]),
            c if is_printable(c) => out.push(c),
            c => write_escaped(out, c),
        }
    }
    out.push(quote);
}

/// `\xe9`, `\u20ac` or `\U0001f9c2`.
pub fn write_escaped(out: &mut String, c: char) {
    match u32::from(c) {
        code @ ..=0xff => push(out, format_args!("\\x{code:02x}")),
        code @ ..=0xffff => push(out, format_args!("\\u{code:04x}")),
        code => push(out, format_args!("\\U{code:08x}")),
    }
}

/// Python's `str.isprintable`, whose rule Rust's own escaping shares.
pub fn is_printable(c: char) -> bool {
    if c.is_ascii() {
        return !c.is_ascii_control();
    }
    // After a letter, so that combining marks are not escaped for standing alone.
    String::from_iter(['a', c]).escape_debug().count() == 2
}

fn write_bytes(out: &mut String, bytes: &[u8]) {
    budget::scan(bytes.len());
    let quote = if bytes.contains(&b'\'') && !bytes.contains(&b'"') { '"' } else { '\'' };
    out.extend(['b', quote]);
    for &byte in bytes {
        match char::from(byte) {
            c @ ('\'' | '"') if c != quote => out.push(c),
            _ => out.extend(byte.escape_ascii().map(char::from)),
        }
    }
    out.push(quote);
}

/// A YAML double-quoted scalar on one line. With `unicode`, letters outside ASCII stay as they are.
pub fn write_yaml_double_quoted(out: &mut String, text: &str, unicode: bool) {
    const NAMED: &str = "\0\x07\x08\t\n\x0b\x0c\r\x1b\"\\\u{85}\u{2028}\u{2029}";
    const NAMES: &[u8] = b"0abtnvfre\"\\NLP";
    budget::scan(text.len());
    out.push('"');
    for c in text.chars() {
        let plain_unicode = matches!(c, '\u{a0}'..='\u{d7ff}' | '\u{e000}'..='\u{fffd}') && c != '\u{feff}';
        match (NAMED.chars().position(|named| named == c), u32::from(c)) {
            (Some(position), _) => out.extend(['\\', char::from(NAMES[position])]),
            (_, 0x20..=0x7e) => out.push(c),
            _ if unicode && plain_unicode => out.push(c),
            (_, 0xa0) => out.push_str("\\_"),
            (_, code @ ..=0xff) => push(out, format_args!("\\x{code:02X}")),
            (_, code @ ..=0xffff) => push(out, format_args!("\\u{code:04X}")),
            (_, code) => push(out, format_args!("\\U{code:08X}")),
        }
    }
    out.push('"');
}

/// Python's `repr` of a float.
pub fn float(number: f64) -> String {
    if !number.is_finite() {
        return number.to_string().to_lowercase();
    }
    let size = number.abs();
    if size != 0.0 && !(1e-4..1e16).contains(&size) {
        return with_signed_exponent(&format!("{number:e}"));
    }
    let text = number.to_string();
    if text.contains('.') { text } else { text + ".0" }
}

/// Rust's `1e5` as C's `1e+05`.
pub fn with_signed_exponent(text: &str) -> String {
    match text.split_once('e') {
        Some((mantissa, exponent)) => format!("{mantissa}e{:+03}", exponent.parse::<i32>().unwrap_or(0)),
        None => text.to_owned(),
    }
}
