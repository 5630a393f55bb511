//! Telling from its metadata that a file or a directory has not changed.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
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
    seen: Vec<(PathBuf, Option<Stamp>)>,
    is_doubtful: bool,
}

impl Stamp {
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
        self.seen.push((path.to_owned(), metadata.map(Stamp::of)));
    }

    /// Whether another walk would meet the same names.
    pub fn still_hold(&self) -> bool {
        let is_same = |(path, stamp): &(PathBuf, Option<Stamp>)| match super::unless_absent(fs::metadata(path)) {
            Ok(now) => now.as_ref().map(Stamp::of) == *stamp,
            Err(_) => false,
        };
        !self.is_doubtful && self.seen.iter().all(is_same)
    }

    pub fn bytes(&self) -> usize {
        self.seen.iter().map(|witness| size_of_val(witness) + witness.0.as_os_str().len()).sum()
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
