//! Telling from its metadata that a file or a directory has not changed.

use std::ffi::{CStr, OsStr};
use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;
use std::time::SystemTime;

use crate::util::cache::Cache;

/// What changed this lately could change again without its times showing it.
const SETTLED_AFTER_SECONDS: u64 = 2;
/// ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs. Elsewhere only opening a file refreshes its metadata.
const LOCAL_FILE_SYSTEMS: [u32; 7] =
    [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0xf2f5_2010, 0x0102_1994, 0x794c_7630];

static IS_LOCAL: LazyLock<Cache<bool>> = LazyLock::new(|| Cache::new("file_system", 16 << 10));

/// Identity, size and times.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp([[u8; 8]; 7]);

/// The paths that the outcome of a walk depends on, as they were.
#[derive(Default)]
pub struct Witnesses {
    /// For each path its stamp, the path and a zero byte.
    record: Vec<u8>,
    is_doubtful: bool,
}

impl Stamp {
    /// Of a path that leads to nothing.
    const ABSENT: Stamp = Stamp([[0; 8]; 7]);

    pub fn of(file: &Metadata) -> Self {
        let [a, b, c, d] = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()].map(i64::cast_unsigned);
        Stamp([file.dev(), file.ino(), file.size(), a, b, c, d].map(u64::to_le_bytes))
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_flattened()
    }

    /// Whether the next change is sure to change the stamp.
    pub fn is_settled(file: &Metadata) -> bool {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        now.abs_diff(file.ctime().unsigned_abs()) >= SETTLED_AFTER_SECONDS
    }
}

impl Witnesses {
    pub(super) fn add(&mut self, path: &Path, metadata: Option<&Metadata>) {
        self.is_doubtful |= metadata.is_some_and(|found| !Stamp::is_settled(found) || !is_local(path, found));
        self.record.extend_from_slice(metadata.map_or(Stamp::ABSENT, Stamp::of).as_bytes());
        self.record.extend_from_slice(path.as_os_str().as_bytes());
        self.record.push(0);
    }

    /// `None` if a change might not show in them.
    pub fn into_record(self) -> Option<Vec<u8>> {
        (!self.is_doubtful).then_some(self.record)
    }

    /// Whether another walk would meet the same names as the one that left this record.
    pub fn still_hold(mut record: &[u8]) -> bool {
        while let Some((stamp, rest)) = record.split_at_checked(size_of::<Stamp>()) {
            let Ok(path) = CStr::from_bytes_until_nul(rest) else { return false };
            let Ok(now) = super::unless_absent(fs::metadata(OsStr::from_bytes(path.to_bytes()))) else { return false };
            if now.as_ref().map_or(Stamp::ABSENT, Stamp::of).as_bytes() != stamp {
                return false;
            }
            record = &rest[path.count_bytes() + 1..];
        }
        true
    }
}

/// Whether it is on a file system that no other machine changes.
pub fn is_local(path: &Path, file: &Metadata) -> bool {
    let ask = || rustix::fs::statfs(path).map(|system| (LOCAL_FILE_SYSTEMS.contains(&(system.f_type as u32)), 0));
    IS_LOCAL.get_or_make(&file.dev().to_le_bytes(), ask) == Ok(true)
}

/// Like [`is_local`], but asks no file system.
pub(super) fn is_known_local(file: &Metadata) -> bool {
    IS_LOCAL.get(&file.dev().to_le_bytes()) == Some(true)
}
