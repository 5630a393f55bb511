//! Bare mirrors of git remotes, and the poller that keeps them fresh. `docs/git.md` has the layout on disk.

mod attributes;
mod export;
mod fetch;
mod folder;
mod journal;
mod known_hosts;
mod local;
mod mirror;
mod objects;
mod packs;
mod poller;
mod refs;
mod repack;
mod ruling_mirrors;
mod rulings;
mod salt_cache;
mod store;
mod tree;
mod working_copy;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;

pub use self::export::{Blob, Export, Item};
pub use self::journal::Served;
pub use self::refs::{Commit, View, without_remote};
pub use self::rulings::{Held, Pin, Ruling, RulingFiles, Rulings, Verdict};
pub(super) use self::working_copy::check_out;

use self::folder::Folder;
use self::mirror::{Mirror, Shared, in_background};
use self::objects::Caches;
use self::poller::Poller;
use self::ruling_mirrors::Use;
use self::salt_cache::SaltCache;
use crate::config::git::Remote;
use crate::config::{Config, Limits};
use crate::util::metrics::LIMIT_HITS;

/// How soon a cache that one of Salt's tools has just made is filled.
const SALT_CACHE_PERIOD: Duration = Duration::from_secs(1);

/// The mirrors of all remotes of one configuration.
pub struct Mirrors {
    home: PathBuf,
    mirrors: Vec<Arc<Mirror>>,
    /// How often each mirror is fetched.
    intervals: Vec<Duration>,
    /// For each mirror.
    uses: Vec<Use>,
    ruling_files: RulingFiles,
    salt_caches: Vec<SaltCache>,
    shared: Arc<Shared>,
    fetches: usize,
    first_fetch_wait: Duration,
}

/// What is served of a remote, and how its last fetch went.
#[derive(Default)]
pub struct RemoteStatus {
    pub view: Option<Arc<View>>,
    pub last_success: Option<SystemTime>,
    pub last_attempt: Option<SystemTime>,
    /// Why the last attempt failed, if it did.
    pub last_error: Option<String>,
}

impl Mirrors {
    /// Reads what was last served. Writes nothing and reaches no remote.
    pub fn new(config: &Config) -> Result<Mirrors, String> {
        Ok(Mirrors::of(&config.cachedir, &config.git_remotes(), &config.limits)?.used_by(config))
    }

    fn used_by(self, config: &Config) -> Mirrors {
        let uses = self.mirrors.iter().map(|mirror| Use::of(&mirror.remote, config)).collect();
        Mirrors { uses, salt_caches: SaltCache::all(config), ..self }
    }

    pub(super) fn of(cachedir: &Path, remotes: &[Remote], limits: &Limits) -> Result<Mirrors, String> {
        let shared = Arc::new(Shared {
            caches: Arc::new(Caches::new(limits)),
            time_limit: limits.git_fetch_seconds,
            news: Notify::new(),
            generation: AtomicU64::new(0),
            repacking: parking_lot::Mutex::default(),
            ruling: parking_lot::Mutex::default(),
        });
        Mirrors::open(cachedir, shared, remotes, limits)
    }

    /// For a changed configuration. A remote that stays keeps its mirror, so what is served never goes back.
    pub fn successor(&self, config: &Config) -> Result<Mirrors, String> {
        let mut next = Mirrors::open(&config.cachedir, self.shared.clone(), &config.git_remotes(), &config.limits)?;
        for mirror in &mut next.mirrors {
            if let Some(known) = self.mirror(&mirror.remote).ok().filter(|known| known.folder.0 == mirror.folder.0) {
                *mirror = known.clone();
            }
        }
        Ok(next.used_by(config))
    }

    fn open(cachedir: &Path, shared: Arc<Shared>, remotes: &[Remote], limits: &Limits) -> Result<Mirrors, String> {
        let home = cachedir.join(folder::HOME);
        if !remotes.is_empty() {
            fetch::configure_libgit2(cachedir, limits)
                .map_err(|error| format!("cannot set up libgit2: {}", error.message()))?;
        }
        let mut mirrors = Vec::<Arc<Mirror>>::new();
        let mut intervals = Vec::new();
        for remote in remotes {
            if mirrors.iter().all(|mirror| mirror.remote != *remote) {
                let asked = remotes.iter().filter(|other| *other == remote).map(|other| other.interval);
                intervals.push(asked.fold(remote.interval, Duration::min));
                let is_namesake = |other: &Remote| {
                    other.without_login() == remote.without_login() && other.refspecs == remote.refspecs
                };
                let namesakes = mirrors.iter().filter(|mirror| is_namesake(&mirror.remote)).count();
                mirrors.push(Arc::new(Mirror::new(&home, remote.clone(), namesakes, shared.clone())));
            }
        }
        let first_fetch_wait = limits.git_first_fetch_seconds;
        Ok(Mirrors {
            home,
            uses: vec![Use::default(); mirrors.len()],
            ruling_files: RulingFiles::new(cachedir),
            mirrors,
            intervals,
            salt_caches: Vec::new(),
            shared,
            fetches: limits.git_fetches,
            first_fetch_wait,
        })
    }

    /// Fetches each remote now and then at its interval, until dropped, and deletes the mirrors of other remotes.
    /// Keeps Salt's caches at what is served. Only the daemon may call it.
    pub async fn poll(self: Arc<Self>, installed_salt: Option<String>) {
        let poller = Arc::new(Poller::new(self.fetches));
        let mut loops = JoinSet::new();
        for (mirror, every) in self.mirrors.iter().zip(&self.intervals) {
            loops.spawn(poller.clone().keep_fresh(mirror.clone(), *every));
        }
        let own = self.clone();
        loops.spawn_blocking(move || {
            own.delete_others();
            if let Some(release) = &installed_salt {
                for cache in &own.salt_caches {
                    cache.found(release);
                }
            }
        });
        while !self.salt_caches.is_empty() {
            let news = self.shared.news.notified();
            let own = self.clone();
            _ = tokio::task::spawn_blocking(move || own.update_salt_caches(|_| true)).await;
            _ = timeout(SALT_CACHE_PERIOD, news).await;
        }
        std::future::pending().await
    }

    /// Blocks. Only the daemon may call it.
    pub fn update_salt_caches(&self, is_chosen: impl Fn(&Remote) -> bool) {
        for cache in self.salt_caches.iter().filter(|cache| is_chosen(&cache.remote)) {
            // What an earlier process left may be older than what Salt has fetched since.
            let Ok(mirror) = self.mirror(&cache.remote) else { continue };
            if let Some(view) = mirror.view().ok().filter(|_| mirror.is_fresh() || mirror.is_overruled()) {
                // Salt's own `git_pillar.update` moves the refs to the remote's newest.
                cache.follow(&view, mirror.is_overruled());
            }
        }
    }

    /// Whether each remote has a sound mirror or a failed attempt.
    pub fn are_settled(&self) -> bool {
        self.mirrors.iter().all(|mirror| mirror.is_settled())
    }

    /// Waits, for a bounded time, while one of these has neither a sound mirror nor a failed attempt.
    pub async fn first_fetch_of(&self, remotes: &[Remote]) {
        let are_settled = || remotes.iter().flat_map(|remote| self.mirror(remote)).all(|mirror| mirror.is_settled());
        if are_settled() {
            return;
        }
        let all_tried = async {
            loop {
                let news = self.shared.news.notified();
                if are_settled() {
                    return;
                }
                news.await;
            }
        };
        // Past the limit, `view` tells the request what is missing.
        if timeout(self.first_fetch_wait, all_tried).await.is_err() {
            LIMIT_HITS.count("git_first_fetch_seconds");
        }
    }

    /// The refs as the daemon serves them, or last did. The error says why there are none.
    pub fn view(&self, remote: &Remote) -> Result<Arc<View>, String> {
        self.mirror(remote)?.view()
    }

    /// Blocks while it fetches, and gives the remote's newest refs. What is served stays as it is.
    pub fn fetch_now(&self, remote: &Remote) -> Result<Arc<View>, String> {
        self.await_fetch(remote, |mirror, answer| _ = answer.send(mirror.fetch(&mirror.begin())))
    }

    /// Like [`fetch_now`](Self::fetch_now), but a first start can fall back on the result if the remote is down.
    pub fn fill(&self, remote: &Remote) -> Result<Arc<View>, String> {
        self.await_fetch(remote, |mirror, answer| _ = answer.send(mirror.fill(&mirror.begin())))
    }

    /// For a command: makes all that reads these mirrors, `salt://` included, read `view`. Nothing is recorded.
    pub fn assume(&self, remote: &Remote, view: &Arc<View>) {
        _ = self.mirror(remote).inspect(|mirror| mirror.assume(view.clone()));
    }

    /// Whether no daemon has ever fetched it.
    pub fn is_new(&self, remote: &Remote) -> bool {
        self.status(remote).last_success.is_none()
    }

    /// Blocks while it fetches, serves the result, and says whether a ref changed. Only the daemon may call it.
    pub fn update(&self, remote: &Remote) -> Result<bool, String> {
        let changed = self
            .await_fetch(remote, |mirror, answer| mirror.update(&mirror.begin(), |changed| _ = answer.send(changed)));
        self.update_salt_caches(|other| other == remote);
        changed
    }

    /// [`Mirrors::update`] for each, a few at a time.
    pub fn update_all(&self, remotes: &[&Remote]) -> Vec<Result<bool, String>> {
        // A second fetch into one mirror would find nothing new, and say so.
        let first_of = |index: usize| remotes.iter().position(|other| *other == remotes[index]).unwrap_or(index);
        let (outcomes, next): (Vec<_>, _) = (remotes.iter().map(|_| OnceLock::new()).collect(), AtomicUsize::new(0));
        let outcome = |index: usize| outcomes[index].get_or_init(|| self.update(remotes[index]));
        let fetch_some = || {
            let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            let indices = indices.take_while(|&index| index < remotes.len());
            for index in indices.filter(|&index| first_of(index) == index) {
                _ = outcome(index);
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..self.fetches.min(remotes.len()) {
                // Without another thread, this one does it all.
                _ = std::thread::Builder::new().spawn_scoped(scope, fetch_some);
            }
            fetch_some();
        });
        (0..remotes.len()).map(|index| outcome(first_of(index)).clone()).collect()
    }

    /// Outside the daemon, as the daemon had recorded it when these mirrors were opened.
    pub fn status(&self, remote: &Remote) -> RemoteStatus {
        let unknown = |error| RemoteStatus { last_error: Some(error), ..RemoteStatus::default() };
        self.mirror(remote).map_or_else(unknown, |mirror| mirror.status())
    }

    /// Grows whenever a served ref changes, or a damaged mirror is mended.
    pub fn generation(&self) -> u64 {
        self.shared.generation.load(Ordering::Acquire)
    }

    fn mirror(&self, remote: &Remote) -> Result<&Arc<Mirror>, String> {
        let found = self.mirrors.iter().find(|mirror| mirror.remote == *remote);
        found.ok_or_else(|| format!("{remote} is not a configured remote"))
    }

    /// The caller is let go at the deadline, even if libgit2 is stuck.
    fn await_fetch<T: Send + 'static>(
        &self,
        remote: &Remote,
        fetch: fn(&Mirror, SyncSender<Result<T, String>>),
    ) -> Result<T, String> {
        let (mirror, (answer, answered)) = (self.mirror(remote)?, sync_channel(1));
        in_background(mirror, move |mirror| fetch(mirror, answer))?;
        answered.recv_timeout(self.shared.time_limit).unwrap_or_else(|_| Err(mirror.overdue()))
    }

    fn delete_others(&self) {
        let folders = std::fs::read_dir(&self.home).into_iter().flatten().flatten().map(|entry| Folder(entry.path()));
        for folder in folders.filter(|folder| self.mirrors.iter().all(|mirror| mirror.folder.0 != folder.0)) {
            match folder.delete() {
                Ok(true) => tracing::info!("deleted {}, the mirror of a remote that was removed", folder.0.display()),
                Ok(false) => {}
                Err(error) => tracing::warn!("cannot delete the mirror of a removed remote: {}", folder.fault(error)),
            }
        }
    }
}
