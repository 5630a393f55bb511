//! Salt's filters that look at the master's disk or network. Each is the function that does the same, or is Salt's own.

use super::Table;
use crate::model::Value;
use crate::render::jinja::run::Engine;
use crate::render::jinja::{Args, Outcome};

/// Those that are not built in.
pub const OF_PYTHON: [&str; 6] = ["dns_check", "get_uid", "is_bin_file", "is_text_file", "is_empty", "list_files"];

pub const SALT: Table = &[
    ("http_query", |engine, value, args| through(engine, "http_query", "http.query", value, args)),
    ("which", |engine, value, args| through(engine, "which", "cmd.which", value, args)),
    ("file_hashsum", |engine, value, args| through(engine, "file_hashsum", "file.get_hash", value, args)),
    ("dns_check", |engine, value, args| elsewhere(engine, "dns_check", value, args)),
    ("get_uid", |engine, value, args| elsewhere(engine, "get_uid", value, args)),
    ("is_bin_file", |engine, value, args| elsewhere(engine, "is_bin_file", value, args)),
    ("is_text_file", |engine, value, args| elsewhere(engine, "is_text_file", value, args)),
    ("is_empty", |engine, value, args| elsewhere(engine, "is_empty", value, args)),
    ("list_files", |engine, value, args| elsewhere(engine, "list_files", value, args)),
];

fn through<'a>(
    engine: &Engine<'a, '_>,
    filter: &str,
    function: &str,
    value: Value<'a>,
    args: &Args<'a>,
) -> Outcome<Value<'a>> {
    if !engine.host.function_names().contains(&function) {
        return elsewhere(engine, filter, value, args);
    }
    let mut args = args.clone();
    args.positional.insert(0, value);
    engine.call_outside(function, args)
}

fn elsewhere<'a>(engine: &Engine<'a, '_>, filter: &str, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let mut args = args.clone();
    args.positional.insert(0, value);
    engine.filter_outside(filter, args)
}
