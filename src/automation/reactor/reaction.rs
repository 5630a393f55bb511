//! One reaction as it is written, turned into the request that a client would send.
//!
//! In Salt 3007: `salt.utils.reactor.ReactWrap`.

use std::time::Duration;

use super::USER;
use crate::automation::{runners, wheel};
use crate::config::Config;
use crate::jobs::RunRequest;
use crate::jobs::follow::Plan;
use crate::model::argument::given;
use crate::model::batch::Size;
use crate::model::pack::Map;
use crate::model::target::{Expanded, Kind as TargetKind};
use crate::model::text::{shorten, suggestion};
use crate::model::{Arena, Dict, Jid, Value};

/// What a `local` reaction hands on to the minions.
const JOB_OPTIONS: [&str; 7] =
    ["delimiter", "ret_config", "ret_kwargs", "metadata", "module_executors", "executor_opts", "start_event"];
const JOB_KEYS: [&str; 10] =
    ["tgt", "tgt_type", "ret", "jid", "timeout", "gather_job_timeout", "batch", "batch_wait", "subset", "failhard"];

/// A reaction that is ready to start. Its kind decides the queue that it waits in.
pub enum Action {
    /// `load` is Salt's `publish` request, which the job cache keeps as it is. There is a plan if the job does not go
    /// to all its minions at once.
    Local {
        load: Vec<u8>,
        plan: Option<Plan>,
    },
    Runner(RunRequest),
    Orchestration(RunRequest),
    Wheel(RunRequest),
}

/// The arguments of a reaction. Each is taken out as it is used, so that those left over can be named.
pub struct Written<'a> {
    pub arena: &'a Arena,
    pub function: &'a str,
    pub keys: &'a Dict<'a>,
}

impl<'a> Written<'a> {
    pub fn action(&self, kind: &str, config: &Config) -> Result<Action, String> {
        if self.keys.field("names").is_some() {
            return Err("'names' is not supported; write a loop in Jinja".into());
        }
        match kind {
            "local" | "cmd" => self.job(config),
            "runner" => {
                let runner = runners::find(config, self.function)?;
                let request = self.call(runner.usage)?;
                Ok(if runner.is_orchestration() { Action::Orchestration(request) } else { Action::Runner(request) })
            }
            "wheel" => {
                let request = self.call("")?;
                wheel::Call::new(&request)?;
                Ok(Action::Wheel(request))
            }
            "caller" => {
                Err("'caller' reactions are not supported: they are for a minion's reactor. Use 'local'".into())
            }
            _ => {
                let near = suggestion(kind, ["local", "runner", "wheel"]);
                Err(format!("'{}' is not a type of reaction, which are local, runner and wheel{near}", shorten(kind)))
            }
        }
    }

    /// A sentence on each argument that [`Written::action`] had no use for. Salt passes them over in silence.
    pub fn unused(&self) -> impl Iterator<Item = String> {
        self.keys.keys().map(|key| match key.to_string().as_str() {
            name @ ("arg" | "kwarg") => format!("'{name}' has no effect beside 'args'"),
            name @ ("require" | "watch" | "onchanges" | "onfail") => {
                format!("'{name}' has no effect: reactions do not wait for each other. Use an orchestration")
            }
            "expr_form" => "'expr_form' has no effect; it is now called 'tgt_type'".into(),
            name => format!("'{}' has no effect; the function's arguments go under 'args'", shorten(name)),
        })
    }

    fn job(&self, config: &Config) -> Result<Action, String> {
        let (positional, named) = self.arguments()?;
        let [tgt, tgt_type, returners, jid, plan @ ..] = JOB_KEYS.map(|name| self.take(name));
        let options = JOB_OPTIONS.iter().fold(Map::new(), |options, name| options.with_some(name, self.take(name)));
        let target = self.target(tgt.ok_or("it needs a 'tgt'")?, tgt_type, config)?;
        let as_jid = |item: Value<'a>| {
            Some(item)
                .filter(|item| item.is_integer())
                .map(|item| item.to_string())
                .filter(|text| Jid::new(text).is_ok())
        };
        let mut arguments: Vec<_> =
            positional.into_iter().map(|item| as_jid(item).map_or(item, |text| self.arena.str(text))).collect();
        if !named.is_empty() {
            let marked = self.arena.dict([("__kwarg__", true.into())]);
            marked.update(named);
            arguments.push(marked.into());
        }
        self.keys.remove("name");
        let load = Map::new().with("cmd", "publish").with("tgt", &target).with("tgt_type", target.type_name());
        let load = load.with("fun", self.function).with("arg", &arguments[..]).with("user", &config.user);
        let load = load.with("ret", returners.unwrap_or("".into())).with_some("jid", jid.map(|jid| jid.to_string()));
        Ok(Action::Local { plan: read_plan(plan, config)?, load: load.with("kwargs", options).finish() })
    }

    fn target(&self, tgt: Value<'a>, kind: Option<Value<'a>>, config: &Config) -> Result<Expanded, String> {
        let name = kind.map_or("glob".into(), |kind| kind.to_string());
        let kind = TargetKind::named(&name).map_err(|error| error.to_string())?;
        let words = tgt.as_items().filter(|_| matches!(kind, TargetKind::List | TargetKind::Compound(_)));
        let words: Option<Vec<_>> = words.unwrap_or_else(|| vec![tgt]).into_iter().map(Value::as_str).collect();
        let words = words.ok_or_else(|| {
            let advice = "Print an id with '| json'; a list of ids needs 'tgt_type: list'";
            format!("'tgt' must be text, but YAML has read it as a {}. {advice}", tgt.type_name())
        })?;
        if kind == TargetKind::List && tgt.as_items().is_some() {
            return Ok(Expanded::list(words.into_iter().map(String::from).collect()));
        }
        Expanded::new(kind, &words.join(" "), &config.nodegroups).map_err(|error| error.to_string())
    }

    /// In the older style, the function's keyword arguments stand among those of the reaction.
    fn call(&self, usage: &str) -> Result<RunRequest, String> {
        let has = |name| self.keys.field(name).is_some();
        let is_complete = has("args") || has("arg") && has("kwarg");
        let (positional, named) = self.arguments()?;
        let takes_name = usage.split([' ', '=']).any(|word| word == "name");
        if is_complete || !takes_name {
            self.keys.remove("name");
        }
        if !is_complete {
            named.update(self.keys);
            self.keys.clear();
        }
        Ok(RunRequest::new(self.function, USER, &positional[..], Value::Dict(named)))
    }

    /// `args`, or else `arg` and `kwarg`.
    fn arguments(&self) -> Result<(Vec<Value<'a>>, &'a Dict<'a>), String> {
        const SHAPE: &str = "'args' must be a list of 'name: value' items; arguments without names go under 'arg'";
        let named = self.arena.empty_dict();
        let Some(args) = self.keys.remove("args") else {
            let positional =
                self.take("arg").map(|given| given.as_items().ok_or("'arg' must be a list")).transpose()?;
            if let Some(given) = self.take("kwarg") {
                named.update(given.as_dict().ok_or("'kwarg' must be a mapping")?);
            }
            return Ok((positional.unwrap_or_default(), named));
        };
        match args.as_dict() {
            Some(mapping) => named.update(mapping),
            None => {
                for item in args.as_items().filter(|items| !items.is_empty()).ok_or(SHAPE)? {
                    named.update(item.as_dict().filter(|item| item.len() == 1).ok_or(SHAPE)?);
                }
            }
        }
        Ok((Vec::new(), named))
    }

    fn take(&self, name: &'a str) -> Option<Value<'a>> {
        given(self.keys.remove(name))
    }
}

fn read_plan(given: [Option<Value<'_>>; 6], config: &Config) -> Result<Option<Plan>, String> {
    let [timeout, gather_job_timeout, batch, batch_wait, subset, failhard] = given;
    let batch = batch.filter(|size| size.is_truthy());
    let subset = subset.filter(|count| count.is_truthy());
    if batch.is_none() && subset.is_none() {
        return Ok(None);
    }
    let seconds = |name, given: Option<Value<'_>>, default| {
        given.map_or(Ok(default), runners::seconds).map_err(|problem| format!("{name}: {problem}"))
    };
    let batch = batch.map(|size| Size::parse(&size.to_string()).map_err(|problem| format!("batch: {problem}")));
    let count = |given: Value<'_>| given.as_int()?.try_into().ok();
    Ok(Some(Plan {
        timeout: seconds("timeout", timeout, config.timeout)?,
        gather_job_timeout: seconds("gather_job_timeout", gather_job_timeout, config.gather_job_timeout)?,
        batch: batch.transpose()?.zip(Some(seconds("batch_wait", batch_wait, Duration::ZERO)?)),
        failhard: failhard.is_some_and(Value::is_truthy),
        subset: subset.map(|given| count(given).ok_or("'subset' must be a number of minions")).transpose()?,
    }))
}
