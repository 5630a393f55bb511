//! One remote's folder: its objects, its lock, and the record of what is served.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;

use super::fetch;
use super::objects::{Caches, Objects};
use super::refs::{Refs, View};
use crate::config::Limits;
use crate::config::git::Remote;
use crate::model::text::{harmless, hex};

/// The last part is the version of the layout.
const HOME: &str = "saltern/git/v1";
const REPOSITORY: &str = "objects.git";
const SERVED: &str = "served";

pub struct Mirror {
    pub remote: Remote,
    /// How long a fetch may take.
    pub patience: Duration,
    folder: PathBuf,
    caches: Arc<Caches>,
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    served: Option<Arc<View>>,
    failure: Option<String>,
}

impl Mirror {
    /// The folder is named after the URL without credentials, so that it outlives a change of password.
    /// `namesakes` counts earlier remotes with that URL and other settings.
    pub fn new(cachedir: &Path, remote: Remote, namesakes: usize, caches: &Arc<Caches>, limits: &Limits) -> Self {
        let digest = openssl::sha::sha256(format!("{namesakes} {remote}").as_bytes());
        let mirror = Mirror {
            remote,
            patience: Duration::from_secs(limits.git_fetch_seconds as u64),
            folder: cachedir.join(HOME).join(hex(&digest[..16])),
            caches: caches.clone(),
            state: RwLock::default(),
        };
        match mirror.last_served() {
            Ok(refs) => mirror.state.write().served = Some(mirror.view_of(refs)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => tracing::warn!("cannot use the mirror of {}: {}", mirror.remote, mirror.on_disk(error)),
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

    pub fn is_settled(&self) -> bool {
        let state = self.state.read();
        state.served.is_some() || state.failure.is_some()
    }

    pub fn view_of(&self, refs: Refs) -> Arc<View> {
        let objects = Objects::new(self.folder.join(REPOSITORY), self.remote.to_string(), self.caches.clone());
        Arc::new(View::new(refs, objects))
    }

    /// Fetches on a thread of its own, which unlike the runtime's blocking pool does not hold up an exit.
    pub fn start_fetch(self: &Arc<Self>, then: impl FnOnce(&Mirror, Result<Refs, String>) + Send + 'static) {
        let mirror = self.clone();
        let deadline = Instant::now() + self.patience;
        let work = move || {
            let fetched = mirror.fetch(deadline).map_err(|cause| match Instant::now() < deadline {
                true => format!("cannot fetch {}: {}", mirror.remote, harmless(&cause)),
                false => mirror.overdue(),
            });
            then(&mirror, fetched);
        };
        if let Err(error) = std::thread::Builder::new().name("git-fetch".into()).spawn(work) {
            self.record(Err(format!("cannot start a thread to fetch {}: {error}", self.remote)));
        }
    }

    pub fn overdue(&self) -> String {
        let seconds = self.patience.as_secs();
        format!("cannot fetch {}: it took more than {seconds} s (saltern: git_fetch_seconds)", self.remote)
    }

    /// Serves what was fetched, or logs a failure unless it is the last one again. Says whether any ref changed.
    pub fn record(&self, fetched: Result<Refs, String>) -> bool {
        let refs = match fetched {
            Ok(refs) => refs,
            Err(failure) => {
                let earlier = self.state.write().failure.replace(failure.clone());
                if earlier.as_ref() != Some(&failure) {
                    let serving = |_| format!("{failure}; serving the last good commits");
                    tracing::error!("{}", self.view().map_or_else(|nothing| nothing, serving));
                }
                return false;
            }
        };
        let changed = !self.view().is_ok_and(|view| *view.refs() == refs);
        if changed && let Err(error) = self.save(&refs) {
            tracing::error!("cannot record the commits of {} for the next start: {}", self.remote, self.on_disk(error));
        }
        let mut state = self.state.write();
        if changed {
            state.served = Some(self.view_of(refs));
        }
        let recovered = state.failure.take().is_some();
        drop(state);
        if recovered {
            tracing::warn!("{} can be fetched again", self.remote);
        }
        if changed {
            tracing::info!("serving new commits of {}", self.remote);
        }
        changed
    }

    fn fetch(&self, deadline: Instant) -> Result<Refs, String> {
        let _lock = self.lock(deadline).map_err(|error| self.on_disk(error))?;
        let repository = self.open_repository().map_err(|error| self.on_disk(error))?;
        fetch::fetch(&repository, &self.remote, deadline)
    }

    /// The kernel frees the lock when its holder dies, so none is ever stale.
    fn lock(&self, deadline: Instant) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let folder = File::open(&self.folder)?;
        loop {
            match folder.try_lock() {
                Ok(()) => return Ok(folder),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Needs the lock, which proves that whatever is half-written was left by a dead process.
    fn open_repository(&self) -> io::Result<git2::Repository> {
        let path = self.folder.join(REPOSITORY);
        if path.exists() {
            remove_leftovers(&path)?;
        }
        let create = || {
            let repository = git2::Repository::init_bare(&path)?;
            // The record of what is served must never outlive the objects that it names.
            repository.config()?.set_bool("core.fsyncObjectFiles", true)?;
            Ok(repository)
        };
        let opened = git2::Repository::open_bare(&path).or_else(|_| create());
        opened.map_err(|error: git2::Error| io::Error::other(error.message()))
    }

    fn last_served(&self) -> io::Result<Refs> {
        let text = fs::read_to_string(self.folder.join(SERVED))?;
        fs::metadata(self.folder.join(REPOSITORY))?;
        text.parse().map_err(io::Error::other)
    }

    fn save(&self, refs: &Refs) -> io::Result<()> {
        let draft = self.folder.join("served.draft");
        let mut file = File::create(&draft)?;
        file.write_all(refs.to_string().as_bytes())?;
        file.sync_all()?;
        fs::rename(draft, self.folder.join(SERVED))
    }

    fn on_disk(&self, error: io::Error) -> String {
        format!("{}: {error}", self.folder.display())
    }
}

/// Removes libgit2's lock files and unfinished packs.
fn remove_leftovers(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        let name = name.to_string_lossy();
        if entry.file_type()?.is_dir() {
            remove_leftovers(&entry.path())?;
        } else if name.ends_with(".lock") || name.starts_with("pack_git2_") && folder.ends_with("objects/pack") {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
