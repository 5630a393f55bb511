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

pub use self::matching::target_text;
use std::sync::LazyLock;

use foldhash::HashMap;

use super::scope::Scope;
use crate::model::Value;
use crate::model::text::{brief, suggestion};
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

pub fn call<'a>(scope: &Scope<'_, 'a>, name: &str, args: Args<'a>) -> Outcome<'a> {
    match BY_NAME.get(name) {
        Some(function) => function(scope, args).map_err(|cause| match cause.starts_with(name) {
            true => cause,
            false => format!("{name}: {cause}"),
        }),
        None => Err(format!("the function '{}' is not supported{}", brief(name), suggestion(name, names()))),
    }
}
