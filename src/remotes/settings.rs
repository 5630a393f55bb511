//! The branches and directories that the configuration names and its git remotes lack.

use crate::config::Config;
use crate::config::gitfs::GitfsRemote;
use crate::config::roots::ANY_ENV;
use crate::fileserver::gitfs::served_commit;
use crate::model::text::shorten;
use crate::source::git::{Commit, Mirrors, View};

/// A remote without a mirror is passed over.
pub fn missing_in_pillar_remotes(config: &Config, mirrors: &Mirrors) -> Vec<Missing> {
    let lacks = config.pillar.git_entries().filter_map(|entry| {
        let view = mirrors.view(&entry.remote).ok()?;
        let has_root = |commit| view.snapshot(commit, entry.root.as_ref()).map(drop);
        // With `__env__`, a remote may serve only other environments than `base`, unless its branch has been chosen.
        let base = (entry.base != "master" || view.commit(&entry.base).is_some()).then_some(&entry.base);
        let cause =
            match if entry.branch == ANY_ENV { entry.all_saltenvs.as_ref().or(base) } else { Some(&entry.branch) } {
                Some(reference) => entry.commit_in(|name| view.commit(name), reference).and_then(has_root).err()?,
                // Some environments may well do without the root, but not all.
                None if view.branches().chain(view.tags()).any(|(_, commit)| has_root(commit).is_ok()) => return None,
                None => has_root(view.branches().next()?.1).err()?,
            };
        Some(Missing {
            setting: format!("{} {} {:?}", entry.remote, entry.branch, (&entry.all_saltenvs, &entry.base, &entry.root)),
            cause,
        })
    });
    lacks.collect()
}

/// Salt serves no files for these, and says nothing.
pub fn missing_in_gitfs_remotes(config: &Config, mirrors: &Mirrors) -> Vec<Missing> {
    let fetched = config.gitfs.remotes.iter().filter_map(|entry| Some((entry, mirrors.view(&entry.remote).ok()?)));
    let causes = fetched.flat_map(|(entry, view)| lacks_of(entry, &view));
    causes.map(|cause| Missing { setting: cause.clone(), cause }).collect()
}

/// For git_pillar and for gitfs: whether any remote has files for `base`, or `None` if none is meant to.
pub fn base_is_served(config: &Config, mirrors: &Mirrors) -> [(&'static str, Option<bool>); 2] {
    let has =
        |view: &View, commit: Option<Commit>, root| commit.is_some_and(|commit| view.snapshot(commit, root).is_ok());
    let pillar = config.pillar.git_entries().filter(|entry| entry.branch == ANY_ENV).filter_map(|entry| {
        let view = mirrors.view(&entry.remote).ok()?;
        let commit = entry.commit_in(|name| view.commit(name), entry.all_saltenvs.as_ref().unwrap_or(&entry.base));
        Some(has(&view, commit.ok(), entry.root.as_ref()))
    });
    let files = config.gitfs.remotes.iter().filter(|entry| entry.exposes("base")).filter_map(|entry| {
        let view = mirrors.view(&entry.remote).ok()?;
        let commit = served_commit(entry, &view, entry.reference("base")?).ok().flatten();
        Some(has(&view, commit, entry.layout("base").root.as_ref()))
    });
    [("git_pillar", pillar.max()), ("gitfs", files.max())]
}

/// A setting that names something which its remote lacks.
pub struct Missing {
    /// The same under any configuration that has this setting, whatever the commit.
    pub setting: String,
    pub cause: String,
}

fn lacks_of(entry: &GitfsRemote, view: &View) -> Vec<String> {
    let remote = &entry.remote;
    let mut causes = Vec::new();
    let commit_for = |env: &str| served_commit(entry, view, entry.reference(env)?).ok().flatten();
    // A remote may serve only other environments than `base`, unless its branch has been chosen.
    let base = (entry.base != "master" || entry.all_saltenvs.is_some()).then_some("base");
    for env in base.into_iter().chain(entry.configured_envs()).filter(|env| entry.exposes(env)) {
        let reference = entry.reference(env).filter(|_| commit_for(env).is_none());
        causes.extend(reference.map(|name| format!("{remote} has no branch or tag '{}'", shorten(name))));
    }
    let of_refs = view.branches().chain(view.tags()).filter_map(|(name, _)| entry.env_of(name));
    let envs = ["base"].into_iter().chain(entry.configured_envs()).chain(of_refs).filter(|env| entry.exposes(env));
    let mut roots = std::collections::BTreeMap::new();
    for (root, commit) in envs.filter_map(|env| entry.layout(env).root.as_ref().zip(commit_for(env))) {
        let is_found = roots.entry(root.as_str()).or_insert(false);
        *is_found = *is_found || view.snapshot(commit, Some(root)).is_ok();
    }
    let missing = roots.into_iter().filter(|(_, is_found)| !is_found);
    causes.extend(missing.map(|(root, _)| format!("{remote} has no directory '{}' in any environment", shorten(root))));
    causes.dedup();
    causes
}
