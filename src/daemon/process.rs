//! What the process takes from the system before it gives up root: directories, a lock, and a few files.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::Mode;
use rustix::process::umask;
use tracing::warn;

use super::{logging, ownership};
use crate::config::Config;
use crate::host::user::User;
use crate::store;

/// The sole use of a `cachedir`. The lock ends with the process, however that ends.
pub struct Claim {
    _lock: File,
}

/// Until they have handlers, these would end the process. There is nothing to reload or to report yet.
#[allow(unsafe_code)]
pub fn ignore_early_signals() {
    for signal in [libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2] {
        // SAFETY: no handler of ours runs as a result.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

impl Claim {
    pub fn take(config: &Config, user: Option<&User>) -> Result<Claim, String> {
        let others_write = Mode::WGRP | Mode::WOTH;
        umask(umask(others_write) | others_write);
        let own = config.cachedir.join("saltern");
        for directory in [&config.cachedir, &own, &config.pki_dir, &config.sock_dir] {
            let made = make_directory(directory, user);
            made.map_err(|error| format!("cannot create {}: {error}", directory.display()))?;
        }
        // Only Salt 3008's own `salt-run` needs it, so minions are served without it.
        _ = make_directory(&config.cachedir.join("proc"), user);
        let path = store::lock::path(&config.cachedir);
        let failed = |error| format!("cannot lock {}: {error}", path.display());
        // On a read-only file system, the file of an earlier start can still be locked.
        let earlier = || OpenOptions::new().read(true).custom_flags(libc::O_NOFOLLOW).open(&path);
        let lock = create(&path, 0o600, user).or_else(|error| earlier().map_err(|_| error)).map_err(failed)?;
        match store::lock::take(&lock) {
            Ok(()) => {
                if let Some(user) = user {
                    ownership::hand_over(config, user);
                }
                Ok(Claim { _lock: lock })
            }
            Err(TryLockError::WouldBlock) => {
                Err(format!("another master is running on the cachedir {}", config.cachedir.display()))
            }
            Err(TryLockError::Error(error)) => Err(failed(error)),
        }
    }

    /// Starts `log_file` and writes `pidfile`. Minions are served without either.
    pub fn open_files(&self, config: &Config, user: Option<&User>) {
        // The log may well be a link, such as `/dev/stdout`.
        let file = config.log.file.as_deref().filter(|path| !path.is_symlink());
        let failed = |path: &Path, error| format!("the log_file {}: {error}", path.display());
        let made = file.map(|path| create(path, 0o640, user).map_err(|error| failed(path, error))).transpose();
        if let Err(problem) = made.and_then(|_| logging::open_destination(config)) {
            warn!("Cannot write {problem}");
        }
        let write_pid = |mut file: File| file.set_len(0).and_then(|()| write!(file, "{}", std::process::id()));
        if let Err(error) = create(&config.pidfile, 0o644, None).and_then(write_pid) {
            warn!("Cannot write the pidfile {}: {error}", config.pidfile.display());
        }
    }

    pub fn release(self, config: &Config) {
        // After giving up root this may not be allowed, and a stale pidfile holds up nothing.
        _ = fs::remove_file(&config.pidfile);
    }
}

/// The directory itself is private. Those above it are not, so that `user` can reach it.
fn make_directory(path: &Path, user: Option<&User>) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && path.is_dir() => Ok(()),
        made => made.and_then(|()| user.map_or(Ok(()), |user| user.take_over(path))),
    }
}

/// Follows no link: root must not write wherever `user` has pointed one.
fn create(path: &Path, mode: u32, user: Option<&User>) -> io::Result<File> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let is_new = path.symlink_metadata().is_err();
    let file = OpenOptions::new().append(true).create(true).mode(mode).custom_flags(libc::O_NOFOLLOW).open(path)?;
    user.filter(|_| is_new).map(|user| user.take_over(path)).transpose()?;
    Ok(file)
}
