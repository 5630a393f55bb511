//! Filters that read and write YAML and JSON.

use super::{Table, bare};
use crate::model::argument::given;
use crate::model::text::{shorten, without_bom};
use crate::model::{Arena, Value, budget, json, print};
use crate::render::jinja::python::{self, flag, mapping, str_of, text, truth, wrong_type};
use crate::render::jinja::run::Engine;
use crate::render::jinja::{Args, Outcome};
use crate::yaml;

pub const JINJA: Table = &[("tojson", |engine, value, args| {
    let [indent] = args.bind("tojson", ["indent"], 0)?;
    let text = write_json(value, indent, json::Style { sort_keys: true, ascii: true, ..json::Style::default() })?;
    Ok(Value::Markup(engine.arena.text(&safe_in_html(&text))))
})];

pub const SALT: Table = &[
    ("tojson", |engine, value, args| if_defined(value, || tojson(engine, value, args))),
    ("json", |engine, value, args| {
        let [sort_keys, indent] = args.bind("json", ["sort_keys", "indent"], 0)?;
        let style = json::Style { sort_keys: sort_keys.map_or(Ok(true), truth)?, ..json::Style::default() };
        if_defined(value, || Ok(Value::Markup(engine.arena.text(&write_json(value, indent, style)?))))
    }),
    ("yaml", |engine, value, args| {
        write_yaml(engine.arena, value, args.bind("yaml", ["flow_style"], 0)?[0].unwrap_or(true.into()))
    }),
    ("dict_to_sls_yaml_params", |engine, value, args| {
        let flow = args.bind("dict_to_sls_yaml_params", ["flow_style"], 0)?[0].unwrap_or(false.into());
        let singles =
            || Ok::<_, String>(engine.arena.list(mapping(value)?.iter().map(|entry| engine.arena.dict([entry]))));
        if_defined(value, || write_yaml(engine.arena, singles()?, flow))
    }),
    ("yaml_dquote", |engine, value, args| {
        bare("yaml_dquote", args, double_quoted(engine.arena, str_of(engine.arena, value)?))
    }),
    ("yaml_squote", |engine, value, args| {
        bare("yaml_squote", args, engine.arena.str(single_quoted(str_of(engine.arena, value)?)))
    }),
    ("yaml_encode", |engine, value, args| {
        let text = match value {
            Value::Str(text) => double_quoted(engine.arena, text),
            _ => engine.arena.str(yaml::scalar_text(value).ok_or_else(|| wrong_type("a scalar", value))?),
        };
        bare("yaml_encode", args, text)
    }),
    ("load_yaml", |engine, value, args| bare("load_yaml", args, if_defined(value, || load_yaml(engine, value))?)),
    ("load_json", |engine, value, args| bare("load_json", args, if_defined(value, || load_json(engine, value))?)),
    ("load_text", |_, value, args| bare("load_text", args, module_text(value).map_or(value, Value::Str))),
];

/// Salt's serializers hand on a strictly undefined part, so that `default` can follow them.
pub fn if_defined<'a>(value: Value<'a>, work: impl FnOnce() -> Outcome<Value<'a>>) -> Outcome<Value<'a>> {
    undefined_part(value).map_or_else(work, Ok)
}

fn undefined_part(value: Value<'_>) -> Option<Value<'_>> {
    let _level = budget::descend();
    match value {
        Value::Undefined(missing) if missing.strict => Some(value),
        Value::Dict(dict) => dict.values().find_map(undefined_part),
        Value::List(list) => list.iter().find_map(undefined_part),
        Value::Tuple(items) => items.iter().copied().find_map(undefined_part),
        _ => None,
    }
}

fn tojson<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let [indent, sort_keys, ascii, separators] =
        args.bind("tojson", ["indent", "sort_keys", "ensure_ascii", "separators"], 0)?;
    let separators =
        given(separators).map(|pair| engine.unpack(pair, 2).and_then(|pair| Ok((text(pair[0])?, text(pair[1])?))));
    let style = json::Style {
        sort_keys: flag(sort_keys)?,
        ascii: ascii.map_or(Ok(true), truth)?,
        separators: separators.transpose()?,
        ..json::Style::default()
    };
    Ok(engine.arena.str(safe_in_html(&write_json(value, indent, style)?)))
}

fn write_json(value: Value<'_>, indent: Option<Value<'_>>, style: json::Style<'_>) -> Outcome<String> {
    let margin = given(indent).map(|indent| match indent.as_str() {
        Some(margin) => Ok(margin.to_owned()),
        None => python::count(indent).map(|width| python::repeat(" ", width)),
    });
    json::dump(value, json::Style { indent: margin.transpose()?.as_deref(), ..style })
}

fn safe_in_html(json: &str) -> String {
    json.replace('<', r"\u003c").replace('>', r"\u003e").replace('&', r"\u0026").replace('\'', r"\u0027")
}

fn write_yaml<'a>(arena: &'a Arena, value: Value<'a>, flow: Value<'a>) -> Outcome<Value<'a>> {
    if_defined(value, || {
        let text =
            yaml::dump(value, yaml::Style { flow: given(Some(flow)).map(truth).transpose()?, ..yaml::Style::BLOCK })?;
        let text = text.trim_matches(crate::model::text::is_space);
        Ok(Value::Markup(arena.text(text.strip_suffix("\n...").unwrap_or(text))))
    })
}

fn double_quoted<'a>(arena: &'a Arena, text: &str) -> Value<'a> {
    let mut out = String::new();
    print::write_yaml_double_quoted(&mut out, text, false);
    arena.str(out)
}

/// Between single quotes a line break folds into a space, so each run of them takes one more.
fn single_quoted(text: &str) -> String {
    let is_break = |c| matches!(c, '\n' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let mut out = String::from("'");
    let mut after_break = false;
    for c in text.chars() {
        out.extend((c == '\'' || c == '\n' && !after_break).then_some(c).into_iter().chain([c]));
        after_break = is_break(c);
    }
    out + "'"
}

fn module_text(value: Value<'_>) -> Option<&str> {
    if let Value::Object(object) = value { object.text } else { None }
}

fn document(value: Value<'_>) -> Outcome<&str> {
    match module_text(value) {
        Some(text) => Ok(text),
        None => std::str::from_utf8(python::binary(value)?).map_err(|_| "the document is not UTF-8".into()),
    }
}

fn load_yaml<'a>(engine: &Engine<'a, '_>, value: Value<'a>) -> Outcome<Value<'a>> {
    let text = document(value)?;
    let data = engine.load_yaml(value, text);
    let data = data.map_err(|error| malformed(engine, "YAML", value, error.offset, &error.problem))?;
    // Only aliases and tags make what needs decoding.
    let is_plain = data.folded().is_some() || memchr::memchr2(b'*', b'!', text.as_bytes()).is_none();
    if is_plain { Ok(data) } else { decoded(engine.arena, data) }
}

fn load_json<'a>(engine: &Engine<'a, '_>, value: Value<'a>) -> Outcome<Value<'a>> {
    let text = document(value)?;
    let body = without_bom(text);
    let place = |offset| offset + text.len() - body.len();
    json::parse(engine.arena, body)
        .map_err(|error| malformed(engine, "JSON", value, place(error.offset), error.problem))
}

fn malformed<'a>(engine: &Engine<'a, '_>, format: &str, source: Value<'a>, offset: usize, problem: &str) -> String {
    if engine.blame_within(source, offset) {
        return format!("invalid {format}: {}", shorten(problem));
    }
    let line = 1 + document(source).unwrap_or_default().bytes().take(offset).filter(|&byte| byte == b'\n').count();
    format!("invalid {format} on line {line} of the text: {}", shorten(problem))
}

/// Salt's `data.decode`: a copy in which nothing is shared and bytes are text.
fn decoded<'a>(arena: &'a Arena, value: Value<'a>) -> Outcome<Value<'a>> {
    let _level = budget::descend();
    Ok(match (value, value.as_items()) {
        (Value::Bytes(bytes), _) => std::str::from_utf8(bytes).map_err(|_| "a !!binary value is not UTF-8")?.into(),
        (Value::Dict(dict), _) => {
            let entries = dict.iter().map(|(key, value)| Ok((decoded(arena, key)?, decoded(arena, value)?)));
            arena.dict(entries.collect::<Outcome<Vec<_>>>()?).into()
        }
        (_, Some(items)) => {
            arena.list(items.into_iter().map(|item| decoded(arena, item)).collect::<Outcome<Vec<_>>>()?)
        }
        _ => value,
    })
}
