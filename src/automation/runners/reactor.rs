//! `reactor.*`.

use super::{Context, Outcome, Runner, Work};
use crate::automation::reactor::response::{Reaction, Response};
use crate::automation::reactor::{self, Action};
use crate::config::reactor::Rule;
use crate::events;
use crate::master::reactor_map::ReactorMap;
use crate::model::argument::given;
use crate::model::pack::Pack;
use crate::model::{Fields, Value};
use crate::render::jinja::Args;
use crate::store::pillar_errors::Report;

pub const RUNNERS: &[Runner] = &[
    Runner {
        usage: "reactor.add event reactors",
        summary: "Adds SLS files for a tag, until the next reload",
        run: Work::Value(add),
    },
    Runner {
        usage: "reactor.delete event",
        summary: "Removes the SLS files of a tag, until the next reload",
        run: Work::Value(|context, args| {
            let ([tag], _) = args.split("reactor.delete", ["event"], UNUSED)?;
            let is_done = changeable(context)?.delete(&tag.to_string());
            Ok(verdict(context, is_done, "Reactor deleted.", "Reactor does not exists."))
        }),
    },
    Runner {
        usage: "reactor.list",
        summary: "The tags that are reacted to, with their SLS files",
        run: Work::Value(|context, args| {
            args.bind("reactor.list", UNUSED, 0)?;
            Ok(context.unpack(&running(context)?.rules()[..].packed())?)
        }),
    },
    Runner {
        usage: "reactor.test tag data=None",
        summary: "What an event would start; starts none of it",
        run: Work::Value(test),
    },
];

/// Salt takes these, and has no use for them either.
const UNUSED: [&str; 2] = ["saltenv", "test"];

fn running<'a>(context: &Context<'a>) -> Result<&'a ReactorMap, String> {
    context.config.reactor.is_on.then_some(&context.master.reactor).ok_or("Reactor system is not running.".into())
}

fn changeable<'a>(context: &Context<'a>) -> Result<&'a ReactorMap, String> {
    match &context.config.reactor.file {
        Some(path) => Err(format!("the reactor's map is the file {}; edit that", path.display())),
        None => running(context),
    }
}

fn add<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let ([tag, files], _) = args.split("reactor.add", ["event", "reactors"], UNUSED)?;
    let rule = Rule::list(&[context.arena.dict([(tag, files)]).into()], drop).pop();
    let is_done = changeable(context)?.add(rule.ok_or("'reactors' must be an SLS file or a list of them")?);
    Ok(verdict(context, is_done, "Reactor added.", "Reactor already exists."))
}

fn verdict<'a>(context: &Context<'a>, is_done: bool, done: &'a str, refused: &'a str) -> Value<'a> {
    context.arena.dict([("status", is_done.into()), ("comment", if is_done { done } else { refused }.into())]).into()
}

fn test<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let (arena, ([tag], [data])) = (context.arena, args.split("reactor.test", ["tag"], ["data"])?);
    let data = given(data).map_or(Some(arena.empty_dict()), Value::as_dict);
    let data = data.ok_or("'data' must be a mapping, such as '{\"id\": \"web1\"}'")?;
    if data.field("_stamp").is_none() {
        data.insert("_stamp", arena.str(events::stamp()));
    }
    let tag = arena.text(&tag.to_string());
    let data = context.pack(data.into())?;
    let mut response = Response::default();
    if reactor::is_own(tag, data) {
        context.warn("the reactor passes over events whose user is Reactor".into());
    } else if context.master.reactor.reacts_to(tag) {
        response = Response::to(context.master, arena, tag, data);
    } else {
        context.warn("no entry of the reactor's map matches this tag".into());
    }
    let reactions = response.reactions.iter().map(|reaction| describe(context, &response, reaction));
    let errors: Vec<_> = response.files.iter().flat_map(|file| &file.errors).map(Report::to_string).collect();
    for warning in response.files.iter().flat_map(|file| &file.warnings) {
        context.warn(format!("{}: {}", warning.place, warning.cause));
    }
    let result = arena.dict([
        ("files", arena.strs(response.files.iter().map(|file| &file.name))),
        ("reactions", arena.list(reactions.collect::<Result<Vec<_>, _>>()?)),
    ]);
    if !errors.is_empty() {
        result.update(arena.dict([("errors", arena.strs(errors)), ("retcode", 1_i64.into())]));
    }
    Ok(result.into())
}

fn describe<'a>(context: &Context<'a>, response: &Response<'a>, reaction: &Reaction<'a>) -> Outcome<'a> {
    let arena = context.arena;
    let sls = arena.str(&response.files[reaction.file].name);
    let shown = arena.dict([("id", reaction.id.into()), ("sls", sls), ("type", reaction.action.kind().into())]);
    let load = match &reaction.action {
        Action::Local { load, .. } => context.unpack(load)?,
        Action::Runner(request) | Action::Orchestration(request) | Action::Wheel(request) => {
            let function = arena.str(&request.function);
            let positional = request.positional.to_value(arena);
            arena.dict([("fun", function), ("arg", positional), ("kwarg", request.named.to_value(arena))]).into()
        }
    };
    let load = load.as_dict().into_iter().flat_map(|load| load.iter());
    let is_shown =
        |&(key, value): &(Value<'_>, Value<'_>)| value.is_truthy() && !matches!(key.as_str(), Some("cmd" | "user"));
    shown.update(arena.dict(load.filter(is_shown)));
    if let Action::Local { load, plan } = &reaction.action {
        let load = Fields::parse(load).map_err(|error| error.to_string())?;
        match context.master.jobs.expected(&load) {
            Ok(minions) => shown.insert("minions", arena.strs(minions.iter().map(|id| id.as_str()))),
            Err(problem) => shown.insert("error", arena.str(problem)),
        };
        if let Some((size, _)) = plan.and_then(|plan| plan.batch) {
            shown.insert("batch", arena.str(size.to_string()));
        }
        if let Some(count) = plan.and_then(|plan| plan.subset) {
            shown.insert("subset", (count as i64).into());
        }
    }
    Ok(shown.into())
}
