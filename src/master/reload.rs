//! The services for a changed configuration. Whatever minions or listeners would miss carries over.

use std::sync::Arc;

use super::{Master, Mirrors, Python, ReactorMap};
use crate::config::Config;
use crate::config::git::Remote;
use crate::pillar::requests::PillarRequests;
use crate::remotes::settings::{base_is_served, missing_in_gitfs_remotes, missing_in_pillar_remotes};
use crate::sls::Evaluator;

impl Master {
    /// Blocks while it fetches the remotes. Nothing that is served depends on `config` before [`Master::activate`].
    pub fn successor(&self, config: Arc<Config>) -> Result<Master, String> {
        let mirrors = Arc::new(self.mirrors.successor(&config)?);
        let files = Arc::new(self.files.successor(config.clone(), mirrors.clone()));
        let python = Python::new(config.clone(), files.clone());
        let root_watch = self.pillar.evaluator.root_watch.clone();
        let selector = Arc::new(self.selector.successor(&config));
        let evaluator =
            Arc::new(Evaluator::new(config.clone(), mirrors.clone(), root_watch, python.clone(), selector.clone())?);
        if let Some(runners) = self.pillar.evaluator.reading_runners.get() {
            _ = evaluator.reading_runners.set(runners.clone());
        }
        let reactor = ReactorMap::new(config.clone());
        reactor.refresh()?;
        if config.differs_in_git(&self.config) {
            let lost = mirrors.rulings_lost_from(&self.mirrors);
            if !lost.is_empty() {
                return Err(lost.join("\n"));
            }
            mirrors.follow_rulings_beside(&self.mirrors);
            self.fetch_for(&config, &mirrors)?;
            self.refuse_newly_missing(&config, &mirrors)?;
        }
        Ok(Master {
            access: self
                .access
                .successor(&config, python.clone(), selector.clone())
                .map_err(|error| error.to_string())?,
            activity: self.activity.clone(),
            events: self.events.clone(),
            files,
            fleet: self.fleet.clone(),
            gate: self.gate.successor(evaluator.clone()),
            jobs: self.jobs.successor(config.clone(), mirrors.clone(), selector.clone()),
            lanes: self.lanes.clone(),
            mine: self.mine.successor(config.clone(), selector.clone()),
            peers: self.peers.successor(config.clone()),
            pillar: PillarRequests {
                config: config.clone(),
                healer: self.pillar.healer.successor(evaluator.clone()),
                evaluator,
                holdings: self.pillar.holdings.clone(),
                minion_data: self.pillar.minion_data.clone(),
                events: self.events.clone(),
            },
            presence: self.presence.clone(),
            python,
            reactor,
            salt_release: self.salt_release.clone(),
            selector,
            sign_ins: self.sign_ins.clone(),
            stores: self.stores.clone(),
            mirrors,
            config,
        })
    }

    /// Hands the configuration to the parts that all generations share.
    pub fn activate(&self, predecessor: &Master) {
        self.fleet.configure(self.config.clone());
        self.mirrors.follow_rulings();
        self.events.configure(&self.config);
        self.jobs.history.configure(&self.config);
        self.lanes.reactor.configure(&self.config);
        self.access.revoke_socket_acls(&predecessor.access);
        self.access.grant_socket_acls();
        self.activity.forget_reactions();
        self.pillar.evaluator.root_watch.forget_others(&self.config);
        predecessor.python.dismiss();
    }

    /// What the running configuration lacks as well must not hold up another change.
    fn refuse_newly_missing(&self, config: &Config, mirrors: &Mirrors) -> Result<(), String> {
        let missing = |config, mirrors| {
            missing_in_pillar_remotes(config, mirrors).into_iter().chain(missing_in_gitfs_remotes(config, mirrors))
        };
        let known: Vec<_> = missing(&self.config, &self.mirrors).map(|lack| lack.setting).collect();
        let new = missing(config, mirrors).filter(|lack| !known.contains(&lack.setting));
        let mut faults: Vec<_> = new.map(|lack| lack.cause).collect();
        let before = base_is_served(&self.config, &self.mirrors);
        for ((backend, after), (_, before)) in base_is_served(config, mirrors).into_iter().zip(before) {
            if (before, after) == (Some(true), Some(false)) {
                faults.push(format!("no remote of {backend} would have the branch and root of the environment 'base'"));
            }
        }
        if faults.is_empty() { Ok(()) } else { Err(faults.join("\n")) }
    }

    /// A remote that is in use already may be down: its last good commits are served, as before.
    fn fetch_for(&self, config: &Config, mirrors: &Mirrors) -> Result<(), String> {
        let remotes = config.git_remotes();
        let known = self.config.git_remotes();
        let was_required = |remote: &Remote| known.iter().any(|old| old == remote && !old.optional);
        let outcomes = mirrors.update_all(&Vec::from_iter(&remotes));
        let new = remotes.iter().zip(outcomes).filter(|(remote, _)| !remote.optional && !was_required(remote));
        let mut faults: Vec<_> = new.filter_map(|(_, outcome)| outcome.err()).collect();
        faults.dedup();
        if faults.is_empty() { Ok(()) } else { Err(faults.join("\n")) }
    }
}
