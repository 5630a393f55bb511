//! The commit that each git remote serves, and how its last fetch went.

use std::time::SystemTime;

use crate::config::Config;
use crate::config::git::Remote;
use crate::config::roots::ANY_ENV;
use crate::fileserver::gitfs::{refuse_empty, served_commit};
use crate::model::text::shorten;
use crate::source::git::{Commit, Mirrors, Rulings, View};

/// One git remote in `master status` and the metrics.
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
    /// Those of the whole repository.
    pub rulings: Rulings,
}

/// The commit that is served, or why minions get nothing of the remote.
type Served = Result<Option<Commit>, String>;

impl RemoteLine {
    pub fn all(config: &Config, mirrors: &Mirrors) -> Vec<RemoteLine> {
        let line = |role, remote: &Remote, reference: &str, served: &dyn Fn(&View) -> Served| {
            let status = mirrors.status(remote);
            let served = status.view.as_deref().map_or(Ok(None), served);
            RemoteLine {
                role,
                url: remote.to_string(),
                name: remote.name.clone(),
                reference: reference.to_owned(),
                commit: served.clone().unwrap_or_default().map(|commit| commit.to_string()),
                last_success: status.last_success,
                last_attempt: status.last_attempt,
                rulings: mirrors.rulings(remote),
                error: status.last_error.or(served.err()),
            }
        };
        let of_pillar = config.pillar.git_entries().map(|entry| {
            let fixed = if entry.branch == ANY_ENV { entry.all_saltenvs.as_ref() } else { Some(&entry.branch) };
            let reference = entry.usual_reference();
            line("git_pillar", &entry.remote, reference, &|view| match entry
                .commit_in(|name| view.commit(name), reference)
            {
                Ok(commit) => view.snapshot(commit, entry.root.as_ref()).map(|_| Some(commit)),
                Err(lack) => fixed.map_or(Ok(None), |_| Err(lack)),
            })
        });
        let of_gitfs = config.gitfs.remotes.iter().map(|entry| {
            let reference = entry.reference("base").unwrap_or(&entry.base);
            line("gitfs", &entry.remote, reference, &|view| match refuse_empty(&entry.remote, view)
                .and_then(|()| served_commit(entry, view, reference))?
            {
                None if entry.all_saltenvs.is_some() => {
                    Err(format!("{} has no ref '{}', so it serves no files", entry.remote, shorten(reference)))
                }
                commit => Ok(commit),
            })
        });
        of_pillar.chain(of_gitfs).collect()
    }
}
