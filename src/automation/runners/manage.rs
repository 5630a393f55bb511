//! `manage.*`.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::SystemTime;

use super::{Context, Outcome, Runner, Work, seconds};
use crate::events::audit;
use crate::jobs::follow::{Answers, Plan};
use crate::jobs::forecast;
use crate::keys::admin::{Action, KeyAdmin};
use crate::model::argument::{switch, word, words};
use crate::model::pack::Pack;
use crate::model::target::Expanded;
use crate::model::{MinionId, Packed, Value};
use crate::render::jinja::Args;
use crate::store::keys::Status;

const LIKE_PRESENT: &str = "The same as manage.present";
const LIKE_NOT_PRESENT: &str = "The same as manage.not_present";

pub const RUNNERS: &[Runner] = &[
    Runner { usage: "manage.alived subset=None show_ip=False", summary: LIKE_PRESENT, run: Work::Value(present) },
    Runner { usage: "manage.allowed subset=None show_ip=False", summary: LIKE_PRESENT, run: Work::Value(present) },
    Runner {
        usage: "manage.down removekeys=False tgt=* tgt_type=glob timeout=None gather_job_timeout=None",
        summary: "The minions that do not answer a ping",
        run: Work::Value(down),
    },
    Runner { usage: "manage.joined subset=None show_ip=False", summary: LIKE_PRESENT, run: Work::Value(present) },
    Runner { usage: "manage.list_not_state subset=None", summary: LIKE_NOT_PRESENT, run: Work::Value(absent) },
    Runner { usage: "manage.not_alived subset=None", summary: LIKE_NOT_PRESENT, run: Work::Value(absent) },
    Runner { usage: "manage.not_allowed subset=None", summary: LIKE_NOT_PRESENT, run: Work::Value(absent) },
    Runner { usage: "manage.not_joined subset=None", summary: LIKE_NOT_PRESENT, run: Work::Value(absent) },
    Runner { usage: "manage.not_reaped subset=None", summary: LIKE_NOT_PRESENT, run: Work::Value(absent) },
    Runner { usage: "manage.list_state subset=None show_ip=False", summary: LIKE_PRESENT, run: Work::Value(present) },
    Runner {
        usage: "manage.not_present subset=None",
        summary: "The accepted minions that are not connected",
        run: Work::Value(absent),
    },
    Runner {
        usage: "manage.present subset=None show_ip=False",
        summary: "The connected minions",
        run: Work::Value(present),
    },
    Runner { usage: "manage.reaped subset=None show_ip=False", summary: LIKE_PRESENT, run: Work::Value(present) },
    Runner {
        usage: "manage.status output=True tgt=* tgt_type=glob timeout=None gather_job_timeout=None",
        summary: "The minions that answer a ping, and those that do not",
        run: Work::Value(|context, args| {
            let names = ["output", "tgt", "tgt_type", "timeout", "gather_job_timeout"];
            let [_, whom @ ..] = args.bind("manage.status", names, 0)?;
            let [up, down] = ping(context, whom)?.map(|ids| context.arena.strs(ids));
            Ok(context.arena.dict([("up", up), ("down", down)]).into())
        }),
    },
    Runner {
        usage: "manage.up tgt=* tgt_type=glob timeout=None gather_job_timeout=None",
        summary: "The minions that answer a ping",
        run: Work::Value(|context, args| {
            let whom = args.bind("manage.up", ["tgt", "tgt_type", "timeout", "gather_job_timeout"], 0)?;
            Ok(context.arena.strs(&ping(context, whom)?[0]))
        }),
    },
    Runner {
        usage: "manage.versions",
        summary: "Each minion's version of Salt, beside the master's",
        run: Work::Value(versions),
    },
];

/// From the arguments `tgt`, `tgt_type`, `timeout` and `gather_job_timeout`.
fn target_and_plan(context: &Context<'_>, whom: [Option<Value<'_>>; 4]) -> Result<(Expanded, Plan), String> {
    let [target, target_type, timeout, gather] = whom;
    let target = target.map_or_else(|| "*".packed(), |target| target.packed());
    let target = Packed::parse(&target).map_err(|error| error.to_string())?;
    let target = Expanded::read(word(target_type).as_deref().unwrap_or("glob"), target, &context.config.nodegroups);
    let time_limit =
        |given: Option<Value<'_>>, default| given.filter(|given| given.is_truthy()).map_or(Ok(default), seconds);
    let plan = Plan {
        timeout: time_limit(timeout, context.timeout)?,
        gather_job_timeout: time_limit(gather, context.config.gather_job_timeout)?,
        ..context.plan()
    };
    Ok((target.map_err(|error| error.to_string())?, plan))
}

fn ping(context: &Context<'_>, whom: [Option<Value<'_>>; 4]) -> Result<[Vec<String>; 2], String> {
    let (target, plan) = target_and_plan(context, whom)?;
    Ok(up_and_down(&context.master.jobs.ask(&target, "test.ping", context.user, &plan)?))
}

fn up_and_down(answers: &Answers) -> [Vec<String>; 2] {
    let those =
        |is_up| answers.iter().filter(|(_, answer)| answer.is_some() == is_up).map(|(id, _)| id.clone()).collect();
    [true, false].map(those)
}

fn down<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let names = ["removekeys", "tgt", "tgt_type", "timeout", "gather_job_timeout"];
    let [remove, whom @ ..] = args.bind("manage.down", names, 0)?;
    if !switch(remove, false) {
        return Ok(context.arena.strs(&ping(context, whom)?[1]));
    }
    // They are pinged by name. One whose grains differ from the cached ones would otherwise not feel addressed.
    let (target, plan) = target_and_plan(context, whom)?;
    let minions = forecast::candidates(&context.master.selector, &target, ":").map_err(|error| error.to_string())?;
    let asked = SystemTime::now();
    let [_, mut down] = up_and_down(&context.master.jobs.ping(&minions, context.user, &plan)?);
    for id in down.extract_if(.., |id| context.master.presence.has_heard_since(id, asked)) {
        context.warn(format!("{id} did not answer the ping, but has made a request since, so its key stays"));
    }
    for id in down.extract_if(.., |id| MinionId::new(id).is_ok_and(|id| context.master.jobs.syndic(&id).is_ok())) {
        context.warn(format!("{id} is a syndic, which answers no ping, so its key stays"));
    }
    if !down.is_empty() {
        let keys = KeyAdmin::new(context.config, context.master.stores.clone());
        let removed = down.iter().filter_map(|id| MinionId::new(id).ok()).try_for_each(|id| {
            keys.apply(Action::Delete, Status::Accepted, &id).map(|()| {
                audit::changed_key(context.user, Action::Delete.name(), &id);
                let (tag, data) = Action::Delete.event(&id);
                context.master.events.fire(tag, || data);
            })
        });
        // Those that went before a failure need the rotation too.
        removed.and(keys.finish(Action::Delete, false)).map_err(|error| error.to_string())?;
    }
    Ok(context.arena.strs(down))
}

/// Each with its address.
fn connected(
    context: &Context<'_>,
    subset: Option<&Vec<String>>,
) -> Result<BTreeMap<MinionId, Option<IpAddr>>, String> {
    let mut census = context.master.presence.census();
    census.present.retain(|id, _| is_in(subset, id.as_str()));
    census.uncertain.retain(|id, _| is_in(subset, id.as_str()));
    context.master.jobs.present(census, context.user, &context.plan())
}

fn is_in(subset: Option<&Vec<String>>, id: &str) -> bool {
    subset.is_none_or(|subset| subset.iter().any(|member| member == id))
}

fn present<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let [subset, show_ip] = args.bind("manage.present", ["subset", "show_ip"], 0)?;
    let arena = context.arena;
    let minions = connected(context, words(subset).as_ref())?;
    let shown = |address: &Option<IpAddr>| address.map_or(Value::None, |address| arena.str(address.to_string()));
    Ok(match switch(show_ip, false) {
        true => arena.dict(minions.iter().map(|(id, address)| (arena.str(id.as_str()), shown(address)))).into(),
        false => arena.strs(minions.keys().map(MinionId::as_str)),
    })
}

fn absent<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let subset = words(args.bind("manage.not_present", ["subset", "show_ip"], 0)?[0]);
    let connected = connected(context, subset.as_ref())?;
    let accepted = context.master.selector.accepted().map_err(|error| error.to_string())?;
    let ids = accepted.iter().map(MinionId::as_str);
    Ok(context.arena.strs(ids.filter(|id| !connected.contains_key(*id) && is_in(subset.as_ref(), id))))
}

fn versions<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    args.exactly("manage.versions", [])?;
    let arena = context.arena;
    let own = context.master.salt_release.as_str();
    let numbers = |version: &str| -> Vec<u64> {
        version.split(|c: char| !c.is_ascii_digit()).map_while(|number| number.parse().ok()).collect()
    };
    let groups = arena.empty_dict();
    for (id, answer) in context.ask_all("test.version")? {
        let answer = answer.map(|answer| context.unpack(answer.load()?.raw())).transpose()?;
        let version = answer.filter(|answer| !switch(answer.field("retcode"), false));
        let version = version.and_then(|answer| answer.field("return")?.as_str());
        let label = match version.map(|version| numbers(version).cmp(&numbers(own))) {
            None => "Minion offline",
            Some(Ordering::Less) => "Minion requires update",
            Some(Ordering::Equal) => "Up to date",
            Some(Ordering::Greater) => "Minion newer than master",
        };
        let group = groups.field(label).and_then(Value::as_dict).unwrap_or_else(|| arena.empty_dict());
        group.insert(arena.str(id), version.map_or(false.into(), Value::from));
        groups.insert(label, group.into());
    }
    groups.insert("Master", own.into());
    Ok(groups.into())
}
