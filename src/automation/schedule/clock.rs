//! Starts the scheduled runners that are due, once a second.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::{Now, Timetable};
use crate::automation::runners;
use crate::exec::Owner;
use crate::master::Master;
use crate::util::live::Live;

/// Never ends.
pub async fn keep(live: Arc<Live<Master>>) {
    let mut timetable = Timetable::default();
    let mut configured = Weak::new();
    let mut seconds = tokio::time::interval(Duration::from_secs(1));
    seconds.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
    loop {
        seconds.tick().await;
        let master = live.get();
        let now = Now { steady: Instant::now(), local: chrono::Local::now().naive_local() };
        if !configured.ptr_eq(&Arc::downgrade(&master.config)) {
            configured = Arc::downgrade(&master.config);
            for fault in super::faults(&master.config) {
                tracing::error!("{fault}");
            }
            timetable.configure(&master.config.schedule, now, master.is_like_3008());
        }
        for run in timetable.due(now) {
            if !master.stores.replication.is_leader() || runners::find(&master.config, &run.job.function).is_err() {
                continue;
            }
            let running =
                runners::launch(live.clone(), run.request(&master.config), master.jobs.new_jid(), Owner::Master);
            let live = live.clone();
            tokio::spawn(async move {
                let outcome = running.await;
                run.finish(&live.get(), outcome);
            });
        }
    }
}
