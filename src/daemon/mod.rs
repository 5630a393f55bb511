//! Wires the parts together, and looks after the process.

pub mod logging;
mod ownership;
mod process;
mod salt_release;

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tracing::{error, info, warn};

use self::process::Claim;
use self::salt_release::SaltRelease;
use crate::config::Config;
use crate::host::user::User;
use crate::model::budget::STACK_BYTES;
use crate::server::{Port, Server};
use crate::services::Services;

const SECOND: Duration = Duration::from_secs(1);
/// They only move bytes and open envelopes; the lanes do the work.
const MAX_RUNTIME_WORKERS: usize = 4;

/// Runs until SIGTERM or SIGINT. An `Err` is one line that says why it could not start.
pub fn run(config: &Arc<Config>) -> Result<(), String> {
    let user = User::to_become(&config.user)?;
    let claim = Claim::take(config, user.as_ref())?;
    let publish_port = Port::bind(config, "publish_port", config.publish_port)?;
    let ret_port = Port::bind(config, "ret_port", config.ret_port)?;
    claim.open_files(config, user.as_ref());
    let descriptors = process::raise_descriptor_limit();
    user.as_ref().map(User::assume).transpose()?;

    let workers =
        std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 4).clamp(1, MAX_RUNTIME_WORKERS));
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build();
    let runtime = runtime.map_err(|error| format!("cannot start the runtime: {error}"))?;
    let outcome = runtime.block_on(serve(config, publish_port, ret_port, descriptors));
    // A fetch may be stuck, and everything acknowledged is on disk already.
    runtime.shutdown_background();
    claim.release(config);
    outcome
}

async fn serve(config: &Arc<Config>, publish_port: Port, ret_port: Port, descriptors: usize) -> Result<(), String> {
    let catch = |kind| signal(kind).map_err(|error| format!("cannot catch signals: {error}"));
    let (mut terminate, mut interrupt) = (catch(SignalKind::terminate())?, catch(SignalKind::interrupt())?);
    let mut hangup = catch(SignalKind::hangup())?;
    let release = SaltRelease::detect(config);
    let services = Arc::new(Services::open(config, release.layout(), release.to_string())?);
    let server = Server::new(config.clone(), services.clone(), release.framing(), descriptors);
    let _files = server.map_err(|error| format!("cannot start a thread: {error}"))?.start(publish_port, ret_port)?;
    announce(config, release);

    tokio::spawn(services.mirrors.clone().poll());
    let pillars = services.pillar.pillars.clone();
    tokio::task::spawn_blocking(move || pillars.report_problems());
    let patients = services.clone();
    let healer = std::thread::Builder::new().name("healer".into()).stack_size(STACK_BYTES);
    let healer = healer.spawn(move || patients.pillar.healer.run(&patients.fleet, &patients.jobs));
    healer.map_err(|error| format!("cannot start a thread: {error}"))?;
    let expiry_period = (config.keep_jobs_seconds / 10).clamp(SECOND, 600 * SECOND);
    repeat(SECOND, &services, |services| services.fleet.rotate_if_due().and(services.fleet.sync()));
    repeat(60 * SECOND, &services, |services| services.fleet.compare_with_disk());
    repeat(expiry_period, &services, |services| services.jobs.expire());
    repeat(SECOND, &services, |services| services.activity.save_if_due(&services.fleet, &services.presence));
    if let Some(period) = config.presence_interval {
        repeat(period.max(SECOND), &services, |services| {
            services.presence.announce(&services.events);
            Ok::<_, std::convert::Infallible>(())
        });
    }
    repeat(5 * SECOND, &services, |services| services.jobs.keep_within_limit());
    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = hangup.recv() => warn!("Ignored SIGHUP: restart the master to read its configuration again"),
        }
    }
    info!("Stopping");
    _ = services.activity.save(&services.fleet, &services.presence).inspect_err(|error| error!("{error}"));
    _ = services.fleet.sync().inspect_err(|error| error!("{error}"));
    Ok(())
}

fn announce(config: &Config, release: SaltRelease) {
    config.files_read.iter().for_each(|file| info!("Read {}", file.display()));
    config.warnings.iter().for_each(|warning| warn!("{warning}"));
    if config.minimum_auth_version < 3 {
        warn!(
            "minimum_auth_version is below 3, so minions that use version 2 can forge each other's grains and returns"
        );
    }
    if config.user == "root" && !rustix::process::geteuid().is_root() {
        warn!("user is root, but the master was not started by root and keeps the user that started it");
    }
    info!("Writing caches and events as Salt {release} does (saltern: salt_version)");
    let (version, address) = (env!("CARGO_PKG_VERSION"), config.interface);
    info!("saltern {version} is listening on {address}, ports {} and {}", config.publish_port, config.ret_port);
}

/// Runs a blocking chore for ever. A fault is logged when it first appears.
fn repeat<E: Display + 'static>(period: Duration, services: &Arc<Services>, chore: fn(&Services) -> Result<(), E>) {
    let services = services.clone();
    tokio::spawn(async move {
        let mut last_fault = None;
        loop {
            let services = services.clone();
            let done = tokio::task::spawn_blocking(move || chore(&services).err().map(|fault| fault.to_string()));
            let fault = done.await.unwrap_or_else(|panic| Some(panic.to_string()));
            if let Some(fault) = fault.as_ref().filter(|_| fault != last_fault) {
                error!("{fault}");
            }
            last_fault = fault;
            tokio::time::sleep(period).await;
        }
    });
}
