//! Answers an operator's questions about pillar, with the daemon running or not. Changes nothing that is served.

pub mod cache;
pub mod changes;
pub mod check;
pub mod diff;
pub mod errors;
pub mod explain;
pub mod fleet_file;
mod lint;
pub mod mentions;
pub mod outdated;
pub mod python;
mod releases;
pub mod report;
pub mod secrets;
pub mod status;
mod swap;
mod unseen;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

pub use self::swap::Proposal;
use super::python::Python;
use crate::config::git::Remote;
use crate::config::roots::ANY_ENV;
use crate::config::sources::Source;
use crate::config::{Config, Diagnostic};
use crate::fileserver::Files;
use crate::fileserver::root_watch::RootWatch;
use crate::host::gpg_home::GpgHome;
use crate::model::budget::STACK_BYTES;
use crate::model::lookup::Pattern;
use crate::model::target::Kind;
use crate::model::text::shorten;
use crate::model::{Arena, MinionId, Packed};
use crate::pillar::records::{Minion, Records};
use crate::sls::{Evaluator, RenderOptions, Request, Views};
use crate::source::git::Mirrors;
use crate::source::{Directory, Snapshot};
use crate::store::keys::{KeyStore, Status};
use crate::store::pillar_errors::Report;
use crate::targeting::{Selector, Target};

/// Renders pillars for a command, from the configuration and the daemon's records.
pub struct Inspector {
    pub evaluator: Evaluator,
    pub show_secrets: bool,
    records: Records,
    given: Given,
}

/// What the operator puts in place of what a minion usually sends.
#[derive(Default)]
pub struct Given {
    /// A packed map.
    pub grains: Option<Vec<u8>>,
    pub saltenv: Option<String>,
    pub pillarenv: Option<String>,
    /// A compound target, which leaves out the other minions.
    pub target: Option<String>,
}

/// A fault with the minions that have it.
pub type Shared = Vec<(Report, Vec<MinionId>)>;

/// Is told how many minions are done, and of how many.
pub type Progress<'p> = &'p (dyn Fn(usize, usize) + Sync);

impl Inspector {
    pub fn new(config: Arc<Config>, given: Given, show_secrets: bool) -> Result<Self, Diagnostic> {
        let mirrors = Arc::new(Mirrors::new(&config)?);
        let root_watch = Arc::new(RootWatch::of_command(&config));
        let files = Arc::new(Files::new(config.clone(), mirrors.clone(), root_watch.clone()));
        let python = Python::new(config.clone(), files);
        let selector = Arc::new(Selector::new(&config));
        Ok(Inspector {
            records: Records::new(&crate::store::Stores::local(&config)),
            evaluator: Evaluator::new(config, mirrors, root_watch, python, selector)?,
            show_secrets,
            given,
        })
    }

    /// Secrets are not decrypted, and there is nothing to mask. `key_ids` are those that one must be encrypted to.
    pub fn with_stand_ins(mut self, key_ids: Option<Vec<String>>) -> Self {
        self.evaluator.gpg_home = GpgHome::with_stand_ins(key_ids);
        Inspector { show_secrets: true, ..self }
    }

    /// For the pillar that is served now, or with the proposal in it.
    pub fn render_options(&self, proposal: Proposal<'_>, stale: impl Fn(&str)) -> Result<RenderOptions, String> {
        let views = self.current_views(stale);
        let swap = self.swap(proposal, &views)?.map(|named| named.swap);
        swap.iter().try_for_each(|swap| self.demand_top_file(swap))?;
        Ok(RenderOptions { show_secrets: self.show_secrets, views, swap, ..RenderOptions::default() })
    }

    /// The sources that may give secrets which are in none of [`Inspector::served_trees`], each with the reason.
    pub fn unsearchable_sources(&self) -> Vec<String> {
        let mut found = Vec::new();
        for entry in &self.evaluator.config.pillar.sources {
            let mut note = |reason: String| found.push(format!("ext_pillar: {}: {reason}", entry.name));
            for folder in entry.source.folders().into_iter().map(above_env).filter(|folder| !folder.is_dir()) {
                note(format!("there is no directory {}", folder.display()));
            }
            match &entry.source {
                Source::Python => note("it runs in Python".into()),
                Source::CmdYaml(_) | Source::CmdJson(_) => note("it runs a command".into()),
                Source::Stack(stack) => {
                    let leads_out = |line: &str| {
                        line.trim_start_matches([' ', '-', '"', '\'']).starts_with('/') || line.contains("../")
                    };
                    let has_such =
                        |path: &&String| std::fs::read_to_string(path).is_ok_and(|it| it.lines().any(leads_out));
                    stack
                        .all_configs()
                        .filter(has_such)
                        .for_each(|it| note(format!("{it} names files outside its directory")));
                }
                _ => {}
            }
        }
        // The other secrets among the states are for the minions' keys.
        found.push("orchestrations and reactions: give their directory with --dir".into());
        found
    }

    /// Each of `pillar_roots`, the directories of `stack` and `file_tree`, and the commits of each remote.
    pub fn served_trees(&self, stale: impl Fn(&str)) -> Result<Vec<Arc<dyn Snapshot>>, String> {
        let config = &self.evaluator.config;
        let views = self.current_views(stale);
        let mut trees: Vec<Arc<dyn Snapshot>> = Vec::new();
        let roots = BTreeSet::from_iter(folders_read(config).map(above_env));
        for root in roots.iter().filter(|root| !root.ancestors().skip(1).any(|above| roots.contains(above))) {
            trees.push(Arc::new(Directory::new(root.clone(), true, &config.limits)));
        }
        for entry in config.pillar.git_entries() {
            let Some((_, view)) = views.iter().find(|(remote, _)| *remote == entry.remote) else { continue };
            let view = view.clone()?;
            let is_per_env = entry.branch == ANY_ENV && entry.all_saltenvs.is_none();
            let commits = match is_per_env {
                true => view.branches().map(|(_, commit)| commit).collect(),
                false => vec![entry.commit_in(|name| view.commit(name), entry.usual_reference())?],
            };
            for commit in commits {
                let tree = view.snapshot(commit, entry.root.as_ref())?;
                let is_known = |known: &Arc<dyn Snapshot>| {
                    (known.origin(), known.location("")) == (tree.origin(), tree.location(""))
                };
                trees.extend((!trees.iter().any(is_known)).then(|| tree.clone()));
            }
        }
        Ok(trees)
    }

    pub fn minion(&self, id: &MinionId) -> Result<Minion, String> {
        let known = self.records.minion(id)?;
        Ok(Minion {
            grains: self.given.grains.clone().or(known.grains),
            saltenv: self.given.saltenv.clone().or(known.saltenv),
            pillarenv: self.given.pillarenv.clone().or(known.pillarenv),
            ..known
        })
    }

    pub fn accepted(&self) -> Result<Vec<MinionId>, String> {
        let mut ids =
            KeyStore::new(&self.evaluator.config.pki_dir).list(Status::Accepted).map_err(|error| error.to_string())?;
        ids.sort();
        Ok(ids)
    }

    /// The accepted minions that the given target means, or the one whose id the given grains hold.
    fn known(&self) -> Result<Vec<MinionId>, String> {
        let grains = self.given.grains.as_deref().and_then(|grains| Packed::parse(grains).ok());
        match grains.and_then(|grains| grains.get("id")?.str()) {
            Some(id) => Ok(vec![MinionId::new(id).map_err(|error| error.to_string())?]),
            None => self.given.target.as_deref().map_or_else(|| self.accepted(), |target| self.meant_by(target)),
        }
    }

    fn meant_by(&self, text: &str) -> Result<Vec<MinionId>, String> {
        let target = Target { kind: Kind::Compound(Pattern::Glob), text, delimiter: ":" };
        let ids = self.evaluator.config.limits.render_budget().run(|| self.evaluator.selector.select(target));
        match ids.map_err(|abort| abort.to_string()).and_then(|ids| ids.map_err(|error| error.to_string())) {
            Ok(ids) if ids.is_empty() => Err(format!("no minion matches '{}'", shorten(text))),
            outcome => outcome.map_err(|cause| format!("cannot use the target '{}': {cause}", shorten(text))),
        }
    }

    /// What a minion would be served now: the daemon's commits, or with no daemon the newest.
    /// A remote that cannot be fetched is read as it was last served, and `stale` is told why.
    pub fn current_views(&self, stale: impl Fn(&str)) -> Views {
        let mirrors = &self.evaluator.mirrors;
        let is_served = self.daemon_is_running();
        let mut views = self.served_views_of(self.evaluator.config.git_remotes());
        for (remote, view) in views.iter_mut().filter(|(_, view)| !is_served || view.is_err()) {
            match mirrors.fetch_now(remote).and_then(|newest| mirrors.as_ruled(remote, &newest)) {
                Err(cause) if view.is_ok() => stale(&format!("{cause}; using the commits that were last served")),
                fetched => *view = fetched.inspect(|fetched| mirrors.assume(remote, fetched)),
            }
        }
        views
    }

    fn served_views(&self) -> Views {
        let config = &self.evaluator.config;
        self.served_views_of(if config.detached.is_none() { config.pillar.git_remotes() } else { Vec::new() })
    }

    fn served_views_of(&self, remotes: Vec<Remote>) -> Views {
        let mut views = Views::new();
        for remote in remotes {
            if views.iter().all(|(other, _)| *other != remote) {
                let view = self.evaluator.mirrors.view(&remote);
                views.push((remote, view));
            }
        }
        views
    }

    fn daemon_is_running(&self) -> bool {
        crate::store::lock::is_held(&self.evaluator.config.cachedir)
    }

    /// Runs `work` for each minion whose grains are known, on all cores. Gives the others, each with the reason.
    fn for_each(
        &self,
        ids: &[MinionId],
        progress: Progress<'_>,
        work: impl Fn(&Arena, &Request<'_>) + Sync,
    ) -> Result<Vec<(MinionId, Option<String>)>, String> {
        let next = AtomicUsize::new(0);
        let done = AtomicUsize::new(0);
        let skipped = Mutex::new(Vec::new());
        let worker = || {
            let mut arena = Arena::default();
            while let Some(id) = ids.get(next.fetch_add(1, Ordering::Relaxed)) {
                match self.minion(id) {
                    Ok(minion) if minion.grains.is_some() => work(&arena, &minion.request()),
                    unusable => skipped.lock().push((id.clone(), unusable.err())),
                }
                arena.reset();
                progress(done.fetch_add(1, Ordering::Relaxed) + 1, ids.len());
            }
        };
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(ids.len());
        std::thread::scope(|scope| {
            (0..threads).try_for_each(|_| {
                std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, worker).map(drop)
            })
        })
        .map_err(|error| format!("cannot start a thread: {error}"))?;
        let mut skipped = skipped.into_inner();
        skipped.sort();
        Ok(skipped)
    }
}

/// The directories of the master that pillar comes from. They may hold `__env__`.
fn folders_read(config: &Config) -> impl Iterator<Item = &Path> {
    let of_sources = config.pillar.sources.iter().flat_map(|entry| entry.source.folders());
    config.pillar.roots.all().map(PathBuf::as_path).chain(of_sources.filter(|folder| folder.is_absolute()))
}

/// The part of a path that is the same for every environment.
fn above_env(path: &Path) -> PathBuf {
    path.iter().take_while(|part| !part.to_string_lossy().contains(ANY_ENV)).collect()
}

/// Gathers the minions that have the same fault.
#[derive(Default)]
struct Sharing(Mutex<std::collections::BTreeMap<String, (Report, Vec<MinionId>)>>);

impl Sharing {
    fn add(&self, id: &MinionId, reports: Vec<Report>) {
        for report in reports {
            let key = format!("{:?}", (&report.place, &report.cause, &report.sls, &report.environment));
            self.0.lock().entry(key).or_insert((report, Vec::new())).1.push(id.clone());
        }
    }

    fn finish(self) -> Shared {
        let mut shared: Shared = self.0.into_inner().into_values().collect();
        for (_, ids) in shared.iter_mut() {
            ids.sort();
        }
        shared
    }
}
