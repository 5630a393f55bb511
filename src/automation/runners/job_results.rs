//! The `jobs.*` runners that give a job's returns. Each return is read from the job cache only when it is sent on.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::job_list::{add_end_time, check_options, history, outline};
use super::job_search::start_time;
use super::{Context, LargeOutcome, Outcome, Runner, Work};
use crate::document::text::with_value;
use crate::document::{Builder, Document, Opened, Part, find};
use crate::model::argument::switch;
use crate::model::pack::Pack;
use crate::model::shape::Shape;
use crate::model::{CallError, Dict, Jid, Value};
use crate::render::jinja::Args;
use crate::store::job_history::PastJob;

pub const RUNNERS: &[Runner] = &[
    Runner {
        usage: "jobs.exit_success jid",
        summary: "Whether each minion returned something true",
        run: Work::Value(exit_success),
    },
    Runner { usage: "jobs.list_job jid", summary: "A job, with its returns", run: Work::Lookup(list_job) },
    Runner {
        usage: "jobs.lookup_jid jid returned=True missing=False",
        summary: "A job's returns",
        run: Work::Lookup(lookup),
    },
    Runner {
        usage: "jobs.print_job jid",
        summary: "A job, with its returns, under its id",
        run: Work::Lookup(|context, args| under_its_id(context, &only_jid(context, "jobs.print_job", &args)?)),
    },
];

/// A job in the cache, without the content of its returns.
struct Found<'a> {
    job: Arc<PastJob>,
    /// Salt's `format_jid_instance`, or its error if there is no such job.
    outline: &'a Dict<'a>,
    targeted: BTreeSet<String>,
    /// Sorted.
    returners: Vec<String>,
}

fn exit_success<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let arena = context.arena;
    let found = Found::read(context, &only_jid(context, "jobs.exit_success", &args)?)?;
    let verdicts = arena.dict(found.targeted.iter().map(|id| (arena.str(id), false.into())));
    for id in &found.returners {
        let is_true = match return_of(&found.job, id)?.open()? {
            Opened::Whole(part) if part.shape() == Shape::Scalar => with_value(&part, |value| value.is_on()),
            other => Document::from(other).is_truthy()?,
        };
        if is_true {
            verdicts.insert(arena.str(id), true.into());
        }
    }
    Ok(verdicts.into())
}

fn list_job<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let jid = only_jid(context, "jobs.list_job", &args)?;
    in_full(context, &jid, Builder::default().with("jid", Document::of(&jid)))
}

fn lookup<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let optional = ["ext_source", "returned", "missing", "display_progress"];
    let ([jid], [source, returned, missing, progress]) = args.split("jobs.lookup_jid", ["jid"], optional)?;
    check_options(context, source, progress)?;
    let found = Found::read(context, &Jid::new(&jid.to_string()).map_err(|error| error.to_string())?)?;
    if found.outline.field("Error").is_some() {
        context.warn(format!("the job cache has no job {jid}"));
    }
    let shown = found.returners.iter().filter(|_| switch(returned, true));
    let shown = shown.map(|id| (id, found.later(id, return_of)));
    let silent =
        found.targeted.iter().filter(|id| switch(missing, false) && found.returners.binary_search(id).is_err());
    let returns = Document::map(shown.chain(silent.map(|id| (id, Document::of("Minion did not return")))));
    let outputter = match found.returners.first() {
        Some(first) => result_of(&found.job, first)?.field("out")?.map(|name| name.load()).transpose()?,
        None => None,
    };
    Ok(with_outputter(outputter, returns))
}

pub(super) fn under_its_id(context: &Context<'_>, jid: &Jid) -> LargeOutcome {
    Ok(Document::map([(jid, in_full(context, jid, Builder::default())?)]))
}

pub(super) fn with_outputter(outputter: Option<impl Pack>, data: Document) -> Document {
    match outputter.map(Part::of).filter(|name| name.get().is_truthy()) {
        Some(name) => Document::map([("outputter", name.into()), ("data", data)]),
        None => data,
    }
}

/// Adds the job to `start`.
fn in_full(context: &Context<'_>, jid: &Jid, start: Builder) -> LargeOutcome {
    let found = Found::read(context, jid)?;
    if !found.targeted.is_empty() {
        found.outline.insert("Minions", context.arena.strs(&found.targeted));
    }
    let results = Document::map(found.returners.iter().map(|id| (id, found.later(id, result_of))));
    let end = context.arena.empty_dict();
    add_end_time(context, context.arena, &found.job, end)?;
    Ok(start.with_all(Value::Dict(found.outline)).with("Result", results).with_all(Value::Dict(end)).finish())
}

impl<'a> Found<'a> {
    fn read(context: &Context<'a>, jid: &Jid) -> Result<Self, String> {
        let arena = context.arena;
        let job = history(context).job(jid).map_err(|error| error.to_string())?;
        let load = job.load_without_return().map_err(|error| error.to_string())?;
        let outline = match load.map(|packed| context.unpack(&packed)).transpose()? {
            Some(load) => {
                let outline = outline(arena, jid.as_str(), load);
                for (field, title) in [("commits", "Commits"), ("unsent", "Unsent")] {
                    let value = load.field("saltern").and_then(|ours| ours.field(field));
                    if let Some(value) = value.filter(|value| value.is_truthy()) {
                        outline.insert(title, value);
                    }
                }
                outline
            }
            None => arena.dict([
                ("Error", "Cannot contact returner or no job with this jid".into()),
                ("StartTime", arena.str(start_time(jid.as_str()))),
            ]),
        };
        let targeted = job.targeted().map_err(|error| error.to_string())?;
        let returners = job.returners().map_err(|error| error.to_string())?;
        Ok(Found { job: job.into(), outline, targeted, returners })
    }

    fn later(&self, id: &str, read: fn(&PastJob, &str) -> Result<Document, String>) -> Document {
        let job = self.job.clone();
        let id = Box::<str>::from(id);
        Document::deferred(move || read(&job, &id))
    }
}

/// A map with the minion's `return`, and its `retcode`, `success` and `out` as far as they are stored.
fn result_of(job: &PastJob, id: &str) -> Result<Document, String> {
    let opened = job.open_return(id).map_err(|error| error.to_string())?;
    let (file, length, path) = opened.ok_or_else(|| format!("the return of {id} has just left the job cache"))?;
    let stored = Document::in_file(file, length, &path);
    // Old releases of Salt stored the bare return.
    let result = match stored.entries()? {
        Some(entries) if find(&entries, "return").is_some() => Builder::default().with_entries(&entries),
        _ => Builder::default().with("return", stored),
    };
    Ok(match job.outputter_of(id).map_err(|error| error.to_string())? {
        Some(outputter) => result.with("out", Part::parse(outputter)?.into()).finish(),
        None => result.finish(),
    })
}

fn return_of(job: &PastJob, id: &str) -> Result<Document, String> {
    Ok(result_of(job, id)?.field("return")?.unwrap_or_else(Document::nil))
}

fn only_jid(context: &Context<'_>, name: &str, args: &Args<'_>) -> Result<Jid, CallError> {
    let ([jid], [source, progress]) = args.split(name, ["jid"], ["ext_source", "display_progress"])?;
    check_options(context, source, progress)?;
    Ok(Jid::new(&jid.to_string()).map_err(|error| error.to_string())?)
}
