//! Salt's `roots` backend: which directory supplies a file, and what each list holds.
//!
//! In Salt 3007: `salt.fileserver.roots.find_file`, `salt.fileserver.roots._file_lists`.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::content::{Found, Source};
use super::lists::{Lists, Sorted};
use super::root_watch::RootWatch;
use super::{ATTEMPTS, FileError, IoMode, Listing, Wanted};
use crate::config::Config;
use crate::model::SaltEnv;
use crate::model::text::{normalize_path, sanitize};
use crate::source::{Directory, Entry, Snapshot, Witnesses};

const MAX_LINKS: usize = 40;

/// The `roots` backend, with its cache of lists.
pub struct Roots {
    config: Arc<Config>,
    pub watch: Arc<RootWatch>,
    lists: Lists,
}

impl Roots {
    pub fn new(config: Arc<Config>, watch: Arc<RootWatch>) -> Self {
        let lists = Lists::new("file_list", config.limits.file_list_cache_bytes, config.cachedir.clone());
        Roots { lists, config, watch }
    }

    pub fn clear(&self) {
        self.lists.clear();
    }

    /// The file of the first root that has it.
    pub fn find(&self, wanted: &Wanted, io_mode: IoMode) -> Result<Option<Found>, FileError> {
        if io_mode != IoMode::NonBlocking {
            return self.watching(&wanted.env, || self.search(wanted, io_mode));
        }
        let found = self.search(wanted, io_mode)?;
        let supplier = found.as_ref().map(|found| found.location.as_str());
        let is_sure = self.watch.is_unchanged(&self.config.file_roots, wanted.env.as_str(), supplier);
        if is_sure { Ok(found) } else { Err(FileError::WouldWait) }
    }

    /// One list for each root of `env`.
    pub fn lists(&self, listing: Listing, env: &SaltEnv, prefix: &str) -> Result<Vec<Sorted>, String> {
        self.watching(env, || self.of(env).map(|root| self.list_of(&root, listing, prefix)).collect())
    }

    pub fn symlinks(&self, env: &SaltEnv, prefix: &str) -> Result<BTreeMap<String, String>, String> {
        self.watching(env, || self.find_symlinks(env, prefix))
    }

    /// Fails if a root is gone, and reads again if one was replaced meanwhile.
    fn watching<T, E: From<String>>(&self, env: &SaltEnv, read: impl Fn() -> Result<T, E>) -> Result<T, E> {
        let look = || self.watch.look(&self.config.file_roots, Some(env.as_str()));
        for _ in 0..ATTEMPTS {
            let before = look()?;
            let found = read();
            if look()? == before {
                return found;
            }
        }
        Err(format!("a root of the environment '{env}' was replaced each time that it was read").into())
    }

    fn search(&self, Wanted { env, path, index }: &Wanted, io_mode: IoMode) -> Result<Option<Found>, FileError> {
        for (_, root) in self.of(env).enumerate().filter(|(number, _)| index.is_none_or(|index| index == *number)) {
            let location = root.location(path.as_str());
            // Salt matches the patterns against the absolute path here, but the relative one in lists.
            if self.config.file_ignore.matches(&location) {
                continue;
            }
            let source = match io_mode {
                IoMode::NonBlocking => {
                    root.glance(path).ok_or(FileError::WouldWait)?.map(|metadata| Source::Disk(None, metadata))
                }
                IoMode::Brief | IoMode::Blocking => {
                    root.open(path)?.map(|(file, metadata)| Source::Disk(Some(file), metadata))
                }
            };
            if let Some(source) = source {
                return Ok(Some(Found::new(path, location, "roots", source)));
            }
        }
        Ok(None)
    }

    /// A list is used again only while none of the directories behind it has changed.
    fn list_of(&self, root: &Directory, listing: Listing, prefix: &str) -> Result<Sorted, String> {
        let key = [&[listing as u8], root.path().as_os_str().as_bytes(), b"\0", prefix.as_bytes()].concat();
        let is_empty = |folder: PathBuf| fs::read_dir(folder).is_ok_and(|mut names| names.next().is_none());
        self.lists.get_or_make(&key, |found| {
            self.each(root, prefix, |entry| {
                let belongs = match listing {
                    Listing::Files => !entry.is_dir,
                    Listing::Dirs => entry.is_dir,
                    Listing::EmptyDirs => entry.is_dir && is_empty(root.path().join(entry.path)),
                    Listing::Links => entry.is_link,
                };
                if belongs {
                    found.add(entry.path);
                }
            })
        })
    }

    /// The links that a minion should make as links. One that we follow out of the root is a plain file to it.
    fn find_symlinks(&self, env: &SaltEnv, prefix: &str) -> Result<BTreeMap<String, String>, String> {
        let mut links = BTreeMap::new();
        for root in self.of(env) {
            for path in self.list_of(&root, Listing::Links, prefix)?.paths() {
                let link = root.path().join(path);
                let unreadable = |error| format!("cannot read {}: {error}", sanitize(&link.to_string_lossy()));
                let target = fs::read_link(&link).map_err(unreadable)?.to_string_lossy().into_owned();
                if !self.config.fileserver_followsymlinks || counts_as_inside(root.path(), &link, &target) {
                    links.insert(path.to_owned(), target);
                }
            }
        }
        Ok(links)
    }

    fn of(&self, env: &SaltEnv) -> impl Iterator<Item = Directory> {
        let paths = self.config.file_roots.serving(env).unwrap_or_default();
        paths.into_iter().map(|path| Directory::new(path, self.config.fileserver_followsymlinks, &self.config.limits))
    }

    /// Visits what lists may show. As in Salt, leaving a directory out does not leave out what is in it.
    fn each(&self, root: &Directory, prefix: &str, mut visit: impl FnMut(&Entry<'_>)) -> Result<Witnesses, String> {
        let config = &self.config;
        let mut witnesses = Witnesses::default();
        root.walk_noting(Some(&mut witnesses), |entry| {
            let may_enter = entry.is_dir && (config.fileserver_followsymlinks || !entry.is_link);
            if !entry.path.starts_with(prefix) {
                return Ok(may_enter && prefix.strip_prefix(entry.path).is_some_and(|rest| rest.starts_with('/')));
            }
            let ignored = config.file_ignore.matches(entry.path);
            if !(ignored || entry.is_link && config.fileserver_ignoresymlinks) {
                visit(entry);
            }
            // Ignoring a directory such as `lost+found` is how an operator says that it need not be readable.
            let excused = || ignored && fs::read_dir(root.path().join(entry.path)).is_err();
            Ok(may_enter && !excused())
        })?;
        Ok(witnesses)
    }
}

/// Salt starts a target that begins with `..` from the link itself, one level too deep. States rely on the outcome.
fn counts_as_inside(root: &Path, link: &Path, target: &str) -> bool {
    let start = if target.starts_with("..") { link } else { link.parent().unwrap_or(link) };
    let end = normalize_path(&start.join(target).to_string_lossy());
    real_path(Path::new(&end), &mut 0).starts_with(real_path(root, &mut 0))
}

/// Resolves links as far as they lead, even to what does not exist.
fn real_path(path: &Path, links: &mut usize) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return path.to_owned() };
        let parent = real_path(parent, links);
        match fs::read_link(parent.join(name)) {
            Ok(target) if *links < MAX_LINKS => {
                *links += 1;
                real_path(&parent.join(target), links)
            }
            _ => parent.join(name),
        }
    })
}
