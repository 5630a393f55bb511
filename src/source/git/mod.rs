//! Bare mirrors of git remotes, and the poller that keeps them fresh. `docs/git.md` has the layout on disk.

mod fetch;
mod mirror;
mod objects;
mod refs;
mod tree;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use tokio::sync::{Notify, Semaphore, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

pub use self::refs::{Commit, View};

use self::mirror::Mirror;
use self::objects::Caches;
use crate::config::Limits;
use crate::config::git::Remote;

/// A remote that has nothing to serve is tried again after this, doubling up to the interval.
const FIRST_RETRY: Duration = Duration::from_secs(2);

pub struct Mirrors {
    mirrors: Vec<Arc<Mirror>>,
    slots: Semaphore,
    first_fetch_wait: Duration,
    fetch_ended: Notify,
    generation: AtomicU64,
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
        let caches = Arc::new(Caches::new(limits));
        let mut mirrors: Vec<Arc<Mirror>> = Vec::new();
        for mut remote in remotes.iter().cloned() {
            fetch::check(&remote)?;
            remote.interval = remotes
                .iter()
                .filter(|other| **other == remote)
                .fold(remote.interval, |least, other| least.min(other.interval));
            if mirrors.iter().all(|mirror| mirror.remote != remote) {
                let namesakes = mirrors.iter().filter(|mirror| mirror.remote.to_string() == remote.to_string()).count();
                mirrors.push(Arc::new(Mirror::new(cachedir, remote, namesakes, &caches, limits)));
            }
        }
        Ok(Mirrors {
            mirrors,
            slots: Semaphore::new(limits.git_fetches),
            first_fetch_wait: Duration::from_secs(limits.git_first_fetch_seconds as u64),
            fetch_ended: Notify::new(),
            generation: AtomicU64::new(0),
        })
    }

    /// Fetches each remote now and then at each interval, until dropped. Only the daemon may call it.
    pub async fn poll(self: Arc<Self>) {
        let mut loops = JoinSet::new();
        for mirror in &self.mirrors {
            loops.spawn(self.clone().keep_fresh(mirror.clone(), mirror.remote.interval));
        }
        std::future::pending().await
    }

    /// Waits, for a bounded time, while one of these has neither a mirror nor a failed attempt.
    pub async fn first_fetch_of(&self, remotes: &[Remote]) {
        let all_tried = async {
            loop {
                let ended = self.fetch_ended.notified();
                if remotes.iter().flat_map(|remote| self.mirror(remote)).all(|mirror| mirror.is_settled()) {
                    return;
                }
                ended.await;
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
        let mirror = self.mirror(remote)?;
        let (sender, receiver) = std::sync::mpsc::sync_channel(1);
        mirror.start_fetch(move |mirror, fetched| _ = sender.send(fetched.map(|refs| mirror.view_of(refs))));
        receiver.recv_timeout(mirror.patience).unwrap_or_else(|_| Err(mirror.overdue()))
    }

    /// Blocks while it fetches, serves the result, and says whether a ref changed. Only the daemon may call it.
    pub fn update(&self, remote: &Remote) -> Result<bool, String> {
        let mirror = self.mirror(remote)?;
        let (sender, receiver) = std::sync::mpsc::sync_channel(1);
        mirror.start_fetch(move |_, fetched| _ = sender.send(fetched));
        let fetched = receiver.recv_timeout(mirror.patience).unwrap_or_else(|_| Err(mirror.overdue()));
        let failure = fetched.as_ref().err().cloned();
        let changed = mirror.record(fetched);
        self.generation.fetch_add(changed.into(), Ordering::Release);
        self.fetch_ended.notify_waiters();
        failure.map_or(Ok(changed), Err)
    }

    pub fn status(&self, remote: &Remote) -> RemoteStatus {
        let view = self.view(remote);
        RemoteStatus { last_error: view.as_ref().err().cloned(), view: view.ok(), ..RemoteStatus::default() }
    }

    /// Grows whenever a served ref changes.
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    fn mirror(&self, remote: &Remote) -> Result<&Arc<Mirror>, String> {
        let found = self.mirrors.iter().find(|mirror| mirror.remote == *remote);
        found.ok_or_else(|| format!("{remote} is not a configured remote"))
    }

    async fn keep_fresh(self: Arc<Self>, mirror: Arc<Mirror>, every: Duration) {
        let mut retry = FIRST_RETRY;
        loop {
            let started = Instant::now();
            self.refresh(&mirror).await;
            retry = retry.min(every);
            sleep_until(started + if mirror.view().is_ok() { every } else { retry }).await;
            retry *= 2;
        }
    }

    async fn refresh(self: &Arc<Self>, mirror: &Arc<Mirror>) {
        let slot = self.slots.acquire().await;
        let (sender, mut ended) = oneshot::channel::<()>();
        let mirrors = self.clone();
        mirror.start_fetch(move |mirror, fetched| {
            if mirror.record(fetched) {
                mirrors.generation.fetch_add(1, Ordering::Release);
            }
            mirrors.fetch_ended.notify_waiters();
            drop(sender);
        });
        if timeout(mirror.patience, &mut ended).await.is_err() {
            // libgit2 cannot be stopped in every phase. Free the slot, but start no second thread for this remote.
            mirror.record(Err(mirror.overdue()));
            self.fetch_ended.notify_waiters();
            drop(slot);
            _ = ended.await;
        }
    }
}
