//! Salt's wheel: the master's keys, its configuration and who is connected.

mod config;
mod key;

use crate::access::CREDENTIALS;
use crate::config::barred;
use crate::document::Document;
use crate::events::audit;
use crate::jobs::RunRequest;
use crate::jobs::follow::Plan;
use crate::master::Master;
use crate::model::budget::Budget;
use crate::model::pack::{Map, Verbatim};
use crate::model::text::{shorten, suggestion};
use crate::model::{Arena, Fields, Jid, Packed, PackedBuf, Value};
use crate::render::jinja::Args;

/// The fields of a request that are not the function's arguments.
const ENVELOPE: [&str; 9] = ["cmd", "client", "fun", "arg", "kwarg", "user", "timeout", "full_return", "print_event"];
/// Parts of the names of the functions that have no such parameter.
const WITHOUT_MATCH: [&str; 5] = ["list_all", "master", ".gen", "config.", "minions."];
/// The field of a result that only the caller gets.
const PRIVATE_KEY: &str = "priv";

type Outcome<'a> = Result<Value<'a>, String>;
type Function = for<'a> fn(&Context<'a>, Args<'a>) -> Outcome<'a>;

const OTHERS: &[(&str, Function)] = &[("config.values", config::values), ("minions.connected", connected)];

struct Context<'a> {
    master: &'a Master,
    arena: &'a Arena,
    name: &'static str,
    user: &'a str,
}

/// A `wheel` request, checked for form.
pub struct Call<'c> {
    pub name: &'static str,
    function: Function,
    positional: Packed<'c>,
    named: PackedBuf,
    user: &'c str,
}

/// A call that is over.
pub struct Ending {
    /// What the function gave, or else a sentence on what went wrong. Only this holds a private key that was made.
    pub result: PackedBuf,
    pub is_success: bool,
    pub jid: Jid,
    /// The fields that the reply has in common with the events.
    outline: Map,
    stamp: String,
}

pub fn names() -> impl Iterator<Item = &'static str> {
    key::FUNCTIONS.iter().chain(OTHERS).map(|(name, _)| *name)
}

pub fn tag(jid: &Jid) -> String {
    format!("salt/wheel/{jid}")
}

impl Ending {
    /// The `data` of Salt's reply.
    pub fn reply(self) -> Map {
        let reply = self.outline.with("return", Verbatim(self.result.get().raw()));
        reply.with("success", self.is_success).with("_stamp", self.stamp)
    }
}

impl<'c> Call<'c> {
    pub fn new(request: &'c RunRequest) -> Result<Self, String> {
        let RunRequest { function, user, positional, named, .. } = request;
        Call::checked(function, user, positional.get(), named.get(), &Fields::default())
    }

    /// From the fields that Salt's clients send. Arguments are in `arg` and `kwarg`, or beside `fun`.
    pub fn read(load: &Fields<'c>) -> Result<Self, String> {
        let positional = load.get("arg").unwrap_or(Packed::EMPTY_ARRAY);
        let named = load.get("kwarg").unwrap_or(Packed::EMPTY_MAP);
        let user = load.str("user").unwrap_or("UNKNOWN");
        Call::checked(load.str("fun").unwrap_or_default(), user, positional, named, load)
    }

    /// Those fields of `load` that are not part of every request count as keywords too.
    fn checked(
        fun: &str,
        user: &'c str,
        positional: Packed<'c>,
        named: Packed<'c>,
        load: &Fields<'c>,
    ) -> Result<Self, String> {
        let all = || key::FUNCTIONS.iter().chain(OTHERS);
        let &(name, function) = all().find(|(name, _)| *name == fun).ok_or_else(|| {
            format!(
                "the wheel function '{}' is not supported{}",
                shorten(fun),
                suggestion(fun, all().map(|(name, _)| name))
            )
        })?;
        let (true, Ok(kwarg)) = (positional.is_array(), Fields::parse(named.raw())) else {
            return Err("'arg' must be a list and 'kwarg' a map".into());
        };
        check_salt_key(name, positional)?;
        // Salt lets `match` stand beside any function.
        let is_idle = |field: &str| field == "match" && WITHOUT_MATCH.iter().any(|part| name.contains(part));
        let beside =
            load.iter().filter(|(field, _)| !ENVELOPE.contains(field) && !is_idle(field) && kwarg.raw(field).is_none());
        let named =
            kwarg.iter().chain(beside).filter(|(name, _)| !CREDENTIALS.contains(name) && !name.starts_with("__"));
        let named = PackedBuf::of(named.fold(Map::new(), |map, (name, value)| map.with(name, value)));
        Ok(Call { name, function, positional, named, user })
    }

    /// The list and the map that the function will get.
    pub fn arguments(&self) -> (Packed<'_>, Packed<'_>) {
        (self.positional, self.named.get())
    }

    /// Blocks, between Salt's two events.
    pub fn run(&self, master: &Master, arena: &Arena, jid: &Jid) -> Ending {
        let config = &master.config;
        let function = format!("wheel.{}", self.name);
        let tag = tag(jid);
        let (positional, named) = self.arguments();
        let shown: Vec<_> = positional.items().chain(named.is_truthy().then_some(named)).collect();
        let outline = || Map::new().with("fun", &function).with("jid", jid).with("tag", &tag).with("user", self.user);
        audit::ran_wheel(self.user, self.name, jid);
        master.events.fire(&format!("{tag}/new"), || outline().with("fun_args", &shown[..]));

        let memory_bytes = config.limits.runner_memory_bytes;
        let budget = Budget { memory_bytes, output_bytes: memory_bytes, ..Budget::UNLIMITED };
        let context = Context { master, arena, name: self.name, user: self.user };
        let outcome = budget.run(|| {
            config.barred.check(barred::Kind::Wheel, self.name)?;
            let result = (self.function)(&context, Args::unpacked(arena, positional, named))?;
            let whole = PackedBuf::of(result);
            let had_key = result.as_dict().and_then(|fields| fields.remove(PRIVATE_KEY)).is_some();
            Ok((whole, had_key.then(|| PackedBuf::of(result))))
        });
        let outcome = outcome.unwrap_or_else(|abort| Err(abort.for_option("runner_memory_bytes")));
        let success = outcome.is_ok();
        let (whole, censored) = outcome.unwrap_or_else(|problem: String| {
            (PackedBuf::of(format!("Exception occurred in wheel {}: {problem}", self.name)), None)
        });
        let public = || {
            let result = Verbatim(censored.as_ref().unwrap_or(&whole).get().raw());
            let public = outline().with("return", result).with("success", success).with("fun_args", &shown[..]);
            public.with_some("retcode", (!success).then_some(1_i64))
        };
        let stamp = crate::events::stamp();
        if config.job_cache {
            let record = Document::of(public().with("_stamp", &stamp));
            let stored = master.jobs.record_run(jid, &function, self.user, &record);
            _ = stored.inspect_err(|problem| tracing::warn!("Job {jid} is not stored: {problem}"));
        }
        master.events.fire(&format!("{tag}/ret"), public);
        Ending { result: whole, is_success: success, jid: jid.clone(), outline: outline(), stamp }
    }
}

/// `salt-key --eauth` sends such calls, and unless they are refused it reports as done what was not.
fn check_salt_key(name: &str, positional: Packed<'_>) -> Result<(), String> {
    let names_none = positional.items().next() == Some(Packed::NIL);
    let is_faulty = match name {
        "key.accept" | "key.reject" => names_none,
        "key.delete" => names_none || positional.items().nth(1).is_some(),
        _ => false,
    };
    let advice = "salt-key --eauth cannot name pending keys, or several; use the API or `master key`";
    if is_faulty { Err(format!("{name} needs one 'match'. {advice}")) } else { Ok(()) }
}

fn connected<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    args.exactly(context.name, [])?;
    let Master { presence, jobs, config, .. } = context.master;
    let connected = jobs.present(presence.census(), context.user, &Plan::new(config))?;
    Ok(context.arena.strs(connected.keys().map(|id| id.as_str())))
}
