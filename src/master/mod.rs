//! The master under one configuration: all its parts, wired together. A reload builds the next one beside it.

pub mod reactor_map;
pub mod reload;

use std::sync::Arc;

use self::reactor_map::ReactorMap;
use crate::access::Access;
use crate::config::Config;
use crate::events::Events;
use crate::exec::Lanes;
use crate::fileserver::Files;
use crate::fileserver::root_watch::RootWatch;
use crate::jobs::Jobs;
use crate::jobs::peers::Peers;
use crate::keys::activity::Activity;
use crate::keys::presence::Presence;
use crate::keys::{Fleet, SignIns, VerifiedMinion};
use crate::mine::Mine;
use crate::pillar::gate::Gate;
use crate::pillar::healing::Healer;
use crate::pillar::holdings::Holdings;
use crate::pillar::requests::PillarRequests;
use crate::python::Python;
use crate::sls::Evaluator;
use crate::source::git::Mirrors;
use crate::store::Stores;
use crate::targeting::Selector;

/// All that the daemon serves, under one configuration.
pub struct Master {
    pub access: Access,
    pub activity: Arc<Activity>,
    pub config: Arc<Config>,
    pub events: Arc<Events>,
    pub files: Arc<Files>,
    pub fleet: Arc<Fleet>,
    pub gate: Gate,
    pub jobs: Jobs,
    pub lanes: Arc<Lanes>,
    pub mine: Mine,
    pub mirrors: Arc<Mirrors>,
    pub peers: Peers,
    pub pillar: PillarRequests,
    pub presence: Arc<Presence>,
    pub python: Arc<Python>,
    pub reactor: ReactorMap,
    /// The release of Salt that the master stands in for, such as `3007.16`.
    pub salt_release: String,
    pub selector: Arc<Selector>,
    pub sign_ins: Arc<SignIns>,
    pub stores: Stores,
}

impl Master {
    /// That release changed requisites and the schedule.
    pub fn is_like_3008(&self) -> bool {
        self.salt_release.as_str() >= "3008"
    }

    /// Only the holder of `cachedir` may call this: it writes keys and state.
    pub fn open(config: &Arc<Config>, stores: Stores, salt_release: String) -> Result<Self, String> {
        let events = Arc::new(Events::new(config, stores.replication.clone()));
        let fleet =
            Arc::new(Fleet::open(config.clone(), stores.clone(), events.clone()).map_err(|error| error.to_string())?);
        let minion_data = stores.minion_data.clone();
        if config.keeps_mine {
            minion_data.adopt_all(&fleet.accepted());
        }
        let mirrors = Arc::new(Mirrors::new(config)?);
        mirrors.follow_rulings();
        mirrors.stray_pins().iter().for_each(|stray| tracing::error!("A pin has no effect: {stray}"));
        let root_watch = Arc::new(RootWatch::of_daemon(config));
        let files = Arc::new(Files::new(config.clone(), mirrors.clone(), root_watch.clone()));
        let python = Python::new(config.clone(), files.clone());
        let selector = Arc::new(Selector::of_daemon(config));
        let evaluator =
            Arc::new(Evaluator::new(config.clone(), mirrors.clone(), root_watch, python.clone(), selector.clone())?);
        let healer = Healer::new(evaluator.clone(), &stores).map_err(|error| error.to_string())?;
        let activity = Arc::new(Activity::open(&config.cachedir));
        let presence = Arc::new(Presence::new(fleet.clone(), activity.last_seen()));
        let holdings = Arc::new(Holdings::new(fleet.master()).map_err(|error| error.to_string())?);
        let reactor = ReactorMap::new(config.clone());
        // The daemon reads it again each second, and logs the fault then.
        _ = reactor.refresh();
        Ok(Master {
            access: Access::open(config, &stores, python.clone(), selector.clone())
                .map_err(|error| error.to_string())?,
            config: config.clone(),
            files,
            gate: Gate::new(evaluator.clone(), &stores, fleet.clone(), events.clone()),
            jobs: Jobs::new(
                config.clone(),
                fleet.clone(),
                events.clone(),
                &stores,
                mirrors.clone(),
                activity.clone(),
                selector.clone(),
            )
            .map_err(|error| format!("cannot start a thread: {error}"))?,
            lanes: Arc::new(Lanes::start(config).map_err(|error| format!("cannot start a thread: {error}"))?),
            mine: Mine::new(config.clone(), minion_data.clone(), selector.clone()),
            peers: Peers::new(config.clone()),
            pillar: PillarRequests {
                config: config.clone(),
                evaluator,
                healer,
                holdings,
                minion_data,
                events: events.clone(),
            },
            sign_ins: Arc::new(SignIns::new(fleet.clone(), presence.clone())),
            presence,
            python,
            reactor,
            activity,
            salt_release,
            selector,
            mirrors,
            events,
            fleet,
            stores,
        })
    }

    /// Whether the connection of `minion` may carry events under the tags of `other`. Reads the disk.
    pub fn is_control_proxy_of(&self, minion: &VerifiedMinion, other: &str) -> bool {
        self.fleet.shares_key(minion, other)
            || self.fleet.is_accepted(other) && self.pillar.lists_sub_proxy(minion.id(), other)
    }

    /// What the master lacks in order to serve every request. Does no I/O.
    pub fn readiness_problems(&self) -> Vec<String> {
        let required = self.config.git_remotes().into_iter().filter(|remote| !remote.optional);
        let missing = required.filter(|remote| self.mirrors.view(remote).is_err());
        let store = self.stores.replication.client().and_then(|client| client.status().outage());
        let unfetched = missing.map(|remote| format!("{remote} has not been fetched yet"));
        unfetched.chain(store).chain(self.pillar.evaluator.root_watch.last_lost_roots()).collect()
    }
}
