//! How full a file system is, and how full the daemon lets it get.

use std::io;
use std::path::Path;

/// A file system's bytes. One that does not tell its size has 0 of each.
#[derive(Clone, Copy)]
pub struct DiskSpace {
    pub size: u64,
    /// What any user may still write.
    pub free: u64,
}

impl DiskSpace {
    pub fn at(path: &Path) -> io::Result<Self> {
        let system = rustix::fs::statvfs(path)?;
        let bytes = |blocks: u64| blocks.saturating_mul(system.f_frsize);
        Ok(DiskSpace { size: bytes(system.f_blocks), free: bytes(system.f_bavail) })
    }

    /// With less than this free, old data makes room.
    pub fn reserve(self) -> u64 {
        (self.size / 20).min(4 << 30)
    }

    /// With less than this free, queues stay off the disk, and leave the rest to what must be stored.
    pub fn last_reserve(self) -> u64 {
        self.reserve() / 8
    }
}
