//! `pillar.*` and `saltutil.cmd`.

use super::{Context, Outcome, Runner, Work};
use crate::automation::first_fetch::await_renders;
use crate::model::argument::{switch, word};
use crate::model::pack::Pack;
use crate::model::{Arena, Dict, MinionId, Packed, SaltEnv, Value};
use crate::render::jinja::Args;
use crate::sls::{RenderOptions, Request};
use crate::store::minion_data::Part;

/// Stands in for the id when Salt would have none.
const ANYONE: &str = "*";

pub const RUNNERS: &[Runner] = &[
    Runner {
        usage: "pillar.show_pillar minion=* saltenv=base pillarenv=None GRAIN=VALUE...",
        summary: "Renders a minion's pillar from its cached grains",
        run: Work::Value(show_pillar),
    },
    Runner {
        usage: "pillar.show_top minion=None saltenv=base",
        summary: "The merged pillar top file",
        run: Work::Value(show_top),
    },
    Runner {
        usage: "salt.cmd fun ARGUMENT... with_pillar=False",
        summary: "The same as saltutil.cmd",
        run: Work::Value(cmd),
    },
    Runner {
        usage: "saltutil.cmd fun ARGUMENT... with_pillar=False",
        summary: "Runs on the master a function that pillar templates have, test.ping or test.echo",
        run: Work::Value(cmd),
    },
];

fn show_pillar<'a>(context: &Context<'a>, mut args: Args<'a>) -> Outcome<'a> {
    const OWN: [&str; 3] = ["minion", "saltenv", "pillarenv"];
    let extra: Vec<_> = args.named.extract_if(.., |(name, _)| !OWN.contains(name)).collect();
    let [minion, saltenv, pillarenv] = args.bind("pillar.show_pillar", OWN, 0)?;
    await_renders(context.master)?;
    let id = word(minion).unwrap_or(ANYONE.into());
    let grains = cached_grains(context, &id)?.unwrap_or_else(|| context.arena.dict([("fqdn", context.arena.str(&id))]));
    grains.update(context.arena.dict(extra));
    let saltenv = environment(saltenv)?.or(Some("base".into()));
    let pillarenv = environment(pillarenv)?;
    let request = Request { grains: context.pack(grains.into())?, saltenv, pillarenv, ..request(&id)? };
    Ok(context.unpack(&render(context, &request))?)
}

fn show_top<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let [minion, saltenv] = args.bind("pillar.show_top", ["minion", "saltenv"], 0)?;
    await_renders(context.master)?;
    let id = word(minion).unwrap_or(ANYONE.into());
    let grains = context.pack(cached_grains(context, &id)?.unwrap_or(context.arena.empty_dict()).into())?;
    let request = Request { grains, saltenv: environment(saltenv)?.or(Some("base".into())), ..request(&id)? };
    let compiled = context.master.pillar.evaluator.merged_top(&request);
    let top = context.unpack(&compiled.packed)?;
    Ok(top.field("_errors").filter(|_| !compiled.errors.is_empty()).unwrap_or(top))
}

fn cmd<'a>(context: &Context<'a>, mut args: Args<'a>) -> Outcome<'a> {
    let function = args.take_named("fun").or_else(|| (!args.positional.is_empty()).then(|| args.positional.remove(0)));
    let function = word(function).ok_or("saltutil.cmd() needs the argument 'fun'")?;
    let with_pillar = switch(args.take_named("with_pillar"), false);
    match function.as_str() {
        "test.ping" => {
            args.exactly("test.ping", [])?;
            return Ok(true.into());
        }
        "test.echo" => return Ok(args.exactly("test.echo", ["text"])?[0]),
        _ => {}
    }
    await_renders(context.master)?;
    let mut request = context.master.pillar.evaluator.own_request()?;
    if with_pillar {
        request.overrides = Some(context.pack(context.unpack(&render(context, &request))?)?);
    }
    let outcome = context.config.limits.render_budget().run(|| call(context, &request, &function, &args));
    outcome.map_err(|abort| abort.to_string())?.map_err(|error| error.message_for(&function).into())
}

/// Of a minion without grains.
pub(super) fn request(id: &str) -> Result<Request<'static>, String> {
    MinionId::new(id).map(Request::bare).map_err(|error| error.to_string())
}

/// Calls one of the templates' `salt[...]` functions. An error need not name it.
pub(super) fn call<'a>(context: &Context<'a>, request: &Request<'_>, function: &str, args: &Args<'a>) -> Outcome<'a> {
    let positional = context.pack(context.arena.list(args.positional.iter().copied()))?;
    let named = context.pack(context.arena.dict(args.named.iter().copied()).into())?;
    Ok(context.unpack(&context.master.pillar.evaluator.call(request, function, positional, named)?)?)
}

/// The caller is told the whole of each error, since `_errors` refers to a log that this render does not write.
fn render(context: &Context<'_>, request: &Request<'_>) -> Vec<u8> {
    let arena = Arena::default();
    let render_options = RenderOptions::default();
    let rendered = context.master.pillar.evaluator.render(&arena, request, &render_options);
    for error in rendered.errors.iter() {
        context.warn(format!("{}: {}", error.place, error.cause));
    }
    rendered.packed
}

fn cached_grains<'a>(context: &Context<'a>, id: &str) -> Result<Option<&'a Dict<'a>>, String> {
    let id = MinionId::new(id).map_err(|error| error.to_string())?;
    let grains = context.master.pillar.minion_data.read(&id, Part::Grains).map_err(|error| error.to_string())?;
    let grains = grains.filter(|_| context.config.minion_data_cache).map(|grains| context.unpack(&grains));
    Ok(grains.transpose()?.and_then(Value::as_dict))
}

fn environment(name: Option<Value<'_>>) -> Result<Option<String>, String> {
    word(name).map(|name| SaltEnv::new(&name).map(|_| name).map_err(|error| error.to_string())).transpose()
}

impl<'a> Context<'a> {
    pub(super) fn pack(&self, value: Value<'a>) -> Result<Packed<'a>, String> {
        Packed::parse(self.arena.slice(&value.packed())).map_err(|error| error.to_string())
    }
}
