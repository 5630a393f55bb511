//! `batch.*`, for the batch runs of Salt 3008's `salt`.

use super::{Context, Outcome, Runner, Work};
use crate::jobs::batch_runs::summary;
use crate::model::argument::switch;
use crate::model::pack::{Map, Pack};
use crate::model::{Jid, Value};
use crate::render::jinja::Args;

pub const RUNNERS: &[Runner] = &[
    Runner { usage: "batch.list_active", summary: "The batch runs that are under way", run: Work::Value(list_active) },
    Runner { usage: "batch.status jid", summary: "How far a batch run has come", run: Work::Value(status) },
    Runner { usage: "batch.stop jid kill=False", summary: "Send no further batch of a run", run: Work::Value(stop) },
];

fn list_active<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    args.exactly("batch.list_active", [])?;
    let runs = context.master.jobs.batch_runs.unfinished().map_err(|error| error.to_string())?;
    let summaries: Result<Vec<_>, _> = runs.into_iter().map(|(_, state)| state.map(|state| summary(&state))).collect();
    Ok(context.unpack(&summaries.map_err(|error| error.to_string())?.packed())?)
}

fn status<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let [jid] = args.bind("batch.status", ["jid"], 1)?;
    let state = context.master.jobs.batch_runs.state(&job_id(jid)?).map_err(|error| error.to_string())?;
    Ok(context.unpack(&state.as_ref().map(summary).packed())?)
}

fn stop<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let [jid, kill] = args.bind("batch.stop", ["jid", "kill"], 1)?;
    let jid = job_id(jid)?;
    let jobs = &context.master.jobs;
    let Some(active) = jobs.batch_runs.stop(&jid).map_err(|error| error.to_string())? else { return Ok(false.into()) };
    if switch(kill, false) && !active.is_empty() {
        let load = Map::new().with("cmd", "publish").with("tgt", &active[..]).with("tgt_type", "list");
        let load = load.with("fun", "saltutil.kill_job").with("arg", &[&jid][..]).with("user", context.user);
        jobs.publish_packed(&load.finish())?;
    }
    Ok(true.into())
}

pub(super) fn job_id<'a>(argument: impl Into<Value<'a>>) -> Result<Jid, String> {
    Jid::new(&argument.into().to_string()).map_err(|error| error.to_string())
}
