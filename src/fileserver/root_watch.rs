//! Remembers which pillar and file roots have had files, so that one that is unmounted never passes for an empty one.

use std::path::Path;

use parking_lot::{Mutex, RwLock};
use tracing::error;

use crate::config::Config;
use crate::config::backends::Backend;
use crate::config::roots::{ANY_ENV, Roots};
use crate::model::glob;
use crate::model::text::sanitize;
use crate::source::Identity;
use crate::store::roots::{Record, RootsFile};

/// Salt's defaults, which a site that keeps everything in git has no reason to make.
const DEFAULTS: [&str; 4] = ["/srv/pillar", "/srv/spm/pillar", "/srv/salt", "/srv/spm/salt"];

/// How far below a root to look for a file. It also ends a circle of links.
const SEARCH_DEPTH: usize = 12;

/// The record of roots, which the file server and the pillar consult before and after they read.
pub struct RootWatch {
    known: RwLock<Record>,
    /// Known roots that a glob missed when the configuration was read, though nobody had deleted them.
    unmatched: RwLock<Vec<String>>,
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
        RootWatch::new(config, known.unwrap_or_default(), Some(file))
    }

    /// A user who may not read the record gets the warning about a root that does not exist.
    pub fn of_command(config: &Config) -> Self {
        RootWatch::new(config, RootsFile::new(&config.cachedir).read().unwrap_or_default(), None)
    }

    fn new(config: &Config, known: Record, file: Option<RootsFile>) -> Self {
        let watch = RootWatch {
            known: known.into(),
            unmatched: RwLock::default(),
            lost_roots: Mutex::default(),
            file: file.map(Mutex::new),
        };
        watch.forget_others(config);
        watch
    }

    /// Keeps only the roots that `config` has, and those of its patterns that seem to be unmounted.
    pub fn forget_others(&self, config: &Config) {
        let is_named = |path: &str| in_use(config).any(|roots| roots.watched(None).any(|other| other == path));
        let globs: Vec<_> = in_use(config).flat_map(|roots| &roots.globs).map(|(_, glob)| glob.clone()).collect();
        let dynamic: Vec<_> =
            in_use(config).flat_map(Roots::dynamic_patterns).map(|path| path.replace(ANY_ENV, "*")).collect();
        let is_among = |patterns: &[String], path: &str| patterns.iter().any(|pattern| fits(pattern, path));
        let others: Vec<_> = self.known.read().keys().filter(|path| !is_named(path)).cloned().collect();
        let (mut unmatched, count) = (Vec::new(), self.known.read().len());
        for path in others {
            if is_among(&globs, &path) && !self.was_deleted(&path) {
                unmatched.push(path);
            } else if !is_among(&dynamic, &path) || self.was_deleted(&path) {
                self.known.write().remove(&path);
            }
        }
        *self.unmatched.write() = unmatched;
        if self.known.read().len() < count {
            self.save();
        }
    }

    /// An error if a root of `env`, or with `None` of any environment, is gone.
    pub fn look(&self, roots: &Roots, env: Option<&str>) -> Result<RootIdentities, String> {
        if let Some(loss) = self.unmatched_in(roots, env).into_iter().next() {
            return Err(loss);
        }
        let mut found: RootIdentities =
            roots.watched(env).map(|path| self.look_at(roots, path)).collect::<Result<_, _>>()?;
        for path in roots.dynamic(env) {
            found.push(match self.look_at(roots, &path) {
                // An environment that `__env__` serves ends when its directory is deleted.
                Err(_) if self.was_deleted(&path) => {
                    self.known.write().remove(&path);
                    self.save();
                    None
                }
                outcome => outcome?,
            });
        }
        Ok(found)
    }

    /// One line for each root that the globs of `env` would have matched, had it been there.
    fn unmatched_in(&self, roots: &Roots, env: Option<&str>) -> Vec<String> {
        let serves = |own: &str| env.is_none_or(|env| own == env || own == ANY_ENV && roots.named(env).is_none());
        let loss = |path: &String| {
            roots.globs.iter().find(|(own, pattern)| serves(own) && fits(pattern, path))?;
            let shown = sanitize(path);
            let option = roots.option;
            Some(format!(
                "{shown} has served files, and was gone when the glob in {option} was matched; \
                 bring it back, or delete what is left of it, and reload"
            ))
        };
        self.unmatched.read().iter().filter_map(loss).collect()
    }

    /// Whether a root that a pattern stands for was removed on purpose. An unmount leaves an empty directory or a
    /// dangling link somewhere on the way to it, or else takes the directory above the pattern, which is watched too.
    fn was_deleted(&self, root: &str) -> bool {
        let root = Path::new(root);
        let Some(nearest) = root.ancestors().find(|path| path.symlink_metadata().is_ok()) else { return false };
        let known = nearest.to_str().and_then(|path| self.known.read().get(path).copied()).map(Identity);
        let is_same = known.is_some() && Identity::of(nearest).ok().flatten() == known;
        let is_below_loss = |path: &Path| path.to_str().is_some_and(|path| self.known.read().contains_key(path));
        let skips_known = root.ancestors().skip(1).take_while(|path| *path != nearest).any(is_below_loss);
        let is_mounted = || nearest.join(".git").exists() || has_content(nearest, SEARCH_DEPTH);
        nearest != root && !skips_known && (is_same || is_mounted())
    }

    /// Whether [`RootWatch::look`] would find nothing new, if the kernel can tell without waiting.
    /// `supplier` is the file that was found, if any. The root that has it is plainly not gone.
    pub fn is_unchanged(&self, roots: &Roots, env: &str, supplier: Option<&str>) -> bool {
        let is_supplier = |root| supplier.is_some_and(|file| Path::new(file).starts_with(root));
        if !self.unmatched.read().is_empty() {
            return false;
        }
        let known = self.known.read();
        let dynamic = roots.dynamic(Some(env));
        roots.watched(Some(env)).chain(dynamic.iter().map(String::as_str)).all(|path| match known.get(path) {
            Some(_) if is_supplier(path) => true,
            Some(identity) => Identity::at_a_glance(Path::new(path)) == Some(Identity(*identity)),
            None => !is_supplier(path),
        })
    }

    /// One line for each root that is gone.
    pub fn lost_roots(&self, config: &Config) -> Vec<String> {
        let of = |roots| Roots::watched(roots, None).filter_map(move |path| self.look_at(roots, path).err());
        let mut lost_roots: Vec<_> = in_use(config).flat_map(of).collect();
        lost_roots.extend(in_use(config).flat_map(|roots| self.unmatched_in(roots, None)));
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
        let option = roots.option;
        let shown = sanitize(path);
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
        // A `.gitkeep` shows a checkout in which the directory is empty on purpose.
        let is_kept_empty = || known.is_some() && Path::new(path).join(".gitkeep").exists();
        match found.filter(|_| has_content(Path::new(path), SEARCH_DEPTH) || is_kept_empty()) {
            Some(identity) => {
                self.known.write().insert(path.to_owned(), identity.0);
                self.save();
            }
            None if known.is_some() => {
                let state = if found.is_some() { "an empty directory has taken its place" } else { "it is gone" };
                let remedy = match roots.globs.iter().any(|(_, pattern)| fits(pattern, path)) {
                    true => format!("delete what is left of it and reload, which matches the glob in {option} anew"),
                    false if roots.watched(None).any(|other| other == path) => format!("take it out of {option}"),
                    false => "delete what is left of it".into(),
                };
                return Err(format!("{shown} has served files, and {state}; bring it back, or {remedy}"));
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
    config.pillar.all_roots().chain(files)
}

/// As in a shell, a wildcard stands for part of one name.
fn fits(pattern: &str, path: &str) -> bool {
    let pattern = Path::new(pattern);
    let path = Path::new(path);
    pattern.iter().count() == path.iter().count()
        && pattern.iter().zip(path).all(|(part, name)| glob::matches(&part.to_string_lossy(), &name.to_string_lossy()))
}

/// Whether there is more than people leave beneath a mount: empty directories, hidden files and empty markers.
fn has_content(path: &Path, depth: usize) -> bool {
    let Ok(entries) = std::fs::read_dir(path) else {
        let is_sls = path.extension().is_some_and(|extension| extension == "sls");
        return path.metadata().is_ok_and(|found| found.is_file() && (found.len() > 0 || is_sls));
    };
    let mut shown = entries.flatten().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    depth > 0 && shown.any(|entry| has_content(&entry.path(), depth - 1))
}
