//! Giving `user` what root has left in the master's directories, as Salt's `verify_env` does at each start.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, fstat, openat, statat};
use rustix::io::Result;
use rustix::path::Arg;
use tracing::warn;

use crate::config::Config;
use crate::host::user::User;

/// What the daemon writes in `cachedir`, and how far down. Old jobs are too many to look through.
const CACHES: [(&str, usize); 6] =
    [("saltern", 16), ("minions", 2), ("grains", 1), ("pillar", 1), ("mine", 1), ("jobs", 1)];

/// What cannot be handed over is warned about here, and is an error only where it is used.
pub fn hand_over(config: &Config, user: &User) {
    if config.opts().get("verify_env").is_some_and(|verifies| !verifies.is_truthy()) {
        return;
    }
    let caches = CACHES.map(|(name, depth)| (config.cachedir.join(name), depth));
    let tops = [(config.cachedir.clone(), 0), (config.sock_dir.clone(), 0), (config.pki_dir.clone(), 2)];
    let log = config.log.file.clone().filter(|path| path.is_file()).map(|path| (path, 0));
    for (path, depth) in tops.into_iter().chain(caches).chain(log) {
        let heir = Heir { user, spares_groups: config.keys.permissive_pki_access };
        if let Err(error) = heir.take(CWD, &path, depth) {
            warn!("Cannot give {} to the user {}: {error}", path.display(), config.user);
        }
    }
}

struct Heir<'u> {
    user: &'u User,
    /// Leaves what the user reaches through one of its groups.
    spares_groups: bool,
}

impl Heir<'_> {
    /// `user` may have put links here, so none is followed, and each file is judged and changed through one descriptor.
    fn take(&self, parent: BorrowedFd<'_>, name: impl Arg + Copy, depth: usize) -> Result<()> {
        let Ok(seen) = statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) else { return Ok(()) };
        match FileType::from_raw_mode(seen.st_mode) {
            FileType::Directory if depth > 0 => {}
            FileType::Directory | FileType::RegularFile if seen.st_uid == 0 => {}
            _ => return Ok(()),
        }
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = openat(parent, name, flags, Mode::empty())?;
        let status = fstat(&file)?;
        let is_directory = FileType::from_raw_mode(status.st_mode) == FileType::Directory;
        // A directory such as /tmp, or a file with a second name, is not the master's alone.
        let is_shared = if is_directory { status.st_mode & libc::S_ISVTX != 0 } else { status.st_nlink > 1 };
        if is_shared {
            return Ok(());
        }
        if status.st_uid == 0 && !(self.spares_groups && self.user.is_in_group(status.st_gid)) {
            self.user.take_over_open(&file)?;
        }
        if is_directory && depth > 0 {
            for entry in Dir::read_from(&file)? {
                let entry = entry?;
                if ![c".", c".."].contains(&entry.file_name()) {
                    self.take(file.as_fd(), entry.file_name(), depth - 1)?;
                }
            }
        }
        Ok(())
    }
}
