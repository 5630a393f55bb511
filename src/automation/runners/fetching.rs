//! Fetching several remotes at once, for the runners that update.

use std::collections::BTreeSet;

use super::Context;
use crate::cluster::fetches::update_everywhere;
use crate::config::git::Remote;
use crate::remotes::pins::describe_pin;

/// For each remote, whether it changed. `None` is a failure, of which the caller is warned once.
pub(super) fn update_all(context: &Context<'_>, remotes: &[&Remote]) -> Vec<Option<bool>> {
    let (outcomes, elsewhere) = update_everywhere(context.master, remotes);
    for problem in elsewhere {
        context.warn(problem);
    }
    let pins = remotes.iter().flat_map(|remote| context.master.mirrors.rulings(remote).pins);
    for notice in BTreeSet::from_iter(pins.map(|pin| describe_pin(&pin))) {
        context.warn(notice);
    }
    let is_first = |index: usize| !remotes[..index].contains(&remotes[index]);
    let distinct = outcomes.iter().enumerate().filter(|(index, _)| is_first(*index));
    for problem in distinct.filter_map(|(_, outcome)| outcome.clone().err()) {
        context.warn(problem);
    }
    outcomes.into_iter().map(Result::ok).collect()
}
