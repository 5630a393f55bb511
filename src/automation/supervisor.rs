//! Keeps a thread running for each engine and for each kind of returner.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use tracing::{error, info};

use super::returners::Route;
use super::runners;
use crate::config::Config;
use crate::config::python::Engine;
use crate::host::python::roster;
use crate::master::Master;
use crate::model::budget::STACK_BYTES;
use crate::model::pack::Verbatim;
use crate::model::{Fields, Secret};
use crate::python::{Purpose, call};
use crate::util::live::Live;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// An engine that has run for this long starts again after the first pause.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// The threads of the engines and the returners that have been started.
#[derive(Default)]
pub struct Supervisor {
    engines: Vec<JoinHandle<()>>,
    routes: Vec<Route>,
}

impl Supervisor {
    /// Starts what the configuration in force calls for. An engine ends by itself when any option changes.
    pub fn review(&mut self, live: &Arc<Live<Master>>) -> Result<(), String> {
        let config = live.get().config.clone();
        for route in Route::ALL.into_iter().filter(|route| !route.returners(&config).is_empty()) {
            if !self.routes.contains(&route) {
                let live = live.clone();
                spawn(route.option(), move || route.deliver(&live))?;
                self.routes.push(route);
            }
        }
        self.engines.retain(|engine| !engine.is_finished());
        if !self.engines.is_empty() {
            return Ok(());
        }
        let Some(python) = &config.python else { return Ok(()) };
        for engine in &python.engines {
            let live = live.clone();
            let engine = engine.clone();
            let options = python.written.clone();
            self.engines.push(spawn("engine", move || keep_running(&live, &engine, &options))?);
        }
        Ok(())
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, String> {
    let thread = std::thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(work);
    thread.map_err(|error| format!("cannot start a thread: {error}"))
}

fn keep_running(live: &Live<Master>, engine: &Engine, options: &Secret) {
    let name = format!("engine {}", engine.name);
    let mut pause = FIRST_PAUSE;
    let is_same =
        |config: &Config| config.python.as_ref().is_some_and(|python| python.written.expose() == options.expose());
    let is_wanted = || is_same(&live.get().config);
    let ask = |question: &Fields<'_>| {
        let master = live.get();
        runners::python::answer(&master, &master.config.user, question)
    };
    while is_wanted() {
        let python = live.get().python.clone();
        let started = Instant::now();
        let site = python.site();
        info!("Starting the {name}");
        let request = call("engine").with("name", &engine.module).with("kwargs", Verbatim(engine.arguments.expose()));
        let outcome = python.session(Purpose::Engine(&name)).call_with(request, &ask, &is_wanted);
        if !is_wanted() {
            break;
        }
        pause = if started.elapsed() > LONGEST_PAUSE { FIRST_PAUSE } else { pause };
        let cause = outcome.map_or_else(|fault| fault.to_string(), |_| "its start() returned".into());
        error!("The {name} has ended, and starts again in {} s: {cause}", pause.as_secs());
        let ended = Instant::now();
        // What it lacked may have been synced.
        while ended.elapsed() < pause && is_wanted() && *live.get().python.site() == *site {
            std::thread::sleep(FIRST_PAUSE / 4);
        }
        roster::count_restart(&name);
        pause = (2 * pause).min(LONGEST_PAUSE);
    }
}
