//! `git_pillar.update`.

use super::fetching::update_all;
use super::{Context, Outcome, Runner, Work};
use crate::config::roots::ANY_ENV;
use crate::model::Value;
use crate::model::argument::word;
use crate::render::jinja::Args;

pub const RUNNERS: &[Runner] = &[Runner {
    usage: "git_pillar.update branch=None repo=None",
    summary: "Fetches pillar remotes now: true for a change, null for none, false for a failure or a held commit",
    run: Work::Value(update),
}];

fn update<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let [branch, repo] = args.bind("git_pillar.update", ["branch", "repo"], 0)?.map(word);
    let mut entries: Vec<_> = context.config.pillar.git_entries().collect();
    if entries.is_empty() {
        return Err("No git_pillar remotes are configured".into());
    }
    entries.retain(|entry| {
        branch.as_ref().is_none_or(|branch| *branch == entry.branch)
            && repo.as_ref().is_none_or(|repo| entry.remote.is_called(repo))
    });
    if entries.is_empty() {
        return Err("Specified git branch/repo not found in ext_pillar config".into());
    }
    let outcomes = update_all(context, &entries.iter().map(|entry| &entry.remote).collect::<Vec<_>>());
    let results = entries.iter().zip(outcomes).map(|(entry, outcome)| {
        let rulings = context.master.mirrors.rulings(&entry.remote);
        let is_held = rulings.held().any(|(name, _)| entry.branch == ANY_ENV || *name == entry.branch);
        let result = outcome.filter(|_| !is_held).map_or(Value::Bool(false), |changed| changed.then_some(true).into());
        (context.arena.str(format!("{} {}", entry.branch, entry.remote)), result)
    });
    Ok(context.arena.dict(results).into())
}
