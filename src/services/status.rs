//! How the master is doing, read from what the daemon leaves on disk.

use std::time::SystemTime;

use crate::config::Config;
use crate::config::git::Remote;
use crate::config::roots::ANY_ENV;
use crate::source::git::Mirrors;
use crate::store::lock;

pub struct Status {
    pub is_running: bool,
    pub remotes: Vec<RemoteLine>,
}

pub struct RemoteLine {
    /// `git_pillar` or `gitfs`.
    pub role: &'static str,
    /// Without credentials.
    pub url: String,
    pub name: Option<String>,
    /// The branch or tag that is served; of many, the one for `base`.
    pub reference: String,
    pub commit: Option<String>,
    pub last_success: Option<SystemTime>,
    pub last_attempt: Option<SystemTime>,
    pub error: Option<String>,
}

impl Status {
    pub fn read(config: &Config) -> Result<Status, String> {
        let mirrors = Mirrors::new(&config.cachedir, config.git_remotes(), &config.limits)?;
        let line = |role, remote: &Remote, reference: &str, fallback: Option<&str>, is_needed: bool| {
            let status = mirrors.status(remote);
            let commit = status.view.as_ref().map(|view| view.revision(reference).or_else(|| view.commit(fallback?)));
            let lack = (is_needed && commit.is_some_and(|commit| commit.is_none()))
                .then(|| format!("it has no branch or tag '{reference}'"));
            RemoteLine {
                role,
                url: remote.to_string(),
                name: remote.name.clone(),
                reference: reference.to_owned(),
                commit: commit.flatten().map(|commit| commit.to_string()),
                last_success: status.last_success,
                last_attempt: status.last_attempt,
                error: status.last_error.or(lack),
            }
        };
        let of_pillar = config.pillar.git_entries().map(|entry| {
            let fixed = if entry.branch == ANY_ENV { entry.all_saltenvs.as_ref() } else { Some(&entry.branch) };
            line("git_pillar", &entry.remote, fixed.unwrap_or(&entry.base), entry.fallback.as_deref(), fixed.is_some())
        });
        let of_gitfs = config.gitfs.remotes.iter().map(|entry| {
            line(
                "gitfs",
                &entry.remote,
                entry.reference("base").unwrap_or(&entry.base),
                entry.fallback.as_deref(),
                false,
            )
        });
        Ok(Status { is_running: lock::is_held(&config.cachedir), remotes: of_pillar.chain(of_gitfs).collect() })
    }
}
