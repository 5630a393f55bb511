//! The runners that only the site's Salt has, and what its code may ask of the daemon in its turn.

use super::{Context, Outcome, Runner, Work, read_request};
use crate::automation::first_fetch::await_renders;
use crate::jobs::RunRequest;
use crate::master::Master;
use crate::model::exact::{self, Exact};
use crate::model::pack::Pack;
use crate::model::{Arena, Fields, MinionId, Packed, Value};
use crate::pillar::requests;
use crate::python::{Purpose, call};
use crate::render::jinja::Args;
use crate::sls::RenderOptions;

/// Stands for each runner that is not built in.
pub static ANY: Runner =
    Runner { usage: "", summary: "", run: Work::Value(|context, args| run(context, Purpose::Runner, args)) };

pub(super) fn run<'a>(context: &Context<'a>, purpose: Purpose<'_>, args: Args<'a>) -> Outcome<'a> {
    let arena = context.arena;
    let master = context.master;
    await_renders(master)?;
    let request = call("runner").with("name", context.name).with("jid", &context.jid).with("user", context.user);
    let request =
        request.with("args", Exact(arena.list(args.positional))).with("kwargs", Exact(arena.dict(args.named).into()));
    let ask = |question: &Fields<'_>| answer(master, context.user, question);
    let reply = master.python.session(purpose).call_with(request, &ask, &|| true);
    // It may have synced modules.
    master.python.tend();
    let reply =
        Packed::parse(arena.slice(&reply.map_err(|fault| fault.to_string())?)).map_err(|error| error.to_string())?;
    context.print(reply.get("printed").and_then(Packed::str).unwrap_or_default());
    let ending = exact::unpack(arena, reply.get("result").unwrap_or(Packed::NIL));
    context.has_failed.set(!ending.field("success").is_some_and(Value::is_truthy));
    Ok(ending.field("return").into())
}

/// For a runner or an engine, which act as `user`.
pub fn answer(master: &Master, user: &str, question: &Fields<'_>) -> Result<Vec<u8>, String> {
    let arena = Arena::default();
    match question.str("ask") {
        Some("runner") => {
            let request = RunRequest { user: user.into(), ..read_request(&master.config, question)? };
            let ending = super::run(master, &arena, &request, master.jobs.new_jid())?;
            let result = ending.whole(&master.config)?;
            match result.get().str() {
                Some(problem) if !ending.is_success() => Err(problem.into()),
                _ => Ok(result.get().packed()),
            }
        }
        Some("pillar") => {
            let id = MinionId::new(question.str("id").unwrap_or_default()).map_err(|error| error.to_string())?;
            let (request, _) = requests::read(&id, question)?;
            Ok(master.pillar.evaluator.render(&arena, &request, &RenderOptions::default()).packed)
        }
        _ => master.python.answer(question),
    }
}
