//! `environ.*` and `log.*`: the master's own environment and log.

use super::arguments::text;
use super::{Function, Outcome};
use crate::model::argument::{given, listed};
use crate::model::text::sanitize;
use crate::model::{Arena, Value, budget};
use crate::render::jinja::Args;
use crate::sls::scope::Scope;
use tracing::Level;

const MOST_LOGGED_BYTES: usize = 4096;

pub const FUNCTIONS: &[(&str, Function)] = &[
    ("environ.get", |scope, args| {
        let ([name], [default]) = args.split("environ.get", ["key"], ["default"])?;
        Ok(variable(scope.arena, name)?.or(default).unwrap_or("".into()))
    }),
    ("environ.has_value", |scope, args| {
        let ([name], [wanted]) = args.split("environ.has_value", ["key"], ["value"])?;
        Ok(variable(scope.arena, name)?.is_some_and(|value| given(wanted).is_none_or(|wanted| wanted == value)).into())
    }),
    ("environ.item", |scope, args| {
        let ([names], [default]) = args.split("environ.item", ["keys"], ["default"])?;
        let found = scope.arena.empty_dict();
        for name in listed(names) {
            found.insert(name, variable(scope.arena, name)?.or(default).unwrap_or("".into()));
        }
        Ok(found.into())
    }),
    ("environ.items", |scope, args| {
        args.exactly("environ.items", [])?;
        let as_text = |text: std::ffi::OsString| scope.arena.str(text.to_string_lossy());
        Ok(scope.arena.dict(std::env::vars_os().map(|(name, value)| (as_text(name), as_text(value)))).into())
    }),
    ("log.debug", |scope, args| log(scope, "log.debug", Level::DEBUG, args)),
    ("log.info", |scope, args| log(scope, "log.info", Level::INFO, args)),
    ("log.warning", |scope, args| log(scope, "log.warning", Level::WARN, args)),
    ("log.error", |scope, args| log(scope, "log.error", Level::ERROR, args)),
    ("log.critical", |scope, args| log(scope, "log.critical", Level::ERROR, args)),
    ("log.exception", |scope, args| log(scope, "log.exception", Level::ERROR, args)),
];

fn variable<'a>(arena: &'a Arena, name: Value<'a>) -> Result<Option<Value<'a>>, String> {
    Ok(std::env::var_os(text("key", name)?).map(|value| arena.str(value.to_string_lossy())))
}

fn log<'a>(scope: &Scope<'_, 'a>, function: &str, level: Level, args: Args<'a>) -> Outcome<'a> {
    let [message] = args.exactly(function, ["message"])?;
    let line = || {
        // The price keeps a loop from filling the disk.
        budget::spend(20_000);
        let message = scope.run.mask(&message.to_string());
        let shown = &message[..message.floor_char_boundary(MOST_LOGGED_BYTES)];
        sanitize(&format!("{} for {}: {shown}", scope.file.name, scope.run.request.id)).into_owned()
    };
    match level {
        Level::DEBUG => tracing::debug!("{}", line()),
        Level::INFO => tracing::info!("{}", line()),
        Level::WARN => tracing::warn!("{}", line()),
        _ => tracing::error!("{}", line()),
    }
    Ok(true.into())
}
