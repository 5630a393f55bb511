//! Where minions differ from what is served: pending changes, states that never settle, and older commits.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Report, Source};
use crate::history::{Error, Outcome, Run, Served, StateName};

/// So many of a minion's latest real runs are looked at.
const RUNS: usize = 10;

/// A state, and the minions on which it drifts.
#[derive(Serialize, Deserialize)]
pub struct Affected {
    pub state: Option<String>,
    pub function: Option<String>,
    pub sls: Option<String>,
    pub minions: Vec<String>,
}

/// The minions whose latest real run had `ran`, where `served` is the commit now.
#[derive(Serialize, Deserialize)]
pub struct Behind {
    pub ran: Served,
    pub served: String,
    pub minions: Vec<String>,
}

/// Gives the commit that a branch has now.
type Now<'n> = &'n dyn Fn(&Served) -> Option<String>;

impl Affected {
    pub fn name(&self) -> StateName {
        StateName { state: self.state.clone(), function: self.function.clone(), sls: self.sls.clone() }
    }
}

pub(super) fn add(source: &mut Source<'_>, now: Now<'_>, report: &mut Report) -> Result<(), Error> {
    let (mut pending, mut restless, mut by_commits) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    let note = |lists: &mut BTreeMap<i64, Vec<String>>, key, id: &str| lists.entry(key).or_default().push(id.into());
    for (id, number) in source.minions.clone() {
        let runs = source.reader.runs(number, false, source.from, RUNS)?;
        if let Some(test) = source.reader.runs(number, true, source.from, 1)?.pop() {
            let mut states = with_outcome(source, &test, |it| it == Outcome::Pending)?;
            for later in runs.iter().filter(|run| run.time > test.time) {
                let (layout, failed) =
                    (source.layout(later.layout)?, with_outcome(source, later, Outcome::is_failure)?);
                states.retain(|state| failed.contains(state) || !layout.contains(state));
            }
            states.into_iter().for_each(|state| note(&mut pending, state, id));
        }
        always_changing(source, &runs)?.into_iter().for_each(|state| note(&mut restless, state, id));
        if let Some(latest) = runs.first() {
            note(&mut by_commits, latest.commits, id);
        }
    }
    report.pending = Some(named(source, pending)?);
    report.always_changing = Some(named(source, restless)?);
    report.older_commits = Some(behind(source, now, by_commits)?);
    Ok(())
}

fn with_outcome(
    source: &mut Source<'_>,
    run: &Run,
    is_meant: impl Fn(Outcome) -> bool,
) -> Result<BTreeSet<i64>, Error> {
    let places = Vec::from_iter(run.notable.iter().filter(|it| is_meant(it.outcome)).map(|it| it.place as usize));
    if places.is_empty() {
        return Ok(BTreeSet::new());
    }
    let layout = source.layout(run.layout)?;
    Ok(places.into_iter().filter_map(|place| layout.get(place).copied()).collect())
}

/// The states that changed in each of these runs that had them, and in two at least.
fn always_changing(source: &mut Source<'_>, runs: &[Run]) -> Result<Vec<i64>, Error> {
    let changed =
        runs.iter().map(|run| with_outcome(source, run, |it| it == Outcome::Changed)).collect::<Result<Vec<_>, _>>()?;
    let mut counts = BTreeMap::<i64, usize>::new();
    changed.iter().flatten().for_each(|state| *counts.entry(*state).or_default() += 1);
    counts.retain(|_, count| *count >= 2);
    for (run, changed) in runs.iter().zip(&changed) {
        if counts.keys().any(|state| !changed.contains(state)) {
            source
                .layout(run.layout)?
                .iter()
                .filter(|state| !changed.contains(state))
                .for_each(|state| _ = counts.remove(state));
        }
    }
    Ok(counts.into_keys().collect())
}

fn named(source: &mut Source<'_>, states: BTreeMap<i64, Vec<String>>) -> Result<Vec<Affected>, Error> {
    let mut all = Vec::new();
    for (state, minions) in states {
        let StateName { state, function, sls } = StateName::clone(&*source.name(state)?);
        all.push(Affected { state, function, sls, minions });
    }
    all.sort_by_cached_key(|it| (std::cmp::Reverse(it.minions.len()), it.name()));
    Ok(all)
}

fn behind(source: &Source<'_>, now: Now<'_>, by_commits: BTreeMap<i64, Vec<String>>) -> Result<Vec<Behind>, Error> {
    let mut all = Vec::<Behind>::new();
    for (commits, minions) in by_commits {
        for ran in source.reader.commits(commits)? {
            let is_newer = |now: &String| ran.commit.as_ref().is_some_and(|commit| commit != now);
            let Some(served) = now(&ran).filter(is_newer) else { continue };
            match all.iter_mut().find(|known| known.ran == ran) {
                Some(known) => known.minions.extend(minions.iter().cloned()),
                None => all.push(Behind { ran, served, minions: minions.clone() }),
            }
        }
    }
    for behind in &mut all {
        behind.minions.sort();
        behind.minions.dedup();
    }
    all.sort_by_key(|it| std::cmp::Reverse(it.minions.len()));
    Ok(all)
}
