//! What templates may ask of the daemon. Those of the master's own SLS files may call any runner, the wheel and minions,
//! and those of a pillar the runners that only read.

use std::sync::{Arc, Weak};

use super::runners::execute::Order;
use super::{runners, wheel};
use crate::jobs::RunRequest;
use crate::jobs::follow::Plan;
use crate::master::Master;
use crate::model::{Arena, PackedBuf, Value, budget};
use crate::render::jinja::Args;
use crate::sls::ReadingRunners;
use crate::sls::own_sls::{Client, RunnerCall};
pub use crate::sls::own_sls::{OwnSls, RenderedSls, Source};
use crate::store::pillar_errors::Report;
use crate::util::live::Live;

/// `None` if there is no such file. The runners that the template calls run on this thread, as `user`.
pub fn render<'a>(
    master: &'a Master,
    arena: &'a Arena,
    user: &str,
    sls: &OwnSls<'_, 'a>,
) -> Result<Option<RenderedSls<'a>>, Box<Report>> {
    let serve = |call: RunnerCall<'a>| {
        let _levels = descend();
        match call.client {
            Client::Runner => run(master, arena, user, call),
            Client::Wheel => run_wheel(master, arena, user, call),
            Client::Minions => run_on_minions(master, arena, user, &call.args),
        }
    };
    master.pillar.evaluator.render_own(arena, sls, &serve)
}

/// For the templates of a pillar. The runner gets no job id and no events, since every minion's render would make some.
pub fn reading_runners(live: Weak<Live<Master>>) -> ReadingRunners {
    Arc::new(move |name, positional, named| {
        let master = live.upgrade().ok_or("the master is stopping")?.get();
        let _levels = descend();
        let arena = Arena::default();
        let result = runners::look_with(&master, &arena, name, || Args::unpacked(&arena, positional, named))?;
        let most_bytes = master.config.limits.render_output_bytes;
        let too_long = || format!("the result takes more than {most_bytes} bytes (saltern: render_output_bytes)");
        Ok(PackedBuf::of(&result.load_up_to(most_bytes)?.ok_or_else(too_long)?))
    })
}

/// A runner may render in its turn, which takes much more stack than a level of a template does.
fn descend() -> [budget::Level; 64] {
    std::array::from_fn(|_| budget::descend())
}

fn run<'a>(master: &Master, arena: &'a Arena, user: &str, call: RunnerCall<'a>) -> Result<Value<'a>, String> {
    let named = arena.dict(call.args.named);
    if let Some((keyword, saltenv)) = runners::find(&master.config, call.name)?.saltenv_keyword().zip(call.saltenv) {
        named.insert(keyword, saltenv);
    }
    let request = RunRequest::new(call.name, user, &call.args.positional[..], Value::Dict(named));
    let ending = runners::run(master, &Arena::default(), &request, master.jobs.new_jid())?;
    let result = ending.whole(&master.config)?;
    if call.full_return {
        return Ok(PackedBuf::of(ending.event(&result).with("warnings", &ending.warnings[..])).to_value(arena));
    }
    match result.get().str() {
        Some(problem) if !ending.is_success() => Err(problem.into()),
        _ => Ok(result.to_value(arena)),
    }
}

/// As `saltutil.wheel`, it gives the whole reply, with the result under `return`.
fn run_wheel<'a>(master: &Master, arena: &'a Arena, user: &str, call: RunnerCall<'a>) -> Result<Value<'a>, String> {
    let request = RunRequest::new(call.name, user, &call.args.positional[..], Value::Dict(arena.dict(call.args.named)));
    let ending = wheel::Call::new(&request)?.run(master, &Arena::default(), &master.jobs.new_jid());
    Ok(PackedBuf::of(ending.reply()).to_value(arena))
}

/// As `saltutil.cmd`, it leaves out the minions that stay silent.
fn run_on_minions<'a>(master: &Master, arena: &'a Arena, user: &str, args: &Args<'a>) -> Result<Value<'a>, String> {
    let ([target, function], [arg, timeout, target_type, returners, kwarg]) =
        args.split("saltutil.cmd", ["tgt", "fun"], ["arg", "timeout", "tgt_type", "ret", "kwarg"])?;
    let order = Order { returners, ..Order::new(target, target_type, function) }.with_arguments(arg, kwarg)?;
    let timeout = timeout.filter(|timeout| timeout.is_truthy()).map_or(Ok(master.config.timeout), runners::seconds)?;
    let results = arena.empty_dict();
    for (id, answer) in order.run(master, arena, user, &Plan { timeout, ..Plan::new(&master.config) })? {
        let Some(answer) = answer else { continue };
        let answer = answer.load()?.to_value(arena);
        let fields = [("ret", "return"), ("out", "out"), ("retcode", "retcode"), ("jid", "jid")].into_iter();
        let shown = arena.dict(fields.filter_map(|(name, field)| Some((name, answer.field(field)?))));
        results.insert(arena.str(id), shown.into());
    }
    Ok(results.into())
}
