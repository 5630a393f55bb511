//! The two files in `cachedir` through which tools on this machine deal with the master.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::disk::{self, Error, Survives};
use crate::model::Secret;

/// Whoever can read this file may publish jobs.
pub struct RootKeyFile(PathBuf);

/// Asks the master for a new publish key.
pub struct Dropfile {
    path: PathBuf,
    /// The inode and time of one that could not be removed.
    stuck: Mutex<Option<(u64, i64, i64)>>,
}

impl RootKeyFile {
    pub fn new(cachedir: &Path, user: &str) -> Self {
        RootKeyFile(cachedir.join(format!(".{}_key", user.replace(['/', '\\'], "_"))))
    }

    pub fn read(&self) -> Result<Option<Secret>, Error> {
        Ok(disk::read(&self.0, 4096)?.map(Secret::new))
    }

    pub fn write(&self, key: &Secret) -> Result<(), Error> {
        disk::replace(&self.0, key.expose(), disk::PRIVATE, Survives::PowerLoss).map(drop)
    }

    /// As a file that only that user can read.
    pub fn write_for(&self, uid: u32, key: &Secret) -> Result<(), Error> {
        let file = disk::replace(&self.0, key.expose(), disk::PRIVATE, Survives::Kill)?;
        std::os::unix::fs::fchown(file, Some(uid), None).map_err(Error::to("change the owner of", &self.0))
    }
}

impl Dropfile {
    pub fn new(cachedir: &Path) -> Self {
        Dropfile { path: cachedir.join(".dfn"), stuck: Mutex::default() }
    }

    /// Stock Salt heeds only a file of mode 0400.
    pub fn write(&self, master_id: &str) -> Result<(), Error> {
        disk::replace(&self.path, master_id.as_bytes(), 0o400, Survives::Kill).map(drop)
    }

    /// Removes it, and says whether it was there. One that cannot be removed is an error, once.
    pub fn take(&self) -> Result<bool, Error> {
        let Ok(file) = self.path.symlink_metadata() else { return Ok(false) };
        let identity = (file.ino(), file.mtime(), file.mtime_nsec());
        let mut stuck = self.stuck.lock();
        let was_heeded = *stuck == Some(identity);
        let removed = disk::remove(&self.path);
        *stuck = removed.is_err().then_some(identity);
        if was_heeded { Ok(false) } else { removed }
    }
}
