//! `jobs.*`.

use super::job_search::{Search, start_time};
use super::{Context, Outcome, Runner};
use crate::model::argument::{switch, word};
use crate::model::text::shorten;
use crate::model::{CallError, Dict, Jid, Packed, Value, budget};
use crate::render::jinja::Args;
use crate::store::job_history::{JobHistory, PastJob};

pub const RUNNERS: &[Runner] = &[
    Runner { usage: "jobs.active", summary: "The jobs that minions are running now", run: active },
    Runner {
        usage: "jobs.exit_success jid",
        summary: "Whether each minion returned something true",
        run: exit_success,
    },
    Runner {
        usage: "jobs.last_run outputter=None metadata=None function=None target=None",
        summary: "The latest job that matches, with its returns",
        run: last_run,
    },
    Runner {
        usage: "jobs.list_job jid",
        summary: "A job, with its returns",
        run: |context, args| {
            let jid = only_jid(context, "jobs.list_job", &args)?;
            let job = context.arena.dict([("jid", context.arena.str(jid.as_str()))]);
            job.update(in_full(context, &jid)?);
            Ok(job.into())
        },
    },
    Runner {
        usage: "jobs.list_jobs outputter=None search_metadata=None search_function=None search_target=None \
            start_time=None end_time=None",
        summary: "The cached jobs that match",
        run: list_jobs,
    },
    Runner {
        usage: "jobs.list_jobs_filter count filter_find_job=True outputter=None",
        summary: "The latest jobs",
        run: list_latest,
    },
    Runner { usage: "jobs.lookup_jid jid returned=True missing=False", summary: "A job's returns", run: lookup },
    Runner {
        usage: "jobs.print_job jid",
        summary: "A job, with its returns, under its id",
        run: |context, args| under_its_id(context, &only_jid(context, "jobs.print_job", &args)?),
    },
];

fn active<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let (arena, [progress]) = (context.arena, args.bind("jobs.active", ["display_progress"], 0)?);
    check_options(context, None, progress)?;
    let jobs = arena.empty_dict();
    for (id, answer) in context.ask_all("saltutil.running")? {
        let running = answer.map(|answer| context.unpack(&answer)).transpose()?;
        for job in running.and_then(|answer| answer.field("return")?.as_items()).unwrap_or_default() {
            let Some(jid) = word(job.field("jid")) else { continue };
            if jobs.field(&jid).is_none() {
                let past = Jid::new(&jid).ok().map(|jid| find(context, &jid)).transpose()?;
                let returned = past.map(|past| past.returners()).transpose().map_err(|error| error.to_string())?;
                let outline = outline(context, &jid, job);
                outline.insert("Running", Value::List(arena.new_list()));
                outline.insert("Returned", arena.strs(returned.unwrap_or_default()));
                jobs.insert(arena.str(&jid), outline.into());
            }
            if let Some(Value::List(running)) = jobs.field(&jid).and_then(|job| job.field("Running")) {
                running.push(arena.dict([(arena.str(&id), job.field("pid").into())]).into());
            }
        }
    }
    Ok(jobs.into())
}

fn exit_success<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let job = in_full(context, &only_jid(context, "jobs.exit_success", &args)?)?;
    let verdicts = context.arena.dict(targeted(job).into_iter().map(|id| (id, false.into())));
    for (id, _) in returns(job).filter(|(_, result)| switch(result.field("return"), false)) {
        verdicts.insert(id, true.into());
    }
    Ok(verdicts.into())
}

fn lookup<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let optional = ["ext_source", "returned", "missing", "display_progress"];
    let ([jid], [source, returned, missing, progress]) = args.split("jobs.lookup_jid", ["jid"], optional)?;
    check_options(context, source, progress)?;
    let job = in_full(context, &Jid::new(&jid.to_string()).map_err(|error| error.to_string())?)?;
    if job.field("Error").is_some() {
        context.warn(format!("the job cache has no job {jid}"));
    }
    let shown = returns(job).filter(|_| switch(returned, true));
    let found = context.arena.dict(shown.map(|(id, result)| (id, result.field("return").into())));
    let results = job.field("Result").and_then(Value::as_dict);
    for id in targeted(job) {
        if switch(missing, false) && !results.is_some_and(|results| results.contains(id)) {
            found.insert(id, "Minion did not return".into());
        }
    }
    Ok(with_outputter(context, returns(job).next().and_then(|(_, first)| first.field("out")), found.into()))
}

fn list_jobs<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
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
    let found = latest(context, &Search::new(metadata, function, target)?.between(start, end)?, usize::MAX)?;
    let jobs = found.into_iter().map(|(jid, job)| (context.arena.str(jid.as_str()), job.into()));
    Ok(with_outputter(context, outputter, context.arena.dict(jobs).into()))
}

fn list_latest<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let optional = ["filter_find_job", "ext_source", "outputter", "display_progress"];
    let ([count], [filter, source, outputter, progress]) = args.split("jobs.list_jobs_filter", ["count"], optional)?;
    check_options(context, source, progress)?;
    let count = count.as_int().and_then(|count| count.try_into().ok()).ok_or("'count' must be a whole number")?;
    let found = latest(context, &Search::everything(!switch(filter, true)), count)?;
    let jobs = found.into_iter().map(|(jid, job)| {
        job.insert("JID", context.arena.str(jid.as_str()));
        job
    });
    Ok(with_outputter(context, outputter, context.arena.list(jobs)))
}

fn last_run<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let names = ["ext_source", "outputter", "metadata", "function", "target", "display_progress"];
    let [source, outputter, metadata, function, target, progress] = args.bind("jobs.last_run", names, 0)?;
    check_options(context, source, progress)?;
    match latest(context, &Search::new(metadata, function, target)?, 1)?.pop() {
        Some((jid, _)) => Ok(with_outputter(context, outputter, under_its_id(context, &jid)?)),
        None => Ok(false.into()),
    }
}

/// The outlines of the last `count` jobs that match, oldest first.
fn latest<'a>(context: &Context<'a>, search: &Search, count: usize) -> Result<Vec<(Jid, &'a Dict<'a>)>, String> {
    let mut found = Vec::new();
    for (jid, job) in history(context).all().map_err(|error| error.to_string())?.into_iter().rev() {
        if found.len() == count {
            break;
        }
        // One damaged job must not hide the rest.
        let load = job.load().inspect_err(|error| context.warn(error.to_string()));
        let Ok(Some(load)) = load else { continue };
        let load = Packed::parse(&load).map_err(|error| error.to_string())?;
        if budget::lend(|| search.matches(&jid, load)) {
            let outline = outline(context, jid.as_str(), without_return(context, load)?);
            add_end_time(context, &job, outline)?;
            found.push((jid, outline));
        }
    }
    found.reverse();
    Ok(found)
}

fn under_its_id<'a>(context: &Context<'a>, jid: &Jid) -> Outcome<'a> {
    Ok(context.arena.dict([(context.arena.str(jid.as_str()), in_full(context, jid)?.into())]).into())
}

fn in_full<'a>(context: &Context<'a>, jid: &Jid) -> Result<&'a Dict<'a>, String> {
    let arena = context.arena;
    let job = find(context, jid)?;
    let read = |file: Result<Option<Vec<u8>>, crate::store::Error>| {
        file.map_err(|error| error.to_string())?.map(|packed| context.unpack(&packed)).transpose()
    };
    let whole = match read(job.load())? {
        Some(load) => {
            let whole = outline(context, jid.as_str(), load);
            if let Some(commits) =
                load.field("saltern").and_then(|ours| ours.field("commits")).filter(|commits| commits.is_truthy())
            {
                whole.insert("Commits", commits);
            }
            whole
        }
        None => arena.dict([
            ("Error", "Cannot contact returner or no job with this jid".into()),
            ("StartTime", arena.str(start_time(jid.as_str()))),
        ]),
    };
    let targeted = read(job.targeted())?.and_then(Value::as_items).unwrap_or_default();
    let targeted: std::collections::BTreeSet<_> = targeted.iter().map(Value::to_string).collect();
    if !targeted.is_empty() {
        whole.insert("Minions", arena.strs(targeted));
    }
    let results = arena.empty_dict();
    for id in job.returners().map_err(|error| error.to_string())? {
        let Some(stored) = read(job.return_of(&id))? else { continue };
        let result = stored.as_dict().filter(|stored| stored.field("return").is_some());
        let result = result.unwrap_or_else(|| arena.dict([("return", stored)]));
        if let Some(outputter) = read(job.outputter_of(&id))? {
            result.insert("out", outputter);
        }
        results.push_new(arena.str(&id), result.into());
    }
    whole.insert("Result", results.into());
    add_end_time(context, &job, whole)?;
    Ok(whole)
}

/// Salt's `format_jid_instance`.
fn outline<'a>(context: &Context<'a>, jid: &str, load: Value<'a>) -> &'a Dict<'a> {
    let field = |name, default: &'a str| load.field(name).unwrap_or(default.into());
    let outline = context.arena.dict([
        ("Function", field("fun", "unknown-function")),
        ("Arguments", context.arena.list(load.field("arg").and_then(Value::as_items).unwrap_or_default())),
        ("Target", field("tgt", "unknown-target")),
        ("Target-type", field("tgt_type", "list")),
        ("User", field("user", "root")),
    ]);
    if let Some(metadata) = super::job_search::metadata(load) {
        outline.insert("Metadata", metadata);
    }
    outline.insert("StartTime", context.arena.str(start_time(jid)));
    outline
}

/// The load of a runner or of a minion's own job holds its whole result, which a list has no use for.
fn without_return<'a>(context: &Context<'a>, load: Packed<'_>) -> Result<Value<'a>, String> {
    let kept = context.arena.empty_dict();
    for (key, value) in load.entries().filter(|(key, _)| key.str() != Some("return")) {
        kept.insert(context.unpack(key.raw())?, context.unpack(value.raw())?);
    }
    Ok(kept.into())
}

fn add_end_time<'a>(context: &Context<'a>, job: &PastJob, outline: &'a Dict<'a>) -> Result<(), String> {
    if context.config.opts().get("job_cache_store_endtime").is_some_and(Packed::is_truthy)
        && let Some(time) = job.end_time().map_err(|error| error.to_string())?
    {
        outline.insert("EndTime", context.arena.str(time.trim_end()));
    }
    Ok(())
}

fn targeted<'a>(job: &'a Dict<'a>) -> Vec<Value<'a>> {
    job.field("Minions").and_then(Value::as_items).unwrap_or_default()
}

fn returns<'a>(job: &'a Dict<'a>) -> impl Iterator<Item = (Value<'a>, Value<'a>)> {
    job.field("Result").and_then(Value::as_dict).into_iter().flat_map(|results| results.iter())
}

fn with_outputter<'a>(context: &Context<'a>, outputter: Option<Value<'a>>, data: Value<'a>) -> Value<'a> {
    let outputter = outputter.filter(|name| name.is_truthy());
    outputter.map_or(data, |name| context.arena.dict([("outputter", name), ("data", data)]).into())
}

fn history<'a>(context: &Context<'a>) -> JobHistory<'a> {
    JobHistory::new(&context.config.cachedir, context.config.hash_type)
}

fn find(context: &Context<'_>, jid: &Jid) -> Result<PastJob, String> {
    history(context).job(jid).map_err(|error| error.to_string())
}

fn only_jid(context: &Context<'_>, name: &str, args: &Args<'_>) -> Result<Jid, CallError> {
    let ([jid], [source, progress]) = args.split(name, ["jid"], ["ext_source", "display_progress"])?;
    check_options(context, source, progress)?;
    Ok(Jid::new(&jid.to_string()).map_err(|error| error.to_string())?)
}

fn check_options(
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
