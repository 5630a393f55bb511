//! The runners behind `master jobs`, `master rollout` and `master cmd --queue-for`. Each checks the caller's rights itself.

use super::batch::job_id;
use super::{Context, LargeOutcome, Runner, Work};
use crate::access::CREDENTIALS;
use crate::automation::work::overview::Selection;
use crate::automation::work::start::Asker;
use crate::document::Document;
use crate::model::argument::{given, listed, loose_duration, switch, word, words};
use crate::model::pack::{Map, Verbatim, encode};
use crate::model::time::parse_span;
use crate::model::{CallError, Fields, Value};
use crate::render::jinja::Args;
use crate::sls::program::split_words;
use crate::store::work::{Kind, Rollout};

pub const RUNNERS: &[Runner] = &[
    Runner {
        usage: "saltern.cancel id kill=False",
        summary: "Starts nothing further of a batch run, rollout, queued job or orchestration",
        run: Work::Document(cancel),
    },
    Runner { usage: "saltern.job id", summary: "How one piece of work stands", run: Work::Lookup(show) },
    Runner {
        usage: "saltern.jobs count=20",
        summary: "Running and recent work, with its outcome",
        run: Work::Lookup(list),
    },
    Runner { usage: "saltern.pause id", summary: "Holds a rollout or a queued job", run: Work::Document(pause) },
    Runner {
        usage: "saltern.queue tgt fun expires arg=None kwarg=None tgt_type=glob ret=None options=None",
        summary: "Runs a job now, and on each minion that is away when it next connects",
        run: Work::Document(queue),
    },
    Runner { usage: "saltern.resume id", summary: "Goes on after a pause", run: Work::Document(resume) },
    Runner {
        usage: "saltern.retry id failed=False missing=False skipped=False",
        summary: "Runs the same call on the minions that failed or were missing",
        run: Work::Document(retry),
    },
    Runner {
        usage: "saltern.rollout tgt fun arg=None kwarg=None tgt_type=glob ret=None options=None canary=0 batch=10% \
            max_fail=0 wait=0 check=None follow_commits=False",
        summary: "Starts a rollout, and gives its id",
        run: Work::Document(rollout),
    },
];

const DEFAULT_COUNT: usize = 20;

fn list<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let [count] = args.bind("saltern.jobs", ["count"], 0)?;
    let all = asker(context)?.list(whole_number("count", count)?.unwrap_or(DEFAULT_COUNT))?;
    Ok(Document::of(Verbatim(&encode(&all))))
}

fn show<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let ([id], []) = args.split("saltern.job", ["id"], [])?;
    Ok(Document::of(Verbatim(&encode(&asker(context)?.show(&job_id(id)?)?))))
}

fn cancel<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let ([id], [kill]) = args.split("saltern.cancel", ["id"], ["kill"])?;
    let id = job_id(id)?;
    asker(context)?.cancel(&id, switch(kill, false))?;
    Ok(Document::of(Map::new().with("id", id).with("status", "cancelled")))
}

fn pause<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let ([id], []) = args.split("saltern.pause", ["id"], [])?;
    let id = job_id(id)?;
    asker(context)?.pause(&id)?;
    Ok(Document::of(Map::new().with("id", id).with("status", "paused")))
}

fn resume<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let ([id], []) = args.split("saltern.resume", ["id"], [])?;
    let id = job_id(id)?;
    asker(context)?.resume(&id)?;
    Ok(Document::of(Map::new().with("id", id).with("status", "running")))
}

fn retry<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let ([id], flags) = args.split("saltern.retry", ["id"], ["failed", "missing", "skipped"])?;
    let [failed, missing, skipped] = flags.map(|flag| switch(flag, false));
    let id = asker(context)?.retry(&job_id(id)?, Selection { failed, missing, skipped })?;
    Ok(Document::of(Map::new().with("id", id)))
}

fn queue<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let optional = ["arg", "kwarg", "tgt_type", "ret", "options"];
    let ([target, function, span], rest) = args.split("saltern.queue", ["tgt", "fun", "expires"], optional)?;
    let span = parse_span(&span.to_string()).map_err(|problem| format!("expires: {problem}"))?;
    let (id, work) = asker(context)?.start_queued(job(context, target, function, rest)?, span)?;
    work.missing.iter().for_each(|(id, cause)| context.warn(format!("it is not queued for {id}: {cause}")));
    let queued = Map::new().with("id", id).with("minions", &Vec::from(work.turns.pending)[..]);
    Ok(Document::of(queued.with("expires", work.expires.map(|time| time.to_string()))))
}

fn rollout<'a>(context: &Context<'a>, mut args: Args<'a>) -> LargeOutcome {
    let settings = ["canary", "batch", "max_fail", "wait", "check", "follow_commits"];
    let [canary, batch, max_fail, wait, check, follow_commits] = settings.map(|name| given(args.take_named(name)));
    let ([target, function], rest) =
        args.split("saltern.rollout", ["tgt", "fun"], ["arg", "kwarg", "tgt_type", "ret", "options"])?;
    let wait = wait.map(|wait| loose_duration(wait).ok_or("wait: it must be a number of seconds")).transpose()?;
    let check = match check.and_then(Value::as_str) {
        Some(line) => split_words(line).map_err(|problem| format!("check: {problem}"))?,
        None => words(check).unwrap_or_default(),
    };
    let rollout = Rollout {
        canary: whole_number("canary", canary)?.unwrap_or_default(),
        batch: word(batch).unwrap_or("10%".into()),
        max_fail: word(max_fail).unwrap_or("0".into()),
        wait: wait.unwrap_or_default().as_secs_f64(),
        check,
        follows_commits: switch(follow_commits, false),
        ..Rollout::default()
    };
    let id = asker(context)?.start_rollout(Kind::Rollout, job(context, target, function, rest)?, rollout)?;
    Ok(Document::of(Map::new().with("id", id)))
}

/// The request to publish. The arguments go to the minions as they are.
fn job<'a>(
    context: &Context<'a>,
    target: Value<'a>,
    function: Value<'a>,
    rest: [Option<Value<'a>>; 5],
) -> Result<Map, CallError> {
    let [positional, keywords, target_type, returners, options] = rest.map(given);
    let mut arguments = positional.map(listed).unwrap_or_default();
    if let Some(keywords) = keywords {
        let marked = context.arena.dict([("__kwarg__", Value::Bool(true))]);
        marked.update(keywords.as_dict().ok_or("'kwarg' must be a dictionary")?);
        arguments.push(marked.into());
    }
    let options = options.map(|options| context.pack(options)).transpose()?;
    let options = options
        .map(|options| Fields::parse(options.raw()).map_err(|_| "'options' must be a dictionary"))
        .transpose()?;
    let job = Map::new()
        .with("cmd", "publish")
        .with("tgt", target)
        .with("tgt_type", word(target_type).unwrap_or("glob".into()));
    let job = job.with("fun", function).with("arg", &arguments[..]).with("ret", word(returners).unwrap_or_default());
    Ok(job.with("kwargs", Map::copy_of(&options.unwrap_or_default(), &CREDENTIALS)))
}

pub(super) fn asker<'a>(context: &Context<'a>) -> Result<Asker<'a>, String> {
    Asker::new(context.master, context.user, context.author)
}

fn whole_number(name: &str, value: Option<Value<'_>>) -> Result<Option<usize>, String> {
    word(value).map(|word| word.parse().map_err(|_| format!("{name}: it must be a whole number"))).transpose()
}
