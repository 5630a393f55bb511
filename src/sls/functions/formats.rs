//! The functions of `slsutil` that write or read text.

use super::arguments::{Parameters, bytes, text, text_or};
use super::{Function, Outcome};
use crate::model::argument::{flag, given};
use crate::model::regex::{Flags, Regex};
use crate::model::text::shorten;
use crate::model::wrong_type;
use crate::model::{CallError, Flavor, Value, budget, json, merge};
use crate::render::jinja::{Args, python, wrap};
use crate::sls::scope::Scope;
use crate::yaml::{self, Dialect};

/// Salt prints these by default, so a file that was written with them must not change.
const TITLE: &str = "THIS FILE IS MANAGED BY SALT - DO NOT EDIT";
const NOTICE: &str = "The contents of this file are managed by Salt. \
    Any changes to this file may be overwritten automatically and without warning.";

pub const FUNCTIONS: &[(&str, Function)] = &[
    ("slsutil.serialize", serialize),
    ("slsutil.deserialize", deserialize),
    ("slsutil.banner", banner),
    ("slsutil.boolstr", |_, args| {
        let ([value], [yes, no]) = args.split("slsutil.boolstr", ["value"], ["true", "false"])?;
        Ok(if python::truth(value)? { yes.unwrap_or("true".into()) } else { no.unwrap_or("false".into()) })
    }),
];

fn unsupported(serializer: &str) -> CallError {
    CallError::needs_python_with_hint(
        format!("the serializer '{}'", shorten(serializer)),
        "; json and yaml are built in",
    )
}

fn count(name: &str, value: Option<Value<'_>>) -> Result<Option<usize>, String> {
    let count = |value: Value<'_>| value.as_int().and_then(|number| number.try_into().ok());
    given(value).map(|value| count(value).ok_or_else(|| wrong_type(name, "a count", value))).transpose()
}

fn serialize<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let mut given = Parameters::new(args, &["serializer", "obj"])?;
    let serializer = text("serializer", given.required("serializer")?)?;
    let data = given.take("obj").into();
    let indent = count("indent", given.take("indent"))?;
    let written = match serializer {
        "json" => {
            let margin = indent.map(|width| python::repeat(" ", width));
            let sort_keys = given.flag("sort_keys", false);
            let ascii = given.flag("ensure_ascii", false);
            json::dump(data, json::Style { indent: margin.as_deref(), sort_keys, ascii, ..json::Style::default() })?
        }
        "yaml" => {
            let style = yaml::Style {
                flow: given.take("default_flow_style").map(Value::is_truthy),
                indent: indent.unwrap_or(2),
                width: count("width", given.take("width"))?.unwrap_or(80),
                sort_keys: given.flag("sort_keys", true),
                unicode: given.flag("allow_unicode", false),
            };
            let written = yaml::dump(unordered(merge::deep_copy(scope.arena, data)), style)?;
            written.strip_suffix("\n...\n").or(written.strip_suffix('\n')).unwrap_or(&written).to_owned()
        }
        other => return Err(unsupported(other)),
    };
    given.refuse_rest().map(|()| scope.arena.str(written))
}

/// In place. This dumper of Salt's sorts ordered dicts too.
fn unordered(value: Value<'_>) -> Value<'_> {
    let _level = budget::descend();
    if let Value::Dict(dict) = value {
        dict.flavor.set(Flavor::Plain);
        for inner in dict.values() {
            _ = unordered(inner);
        }
    }
    for item in value.as_items().into_iter().flatten() {
        _ = unordered(item);
    }
    value
}

fn deserialize<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let [serializer, source] = args.exactly("slsutil.deserialize", ["serializer", "stream_or_string"])?;
    let source = str::from_utf8(bytes("stream_or_string", source)?).map_err(|_| "the text is not UTF-8")?;
    match text("serializer", serializer)? {
        "json" => Ok(json::parse(scope.arena, source).map_err(|error| format!("the text is not JSON: {error}"))?),
        // This one loader of Salt's reads such a number as octal, and all others as decimal.
        "yaml" if Regex::new(r"(^|[\s\[{,])0[0-7]+([\s\]},:]|$)", Flags::default())?.is_match(source)? => {
            Err("a number with a leading zero is not supported; quote it".into())
        }
        "yaml" => Ok(yaml::load(scope.arena, source, Dialect::Plain)
            .map_err(|error| format!("the text is not YAML: {error}"))?),
        other => Err(unsupported(other)),
    }
}

fn banner<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let names = ["width", "commentchar", "borderchar", "blockstart", "blockend", "title", "text", "newline"];
    let [width, comment, border, start, end, title, notice, newline] = args.bind("slsutil.banner", names, 0)?;
    let arena = scope.arena;
    let width = count("width", width)?.unwrap_or(72);
    let comment = text_or("commentchar", comment, "#")?;
    let left = comment.trim_end();
    let right = comment.trim();
    let length = |text: &str| text.chars().count();
    let room = width.checked_sub(length(left) + length(right) + 2).filter(|&room| room > 0);
    let room = room.ok_or("the width leaves no room for text")?;
    let border: String = text_or("borderchar", border, "#")?.chars().take(1).collect();
    let border = arena.text(&format!("{comment}{}{right}", python::repeat(&border, room + 2)));
    let spacer =
        arena.text(&format!("{comment}{}{comment}", python::repeat(" ", width.saturating_sub(2 * length(comment)))));
    let framed = |line: &String, is_centered: bool| {
        let spare = room - length(line);
        // Where Python's `center` puts an odd space.
        let before = if is_centered { spare / 2 + (spare & room & 1) } else { 0 };
        arena.text(&format!("{left} {}{line}{} {right}", " ".repeat(before), " ".repeat(spare - before)))
    };
    let mut lines = Vec::from_iter(given(start).map(|start| text("blockstart", start)).transpose()?);
    lines.extend([border, spacer]);
    lines.extend(wrapped(text_or("title", title, TITLE)?, room).iter().map(|line| framed(line, true)));
    lines.push(spacer);
    lines.extend(wrapped(text_or("text", notice, NOTICE)?, room).iter().map(|line| framed(line, false)));
    lines.push(border);
    lines.extend(given(end).map(|end| text("blockend", end)).transpose()?);
    lines.extend(flag(newline, false).then_some(""));
    Ok(arena.str(lines.join("\n")))
}

/// As Python's `textwrap` does by default: tabs are expanded, and other white space becomes a space.
fn wrapped(text: &str, width: usize) -> Vec<String> {
    budget::take(32 * text.len());
    let mut chars = Vec::new();
    let mut line_start = 0;
    for c in text.chars() {
        let copies = if c == '\t' { 8 - (chars.len() - line_start) % 8 } else { 1 };
        chars.extend(std::iter::repeat_n(if ('\t'..='\r').contains(&c) { ' ' } else { c }, copies));
        if matches!(c, '\n' | '\r') {
            line_start = chars.len();
        }
    }
    wrap(&chars, width, true, true).into_iter().map(String::from_iter).collect()
}
