//! `state.orchestrate` and `state.orchestrate_show_sls`, under all their names.

use std::sync::Arc;

use super::{Context, LargeOutcome, Runner, Work, python};
use crate::automation::first_fetch::await_renders;
use crate::automation::orchestration::{Orchestration, Order, Refusal, has_succeeded};
use crate::automation::work::orchestrations::Tracker;
use crate::document::text::with_value;
use crate::document::{Builder, Document};
use crate::model::argument::{given, word, words};
use crate::model::pack::Map;
use crate::model::{CallError, Jid, Packed, PackedBuf, SaltEnv, Value};
use crate::python::Purpose;
use crate::render::jinja::Args;

pub const ORCHESTRATING: [&str; 3] = ["state.orchestrate", "state.orch", "state.sls"];

pub const RUNNERS: &[Runner] = &[
    Runner {
        usage: "state.orch mods saltenv=base ...",
        summary: "The same as state.orchestrate",
        run: Work::Document(orchestrate),
    },
    Runner {
        usage: "state.orch_show_sls mods saltenv=base ...",
        summary: "The same as state.orchestrate_show_sls",
        run: Work::Document(show),
    },
    Runner {
        usage: "state.orchestrate mods saltenv=base test=None exclude=None pillar=None pillarenv=None orchestration_jid=None",
        summary: "Runs an orchestration",
        run: Work::Document(orchestrate),
    },
    Runner {
        usage: "state.orchestrate_show_sls mods saltenv=base test=None queue=False pillar=None pillarenv=None",
        summary: "Renders an orchestration without running it",
        run: Work::Document(show),
    },
    Runner {
        usage: "state.sls mods saltenv=base ...",
        summary: "The same as state.orchestrate",
        run: Work::Document(orchestrate),
    },
];

/// The keywords as Salt's events show them, which is how a listener finds the events of the steps.
pub fn with_jid(named: Packed<'_>, jid: &Jid) -> PackedBuf {
    let given = named.entries().filter_map(|(name, value)| Some((name.str()?, value)));
    let copy = given.fold(Map::new(), |map, (name, value)| map.with(name, value));
    PackedBuf::of(copy.with_some("orchestration_jid", named.get("orchestration_jid").is_none().then_some(jid)))
}

/// Whether an orchestration's result says that a step has failed.
pub fn has_retcode(result: &Document) -> bool {
    matches!(result.field("retcode"), Ok(Some(retcode)) if retcode.is_truthy() == Ok(true))
}

fn orchestrate<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let optional = ["saltenv", "test", "exclude", "pillar", "pillarenv", "pillar_enc", "orchestration_jid"];
    let ([mods], [saltenv, test, exclude, pillar, pillarenv, encryption, jid]) =
        args.split("state.orchestrate", ["mods"], optional)?;
    let mut order = order(context, mods, [saltenv, test, pillar, pillarenv, encryption])?;
    order.exclude = words(exclude).unwrap_or_default();
    if let Some(jid) = word(jid) {
        order.jid = Jid::new(&jid).map_err(|error| error.to_string())?;
    }
    let tagging = context.arena.str(order.jid.as_str());
    let begin = || Arc::new(Tracker::begin(context.master, context.jid.clone(), context.user, &order.mods));
    let outer = Orchestration::tracker_of_outer();
    let own = outer.is_none().then(begin);
    let orchestration = Orchestration::new(context.master, order).tracked_by(own.clone().or(outer));
    let outcome = orchestration.run();
    if let (Err(Refusal::Unsupported(causes)), Some(_)) = (&outcome, &context.config.python) {
        tracing::info!("Handing the orchestration {} to Python, as {} of its parts need it", context.jid, causes.len());
        let mut args = args;
        args.take_named("orchestration_jid");
        args.named.push(("orchestration_jid", tagging));
        own.iter().for_each(|tracker| tracker.hand_to_python());
        let outcome = python::run(context, Purpose::Orchestration, args).map(Document::of);
        if let Some(tracker) = own.filter(|_| context.has_failed.get() || outcome.as_ref().ok().is_none_or(has_retcode))
        {
            tracker.stop("it failed in Python; jobs.lookup_jid has its result");
        }
        return outcome;
    }
    if let (Some(tracker), Err(_)) = (&own, &outcome) {
        tracker.stop("no step could be run; jobs.lookup_jid has the errors");
    }
    let retcode = i64::from(!outcome.as_ref().is_ok_and(|steps| with_value(&steps.outline(""), has_succeeded)));
    let data = under_own_id(context, &orchestration, outcome);
    Ok(Builder::default()
        .with("data", data)
        .with_all(Map::new().with("outputter", "highstate").with("retcode", retcode))
        .finish())
}

fn show<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    // `queue` waits for another state run, and nothing here has to.
    let optional = ["saltenv", "test", "queue", "pillar", "pillarenv", "pillar_enc"];
    let ([mods], [saltenv, test, _queue, pillar, pillarenv, encryption]) =
        args.split("state.orchestrate_show_sls", ["mods"], optional)?;
    let order = order(context, mods, [saltenv, test, pillar, pillarenv, encryption])?;
    let orchestration = Orchestration::new(context.master, order);
    Ok(under_own_id(context, &orchestration, orchestration.show(context.arena).map(Document::of)))
}

fn order<'a>(context: &Context<'a>, mods: Value<'a>, options: [Option<Value<'a>>; 5]) -> Result<Order<'a>, CallError> {
    let [saltenv, test, pillar, pillarenv, encryption] = options.map(given);
    if encryption.is_some() {
        return Err(CallError::needs_python("the parameter 'pillar_enc'"));
    }
    if pillar.is_some_and(|pillar| pillar.as_dict().is_none()) {
        return Err("Pillar data must be formatted as a dictionary".into());
    }
    let saltenv = word(saltenv).unwrap_or("base".into());
    let pillarenv = word(pillarenv);
    for name in pillarenv.iter().chain([&saltenv]) {
        SaltEnv::new(name).map_err(|error| error.to_string())?;
    }
    await_renders(context.master)?;
    let tests_by_default = context.config.opts().get("test").is_some_and(|test| test.is_truthy());
    Ok(Order {
        mods: words(Some(mods)).unwrap_or_default(),
        saltenv,
        pillarenv,
        pillar: pillar.map(|pillar| context.pack(pillar)).transpose()?,
        exclude: Vec::new(),
        // As in Salt, anything but `False` asks for a test.
        is_test: test.map_or(tests_by_default, |test| !matches!(test, Value::Bool(false))),
        jid: context.jid.clone(),
        user: context.user,
        timeout: context.timeout,
    })
}

fn under_own_id(
    context: &Context<'_>,
    orchestration: &Orchestration<'_>,
    outcome: Result<Document, Refusal>,
) -> Document {
    for warning in orchestration.take_warnings() {
        context.warn(warning);
    }
    let result = outcome.unwrap_or_else(|refusal| Document::of(&orchestration.report(&refusal)[..]));
    Document::map([(&context.config.id, result)])
}
