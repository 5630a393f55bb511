//! Where minions differ from what is served: pending changes, states that never settle, and older commits.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::failures::{Grouping, faults_of};
use super::{Report, Source};
use crate::history::{Error, Outcome, Run, Served, StateName};
use crate::model::time::Time;

/// So many of a minion's latest real runs show whether a state changes on every run.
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
    let mut failed_tests = Grouping::default();
    for (id, number) in source.minions.clone() {
        let runs = source.reader.runs(number, false, source.from, RUNS)?;
        if let Some(test) = source.reader.runs(number, true, source.from, 1)?.pop() {
            let open = still_open(source, number, &test)?;
            let would_change = with_outcome(source, &test, |it| it == Outcome::Pending)?;
            would_change.intersection(&open).for_each(|state| note(&mut pending, *state, id));
            let mut faults = faults_of(source, &test)?;
            faults.retain(|((state, _), _)| open.contains(state));
            failed_tests.add(source, id, faults, None)?;
        }
        always_changing(source, &runs)?.into_iter().for_each(|state| note(&mut restless, state, id));
        if let Some(latest) = runs.first() {
            note(&mut by_commits, latest.commits, id);
        }
    }
    report.pending = Some(named(source, pending)?);
    report.failed_tests = Some(failed_tests.finish(source)?);
    report.always_changing = Some(named(source, restless)?);
    report.older_commits = Some(behind(source, now, by_commits)?);
    Ok(())
}

/// The states that failed in a test run or would change, and that no later real run has applied.
fn still_open(source: &mut Source<'_>, minion: i64, test: &Run) -> Result<BTreeSet<i64>, Error> {
    let mut open = with_outcome(source, test, |_| true)?;
    let has_compiled = is_compiled(source, test)?;
    // The latest run mostly leaves none.
    for most in [1, u32::MAX as usize] {
        if open.is_empty() {
            break;
        }
        let mut runs = source.reader.runs(minion, false, Time(test.time.0 + 1), most)?;
        runs.dedup_by(|one, other| {
            (one.layout, one.is_highstate, &one.notable) == (other.layout, other.is_highstate, &other.notable)
        });
        for later in runs {
            if !is_compiled(source, &later)? {
                continue;
            }
            let (layout, failed) = (source.layout(later.layout)?, with_outcome(source, &later, Outcome::is_failure)?);
            // The history does not know which SLS a run that did not compile was for.
            let replaces_test = !has_compiled && (later.is_highstate || !test.is_highstate);
            open.retain(|state| failed.contains(state) || !replaces_test && !layout.contains(state));
        }
    }
    Ok(open)
}

fn is_compiled(source: &mut Source<'_>, run: &Run) -> Result<bool, Error> {
    match *source.layout(run.layout)? {
        [only] => Ok(source.name(only)?.function.is_some()),
        _ => Ok(true),
    }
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
