//! Salt's `gitfs` backend: which commit of which remote supplies a file, and what each list holds.
//!
//! In Salt 3007: `salt.utils.gitfs.GitFS`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::{Listing, Paths, weight};
use crate::config::Config;
use crate::config::git::Remote;
use crate::config::gitfs::{GitfsRemote, RefType, is_hex};
use crate::model::{RelPath, SaltEnv};
use crate::source::git::{Blob, Commit, Export, Item, Mirrors, View};
use crate::util::cache::Cache;

/// The `gitfs` backend, with its caches.
pub struct Gitfs {
    config: Arc<Config>,
    mirrors: Arc<Mirrors>,
    started: Instant,
    required: Vec<Remote>,
    optional: Vec<Remote>,
    /// That of the mirrors when the caches were last emptied. It is in their keys too, for work that was under way.
    generation: AtomicU64,
    found: Cache<Option<GitFile>>,
    lists: Cache<Paths>,
    links: Cache<Arc<BTreeMap<String, String>>>,
    envs: Cache<Paths>,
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
            found: Cache::new("gitfs_files", 2 * share),
            lists: Cache::new("gitfs_lists", 4 * share),
            links: Cache::new("gitfs_links", share),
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
        self.links.clear();
        self.envs.clear();
    }

    /// Sorted.
    pub fn envs(&self) -> Result<Paths, String> {
        self.envs.get_or_make(&self.key(&[]), || {
            let envs = self.remotes().envs()?;
            Ok((envs.clone(), weight(envs.iter())))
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

    /// Sorted. Git has no empty directories.
    pub(super) fn list(&self, listing: Listing, env: &SaltEnv) -> Result<Paths, String> {
        let wants_folders = match listing {
            Listing::Files => false,
            Listing::Dirs => true,
            Listing::EmptyDirs => return Ok(Paths::default()),
        };
        self.lists.get_or_make(&self.key(&[env.as_str(), if wants_folders { "dirs" } else { "files" }]), || {
            let mut paths = Vec::new();
            for mount in self.remotes().mounts(env.as_str()) {
                let mount = mount?;
                let exists = mount.export.walk(|path, item| {
                    paths.extend((matches!(item, Item::Folder) == wants_folders).then(|| mount.outer(path)));
                })?;
                paths.extend(mount.mountpoint.filter(|_| exists && wants_folders).map(RelPath::to_string));
            }
            Ok(super::sorted(paths))
        })
    }

    /// As in Salt, an environment that only a fallback serves has none, and of two remotes the later one counts.
    pub fn symlinks(&self, env: &SaltEnv) -> Result<Arc<BTreeMap<String, String>>, String> {
        self.links.get_or_make(&self.key(&[env.as_str()]), || {
            let remotes = self.remotes();
            let mut links = BTreeMap::new();
            let is_known = remotes.know(env.as_str())?;
            for mount in remotes.mounts(env.as_str()).filter(|_| is_known) {
                let mount = mount?;
                mount.export.walk(|path, item| {
                    if let Item::Link { target } = item {
                        links.insert(mount.outer(path), target.to_owned());
                    }
                })?;
            }
            let bytes = weight(links.keys().chain(links.values()));
            Ok((Arc::new(links), bytes))
        })
    }

    fn remotes(&self) -> Remotes<'_> {
        Remotes::new(&self.config, &self.mirrors)
    }

    fn key(&self, parts: &[&str]) -> Vec<u8> {
        let generation = self.mirrors.generation();
        if self.generation.fetch_max(generation, Relaxed) < generation {
            self.clear();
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
    fn outer(&self, path: &str) -> String {
        self.mountpoint.map_or_else(|| path.to_owned(), |mountpoint| format!("{mountpoint}/{path}"))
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

    fn envs(&self) -> Result<Paths, String> {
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

fn commit_of(entry: &GitfsRemote, view: &View, name: &str) -> Result<Option<Commit>, String> {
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
