//! The commits that were served when a job ran. They are kept in its record, under a key that Salt ignores.

use super::Jobs;
use crate::config::git::Remote;
use crate::config::roots::ANY_ENV;
use crate::fileserver::gitfs::served_commit;
use crate::model::Packed;
use crate::model::pack::Map;
use crate::source::git::{Commit, View};

pub const FIELD: &str = "saltern";
const FORMAT: i64 = 1;

impl Jobs {
    /// For the environments that the job's `arguments` name, or else `base`.
    pub fn commits(&self, arguments: Option<Packed<'_>>) -> Map {
        let environment = |keyword: &str| {
            let named = arguments.into_iter().flat_map(Packed::items).filter_map(|argument| match argument.str() {
                Some(word) => word.strip_prefix(keyword)?.strip_prefix('='),
                None => argument.get(keyword)?.str(),
            });
            named.last().filter(|name| *name != "base")
        };
        let line = |role: &str, remote: &Remote, reference: &str, served: &dyn Fn(&View) -> Option<Commit>| {
            let commit = self.mirrors.view(remote).ok().and_then(|view| served(&view));
            let line = Map::new().with("role", role).with("url", remote.to_string()).with("ref", reference);
            line.with("commit", commit.map(|commit| commit.to_string()))
        };
        let of_pillar = self.config.pillar.git_entries().map(|entry| {
            let fixed = if entry.branch == ANY_ENV { entry.all_saltenvs.as_deref() } else { Some(&*entry.branch) };
            let reference = fixed.or(environment("pillarenv")).unwrap_or(&entry.base);
            line("git_pillar", &entry.remote, reference, &|view| {
                entry.commit_in(|name| view.commit(name), reference).ok()
            })
        });
        let of_gitfs = self.config.gitfs.remotes.iter().filter_map(|entry| {
            let reference = entry.reference(environment("saltenv").unwrap_or("base"))?;
            Some(line("gitfs", &entry.remote, reference, &|view| served_commit(entry, view, reference).ok()?))
        });
        Map::new().with("format", FORMAT).with("commits", &of_pillar.chain(of_gitfs).collect::<Vec<_>>()[..])
    }
}
