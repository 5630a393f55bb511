//! Renders the master's own SLS files, whose templates may call any runner.

use super::runners::{self, Call};
use crate::master::Master;
use crate::model::pack::Map;
use crate::model::{Arena, Fields, Packed, Value, budget};
use crate::sls::own_sls::RunnerCall;
pub use crate::sls::own_sls::{OwnSls, RenderedSls, Source};
use crate::store::pillar_errors::Report;

/// `None` if there is no such file. The runners that the template calls run on this thread, as `user`.
pub fn render<'a>(
    master: &'a Master,
    arena: &'a Arena,
    user: &str,
    sls: &OwnSls<'_, 'a>,
) -> Result<Option<RenderedSls<'a>>, Box<Report>> {
    master.pillar.evaluator.render_own(arena, sls, &|call| run(master, arena, user, call))
}

fn run<'a>(master: &Master, arena: &'a Arena, user: &str, call: RunnerCall<'a>) -> Result<Value<'a>, String> {
    // A runner may render in its turn, which takes much more stack than a level of a template does.
    let _levels: [_; 64] = std::array::from_fn(|_| budget::descend());
    let named = arena.dict(call.args.named);
    if let Some((keyword, saltenv)) = runners::find(&master.config, call.name)?.saltenv_keyword().zip(call.saltenv) {
        named.insert(keyword, saltenv);
    }
    let load = Map::new().with("fun", call.name).with("user", user).with("arg", &call.args.positional[..]);
    let load = load.with("kwarg", Value::Dict(named)).finish();
    let load = Fields::parse(&load).map_err(|error| error.to_string())?;
    let ending = Call::read(&master.config, &load)?.run(master, &Arena::default(), &master.jobs.new_jid()).finish();
    let ending = Packed::parse(arena.slice(&ending)).map_err(|error| error.to_string())?.to_value(arena);
    let result = Value::from(ending.field("return"));
    match ending.field("success").is_some_and(Value::is_truthy) {
        _ if call.full_return => Ok(ending),
        false if result.as_str().is_some() => Err(result.to_string()),
        _ => Ok(result),
    }
}
