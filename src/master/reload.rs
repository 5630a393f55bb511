//! The services for a changed configuration. Whatever minions or listeners would miss carries over.

use std::sync::Arc;

use super::{Mirrors, Python, ReactorMap, Services};
use crate::config::Config;
use crate::config::git::Remote;
use crate::pillar::requests::PillarRequests;
use crate::remotes::settings::{lacks_of_gitfs, lacks_of_pillar};
use crate::sls::Pillars;

impl Services {
    /// Blocks while it fetches the remotes. Nothing that is served depends on `config` before [`Services::take_office`].
    pub fn successor(&self, config: Arc<Config>) -> Result<Services, String> {
        let mirrors = Arc::new(self.mirrors.successor(&config)?);
        let files = Arc::new(self.files.successor(config.clone(), mirrors.clone()));
        let python = Arc::new(Python::new(config.clone(), files.clone()));
        let root_watch = self.pillar.pillars.root_watch.clone();
        let pillars = Arc::new(Pillars::new(config.clone(), mirrors.clone(), root_watch, python.clone())?);
        let reactor = ReactorMap::new(config.clone());
        reactor.refresh()?;
        if config.differs_in_git(&self.config) {
            self.fetch_for(&config, &mirrors)?;
            self.refuse_new_lacks(&config, &mirrors)?;
        }
        Ok(Services {
            access: self.access.successor(&config, python.clone()).map_err(|error| error.to_string())?,
            activity: self.activity.clone(),
            events: self.events.clone(),
            files,
            fleet: self.fleet.clone(),
            jobs: self.jobs.successor(config.clone(), mirrors.clone()),
            mine: self.mine.successor(config.clone()),
            peers: self.peers.successor(config.clone()),
            pillar: PillarRequests {
                config: config.clone(),
                healer: self.pillar.healer.successor(pillars.clone()),
                pillars,
                minion_data: self.pillar.minion_data.clone(),
                events: self.events.clone(),
            },
            presence: self.presence.clone(),
            python,
            reactor,
            salt_release: self.salt_release.clone(),
            sign_ins: self.sign_ins.clone(),
            mirrors,
            config,
        })
    }

    /// Hands the configuration to the parts that all generations share.
    pub fn take_office(&self, predecessor: &Services) {
        self.fleet.configure(self.config.clone());
        self.events.configure(&self.config);
        self.access.close_doors_behind(&predecessor.access);
        self.access.open_doors();
        self.activity.forget_reactions();
        self.pillar.pillars.root_watch.forget_others(&self.config);
        predecessor.python.dismiss();
    }

    /// What the running configuration lacks as well must not hold up another change.
    fn refuse_new_lacks(&self, config: &Config, mirrors: &Mirrors) -> Result<(), String> {
        let lacks =
            |config, mirrors| lacks_of_pillar(config, mirrors).into_iter().chain(lacks_of_gitfs(config, mirrors));
        let known: Vec<_> = lacks(&self.config, &self.mirrors).map(|lack| lack.setting).collect();
        let new = lacks(config, mirrors).filter(|lack| !known.contains(&lack.setting));
        let faults: Vec<_> = new.map(|lack| lack.cause).collect();
        if faults.is_empty() { Ok(()) } else { Err(faults.join("\n")) }
    }

    /// A remote that is in use already may be down: its last good commits are served, as before.
    fn fetch_for(&self, config: &Config, mirrors: &Mirrors) -> Result<(), String> {
        let (remotes, known) = (config.git_remotes(), self.config.git_remotes());
        let was_required = |remote: &Remote| known.iter().any(|old| old == remote && !old.optional);
        let outcomes = mirrors.update_all(&Vec::from_iter(&remotes));
        let new = remotes.iter().zip(outcomes).filter(|(remote, _)| !remote.optional && !was_required(remote));
        let mut faults: Vec<_> = new.filter_map(|(_, outcome)| outcome.err()).collect();
        faults.dedup();
        if faults.is_empty() { Ok(()) } else { Err(faults.join("\n")) }
    }
}
