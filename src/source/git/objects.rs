//! Directories and files of a mirror, cached by object id, so that commits and branches share what they have in
//! common and nothing can go stale.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use git2::{FileMode, Oid, Repository};
use parking_lot::Mutex;

use super::attributes::{self, Rules};
use super::packs;
use super::store::Store;
use crate::config::Limits;
use crate::model::RelPath;
use crate::model::text::sanitize;
use crate::source::too_large;
use crate::util::cache::Cache;

/// An open repository holds pack indexes and delta bases that no option of libgit2 bounds in total.
const OPEN_REPOSITORIES: usize = 4;
const REPOSITORY_WEIGHT: usize = 1 << 20;
const BYTES_PER_NAME: usize = 80;
pub const MAX_LINK_BYTES: usize = 4096;
const MAX_RULES_BYTES: usize = 16 << 20;
/// How much larger a `.gitattributes` is once it is parsed.
const RULES_GROWTH: usize = 8;
/// A file up to this size is not worth streaming.
const SMALL_BYTES: u64 = 256 << 10;

/// Shared by all mirrors.
pub struct Caches {
    attributes: Cache<Arc<Rules>>,
    blobs: Cache<Arc<Vec<u8>>>,
    folders: Cache<Arc<Folder>>,
    listings: Cache<Arc<Vec<RelPath>>>,
    repositories: Cache<Arc<Mutex<Repository>>>,
    pub max_entries: usize,
}

/// Reads one store's objects through the shared caches.
pub struct Objects {
    /// The URL without credentials.
    pub remote: String,
    pub caches: Arc<Caches>,
    pub store: Arc<Store>,
    /// Each view opens the repository afresh, since packs come and go between fetches.
    serial: u64,
}

/// The entries of one git tree, by name.
pub struct Folder {
    pub id: Oid,
    pub names: HashMap<Arc<str>, Node, foldhash::fast::RandomState>,
}

/// One entry of a git tree.
#[derive(Clone, Copy)]
pub enum Node {
    File { id: Oid, is_executable: bool },
    Link(Oid),
    Folder(Oid),
}

impl Caches {
    pub fn new(limits: &Limits) -> Self {
        let quarter = limits.git_cache_bytes / 4;
        Caches {
            attributes: Cache::new("git_attributes", quarter / 4),
            blobs: Cache::new("git_blobs", 2 * quarter - quarter / 4),
            folders: Cache::new("git_trees", quarter),
            listings: Cache::new("git_listings", quarter),
            repositories: Cache::new("git_repositories", OPEN_REPOSITORIES * REPOSITORY_WEIGHT + REPOSITORY_WEIGHT / 2),
            max_entries: limits.tree_entries,
        }
    }

    pub fn listing(
        &self,
        key: &[u8],
        list: impl FnOnce() -> Result<Vec<RelPath>, String>,
    ) -> Result<Arc<Vec<RelPath>>, String> {
        self.listings.get_or_make(key, || {
            let files = list()?;
            let bytes = files.iter().map(|path| path.as_str().len() + BYTES_PER_NAME).sum();
            Ok((Arc::new(files), bytes))
        })
    }
}

impl Objects {
    pub fn new(store: Arc<Store>, remote: String, caches: Arc<Caches>) -> Self {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        Objects { remote, caches, store, serial: SERIAL.fetch_add(1, Ordering::Relaxed) }
    }

    /// Leaves out submodules, whose files are not in the repository, and names that no path can hold.
    pub fn folder(&self, id: Oid) -> Result<Arc<Folder>, String> {
        let read = |repository: &Repository| {
            let names: HashMap<_, _, _> = repository.find_tree(id)?.iter().filter_map(|entry| named(&entry)).collect();
            let bytes = names.keys().map(|name| name.len() + BYTES_PER_NAME).sum();
            Ok((Arc::new(Folder { id, names }), bytes))
        };
        self.caches.folders.get_or_make(id.as_bytes(), || self.with_repository(read))
    }

    /// The folder's `.gitattributes`. git follows no link of that name.
    pub fn rules(&self, folder: &Folder) -> Result<Option<Arc<Rules>>, String> {
        let Some(&Node::File { id, .. }) = folder.names.get(attributes::FILE_NAME) else { return Ok(None) };
        let read = || {
            let too_large = || too_large(&format!("{} in {}", attributes::FILE_NAME, self.remote), MAX_RULES_BYTES);
            let text = self.blob(id, MAX_RULES_BYTES)?.ok_or_else(too_large)?;
            Ok((Arc::new(Rules::parse(&String::from_utf8_lossy(&text))), text.len() * RULES_GROWTH))
        };
        self.caches.attributes.get_or_make(id.as_bytes(), read).map(Some)
    }

    /// `None` if it is over `max_bytes`, in which case it is not loaded.
    pub fn blob(&self, id: Oid, max_bytes: usize) -> Result<Option<Arc<Vec<u8>>>, String> {
        if let Some(content) = self.caches.blobs.get(id.as_bytes()) {
            return Ok((content.len() <= max_bytes).then_some(content));
        }
        self.with_repository(|repository| {
            if repository.odb()?.read_header(id)?.0 > max_bytes {
                return Ok(None);
            }
            let content = Arc::new(repository.find_blob(id)?.content().to_vec());
            self.caches.blobs.insert(id.as_bytes(), content.clone(), content.len());
            Ok(Some(content))
        })
    }

    pub fn size(&self, id: Oid) -> Result<u64, String> {
        self.with_repository(|repository| Ok(repository.odb()?.read_header(id)?.0 as u64))
    }

    /// A large file is in memory whole only if git stores it as a change to another.
    pub fn copy(&self, id: Oid, out: &mut impl Write) -> Result<(), String> {
        let size = self.size(id)?;
        let copied = match (size > SMALL_BYTES).then(|| packs::open_blob(&self.store.path, id)).flatten() {
            Some(mut stream) => io::copy(&mut stream, out),
            None => self.with_repository(|repository| Ok(io::copy(&mut repository.find_blob(id)?.content(), out)))?,
        };
        let cut_short = || io::Error::new(ErrorKind::UnexpectedEof, "it is cut short");
        copied.and_then(|length| if length == size { Ok(()) } else { Err(cut_short()) }).map_err(|error| {
            // These come from inflating, never from writing.
            if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::UnexpectedEof) {
                self.store.report_damage(&format!("{id}: {error}"));
            }
            format!("cannot copy {id} from the mirror of {}: {error}", self.remote)
        })
    }

    /// An error counts as damage, for which the mirror is fetched afresh.
    pub fn with_repository<T>(&self, read: impl FnOnce(&Repository) -> Result<T, git2::Error>) -> Result<T, String> {
        let open = || Ok((Arc::new(Mutex::new(Repository::open_bare(&self.store.path)?)), REPOSITORY_WEIGHT));
        let repository =
            self.store.watch().and_then(|()| self.caches.repositories.get_or_make(&self.serial.to_le_bytes(), open));
        repository.and_then(|repository| read(&repository.lock())).map_err(|error| {
            self.store.report_damage(error.message());
            format!(
                "cannot read the mirror of {} in {}: {}",
                self.remote,
                self.store.path.display(),
                sanitize(error.message())
            )
        })
    }
}

fn named(entry: &git2::TreeEntry<'_>) -> Option<(Arc<str>, Node)> {
    let is_name = |name: &&str| !["", ".", ".."].contains(name) && !name.contains('/');
    let name = std::str::from_utf8(entry.name_bytes()).ok().filter(is_name)?;
    let node = match entry.filemode() {
        mode if mode == i32::from(FileMode::Commit) => return None,
        mode if mode == i32::from(FileMode::Tree) => Node::Folder(entry.id()),
        mode if mode == i32::from(FileMode::Link) => Node::Link(entry.id()),
        mode => Node::File { id: entry.id(), is_executable: mode == i32::from(FileMode::BlobExecutable) },
    };
    Some((name.into(), node))
}
