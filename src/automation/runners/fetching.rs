//! Fetching several remotes at once, for the runners that update.

use super::Context;
use crate::cluster::fetches::update_everywhere;
use crate::config::git::Remote;

/// For each remote, whether it changed. `None` is a failure, of which the caller is warned once.
pub(super) fn update_all(context: &Context<'_>, remotes: &[&Remote]) -> Vec<Option<bool>> {
    let (outcomes, elsewhere) = update_everywhere(context.master, remotes);
    for problem in elsewhere {
        context.warn(problem);
    }
    let is_first = |index: usize| !remotes[..index].contains(&remotes[index]);
    let distinct = outcomes.iter().enumerate().filter(|(index, _)| is_first(*index));
    for problem in distinct.filter_map(|(_, outcome)| outcome.clone().err()) {
        context.warn(problem);
    }
    outcomes.into_iter().map(Result::ok).collect()
}
