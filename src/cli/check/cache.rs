//! How `master check --against-cache` prints its comparison.

use std::collections::BTreeMap;

use crate::cli::changes;
use crate::cli::inspecting::{counted, naming, utc};
use crate::inspect::cache::{Comparison, Outcome, Remark};
use crate::model::MinionId;
use crate::model::pack::Map;
use crate::model::text::{sanitize, shorten};

const MOST_IDS_IN_A_COMMAND: usize = 20;

pub fn as_text(comparison: &Comparison) -> String {
    let mut out = String::from("\n");
    if !comparison.groups.is_empty() {
        out += &format!("--- Salt's cache\n+++ saltern\n\n{}", changes::as_text(&comparison.groups));
    }
    let mut remarks: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (id, verdict) in &comparison.minions {
        for remark in &verdict.remarks {
            remarks.entry((label(verdict.result), remark)).or_default().push(id.clone());
        }
    }
    for ((label, remark), ids) in remarks {
        out += &format!("{label}: {}\n    for {}\n", explain(remark).1, naming(&ids));
    }
    if let Some(commands) = refresh(comparison) {
        out += "An entry in Salt's cache may be missing, older than the last commit, or from a run with another \
                pillarenv or a pillar= override. To rule that out, run this on Salt and check again:\n";
        out.extend(commands.iter().map(|command| format!("    {command}\n")));
        if comparison.has_dynamic_remote {
            out += "For a remote with __env__, first wait for Salt's next poll: git_pillar.update does not reach it.\n";
        }
    }
    let count = |result| comparison.count(result);
    out += &format!("{}: {} identical", counted(comparison.minions.len(), "minion"), count(Outcome::Identical));
    match count(Outcome::Differs) {
        0 => {}
        1 => out += ", 1 differs",
        many => out += &format!(", {many} differ"),
    }
    if count(Outcome::NotCompared) > 0 {
        out += &format!(", {} not compared", count(Outcome::NotCompared));
    }
    out + "\n"
}

pub fn as_json(comparison: &Comparison) -> Map {
    let mut minions = Map::new();
    for (id, verdict) in &comparison.minions {
        let remarks = verdict.remarks.iter().map(explain);
        let remarks: Vec<_> = remarks.map(|(kind, text)| Map::new().with("kind", kind).with("message", text)).collect();
        let entry = Map::new().with("result", label(verdict.result).replace(' ', "_"));
        minions = minions
            .with(id.as_str(), entry.with("cached_at", verdict.cached_at.map(utc)).with("remarks", &remarks[..]));
    }
    let results = [Outcome::Identical, Outcome::Differs, Outcome::NotCompared];
    let counts = results.into_iter().fold(Map::new(), |counts, result| {
        counts.with(&label(result).replace(' ', "_"), comparison.count(result) as u64)
    });
    let map = counts.with("minions", minions).with("groups", &changes::as_json(&comparison.groups)[..]);
    map.with("refresh", &refresh(comparison).unwrap_or_default()[..])
}

fn label(result: Outcome) -> &'static str {
    match result {
        Outcome::Identical => "identical",
        Outcome::Differs => "differs",
        Outcome::NotCompared => "not compared",
    }
}

/// Its kind, and a sentence.
fn explain(remark: &Remark) -> (&'static str, String) {
    match remark {
        Remark::Pillarenv(env) => ("pillarenv", format!("the entry is taken to be from pillarenv={}", shorten(env))),
        Remark::Saltenv(env) => ("saltenv", format!("the entry is taken to be from saltenv={}", shorten(env))),
        Remark::Reordered => {
            ("reordered", "some keys are in another order, which a state that loops over them will show".into())
        }
        Remark::Outdated(time) => {
            let text =
                format!("the entry is older than the pillar's last change, at {}; it may only be stale", utc(*time));
            ("outdated", text)
        }
        Remark::Overridden => {
            ("override", "the entry lacks none of our keys, so it may only be from a pillar= override".into())
        }
        Remark::FailedInSalt => ("failed_in_salt", "the pillar that Salt served has _errors".into()),
        Remark::FailsHere => ("fails", "the pillar does not render; see the errors above".into()),
        Remark::NoEntry => ("no_entry", "Salt has cached no pillar".into()),
        Remark::Unreadable(cause) => ("unreadable", sanitize(cause).into_owned()),
    }
}

/// The commands that bring Salt's cache up to date for the minions that are not proven.
fn refresh(comparison: &Comparison) -> Option<Vec<String>> {
    let unproven = comparison.minions.iter().filter(|(_, verdict)| verdict.result != Outcome::Identical);
    let ids: Vec<&MinionId> = unproven.map(|(id, _)| id).collect();
    let is_plain = |id: &&MinionId| {
        id.as_str().starts_with(char::is_alphanumeric)
            && id.as_str().chars().all(|c| c.is_alphanumeric() || "._-".contains(c))
    };
    let target = match ids.len() {
        0 => return None,
        1..=MOST_IDS_IN_A_COMMAND if ids.iter().all(is_plain) => {
            format!("-L {}", ids.iter().map(|id| id.as_str()).collect::<Vec<_>>().join(","))
        }
        _ => "'*'".into(),
    };
    let mut commands = Vec::new();
    commands.extend(comparison.reads_git.then(|| "salt-run git_pillar.update".into()));
    commands.push(format!("salt {target} saltutil.refresh_pillar wait=True"));
    Some(commands)
}
