//! The `jobs.*` runners that list jobs.

use std::collections::BTreeMap;

use super::job_results::{under_its_id, with_outputter};
use super::job_search::{Search, start_time};
use super::{Context, LargeOutcome, Outcome, Runner, Work};
use crate::document::{Document, Part, Spool};
use crate::model::argument::{switch, word};
use crate::model::text::shorten;
use crate::model::{Arena, CallError, Dict, Jid, Packed, Value, budget};
use crate::render::jinja::Args;
use crate::store::job_history::{JobHistory, PastJob};
use crate::store::work::Kind;

pub const RUNNERS: &[Runner] = &[
    Runner {
        usage: "jobs.active",
        summary: "The jobs and orchestrations that are running now",
        run: Work::Value(active),
    },
    Runner {
        usage: "jobs.last_run outputter=None metadata=None function=None target=None",
        summary: "The latest job that matches, with its returns",
        run: Work::Lookup(last_run),
    },
    Runner {
        usage: "jobs.list_jobs outputter=None search_metadata=None search_function=None search_target=None \
            start_time=None end_time=None",
        summary: "The cached jobs that match",
        run: Work::Listing(list_jobs),
    },
    Runner {
        usage: "jobs.list_jobs_filter count filter_find_job=True outputter=None",
        summary: "The latest jobs",
        run: Work::Listing(list_latest),
    },
];

fn active<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let (arena, [progress]) = (context.arena, args.bind("jobs.active", ["display_progress"], 0)?);
    check_options(context, None, progress)?;
    let jobs = arena.empty_dict();
    for (id, answer) in context.ask_all("saltutil.running")? {
        let Some(answer) = answer.map(|answer| answer.load()).transpose()? else { continue };
        for job in answer.get().get("return").into_iter().flat_map(Packed::items) {
            let field = |name| job.get(name).map(|value| context.unpack(value.raw())).transpose();
            let Some(jid) = word(field("jid")?) else { continue };
            if jobs.field(&jid).is_none() {
                let past = Jid::new(&jid).ok().map(|jid| history(context).job(&jid)?.returners());
                let returned = past.transpose().map_err(|error| error.to_string())?;
                let outline = outline(arena, &jid, context.unpack(job.raw())?);
                outline.insert("Running", Value::List(arena.new_list()));
                outline.insert("Returned", arena.strs(returned.unwrap_or_default()));
                jobs.insert(arena.str(&jid), outline.into());
            }
            if let Some(Value::List(running)) = jobs.field(&jid).and_then(|job| job.field("Running")) {
                running.push(arena.dict([(arena.str(&id), field("pid")?.into())]).into());
            }
        }
    }
    let listed = super::work::asker(context)?.list(0)?;
    for it in listed.into_iter().filter(|it| it.kind == Kind::Orchestration && !it.is_over()) {
        let load = [
            ("fun", "runner.state.orchestrate".into()),
            ("arg", arena.strs([&it.target])),
            ("user", arena.str(&it.user)),
        ];
        let id = arena.str(&context.config.id);
        let outline = outline(arena, &it.id, arena.dict(load.into_iter().chain([("tgt", id)])).into());
        outline.insert("Running", arena.list([Value::Dict(arena.dict([(id, Value::Int(std::process::id().into()))]))]));
        outline.insert("Returned", Value::List(arena.new_list()));
        outline.insert("Steps", arena.strs(&it.running));
        jobs.insert(arena.str(&it.id), outline.into());
    }
    Ok(jobs.into())
}

fn list_jobs<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let names = [
        "ext_source",
        "outputter",
        "search_metadata",
        "search_function",
        "search_target",
        "start_time",
        "end_time",
        "display_progress",
    ];
    let [source, outputter, metadata, function, target, start, end, progress] =
        args.bind("jobs.list_jobs", names, 0)?;
    check_options(context, source, progress)?;
    let search = Search::new(metadata, function, target)?.between(start, end)?;
    let mut spool = Spool::new(&context.config.cachedir);
    let mut found = Vec::new();
    let keep = |jid: Jid, job: PastJob| {
        if let Some(outline) = outline_if_found(context, &search, &jid, &job, false)? {
            found.push((jid, spool.keep(outline)?));
        }
        Ok::<_, String>(())
    };
    history(context).visit(keep).map_err(|error| error.to_string())??;
    found.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
    found.dedup_by(|(one, _), (other, _)| one == other);
    Ok(with_outputter(outputter, Document::map(found)))
}

fn list_latest<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let optional = ["filter_find_job", "ext_source", "outputter", "display_progress"];
    let ([count], [filter, source, outputter, progress]) = args.split("jobs.list_jobs_filter", ["count"], optional)?;
    check_options(context, source, progress)?;
    let count = count.as_int().and_then(|count| count.try_into().ok()).ok_or("'count' must be a whole number")?;
    let found = latest(context, &Search::everything(!switch(filter, true)), count)?;
    Ok(with_outputter(outputter, Document::list(found.into_values())))
}

fn last_run<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let names = ["ext_source", "outputter", "metadata", "function", "target", "display_progress"];
    let [source, outputter, metadata, function, target, progress] = args.bind("jobs.last_run", names, 0)?;
    check_options(context, source, progress)?;
    let Some((jid, _)) = latest(context, &Search::new(metadata, function, target)?, 1)?.pop_last() else {
        return Ok(Document::of(false));
    };
    Ok(with_outputter(outputter, under_its_id(context, &jid)?))
}

/// The outlines of the last `count` jobs that match, by their ids.
fn latest(context: &Context<'_>, search: &Search, count: usize) -> Result<BTreeMap<Jid, Document>, String> {
    let mut spool = Spool::new(&context.config.cachedir);
    let mut found = BTreeMap::<Jid, Document>::new();
    let keep = |jid: Jid, job: PastJob| {
        let is_too_old = found.len() == count && found.keys().next().is_none_or(|oldest| jid < *oldest);
        if !is_too_old && let Some(outline) = outline_if_found(context, search, &jid, &job, true)? {
            found.insert(jid, spool.keep(outline)?);
            if found.len() > count {
                found.pop_first();
            }
        }
        Ok::<_, String>(())
    };
    history(context).visit(keep).map_err(|error| error.to_string())??;
    Ok(found)
}

fn outline_if_found(
    context: &Context<'_>,
    search: &Search,
    jid: &Jid,
    job: &PastJob,
    with_jid: bool,
) -> Result<Option<Part>, String> {
    // One damaged job must not hide the rest.
    let load = job.load_without_return().inspect_err(|error| context.warn(error.to_string()));
    let Ok(Some(load)) = load else { return Ok(None) };
    let load = Packed::parse(&load).map_err(|error| error.to_string())?;
    budget::lend(|| {
        if !search.matches(jid, load) {
            return Ok(None);
        }
        let arena = Arena::default();
        let outline = outline(&arena, jid.as_str(), load.to_value(&arena));
        add_end_time(context, &arena, job, outline)?;
        if with_jid {
            outline.insert("JID", jid.as_str().into());
        }
        Ok(Some(Part::of(Value::Dict(outline))))
    })
}

/// Salt's `format_jid_instance`.
pub(super) fn outline<'a>(arena: &'a Arena, jid: &str, load: Value<'a>) -> &'a Dict<'a> {
    let field = |name, default: &'a str| load.field(name).unwrap_or(default.into());
    let outline = arena.dict([
        ("Function", field("fun", "unknown-function")),
        ("Arguments", arena.list(load.field("arg").and_then(Value::as_items).unwrap_or_default())),
        ("Target", field("tgt", "unknown-target")),
        ("Target-type", field("tgt_type", "list")),
        ("User", field("user", "root")),
    ]);
    if let Some(metadata) = super::job_search::metadata(load) {
        outline.insert("Metadata", metadata);
    }
    outline.insert("StartTime", arena.str(start_time(jid)));
    outline
}

pub(super) fn add_end_time<'a>(
    context: &Context<'_>,
    arena: &'a Arena,
    job: &PastJob,
    outline: &'a Dict<'a>,
) -> Result<(), String> {
    if context.config.opts().get("job_cache_store_endtime").is_some_and(Packed::is_truthy)
        && let Some(time) = job.end_time().map_err(|error| error.to_string())?
    {
        outline.insert("EndTime", arena.str(time.trim_end()));
    }
    Ok(())
}

pub(super) fn history<'a>(context: &Context<'a>) -> JobHistory<'a> {
    JobHistory::new(&context.config.cachedir, context.config.hash_type)
}

pub(super) fn check_options(
    context: &Context<'_>,
    source: Option<Value<'_>>,
    progress: Option<Value<'_>>,
) -> Result<(), CallError> {
    if switch(progress, false) {
        context.warn("display_progress is not supported".into());
    }
    match word(source).filter(|source| !matches!(source.as_str(), "" | "local_cache")) {
        Some(source) => Err(CallError::needs_python(format!("the ext_source '{}'", shorten(&source)))),
        None => Ok(()),
    }
}
