//! The commits that were served when a job ran. They are kept in its record, under a key that Salt ignores.

use openssl::sha::Sha256;

use super::Jobs;
use crate::config::Config;
use crate::config::git::{PillarRemote, Remote, Role};
use crate::config::gitfs::GitfsRemote;
use crate::config::roots::ANY_ENV;
use crate::fileserver::gitfs::{commit_of, served_commit};
use crate::history::Served;
use crate::model::Packed;
use crate::model::pack::{Map, Verbatim, encode};
use crate::source::git::{Commit, Mirrors, View};
pub(super) use crate::store::jobs::OWN_FIELD as FIELD;

const FORMAT: i64 = 1;

/// What a run reads of each remote, if it asks for pillar with this saltenv and pillarenv, and for the states of `saltenv`.
pub(super) fn of_run(config: &Config, mirrors: &Mirrors, pillar: [Option<&str>; 2], saltenv: &str) -> Vec<Served> {
    let line = |remote: &Remote, reference: &str, commit: Option<Commit>| Served {
        role: remote.role.name().into(),
        url: remote.to_string(),
        reference: reference.into(),
        commit: commit.map(|commit| commit.to_string()),
    };
    let choice = config.pillar.choose(pillar[0], pillar[1]);
    let of_pillar = config.pillar.git_entries().filter_map(|entry| {
        let (reference, _) = entry.serves(choice)?;
        Some(line(&entry.remote, reference, in_pillar(mirrors, entry, reference)))
    });
    let of_gitfs = config.gitfs.remotes.iter().filter_map(|entry| {
        let reference = entry.reference(saltenv)?;
        Some(line(&entry.remote, reference, in_gitfs(mirrors, entry, reference)))
    });
    of_pillar.chain(of_gitfs).collect()
}

/// The commit that the same branch of the same remote has now.
pub fn now(config: &Config, mirrors: &Mirrors, earlier: &Served) -> Option<String> {
    let is_meant = |remote: &Remote| remote.to_string() == earlier.url;
    let reference = &earlier.reference;
    let commit = match earlier.role == Role::GitPillar.name() {
        true => in_pillar(mirrors, config.pillar.git_entries().find(|it| is_meant(&it.remote))?, reference),
        false => in_gitfs(mirrors, config.gitfs.remotes.iter().find(|it| is_meant(&it.remote))?, reference),
    };
    commit.map(|commit| commit.to_string())
}

fn in_pillar(mirrors: &Mirrors, entry: &PillarRemote, reference: &str) -> Option<Commit> {
    let view = mirrors.view(&entry.remote).ok()?;
    entry.commit_in(|name| view.commit(name), reference).ok()
}

fn in_gitfs(mirrors: &Mirrors, entry: &GitfsRemote, reference: &str) -> Option<Commit> {
    served_commit(entry, &*mirrors.view(&entry.remote).ok()?, reference).ok()?
}

/// The value of [`FIELD`] for a packed list of commits.
pub(super) fn record(list: &[u8]) -> Map {
    Map::new().with("format", FORMAT).with("commits", Verbatim(list))
}

impl Jobs {
    /// A packed list, for the environments that the job's `arguments` name, or else `base`.
    pub(super) fn commits(&self, arguments: Option<Packed<'_>>) -> Vec<u8> {
        let named = ["saltenv", "pillarenv"].map(|keyword| named_environment(arguments, keyword));
        encode(&of_run(&self.config, &self.mirrors, named, named[0].unwrap_or("base")))
    }

    /// Of all that a state run may read. Where it names no environment, top files and minions may choose any.
    pub fn digest_of_commits(&self, arguments: Option<Packed<'_>>) -> [u8; 32] {
        let mut digest = Sha256::new();
        digest.update(&self.commits(arguments));
        let mut add = |remote: &Remote, served: &dyn Fn(&View, &str) -> Option<Commit>| {
            let Ok(view) = self.mirrors.view(remote) else { return };
            for (name, commit) in view.names().filter_map(|name| Some((name, served(&view, name)?))) {
                digest.update(format!("{name} {commit}\n").as_bytes());
            }
        };
        let [any_states, any_pillar] =
            ["saltenv", "pillarenv"].map(|keyword| named_environment(arguments, keyword).is_none());
        for entry in self.config.gitfs.remotes.iter().filter(|entry| any_states && entry.all_saltenvs.is_none()) {
            let is_configured = |name: &str| entry.configured_envs().any(|env| entry.reference(env) == Some(name));
            let is_served =
                |name: &str| is_configured(name) || entry.env_of(name).is_some_and(|env| entry.exposes(env));
            add(&entry.remote, &|view, name| commit_of(entry, view, name).ok()?.filter(|_| is_served(name)));
        }
        for entry in self.config.pillar.git_entries() {
            if any_pillar && entry.branch == ANY_ENV && entry.all_saltenvs.is_none() {
                add(&entry.remote, &View::commit);
            }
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
