//! Which remote or roots a proposed change stands in for.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Inspector;
use crate::config::git::PillarRemote;
use crate::config::roots::ANY_ENV;
use crate::model::RelPath;
use crate::model::text::shorten;
use crate::sls::Views;
use crate::sls::swap::{Replaced, Replacement, Swap};
use crate::source::Checkout;

/// What a command is to read in place of what is served. It is nothing if it has no `dir` and no `revision`.
#[derive(Clone, Copy, Default)]
pub struct Proposal<'p> {
    pub dir: Option<&'p Path>,
    /// Of the repository that `dir` is in, or else of the remote.
    pub revision: Option<&'p str>,
    /// The operator's name for what it stands in for.
    pub remote: Option<&'p str>,
}

/// A swap, with both of its sides in words.
pub struct NamedSwap {
    pub swap: Swap,
    pub served: String,
    pub proposed: String,
}

impl Inspector {
    /// Fetches the remote, if the proposal is one of its revisions.
    pub fn swap(&self, proposal: Proposal<'_>, served: &Views) -> Result<Option<NamedSwap>, String> {
        let config = &self.evaluator.config;
        let of_remote = |entry: &PillarRemote| {
            let view =
                served.iter().find(|(remote, _)| *remote == entry.remote).and_then(|(_, view)| view.as_ref().ok());
            let commit =
                view.and_then(|view| view.commit(&entry.branch)).map(|commit| format!(" at {}", commit.short()));
            let replaced = Replaced::Remote { url: entry.remote.url.clone(), branch: entry.branch.clone() };
            (replaced, format!("{} {}{}", entry.branch, entry.remote, commit.unwrap_or_default()))
        };
        let ((replaced, served), replacement, proposed) = match (proposal.dir, proposal.revision) {
            (None, None) => return Ok(None),
            (None, Some(revision)) => {
                let entry = self.remote(proposal.remote)?;
                let view = self.evaluator.mirrors.fetch_now(&entry.remote)?;
                let commit = view.revision(revision, entry.usual_reference());
                let commit = commit
                    .ok_or_else(|| format!("{} has no branch, tag or commit '{}'", entry.remote, shorten(revision)))?;
                (of_remote(entry), Replacement::Commit(view, commit), format!("{revision} at {}", commit.short()))
            }
            (Some(dir), revision) => {
                let checkout = Checkout::open(dir, &config.limits)?;
                let old = match self.folders(proposal.remote, dir)? {
                    Some((above, folders)) => (Replaced::Folders(folders), above.display().to_string()),
                    None => of_remote(self.remote(proposal.remote)?),
                };
                let (mut checkout, name) = match revision {
                    Some(revision) => {
                        let (checkout, commit) = checkout.at_revision(revision, config)?;
                        (checkout, format!("{revision} at {commit}"))
                    }
                    None => (checkout, dir.canonicalize().unwrap_or(dir.into()).display().to_string()),
                };
                checkout.hides_submodules = matches!(old.0, Replaced::Remote { .. });
                (old, Replacement::Directory(Arc::new(checkout)), name)
            }
        };
        Ok(Some(NamedSwap { swap: Swap { replaced, replacement }, served, proposed }))
    }

    /// A working copy without a top file gives no minion anything, so whatever is said of it would be empty. It may
    /// lack one only if it can lend its files to another tree, and has none in another place.
    pub(super) fn demand_top_file(&self, swap: &Swap) -> Result<(), String> {
        let config = &self.evaluator.config;
        let (Replacement::Directory(checkout), top) = (&swap.replacement, &config.pillar.state_top) else {
            return Ok(());
        };
        let folders = self.folders_in_checkout(swap, config.pillar.roots.all().map(PathBuf::as_path));
        let tops = Vec::from_iter(folders.iter().map(|folder| checkout.path().join(folder).join(top)));
        let is_mounted = self.replaced_entries(swap).any(|entry| entry.mountpoint.is_some());
        let Some(wanted) = tops.first().filter(|_| !is_mounted && !tops.iter().any(|top| top.is_file())) else {
            return Ok(());
        };
        let files = checkout.tree(Path::new("")).files().unwrap_or_default();
        let elsewhere = files.iter().map(RelPath::as_str).filter(|path| Path::new(path).ends_with(top));
        let may_lend = match &swap.replaced {
            _ if config.detached.is_some_and(|detached| detached.is_guess) => true,
            Replaced::Remote { .. } => config.pillar.git_entries().count() > self.replaced_entries(swap).count(),
            Replaced::Folders(_) => super::folders_read(config).count() > folders.len(),
        };
        let lack =
            format!("there is no top file {}, so no minion would get anything from this checkout", wanted.display());
        match elsewhere.min_by_key(|path| path.len()) {
            Some(other) => Err(format!("{lack}; it has {other}, so --dir may be at the wrong level")),
            None if may_lend => Ok(()),
            None => Err(lack),
        }
    }

    /// Where a working copy has the roots of the remote that it stands for, or else these directories of the master.
    pub(super) fn folders_in_checkout<'p>(
        &self,
        swap: &Swap,
        of_master: impl Iterator<Item = &'p Path>,
    ) -> BTreeSet<PathBuf> {
        let roots = self.replaced_entries(swap).map(|entry| entry.root.as_ref().map_or("", RelPath::as_str).into());
        let of_each_env = |path: &Path| {
            let above = swap.in_checkout(&super::above_env(path)).map(|(checkout, below)| checkout.path().join(below));
            let entries = above.filter(|_| super::above_env(path) != path).and_then(|above| above.read_dir().ok());
            let envs = entries.into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok());
            let paths = envs.chain(["base".into()]).map(|env| path.to_string_lossy().replace(ANY_ENV, &env));
            Vec::from_iter(paths.filter_map(|path| Some(swap.in_checkout(Path::new(&path))?.1)))
        };
        roots.chain(of_master.flat_map(of_each_env)).collect()
    }

    fn replaced_entries(&self, swap: &Swap) -> impl Iterator<Item = &PillarRemote> {
        self.evaluator.config.pillar.git_entries().filter(move |it| {
            matches!(&swap.replaced, Replaced::Remote { url, branch } if (&it.remote.url, &it.branch) == (url, branch))
        })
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

    /// The directory of the master that `dir` stands for, and the parts of it that `dir` has. That is the one that
    /// `chosen` names, or where there is no remote, the one whose top files `dir` has.
    fn folders(&self, chosen: Option<&str>, dir: &Path) -> Result<Option<(PathBuf, Folders)>, String> {
        let config = &self.evaluator.config;
        let for_base = |root: &PathBuf| PathBuf::from(root.to_string_lossy().replace(ANY_ENV, "base"));
        let mut roots = BTreeSet::from_iter(config.pillar.roots.all().map(for_base));
        let named = chosen.map(PathBuf::from).as_ref().map(for_base);
        let named = named.filter(|path| path.is_absolute() && roots.iter().any(|root| root.starts_with(path)));
        if let Some(folder) = named {
            return Ok(Some((folder.clone(), vec![(folder, PathBuf::new())])));
        }
        if config.pillar.git_entries().next().is_some() {
            return Ok(None);
        }
        if config.detached.is_none() && roots.iter().any(|root| root.is_dir()) {
            roots.retain(|root| root.is_dir());
        }
        let above = match (chosen, above_tops(&roots, dir, &config.pillar.state_top), roots.first()) {
            (None, Some(above), _) => above,
            (None, None, Some(only)) if roots.len() == 1 => only.clone(),
            (.., None) => return Err("the master has neither a git remote nor a directory in pillar_roots".into()),
            _ => {
                let choices: String = roots.iter().map(|root| format!("\n  --remote '{}'", root.display())).collect();
                return Err(format!("say which of pillar_roots the directory stands for; give one of{choices}"));
            }
        };
        if roots.contains(&above) {
            return Ok(Some((above.clone(), vec![(above, PathBuf::new())])));
        }
        // Such a directory, say /srv, may hold much that the repository knows nothing of.
        let own = dir.read_dir().map_err(|error| format!("cannot read {}: {error}", dir.display()))?;
        let folders = own.flatten().map(|entry| (above.join(entry.file_name()), entry.file_name().into())).collect();
        Ok(Some((above, folders)))
    }
}

type Folders = Vec<(PathBuf, PathBuf)>;

/// The outermost directory below which most of `roots` have their top file in `dir`, unless another fits as well.
fn above_tops(roots: &BTreeSet<PathBuf>, dir: &Path, top: &str) -> Option<PathBuf> {
    let tops_below = |above: &Path| {
        let below = roots.iter().filter_map(|root| root.strip_prefix(above).ok());
        below.filter(|below| dir.join(below).join(top).is_file()).count()
    };
    let candidates = BTreeSet::from_iter(roots.iter().flat_map(|root| root.ancestors()));
    let most = candidates.iter().map(|above| tops_below(above)).max().filter(|most| *most > 0)?;
    let best = Vec::from_iter(candidates.into_iter().filter(|above| tops_below(above) == most));
    best.iter().all(|other| other.starts_with(best[0])).then(|| best[0].to_owned())
}
