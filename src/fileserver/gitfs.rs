//! Salt's `gitfs` backend: which commit of which remote supplies a file, and what each list holds.
//!
//! In Salt 3007: `salt.utils.gitfs.GitFS`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::Listing;
use super::lists::{Lists, Sorted, Unsorted};
use crate::config::Config;
use crate::config::git::Remote;
use crate::config::gitfs::{GitfsRemote, RefType, is_hex};
use crate::model::{RelPath, SaltEnv};
use crate::source::Witnesses;
use crate::source::git::{Blob, Commit, Export, Item, Mirrors, View};
use crate::util::cache::Cache;

/// The `gitfs` backend, with its caches.
pub struct Gitfs {
    config: Arc<Config>,
    mirrors: Arc<Mirrors>,
    started: Instant,
    required: Vec<Remote>,
    optional: Vec<Remote>,
    /// That of the mirrors when `found` and `envs` were last emptied. It is in their keys too, for work under way.
    generation: AtomicU64,
    found: Cache<Option<GitFile>>,
    envs: Cache<Arc<[String]>>,
    /// By content, so they outlast commits elsewhere. In a list of links, each path has a zero byte and its target.
    lists: Lists,
}

/// A file in one commit of one remote.
#[derive(Clone)]
pub struct GitFile {
    pub export: Arc<Export>,
    pub blob: Blob,
}

/// What one remote adds to an environment.
pub struct Mount<'c> {
    pub export: Arc<Export>,
    pub mountpoint: Option<&'c RelPath>,
}

/// Each remote's refs at one moment, or why it has none. An optional remote without any is left out.
pub struct Remotes<'c>(Vec<(&'c GitfsRemote, Result<Arc<View>, String>)>);

impl Gitfs {
    pub fn new(config: Arc<Config>, mirrors: Arc<Mirrors>) -> Self {
        let share = config.limits.gitfs_cache_bytes / 8;
        let (optional, required) =
            config.gitfs.remotes.iter().map(|entry| entry.remote.clone()).partition(|remote| remote.optional);
        Gitfs {
            started: Instant::now(),
            required,
            optional,
            generation: mirrors.generation().into(),
            found: Cache::new("gitfs_files", 3 * share),
            lists: Lists::new("gitfs_lists", 4 * share, config.cachedir.clone()),
            envs: Cache::new("gitfs_envs", share),
            config,
            mirrors,
        }
    }

    /// Waits, for a bounded time, for remotes that have no mirror. An optional one is awaited only after a start.
    pub async fn ready(&self) {
        let end = self.started + self.config.limits.git_first_fetch_seconds;
        let optional = tokio::time::timeout_at(end.into(), self.mirrors.first_fetch_of(&self.optional));
        _ = tokio::join!(optional, self.mirrors.first_fetch_of(&self.required));
    }

    pub fn clear(&self) {
        self.found.clear();
        self.lists.clear();
        self.envs.clear();
    }

    /// Sorted.
    pub fn envs(&self) -> Result<Arc<[String]>, String> {
        self.envs.get_or_make(&self.key(&[]), || {
            let envs = self.remotes().envs()?;
            let bytes = envs.iter().map(|env| env.len() + 2 * size_of::<String>()).sum();
            Ok((envs, bytes))
        })
    }

    /// What [`Gitfs::find`] gave since the last new commit.
    pub fn recall(&self, env: &SaltEnv, path: &RelPath) -> Option<Option<GitFile>> {
        self.found.get(&self.key(&[env.as_str(), path.as_str()]))
    }

    pub fn find(&self, env: &SaltEnv, path: &RelPath) -> Result<Option<GitFile>, String> {
        const FILE_BYTES: usize = 256;
        let search = || {
            let remotes = self.remotes();
            let env = env.as_str();
            for (entry, view) in &remotes.0 {
                if let Some(inner) = below(entry.layout(env).mountpoint.as_ref(), path)
                    && let Some(Mount { export, .. }) = remotes.mount(entry, view, env)?
                    && let Some(blob) = export.find(&inner)?
                {
                    return Ok((Some(GitFile { export, blob }), FILE_BYTES));
                }
            }
            Ok((None, 0))
        };
        self.found.get_or_make(&self.key(&[env.as_str(), path.as_str()]), search)
    }

    /// One list for each remote that has a part in `env`.
    pub(super) fn lists(&self, listing: Listing, env: &SaltEnv, prefix: &str) -> Result<Vec<Sorted>, String> {
        if listing == Listing::EmptyDirs {
            // Git has none.
            return Ok(Vec::new());
        }
        self.remotes().mounts(env.as_str()).map(|mount| self.list_of(&mount?, listing, prefix)).collect()
    }

    /// As in Salt, an environment that only a fallback serves has none, and of two remotes the later one counts.
    pub fn symlinks(&self, env: &SaltEnv, prefix: &str) -> Result<BTreeMap<String, String>, String> {
        let mut links = BTreeMap::new();
        if self.remotes().know(env.as_str())? {
            for list in self.lists(Listing::Links, env, prefix)? {
                let pairs = list.paths().filter_map(|link| link.split_once('\0'));
                links.extend(pairs.map(|(path, target)| (path.to_owned(), target.to_owned())));
            }
        }
        Ok(links)
    }

    fn list_of(&self, mount: &Mount<'_>, listing: Listing, prefix: &str) -> Result<Sorted, String> {
        let Some(content) = mount.export.content_id()? else { return Ok(Sorted::join(Vec::new())) };
        let mountpoint = mount.mountpoint.map_or("", RelPath::as_str);
        let key = [&[listing as u8], &content[..], mountpoint.as_bytes(), b"\0", prefix.as_bytes()].concat();
        self.lists.get_or_make(&key, |found| mount.list(listing, prefix, found).map(|()| Witnesses::default()))
    }

    fn remotes(&self) -> Remotes<'_> {
        Remotes::new(&self.config, &self.mirrors)
    }

    fn key(&self, parts: &[&str]) -> Vec<u8> {
        let generation = self.mirrors.generation();
        if self.generation.fetch_max(generation, Relaxed) < generation {
            self.found.clear();
            self.envs.clear();
        }
        [&generation.to_le_bytes(), parts.join("\0").as_bytes()].concat()
    }
}

/// A repository that was lost and made anew must not pass for one whose files were all deleted.
pub fn refuse_empty(remote: &Remote, view: &View) -> Result<(), String> {
    let advice = "push one, or list it in saltern: optional_remotes";
    view.branches()
        .chain(view.tags())
        .next()
        .map(drop)
        .ok_or_else(|| format!("{remote} has no branch or tag; {advice}"))
}

impl Mount<'_> {
    /// Adds those of its paths that start with `prefix`.
    fn list(&self, listing: Listing, prefix: &str, found: &mut Unsorted) -> Result<(), String> {
        let start = self.mountpoint.map(|mountpoint| format!("{mountpoint}/")).unwrap_or_default();
        let inner_prefix = match prefix.strip_prefix(&start) {
            Some(rest) => rest,
            None if start.starts_with(prefix) => "",
            None => return Ok(()),
        };
        let exists = self.export.walk(inner_prefix, |path, item| match (listing, item) {
            (Listing::Files, Item::File | Item::Link { .. }) | (Listing::Dirs, Item::Folder) => {
                found.add(&[&start, path].concat());
            }
            (Listing::Links, Item::Link { target }) => found.add(&format!("{start}{path}\0{target}")),
            _ => {}
        })?;
        if let Some(mountpoint) = self.mountpoint.map(RelPath::as_str)
            && exists
            && listing == Listing::Dirs
            && mountpoint.starts_with(prefix)
        {
            found.add(mountpoint);
        }
        Ok(())
    }
}

impl<'c> Remotes<'c> {
    pub fn new(config: &'c Config, mirrors: &Mirrors) -> Self {
        let usable = |remote: &Remote| mirrors.view(remote).and_then(|view| refuse_empty(remote, &view).map(|()| view));
        let views = config.gitfs.remotes.iter().map(|entry| (entry, usable(&entry.remote)));
        Remotes(views.filter(|(entry, view)| view.is_ok() || !entry.remote.optional).collect())
    }

    /// In order, with an error in the place of each remote that may have a part in `env` but has no mirror.
    pub fn mounts(&self, env: &str) -> impl Iterator<Item = Result<Mount<'c>, String>> {
        self.0.iter().filter_map(move |(entry, view)| self.mount(entry, view, env).transpose())
    }

    fn mount(
        &self,
        entry: &'c GitfsRemote,
        view: &Result<Arc<View>, String>,
        env: &str,
    ) -> Result<Option<Mount<'c>>, String> {
        let Some(reference) = entry.reference(env).filter(|_| entry.exposes(env)) else { return Ok(None) };
        let view = view.as_ref()?;
        let Some(commit) = served_commit(entry, view, reference)? else { return Ok(None) };
        let layout = entry.layout(env);
        let export = Arc::new(view.export(commit, layout.root.as_ref()));
        let mount = Mount { export, mountpoint: layout.mountpoint.as_ref() };
        Ok((entry.fallback.is_some() || self.know(env)?).then_some(mount))
    }

    /// Whether `env` could be a commit, or is among [`Remotes::envs`].
    fn know(&self, env: &str) -> Result<bool, String> {
        let exposing = || self.0.iter().filter(|(entry, _)| entry.exposes(env));
        let has = |entry: &GitfsRemote, view: &View| {
            let exists = |name: &str| {
                entry.ref_types.contains(&RefType::Branch) && view.branch(name).is_some()
                    || entry.ref_types.contains(&RefType::Tag) && view.tag(name).is_some()
            };
            entry.configured_envs().any(|configured| configured == env)
                || [env, &entry.base].into_iter().any(|name| entry.env_of(name) == Some(env) && exists(name))
        };
        if is_hex(env) || exposing().any(|(entry, view)| view.as_ref().is_ok_and(|view| has(entry, view))) {
            return Ok(true);
        }
        exposing().find_map(|(_, view)| view.clone().err()).map_or(Ok(false), Err)
    }

    fn envs(&self) -> Result<Arc<[String]>, String> {
        let mut envs = BTreeSet::new();
        for (entry, view) in &self.0 {
            let view = view.as_ref()?;
            let branches = view.branches().filter(|_| entry.ref_types.contains(&RefType::Branch));
            let tags = view.tags().filter(|_| entry.ref_types.contains(&RefType::Tag));
            let of_refs = branches.chain(tags).filter_map(|(name, _)| entry.env_of(name));
            envs.extend(of_refs.chain(entry.configured_envs()).filter(|env| entry.exposes(env)));
        }
        Ok(envs.into_iter().map(str::to_owned).collect())
    }
}

/// Where Salt keeps its copies of an environment's files. Replies and templates name it, but it does not exist.
pub fn place(config: &Config, env: &str) -> String {
    format!("{}/gitfs/refs/{env}", config.cachedir.display())
}

/// The commit of `reference`, or else of the fallback.
pub fn served_commit(entry: &GitfsRemote, view: &View, reference: &str) -> Result<Option<Commit>, String> {
    let mut names = [Some(reference), entry.fallback.as_deref()].into_iter().flatten();
    names.find_map(|name| commit_of(entry, view, name).transpose()).transpose()
}

pub fn commit_of(entry: &GitfsRemote, view: &View, name: &str) -> Result<Option<Commit>, String> {
    let look_up = |kind: &RefType| match kind {
        RefType::Branch => view.branch(name).map(Ok),
        RefType::Tag => view.tag(name).map(Ok),
        RefType::Sha => view.commit_with_id(name).transpose(),
    };
    entry.ref_types.iter().find_map(look_up).transpose()
}

fn below(mountpoint: Option<&RelPath>, path: &RelPath) -> Option<RelPath> {
    let Some(mountpoint) = mountpoint else { return Some(path.clone()) };
    RelPath::new(path.as_str().strip_prefix(mountpoint.as_str())?.strip_prefix('/')?).ok()
}
