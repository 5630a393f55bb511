//! Answers an operator's questions about pillar, with the daemon running or not. Changes nothing that is served.

pub mod cache;
pub mod changes;
pub mod check;
pub mod diff;
pub mod errors;
pub mod explain;
pub mod mentions;
pub mod python;
mod releases;
pub mod status;
mod swap;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

pub use self::swap::Proposal;
use super::python::Python;
use crate::config::git::Remote;
use crate::config::{Config, Diagnostic};
use crate::fileserver::Files;
use crate::fileserver::root_watch::RootWatch;
use crate::model::budget::STACK_BYTES;
use crate::model::{Arena, MinionId, Packed};
use crate::pillar::records::{Minion, Records};
use crate::sls::{Evaluator, Request, Views};
use crate::source::git::Mirrors;
use crate::store::keys::{KeyStore, Status};
use crate::store::pillar_errors::Report;
use crate::targeting::Selector;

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

    pub fn minion(&self, id: &MinionId) -> Result<Minion, String> {
        let known = self.records.minion(id)?;
        Ok(Minion {
            grains: self.given.grains.clone().or(known.grains),
            saltenv: self.given.saltenv.clone().or(known.saltenv),
            pillarenv: self.given.pillarenv.clone().or(known.pillarenv),
            id: known.id,
        })
    }

    pub fn accepted(&self) -> Result<Vec<MinionId>, String> {
        let mut ids =
            KeyStore::new(&self.evaluator.config.pki_dir).list(Status::Accepted).map_err(|error| error.to_string())?;
        ids.sort();
        Ok(ids)
    }

    /// The accepted minions, or the one whose id the given grains hold.
    fn known(&self) -> Result<Vec<MinionId>, String> {
        let grains = self.given.grains.as_deref().and_then(|grains| Packed::parse(grains).ok());
        match grains.and_then(|grains| grains.get("id")?.str()) {
            Some(id) => Ok(vec![MinionId::new(id).map_err(|error| error.to_string())?]),
            None => self.accepted(),
        }
    }

    /// What a minion would be served now: the daemon's commits, or with no daemon the newest.
    /// A remote that cannot be fetched is read as it was last served, and `stale` is told why.
    pub fn current_views(&self, stale: impl Fn(&str)) -> Views {
        let mirrors = &self.evaluator.mirrors;
        let is_served = self.daemon_is_running();
        let mut views = self.served_views_of(self.evaluator.config.git_remotes());
        for (remote, view) in views.iter_mut().filter(|(_, view)| !is_served || view.is_err()) {
            match mirrors.fetch_now(remote) {
                Err(cause) if view.is_ok() => stale(&format!("{cause}; using the commits that were last served")),
                fetched => *view = fetched.inspect(|fetched| mirrors.assume(remote, fetched)),
            }
        }
        views
    }

    fn served_views(&self) -> Views {
        self.served_views_of(self.evaluator.config.pillar.git_remotes())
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
