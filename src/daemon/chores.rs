//! The work that the daemon does unasked. Each round uses the services of that moment.

use std::convert::Infallible;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::error;

use super::{logging, throttle};
use crate::automation::batch_driver::BatchDriver;
use crate::automation::supervisor::Supervisor;
use crate::config::Config;
use crate::host::heap;
use crate::jobs::presence::PresenceEvents;
use crate::keys;
use crate::master::Services;
use crate::model::budget::STACK_BYTES;
use crate::pillar::healing::Vigil;
use crate::store::leftovers;
use crate::util::live::Live;

const SECOND: Duration = Duration::from_secs(1);

pub fn start(live: &Arc<Live<Services>>) -> Result<(), String> {
    repeat(
        live,
        |_| SECOND,
        |services| match services.fleet.rotate_if_due() {
            // That is logged where it is first noticed.
            Err(keys::Error::Shared(_)) => services.fleet.sync(),
            rotated => rotated.and(services.fleet.sync()),
        },
    );
    repeat(live, |_| 60 * SECOND, |services| services.fleet.compare_with_disk());
    repeat(live, |config| (config.keep_jobs_seconds / 10).min(600 * SECOND), |services| services.jobs.expire());
    repeat(live, |_| 5 * SECOND, |services| services.jobs.keep_within_limit());
    repeat(
        live,
        |_| SECOND,
        |services| {
            services.python.tend();
            services.activity.note_children();
            services.activity.save_if_due(&services.fleet, &services.presence)
        },
    );
    let (supervised, supervisor) = (live.clone(), Mutex::new(Supervisor::default()));
    repeat(live, |_| SECOND, move |_| supervisor.lock().review(&supervised));
    let presence_events = Mutex::new(PresenceEvents::default());
    repeat(
        live,
        |config| config.presence_interval.unwrap_or(60 * SECOND),
        move |services| announce_presence(services, &mut presence_events.lock()),
    );
    let driver = Arc::new(BatchDriver::new(live.clone()));
    repeat(live, |_| SECOND, move |_| driver.adopt_new_runs());
    repeat(live, |_| SECOND, release_memory);
    repeat(live, |_| SECOND, watch_roots);
    repeat(live, |_| SECOND, report_left_out_warnings);
    repeat(live, |_| 5 * SECOND, |services| services.access.mend_root_key());
    repeat(live, |_| 60 * SECOND, |services| services.access.sweep_tokens());
    repeat(live, |_| 3600 * SECOND, |services| leftovers::sweep(&services.config.cachedir, &services.config.pki_dir));
    repeat(
        live,
        |config| config.reactor.file.as_ref().map_or(Duration::MAX, |_| SECOND),
        |services| services.reactor.refresh(),
    );
    let live = live.clone();
    let heal = move || {
        let mut vigil = Vigil::default();
        loop {
            let services = live.get();
            let pause = services.pillar.healer.round(&services.fleet, &services.jobs, &mut vigil);
            drop(services);
            std::thread::sleep(pause);
        }
    };
    let healer = std::thread::Builder::new().name("healer".into()).stack_size(STACK_BYTES).spawn(heal);
    healer.map(drop).map_err(|error| format!("cannot start a thread: {error}"))
}

fn watch_roots(services: &Services) -> Result<(), String> {
    let losses = services.pillar.pillars.root_watch.losses(&services.config);
    if losses.is_empty() { Ok(()) } else { Err(losses.join(". ")) }
}

fn release_memory(_: &Services) -> Result<(), Infallible> {
    heap::release_after_bursts();
    Ok(())
}

fn report_left_out_warnings(_: &Services) -> Result<(), Infallible> {
    logging::report_left_out(throttle::PERIOD);
    Ok(())
}

fn announce_presence(services: &Services, events: &mut PresenceEvents) -> Result<(), String> {
    if services.config.presence_interval.is_none() {
        return Ok(());
    }
    let announced = events.fire(&services.presence, &services.jobs);
    announced.map_err(|problem| format!("Fired no presence events: {problem}"))
}

/// Runs a blocking chore for ever, at most once a second. A fault is logged when it first appears.
fn repeat<E: Display + 'static>(
    live: &Arc<Live<Services>>,
    period: fn(&Config) -> Duration,
    chore: impl Fn(&Services) -> Result<(), E> + Send + Sync + 'static,
) {
    let (live, chore) = (live.clone(), Arc::new(chore));
    tokio::spawn(async move {
        let mut last_fault = None;
        loop {
            let (services, chore) = (live.get(), chore.clone());
            let done = tokio::task::spawn_blocking(move || chore(&services).err().map(|fault| fault.to_string()));
            let fault = done.await.unwrap_or_else(|panic| Some(panic.to_string()));
            if let Some(fault) = fault.as_ref().filter(|_| fault != last_fault) {
                error!("{fault}");
            }
            last_fault = fault;
            // A reload may shorten the period.
            let ended = Instant::now();
            while ended.elapsed() < period(&live.get().config).max(SECOND) {
                tokio::time::sleep(SECOND).await;
            }
        }
    });
}
