//! Which branch a pin is meant for, and the pins and held commits as operators are told of them.

use std::collections::BTreeSet;

use crate::config::Config;
use crate::config::git::Remote;
use crate::model::text::shorten;
use crate::source::git::{Commit, Held, Mirrors, Pin};

/// A branch or tag that the configuration serves.
#[derive(Clone)]
pub struct Branch<'c> {
    pub remote: &'c Remote,
    pub reference: &'c str,
    /// It is the one of the environment `base`.
    is_base: bool,
}

/// Those that `chosen` means: a remote's name, its URL or a part of that, a branch, or `BRANCH URL`. `None` is all.
pub fn branches<'c>(config: &'c Config, chosen: Option<&str>) -> Result<Vec<Branch<'c>>, String> {
    let of_pillar = config.pillar.git_entries().map(|entry| {
        let reference = entry.usual_reference();
        Branch { remote: &entry.remote, reference, is_base: reference == entry.base }
    });
    let of_gitfs = config.gitfs.remotes.iter().flat_map(|entry| {
        let envs = ["base"].into_iter().chain(entry.configured_envs());
        envs.filter_map(|env| {
            Some(Branch { remote: &entry.remote, reference: entry.reference(env)?, is_base: env == "base" })
        })
    });
    let all: Vec<_> = of_pillar.chain(of_gitfs).collect();
    if all.is_empty() {
        return Err("neither ext_pillar nor gitfs_remotes has a git remote".into());
    }
    let Some(chosen) = chosen else { return Ok(all) };
    let is_named = |it: &Branch<'_>| {
        it.remote.is_called(chosen) || [it.reference, &it.remote.entry, &it.to_string()].contains(&chosen)
    };
    let has_part = |it: &Branch<'_>| it.remote.to_string().contains(chosen);
    let fits: &dyn Fn(&Branch<'_>) -> bool = if all.iter().any(is_named) { &is_named } else { &has_part };
    match Vec::from_iter(all.iter().filter(|it| fits(it)).cloned()) {
        found if found.is_empty() => Err(format!("no remote fits '{}'; give one of{}", shorten(chosen), choices(&all))),
        found => Ok(found),
    }
}

/// The one among `branches` that a revision is meant for, with its commit. `None` if no mirror has such a commit.
pub fn choose<'c>(
    mirrors: &Mirrors,
    branches: &[Branch<'c>],
    revision: &str,
) -> Result<Option<(Branch<'c>, Commit)>, String> {
    let with_commit =
        |it: &Branch<'c>| Some((it.clone(), mirrors.newest(it.remote).ok()?.revision(revision, it.reference)?));
    let mut found: Vec<_> = branches.iter().filter_map(with_commit).collect();
    let has_served = |(it, commit): &(Branch<'_>, Commit)| {
        let journal = mirrors.journal(it.remote);
        journal.iter().any(|line| line.reference == it.reference && line.commit == commit.to_string())
    };
    if found.iter().any(has_served) {
        found.retain(has_served);
    }
    let is_one_repository = found.iter().all(|(it, _)| it.remote.to_string() == found[0].0.remote.to_string());
    if is_one_repository && found.iter().any(|(it, _)| it.is_base) {
        found.retain(|(it, _)| it.is_base);
    }
    if found.iter().any(|(it, _)| it.to_string() != found[0].0.to_string()) {
        let all = Vec::from_iter(found.into_iter().map(|(it, _)| it));
        return Err(format!("several remotes have '{}'; give one of{}", shorten(revision), choices(&all)));
    }
    Ok(found.pop())
}

pub fn describe_pin(Pin { url, reference, commit, user, .. }: &Pin) -> String {
    format!("{reference} of {url} is pinned to {commit:.8} by {user}; `master git unpin` ends that")
}

/// With the errors, each on a line of its own.
pub fn describe_hold(url: &str, reference: &str, held: &Held) -> String {
    let change = held.commit.as_ref().map_or("the deletion".into(), |commit| format!("commit {commit:.8}"));
    let errors: String = held.errors.iter().map(|error| format!("\n{error}")).collect();
    format!(
        "{change} of {reference} in {url} is held back, since the pillar of {} of {} minions would fail \
         (saltern: hold_failing_pillar){errors}",
        held.failing, held.rendered
    )
}

impl std::fmt::Display for Branch<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} {}", self.reference, self.remote)
    }
}

fn choices(branches: &[Branch<'_>]) -> String {
    BTreeSet::from_iter(branches.iter().map(|it| format!("\n  --remote '{it}'"))).into_iter().collect()
}
