//! Where requests for a render stay until it is their turn. A fleet that refreshes at once sends all its grains at once,
//! so only the first requests stay in memory, and the others go to files that have no name.

use std::borrow::Cow;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tracing::warn;

use super::text;
use crate::wire::crypto::SharedKey;

const MEMORY_BYTES: usize = 8 << 20;
/// What may be in memory while the disk takes nothing.
const EMERGENCY_BYTES: usize = 128 << 20;
/// A request up to this size costs less than its connection does.
const SMALL_BYTES: usize = 1024;
/// A file takes requests up to this size. It is gone when the last of them is.
const FILE_BYTES: u64 = 64 << 20;

/// The loads of all requests that wait for a render, or are in one.
#[derive(Default)]
pub struct Backlog {
    memory_bytes: Arc<AtomicUsize>,
    /// The file that is being filled, and its length.
    newest: Mutex<(Weak<File>, u64)>,
}

/// One request's load.
pub struct Kept(Place);

enum Place {
    Memory {
        load: Vec<u8>,
        total: Arc<AtomicUsize>,
    },
    /// Encrypted, since a request may hold secrets.
    Disk {
        file: Arc<File>,
        offset: u64,
        length: usize,
        key: SharedKey,
    },
}

impl Backlog {
    pub fn has_memory_for(&self, bytes: usize) -> bool {
        bytes <= SMALL_BYTES || self.memory_bytes.load(Relaxed) + bytes <= MEMORY_BYTES
    }

    pub fn keep_in_memory(&self, load: Vec<u8>) -> Kept {
        self.memory_bytes.fetch_add(load.len(), Relaxed);
        Kept(Place::Memory { load, total: self.memory_bytes.clone() })
    }

    /// Blocks. Falls back on memory for as long as that is safe.
    pub fn keep_on_disk(&self, directory: &Path, load: Vec<u8>) -> Result<Kept, String> {
        self.write(directory, &load).or_else(|cause| {
            let problem = format!("cannot write to {}: {cause}", directory.display());
            if self.memory_bytes.load(Relaxed) + load.len() > EMERGENCY_BYTES {
                return Err(format!("too many requests are waiting, and the master {problem}"));
            }
            warn!("A request waits in memory: {problem}");
            Ok(self.keep_in_memory(load))
        })
    }

    fn write(&self, directory: &Path, load: &[u8]) -> Result<Kept, String> {
        let key = SharedKey::random().map_err(text)?;
        let sealed = key.seal(b"", load).map_err(text)?;
        let (file, offset) = self.reserve(directory, sealed.len()).map_err(text)?;
        file.write_all_at(&sealed, offset).map_err(text)?;
        Ok(Kept(Place::Disk { file, offset, length: sealed.len(), key }))
    }

    fn reserve(&self, directory: &Path, bytes: usize) -> std::io::Result<(Arc<File>, u64)> {
        let mut newest = self.newest.lock();
        let (file, offset) = match newest.0.upgrade() {
            Some(file) if newest.1 < FILE_BYTES => (file, newest.1),
            _ => (Arc::new(tempfile::tempfile_in(directory)?), 0),
        };
        *newest = (Arc::downgrade(&file), offset + bytes as u64);
        Ok((file, offset))
    }
}

impl Kept {
    /// May block.
    pub fn read(&self) -> Result<Cow<'_, [u8]>, String> {
        match &self.0 {
            Place::Memory { load, .. } => Ok(load.into()),
            Place::Disk { file, offset, length, key } => {
                let mut sealed = vec![0; *length];
                file.read_exact_at(&mut sealed, *offset)
                    .map_err(|cause| format!("cannot read the request back from the disk: {cause}"))?;
                Ok(key.open(&sealed).ok_or("the request was damaged on the disk")?.into())
            }
        }
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        if let Place::Memory { load, total } = &self.0 {
            total.fetch_sub(load.len(), Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_memory_has_no_room_for_comes_back_from_a_file_that_goes_with_it() {
        let directory = tempfile::tempdir().unwrap();
        let backlog = Backlog::default();
        let first = backlog.keep_in_memory(vec![0; MEMORY_BYTES]);
        assert!(!backlog.has_memory_for(30_000));
        let loads = [vec![1; 30_000], vec![2; 5_000]];
        let kept = loads.clone().map(|load| backlog.keep_on_disk(directory.path(), load).unwrap());
        assert_eq!(kept.each_ref().map(|kept| kept.read().unwrap().into_owned()), loads);
        assert_eq!(backlog.memory_bytes.load(Relaxed), MEMORY_BYTES);
        drop((first, kept));
        assert!(backlog.has_memory_for(30_000) && backlog.newest.lock().0.upgrade().is_none());
    }
}
