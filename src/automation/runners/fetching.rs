//! Fetching several remotes at once, for the runners that update.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Context;
use crate::config::git::Remote;
use crate::services::Services;

/// For each remote, whether it changed. `None` is a failure, of which the caller is warned.
pub(super) fn update_all(context: &Context<'_>, remotes: &[&Remote]) -> Vec<Option<bool>> {
    fetch_all(context.services, remotes, |problem| context.warn(problem))
}

pub(super) fn fetch_all(services: &Services, remotes: &[&Remote], warn: impl Fn(String)) -> Vec<Option<bool>> {
    // A second fetch into one mirror would find nothing new, and say so.
    let first_of = |remote: &Remote| remotes.iter().position(|other| *other == remote);
    let outcomes: Vec<_> = remotes.iter().map(|_| OnceLock::new()).collect();
    let (mirrors, next) = (&services.mirrors, AtomicUsize::new(0));
    let fetch_some = || {
        let indices =
            std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&index| index < remotes.len());
        for index in indices.filter(|&index| first_of(remotes[index]) == Some(index)) {
            outcomes[index].get_or_init(|| mirrors.update(remotes[index]));
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..services.config.limits.git_fetches.min(remotes.len()) {
            // Without another thread, this one does it all.
            _ = std::thread::Builder::new().spawn_scoped(scope, fetch_some);
        }
        fetch_some();
    });
    outcomes.iter().filter_map(|outcome| outcome.get()?.clone().err()).for_each(warn);
    remotes.iter().map(|remote| outcomes[first_of(remote)?].get()?.clone().ok()).collect()
}
