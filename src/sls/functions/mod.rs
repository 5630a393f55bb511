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
mod runner;
mod state_tree;

use std::sync::LazyLock;

use foldhash::HashMap;

use super::scope::Scope;
use crate::model::Value;
use crate::model::text::{WITHOUT_PYTHON, shorten, suggestion};
use crate::python::Kind;
use crate::render::jinja::Args;

type Outcome<'a> = Result<Value<'a>, String>;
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
    runner::FUNCTIONS,
    state_tree::FUNCTIONS,
];

static BY_NAME: LazyLock<HashMap<&str, Function>> = LazyLock::new(|| MODULES.concat().into_iter().collect());
static NAMES: LazyLock<Vec<&str>> = LazyLock::new(|| MODULES.concat().into_iter().map(|(name, _)| name).collect());

pub fn names() -> &'static [&'static str] {
    &NAMES
}

/// Python gets the call if the function, or this use of it, is not built in.
pub fn call<'a>(scope: &Scope<'_, 'a>, name: &str, args: Args<'a>) -> Outcome<'a> {
    let for_python = scope.run.evaluator.python.is_on().then(|| args.clone());
    let own = match BY_NAME.get(name) {
        Some(function) if !scope.run.site.replaces(scope.run.config, Kind::Module, name)? => function(scope, args),
        _ if for_python.is_some() => Err(WITHOUT_PYTHON.into()),
        _ => return Err(format!("the function '{}' {WITHOUT_PYTHON}{}", shorten(name), suggestion(name, names()))),
    };
    let outcome = match (own, for_python) {
        (Err(cause), Some(args)) if cause.contains(WITHOUT_PYTHON) => scope.call_python("function", name, args),
        (own, _) => own,
    };
    outcome.map_err(|cause| if cause.starts_with(name) { cause } else { format!("{name}: {cause}") })
}
