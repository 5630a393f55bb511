//! Becoming the configured `user`. A static binary cannot load NSS modules, so `getent` and `id` look it up.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::{Gid, Uid};

use crate::model::text::shorten;

/// An account of the operating system.
pub struct User {
    name: String,
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
    home: String,
}

impl User {
    /// `None` if there is nothing to do. Whoever is not root stays who they are if `name` is root, its default.
    pub fn to_become(name: &str) -> Result<Option<User>, String> {
        if name == "root" {
            return Ok(None);
        }
        let failed = |problem: &str| format!("cannot become the user '{}': {problem}", shorten(name));
        let user = User::look_up(name).map_err(|problem| failed(&problem))?;
        match rustix::process::geteuid().as_raw() {
            uid if uid == user.uid => Ok(None),
            0 => Ok(Some(user)),
            _ => Err(failed("run this as that user or as root")),
        }
    }

    pub fn take_over(&self, path: &Path) -> io::Result<()> {
        std::os::unix::fs::lchown(path, Some(self.uid), Some(self.gid))
    }

    pub fn take_over_open(&self, file: impl AsFd) -> rustix::io::Result<()> {
        rustix::fs::fchown(file, Some(Uid::from_raw(self.uid)), Some(Gid::from_raw(self.gid)))
    }

    pub fn is_in_group(&self, gid: u32) -> bool {
        self.groups.contains(&gid)
    }

    /// Call it before starting any thread that reads the environment.
    #[allow(unsafe_code)]
    pub fn assume(&self) -> Result<(), String> {
        // SAFETY: no other thread is at work yet.
        unsafe { std::env::set_var("HOME", &self.home) };
        self.take_ids().map_err(|error| format!("cannot become the user '{}': {error}", shorten(&self.name)))
    }

    /// Has `command` run as this user.
    #[allow(unsafe_code)]
    pub fn lend_to(self, command: &mut Command) {
        command.env("HOME", &self.home);
        // SAFETY: between fork and exec, it makes three system calls and allocates nothing.
        unsafe { command.pre_exec(move || self.take_ids()) };
    }

    #[allow(unsafe_code)]
    fn take_ids(&self) -> io::Result<()> {
        // SAFETY: the pointer and length are those of a live slice.
        let has_changed = unsafe {
            libc::setgroups(self.groups.len(), self.groups.as_ptr()) == 0
                && libc::setgid(self.gid) == 0
                && libc::setuid(self.uid) == 0
        };
        if has_changed { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    fn look_up(name: &str) -> Result<User, String> {
        let entry = output("getent", &["passwd", "--", name])?;
        let groups = output("id", &["-G", "--", name])?;
        let parse = || {
            let [_, _, uid, gid, _, home, ..] = entry.trim_end().split(':').collect::<Vec<_>>()[..] else {
                return None;
            };
            let groups = groups.split_whitespace().map(|group| group.parse().ok()).collect::<Option<_>>()?;
            Some(User { name: name.into(), uid: uid.parse().ok()?, gid: gid.parse().ok()?, groups, home: home.into() })
        };
        parse().ok_or_else(|| "there is no such user".into())
    }
}

/// The name of the user that runs this process.
pub fn own_name() -> Result<String, String> {
    Ok(output("id", &["-un"])?.trim_end().to_owned())
}

/// The ids of all users that can be listed, and of those among `names` that a directory service gives only by name.
pub fn accounts(names: &[&str]) -> Result<BTreeMap<String, u32>, String> {
    let entries = output("getent", &["passwd"])? + &output("getent", &[&["passwd", "--"], names].concat())?;
    let account = |entry: &str| {
        let mut fields = entry.split(':');
        Some((fields.next()?.to_owned(), fields.nth(1)?.parse().ok()?))
    };
    Ok(entries.lines().filter_map(account).collect())
}

fn output(program: &str, arguments: &[&str]) -> Result<String, String> {
    let done =
        Command::new(program).args(arguments).output().map_err(|error| format!("cannot run {program}: {error}"))?;
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}
