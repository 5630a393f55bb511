//! The commits that were served when a job ran. They are kept in its record, under a key that Salt ignores.

use std::collections::BTreeMap;

use openssl::sha::Sha256;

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
        let environment = |keyword| named_environment(arguments, keyword).filter(|name| *name != "base");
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

    /// Of all that a state run may read. Where it names no environment, top files and minions may choose any.
    pub fn digest_of_commits(&self, arguments: Option<Packed<'_>>) -> [u8; 32] {
        let mut digest = Sha256::new();
        digest.update(&self.commits(arguments).finish());
        let mut add = |remote: &Remote, is_served: &dyn Fn(&str) -> bool| {
            let Ok(view) = self.mirrors.view(remote) else { return };
            for (name, commit) in BTreeMap::from_iter(view.branches().filter(|(name, _)| is_served(name))) {
                digest.update(format!("{name} {commit}\n").as_bytes());
            }
        };
        let [any_states, any_pillar] =
            ["saltenv", "pillarenv"].map(|keyword| named_environment(arguments, keyword).is_none());
        for entry in self.config.gitfs.remotes.iter().filter(|entry| any_states && entry.all_saltenvs.is_none()) {
            let is_configured = |name: &str| entry.configured_envs().any(|env| entry.reference(env) == Some(name));
            add(&entry.remote, &|name| is_configured(name) || entry.env_of(name).is_some_and(|env| entry.exposes(env)));
        }
        for entry in self.config.pillar.git_entries() {
            add(&entry.remote, &|_| any_pillar && entry.branch == ANY_ENV && entry.all_saltenvs.is_none());
        }
        digest.finish()
    }
}

fn named_environment<'a>(arguments: Option<Packed<'a>>, keyword: &str) -> Option<&'a str> {
    let named = arguments.into_iter().flat_map(Packed::items).filter_map(|argument| match argument.str() {
        Some(word) => word.strip_prefix(keyword)?.strip_prefix('='),
        None => argument.get(keyword)?.str(),
    });
    named.last()
}
