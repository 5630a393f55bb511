//! Salt's `roots` backend: which directory supplies a file, and what each list holds.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use openssl::hash::{Hasher, MessageDigest};

use crate::config::Config;
use crate::model::cache::Cache;
use crate::model::text::{harmless, hex, normalize_path};
use crate::model::{RelPath, SaltEnv};
use crate::source::{Directory, Entry, Snapshot};

/// A file changed this lately could change again without its times showing it.
const SETTLED_AFTER_SECONDS: u64 = 2;
const MAX_LINKS: usize = 40;

pub struct Roots {
    config: Arc<Config>,
    digests: Cache<Arc<str>>,
}

/// An open regular file.
pub struct Found {
    pub path: RelPath,
    pub location: String,
    pub file: File,
    pub metadata: Metadata,
}

#[derive(Clone, Copy)]
pub enum Listing {
    Files,
    Dirs,
    EmptyDirs,
}

impl Roots {
    pub fn new(config: Arc<Config>) -> Self {
        Roots { digests: Cache::new(config.limits.file_hash_cache_bytes), config }
    }

    /// The file of the first root that has it, or of root number `index` alone.
    pub fn find(&self, env: &SaltEnv, path: RelPath, index: Option<usize>) -> Result<Option<Found>, String> {
        for (_, root) in self.of(env).enumerate().filter(|(number, _)| index.is_none_or(|index| index == *number)) {
            let location = root.location(path.as_str());
            // Salt matches the patterns against the absolute path here, but the relative one in lists.
            if !self.config.file_ignore.matches(&location)
                && let Some((file, metadata)) = root.open(&path)?
            {
                return Ok(Some(Found { path, location, file, metadata }));
            }
        }
        Ok(None)
    }

    /// In hex, of the kind that `hash_type` names.
    pub fn digest(&self, found: &Found) -> Result<Arc<str>, String> {
        let file = &found.metadata;
        let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()].map(i64::to_le_bytes);
        let key =
            [[file.dev(), file.ino(), file.size()].map(u64::to_le_bytes).as_flattened(), times.as_flattened()].concat();
        if let Some(digest) = self.digests.get(&key) {
            return Ok(digest);
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let digest = hex_digest(&found.file, self.config.hash_type);
        let digest: Arc<str> = digest.map_err(|error| format!("cannot hash {}: {error}", found.name()))?.into();
        if now.abs_diff(file.ctime().unsigned_abs()) >= SETTLED_AFTER_SECONDS {
            self.digests.insert(&key, digest.clone(), digest.len());
        }
        Ok(digest)
    }

    /// In no order, and once for each root that has the path.
    pub fn list(&self, listing: Listing, env: &SaltEnv, prefix: &str) -> Result<Vec<String>, String> {
        let is_empty = |folder: PathBuf| fs::read_dir(folder).is_ok_and(|mut names| names.next().is_none());
        let mut paths = Vec::new();
        self.each(env, prefix, |root, entry| {
            let belongs = match listing {
                Listing::Files => !entry.is_dir,
                Listing::Dirs => entry.is_dir,
                Listing::EmptyDirs => entry.is_dir && is_empty(root.join(entry.path)),
            };
            paths.extend(belongs.then(|| entry.path.to_owned()));
            Ok(())
        })?;
        Ok(paths)
    }

    /// The links that a minion should make as links. One that we follow out of the root is a plain file to it.
    pub fn symlinks(&self, env: &SaltEnv, prefix: &str) -> Result<BTreeMap<String, String>, String> {
        let mut links = BTreeMap::new();
        self.each(env, prefix, |root, entry| {
            if entry.is_link {
                let link = root.join(entry.path);
                let unreadable = |error| format!("cannot read {}: {error}", harmless(&link.to_string_lossy()));
                let target = fs::read_link(&link).map_err(unreadable)?.to_string_lossy().into_owned();
                if !self.config.fileserver_followsymlinks || counts_as_inside(root, &link, &target) {
                    links.insert(entry.path.to_owned(), target);
                }
            }
            Ok(())
        })?;
        Ok(links)
    }

    fn of(&self, env: &SaltEnv) -> impl Iterator<Item = Directory> {
        let paths = self.config.file_roots.serving(env).unwrap_or_default();
        paths.into_iter().map(|path| Directory::new(path, self.config.fileserver_followsymlinks, &self.config.limits))
    }

    /// Visits what lists may show. As in Salt, leaving a directory out does not leave out what is in it.
    fn each(
        &self,
        env: &SaltEnv,
        prefix: &str,
        mut visit: impl FnMut(&Path, &Entry<'_>) -> Result<(), String>,
    ) -> Result<(), String> {
        let config = &self.config;
        self.of(env).try_for_each(|root| {
            root.walk(|entry| {
                let may_enter = entry.is_dir && (config.fileserver_followsymlinks || !entry.is_link);
                if !entry.path.starts_with(prefix) {
                    return Ok(may_enter && prefix.strip_prefix(entry.path).is_some_and(|rest| rest.starts_with('/')));
                }
                let ignored = config.file_ignore.matches(entry.path);
                if !(ignored || entry.is_link && config.fileserver_ignoresymlinks) {
                    visit(root.path(), entry)?;
                }
                // Ignoring a directory such as `lost+found` is how an operator says that it need not be readable.
                let excused = || ignored && fs::read_dir(root.path().join(entry.path)).is_err();
                Ok(may_enter && !excused())
            })
        })
    }
}

impl Found {
    /// For messages.
    pub fn name(&self) -> std::borrow::Cow<'_, str> {
        harmless(&self.location)
    }
}

fn hex_digest(mut file: &File, hash_type: &str) -> io::Result<String> {
    let kind = MessageDigest::from_name(hash_type).ok_or_else(|| io::Error::other("OpenSSL lacks the hash_type"))?;
    let mut hasher = Hasher::new(kind)?;
    io::copy(&mut file, &mut hasher)?;
    Ok(hex(&hasher.finish()?))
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
