//! The runner behind `master report`. It covers the minions on which the caller could run states.

use std::time::Duration;

use super::work::asker;
use super::{Context, LargeOutcome, Runner, Work};
use crate::document::Document;
use crate::inspect::report::{Question, Report};
use crate::jobs::forecast::candidates;
use crate::model::argument::{given, switch, word};
use crate::model::pack::{Verbatim, encode};
use crate::model::target::Expanded;
use crate::model::time::parse_span;
use crate::render::jinja::Args;

pub const RUNNERS: &[Runner] = &[Runner {
    usage: "saltern.report tgt=* tgt_type=glob since=24h drift=False slow=False timeline=False delimiter=:",
    summary: "Which minions' latest state runs failed, and why",
    run: Work::Lookup(report),
}];

/// How long it waits for the history to have the latest runs.
const PATIENCE: Duration = Duration::from_secs(20);

fn report<'a>(context: &Context<'a>, args: Args<'a>) -> LargeOutcome {
    let names = ["tgt", "tgt_type", "since", "drift", "slow", "timeline", "delimiter"];
    let [target, kind, since, drift, slow, timeline, delimiter] = args.bind("saltern.report", names, 0)?;
    let (master, config) = (context.master, context.config);
    let span = parse_span(word(since).as_deref().unwrap_or("24h")).map_err(|problem| format!("since: {problem}"))?;
    let target = context.pack(given(target).unwrap_or("*".into()))?;
    let target = Expanded::read(word(kind).as_deref().unwrap_or("glob"), target, &config.nodegroups)
        .map_err(|error| error.to_string())?;
    let minions = candidates(&master.selector, &target, word(delimiter).as_deref().unwrap_or(":"))
        .map_err(|error| error.to_string())?;
    let minions = asker(context)?
        .rights
        .with_visible_states(minions, target.kind().is_by_id())
        .map_err(|error| error.to_string())?;
    let [drift, slow, timeline] = [drift, slow, timeline].map(|flag| switch(flag, false));
    let question = Question { minions, span, drift, slow, timeline };
    let history = &master.jobs.history;
    let make = || {
        let doubt = history.flush(PATIENCE).err();
        Report::make(config, &master.mirrors, &question).map(|report| (report, doubt))
    };
    // A damaged file is rebuilt from the job cache.
    let made = make().or_else(|error| if history.take_error(&error) { make() } else { Err(error) });
    let (mut report, doubt) = made.map_err(|error| format!("cannot read the history of state runs: {error}"))?;
    report.warnings.extend(doubt);
    Ok(Document::of(Verbatim(&encode(&report))))
}
