//! Remembers which pillar and file roots have had files, so that one that is unmounted never passes for an empty one.

use std::path::Path;

use parking_lot::{Mutex, RwLock};
use tracing::error;

use crate::config::Config;
use crate::config::gitfs::Backend;
use crate::config::roots::Roots;
use crate::model::text::sanitize;
use crate::source::Identity;
use crate::store::roots::{Record, RootsFile};

/// Salt's defaults, which a site that keeps everything in git has no reason to make.
const DEFAULTS: [&str; 4] = ["/srv/pillar", "/srv/spm/pillar", "/srv/salt", "/srv/spm/salt"];

pub struct RootWatch {
    known: RwLock<Record>,
    lost_roots: Mutex<Vec<String>>,
    /// `None` for a command, which leaves the record to the daemon.
    file: Option<Mutex<RootsFile>>,
}

/// What was found at each of some roots. It differs once one has been replaced.
pub type RootIdentities = Vec<Option<Identity>>;

impl RootWatch {
    pub fn of_daemon(config: &Config) -> Self {
        let file = RootsFile::new(&config.cachedir);
        let known = file.read().inspect_err(|error| error!("{error}; a root that is gone will pass for empty"));
        let watch = RootWatch {
            known: known.unwrap_or_default().into(),
            lost_roots: Mutex::default(),
            file: Some(file.into()),
        };
        watch.forget_others(config);
        watch
    }

    /// A user who may not read the record gets the warning about a root that does not exist.
    pub fn of_command(config: &Config) -> Self {
        let known = RootsFile::new(&config.cachedir).read().unwrap_or_default();
        RootWatch { known: known.into(), lost_roots: Mutex::default(), file: None }
    }

    /// Keeps only the roots that `config` has.
    pub fn forget_others(&self, config: &Config) {
        let is_in_use = |path: &str| in_use(config).any(|roots| roots.watched(None).any(|other| other == path));
        let count = self.known.read().len();
        self.known.write().retain(|path, _| is_in_use(path));
        if self.known.read().len() < count {
            self.save();
        }
    }

    /// An error if a root of `env`, or with `None` of any environment, is gone.
    pub fn look(&self, roots: &Roots, env: Option<&str>) -> Result<RootIdentities, String> {
        roots.watched(env).map(|path| self.look_at(roots, path)).collect()
    }

    /// Whether [`RootWatch::look`] would find nothing new, if the kernel can tell without waiting.
    /// `supplier` is the file that was found, if any.
    pub fn is_unchanged(&self, roots: &Roots, env: &str, supplier: Option<&str>) -> bool {
        let known = self.known.read();
        roots.watched(Some(env)).all(|path| match known.get(path) {
            Some(identity) => Identity::at_a_glance(Path::new(path)) == Some(Identity(*identity)),
            None => supplier.is_none_or(|file| !Path::new(file).starts_with(path)),
        })
    }

    /// One line for each root that is gone.
    pub fn lost_roots(&self, config: &Config) -> Vec<String> {
        let of = |roots| Roots::watched(roots, None).filter_map(move |path| self.look_at(roots, path).err());
        let mut lost_roots: Vec<_> = in_use(config).flat_map(of).collect();
        lost_roots.dedup();
        self.lost_roots.lock().clone_from(&lost_roots);
        lost_roots
    }

    /// What [`RootWatch::lost_roots`] last gave.
    pub fn last_lost_roots(&self) -> Vec<String> {
        self.lost_roots.lock().clone()
    }

    /// One line for each root that has never existed.
    pub fn absent_roots(&self, config: &Config) -> Vec<String> {
        in_use(config).flat_map(|roots| self.absent_in(config, roots, None)).collect()
    }

    pub fn absent_in(&self, config: &Config, roots: &Roots, env: Option<&str>) -> Vec<String> {
        let has_git = match std::ptr::eq(roots, &config.file_roots) {
            true => !config.gitfs.remotes.is_empty(),
            false => config.pillar.git_entries().next().is_some(),
        };
        let is_excused = |path: &str| DEFAULTS.contains(&path) && (has_git || config.places.of(roots.option).is_none());
        let is_absent = |path: &str| !self.known.read().contains_key(path) && !Path::new(path).is_dir();
        let doubtful = roots.written(env).filter(|path| !is_excused(path) && is_absent(path));
        let option = roots.option;
        doubtful
            .map(|path| format!("{option} has {}, which is no directory, so it counts as empty", sanitize(path)))
            .collect()
    }

    fn look_at(&self, roots: &Roots, path: &str) -> Result<Option<Identity>, String> {
        let known = self.known.read().get(path).copied().map(Identity);
        let (option, shown) = (roots.option, sanitize(path));
        let failed = |error| format!("cannot read {shown}, which is in {option}: {error}");
        let found = match Identity::of(Path::new(path)) {
            // Whoever reads it meets the fault too, and knows better what to say.
            Err(_) if known.is_none() => return Ok(None),
            found => found.map_err(failed)?,
        };
        // An operator who deletes every file of a root has meant to. What an unmount leaves is another directory.
        if found == known {
            return Ok(found);
        }
        let has_files = || std::fs::read_dir(path).is_ok_and(|mut names| names.next().is_some());
        match found.filter(|_| has_files()) {
            Some(identity) => {
                self.known.write().insert(path.to_owned(), identity.0);
                self.save();
            }
            None if known.is_some() => {
                let state = if found.is_some() { "an empty directory has taken its place" } else { "it is gone" };
                return Err(format!(
                    "{shown} has served files, and {state}; bring it back, or take it out of {option}"
                ));
            }
            None => {}
        }
        Ok(found)
    }

    fn save(&self) {
        let Some(file) = self.file.as_ref().map(Mutex::lock) else { return };
        let known = self.known.read().clone();
        _ = file.write(&known).inspect_err(|error| error!("{error}; after a restart, a lost root may pass for empty"));
    }
}

fn in_use(config: &Config) -> impl Iterator<Item = &Roots> {
    let files = config.fileserver_backend.contains(&Backend::Roots).then_some(&config.file_roots);
    [&config.pillar.roots].into_iter().chain(files)
}
