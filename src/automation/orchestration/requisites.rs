//! Which steps a step depends on, and what their results mean for it.
//!
//! In Salt 3007: `salt.state.State.requisite_in`.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::steps::Step;
use crate::model::{Value, budget, glob};

/// In the order in which Salt runs what they name.
const KINDS: [Kind; 9] = [
    Kind { name: "require", base: Base::Require, needs_all: true },
    Kind { name: "require_any", base: Base::Require, needs_all: false },
    Kind { name: "watch", base: Base::Watch, needs_all: true },
    Kind { name: "watch_any", base: Base::Watch, needs_all: false },
    Kind { name: "onfail", base: Base::OnFail, needs_all: false },
    Kind { name: "onfail_any", base: Base::OnFail, needs_all: false },
    Kind { name: "onfail_all", base: Base::OnFail, needs_all: true },
    Kind { name: "onchanges", base: Base::OnChanges, needs_all: false },
    Kind { name: "onchanges_any", base: Base::OnChanges, needs_all: false },
];

/// A requisite's keyword, such as `require` or `onfail_any`.
#[derive(Clone, Copy)]
pub struct Kind {
    pub name: &'static str,
    base: Base,
    needs_all: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Base {
    Require,
    Watch,
    OnFail,
    OnChanges,
}

/// One list, such as `require`.
pub struct Requisite {
    pub kind: Kind,
    /// Such as `("salt", "database")`.
    pub references: Vec<(String, String)>,
    /// The places of the steps that they match.
    pub steps: Vec<usize>,
    /// The references that match none.
    pub lost: Vec<(String, String)>,
}

/// How a step has ended, as far as others care.
#[derive(Clone, Copy)]
pub struct Ending {
    pub result: Option<bool>,
    pub has_changes: bool,
    pub has_run: bool,
}

/// What a step does, given the results of the steps that it depends on.
pub enum Verdict {
    Run,
    /// A watched step has changes.
    React,
    Blocked,
    NothingFailed,
    NothingChanged,
}

impl Kind {
    pub fn all() -> [Kind; 9] {
        KINDS
    }

    pub fn named(name: &str) -> Option<Kind> {
        KINDS.into_iter().find(|kind| kind.name == name)
    }

    /// A step that cannot react only requires what it watches.
    pub fn name_for(self, step: &Step) -> String {
        self.name.replace("watch", if step.state.reacts() { "watch" } else { "require" })
    }
}

/// An entry of a list: a bare ID, or `module: name`.
pub fn reference(entry: Value<'_>) -> Option<(&str, Value<'_>)> {
    match entry.as_dict() {
        Some(pair) => pair.entry_at(0).and_then(|(key, name)| Some((key.as_str()?, name))),
        None => entry.as_str().map(|_| ("id", entry)),
    }
}

/// Finds the steps that each reference means. A file without steps can be required too.
pub fn resolve(steps: &mut [Step], files: &HashSet<String>) {
    // A file with a step for each minion has thousands, and most references are plain names.
    let mut by_name: HashMap<String, BTreeSet<usize>> = HashMap::new();
    for (place, step) in steps.iter().enumerate() {
        for name in [&step.id, &step.name] {
            by_name.entry(name.clone()).or_default().insert(place);
        }
    }
    for place in 0..steps.len() {
        let mut requisites = std::mem::take(&mut steps[place].requisites);
        for Requisite { references, steps: found, lost, .. } in &mut requisites {
            for (key, name) in references.iter() {
                let before = found.len();
                let fits = |&other: &usize| is_meant(&steps[other], key, name);
                match key == "sls" || glob::has_magic(name) {
                    true => found.extend((0..steps.len()).filter(fits)),
                    false => found.extend(by_name.get(name).into_iter().flatten().copied().filter(fits)),
                }
                budget::take((found.len() - before) * size_of::<usize>());
                if found.len() == before && !(key == "sls" && files.iter().any(|sls| glob::matches(name, sls))) {
                    lost.push((key.clone(), name.clone()));
                }
            }
        }
        steps[place].requisites = requisites;
    }
}

fn is_meant(step: &Step, key: &str, name: &str) -> bool {
    let matches = |text: &str| name == text || glob::matches(name, text);
    match key {
        "sls" => matches(&step.sls) || step.included_from.iter().any(|sls| sls == name),
        _ => (key == "id" || key == step.state.module()) && (matches(&step.id) || matches(&step.name)),
    }
}

/// All that the step depends on has ended.
pub fn judge(step: &Step, ending: impl Fn(usize) -> Ending) -> Verdict {
    let [mut is_blocked, mut is_watching, mut lacks_failure, mut wants_changes, mut has_changes] = [false; 5];
    for Requisite { kind, steps, .. } in step.requisites.iter().filter(|requisite| !requisite.steps.is_empty()) {
        let any = |test: &dyn Fn(Ending) -> bool| steps.iter().any(|&place| test(ending(place)));
        let has_failed = |ending: Ending| ending.result == Some(false);
        let has_changed = any(&|ending| ending.has_changes && !has_failed(ending));
        match kind.base {
            Base::Require | Base::Watch => {
                let is_excused = !kind.needs_all && any(&|ending| ending.has_run && !has_failed(ending));
                is_blocked |= any(&has_failed) && !is_excused;
                is_watching |= kind.base == Base::Watch && has_changed;
            }
            // What a test run would change may yet fail.
            Base::OnFail if kind.needs_all => lacks_failure |= any(&|ending| ending.result == Some(true)),
            Base::OnFail => {
                let has_failure = any(&|ending| ending.has_run && ending.result != Some(true));
                lacks_failure |= any(&|ending| ending.result == Some(true)) && !has_failure;
            }
            Base::OnChanges => (wants_changes, has_changes) = (true, has_changes || has_changed),
        }
    }
    match () {
        _ if is_blocked => Verdict::Blocked,
        _ if lacks_failure && !has_changes => Verdict::NothingFailed,
        _ if wants_changes && !has_changes => Verdict::NothingChanged,
        _ if is_watching && step.state.reacts() => Verdict::React,
        _ if lacks_failure => Verdict::NothingFailed,
        _ => Verdict::Run,
    }
}

/// The comment of a step with references that match nothing.
pub fn not_found(step: &Step) -> Option<String> {
    let lists = step.requisites.iter().filter(|requisite| !requisite.lost.is_empty()).map(|requisite| {
        let lines = requisite.lost.iter().map(|(key, name)| format!("{:23}{key}: {name}\n", ""));
        let kind = requisite.kind.name_for(step);
        format!("{:19}{kind}:\n{}", "", lines.collect::<String>())
    });
    let lists: String = lists.collect();
    (!lists.is_empty()).then(|| format!("The following requisites were not found:\n{lists}"))
}

/// What Salt 3008 refuses before the first step, in its words.
pub fn faults(steps: &[Step]) -> Vec<String> {
    let lost = |step: &Step| {
        let (kind, (key, name)) = step.requisites.iter().find_map(|list| Some((list.kind.name, list.lost.first()?)))?;
        Some(format!(
            "Referenced state does not exist for requisite [{kind}: ({key}: {name})] in state [{}] in SLS [{}]",
            step.name, step.sls
        ))
    };
    let label = |step: &Step| {
        let name = if step.name == step.id { String::new() } else { format!(", 'NAME': {:?}", Value::Str(&step.name)) };
        format!("{{'SLS': {:?}, 'ID': {:?}{name}}}", Value::Str(&step.sls), Value::Str(&step.id))
    };
    let mut links = Vec::new();
    for (place, step) in entangled(steps).map(|place| (place, &steps[place])) {
        for (kind, needed) in step.requisites.iter().flat_map(|list| list.steps.iter().map(|to| (list.kind, *to))) {
            if depends_on(steps, needed, place) {
                links.push(format!("({}, '{}', {})", label(&steps[needed]), kind.name, label(step)));
            }
        }
    }
    let cycles = (!links.is_empty()).then(|| format!("Recursive requisites were found: {}", links.join(", ")));
    steps.iter().filter_map(lost).chain(cycles).collect()
}

/// What earlier releases refuse before the first step: two IDs that name each other, with their modules.
pub fn mutual_faults(steps: &[Step]) -> Vec<String> {
    let names = |step: &Step, other: &Step| {
        let checked = step.requisites.iter().filter(|list| ["require", "watch", "onchanges"].contains(&list.kind.name));
        checked.flat_map(|list| &list.references).any(|(key, id)| key == other.state.module() && *id == other.id)
    };
    let mut faults = Vec::new();
    for (place, step) in steps.iter().enumerate() {
        let earlier = step.needed().filter(|&other| other <= place).map(|other| &steps[other]);
        faults.extend(earlier.filter(|other| names(step, other) && names(other, step)).map(|other| {
            format!("A recursive requisite was found, SLS \"{}\" ID \"{}\" ID \"{}\"", step.sls, step.id, other.id)
        }));
    }
    faults.dedup();
    faults
}

/// The steps that could never start: those in a cycle, and those that depend on one.
fn entangled(steps: &[Step]) -> impl Iterator<Item = usize> {
    let mut awaited: Vec<_> = steps.iter().map(|step| step.needed().count()).collect();
    let mut dependents = vec![Vec::new(); steps.len()];
    for (place, step) in steps.iter().enumerate() {
        for needed in step.needed() {
            dependents[needed].push(place);
        }
    }
    let mut ready: Vec<_> = (0..steps.len()).filter(|&place| awaited[place] == 0).collect();
    while let Some(place) = ready.pop() {
        for &dependent in &dependents[place] {
            awaited[dependent] -= 1;
            ready.extend((awaited[dependent] == 0).then_some(dependent));
        }
    }
    (0..steps.len()).filter(move |&place| awaited[place] > 0)
}

fn depends_on(steps: &[Step], start: usize, goal: usize) -> bool {
    let mut seen = HashSet::from([start]);
    let mut open = vec![start];
    while let Some(place) = open.pop().filter(|_| !seen.contains(&goal)) {
        budget::spend(1);
        open.extend(steps[place].needed().filter(|&next| seen.insert(next)));
    }
    seen.contains(&goal)
}
