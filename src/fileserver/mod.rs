//! The file server: Salt's replies to a minion's questions about the state tree.
//!
//! In Salt 3007: `salt.fileserver.Fileserver`.

mod content;
mod download;
pub mod foreign;
pub mod gitfs;
mod lists;
pub mod minionfs;
pub mod root_watch;
mod roots;
mod spool;
#[cfg(test)]
mod tests;
mod upload;

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock, Weak};

pub use self::download::Asker;

pub use self::content::Turns;
use self::content::{Contents, Found, Source, Version};
use self::foreign::ForeignBackends;
use self::gitfs::Gitfs;
use self::lists::Sorted;
use self::minionfs::Minionfs;
use self::root_watch::RootWatch;
use self::roots::Roots;
use crate::config::Config;
use crate::config::backends::Backend;
use crate::model::pack::{Map, Pack, Verbatim, array_header};
use crate::model::{Arena, Fields, NameError, Packed, RelPath, SaltEnv};
use crate::source::git::Mirrors;
use crate::store::disk;
use crate::util::cache::Cache;

/// For a file that changes while it is read.
const ATTEMPTS: usize = 3;

/// What `_master_opts` gives beside `file_roots`: the first three always, the rest unless `env_only`.
const STATE_OPTIONS: [&str; 15] = [
    "top_file_merging_strategy",
    "env_order",
    "default_top",
    "renderer",
    "failhard",
    "state_top",
    "state_top_saltenv",
    "nodegroups",
    "state_auto_order",
    "state_events",
    "state_aggregate",
    "jinja_env",
    "jinja_sls_env",
    "jinja_lstrip_blocks",
    "jinja_trim_blocks",
];

/// The file server's commands, as a minion sends them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    Envs,
    FileList,
    DirList,
    EmptyDirs,
    SymlinkList,
    Hash,
    HashAndStat,
    Find,
    Serve,
    MasterOpts,
}

/// The file server, over the backends of one configuration.
pub struct Files {
    config: Arc<Config>,
    roots: Roots,
    gitfs: Gitfs,
    minionfs: Minionfs,
    /// Set by whoever runs them, who also holds this.
    pub foreign: OnceLock<Weak<dyn ForeignBackends>>,
    contents: Arc<Contents>,
    /// The version that each download began with.
    downloads: Arc<Cache<Version>>,
    state_options: Vec<(&'static str, Vec<u8>)>,
}

/// What came of a request that was not to take long.
pub enum Brief {
    Reply(Vec<u8>),
    /// A large file has to be hashed or copied first, or Python asked, which [`Files::answer`] does.
    Long(Turns),
}

#[derive(Clone, Copy, PartialEq)]
enum Listing {
    Files,
    Dirs,
    EmptyDirs,
    Links,
}

/// Whether an answer may wait for the disk.
#[derive(Clone, Copy, PartialEq)]
enum IoMode {
    NonBlocking,
    /// It may, but not go through the whole of a large file.
    Brief,
    Blocking,
}

#[derive(Debug, thiserror::Error)]
enum FileError {
    #[error("it cannot be answered at once")]
    WouldWait,
    #[error("it needs the whole of a large file")]
    Long(Turns),
    #[error("{0} changed while it was being sent")]
    Changed(String),
    #[error(transparent)]
    Disk(#[from] disk::Error),
    #[error("{0}")]
    Failed(String),
}

struct Wanted {
    env: SaltEnv,
    path: RelPath,
    /// Only the root of this number may supply it.
    index: Option<usize>,
}

impl Query {
    const NAMES: [(&str, Query); 10] = [
        ("_file_envs", Query::Envs),
        ("_file_list", Query::FileList),
        ("_dir_list", Query::DirList),
        ("_file_list_emptydirs", Query::EmptyDirs),
        ("_symlink_list", Query::SymlinkList),
        ("_file_hash", Query::Hash),
        ("_file_hash_and_stat", Query::HashAndStat),
        ("_file_find", Query::Find),
        ("_serve_file", Query::Serve),
        ("_master_opts", Query::MasterOpts),
    ];

    pub fn named(cmd: &str) -> Option<Query> {
        Query::NAMES.iter().find(|(name, _)| *name == cmd).map(|(_, query)| *query)
    }

    pub fn name(self) -> &'static str {
        Query::NAMES.iter().find(|(_, query)| *query == self).map_or("", |(name, _)| name)
    }
}

impl Files {
    pub fn new(config: Arc<Config>, mirrors: Arc<Mirrors>, watch: Arc<RootWatch>) -> Self {
        let downloads = Cache::new("file_download", config.limits.file_download_cache_bytes);
        Files::sharing(Arc::new(Contents::new(config.clone())), Arc::new(downloads), config, mirrors, watch)
    }

    /// Downloads that are under way go on.
    pub fn successor(&self, config: Arc<Config>, mirrors: Arc<Mirrors>) -> Self {
        Files::sharing(self.contents.clone(), self.downloads.clone(), config, mirrors, self.roots.watch.clone())
    }

    fn sharing(
        contents: Arc<Contents>,
        downloads: Arc<Cache<Version>>,
        config: Arc<Config>,
        mirrors: Arc<Mirrors>,
        watch: Arc<RootWatch>,
    ) -> Self {
        let opts = config.opts();
        Files {
            state_options: STATE_OPTIONS.map(|name| (name, opts.get(name).packed())).into(),
            roots: Roots::new(config.clone(), watch),
            gitfs: Gitfs::new(config.clone(), mirrors),
            minionfs: Minionfs(config.clone()),
            foreign: OnceLock::new(),
            contents,
            downloads,
            config,
        }
    }

    /// Waits, for a bounded time, until each gitfs remote has a mirror or has failed.
    pub async fn ready(&self) {
        self.gitfs.ready().await;
    }

    /// The reply, if it is short and what is in memory gives it. Never blocks and never logs.
    pub fn answer_at_once(&self, query: Query, load: &Fields<'_>, asker: Asker<'_>) -> Option<Vec<u8>> {
        self.reply(query, load, asker, IoMode::NonBlocking).ok()
    }

    /// Blocks on the disk. An error must make the minion raise: it takes any ordinary reply for the whole truth,
    /// and deletes what a list lacks.
    pub fn answer(&self, query: Query, load: &Fields<'_>, asker: Asker<'_>) -> Result<Vec<u8>, String> {
        self.steady_reply(query, load, asker, IoMode::Blocking).map_err(|halt| halt.to_string())
    }

    /// Like [`Files::answer`], but it leaves large files alone.
    pub fn answer_briefly(&self, query: Query, load: &Fields<'_>, asker: Asker<'_>) -> Result<Brief, String> {
        match self.steady_reply(query, load, asker, IoMode::Brief) {
            Ok(reply) => Ok(Brief::Reply(reply)),
            Err(FileError::Long(turns)) => Ok(Brief::Long(turns)),
            Err(halt) => Err(halt.to_string()),
        }
    }

    /// `backends` is Salt's `backend` argument: those to ask, or each with a `-` those to leave out. Empty means all.
    pub fn envs(&self, backends: &[String]) -> Result<Vec<String>, String> {
        let mut envs = Vec::new();
        for backend in self.backends(backends) {
            match backend {
                Backend::Roots => envs.extend(self.config.file_roots.envs().map(str::to_owned)),
                Backend::Gitfs => envs.extend_from_slice(&self.gitfs.envs()?),
                Backend::Minionfs => envs.push(self.config.minionfs.env.clone()),
                Backend::Python(name) => envs.extend(self.foreign_envs(&name)?),
            }
        }
        envs.sort();
        envs.dedup();
        Ok(envs)
    }

    pub fn file_list(&self, saltenv: &str, backends: &[String]) -> Result<Vec<String>, String> {
        self.list(Listing::Files, saltenv, "", backends).map(owned)
    }

    /// The files whose paths start with `prefix`.
    pub fn files_below(&self, saltenv: &str, prefix: &str) -> Result<Vec<String>, String> {
        self.list(Listing::Files, saltenv, prefix, &[]).map(owned)
    }

    /// The whole of a file that a list has shown.
    pub fn read(&self, saltenv: &str, path: &str) -> Result<Vec<u8>, String> {
        let wanted = SaltEnv::new(saltenv).and_then(|env| Ok(Wanted { env, path: RelPath::new(path)?, index: None }));
        let found = self.find(&wanted.map_err(|error| error.to_string())?, IoMode::Blocking);
        let found = found.map_err(|error| error.to_string())?.ok_or_else(|| format!("salt://{path} is gone"))?;
        let mut content = Vec::new();
        found.copy(&mut content).map_err(|error| error.to_string())?;
        Ok(content)
    }

    pub fn dir_list(&self, saltenv: &str, backends: &[String]) -> Result<Vec<String>, String> {
        self.list(Listing::Dirs, saltenv, "", backends).map(owned)
    }

    pub fn empty_dir_list(&self, saltenv: &str, backends: &[String]) -> Result<Vec<String>, String> {
        self.list(Listing::EmptyDirs, saltenv, "", backends).map(owned)
    }

    /// Each link's target. As in Salt, only the last backend is asked.
    pub fn symlink_list(&self, saltenv: &str, backends: &[String]) -> Result<BTreeMap<String, String>, String> {
        self.symlinks(saltenv, "", backends)
    }

    /// A download under way goes on, unless its file has changed since it began.
    pub fn clear_caches(&self) {
        self.roots.clear();
        self.gitfs.clear();
        self.contents.clear();
    }

    /// Names that `fileserver_backend` lacks are passed over, as in Salt.
    pub fn backends(&self, names: &[String]) -> Vec<Backend> {
        let configured = &self.config.fileserver_backend;
        match names.iter().map(|name| name.strip_prefix('-').map(Backend::named)).collect::<Option<Vec<_>>>() {
            Some(left_out) => configured.iter().filter(|one| !left_out.contains(one)).cloned().collect(),
            None => names.iter().map(|name| Backend::named(name)).filter(|one| configured.contains(one)).collect(),
        }
    }

    /// Tries again if the file changes while it is read.
    fn steady_reply(
        &self,
        query: Query,
        load: &Fields<'_>,
        asker: Asker<'_>,
        io_mode: IoMode,
    ) -> Result<Vec<u8>, FileError> {
        let attempt = || self.reply(query, load, asker, io_mode);
        let early = std::iter::repeat_with(attempt)
            .take(ATTEMPTS - 1)
            .find(|reply| !matches!(reply, Err(FileError::Changed(_))));
        early.unwrap_or_else(attempt)
    }

    fn reply(&self, query: Query, load: &Fields<'_>, asker: Asker<'_>, io_mode: IoMode) -> Result<Vec<u8>, FileError> {
        let find = |env| Wanted::read(load, env, io_mode)?.map_or(Ok(None), |wanted| self.find(&wanted, io_mode));
        let is_of_one_file = matches!(query, Query::Hash | Query::HashAndStat | Query::Find | Query::Serve);
        if !is_of_one_file && self.config.python_backends().next().is_some() {
            io_mode.may_take_long()?;
        }
        let env = || io_mode.may_wait().map(|()| saltenv(load).unwrap_or_default());
        let list = |listing| Ok(self.list(listing, &env()?, prefix(load), &[])?.into_packed());
        let envs = || -> Result<_, FileError> {
            if !self.config.gitfs.remotes.is_empty() {
                io_mode.may_wait()?;
            }
            Ok(self.envs(&[])?)
        };
        match query {
            Query::Envs => Ok(envs()?.packed()),
            Query::FileList => list(Listing::Files),
            Query::DirList => list(Listing::Dirs),
            Query::EmptyDirs => list(Listing::EmptyDirs),
            Query::SymlinkList => {
                let links = self.symlinks(&env()?, prefix(load), &[])?;
                Ok(links.iter().fold(Map::new(), |map, (path, target)| map.with(path, target)).finish())
            }
            Query::Hash => self.hash(find(saltenv(load))?.as_ref(), io_mode),
            Query::HashAndStat => {
                let found = find(saltenv(load))?;
                let stat = found.as_ref().map(Stat).packed();
                Ok([Verbatim(&self.hash(found.as_ref(), io_mode)?), Verbatim(&stat)].packed())
            }
            Query::Find => Ok(match find(saltenv(load).or_else(|| Some("base".into())))? {
                Some(found) => {
                    let place = Map::new().with("path", &found.location).with("rel", &found.path);
                    place.with("stat", Stat(&found)).with("back", &found.backend)
                }
                None => Map::new().with("path", "").with("rel", ""),
            }
            .finish()),
            Query::Serve => self.serve(load, asker, io_mode),
            Query::MasterOpts => Ok(self.master_opts(load, &envs()?)),
        }
    }

    fn list(&self, listing: Listing, env: &str, prefix: &str, backends: &[String]) -> Result<Sorted, String> {
        let mut lists = Vec::new();
        if let Some(env) = listed_env(env) {
            for backend in self.backends(backends) {
                lists.extend(match backend {
                    Backend::Roots => self.roots.lists(listing, &env, prefix)?,
                    Backend::Gitfs => self.gitfs.lists(listing, &env, prefix)?,
                    Backend::Minionfs if env.as_str() != self.config.minionfs.env => Vec::new(),
                    Backend::Minionfs => vec![self.minionfs.list(listing, prefix)?],
                    Backend::Python(name) => vec![self.foreign_list(&name, listing, &env, prefix)?],
                });
            }
        }
        Ok(Sorted::join(lists))
    }

    fn symlinks(&self, env: &str, prefix: &str, backends: &[String]) -> Result<BTreeMap<String, String>, String> {
        let last = self.backends(backends).into_iter().rfind(|backend| *backend != Backend::Minionfs);
        match listed_env(env).zip(last) {
            Some((env, Backend::Roots)) => self.roots.symlinks(&env, prefix),
            Some((env, Backend::Gitfs)) => self.gitfs.symlinks(&env, prefix),
            Some((env, Backend::Python(name))) => self.foreign_links(&name, &env, prefix),
            Some((_, Backend::Minionfs)) | None => Ok(BTreeMap::new()),
        }
    }

    /// The file of the first backend that has it.
    fn find(&self, wanted: &Wanted, io_mode: IoMode) -> Result<Option<Found>, FileError> {
        let in_backend = |backend: &Backend| match backend {
            Backend::Roots => self.roots.find(wanted, io_mode),
            Backend::Gitfs => self.find_in_git(wanted, io_mode),
            Backend::Minionfs if wanted.env.as_str() != self.config.minionfs.env => Ok(None),
            Backend::Minionfs => io_mode.may_wait().and_then(|()| Ok(self.minionfs.find(&wanted.path)?)),
            Backend::Python(name) => {
                io_mode.may_take_long().and_then(|()| Ok(self.foreign_file(name, &wanted.env, &wanted.path)?))
            }
        };
        self.config.fileserver_backend.iter().find_map(|backend| in_backend(backend).transpose()).transpose()
    }

    fn find_in_git(&self, Wanted { env, path, .. }: &Wanted, io_mode: IoMode) -> Result<Option<Found>, FileError> {
        let file = match io_mode {
            IoMode::NonBlocking => self.gitfs.recall(env, path).ok_or(FileError::WouldWait)?,
            IoMode::Brief | IoMode::Blocking => self.gitfs.find(env, path)?,
        };
        let location = || format!("{}/{path}", gitfs::place(&self.config, env.as_str()));
        Ok(file.map(|file| Found::new(path, location(), "gitfs", Source::Git(file))))
    }

    fn hash(&self, found: Option<&Found>, io_mode: IoMode) -> Result<Vec<u8>, FileError> {
        let Some(found) = found else { return Ok("".packed()) };
        let digest = self.contents.digest(found, io_mode)?;
        Ok(Map::new().with("hash_type", self.config.hash_type).with("hsum", &*digest).finish())
    }

    fn master_opts(&self, load: &Fields<'_>, envs: &[String]) -> Vec<u8> {
        let envs = envs.iter().fold(Map::new(), |map, env| map.with(env, Packed::EMPTY_ARRAY));
        let options = self.state_options.iter().take(if load.flag("env_only") { 3 } else { STATE_OPTIONS.len() });
        options.fold(Map::new().with("file_roots", envs), |map, (name, value)| map.with(name, Verbatim(value))).finish()
    }
}

impl IoMode {
    fn may_wait(self) -> Result<(), FileError> {
        if self == IoMode::NonBlocking { Err(FileError::WouldWait) } else { Ok(()) }
    }

    fn may_take_long(self) -> Result<(), FileError> {
        self.may_wait()?;
        if self == IoMode::Brief { Err(FileError::Long(Turns::default())) } else { Ok(()) }
    }
}

impl From<String> for FileError {
    fn from(problem: String) -> Self {
        FileError::Failed(problem)
    }
}

impl Wanted {
    /// The path may end in `?saltenv=ENV&index=ROOT`, unless it starts with `|`.
    fn read(load: &Fields<'_>, env: Option<String>, io_mode: IoMode) -> Result<Option<Wanted>, FileError> {
        let (Some(text), Some(env)) = (load.str("path"), env) else { return Ok(None) };
        let mut parts = text.split('?');
        let (path, query) = match text.starts_with('|') {
            true => (text.trim_start_matches('|'), ""),
            false => (parts.next().unwrap_or_default(), parts.next().unwrap_or_default()),
        };
        let argument = |name: &str| query.rsplit('&').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let index = argument("index").map(|index| index.parse().unwrap_or(usize::MAX));
        // Minions ask after `salt://` and `salt://.` in earnest, so those are not worth a warning.
        if ["", ".", "./"].contains(&path) {
            return Ok(None);
        }
        let env = SaltEnv::new(argument("saltenv").unwrap_or(&env));
        let wanted = env.and_then(|env| Ok(Wanted { env, path: RelPath::new(path)?, index }));
        if wanted.is_err() {
            io_mode.may_wait()?;
        }
        Ok(valid(wanted))
    }
}

/// The ten numbers of Python's `os.stat`. From git there is only the first.
struct Stat<'a>(&'a Found);

impl Pack for Stat<'_> {
    fn pack(&self, out: &mut Vec<u8>) {
        if let Some(given) = &self.0.stat {
            return given.get().pack(out);
        }
        let file = match &self.0.source {
            Source::Disk(_, metadata) => metadata,
            Source::Git(file) => return [if file.blob.is_executable { 0o100_755_u64 } else { 0o100_644 }].pack(out),
        };
        let mode = file.mode().into();
        let user = file.uid().into();
        let group = file.gid().into();
        array_header(out, 10);
        for field in [mode, file.ino(), file.dev(), file.nlink(), user, group, file.size()].iter() {
            field.pack(out);
        }
        for time in [file.atime(), file.mtime(), file.ctime()].iter() {
            time.pack(out);
        }
    }
}

/// `saltenv=2024` on a command line arrives as a number, which Salt turns back into text.
fn saltenv(load: &Fields<'_>) -> Option<String> {
    let env = load.raw("saltenv").filter(|env| !env.is_map() && !env.is_array())?;
    match env.bytes() {
        Some(_) => env.str().map(str::to_owned),
        None => Some(env.to_value(&Arena::default()).to_string()),
    }
}

/// A request for a list may name none.
fn listed_env(name: &str) -> Option<SaltEnv> {
    if name.is_empty() { None } else { valid(SaltEnv::new(name)) }
}

fn prefix<'a>(load: &Fields<'a>) -> &'a str {
    load.str("prefix").unwrap_or_default().trim_matches('/')
}

/// Salt answers a bad name as it does an unknown one.
fn valid<T>(name: Result<T, NameError>) -> Option<T> {
    name.inspect_err(|error| tracing::warn!("refused a file request: {error}")).ok()
}

fn owned(list: Sorted) -> Vec<String> {
    list.paths().map(str::to_owned).collect()
}
