//! Judging each minion by its latest real run, and grouping the failures by state and cause.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::{Report, Source};
use crate::history::{BLOCKED, Error, Onset, Outcome, Run, Served, StateName};
use crate::model::time::Time;

/// Stands for the id in a comment that several minions have but for their ids.
const OWN_ID: &str = "<minion>";

/// One state that failed for one cause. A run that did not compile has no state, function or SLS.
#[derive(Serialize, Deserialize)]
pub struct Failure {
    pub state: Option<String>,
    pub function: Option<String>,
    pub sls: Option<String>,
    pub comment: String,
    pub minions: Vec<String>,
    /// The states that failed only because this one did.
    pub blocked: Vec<StateName>,
    pub since: Option<Since>,
}

/// The earliest run from which the state has failed ever since, on any of the minions.
#[derive(Serialize, Deserialize)]
pub struct Since {
    pub time: Time,
    /// Those that were new in that run, or all if there is no run before it.
    pub commits: Vec<Served>,
}

#[derive(Default)]
struct Group {
    minions: BTreeSet<String>,
    blocked: HashSet<i64>,
    onset: Option<Onset>,
}

/// A failed state of one run, by the ids of its name and its comment.
type Fault = (i64, i64);

/// The failures of one run.
pub(super) type Faults = Vec<(Fault, Outcome)>;

/// For each cause in one run, the states that it has blocked.
type Causes = BTreeMap<Fault, Vec<i64>>;

/// Takes one run of each minion.
#[derive(Default)]
pub(super) struct Grouping {
    groups: BTreeMap<Fault, Group>,
    /// Neighbours mostly fail alike.
    last: (Faults, Causes),
}

impl Failure {
    pub fn name(&self) -> StateName {
        StateName { state: self.state.clone(), function: self.function.clone(), sls: self.sls.clone() }
    }
}

impl Group {
    fn merge(&mut self, other: Group) {
        self.minions.extend(other.minions);
        self.blocked.extend(other.blocked);
        self.onset = self.onset.take().into_iter().chain(other.onset).min_by_key(|onset| onset.time);
    }
}

pub(super) fn add(source: &mut Source<'_>, report: &mut Report) -> Result<(), Error> {
    let mut grouping = Grouping::default();
    for (id, number) in source.minions.clone() {
        let Some(run) = source.reader.runs(number, false, source.from, 1)?.pop() else { continue };
        let faults = faults_of(source, &run)?;
        if faults.is_empty() { &mut report.ok } else { &mut report.failed }.push(id.into());
        grouping.add(source, id, faults, Some(number))?;
    }
    report.failures = grouping.finish(source)?;
    Ok(())
}

impl Grouping {
    /// Without the minion's `number` in the history, it does not look for when the failures began.
    pub fn add(&mut self, source: &mut Source<'_>, id: &str, faults: Faults, number: Option<i64>) -> Result<(), Error> {
        if faults.is_empty() {
            return Ok(());
        }
        if faults != self.last.0 {
            let causes = causes(source, &faults)?;
            self.last = (faults, causes);
        }
        for (fault, blocked) in &self.last.1 {
            let onset = number.map(|number| source.reader.onset(number, fault.0)).transpose()?.flatten();
            let group = self.groups.entry(*fault).or_default();
            group.blocked.extend(blocked);
            group.merge(Group { minions: [id.into()].into(), onset, ..Group::default() });
        }
        Ok(())
    }

    pub fn finish(self, source: &mut Source<'_>) -> Result<Vec<Failure>, Error> {
        let mut failures = Vec::new();
        for (state, comment, group) in merged(source, self.groups)? {
            let StateName { state, function, sls } = StateName::clone(&*source.name(state)?);
            let mut blocked = Vec::new();
            for state in group.blocked {
                blocked.push(StateName::clone(&*source.name(state)?));
            }
            blocked.sort();
            let since = group.onset.map(|onset| since(source, &onset)).transpose()?;
            let minions = Vec::from_iter(group.minions);
            failures.push(Failure { state, function, sls, comment, minions, blocked, since });
        }
        failures.sort_by_cached_key(|failure| (std::cmp::Reverse(failure.minions.len()), failure.name()));
        Ok(failures)
    }
}

pub(super) fn faults_of(source: &mut Source<'_>, run: &Run) -> Result<Faults, Error> {
    let failed = Vec::from_iter(run.notable.iter().filter(|it| it.outcome.is_failure()));
    if failed.is_empty() {
        return Ok(Vec::new());
    }
    let layout = source.layout(run.layout)?;
    Ok(failed.iter().filter_map(|it| Some(((*layout.get(it.place as usize)?, it.comment), it.outcome))).collect())
}

/// Salt names a blocked state's failed requisites as `SLS.ID`. One whose cause is not found stands for itself.
fn causes(source: &mut Source<'_>, faults: &[(Fault, Outcome)]) -> Result<Causes, Error> {
    let mut by_name = HashMap::<String, Vec<usize>>::default();
    for (place, ((state, _), _)) in faults.iter().enumerate() {
        let name = source.name(*state)?;
        let [sls, id] = [&name.sls, &name.state].map(|part| part.as_deref().unwrap_or_default());
        by_name.entry(format!("{sls}.{id}")).or_default().push(place);
    }
    let mut blocks = vec![Vec::new(); faults.len()];
    for (place, ((_, comment), _)) in faults.iter().enumerate().filter(|(_, (_, outcome))| *outcome == Outcome::Blocked)
    {
        let comment = source.reader.comment(*comment)?;
        let list = comment.strip_prefix(BLOCKED).unwrap_or_default();
        for requisite in list.split(", ").chain([list]).filter_map(|name| by_name.get(name)).flatten() {
            blocks[*requisite].push(place);
        }
    }
    let mut causes = Causes::new();
    let mut explained = HashSet::default();
    let own_faults = (0..faults.len()).filter(|place| faults[*place].1 == Outcome::Failed);
    for cause in own_faults.chain((0..faults.len()).filter(|place| faults[*place].1 == Outcome::Blocked)) {
        if explained.contains(&cause) {
            continue;
        }
        let mut reached = HashSet::from_iter([cause]);
        let mut next = vec![cause];
        while let Some(place) = next.pop() {
            next.extend(blocks[place].iter().filter(|other| reached.insert(**other)));
        }
        causes
            .entry(faults[cause].0)
            .or_default()
            .extend(reached.iter().filter(|it| **it != cause).map(|it| faults[*it].0.0));
        explained.extend(reached);
    }
    Ok(causes)
}

/// Joins the groups of single minions whose comments differ only in their ids.
fn merged(source: &Source<'_>, groups: BTreeMap<Fault, Group>) -> Result<Vec<(i64, String, Group)>, Error> {
    let mut merged = BTreeMap::<(i64, String), (String, Group)>::new();
    for ((state, comment), group) in groups {
        let comment = source.reader.comment(comment)?;
        let pattern = match group.minions.first().filter(|_| group.minions.len() == 1) {
            Some(id) => comment.replace(id, OWN_ID),
            None => comment.clone(),
        };
        let (shown, all) = merged.entry((state, pattern.clone())).or_insert((comment, Group::default()));
        if !all.minions.is_empty() {
            *shown = pattern;
        }
        all.merge(group);
    }
    Ok(merged.into_iter().map(|((state, _), (comment, group))| (state, comment, group)).collect())
}

fn since(source: &Source<'_>, onset: &Onset) -> Result<Since, Error> {
    let before = onset.commits_before.map(|id| source.reader.commits(id)).transpose()?.unwrap_or_default();
    let mut commits = source.reader.commits(onset.commits)?;
    commits.retain(|served| served.commit.is_some() && !before.contains(served));
    Ok(Since { time: onset.time, commits })
}
