//! The master's `schedule`: runners that start by the clock.

mod clock;
mod timetable;

pub use self::clock::keep;
pub use self::timetable::{Now, Run, Timetable};
use super::failure;
use super::runners::{self, Ending};
use crate::config::{Config, Diagnostic};
use crate::document::Part;
use crate::jobs::RunRequest;
use crate::master::Master;
use crate::model::pack::{Map, Verbatim};
use crate::model::text::{sanitize, shorten};
use crate::model::{Packed, PackedBuf};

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
    pub fn request(&self, config: &Config) -> RunRequest {
        RunRequest::new(&self.job.function, &config.user, Verbatim(&self.job.args), Verbatim(&self.job.kwargs))
    }

    /// Logs a failure, and fires Salt's event. `outcome` is the runner's ending, or why it did not start.
    pub fn finish(self, master: &Master, outcome: Result<Ending, String>) {
        let job = &self.job;
        let cause = match &outcome {
            Ok(ending) if ending.is_success() => None,
            Ok(ending) => Some(failure::cause(ending.brief().get(), &ending.outline.jid)),
            Err(refusal) => Some(sanitize(refusal).into_owned()),
        };
        let (result, arguments) = match outcome {
            Ok(ending) => (ending.brief(), ending.outline.arguments),
            Err(refusal) => (Part::of(refusal), PackedBuf::of(Packed::EMPTY_ARRAY)),
        };
        let success = cause.is_none();
        if let Some(cause) = cause {
            tracing::error!("The scheduled job {} failed: {cause}", shorten(&job.name));
        }
        if job.return_job {
            master.events.fire("__schedule_return", || {
                let event = Map::new().with("cmd", "_return").with("id", &master.config.id).with("jid", "req");
                let event = event.with("fun", &job.function).with("schedule", &job.name);
                let event = event.with("fun_args", arguments.get());
                let event = event.with_some("metadata", job.metadata.as_deref().map(Verbatim));
                let event = event.with("pid", u64::from(std::process::id())).with("return", result.get());
                event.with("retcode", if success { 0 } else { FAILED }).with("success", success)
            });
        }
    }
}
