//! Tells a directory from another that has taken its name.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};

use super::{stamp, unless_absent};

/// The device, the inode, and the time of birth if the file system keeps it. Inodes are used again.
#[derive(Clone, Copy, PartialEq)]
pub struct Identity(pub [u64; 3]);

impl Identity {
    /// `None` if there is no directory.
    pub fn of(path: &Path) -> io::Result<Option<Self>> {
        Ok(unless_absent(fs::metadata(path))?.filter(Metadata::is_dir).map(|found| Identity::in_metadata(&found)))
    }

    /// Also `None` if the kernel would have to wait for a disk or a network.
    pub fn at_a_glance(path: &Path) -> Option<Self> {
        let handle = openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::CACHED).ok()?;
        File::from(handle).metadata().ok().filter(stamp::is_known_local).map(|found| Identity::in_metadata(&found))
    }

    fn in_metadata(directory: &Metadata) -> Self {
        let birth = directory.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Identity([directory.dev(), directory.ino(), birth.unwrap_or_default().as_nanos() as u64])
    }
}
