//! Reading the configuration again while the daemon serves.

use std::path::Path;
use std::sync::Arc;

use tracing::{error, info, warn};

use super::logging;
use super::salt_release::SaltRelease;
use crate::config::Config;
use crate::events::{RELOAD_BEGUN, RELOAD_ENDED};
use crate::host::python::sdb;
use crate::master::Master;
use crate::model::pack::Map;
use crate::server::Server;
use crate::util::live::Live;
use crate::util::metrics::{AWAITING_RESTART, RELOAD_FAILED, RELOADS};

/// What the command line said at the start, which outlasts a reload.
#[derive(Clone, Copy)]
pub struct Invocation<'i> {
    pub config_path: Option<&'i Path>,
    pub log_level: Option<&'i str>,
}

/// Blocks while it fetches, and needs a render thread's stack. An `Err` has one fault on each line.
pub fn reload(live: &Live<Master>, server: &Server, invocation: Invocation<'_>) -> Result<(), String> {
    let running = live.get();
    running.events.fire_here(RELOAD_BEGUN, Map::new());
    logging::reopen(&running.config);
    let outcome = prepare(&running, invocation).map(|(next, restart)| {
        let next = Arc::new(next);
        next.activate(&running);
        live.replace(next.clone());
        logging::configure(&next.config, invocation.log_level);
        logging::reopen(&next.config);
        super::report_configuration(&next.config);
        next.pillar.evaluator.report_problems();
        if !restart.is_empty() {
            warn!("These options keep their old values until a restart: {}", restart.join(", "));
        }
        AWAITING_RESTART.of(&[]).set(restart.len() as i64);
        let mut obstacles = server.renew_certificates(&next.config);
        obstacles.extend(next.python.obstacle().map(String::from));
        obstacles.extend(SaltRelease::mismatch(&next.config, &next.salt_release).map(String::from));
        for warning in obstacles.iter() {
            warn!("{warning}");
        }
        info!("Reloaded the configuration");
        let warnings: Vec<_> = next.config.warnings.iter().map(ToString::to_string).chain(obstacles).collect();
        (restart, warnings)
    });
    RELOADS.count(if outcome.is_ok() { "ok" } else { "failed" });
    RELOAD_FAILED.of(&[]).set(outcome.is_err().into());
    let (faults, (restart, warnings)) = match &outcome {
        Ok(remarks) => (Vec::new(), remarks.clone()),
        Err(faults) => (faults.lines().collect(), Default::default()),
    };
    for fault in faults.iter() {
        error!("Did not reload; the old configuration stays in force: {fault}");
    }
    let report = Map::new().with("success", faults.is_empty()).with("errors", &faults[..]);
    running.events.fire_here(RELOAD_ENDED, report.with("warnings", &warnings[..]).with("needs_restart", &restart[..]));
    outcome.map(drop)
}

fn prepare(running: &Master, invocation: Invocation<'_>) -> Result<(Master, Vec<String>), String> {
    let mut config = Config::load_with(invocation.config_path, sdb::resolve).map_err(|faults| faults.to_string())?;
    // A file that root read at the start may be out of `user`'s reach, and would then seem to have been removed.
    for file in running.config.files_read.iter().filter(|file| !config.files_read.contains(file)) {
        if let Err(error) = file.try_exists()
            && error.kind() == std::io::ErrorKind::PermissionDenied
        {
            return Err(format!("cannot read {}: {error}; restart instead", file.display()));
        }
    }
    let restart = config.keep_what_needs_restart(&running.config);
    Ok((running.successor(Arc::new(config))?, restart))
}
