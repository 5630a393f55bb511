//! The order in which steps take their turns.
//!
//! In Salt 3007: `salt.state.State.order_chunks`.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::requisites::Kind;
use super::steps::Step;
use crate::model::Value;

/// How far `order: last` lies behind the rest.
const LAST: f64 = 1_000_000.0;
/// The kinds of requisite, from the one that pulls a step forward least.
const PULLS: [&str; 9] = [
    "onfail",
    "onfail_any",
    "onfail_all",
    "require",
    "require_any",
    "onchanges",
    "onchanges_any",
    "watch",
    "watch_any",
];

/// A step's `order`, and its place among `names`.
pub type Wish<'a> = (Option<Value<'a>>, usize);

/// A step's `order` as numbers, by which the steps are sorted.
#[derive(Clone, Copy)]
pub struct Rank {
    /// With a negative number as it is written.
    written: f64,
    own: f64,
}

/// Steps without a number come after those with one, and negative numbers count back from `last`.
pub fn ranks(wishes: &[Wish<'_>]) -> Vec<Rank> {
    let highest = wishes.iter().filter_map(|(order, _)| order.and_then(Value::as_int)).max();
    let unnumbered = highest.filter(|&highest| highest > 0).map_or(1.0, |highest| highest as f64 + 100.0);
    let rank = |&(order, place): &Wish<'_>| {
        let written = match order.and_then(Value::as_str) {
            Some("first") => 0.0,
            Some("last") => unnumbered + LAST,
            _ => order.and_then(Value::as_float).unwrap_or(unnumbered),
        };
        let own = if written < 0.0 { unnumbered + LAST + written } else { written };
        Rank { written, own: own + place as f64 / 10_000.0 }
    };
    wishes.iter().map(rank).collect()
}

/// Up to Salt 3007. A step runs what it depends on when its own turn comes.
pub fn by_rank(steps: Vec<Step>, ranks: &[Rank]) -> Vec<Step> {
    let turns = turns(&steps, |place| [ranks[place].own; 2]);
    rearranged(steps, &turns)
}

/// From Salt 3008. Of the steps whose requisites have had their turn, the lowest goes next, and a step counts as low
/// as those that depend on it directly. The requisites are resolved, and have no cycle.
pub fn by_graph(steps: Vec<Step>, ranks: &[Rank]) -> Vec<Step> {
    let mut dependents = vec![Vec::new(); steps.len()];
    let mut awaited = vec![0; steps.len()];
    let mut lowest: Vec<_> = ranks.iter().map(|rank| (0, rank.own)).collect();
    for (place, step) in steps.iter().enumerate() {
        for list in &step.requisites {
            let pull = pull(list.kind, step);
            for &needed in &list.steps {
                dependents[needed].push(place);
                awaited[place] += 1;
                if pull >= lowest[needed].0 {
                    lowest[needed] = (pull, lowest[needed].1.min(ranks[place].written));
                }
            }
        }
    }
    let precedence = turns(&steps, |place| [lowest[place].1, ranks[place].own]);
    let entry = |place: usize| Reverse((precedence[place], place));
    let mut ready: BinaryHeap<_> = (0..steps.len()).filter(|&place| awaited[place] == 0).map(entry).collect();
    let mut turns = vec![0; steps.len()];
    for turn in 0.. {
        let Some(Reverse((_, place))) = ready.pop() else { break };
        turns[place] = turn;
        for &dependent in &dependents[place] {
            awaited[dependent] -= 1;
            ready.extend((awaited[dependent] == 0).then(|| entry(dependent)));
        }
    }
    rearranged(steps, &turns)
}

fn pull(kind: Kind, step: &Step) -> usize {
    let name = kind.name_for(step);
    PULLS.iter().position(|other| *other == name).unwrap_or_default()
}

/// Each step's position when they are sorted by `key`, and then by name.
fn turns(steps: &[Step], key: impl Fn(usize) -> [f64; 2]) -> Vec<usize> {
    let label = |step: &Step| [step.state.module(), &step.name, step.state.function()].concat();
    let mut keyed: Vec<_> = steps.iter().enumerate().map(|(place, step)| (key(place), label(step), place)).collect();
    keyed.sort_by(|a, b| a.0[0].total_cmp(&b.0[0]).then(a.0[1].total_cmp(&b.0[1])).then_with(|| a.1.cmp(&b.1)));
    let mut turns = vec![0; steps.len()];
    for (turn, (.., place)) in keyed.into_iter().enumerate() {
        turns[place] = turn;
    }
    turns
}

fn rearranged(mut steps: Vec<Step>, turns: &[usize]) -> Vec<Step> {
    let lists = steps.iter_mut().flat_map(|step| &mut step.requisites);
    for place in lists.flat_map(|list| &mut list.steps) {
        *place = turns[*place];
    }
    let mut numbered: Vec<_> = turns.iter().zip(steps).collect();
    numbered.sort_by_key(|(turn, _)| **turn);
    numbered.into_iter().map(|(_, step)| step).collect()
}
