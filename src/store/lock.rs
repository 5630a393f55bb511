//! The file whose lock a daemon holds for as long as it runs on a `cachedir`.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub fn path(cachedir: &Path) -> PathBuf {
    cachedir.join("saltern/lock")
}

/// Tries a few times, since [`is_held`] has the lock for an instant.
pub fn take(file: &File) -> Result<(), TryLockError> {
    for _ in 0..5 {
        if file.try_lock().is_ok() {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    file.try_lock()
}

pub fn is_held(cachedir: &Path) -> bool {
    File::open(path(cachedir)).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}
