//! The `salt[...]` functions that templates may call. They run on the master.

mod arguments;
mod cmd;
mod config;
mod dnsutil;
mod file;
mod find;
mod formats;
mod grains;
mod hashutil;
mod http;
mod lookup;
mod matching;
mod merging;
mod network;
mod pillar;
mod process;
mod random;
mod runner;
mod state_tree;

use std::sync::LazyLock;

use foldhash::HashMap;

use super::scope::Scope;
use super::trace::CallKind;
use crate::config::{Config, barred};
use crate::model::text::WITHOUT_MASTER;
use crate::model::{CallError, Value};
use crate::python::Kind;
use crate::render::jinja::Args;

type Outcome<'a> = Result<Value<'a>, CallError>;
type Function = for<'a> fn(&Scope<'_, 'a>, Args<'a>) -> Outcome<'a>;

const MODULES: &[&[(&str, Function)]] = &[
    cmd::FUNCTIONS,
    config::FUNCTIONS,
    dnsutil::FUNCTIONS,
    file::FUNCTIONS,
    find::FUNCTIONS,
    formats::FUNCTIONS,
    grains::FUNCTIONS,
    hashutil::FUNCTIONS,
    http::FUNCTIONS,
    matching::FUNCTIONS,
    merging::FUNCTIONS,
    network::FUNCTIONS,
    pillar::FUNCTIONS,
    process::FUNCTIONS,
    random::FUNCTIONS,
    runner::FUNCTIONS,
    state_tree::FUNCTIONS,
];

static BY_NAME: LazyLock<HashMap<&str, Function>> = LazyLock::new(|| MODULES.concat().into_iter().collect());
static NAMES: LazyLock<Vec<&str>> = LazyLock::new(|| MODULES.concat().into_iter().map(|(name, _)| name).collect());

pub fn names() -> &'static [&'static str] {
    &NAMES
}

/// Those of [`names`] that no option bars.
pub fn usable_names(config: &Config) -> Vec<&'static str> {
    NAMES.iter().copied().filter(|name| config.barred.check(barred::Kind::Module, name).is_ok()).collect()
}

/// Python gets the call if the function, or this use of it, is not built in.
pub fn call<'a>(scope: &Scope<'_, 'a>, name: &str, args: Args<'a>) -> Outcome<'a> {
    let run = scope.run;
    run.config.barred.check(barred::Kind::Module, name)?;
    if run.config.detached.is_some() && name.starts_with("environ.") {
        return Err(format!("the environment {WITHOUT_MASTER}").into());
    }
    let built_in = match BY_NAME.get(name) {
        Some(_) if run.site.replaces(run.config, Kind::Module, name).map_err(CallError::NotBuiltIn)? => None,
        found => found,
    };
    if !run.evaluator.python.is_on() {
        let function = built_in.ok_or_else(|| CallError::not_built_in("function", name, names()))?;
        return function(scope, args);
    }
    if let Some(function) = built_in {
        match function(scope, args.clone()) {
            Err(error) if error.is_for_python() => {}
            outcome => return outcome,
        }
    }
    Ok(scope.call_python(CallKind::Function, name, args)?)
}
