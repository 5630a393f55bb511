//! Jobs: publishing them, taking their returns, and knowing when to stop waiting.

pub mod batch_runs;
pub mod below;
pub mod commits;
mod copies;
mod delivery;
pub mod ending;
pub mod follow;
pub mod forecast;
pub mod gather;
mod gathered;
pub mod marks;
pub mod peers;
pub mod presence;
mod publish;
mod readings;
mod replication;
mod returns;
mod run_request;
pub mod running;
pub mod runs;
mod state_runs;
pub mod stored_returns;
mod syndics;
pub mod watch;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;

use self::batch_runs::BatchRuns;
pub use self::publish::{Error as PublishError, Publication, PublishRequest, Published};
pub use self::replication::Pending;
pub use self::returns::Receipt;
pub use self::run_request::RunRequest;
use super::events::Events;
use super::keys::Fleet;
use crate::config::Config;
use crate::exec::outbox::Outbox;
use crate::history::History;
use crate::keys::activity::Activity;
use crate::model::{Jid, MinionId};
use crate::source::git::Mirrors;
use crate::store::jobs::{JobCache, Shortage};
use crate::store::replication::Replication;
use crate::store::work::WorkStore;
use crate::store::{self, Stores};
use crate::targeting::Selector;
use crate::util::broadcast::{Broadcast, Reader};
use crate::util::cache::Cache;
use crate::util::metrics::LIMIT_HITS;

/// Publishes jobs and stores their returns, under one configuration.
#[derive(Clone)]
pub struct Jobs {
    config: Arc<Config>,
    fleet: Arc<Fleet>,
    events: Arc<Events>,
    selector: Arc<Selector>,
    mirrors: Arc<Mirrors>,
    activity: Arc<Activity>,
    replication: Replication,
    pub cache: Arc<JobCache>,
    pub batch_runs: Arc<BatchRuns>,
    pub history: Arc<History>,
    last_setting: Arc<state_runs::LastSetting>,
    readings: Arc<readings::Readings>,
    pub watch: Arc<watch::Watch>,
    work: WorkStore,
    publications: Arc<Broadcast<Publication>>,
    /// Held from taking a serial until the publication is queued, since minions drop what comes out of order.
    in_order: Arc<Mutex<()>>,
    /// Microseconds.
    last_jid_time: Arc<Mutex<i64>>,
    /// The jids given to minions' own jobs, by the request that asked, so that a repeat is not a second job.
    assigned: Arc<Cache<Jid>>,
    /// Under `order_masters`: the new keys that have not yet started as a minion or as a syndic.
    newcomers: Arc<Mutex<HashSet<MinionId>>>,
    /// What waits for `master_job_cache`.
    pub outbox: Arc<Outbox>,
}

impl Jobs {
    pub fn new(
        config: Arc<Config>,
        fleet: Arc<Fleet>,
        events: Arc<Events>,
        stores: &Stores,
        mirrors: Arc<Mirrors>,
        activity: Arc<Activity>,
        selector: Arc<Selector>,
    ) -> std::io::Result<Self> {
        let cache = stores.jobs.clone();
        Ok(Jobs {
            history: History::start(&config)?,
            readings: Arc::default(),
            last_setting: Arc::default(),
            watch: Arc::default(),
            work: stores.work.clone(),
            replication: stores.replication.clone(),
            batch_runs: BatchRuns::new(&config.cachedir, cache.clone(), events.clone()).into(),
            cache,
            publications: Broadcast::new(config.limits.subscriber_backlog_bytes).into(),
            assigned: Cache::new("replay", config.limits.replay_cache_bytes).into(),
            selector,
            outbox: Outbox::new("master_job_cache", &config).into(),
            in_order: Arc::default(),
            newcomers: Arc::default(),
            last_jid_time: Arc::default(),
            config,
            fleet,
            events,
            mirrors,
            activity,
        })
    }

    pub fn successor(&self, config: Arc<Config>, mirrors: Arc<Mirrors>, selector: Arc<Selector>) -> Self {
        Jobs { config, mirrors, selector, ..self.clone() }
    }

    /// Publications from now on.
    pub fn subscribe(&self) -> Reader<Publication> {
        self.publications.reader()
    }

    pub fn returns_so_far(&self, jid: &Jid) -> Result<Vec<u8>, store::Error> {
        self.cache.job(jid)?.returns_for_peer(self.config.limits.frame_bytes as u64)
    }

    pub fn expire(&self) -> Result<(), store::Error> {
        let keep = self.config.keep_jobs_seconds;
        if keep.is_zero() { Ok(()) } else { self.cache.expire(keep, SystemTime::now()) }
    }

    pub fn keep_within_limit(&self) -> Result<(), store::Error> {
        let limit = self.config.limits.job_cache_bytes;
        let Some((shortage, trimmed)) = self.cache.shrink(limit as u64)? else { return Ok(()) };
        LIMIT_HITS.count("job_cache_bytes");
        let cause = match shortage {
            Shortage::Limit => format!("the job cache took over {limit} bytes (saltern: job_cache_bytes)"),
            Shortage::Disk(free) => format!("the job cache's file system had only {free} bytes free"),
        };
        for (id, count) in trimmed.returns {
            tracing::warn!("Removed the {count} oldest returns of {id}, which held over a quarter of all: {cause}");
        }
        if trimmed.jobs > 0 {
            tracing::error!("Removed the {} oldest jobs before keep_jobs_seconds was over: {cause}", trimmed.jobs);
        }
        Ok(())
    }

    /// The time in UTC, but never the same twice.
    pub fn new_jid(&self) -> Jid {
        let now = chrono::Utc::now().timestamp_micros();
        let time = {
            let mut last = self.last_jid_time.lock();
            let earliest = now.max(*last + 1);
            *last = self.replication.own_microsecond(earliest);
            *last
        };
        let time = chrono::DateTime::from_timestamp_micros(time).unwrap_or_default();
        Jid::new(&time.format("%Y%m%d%H%M%S%6f").to_string()).expect("a time before the year 10000 has twenty digits")
    }
}
