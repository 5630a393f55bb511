//! Building and keeping lists of paths. A list is kept as the msgpack array that a reply needs, and a long one on disk,
//! so that its cost stays in proportion to its length.

use std::fs::File;
use std::hash::BuildHasher;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use crate::model::Packed;
use crate::model::pack::{Pack, array_header};
use crate::source::Witnesses;
use crate::util::cache::Cache;

/// Anything longer goes to disk.
const MAX_MEMORY_BYTES: usize = 64 << 10;
/// The disk that a cache may use for each byte of its limit.
const DISK_PER_BYTE: u64 = 128;
/// Lists that can be made at once.
const TURNS: usize = 32;

/// Paths as they are found: in any order, and perhaps repeated.
#[derive(Default)]
pub struct Unsorted {
    text: String,
    paths: Vec<Range<usize>>,
}

/// A packed array of paths, sorted and without repeats.
pub struct Sorted(Vec<u8>);

/// The lists of one backend.
pub struct Lists {
    cache: Cache<Arc<Entry>>,
    /// Whoever makes a list holds one of these, chosen by its key. Others who want it wait and share the result.
    turns: [Mutex<()>; TURNS],
    folder: PathBuf,
    max_disk_bytes: u64,
    /// The file to which long lists are added, and its length. It has no name, and goes with the last list in it.
    shelf: Mutex<(Weak<File>, u64)>,
}

struct Entry {
    paths: Kept,
    /// The record of its [`Witnesses`]. Without one, it serves only those who asked before it was begun.
    witnesses: Option<Kept>,
    begun: Instant,
}

enum Kept {
    InMemory(Box<[u8]>),
    OnDisk { file: Arc<File>, start: u64, length: usize },
}

impl Unsorted {
    pub fn add(&mut self, path: &str) {
        let start = self.text.len();
        self.text.push_str(path);
        self.paths.push(start..self.text.len());
    }

    pub fn sorted(self) -> Sorted {
        let mut paths: Vec<&str> = self.paths.into_iter().map(|range| &self.text[range]).collect();
        paths.sort_unstable();
        Sorted::of(paths)
    }
}

impl Sorted {
    /// All paths of all `lists`.
    pub fn join(mut lists: Vec<Sorted>) -> Sorted {
        lists.retain(|list| list.0 != Packed::EMPTY_ARRAY.raw());
        if lists.len() == 1 {
            return lists.swap_remove(0);
        }
        let mut paths: Vec<&str> = lists.iter().flat_map(Sorted::paths).collect();
        // This sort merges runs that are already in order.
        paths.sort();
        Sorted::of(paths)
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        Packed::parse(&self.0).into_iter().flat_map(Packed::items).filter_map(Packed::str)
    }

    pub fn into_packed(self) -> Vec<u8> {
        self.0
    }

    fn of(mut paths: Vec<&str>) -> Sorted {
        const HEADER_BYTES: usize = 5;
        paths.dedup();
        let mut packed = Vec::with_capacity(paths.iter().map(|path| HEADER_BYTES + path.len()).sum());
        array_header(&mut packed, paths.len());
        for path in paths {
            path.pack(&mut packed);
        }
        Sorted(packed)
    }
}

impl Lists {
    /// `name` labels the cache's metrics. Long lists go into `folder`.
    pub fn new(name: &'static str, limit: usize, folder: PathBuf) -> Self {
        Lists {
            cache: Cache::new(name, limit),
            turns: Default::default(),
            folder,
            max_disk_bytes: (limit as u64).saturating_mul(DISK_PER_BYTE),
            shelf: Mutex::default(),
        }
    }

    pub fn clear(&self) {
        self.cache.clear();
    }

    /// The list that is kept under `key`, while its witnesses hold. Otherwise `find` adds the paths of a new one.
    pub fn get_or_make(
        &self,
        key: &[u8],
        find: impl FnOnce(&mut Unsorted) -> Result<Witnesses, String>,
    ) -> Result<Sorted, String> {
        let asked = Instant::now();
        if let Some(list) = self.recall(key, asked) {
            return Ok(list);
        }
        let turn = &self.turns[foldhash::fast::FixedState::default().hash_one(key) as usize % TURNS];
        let _turn = match turn.try_lock() {
            Some(turn) => turn,
            None => {
                let turn = turn.lock();
                if let Some(list) = self.recall(key, asked) {
                    return Ok(list);
                }
                turn
            }
        };
        let begun = Instant::now();
        let mut found = Unsorted::default();
        let witnesses = find(&mut found)?.into_record();
        let list = found.sorted();
        let paths = match witnesses {
            Some(_) => self.keep(&list.0),
            // It is of use for too short a time to be worth writing.
            None => Kept::InMemory(list.0.as_slice().into()),
        };
        let witnesses = witnesses.map(|record| self.keep(&record));
        let bytes = size_of::<Entry>() + paths.memory_bytes() + witnesses.as_ref().map_or(0, Kept::memory_bytes);
        self.cache.insert(key, Arc::new(Entry { paths, witnesses, begun }), bytes);
        Ok(list)
    }

    /// A list that cannot be read back is made again.
    fn recall(&self, key: &[u8], asked: Instant) -> Option<Sorted> {
        let entry = self.cache.get(key)?;
        let is_current = entry.begun > asked || Witnesses::still_hold(&entry.witnesses.as_ref()?.read().ok()?);
        if is_current { entry.paths.read().ok().map(Sorted) } else { None }
    }

    /// What the disk refuses stays in memory, if the cache has room for it.
    fn keep(&self, bytes: &[u8]) -> Kept {
        let on_disk = if bytes.len() > MAX_MEMORY_BYTES { self.shelve(bytes).ok() } else { None };
        on_disk.unwrap_or_else(|| Kept::InMemory(bytes.into()))
    }

    fn shelve(&self, bytes: &[u8]) -> io::Result<Kept> {
        let mut shelf = self.shelf.lock();
        let (file, start) = match shelf.0.upgrade() {
            Some(file) if shelf.1 + bytes.len() as u64 <= self.max_disk_bytes => (file, shelf.1),
            full => {
                if full.is_some() {
                    self.cache.clear();
                }
                (Arc::new(tempfile::tempfile_in(&self.folder)?), 0)
            }
        };
        if let Err(error) = file.write_all_at(bytes, start) {
            _ = file.set_len(start);
            return Err(error);
        }
        *shelf = (Arc::downgrade(&file), start + bytes.len() as u64);
        Ok(Kept::OnDisk { file, start, length: bytes.len() })
    }
}

impl Kept {
    fn read(&self) -> io::Result<Vec<u8>> {
        match self {
            Kept::InMemory(bytes) => Ok(bytes.to_vec()),
            Kept::OnDisk { file, start, length } => {
                let mut bytes = vec![0; *length];
                file.read_exact_at(&mut bytes, *start)?;
                Ok(bytes)
            }
        }
    }

    fn memory_bytes(&self) -> usize {
        match self {
            Kept::InMemory(bytes) => bytes.len(),
            Kept::OnDisk { .. } => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 4096;

    /// Asks for a list of 200 KB, and says whether it had to be made.
    fn is_made(lists: &Lists, key: &str) -> bool {
        let paths: Vec<_> = (0..2000).map(|number| format!("{key}/{number:0100}")).collect();
        let mut is_made = false;
        let list = lists.get_or_make(key.as_bytes(), |found| {
            is_made = true;
            paths.iter().rev().chain(&paths).for_each(|path| found.add(path));
            Ok(Witnesses::default())
        });
        assert!(list.unwrap().paths().eq(&paths));
        is_made
    }

    #[test]
    fn lists_beyond_the_limit_are_made_once_until_their_file_is_full() {
        let folder = tempfile::tempdir().unwrap();
        let lists = Lists::new("lists_under_test", LIMIT, folder.path().into());
        assert_eq!(["a", "b", "a", "b"].map(|key| is_made(&lists, key)), [true, true, false, false]);
        assert_eq!(["c", "c", "a"].map(|key| is_made(&lists, key)), [true, false, true]);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }

    #[test]
    fn without_a_disk_lists_are_still_right() {
        let folder = tempfile::tempdir().unwrap();
        let lists = Lists::new("lists_under_test", LIMIT, folder.path().join("missing"));
        assert!(is_made(&lists, "a") && is_made(&lists, "a"));
    }
}
