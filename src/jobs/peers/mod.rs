//! Minions that publish jobs (`peer`) or call runners (`peer_run`).
//!
//! In Salt 3007: `salt.master.AESFuncs.minion_pub`, `salt.daemons.masterapi.RemoteFuncs.minion_runner`.

mod grants;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use self::grants::Invocation;
use self::grants::KEYWORDS_MARK;
use super::{Jobs, PublishRequest, RunRequest};
use crate::config::Config;
use crate::model::argument::listed;
use crate::model::pack::Map;
use crate::model::target::Kind;
use crate::model::text::shorten;
use crate::model::{Arena, Fields, Jid, MinionId, Packed, Value};
use crate::targeting;
use crate::targeting::target_text;
use crate::targeting::{Selector, Target};
use crate::util::cache::Cache;

/// Checks minions' own jobs against `peer`, and remembers who published which.
pub struct Peers {
    config: Arc<Config>,
    /// The recent jobs that minions published, by `id/jid`.
    published: Arc<Cache<()>>,
}

impl Peers {
    pub fn new(config: Arc<Config>) -> Self {
        Peers { published: Cache::new("peer_jobs", config.limits.replay_cache_bytes).into(), config }
    }

    pub fn successor(&self, config: Arc<Config>) -> Self {
        Peers { published: self.published.clone(), config }
    }

    /// The packed answer to a `minion_pub`.
    pub fn publish(&self, jobs: &Jobs, id: &MinionId, load: &Fields<'_>) -> Result<Vec<u8>, String> {
        let request =
            self.config.limits.render_budget().run(|| self.job_request(&jobs.selector, id, load)).map_err(text)??;
        let request = Fields::parse(&request).map_err(text)?;
        let order = PublishRequest::read(&request, &self.config).map_err(text)?;
        let job = jobs.publish(&order).map_err(text)?.ok_or("its target matches no minion")?;
        self.published.get_or_make(format!("{id}/{}", job.jid).as_bytes(), || Ok::<_, String>(((), 0)))?;
        Ok(Map::new().with("jid", &job.jid).with("minions", &job.minions[..]).finish())
    }

    /// The job whose returns a `pub_ret` asks for, if the minion may have them.
    pub fn own_job(&self, id: &MinionId, load: &Fields<'_>) -> Result<Jid, String> {
        let jid = Jid::new(load.str("jid").unwrap_or_default()).map_err(text)?;
        self.published
            .get_or_make(format!("{id}/{jid}").as_bytes(), || Err(format!("it did not publish job {jid}")))?;
        Ok(jid)
    }

    /// What a `minion_runner` asks for, if that is allowed.
    pub fn runner_request(&self, id: &MinionId, load: &Fields<'_>) -> Result<RunRequest, String> {
        let arena = Arena::default();
        let request = || {
            let function = load.str("fun").ok_or("its 'fun' is not text")?;
            let call = Invocation::read(&arena, function, words(&arena, load), &verbatim(load));
            if !call.is_among(&grants::of(&arena, self.config.opts().get("peer_run"), id)?)? {
                return Err(format!("peer_run does not allow this call of {}", shorten(function)));
            }
            Ok(RunRequest::new(function, &self.config.user, &call.positional[..], Value::Dict(call.named)))
        };
        self.config.limits.render_budget().run(request).map_err(text)?
    }

    fn job_request(&self, selector: &Selector, id: &MinionId, load: &Fields<'_>) -> Result<Vec<u8>, String> {
        let arena = Arena::default();
        let entries = grants::of(&arena, self.config.opts().get("peer"), id)?;
        let calls = invocations(&arena, load)?;
        let refusal = |call: &Invocation<'_>| format!("peer does not allow this call of {}", shorten(call.function));
        // It could go round for ever.
        if let Some(call) = calls.iter().find(|call| entries.is_empty() || call.function.starts_with("publish")) {
            return Err(refusal(call));
        }
        let (limited, open): (Vec<_>, Vec<_>) = entries.into_iter().partition(|entry| entry.as_dict().is_some());
        let target = load.get("tgt").ok_or("it has no 'tgt'")?;
        let type_name = load.str("tgt_type").unwrap_or("glob");
        let kind = Kind::named(type_name).map_err(text)?;
        let select = |kind, text: &str| selector.select(Target { kind, text, delimiter: ":" }).map_err(self::text);
        let mut doubtful = Vec::new();
        for call in &calls {
            doubtful.extend((!call.is_among(&open)?).then_some(call));
        }
        let request = Map::new().with("cmd", "publish").with("user", &self.config.user);
        let request =
            request.with("ret", load.str("ret").unwrap_or_default()).with("kwargs", Map::new().with("id", id));
        // Minions match targets themselves, so one that we must vouch for goes out as a list.
        let request = if doubtful.is_empty() && !matches!(kind, Kind::Pillar(_) | Kind::Compound(_) | Kind::Nodegroup) {
            request.with("tgt", target).with("tgt_type", type_name)
        } else {
            let minions = select(targeting::exact(kind), &target_text(kind, target.to_value(&arena))?)?;
            for call in doubtful {
                let mut allowed = BTreeSet::new();
                for (scope, functions) in limited.iter().copied().filter_map(grants::only_pair) {
                    if call.is_among(&listed(functions))? {
                        allowed.extend(select(Kind::named("compound").map_err(text)?, &scope.to_string())?);
                    }
                }
                if minions.is_empty() || !minions.iter().all(|minion| allowed.contains(minion)) {
                    return Err(refusal(call));
                }
            }
            request.with("tgt", &minions[..]).with("tgt_type", "list")
        };
        let functions: Vec<_> = calls.iter().map(|call| call.function).collect();
        let arguments: Vec<_> = calls.into_iter().map(|call| arguments(&arena, call)).collect();
        Ok(match (&functions[..], &arguments[..]) {
            ([function], [arguments]) => request.with("fun", function).with("arg", arguments).finish(),
            _ => request.with("fun", &functions[..]).with("arg", &arguments[..]).finish(),
        })
    }
}

/// With commas between several functions, each argument holds the words for one of them.
fn invocations<'a>(arena: &'a Arena, load: &Fields<'a>) -> Result<Vec<Invocation<'a>>, String> {
    let names = load.str("fun").ok_or("its 'fun' is not text")?;
    let words = words(arena, load);
    let verbatim = verbatim(load);
    if !names.contains(',') {
        return Ok(vec![Invocation::read(arena, names, words, &verbatim)]);
    }
    let calls = names.split(',').enumerate().map(|(place, function)| {
        let line = words.get(place).map(Value::to_string).unwrap_or_default();
        Invocation::read(arena, function, line.split_whitespace().map(|word| arena.str(word)).collect(), &verbatim)
    });
    Ok(calls.collect())
}

fn arguments<'a>(arena: &'a Arena, call: Invocation<'a>) -> Value<'a> {
    let list = arena.new_list();
    list.extend(call.positional);
    if Value::Dict(call.named).is_truthy() {
        call.named.insert(KEYWORDS_MARK, Value::Bool(true));
        list.extend([Value::Dict(call.named)]);
    }
    Value::List(list)
}

fn words<'a>(arena: &'a Arena, load: &Fields<'a>) -> Vec<Value<'a>> {
    load.get("arg").into_iter().flat_map(Packed::items).map(|word| word.to_value(arena)).collect()
}

fn verbatim<'a>(load: &Fields<'a>) -> Vec<&'a str> {
    load.get("no_parse").into_iter().flat_map(Packed::items).filter_map(Packed::str).collect()
}

fn text(error: impl ToString) -> String {
    error.to_string()
}
