//! Hands what is not built in to the site's own Salt, if an interpreter with it is found or named.

mod backends;
mod checkouts;
mod session;
mod site;
mod tops;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::{info, warn};

pub use self::backends::LastUpdates;
pub use self::checkouts::{Checkout, Checkouts};
pub use self::session::{Purpose, Session, call};
pub use self::site::{Kind, SiteModules};
use crate::config::interpreter::Origin;
use crate::config::python::PythonOptions;
use crate::config::sdb::Unresolved;
use crate::config::{Config, Diagnostic};
use crate::fileserver::{Asker, Files, Query};
pub use crate::host::python::PythonError;
use crate::host::python::{Fork, Parent, probe, roster};
use crate::model::pack::{Map, Verbatim};
use crate::model::text::shorten;
use crate::model::{Fields, MinionId};
use crate::util::cache::Cache;
use crate::util::live::Live;

/// Salt's own would work on git checkouts and a reactor that nobody serves from.
const RUNNERS_OF_DAEMON: [&str; 12] = [
    "fileserver.clear_cache",
    "fileserver.clear_file_list_cache",
    "fileserver.dir_list",
    "fileserver.empty_dir_list",
    "fileserver.envs",
    "fileserver.file_list",
    "fileserver.symlink_list",
    "fileserver.update",
    "git_pillar.update",
    "pillar.show_pillar",
    "pillar.show_top",
    "reactor.list",
];
/// A failed start is the answer to all who ask within this time.
const RETRY_PAUSE: Duration = Duration::from_secs(2);
const USERS_BYTES: usize = 2 << 20;

/// The way into a site's Python under one configuration. It starts the parent process when it is needed.
pub struct Python {
    pub config: Arc<Config>,
    pub files: Arc<Files>,
    site: Live<SiteModules>,
    /// Held while a parent starts, with the last failure to.
    starting: Mutex<Option<(Instant, Diagnostic)>>,
    running: Mutex<Option<Running>>,
    has_started: AtomicBool,
    /// The minions whose last render called on Python.
    users: Cache<()>,
    pub checkouts: Checkouts,
}

struct Running {
    parent: Arc<Parent>,
    spare: Option<Fork>,
    last_use: Instant,
}

impl Python {
    pub fn new(config: Arc<Config>, files: Arc<Files>) -> Arc<Self> {
        let python = Arc::new(Python {
            site: Live::new(Arc::new(SiteModules::find(&config))),
            starting: Mutex::default(),
            running: Mutex::default(),
            has_started: AtomicBool::new(false),
            users: Cache::new("python_minions", USERS_BYTES),
            checkouts: Checkouts::new(&config),
            config,
            files,
        });
        _ = python.files.foreign.set(Arc::downgrade(&python) as _);
        python
    }

    pub fn is_on(&self) -> bool {
        self.config.python.is_some()
    }

    pub fn site(&self) -> Arc<SiteModules> {
        self.site.get()
    }

    /// Why no call could work, as far as a quick look at a named interpreter tells. One that was found is not run
    /// before it is needed.
    pub fn obstacle(&self) -> Option<Diagnostic> {
        let options = self.config.python.as_ref().filter(|options| options.interpreter.origin == Origin::Named)?;
        probe(&options.interpreter.path).err().map(|problem| self.unusable(options, &problem))
    }

    pub fn note_render(&self, id: &MinionId, has_used_python: bool) {
        match has_used_python {
            true if !self.is_likely_needed_by(id) => self.users.insert(id.as_str().as_bytes(), (), 0),
            false if self.is_on() => self.users.remove(id.as_str().as_bytes()),
            _ => {}
        }
    }

    pub fn is_likely_needed_by(&self, id: &MinionId) -> bool {
        self.is_on() && self.users.get(id.as_str().as_bytes()).is_some()
    }

    /// Notices new module files, and ends the children that have had no work.
    pub fn tend(&self) {
        let limits = &self.config.limits;
        let found = SiteModules::find(&self.config);
        let has_changed = found != *self.site();
        if has_changed {
            self.site.replace(Arc::new(found));
        }
        let mut running = self.running.lock();
        let Some(Running { parent, spare, last_use }) = &mut *running else { return };
        let is_idle = last_use.elapsed() >= limits.python_idle_seconds;
        if is_idle {
            *spare = None;
        }
        if has_changed {
            roster::count_restart(Parent::NAME);
        }
        if has_changed || is_idle && Arc::strong_count(parent) == 1 {
            *running = None;
        }
    }

    /// For when a reload has replaced it. A parent lasts until the work under way is done.
    pub fn dismiss(&self) {
        self.running.lock().take();
    }

    /// Blocks while one starts. `need` says what for, such as `a login`.
    pub fn parent(&self, need: &str) -> Result<Arc<Parent>, Diagnostic> {
        let options = self.config.python.as_ref().ok_or_else(|| Diagnostic::error("there is no Python"))?;
        let current = || {
            let mut running = self.running.lock();
            let running = running.as_mut()?;
            running.last_use = Instant::now();
            Some(running.parent.clone())
        };
        let mut last_failure = self.starting.lock();
        if let Some(parent) = current() {
            return Ok(parent);
        }
        if let Some((_, problem)) = last_failure.as_ref().filter(|(time, _)| time.elapsed() < RETRY_PAUSE) {
            return Err(problem.clone());
        }
        let settings =
            Map::new().with("opts", Verbatim(options.written.expose())).with("runners", &RUNNERS_OF_DAEMON[..]);
        let cause = |value: &Unresolved| format!("the option {} {}", value.option, value.problem);
        let unresolved =
            self.config.unresolved.iter().fold(Map::new(), |map, value| map.with(&value.uri, cause(value)));
        let settings = settings.with("unresolved", unresolved);
        let started = Parent::start(&options.interpreter.path, &settings.with("log_level", log_level()).finish());
        let started = started.map(Arc::new).map_err(|problem| self.unusable(options, &problem));
        *last_failure = started.as_ref().err().map(|problem| (Instant::now(), problem.clone()));
        let parent = started?;
        let Parent { version, pid, .. } = &*parent;
        let news = format!("Started Python with Salt {version} as process {pid}, for {need}: {}", options.interpreter);
        // An operator who has named no interpreter should learn once that one runs.
        match self.has_started.swap(true, Relaxed) || options.interpreter.origin == Origin::Named {
            true => info!("{news}"),
            false => warn!("{news}. `saltern: python` names another, or forbids it with false"),
        }
        *self.running.lock() = Some(Running { parent: parent.clone(), spare: None, last_use: Instant::now() });
        Ok(parent)
    }

    /// Runs `work` if `parent` is still the one in use.
    fn with_running<T>(&self, parent: &Arc<Parent>, work: impl FnOnce(&mut Option<Running>) -> T) -> Option<T> {
        let mut running = self.running.lock();
        running.as_ref().is_some_and(|running| Arc::ptr_eq(&running.parent, parent)).then(|| work(&mut running))
    }

    fn unusable(&self, options: &PythonOptions, problem: &str) -> Diagnostic {
        let message = format!("{}, but {problem}", options.interpreter);
        Diagnostic::error(message).at(self.config.places.of("saltern: python"))
    }

    /// What any worker may ask of the daemon.
    pub fn answer(&self, question: &Fields<'_>) -> Result<Vec<u8>, String> {
        let load = match question.str("ask") {
            Some("files") => {
                Fields::parse(question.get("load").ok_or("no load")?.raw()).map_err(|error| error.to_string())?
            }
            other => {
                return Err(format!(
                    "a {} cannot be asked for from within this call",
                    shorten(other.unwrap_or_default())
                ));
            }
        };
        let command = load.str("cmd").unwrap_or_default();
        let query = Query::named(command).ok_or_else(|| format!("the file server has no '{}'", shorten(command)))?;
        // The port tells one worker's download from another's.
        let peer = SocketAddr::from((Ipv4Addr::UNSPECIFIED, question.int("pid").unwrap_or_default() as u16));
        self.files.answer(query, &load, Asker { peer, minion: None })
    }
}

/// The daemon's, in the numbers of Python's `logging`.
fn log_level() -> i64 {
    match () {
        () if tracing::enabled!(tracing::Level::DEBUG) => 10,
        () if tracing::enabled!(tracing::Level::INFO) => 20,
        () => 30,
    }
}
