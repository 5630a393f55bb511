//! Salt's filters that look at the master's disk or network. Each is the function that does the same, or is refused.

use super::Table;
use crate::model::Value;
use crate::render::jinja::run::Engine;
use crate::render::jinja::{Args, Outcome};

pub const SALT: Table = &[
    ("http_query", |engine, value, args| through(engine, "http_query", "http.query", value, args)),
    ("which", |engine, value, args| through(engine, "which", "cmd.which", value, args)),
    ("file_hashsum", |engine, value, args| through(engine, "file_hashsum", "file.get_hash", value, args)),
    ("dns_check", |_, _, _| refuse("dns_check")),
    ("get_uid", |_, _, _| refuse("get_uid")),
    ("is_bin_file", |_, _, _| refuse("is_bin_file")),
    ("is_text_file", |_, _, _| refuse("is_text_file")),
    ("is_empty", |_, _, _| refuse("is_empty")),
    ("list_files", |_, _, _| refuse("list_files")),
];

fn through<'a>(
    engine: &Engine<'a, '_>,
    filter: &str,
    function: &str,
    value: Value<'a>,
    args: &Args<'a>,
) -> Outcome<Value<'a>> {
    if !engine.outside.function_names().contains(&function) {
        return refuse(filter);
    }
    let mut args = args.clone();
    args.positional.insert(0, value);
    engine.call_outside(function, args)
}

fn refuse<'a>(filter: &str) -> Outcome<Value<'a>> {
    Err(format!("the filter '{filter}' is not supported: it looks at the master's files, users or network"))
}
