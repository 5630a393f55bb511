//! Delivers events to `event_return`, and jobs and their returns to `master_job_cache`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{error, warn};

use crate::config::Config;
use crate::exec::outbox::Outbox;
use crate::master::Master;
use crate::model::pack::{Bin, Map};
use crate::python::{Purpose, Session, call};
use crate::sls::FaultLog;
use crate::util::live::Live;

/// How often the configuration is looked at.
const TICK: Duration = Duration::from_secs(1);
const CLEANING_PERIOD: Duration = Duration::from_secs(600);
/// How long the daemon's end waits for each outbox.
const LAST_CALL: Duration = Duration::from_secs(10);

/// What a returner's thread delivers: events for `event_return`, or jobs for `master_job_cache`.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Events,
    Jobs,
}

impl Route {
    pub const ALL: [Route; 2] = [Route::Events, Route::Jobs];

    pub fn option(self) -> &'static str {
        if self == Route::Events { "event_return" } else { "master_job_cache" }
    }

    pub fn returners(self, config: &Config) -> &[String] {
        let Some(python) = &config.python else { return &[] };
        match self {
            Route::Events => python.event_return.as_ref().map_or(&[], |options| &options.returners),
            Route::Jobs => python.job_cache.as_slice(),
        }
    }

    fn outbox(self, master: &Master) -> &Outbox {
        if self == Route::Events { &master.events.outbox } else { &master.jobs.outbox }
    }

    /// Blocks for the life of the daemon.
    pub fn deliver(self, live: &Live<Master>) {
        let log = FaultLog::new(64 << 10);
        let mut last_cleaning = Instant::now();
        loop {
            let master = live.get();
            let mut session = master.python.session(Purpose::Returner(self.option()));
            let outbox = self.outbox(&master);
            let config = &master.config;
            let mut last_use = Instant::now();
            let batching = config
                .python
                .as_ref()
                .and_then(|python| python.event_return.as_ref())
                .filter(|_| self == Route::Events);
            let (count, time_limit) =
                batching.map_or((1, Duration::ZERO), |options| (options.queue, options.time_limit));
            while Arc::ptr_eq(&master, &live.get()) && last_use.elapsed() < config.limits.python_idle_seconds {
                let Some(batch) = outbox.next(count, time_limit, TICK) else { continue };
                let packed: Vec<_> = batch.records.iter().map(|record| Bin(record)).collect();
                if !packed.is_empty() {
                    self.hand_over(config, &mut session, &log, &|| call(batch.kind).with("packed", &packed[..]));
                }
                match outbox.finish(batch) {
                    0 => {}
                    dropped => error!(
                        "{} is too slow, and lost {dropped} records (saltern: returner_backlog_bytes, spill_bytes)",
                        self.option()
                    ),
                }
                if self == Route::Jobs && last_cleaning.elapsed() > CLEANING_PERIOD {
                    self.hand_over(config, &mut session, &log, &|| call("old_jobs"));
                    last_cleaning = Instant::now();
                }
                last_use = Instant::now();
            }
        }
    }

    /// As in Salt, what a returner fails to store is not offered again.
    fn hand_over(self, config: &Config, session: &mut Session<'_>, log: &FaultLog, request: &dyn Fn() -> Map) {
        for name in self.returners(config) {
            let Err(fault) = session.call(request().with("name", name)) else { continue };
            if let Some(count) = log.recurrence(&format!("{name} {:?}", fault.place)) {
                let times = if count > 1 { format!(" ({count} times so far)") } else { String::new() };
                error!("The returner {name} of {} stored nothing{times}: {fault}", self.option());
            }
        }
    }

    /// For the daemon's end.
    pub fn drain(self, master: &Master) {
        match self.outbox(master).drain(LAST_CALL) {
            0 => {}
            left => warn!("{} does not get the {left} records that still wait", self.option()),
        }
    }
}
