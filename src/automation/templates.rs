//! Renders the master's own SLS files, whose templates may call any runner.

use super::runners;
use crate::jobs::RunRequest;
use crate::master::Master;
use crate::model::{Arena, PackedBuf, Value, budget};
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
