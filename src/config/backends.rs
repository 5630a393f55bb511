//! `fileserver_backend`, and the options of `minionfs`.

use std::time::Duration;

use super::barred::{Barred, Kind};
use super::gitfs::{folder, words};
use super::reader::Reader;
use crate::model::RelPath;
use crate::model::glob::matches_glob_or_regex;
use crate::model::text::{WITHOUT_PYTHON, shorten, suggestion};

const OPTION: &str = "fileserver_backend";
const BUILT_IN: [&str; 3] = ["roots", "gitfs", "minionfs"];
/// Salt still takes the names that its back ends had before 2018.
const OLD_NAMES: [(&str, &str); 4] = [("git", "gitfs"), ("minion", "minionfs"), ("hg", "hgfs"), ("svn", "svnfs")];
const DEFAULT_UPDATE_INTERVAL: Duration = Duration::from_secs(60);

/// An entry of `fileserver_backend`.
#[derive(Clone, Debug, PartialEq)]
pub enum Backend {
    Roots,
    Gitfs,
    Minionfs,
    /// One that is not built in, such as `s3fs`.
    Python(String),
}

/// Which of the files that minions have pushed are served, and where.
pub struct MinionfsOptions {
    pub env: String,
    pub mountpoint: Option<RelPath>,
    whitelist: Vec<String>,
    blacklist: Vec<String>,
}

impl Backend {
    pub fn named(name: &str) -> Backend {
        match OLD_NAMES.iter().find(|(old, _)| *old == name).map_or(name, |(_, new)| new) {
            "roots" => Backend::Roots,
            "gitfs" => Backend::Gitfs,
            "minionfs" => Backend::Minionfs,
            other => Backend::Python(other.into()),
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Backend::Roots => "roots",
            Backend::Gitfs => "gitfs",
            Backend::Minionfs => "minionfs",
            Backend::Python(name) => name,
        }
    }

    pub(super) fn read(reader: &Reader<'_, '_>, barred: &Barred) -> Vec<Backend> {
        let mut backends = Vec::new();
        for backend in words(reader, OPTION).iter().map(|name| Backend::named(name)) {
            let name = shorten(backend.name());
            let leave_out =
                |cause: &str| reader.warn(OPTION, format!("has '{name}', which as in Salt is left out: {cause}"));
            match (&backend, barred.check(Kind::FileServer, backend.name())) {
                _ if backends.contains(&backend) => {}
                (_, Err(cause)) => leave_out(&cause),
                (Backend::Minionfs, _) if !reader.flag("file_recv") => leave_out("file_recv is off"),
                (Backend::Python(_), _) if !reader.has_python() => {
                    let near = suggestion(backend.name(), BUILT_IN);
                    reader.refuse(OPTION, format!("has '{name}', which {WITHOUT_PYTHON}{near}"));
                }
                _ => backends.push(backend),
            }
        }
        backends
    }
}

impl super::Config {
    /// The back ends that run in Python, each with its `NAME_update_interval`.
    pub fn python_backends(&self) -> impl Iterator<Item = (&str, Duration)> {
        self.fileserver_backend.iter().filter(|backend| matches!(backend, Backend::Python(_))).map(|backend| {
            let seconds = self.opts().get(&format!("{}_update_interval", backend.name())).and_then(|it| it.float());
            let interval = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
            (backend.name(), interval.filter(|interval| !interval.is_zero()).unwrap_or(DEFAULT_UPDATE_INTERVAL))
        })
    }
}

impl MinionfsOptions {
    pub(super) fn read(reader: &Reader<'_, '_>) -> Self {
        MinionfsOptions {
            env: reader.optional_text("minionfs_env").unwrap_or("base".into()),
            mountpoint: folder(reader, "minionfs_mountpoint"),
            whitelist: reader.texts("minionfs_whitelist"),
            blacklist: reader.texts("minionfs_blacklist"),
        }
    }

    pub fn exposes(&self, minion: &str) -> bool {
        let is_in = |patterns: &[String]| patterns.iter().any(|pattern| matches_glob_or_regex(pattern, minion));
        !is_in(&self.blacklist) && (self.whitelist.is_empty() || is_in(&self.whitelist))
    }
}
