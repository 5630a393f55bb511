//! What is served of one remote, and how fetches change it.
//!
//! A mirror starts with what an earlier process served, if there was one, and otherwise with nothing, so that reading
//! it is an error. A fetch that works replaces what is served in one step. One that fails leaves it as it is, and notes
//! the failure. A mirror whose store is found damaged rings its alarm, and the poller then fetches it into a new store.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use super::RemoteStatus;
use super::fetch::Progress;
use super::folder::{Folder, History};
use super::objects::{Caches, Objects};
use super::refs::{Refs, View};
use super::repack;
use super::store::Store;
use super::writer::Writer;
use crate::config::git::Remote;
use crate::model::text::{hex, sanitize};
use crate::util::metrics::{FETCHES, LIMIT_HITS};

const PAUSE_AFTER_FAILED_REPACK: Duration = Duration::from_secs(600);

/// What all mirrors have in common.
pub struct Shared {
    pub caches: Arc<Caches>,
    /// How long a fetch may take.
    pub time_limit: Duration,
    /// Told when a mirror may have become settled.
    pub news: Notify,
    pub generation: AtomicU64,
    /// One mirror is repacked at a time.
    pub repacking: Mutex<()>,
}

/// The local copy of one remote.
pub struct Mirror {
    pub remote: Remote,
    pub folder: Folder,
    /// Told when the mirror is found damaged.
    pub alarm: Arc<Notify>,
    shared: Arc<Shared>,
    state: RwLock<State>,
    history: Mutex<History>,
}

#[derive(Default)]
struct State {
    served: Option<Arc<View>>,
    /// The store that the record on disk names, which must outlast a failure to write a new record.
    recorded: Option<Arc<View>>,
    /// Of this process's last fetch.
    failure: Option<String>,
    /// Whether this process has fetched what is served.
    is_fetched: bool,
    no_repack_before: Option<Instant>,
}

impl Mirror {
    /// The folder is named after the URL without credentials, so that it outlives a change of password.
    /// `namesakes` counts earlier remotes with that URL and those refspecs, and other settings.
    pub fn new(home: &Path, remote: Remote, namesakes: usize, shared: Arc<Shared>) -> Self {
        let refspecs = remote.refspecs.texts().join(" ");
        let digest = openssl::sha::sha256(format!("{namesakes} {remote} {refspecs}").as_bytes());
        let folder = Folder(home.join(hex(&digest[..16])));
        let history = Mutex::new(folder.history());
        let mirror = Mirror { remote, folder, alarm: Arc::default(), shared, state: RwLock::default(), history };
        // The daemon may replace the store just after its name is read.
        match mirror.last_served().or_else(|_| mirror.last_served()) {
            Ok(view) => {
                *mirror.state.write() = State { served: Some(view.clone()), recorded: Some(view), ..<_>::default() }
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => tracing::warn!("cannot use the mirror of {}: {}", mirror.remote, mirror.folder.fault(error)),
        }
        mirror
    }

    pub fn view(&self) -> Result<Arc<View>, String> {
        let state = self.state.read();
        state.served.clone().ok_or_else(|| match &state.failure {
            Some(failure) => format!("{failure}; there is no earlier commit to serve"),
            None => format!("{} has not been fetched yet", self.remote),
        })
    }

    pub fn status(&self) -> RemoteStatus {
        let History { attempt, success, error } = self.history.lock().clone();
        RemoteStatus { view: self.view().ok(), last_success: success, last_attempt: attempt, last_error: error }
    }

    pub fn is_sound(&self) -> bool {
        self.state.read().served.as_ref().is_some_and(|view| view.store().is_sound())
    }

    pub fn is_fresh(&self) -> bool {
        let is_fetched = self.state.read().is_fetched;
        is_fetched && self.is_sound()
    }

    pub fn assume(&self, view: Arc<View>) {
        self.state.write().served = Some(view);
        self.shared.generation.fetch_add(1, Ordering::Release);
    }

    /// Whether a request would gain nothing by waiting.
    pub fn is_settled(&self) -> bool {
        // What `fill` left may be older than the commits that Salt has served since.
        let was_served = self.history.lock().success.is_some();
        (was_served && self.is_sound()) || self.state.read().failure.is_some()
    }

    /// Looks for damage in what an earlier process left.
    pub fn verify(&self) {
        if let Ok(view) = self.view() {
            view.verify();
        }
        self.shared.news.notify_waiters();
    }

    pub fn view_of(&self, store: Arc<Store>, refs: Refs) -> Arc<View> {
        Arc::new(View::new(refs, Objects::new(store, self.remote.to_string(), self.shared.caches.clone())))
    }

    pub fn begin(&self) -> Arc<Progress> {
        Arc::new(Progress::until(Instant::now() + self.shared.time_limit))
    }

    /// Leaves what is served as it is.
    pub fn fetch(&self, progress: &Progress) -> Result<Arc<View>, String> {
        let fetched = Writer::lock(self, progress).and_then(|writer| writer.fetch(progress));
        fetched.map_err(|cause| self.failure(&cause, progress))
    }

    /// Fetches, and records the result as served unless a daemon has ever fetched the remote.
    pub fn fill(&self, progress: &Progress) -> Result<Arc<View>, String> {
        let filled = Writer::lock(self, progress).and_then(|writer| {
            let view = writer.fetch(progress)?;
            if self.folder.history().success.is_none() {
                self.folder.save_served(&view.store().path, view.refs()).map_err(|error| self.folder.fault(error))?;
            }
            Ok(view)
        });
        filled.map_err(|cause| self.failure(&cause, progress))
    }

    /// Fetches, serves the result, tells `answer` whether a ref changed, and then tidies up. The lock is held
    /// throughout, so an older result never replaces a newer one.
    pub fn update(&self, progress: &Progress, answer: impl FnOnce(Result<bool, String>)) {
        let fail = |cause: String| self.record_failure(self.failure(&cause, progress));
        let writer = match Writer::lock(self, progress) {
            Ok(writer) => writer,
            Err(cause) => return answer(Err(fail(cause))),
        };
        let outcome = writer.fetch(progress).map(|view| self.serve(view)).map_err(fail);
        let succeeded = outcome.is_ok();
        answer(outcome);
        if succeeded {
            self.tidy(&writer);
        }
    }

    pub fn overdue(&self) -> String {
        LIMIT_HITS.count("git_fetch_seconds");
        let seconds = self.shared.time_limit.as_secs();
        format!("cannot fetch {}: it took more than {seconds} s (saltern: git_fetch_seconds)", self.remote)
    }

    /// Logs it, unless it is the last one again, and gives it back.
    pub fn record_failure(&self, failure: String) -> String {
        let earlier = self.state.write().failure.replace(failure.clone());
        if earlier.as_ref() != Some(&failure) {
            let serving = |view: Arc<View>| match view.store().damage() {
                Some(damage) => format!("{failure}; serving what is left of a damaged mirror: {}", sanitize(damage)),
                None => format!("{failure}; serving the last good commits"),
            };
            tracing::error!("{}", self.view().map_or_else(|nothing| nothing, serving));
        }
        self.conclude(Some(failure.clone()));
        failure
    }

    /// Says whether any ref changed.
    fn serve(&self, view: Arc<View>) -> bool {
        let before = self.view().ok();
        let changed = before.as_ref().is_none_or(|before| before.refs() != view.refs());
        let was_damaged = before.is_some_and(|before| before.store().damage().is_some());
        self.save(&view);
        let mut state = self.state.write();
        state.served = Some(view);
        state.is_fetched = true;
        let recovered = state.failure.take().is_some();
        drop(state);
        self.shared.generation.fetch_add((changed || was_damaged).into(), Ordering::Release);
        if recovered {
            tracing::warn!("{} can be fetched again", self.remote);
        }
        if changed {
            tracing::info!("serving new commits of {}", self.remote);
        }
        self.conclude(None);
        changed
    }

    fn save(&self, view: &Arc<View>) {
        let is_view = |other: &Option<Arc<View>>| other.as_ref().is_some_and(|other| Arc::ptr_eq(other, view));
        if is_view(&self.state.read().recorded) && self.folder.has_served() {
            return;
        }
        match self.folder.save_served(&view.store().path, view.refs()) {
            Ok(()) => self.state.write().recorded = Some(view.clone()),
            Err(_) if is_view(&self.state.read().served) => {}
            Err(error) => {
                let fault = self.folder.fault(error);
                tracing::error!("cannot record the commits of {} for the next start: {fault}", self.remote);
            }
        }
    }

    fn conclude(&self, error: Option<String>) {
        FETCHES.count(if error.is_none() { "ok" } else { "failed" });
        let mut history = self.history.lock();
        let now = Some(SystemTime::now());
        *history = History { attempt: now, success: if error.is_none() { now } else { history.success }, error };
        // A disk that refuses this refuses fetches too, and those say so.
        _ = self.folder.save_history(&history);
        self.shared.news.notify_waiters();
    }

    fn tidy(&self, writer: &Writer<'_>) {
        let repack = || {
            let view = self.view()?;
            let chore = repack::due(&view.store().path).map_err(|error| self.folder.fault(error))?;
            if let Some((chore, _alone)) = chore.and_then(|chore| Some((chore, self.shared.repacking.try_lock()?))) {
                self.serve(writer.tidy(chore, &view, &self.begin())?);
            }
            drop(view);
            self.folder.sweep().map_err(|error| self.folder.fault(error))
        };
        let is_paused = self.state.read().no_repack_before.is_some_and(|end| Instant::now() < end);
        if !is_paused && let Err(cause) = repack() {
            tracing::warn!("cannot repack the mirror of {}: {}", self.remote, sanitize(&cause));
            self.state.write().no_repack_before = Some(Instant::now() + PAUSE_AFTER_FAILED_REPACK);
        }
    }

    fn failure(&self, cause: &str, progress: &Progress) -> String {
        match progress.is_in_time() {
            true => format!("cannot fetch {}: {}", self.remote, sanitize(cause)),
            false => self.overdue(),
        }
    }

    fn last_served(&self) -> io::Result<Arc<View>> {
        let (store, refs) = self.folder.served()?;
        Ok(self.view_of(Store::lease(store, self.alarm.clone())?, refs))
    }
}

/// Runs `work` on a thread of its own, which unlike the runtime's blocking pool does not hold up an exit.
pub fn in_background(mirror: &Arc<Mirror>, work: impl FnOnce(&Mirror) + Send + 'static) -> Result<(), String> {
    let own = mirror.clone();
    let started = std::thread::Builder::new().name("git-fetch".into()).spawn(move || work(&own));
    started.map(drop).map_err(|error| format!("cannot start a thread to fetch {}: {error}", mirror.remote))
}
