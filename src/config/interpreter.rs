//! Which Python has the site's Salt. Finding it reads a few files and starts no program.

use std::ffi::OsStr;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::model::Value;

/// Where Salt's own packages put Salt and its Python.
pub const PACKAGES: &str = "/opt/saltstack/salt";
const SCRIPT: &str = "salt-master";
/// Linux reads no more of a `#!` line.
const FIRST_LINE_BYTES: u64 = 256;

/// What `saltern: python` comes to.
pub enum Choice {
    Use(Interpreter),
    /// The option is `false`.
    Forbidden,
    NotFound,
}

/// A Python program, and how we came to know of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Interpreter {
    pub path: PathBuf,
    pub origin: Origin,
}

/// Why an [`Interpreter`] is the one to use.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    Named,
    Packages,
    /// This `salt-master` runs with it. The path has no links in it.
    Script(PathBuf),
}

impl Choice {
    pub(super) fn of(setting: Value<'_>, config_dir: &Path) -> Choice {
        let found = match setting {
            Value::Bool(false) => return Choice::Forbidden,
            Value::None | Value::Bool(true) | Value::Str("") => {
                Interpreter::find(Path::new(PACKAGES), &std::env::var_os("PATH").unwrap_or_default())
            }
            named => {
                let name = named.to_string();
                // A bare name is looked up in `PATH` when it is run.
                let path = if name.contains('/') { config_dir.join(name) } else { name.into() };
                Some(Interpreter { path, origin: Origin::Named })
            }
        };
        found.map_or(Choice::NotFound, Choice::Use)
    }

    pub fn interpreter(&self) -> Option<&Interpreter> {
        match self {
            Choice::Use(interpreter) => Some(interpreter),
            Choice::Forbidden | Choice::NotFound => None,
        }
    }
}

impl Interpreter {
    /// The directory whose `lib` has its Salt, if that is known without asking it.
    pub fn prefix(&self) -> Option<&Path> {
        match &self.origin {
            Origin::Named => None,
            Origin::Packages => self.path.parent()?.parent(),
            Origin::Script(script) if script.parent()?.ends_with("bin") => script.parent()?.parent(),
            Origin::Script(script) => script.parent(),
        }
    }

    fn find(packages: &Path, search_path: &OsStr) -> Option<Interpreter> {
        let path = packages.join("bin/python3");
        if is_program(&path) {
            return Some(Interpreter { path, origin: Origin::Packages });
        }
        // One of them may be a link to this very binary.
        programs_named(SCRIPT, search_path).find_map(|script| {
            let script = script.canonicalize().ok()?;
            Some(Interpreter { path: python_of(&script, search_path)?, origin: Origin::Script(script) })
        })
    }
}

impl fmt::Display for Interpreter {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.path.display();
        match &self.origin {
            Origin::Named => write!(out, "saltern: python names {path}"),
            Origin::Packages => write!(out, "Salt's packages have {path}"),
            Origin::Script(script) => write!(out, "{} runs with {path}", script.display()),
        }
    }
}

fn python_of(script: &Path, search_path: &OsStr) -> Option<PathBuf> {
    let mut start = Vec::new();
    File::open(script).ok()?.take(FIRST_LINE_BYTES).read_to_end(&mut start).ok()?;
    let first_line = str::from_utf8(start.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?).ok()?;
    let is_python = |word: &&str| word.rsplit('/').next().is_some_and(|name| name.contains("python"));
    match first_line.split_whitespace().find(is_python) {
        Some(path) if path.starts_with('/') => Some(PathBuf::from(path)).filter(|path| is_program(path)),
        // It follows `/usr/bin/env`.
        Some(name) => programs_named(name, search_path).next(),
        // Salt's packages, and pip for a long path, write a shell script that starts the Python nearby.
        None => {
            ["python3", "bin/python3"].map(|name| script.with_file_name(name)).into_iter().find(|it| is_program(it))
        }
    }
}

fn programs_named(name: &str, search_path: &OsStr) -> impl Iterator<Item = PathBuf> {
    let folders = std::env::split_paths(search_path).filter(|folder| folder.is_absolute());
    folders.map(move |folder| folder.join(name)).filter(|path| is_program(path))
}

fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_packages_come_first_and_then_whatever_salt_master_runs_with() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        let put = |name: &str, text: &str| {
            let path = root.join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, text).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
            path
        };
        let search_path = std::env::join_paths(["ours", "venv/bin", "usr"].map(|name| root.join(name))).unwrap();
        let found = || Interpreter::find(&root.join("opt"), &search_path).map(|found| found.path);
        put("ours/salt-master", "\x7fELF");
        let [system, own] = ["usr/python3", "venv/bin/python3.11"].map(|name| put(name, ""));
        assert_eq!(found(), None);
        put("venv/bin/salt-master", &format!("#!{} -sP\r\nimport sys\n", own.display()));
        assert_eq!(found(), Some(own));
        put("venv/bin/salt-master", "#!/usr/bin/env python3\n");
        assert_eq!(found(), Some(system));
        put("venv/bin/salt-master", "#!/bin/sh\n");
        let nearby = put("venv/bin/python3", "");
        assert_eq!(found(), Some(nearby));
        let packaged = put("opt/bin/python3", "");
        assert_eq!(found(), Some(packaged));
    }
}
