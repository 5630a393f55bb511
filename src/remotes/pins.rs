//! Which branch a pin is meant for, and the pins and held commits as operators are told of them.

use std::collections::BTreeSet;

use crate::config::Config;
use crate::config::git::Remote;
use crate::config::roots::ANY_ENV;
use crate::model::text::shorten;
use crate::source::git::{Commit, Held, Mirrors, Pin};

const MOST_CHOICES: usize = 20;

/// A branch or tag that the configuration serves.
#[derive(Clone)]
pub struct Branch<'c> {
    pub remote: &'c Remote,
    pub reference: &'c str,
    /// The operator has named it, in place of the one in the configuration.
    pub is_given: bool,
    /// The remote's other branches are served too, as environments.
    has_others: bool,
}

/// Those that `chosen` means: a remote's name, its URL or a part of that, a branch, or `BRANCH URL`. `None` is all.
pub fn branches<'c>(config: &'c Config, chosen: Option<&str>) -> Result<Vec<Branch<'c>>, String> {
    let of_pillar = config.pillar.git_entries().map(|entry| {
        let reference = entry.usual_reference();
        let has_others = entry.branch == ANY_ENV && entry.all_saltenvs.is_none();
        Branch { remote: &entry.remote, reference, is_given: false, has_others }
    });
    let of_gitfs = config.gitfs.remotes.iter().flat_map(|entry| {
        let envs = ["base"].into_iter().chain(entry.configured_envs());
        envs.filter_map(|env| {
            let reference = entry.reference(env)?;
            Some(Branch { remote: &entry.remote, reference, is_given: false, has_others: entry.all_saltenvs.is_none() })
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
    let narrowed = |it: &Branch<'c>| {
        let is_singled_out = chosen == it.reference || chosen == it.to_string();
        Branch { has_others: it.has_others && !is_singled_out, ..it.clone() }
    };
    match Vec::from_iter(all.iter().filter(|it| fits(it)).map(narrowed)) {
        found if found.is_empty() => Err(format!("no remote fits '{}'; give one of{}", shorten(chosen), choices(&all))),
        found => Ok(found),
    }
}

/// What ties a commit to a branch. The strongest is last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tie {
    None,
    Ancestor,
    Served,
    Named,
}

/// A remote, one of its branches or tags, and a commit to serve as that.
pub type Choice<'c> = (&'c Remote, String, Commit);

/// The branch that a revision is meant for, with its commit. `None` if no mirror has such a commit. It is an error
/// if nothing ties the commit to a branch, or as much to one as to another.
pub fn choose<'c>(mirrors: &Mirrors, branches: &[Branch<'c>], revision: &str) -> Result<Option<Choice<'c>>, String> {
    let mut found = Vec::new();
    for it in branches {
        let Ok(newest) = mirrors.newest(it.remote) else { continue };
        let Some(commit) = newest.revision(revision, it.reference) else { continue };
        let is_given = it.is_given;
        let (journal, id) = (mirrors.journal(it.remote), commit.to_string());
        let is_head = revision.split(['~', '^']).next() == Some("HEAD");
        let named = if is_given || is_head { Some(it.reference) } else { newest.name_in(revision) };
        let others = newest.branches().map(|(name, _)| name).filter(|_| it.has_others && !is_given);
        for name in others.chain([it.reference]) {
            let tie = match () {
                () if named == Some(name) => Tie::Named,
                () if journal.iter().any(|line| line.reference == name && line.commit == id) => Tie::Served,
                () if newest.leads_to(name, commit) => Tie::Ancestor,
                () => Tie::None,
            };
            found.push((tie, it, name.to_owned(), commit));
        }
    }
    let Some(strongest) = found.iter().map(|(tie, ..)| *tie).max() else { return Ok(None) };
    found.retain(|(tie, ..)| *tie == strongest);
    // Two spellings of one URL are one choice.
    for place in (1..found.len()).rev() {
        let (_, it, name, _) = &found[place];
        if found[..place].iter().any(|(_, other, own, _)| own == name && other.remote.is_respelled(&it.remote.url)) {
            found.remove(place);
        }
    }
    let urls = BTreeSet::from_iter(found.iter().map(|(_, it, ..)| it.remote.to_string()));
    let options = BTreeSet::from_iter(found.iter().map(|(_, it, name, _)| match urls.len() {
        1 => format!("\n  --branch '{name}'"),
        _ => format!("\n  --remote '{}' --branch '{name}'", it.remote),
    }));
    let (shown, listed) = (shorten(revision), String::from_iter(options.iter().take(MOST_CHOICES).cloned()));
    match found.pop() {
        _ if strongest == Tie::None => Err(format!(
            "'{shown}' is of no branch that is served, so nothing was changed; to serve it anyway, give one of{listed}"
        )),
        Some((_, it, name, commit)) if options.len() == 1 => Ok(Some((it.remote, name, commit))),
        _ => Err(format!("several branches have '{shown}', so nothing was changed; give one of{listed}")),
    }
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
