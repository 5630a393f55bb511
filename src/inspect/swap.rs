//! Which remote or root a proposed change stands in for.

use std::path::{Path, PathBuf};

use super::Inspector;
use crate::config::git::PillarRemote;
use crate::config::roots::ANY_ENV;
use crate::model::text::shorten;
use crate::sls::{Replaced, Replacement, Views};

/// The change that `pillar diff` is asked about.
pub enum Proposal {
    /// A branch, a tag or a commit.
    Reference(String),
    WorkingCopy(PathBuf),
}

/// A served source, and what is rendered in its place.
pub struct Swap {
    pub replaced: Replaced,
    pub replacement: Replacement,
    /// Both sides in words.
    pub names: [String; 2],
}

impl Inspector {
    /// Fetches the remote, if the proposal is a reference. `chosen` is the operator's `--remote`.
    pub(super) fn swap(&self, proposal: &Proposal, chosen: Option<&str>, served: &Views) -> Result<Swap, String> {
        let old_side = |entry: &PillarRemote| {
            let view =
                served.iter().find(|(remote, _)| *remote == entry.remote).and_then(|(_, view)| view.as_ref().ok());
            let commit =
                view.and_then(|view| view.commit(&entry.branch)).map(|commit| format!(" at {}", commit.short()));
            let replaced = Replaced::Remote { url: entry.remote.url.clone(), branch: entry.branch.clone() };
            (replaced, format!("{} {}{}", entry.branch, entry.remote, commit.unwrap_or_default()))
        };
        match proposal {
            Proposal::Reference(reference) => {
                let entry = self.remote(chosen)?;
                let view = self.evaluator.mirrors.fetch_now(&entry.remote)?;
                let commit = view.revision(reference);
                let commit = commit
                    .ok_or_else(|| format!("{} has no branch, tag or commit '{}'", entry.remote, shorten(reference)))?;
                let (replaced, old) = old_side(entry);
                let names = [old, format!("{reference} at {}", commit.short())];
                Ok(Swap { replaced, replacement: Replacement::Commit(view, commit), names })
            }
            Proposal::WorkingCopy(path) => {
                let path = path.canonicalize().map_err(|error| format!("cannot use {}: {error}", path.display()))?;
                if !path.is_dir() {
                    return Err(format!("{} is not a directory", path.display()));
                }
                let (replaced, old) = match self.root(chosen)? {
                    Some(root) => (Replaced::Root(root.to_owned()), root.display().to_string()),
                    None => old_side(self.remote(chosen)?),
                };
                Ok(Swap {
                    replaced,
                    names: [old, path.display().to_string()],
                    replacement: Replacement::Directory(path),
                })
            }
        }
    }

    fn remote(&self, chosen: Option<&str>) -> Result<&PillarRemote, String> {
        let all: Vec<_> = self.evaluator.config.pillar.git_entries().collect();
        if all.is_empty() {
            return Err("ext_pillar has no git remote; --dir compares a directory with one of pillar_roots".into());
        }
        let full_name = |entry: &PillarRemote| format!("{} {}", entry.branch, entry.remote);
        let names = |entry: &PillarRemote| {
            [
                entry.remote.name.clone().unwrap_or_default(),
                entry.remote.url.clone(),
                entry.branch.clone(),
                full_name(entry),
            ]
        };
        let those =
            |fits: &dyn Fn(&PillarRemote) -> bool| all.iter().copied().filter(|entry| fits(entry)).collect::<Vec<_>>();
        let mut found = those(&|entry| chosen.is_none_or(|chosen| names(entry).iter().any(|name| name == chosen)));
        if found.is_empty() {
            found = those(&|entry| chosen.is_some_and(|part| entry.remote.to_string().contains(part)));
        }
        // Of one repository's branches, the base is the one that changes are usually meant for.
        let is_base = |entry: &&PillarRemote| entry.branch == entry.base || entry.branch == ANY_ENV;
        if found.iter().all(|entry| entry.remote.url == found[0].remote.url) && found.iter().any(is_base) {
            found.retain(is_base);
        }
        match found.first() {
            Some(first) if found.iter().all(|entry| full_name(entry) == full_name(first)) => Ok(first),
            first => {
                let problem = if first.is_some() { "several remotes fit" } else { "no remote fits" };
                let choices: String = all.iter().map(|entry| format!("\n  --remote '{}'", full_name(entry))).collect();
                Err(format!("{problem}; give one of{choices}"))
            }
        }
    }

    /// The root that `chosen` names by its path, or where there is no remote, the only one.
    fn root(&self, chosen: Option<&str>) -> Result<Option<&Path>, String> {
        let options = &self.evaluator.config.pillar;
        let mut roots: Vec<_> = options.roots.all().map(PathBuf::as_path).collect();
        roots.sort();
        roots.dedup();
        let named = roots.iter().copied().find(|root| chosen.is_some_and(|chosen| Path::new(chosen) == *root));
        if named.is_some() || options.git_entries().next().is_some() {
            return Ok(named);
        }
        if roots.iter().any(|root| root.is_dir()) {
            roots.retain(|root| root.is_dir());
        }
        match roots[..] {
            [only] if chosen.is_none() => Ok(Some(only)),
            _ => {
                let choices: String = roots.iter().map(|root| format!("\n  --remote '{}'", root.display())).collect();
                Err(format!("say which of pillar_roots the directory stands for; give one of{choices}"))
            }
        }
    }
}
