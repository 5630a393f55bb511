//! Starts the reactor and the schedule, and lends them the places where runners and orchestrations run.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::Server;
use crate::automation::reactor::Reactor;
use crate::automation::runners;
use crate::automation::schedule::{self, Now, Timetable};
use crate::exec::lane::Owner;

/// No request comes from this address, so the master's own work has a turn to itself.
const MASTER: Owner = Owner::Address(IpAddr::V4(Ipv4Addr::UNSPECIFIED));

impl Server {
    pub(super) fn start_automation(self: &Arc<Self>) {
        let (server, runtime) = (self.clone(), tokio::runtime::Handle::current());
        let orchestrate =
            move |load| runtime.block_on(server.clone().run_runner(load, server.master().jobs.new_jid(), MASTER));
        Reactor::start(self.live.clone(), Box::new(orchestrate));
        tokio::spawn(self.clone().keep_schedule());
    }

    async fn keep_schedule(self: Arc<Self>) {
        let (mut timetable, mut configured) = (Timetable::default(), Weak::new());
        let mut seconds = tokio::time::interval(Duration::from_secs(1));
        seconds.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        loop {
            seconds.tick().await;
            let master = self.master();
            let now = Now { steady: Instant::now(), local: chrono::Local::now().naive_local() };
            if !configured.ptr_eq(&Arc::downgrade(&master.config)) {
                configured = Arc::downgrade(&master.config);
                schedule::faults(&master.config).for_each(|fault| tracing::error!("{fault}"));
                timetable.configure(&master.config.schedule, now, master.is_like_3008());
            }
            for run in timetable.due(now).into_iter().filter(|run| {
                master.stores.replication.is_leader() && runners::find(&master.config, &run.job.function).is_ok()
            }) {
                let running = self.clone().run_runner(run.load(&master.config), master.jobs.new_jid(), MASTER);
                let server = self.clone();
                tokio::spawn(async move {
                    let outcome = running.await;
                    run.finish(&server.master(), outcome);
                });
            }
        }
    }
}
