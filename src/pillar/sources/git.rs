//! `ext_pillar: git`: each remote is a compilation of its own.
//!
//! In Salt 3007: `salt.pillar.git_pillar.ext_pillar`.

use std::path::Path;
use std::sync::Arc;

use super::Sources;
use crate::config::git::{PillarRemote, Remote};
use crate::config::pillar::EnvChoice;
use crate::config::roots::ANY_ENV;
use crate::config::sources::Source;
use crate::model::Dict;
use crate::model::text::WITHOUT_MASTER;
use crate::render::Failure;
use crate::sls::compilation::Compilation;
use crate::sls::environment::{Environment, Root};
use crate::sls::fault::{Kind, SlsError};
use crate::sls::location::checkouts;
use crate::sls::swap::{Replaced, Replacement, Swap};
use crate::source::git::View;
use crate::source::{Snapshot, Unavailable};

fn is_pinned(remote: &PillarRemote) -> bool {
    remote.branch == ANY_ENV && remote.all_saltenvs.is_some()
}

impl<'a> Sources<'_, '_, 'a> {
    pub(super) fn git(&mut self, remotes: &'a [PillarRemote]) -> &'a Dict<'a> {
        let run = self.run;
        let mut pillarenv = self.compilation.pillarenv;
        let mut merged: Option<&'a Dict<'a>> = None;
        for environment in self.environments_of(remotes) {
            // Salt's compilation of the first remote settles the pillarenv for those after it.
            let env = run.arena.text(&environment.name);
            if run.config.pillar.pillarenv_from_saltenv && *pillarenv.get_or_insert(env) != env {
                continue;
            }
            let compilation = Compilation::for_remote(run, environment, pillarenv);
            let data = run.arena.empty_dict();
            compilation.merge_matching(&compilation.top(), data);
            compilation.add_master_options(data);
            compilation.decrypt_paths(data);
            match merged {
                Some(merged) => run.merge(merged, data),
                None => merged = Some(data),
            }
        }
        merged.unwrap_or_else(|| run.arena.empty_dict())
    }

    /// Of all the entries of `ext_pillar`.
    pub fn git_environments(&mut self) -> Vec<Environment> {
        let mut all = Vec::new();
        for entry in &self.run.config.pillar.sources {
            if let Source::Git(remotes) = &entry.source {
                all.extend(self.environments_of(remotes));
            }
        }
        all
    }

    /// One for each remote whose top file is read, with the remotes that lend it files behind it.
    fn environments_of(&mut self, remotes: &'a [PillarRemote]) -> Vec<Environment> {
        let run = self.run;
        let choice = EnvChoice { saltenv: self.compilation.saltenv, pillarenv: self.compilation.pillarenv };
        let mut roots = Vec::new();
        for (index, remote) in remotes.iter().enumerate() {
            let Some((reference, env)) = remote.serves(choice) else { continue };
            if let Some(cause) = self.excuse(remote) {
                let failure = Failure::new("git", format!("{cause}; it is left out (saltern: optional_remotes)"));
                run.fail(SlsError::new(Kind::Warning, failure).about(env, None));
                self.served |= env == self.wanted;
                continue;
            }
            let snapshot = self.snapshot(remote, reference).transpose();
            self.served |= snapshot.is_some() && env == self.wanted;
            match snapshot {
                None => {}
                Some(Err(cause)) => {
                    run.fail(SlsError::new(Kind::Source("git".into()), Failure::new("git", cause)).about(env, None))
                }
                Some(Ok(snapshot)) => {
                    let path = format!("{}{index}", checkouts(run.config));
                    // Salt compares a remote's `env` as written, so `__env__` stands behind no other remote.
                    let lends = remote.env.as_deref() != Some(ANY_ENV) || is_pinned(remote);
                    let root = Root::served(snapshot, remote.mountpoint.clone(), path);
                    roots.push((env, lends, Root { is_proposed: self.replacement(remote).is_some(), ..root }));
                }
            }
        }
        let own_roots = roots.iter().enumerate().filter(|(_, (.., root))| root.mountpoint.is_none());
        let environments = own_roots.map(|(position, (env, _, own))| {
            let others =
                roots.iter().enumerate().filter(|&(other, (of, lends, _))| other != position && of == env && *lends);
            let others = others.filter(|_| run.config.pillar.git_includes).map(|(_, (.., root))| root);
            Environment { name: env.to_string(), roots: [own].into_iter().chain(others).cloned().collect() }
        });
        environments.collect()
    }

    /// Why an optional remote has nothing to serve, if so.
    fn excuse(&mut self, entry: &'a PillarRemote) -> Option<String> {
        let is_served = self.replacement(entry).is_none() && self.run.config.detached.is_none();
        (entry.remote.optional && is_served).then(|| self.view(&entry.remote).err())?
    }

    fn replacement(&self, entry: &PillarRemote) -> Option<&'a Replacement> {
        match &self.run.render_options.swap {
            Some(Swap { replaced: Replaced::Remote { url, branch }, replacement })
                if (url, branch) == (&entry.remote.url, &entry.branch) =>
            {
                Some(replacement)
            }
            _ => None,
        }
    }

    fn view(&mut self, remote: &'a Remote) -> Result<Arc<View>, String> {
        let position = self.views.iter().position(|(other, _)| *other == remote).unwrap_or_else(|| {
            self.views.push((remote, self.run.evaluator.mirrors.view(remote)));
            self.views.len() - 1
        });
        self.views[position].1.clone()
    }

    /// `None` for an `__env__` remote that lacks the branch, which is normal.
    fn snapshot(&mut self, entry: &'a PillarRemote, reference: &str) -> Result<Option<Arc<dyn Snapshot>>, String> {
        let remote = &entry.remote;
        let root = entry.root.as_ref();
        if let Some(replacement) = self.replacement(entry) {
            return match replacement {
                Replacement::Commit(view, commit) => view.snapshot(*commit, root).map(Some),
                Replacement::Directory(checkout) => match Path::new(root.map_or("", |root| root.as_str())) {
                    root if checkout.path().join(root).is_dir() => Ok(Some(checkout.tree(root))),
                    root => Err(format!("there is no directory {}", checkout.path().join(root).display())),
                },
            };
        }
        if self.run.config.detached.is_some() {
            return Ok(Some(Arc::new(Unavailable(format!("the remote '{} {remote}' {WITHOUT_MASTER}", entry.branch)))));
        }
        let view = self.view(remote)?;
        match entry.commit_in(|name| view.commit(name), reference) {
            Ok(commit) => view.snapshot(commit, root).map(Some),
            Err(lack) if entry.branch != ANY_ENV || is_pinned(entry) => Err(lack),
            Err(lack) => {
                self.lacking = Some(lack);
                Ok(None)
            }
        }
    }
}
