//! Wires the parts together, and looks after the process.

mod chores;
mod log_entry;
pub mod logging;
mod ownership;
mod process;
mod reload;
mod salt_release;
mod syslog;
mod throttle;
mod work_report;

use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tracing::{error, info, warn};

use self::process::Claim;
pub use self::reload::Invocation;
pub use self::salt_release::SaltRelease;
use crate::automation::orchestration::Orchestration;
use crate::automation::reactor::Reactor;
use crate::automation::returners::Route;
use crate::automation::{schedule, templates};
use crate::cluster;
use crate::config::Config;
use crate::host::service_manager::ServiceManager;
use crate::host::usage;
use crate::host::user::User;
use crate::master::Master;
use crate::model::budget::STACK_BYTES;
use crate::server::{Ports, Server};
use crate::store::Stores;
use crate::store::replication::Replication;
use crate::util::live::Live;

/// They only move bytes and open envelopes; the lanes do the work.
const MAX_RUNTIME_WORKERS: usize = 4;

/// Runs until SIGTERM or SIGINT. An `Err` is one line that says why it could not start.
pub fn run(config: Arc<Config>, invocation: Invocation<'_>) -> Result<(), String> {
    process::ignore_early_signals();
    let user = User::to_become(&config.user)?;
    let claim = Claim::take(&config, user.as_ref())?;
    let ports = Ports::bind(&config)?;
    claim.open_files(&config, user.as_ref());
    let descriptors = usage::raise_descriptor_limit();
    let manager = Arc::new(ServiceManager::connect());
    user.as_ref().map(User::assume).transpose()?;

    let workers =
        std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 4).clamp(1, MAX_RUNTIME_WORKERS));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build();
    let runtime = runtime.map_err(|error| format!("cannot start the runtime: {error}"))?;
    let outcome = runtime.block_on(serve(&config, invocation, ports, descriptors, manager));
    // A fetch may be stuck, and everything acknowledged is on disk already.
    runtime.shutdown_background();
    claim.release(&config);
    outcome
}

async fn serve(
    config: &Arc<Config>,
    invocation: Invocation<'_>,
    ports: Ports,
    descriptors: usize,
    manager: Arc<ServiceManager>,
) -> Result<(), String> {
    let catch = |kind| signal(kind).map_err(|error| format!("cannot catch signals: {error}"));
    let mut terminate = catch(SignalKind::terminate())?;
    let mut interrupt = catch(SignalKind::interrupt())?;
    let mut hangup = catch(SignalKind::hangup())?;
    let mut report = catch(SignalKind::user_defined1())?;
    let mut profile = catch(SignalKind::user_defined2())?;
    let no_thread = |error| format!("cannot start a thread: {error}");
    let release = SaltRelease::detect(config);
    let stores = Stores::new(config, release.layout(), Replication::for_daemon(config)?);
    let live = Arc::new(Live::new(Arc::new(Master::open(config, stores, release.to_string())?)));
    _ = live.get().pillar.evaluator.reading_runners.set(templates::reading_runners(Arc::downgrade(&live)));
    let server = Arc::new(Server::new(live.clone(), release.framing(), descriptors));
    cluster::join(&live)?;
    live.get().python.checkouts.remove_all();
    if live.get().is_like_3008()
        && let Err(error) = live.get().stores.keys.show_to_3008(&config.id, live.get().fleet.master().public_pem())
    {
        warn!("Salt's own tools will not find the master's public key: {error}");
    }
    if let Some(obstacle) = live.get().python.obstacle() {
        error!("{obstacle}");
    }
    if config.salt_version.is_some()
        && let Some(mismatch) = SaltRelease::mismatch(config, &release.to_string())
    {
        error!("{mismatch}");
    }
    Reactor::start(live.clone());
    let _files = server.start(ports)?;
    tokio::spawn(schedule::keep(live.clone()));
    report_configuration(config);
    info!("Writing caches and events as Salt {release} does (saltern: salt_version)");
    let version = env!("CARGO_PKG_VERSION");
    let address = config.interface;
    let status = format!("listening on {address}, ports {} and {}", config.publish_port, config.ret_port);
    info!("saltern {version} is {status}");

    let evaluator = live.get().pillar.evaluator.clone();
    tokio::task::spawn_blocking(move || evaluator.report_problems());
    chores::start(&live)?;
    manager.ready(&status);
    let reloads = start_reloader(live.clone(), server.clone(), invocation, manager.clone(), status, release)
        .map_err(no_thread)?;
    tokio::spawn(feed_watchdog(live.clone(), manager.clone()));
    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            // If one is waiting already, it will read this change too.
            _ = hangup.recv() => { _ = reloads.try_send(()) }
            _ = report.recv() => work_report::give(&live.get()),
            _ = profile.recv() => warn!("SIGUSR2 has no effect: there is no built-in profiler. SIGUSR1 logs the work under way"),
        }
    }
    info!("Stopping");
    manager.stopping();
    server.stop().await;
    Reactor::report_unfinished(&live.get());
    Orchestration::report_unfinished();
    let master = live.get();
    crate::automation::work::orchestrations::close_all(&master);
    master.jobs.history.finish();
    for route in Route::ALL {
        route.drain(&master);
    }
    master.stores.replication.finish();
    master.python.checkouts.remove_all();
    _ = master.activity.save(&master.fleet, &master.presence).inspect_err(|error| error!("{error}"));
    _ = master.fleet.sync().inspect_err(|error| error!("{error}"));
    logging::report_left_out(Duration::ZERO);
    Ok(())
}

/// The thread also owns the poller, which starts anew with each configuration.
fn start_reloader(
    live: Arc<Live<Master>>,
    server: Arc<Server>,
    invocation: Invocation<'_>,
    manager: Arc<ServiceManager>,
    status: String,
    release: SaltRelease,
) -> std::io::Result<SyncSender<()>> {
    let config_path = invocation.config_path.map(ToOwned::to_owned);
    let log_level = invocation.log_level.map(String::from);
    let ((sender, requests), runtime) = (sync_channel(1), tokio::runtime::Handle::current());
    let work = move || {
        let invocation = Invocation { config_path: config_path.as_deref(), log_level: log_level.as_deref() };
        let poll = || runtime.spawn(live.get().mirrors.clone().poll(release.exact()));
        let mut poller = poll();
        for () in requests {
            manager.reloading();
            match reload::reload(&live, &server, invocation) {
                Ok(()) => {
                    std::mem::replace(&mut poller, poll()).abort();
                    manager.ready(&status);
                }
                Err(faults) => manager.ready(&format!("{status}; the last reload failed: {faults}")),
            }
        }
    };
    std::thread::Builder::new().name("reload".into()).stack_size(STACK_BYTES).spawn(work).map(|_| sender)
}

/// It runs on the runtime, so that one which has stopped turning is noticed too.
async fn feed_watchdog(live: Arc<Live<Master>>, manager: Arc<ServiceManager>) {
    let Some(period) = manager.watchdog() else { return };
    loop {
        let master = live.get();
        match master.lanes.reason_to_restart(&master.config.limits) {
            Some(lane) => error!("The {lane} lane is stuck (saltern: stuck_seconds), so systemd's watchdog is not fed"),
            None => manager.alive(),
        }
        // Or it would keep the caches of a configuration that a reload has replaced.
        drop(master);
        tokio::time::sleep(period / 4).await;
    }
}

fn report_configuration(config: &Config) {
    for file in config.files_read.iter() {
        info!("Read {}", file.display());
    }
    for warning in config.warnings.iter() {
        warn!("{warning}");
    }
    if config.minimum_auth_version < 3 {
        warn!(
            "minimum_auth_version is below 3, so minions that use version 2 can forge each other's grains and returns"
        );
    }
    if config.user == "root" && !rustix::process::geteuid().is_root() {
        warn!("user is root, but the master was not started by root and keeps the user that started it");
    }
}
