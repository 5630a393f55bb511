//! Copies of large files, kept on disk within a limit. None outlives the process that made it.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use super::FileError;
use crate::config::Config;
use crate::store::disk;
use crate::util::cache::Cache;
use crate::util::metrics::LIMIT_HITS;

/// More than the cache counts for an entry beside its size.
const SLACK_BYTES: u64 = 1024;

/// The folder of copies, and which of them are still wanted.
pub struct Spool {
    folder: PathBuf,
    limit: u64,
    copies: Cache<Arc<Spooled>>,
    /// How many copies were begun.
    count: Mutex<u64>,
}

struct Spooled(PathBuf);

impl Spool {
    pub fn new(config: &Config) -> Self {
        let folder = config.cachedir.join("saltern/spool");
        let limit = config.limits.file_spool_bytes;
        Spool { folder, limit: limit as u64, copies: Cache::new("file_spool", limit), count: Mutex::new(0) }
    }

    pub fn clear(&self) {
        self.copies.clear();
    }

    /// For a copy that we can do without: it must crowd out neither the others nor the rest of `cachedir`.
    pub fn has_room_to_spare(&self, size: u64) -> bool {
        let share = self.limit / 4;
        let disk = self.folder.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok());
        size <= share && disk.is_some_and(|disk| disk.f_bavail.saturating_mul(disk.f_frsize) >= size + share)
    }

    pub fn open(&self, key: &[u8]) -> Option<File> {
        File::open(&self.copies.get(key)?.0).ok()
    }

    pub fn keep(
        &self,
        key: &[u8],
        size: u64,
        fill: impl FnOnce(&mut File) -> Result<(), FileError>,
    ) -> Result<File, FileError> {
        if size + SLACK_BYTES > self.limit {
            LIMIT_HITS.count("file_spool_bytes");
            return Err(format!("it does not fit in {} bytes (saltern: file_spool_bytes)", self.limit).into());
        }
        let copy = self.next_place()?;
        let created = File::options().read(true).write(true).create_new(true).mode(disk::PRIVATE).open(&copy.0);
        let mut file = created.map_err(disk::Error::to("write", &copy.0))?;
        fill(&mut file)?;
        self.copies.insert(key, Arc::new(copy), size as usize);
        Ok(file)
    }

    fn next_place(&self) -> Result<Spooled, FileError> {
        let mut count = self.count.lock();
        if *count == 0 {
            disk::remove_tree(&self.folder)?;
        }
        disk::make_private_dir(&self.folder)?;
        *count += 1;
        Ok(Spooled(self.folder.join(count.to_string())))
    }
}

impl Drop for Spooled {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}
