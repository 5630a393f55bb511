//! The master's `schedule`: runners that start by the clock.

mod clock;
mod timetable;

pub use self::clock::keep;
pub use self::timetable::{Now, Run, Timetable};
use super::{failure, runners};
use crate::config::{Config, Diagnostic};
use crate::master::Master;
use crate::model::pack::{Map, Verbatim};
use crate::model::text::shorten;
use crate::model::{Fields, Packed};

/// Salt's status for a scheduled job that raised an exception.
const FAILED: i64 = 254;

/// An error for each job whose runner we do not have.
pub fn faults(config: &Config) -> impl Iterator<Item = Diagnostic> {
    config.schedule.iter().filter_map(|job| {
        let problem = runners::find(config, &job.function).err()?;
        let option = format!("schedule: {}", job.key);
        Some(Diagnostic::error(format!("{option} cannot run: {problem}")).at(config.places.of(&option)))
    })
}

/// The option and the runner of each job that needs Python.
pub fn foreign(config: &Config) -> Vec<(String, String)> {
    let jobs = config.schedule.iter().filter(|job| runners::named(&job.function).is_err());
    jobs.map(|job| (format!("schedule: {}", job.key), job.function.clone())).collect()
}

impl Run {
    /// A packed `runner` request.
    pub fn load(&self, config: &Config) -> Vec<u8> {
        let load = Map::new().with("fun", &self.job.function).with("user", &config.user);
        load.with("arg", Verbatim(&self.job.args)).with("kwarg", Verbatim(&self.job.kwargs)).finish()
    }

    /// Logs a failure, and fires Salt's event. `outcome` is the runner's packed ending, or why it did not start.
    pub fn finish(self, master: &Master, outcome: Result<Vec<u8>, String>) {
        let ending = outcome.unwrap_or_else(|refusal| Map::new().with("return", refusal).finish());
        let (Ok(ending), job) = (Fields::parse(&ending), &self.job) else { return };
        let success = ending.flag("success");
        if let Some(cause) = failure::cause(&ending) {
            tracing::error!("The scheduled job {} failed: {cause}", shorten(&job.name));
        }
        if job.return_job {
            master.events.fire("__schedule_return", || {
                let event = Map::new().with("cmd", "_return").with("id", &master.config.id).with("jid", "req");
                let event = event.with("fun", &job.function).with("schedule", &job.name);
                let event = event.with("fun_args", ending.get("fun_args").unwrap_or(Packed::EMPTY_ARRAY));
                let event = event.with_some("metadata", job.metadata.as_deref().map(Verbatim));
                let event = event.with("pid", u64::from(std::process::id())).with("return", ending.get("return"));
                event.with("retcode", if success { 0 } else { FAILED }).with("success", success)
            });
        }
    }
}
