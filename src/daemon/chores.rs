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
use crate::automation::work;
use crate::config::Config;
use crate::host::heap;
use crate::jobs::PublishRequest;
use crate::jobs::presence::PresenceEvents;
use crate::keys;
use crate::master::Master;
use crate::model::target::{Expanded, Kind};
use crate::pillar::healing::HealerState;
use crate::python::LastUpdates;
use crate::store::leftovers;
use crate::util::live::Live;

const SECOND: Duration = Duration::from_secs(1);

pub fn start(live: &Arc<Live<Master>>) -> Result<(), String> {
    repeat(
        live,
        |_| SECOND,
        |master| match master.fleet.rotate_if_due() {
            // That is logged where it is first noticed.
            Err(keys::Error::Cluster(_)) => master.fleet.sync(),
            rotated => rotated.and(master.fleet.sync()),
        },
    );
    repeat(live, |_| 60 * SECOND, |master| master.fleet.compare_with_disk());
    repeat(live, |config| (config.keep_jobs_seconds / 10).min(600 * SECOND), |master| master.jobs.expire());
    repeat(live, |_| 5 * SECOND, |master| master.jobs.keep_within_limit());
    repeat(
        live,
        |_| SECOND,
        |master| {
            master.python.tend();
            master.activity.note_children();
            master.activity.save_if_due(&master.fleet, &master.presence)
        },
    );
    let last_updates = Mutex::new(LastUpdates::default());
    repeat(live, |_| SECOND, move |master| master.python.update_backends(&mut last_updates.lock()));
    let supervised = live.clone();
    let supervisor = Mutex::new(Supervisor::default());
    repeat(live, |_| SECOND, move |_| supervisor.lock().review(&supervised));
    let presence_events = Mutex::new(PresenceEvents::default());
    repeat(
        live,
        |config| config.presence_interval.unwrap_or(60 * SECOND),
        move |master| announce_presence(master, &mut presence_events.lock()),
    );
    let driver = Arc::new(BatchDriver::new(live.clone()));
    repeat(live, |_| SECOND, move |_| driver.adopt_new_runs());
    work::supervisor::start(live.clone()).map_err(|error| format!("cannot start a thread: {error}"))?;
    repeat(live, |_| SECOND, |master| master.jobs.catch_up_history());
    repeat(live, |_| SECOND, look_after_listeners);
    repeat(live, |_| SECOND, release_memory);
    repeat(live, |_| SECOND, watch_roots);
    repeat(
        live,
        |config| if_set(&config.hold_failing_pillar),
        |master| master.gate.review(&master.lanes.healing, false),
    );
    repeat(live, |_| 10 * SECOND, |master| master.gate.forget_others());
    let last_fetch = Mutex::new(None);
    repeat(live, |config| if_set(&config.store), move |master| fetch_ruled_commits(master, &mut last_fetch.lock()));
    repeat(live, |_| SECOND, follow_minion_data);
    repeat(live, |_| SECOND, report_left_out_warnings);
    repeat(live, |_| 5 * SECOND, |master| master.access.mend_root_key());
    repeat(live, |_| 60 * SECOND, |master| master.access.sweep_tokens());
    repeat(live, |_| SECOND, |master| master.access.refresh_rights());
    let pinged_under = Mutex::new(live.get().fleet.publish_key_digest());
    repeat(live, |_| SECOND, move |master| ping_after_rotation(master, &mut pinged_under.lock()));
    repeat(live, |_| 3600 * SECOND, |master| leftovers::sweep(&master.config.cachedir, &master.config.pki_dir));
    repeat(live, |config| if_set(&config.reactor.file), |master| master.reactor.refresh());
    let live = live.clone();
    let heal = move || {
        let mut healer_state = HealerState::default();
        loop {
            let master = live.get();
            let pause =
                master.pillar.healer.round(&master.fleet, &master.jobs, &master.lanes.healing, &mut healer_state);
            drop(master);
            std::thread::sleep(pause);
        }
    };
    let healer = std::thread::Builder::new().name("healer".into()).spawn(heal);
    healer.map(drop).map_err(|error| format!("cannot start a thread: {error}"))
}

/// The period of a chore that has nothing to do without an option.
fn if_set<T>(option: &Option<T>) -> Duration {
    if option.is_some() { SECOND } else { Duration::MAX }
}

/// Another node may pin or approve a commit before this one has fetched it. The mirrors log what fails.
fn fetch_ruled_commits(master: &Master, last_fetch: &mut Option<Instant>) -> Result<(), Infallible> {
    let remotes = master.config.git_remotes();
    let behind: Vec<_> = remotes.iter().filter(|remote| master.mirrors.lacks_ruled_commit(remote)).collect();
    if behind.is_empty() {
        *last_fetch = None;
    } else if last_fetch.is_none_or(|time| time.elapsed() > 10 * SECOND) {
        master.mirrors.update_all(&behind);
        *last_fetch = Some(Instant::now());
    }
    Ok(())
}

fn watch_roots(master: &Master) -> Result<(), String> {
    let lost_roots = master.pillar.evaluator.root_watch.lost_roots(&master.config);
    if lost_roots.is_empty() { Ok(()) } else { Err(lost_roots.join(". ")) }
}

/// `ping_on_rotate`: minions fetch the new key now, and not all at once before the next job.
fn ping_after_rotation(master: &Master, pinged_under: &mut [u8; 32]) -> Result<(), String> {
    let previous = std::mem::replace(pinged_under, master.fleet.publish_key_digest());
    let is_wanted = master.config.keys.ping_on_rotate && master.stores.replication.is_leader();
    if !is_wanted || previous == *pinged_under {
        return Ok(());
    }
    let everyone = Expanded::new(Kind::Glob, "*", &master.config.nodegroups).map_err(|error| error.to_string())?;
    let published = master.jobs.publish(&PublishRequest::new(everyone, "test.ping", "saltern"));
    published.map(drop).map_err(|error| format!("Cannot send the ping of ping_on_rotate: {error}"))
}

fn look_after_listeners(master: &Master) -> Result<(), Infallible> {
    master.events.announce_delay();
    master.events.cut_off_stopped_listeners();
    Ok(())
}

fn follow_minion_data(master: &Master) -> Result<(), Infallible> {
    master.selector.take_notices();
    Ok(())
}

fn release_memory(_: &Master) -> Result<(), Infallible> {
    heap::release_after_bursts();
    Ok(())
}

fn report_left_out_warnings(_: &Master) -> Result<(), Infallible> {
    logging::report_left_out(throttle::PERIOD);
    Ok(())
}

fn announce_presence(master: &Master, events: &mut PresenceEvents) -> Result<(), String> {
    if master.config.presence_interval.is_none() {
        return Ok(());
    }
    let announced = events.fire(&master.presence, &master.jobs);
    announced.map_err(|problem| format!("Fired no presence events: {problem}"))
}

/// Runs a blocking chore for ever, at most once a second. A fault is logged when it first appears.
fn repeat<E: Display + 'static>(
    live: &Arc<Live<Master>>,
    period: fn(&Config) -> Duration,
    chore: impl Fn(&Master) -> Result<(), E> + Send + Sync + 'static,
) {
    let live = live.clone();
    let chore = Arc::new(chore);
    tokio::spawn(async move {
        let mut last_fault = None;
        loop {
            let master = live.get();
            let chore = chore.clone();
            let done = tokio::task::spawn_blocking(move || chore(&master).err().map(|fault| fault.to_string()));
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
