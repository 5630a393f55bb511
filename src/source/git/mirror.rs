//! What is served of one remote, and how fetches change it.
//!
//! A mirror starts with what an earlier process served, if there was one, and otherwise with nothing, so that reading
//! it is an error. A fetch that works replaces what is served in one step. One that fails leaves it as it is, and notes
//! the failure. A mirror whose store is found damaged rings its alarm, and the poller then fetches it into a new store.
//! What is served is the remote's newest refs, but for those that a pin or the gate rules otherwise.

use std::collections::{BTreeSet, HashSet};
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
use super::journal::Served;
use super::objects::{Caches, Objects};
use super::refs::{Refs, View};
use super::repack;
use super::rulings::Rulings;
use super::store::Store;
use super::writer::Writer;
use crate::config::git::Remote;
use crate::model::text::{hex, sanitize};
use crate::util::metrics::{FETCHES, LIMIT_HITS};

const PAUSE_AFTER_FAILED_REPACK: Duration = Duration::from_secs(600);
/// Of the branches that the configuration does not name, so many get a line in a new journal.
const MOST_FIRST_LINES: usize = 100;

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
    /// Held from reading the rulings until they are followed, so that older ones never win.
    pub ruling: Mutex<()>,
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
    /// Locked while what is served changes.
    rulings: Mutex<Rulings>,
}

#[derive(Default)]
struct State {
    newest: Option<Arc<View>>,
    served: Option<Arc<View>>,
    /// Why a pin cannot be obeyed. Nothing is served then.
    obstacle: Option<String>,
    /// What the record on disk has as served and as newest. Its store must outlast a failure to write a new record.
    recorded: Option<[Arc<View>; 2]>,
    /// Of this process's last fetch.
    failure: Option<String>,
    /// Whether this process has fetched what is served.
    is_fetched: bool,
    no_repack_before: Option<Instant>,
}

impl Mirror {
    /// The folder is named after the URL without its login, so that it outlives a change of password.
    /// `namesakes` counts earlier remotes with that URL and those refspecs, and other settings.
    pub fn new(home: &Path, remote: Remote, namesakes: usize, shared: Arc<Shared>) -> Self {
        let refspecs = remote.refspecs.texts().join(" ");
        let digest = openssl::sha::sha256(format!("{namesakes} {} {refspecs}", remote.without_login()).as_bytes());
        let folder = Folder(home.join(hex(&digest[..16])));
        let history = Mutex::new(folder.history());
        let (alarm, state, rulings) = Default::default();
        let mirror = Mirror { remote, folder, alarm, shared, state, history, rulings };
        // The daemon may replace the store just after its name is read.
        match mirror.last_served().or_else(|_| mirror.last_served()) {
            Ok([served, newest]) => {
                let recorded = Some([served.clone(), newest.clone()]);
                *mirror.state.write() = State { served: Some(served), newest: Some(newest), recorded, ..<_>::default() }
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => tracing::warn!("cannot use the mirror of {}: {}", mirror.remote, mirror.folder.fault(error)),
        }
        mirror
    }

    pub fn view(&self) -> Result<Arc<View>, String> {
        let state = self.state.read();
        state.obstacle.clone().map_or(Ok(()), Err)?;
        self.or_why_not(&state, &state.served)
    }

    /// The refs of the last good fetch, whatever the rulings.
    pub fn newest(&self) -> Result<Arc<View>, String> {
        let state = self.state.read();
        self.or_why_not(&state, &state.newest)
    }

    fn or_why_not(&self, state: &State, view: &Option<Arc<View>>) -> Result<Arc<View>, String> {
        view.clone().ok_or_else(|| match &state.failure {
            Some(failure) => format!("{failure}; there is no earlier commit to serve"),
            None => format!("{} has not been fetched yet", self.remote),
        })
    }

    pub fn status(&self) -> RemoteStatus {
        let History { attempt, success, error } = self.history.lock().clone();
        let last_error = self.state.read().obstacle.clone().or(error);
        RemoteStatus { view: self.view().ok(), last_success: success, last_attempt: attempt, last_error }
    }

    pub fn verdict_name(&self) -> String {
        format!("gate-{}", self.folder.0.file_name().unwrap_or_default().display())
    }

    /// Whether a pin or the gate keeps a newest commit from being served.
    pub fn is_overruled(&self) -> bool {
        let rulings = self.rulings.lock();
        !rulings.pins.is_empty() || rulings.held().next().is_some()
    }

    pub fn lacks_ruled_commit(&self) -> bool {
        let rulings = self.rulings.lock();
        let Ok(newest) = self.newest() else { return false };
        let tips: HashSet<_> = newest.refs().commits().map(|commit| commit.to_string()).collect();
        rulings.commits().any(|id| !tips.contains(id) && newest.find(id).is_none())
    }

    /// Those that a ruling names or is keeping in service.
    pub fn kept_commits(&self) -> Vec<git2::Oid> {
        let rulings = self.rulings.lock();
        let Ok(newest) = self.newest() else { return Vec::new() };
        let served = self.state.read().served.clone().filter(|_| rulings.verdict.is_some());
        let ruled = rulings.commits().filter_map(|id| newest.find(id));
        ruled.chain(served.iter().flat_map(|view| view.refs().commits())).map(|commit| commit.id).collect()
    }

    /// Serves by these rulings from now on.
    pub fn follow(&self, new: Rulings) {
        let mut rulings = self.rulings.lock();
        if *rulings != new {
            *rulings = new;
            self.newest().into_iter().for_each(|newest| _ = self.serve_by(&rulings, newest));
            self.shared.news.notify_waiters();
        }
    }

    pub fn is_sound(&self) -> bool {
        self.state.read().newest.as_ref().is_some_and(|view| view.store().is_sound())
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
        if let Ok(view) = self.newest() {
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
                let saved = self.folder.save_served(&view.store().path, view.refs(), view.refs());
                saved.map_err(|error| self.folder.fault(error))?;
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

    /// Takes the result of a fetch. Says whether any ref that is served changed.
    fn serve(&self, newest: Arc<View>) -> bool {
        let changed = self.serve_by(&self.rulings.lock(), newest);
        let mut state = self.state.write();
        state.is_fetched = true;
        let recovered = state.failure.take().is_some();
        drop(state);
        if recovered {
            tracing::warn!("{} can be fetched again", self.remote);
        }
        self.conclude(None);
        changed
    }

    fn serve_by(&self, rulings: &Rulings, newest: Arc<View>) -> bool {
        let before = self.state.read().served.clone();
        let (view, obstacle) = match rulings.apply(&newest, before.as_deref()) {
            Ok(refs) => (newest.with_refs(refs), None),
            Err(obstacle) => (before.clone().unwrap_or_else(|| newest.clone()), Some(obstacle)),
        };
        let is_same = |old: &Arc<View>| old.refs() == view.refs() && Arc::ptr_eq(old.store(), view.store());
        // Salt's caches tell views apart by their address.
        let view = before.clone().filter(|old| is_same(old) && !Arc::ptr_eq(&view, &newest)).unwrap_or(view.clone());
        let changed = before.as_ref().is_none_or(|before| before.refs() != view.refs());
        let was_damaged = before.as_ref().is_some_and(|before| before.store().damage().is_some());
        if obstacle.is_none() {
            self.save(&view, &newest);
            self.note_in_journal(rulings, before.as_deref(), &view);
        }
        let mut state = self.state.write();
        (state.served, state.newest) = (Some(view), Some(newest));
        let is_news = std::mem::replace(&mut state.obstacle, obstacle.clone()) != obstacle;
        drop(state);
        self.shared.generation.fetch_add((changed || was_damaged || is_news).into(), Ordering::Release);
        match obstacle {
            Some(obstacle) if is_news => tracing::error!("serving nothing of {}: {obstacle}", self.remote),
            None if changed => tracing::info!("serving new commits of {}", self.remote),
            _ => {}
        }
        changed
    }

    fn save(&self, view: &Arc<View>, newest: &Arc<View>) {
        let is = |other: &Arc<View>, view| Arc::ptr_eq(other, view);
        let is_recorded =
            self.state.read().recorded.as_ref().is_some_and(|[one, two]| is(one, view) && is(two, newest));
        if is_recorded && self.folder.has_served() {
            return;
        }
        match self.folder.save_served(&view.store().path, view.refs(), newest.refs()) {
            Ok(()) => self.state.write().recorded = Some([view.clone(), newest.clone()]),
            Err(_) if self.state.read().served.as_ref().is_some_and(|served| is(served, view)) => {}
            Err(error) => {
                let fault = self.folder.fault(error);
                tracing::error!("cannot record the commits of {} for the next start: {fault}", self.remote);
            }
        }
    }

    /// Tags, and the branches of a remote that has very many, are noted from their first change on.
    fn note_in_journal(&self, rulings: &Rulings, before: Option<&View>, view: &View) {
        let is_new = !self.folder.has_journal();
        let line = |view: &View, name: &str, reason: Option<String>| {
            let (commit, reason) = (view.commit(name)?.to_string(), reason.unwrap_or_default());
            Some(Served { time: SystemTime::now(), commit, reference: name.to_owned(), reason })
        };
        let has_changed = |name: &&str| before.is_some_and(|before| before.commit(name) != view.commit(name));
        let mut others: Vec<_> = match is_new {
            true => view.branches().map(|(name, _)| name).take(MOST_FIRST_LINES).collect(),
            false => view.names().filter(has_changed).collect(),
        };
        let named = BTreeSet::from_iter(rulings.named.iter().map(String::as_str));
        others.retain(|name| rulings.serves_others && !named.contains(name));
        let replaced = others.iter().filter_map(|name| line(before.filter(|_| !is_new)?, name, None)).collect();
        let news = others.iter().chain(&named).filter_map(|name| line(view, name, rulings.reason(name)));
        // A disk that refuses this refuses the record of what is served too, and that says so.
        _ = self.folder.add_to_journal(replaced, news.collect());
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
            let view = self.newest()?;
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

    /// What was served, and the remote's newest refs at that time.
    fn last_served(&self) -> io::Result<[Arc<View>; 2]> {
        let (store, refs) = self.folder.served()?;
        let newest =
            self.folder.newest().filter(|(own, _)| *own == store).map_or_else(|| refs.clone(), |(_, refs)| refs);
        let served = self.view_of(Store::lease(store, self.alarm.clone())?, refs);
        Ok([served.clone(), served.with_refs(newest)])
    }
}

/// Runs `work` on a thread of its own, which unlike the runtime's blocking pool does not hold up an exit.
pub fn in_background(mirror: &Arc<Mirror>, work: impl FnOnce(&Mirror) + Send + 'static) -> Result<(), String> {
    let own = mirror.clone();
    let started = std::thread::Builder::new().name("git-fetch".into()).spawn(move || work(&own));
    started.map(drop).map_err(|error| format!("cannot start a thread to fetch {}: {error}", mirror.remote))
}
