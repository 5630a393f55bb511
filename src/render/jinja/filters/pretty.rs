//! Python's `pprint`, and Salt's `xml`.

use super::serialize::if_defined;
use super::{Table, bare};
use crate::model::text::{is_space, shorten, split_lines};
use crate::model::{Arena, Dict, Flavor, Value, budget, sort_by_key};
use crate::render::jinja::Outcome;
use crate::render::jinja::python::{self, text, wrong_type};

const WIDTH: usize = 80;

pub const JINJA: Table = &[("pprint", |engine, value, args| bare("pprint", args, pprint(engine.arena, value)))];

pub const SALT: Table = &[
    ("python", |engine, value, args| {
        bare("python", args, if_defined(value, || Ok(Value::Markup(pprint(engine.arena, value))))?)
    }),
    ("xml", |engine, value, args| bare("xml", args, if_defined(value, || xml(engine.arena, value))?)),
];

/// As Python's `pprint.pformat`.
fn pprint<'a>(arena: &'a Arena, value: Value<'a>) -> &'a str {
    arena.text(&pprint_indented(arena, value, 1, false))
}

/// With its `indent`. If it `is_part`, the value is laid out as one that is too long for a line.
pub fn pprint_indented<'a>(arena: &'a Arena, value: Value<'a>, indent: usize, is_part: bool) -> String {
    let mut printer = Printer { arena, indent, is_part, out: String::new() };
    printer.value(value, 0, 0);
    printer.out
}

struct Printer<'a> {
    arena: &'a Arena,
    indent: usize,
    is_part: bool,
    out: String,
}

impl<'a> Printer<'a> {
    /// The value starts at `column`, and `closers` characters will follow it on its last line.
    fn value(&mut self, value: Value<'a>, column: usize, closers: usize) {
        let _level = budget::descend();
        budget::allow_output(self.out.len());
        let line = format!("{:?}", self.with_sorted_keys(value));
        let is_outermost = closers == 0;
        let fits = column + line.chars().count() + closers <= WIDTH && !(is_outermost && self.is_part);
        match value {
            _ if fits => self.out.push_str(&line),
            Value::Dict(dict) if dict.flavor.get() == Flavor::Plain => {
                self.lines(["{", "}"], &entries(dict), column, closers, |printer, (key, value), column, closers| {
                    let key = format!("{key:?}: ");
                    printer.out.push_str(&key);
                    printer.value(value, column + key.chars().count(), closers);
                });
            }
            Value::Dict(dict) if !dict.is_empty() => {
                let pairs = self.arena.list(dict.iter().map(|(key, value)| self.arena.tuple(&[key, value])));
                self.lines(["OrderedDict(", ")"], &[pairs], column, closers, Self::value);
            }
            Value::List(list) => self.lines(["[", "]"], &list.to_vec(), column, closers, Self::value),
            Value::Tuple(items) => {
                self.lines(["(", if items.len() == 1 { ",)" } else { ")" }], items, column, closers, Self::value);
            }
            Value::Str(text) => {
                let is_whole = usize::from(is_outermost);
                let pieces = pieces(text, WIDTH.saturating_sub(column + is_whole), closers + is_whole);
                let pieces: Vec<_> = pieces.into_iter().map(|piece| format!("{:?}", Value::Str(piece))).collect();
                budget::allow_output(pieces.len() * column);
                let joined = pieces.join(&format!("\n{}", " ".repeat(column + is_whole)));
                self.out.push_str(&if is_whole == 1 && pieces.len() > 1 { format!("({joined})") } else { joined });
            }
            _ => self.out.push_str(&line),
        }
    }

    fn lines<T: Copy>(
        &mut self,
        [open, close]: [&str; 2],
        items: &[T],
        column: usize,
        closers: usize,
        write: impl Fn(&mut Self, T, usize, usize),
    ) {
        let inner = column + if open.len() == 1 { self.indent } else { open.len() };
        self.out.extend([open, &" ".repeat((inner - column).saturating_sub(open.len()))]);
        for (index, &item) in items.iter().enumerate() {
            if index > 0 {
                self.out.extend([",\n", &python::repeat(" ", inner)]);
            }
            write(self, item, inner, if index + 1 == items.len() { closers + close.len() } else { 1 });
        }
        self.out.push_str(close);
    }

    fn with_sorted_keys(&self, value: Value<'a>) -> Value<'a> {
        let _level = budget::descend();
        let each = |items: &[Value<'a>]| Vec::from_iter(items.iter().map(|&item| self.with_sorted_keys(item)));
        match value {
            Value::Dict(dict) if dict.flavor.get() == Flavor::Plain => self
                .arena
                .dict(entries(dict).into_iter().map(|(key, value)| (key, self.with_sorted_keys(value))))
                .into(),
            Value::List(list) => self.arena.list(each(&list.to_vec())),
            Value::Tuple(items) => self.arena.tuple(&each(items)),
            _ => value,
        }
    }
}

/// Sorted by key, and by the name of its type where keys have no order.
fn entries<'a>(dict: &Dict<'a>) -> Vec<(Value<'a>, Value<'a>)> {
    let class = |key: Value<'_>| if key.is_number() { "int" } else { key.type_name() };
    let mut entries: Vec<_> = dict.iter().collect();
    entries.sort_by_key(|(key, _)| class(*key));
    for alike in entries.chunk_by_mut(|a, b| class(a.0) == class(b.0)) {
        let mut sorted = alike.to_vec();
        if sort_by_key(&mut sorted, false, |(key, _)| key).is_ok() {
            alike.copy_from_slice(&sorted);
        }
    }
    entries
}

/// Cuts after each line, and after a word's spaces where the quoted piece would be wider than `room`.
fn pieces(text: &str, room: usize, closers: usize) -> Vec<&str> {
    let mut pieces = Vec::new();
    let mut start = 0;
    let mut end = 0;
    for line in split_lines(text, true) {
        let line_end = end + line.len();
        while end < line_end {
            let next =
                line_end - text[end..line_end].trim_start_matches(|c| !is_space(c)).trim_start_matches(is_space).len();
            let width = format!("{:?}", Value::Str(&text[start..next])).chars().count();
            if start < end && width + if next == text.len() { closers } else { 0 } > room {
                pieces.push(&text[std::mem::replace(&mut start, end)..end]);
            }
            end = next;
        }
        pieces.push(&text[std::mem::replace(&mut start, end)..end]);
    }
    if pieces.is_empty() { vec![text] } else { pieces }
}

/// Salt keeps only the last of the mapping's entries, since a document has one root.
fn xml<'a>(arena: &'a Arena, value: Value<'a>) -> Outcome<Value<'a>> {
    let (name, root) = python::mapping(value)?.iter().last().ok_or("xml() needs a mapping with a root element")?;
    if let Value::List(_) = root {
        return Err("the root of an XML document cannot be a list".into());
    }
    let mut out = String::from("<?xml version=\"1.0\" ?>\n");
    element(&mut out, xml_name(name)?, root, 0)?;
    Ok(Value::Markup(arena.text(&out)))
}

fn element(out: &mut String, name: &str, value: Value<'_>, depth: usize) -> Outcome<()> {
    let _level = budget::descend();
    budget::allow_output(out.len());
    let escaped = |value: Value<'_>| {
        value.to_string().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
    };
    let is_child = |(_, value): &(Value<'_>, Value<'_>)| matches!(value, Value::Dict(_) | Value::List(_));
    let (children, attributes): (Vec<_>, Vec<_>) = match value {
        Value::List(list) => return list.iter().try_for_each(|item| element(out, name, item, depth)),
        Value::Dict(dict) => dict.iter().partition(is_child),
        _ if value.is_number() || value.as_str().is_some() => Default::default(),
        _ => return Err(wrong_type("a mapping, list, text or number", value)),
    };
    let margin = " ".repeat(depth);
    let mut content = if value.as_dict().is_some() { String::new() } else { escaped(value) };
    for (name, child) in children {
        element(&mut content, xml_name(name)?, child, depth + 1)?;
    }
    out.extend([&margin, "<", name]);
    for (name, value) in attributes {
        out.extend([" ", xml_name(name)?, "=\"", &escaped(value), "\""]);
    }
    match value {
        _ if content.is_empty() => out.push_str("/>\n"),
        Value::Dict(_) => out.extend([">\n", &content, &margin, "</", name, ">\n"]),
        _ => out.extend([">", &content, "</", name, ">\n"]),
    }
    Ok(())
}

fn xml_name(name: Value<'_>) -> Outcome<&str> {
    let name = text(name)?;
    let is_sound = name.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_alphanumeric() || "_-.:".contains(c));
    if is_sound { Ok(name) } else { Err(format!("'{}' cannot be a name in XML", shorten(name))) }
}
