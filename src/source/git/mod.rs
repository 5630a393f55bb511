//! Bare mirrors of git remotes, and the poller that keeps them fresh. `docs/git.md` has the layout on disk.

mod export;
mod fetch;
mod folder;
mod mirror;
mod objects;
mod packs;
mod poller;
mod refs;
mod repack;
mod store;
mod tree;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, SystemTime};

use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;

pub use self::export::{Blob, Export, Item};
pub use self::refs::{Commit, View};

use self::folder::Folder;
use self::mirror::{Mirror, Shared, in_background};
use self::objects::Caches;
use self::poller::Poller;
use crate::config::Limits;
use crate::config::git::Remote;

pub struct Mirrors {
    home: PathBuf,
    mirrors: Vec<Arc<Mirror>>,
    shared: Arc<Shared>,
    fetches: usize,
    first_fetch_wait: Duration,
}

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
    pub fn new(cachedir: &Path, remotes: Vec<Remote>, limits: &Limits) -> Result<Mirrors, String> {
        if !remotes.is_empty() {
            fetch::configure_libgit2(limits).map_err(|error| format!("cannot set up libgit2: {}", error.message()))?;
        }
        let shared = Arc::new(Shared {
            caches: Arc::new(Caches::new(limits)),
            patience: Duration::from_secs(limits.git_fetch_seconds as u64),
            news: Notify::new(),
            generation: AtomicU64::new(0),
            repacking: parking_lot::Mutex::default(),
        });
        let home = cachedir.join(folder::HOME);
        let mut mirrors: Vec<Arc<Mirror>> = Vec::new();
        for remote in &remotes {
            fetch::check(remote)?;
            if mirrors.iter().all(|mirror| mirror.remote != *remote) {
                let intervals = remotes.iter().filter(|other| *other == remote).map(|other| other.interval);
                let remote = Remote { interval: intervals.fold(remote.interval, Duration::min), ..remote.clone() };
                let is_namesake =
                    |other: &Remote| other.to_string() == remote.to_string() && other.refspecs == remote.refspecs;
                let namesakes = mirrors.iter().filter(|mirror| is_namesake(&mirror.remote)).count();
                mirrors.push(Arc::new(Mirror::new(&home, remote, namesakes, shared.clone())));
            }
        }
        let first_fetch_wait = Duration::from_secs(limits.git_first_fetch_seconds as u64);
        Ok(Mirrors { home, mirrors, shared, fetches: limits.git_fetches, first_fetch_wait })
    }

    /// Fetches each remote now and then at its interval, until dropped, and deletes the mirrors of other remotes.
    /// Only the daemon may call it.
    pub async fn poll(self: Arc<Self>) {
        let (poller, mut loops) = (Arc::new(Poller::new(self.fetches)), JoinSet::new());
        for mirror in &self.mirrors {
            loops.spawn(poller.clone().keep_fresh(mirror.clone()));
        }
        loops.spawn_blocking(move || self.delete_others());
        std::future::pending().await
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
        _ = timeout(self.first_fetch_wait, all_tried).await;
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

    /// Whether no daemon has ever fetched it.
    pub fn is_new(&self, remote: &Remote) -> bool {
        self.status(remote).last_success.is_none()
    }

    /// Blocks while it fetches, serves the result, and says whether a ref changed. Only the daemon may call it.
    pub fn update(&self, remote: &Remote) -> Result<bool, String> {
        self.await_fetch(remote, |mirror, answer| mirror.update(&mirror.begin(), |changed| _ = answer.send(changed)))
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
        answered.recv_timeout(self.shared.patience).unwrap_or_else(|_| Err(mirror.overdue()))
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
