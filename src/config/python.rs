//! `saltern: python`, and the options of Salt that only work with it.

use std::time::Duration;

use super::interpreter::{Choice, Interpreter};
use super::reader::{Reader, as_entries};
use crate::model::glob;
use crate::model::pack::Pack;
use crate::model::{Arena, Dict, Secret, Value};

/// Those that Salt's code must see as the daemon has worked them out.
const DERIVED: [&str; 7] = ["id", "conf_file", "cachedir", "pki_dir", "sock_dir", "extension_modules", "log_file"];

/// The site's interpreter, and the engines, returners and tops that run in it.
pub struct PythonOptions {
    pub interpreter: Interpreter,
    /// The options that the files set, packed. Python adds the defaults of its own Salt.
    pub written: Secret,
    pub engines: Vec<Engine>,
    pub event_return: Option<EventReturn>,
    /// `master_job_cache`, unless it is Salt's default.
    pub job_cache: Option<String>,
    pub tops: Vec<String>,
}

/// An entry of `engines` that runs in Python.
#[derive(Clone)]
pub struct Engine {
    pub name: String,
    pub module: String,
    /// A packed map.
    pub arguments: Secret,
}

/// `event_return`: which events go to which returners, and in what batches.
#[derive(Clone)]
pub struct EventReturn {
    pub returners: Vec<String>,
    /// How many events make a batch.
    pub queue: usize,
    /// How long the first of them may wait for the others.
    pub time_limit: Duration,
    whitelist: Vec<String>,
    blacklist: Vec<String>,
}

impl PythonOptions {
    pub(super) fn read<'a>(arena: &'a Arena, reader: &Reader<'a, '_>, written: &Dict<'a>) -> Option<Self> {
        let engines = reader.entries("engines").into_iter().filter(|(name, _)| name != "reactor");
        let job_cache = reader.optional_text("master_job_cache").filter(|name| name != "local_cache");
        let Some(interpreter) = reader.python.interpreter() else {
            for (name, _) in engines {
                reader.lacks_python(&format!("engines: {name}"), " and has no effect");
            }
            let has_event_return = reader.value("event_return").is_truthy();
            for (name, is_set) in [("event_return", has_event_return), ("master_job_cache", job_cache.is_some())] {
                // If Python is forbidden, the table of options has the warning.
                if is_set && matches!(reader.python, Choice::NotFound) {
                    reader.lacks_python(name, "");
                }
            }
            return None;
        };
        let written = arena.dict(written.iter());
        written.update(arena.dict(DERIVED.map(|name| (name, reader.value(name)))));
        // Salt's code finds the event bus by this.
        written.remove("ipc_mode");
        Some(PythonOptions {
            interpreter: interpreter.clone(),
            written: Secret::new(Value::Dict(written).packed()),
            engines: engines.map(|(name, settings)| Engine::read(arena, reader, name, settings)).collect(),
            event_return: EventReturn::read(reader),
            job_cache,
            tops: reader.entries("master_tops").into_iter().map(|(name, _)| name).collect(),
        })
    }
}

impl Engine {
    fn read<'a>(arena: &'a Arena, reader: &Reader<'a, '_>, name: String, settings: Value<'a>) -> Self {
        let settings =
            as_entries(settings).unwrap_or_else(|| reader.expected(&format!("engines: {name}"), "a mapping"));
        let arguments = arena.dict(settings.into_iter().map(|(key, value)| (arena.str(key), value)));
        let module = arguments.remove("engine_module").map_or(name.clone(), |module| module.to_string());
        Engine { name, module, arguments: Secret::new(Value::Dict(arguments).packed()) }
    }
}

impl EventReturn {
    fn read(reader: &Reader<'_, '_>) -> Option<Self> {
        let returners = reader.value("event_return").is_truthy().then(|| reader.texts("event_return"))?;
        let time_limit = reader.value("event_return_queue_max_seconds").is_truthy();
        Some(EventReturn {
            returners,
            queue: reader.number("event_return_queue", 0..=1 << 30).max(1),
            time_limit: if time_limit { reader.seconds("event_return_queue_max_seconds") } else { Duration::MAX },
            whitelist: reader.texts("event_return_whitelist"),
            blacklist: reader.texts("event_return_blacklist"),
        })
    }

    pub fn wants(&self, tag: &str) -> bool {
        let is_in = |globs: &[String]| globs.iter().any(|pattern| glob::matches(pattern, tag));
        (self.whitelist.is_empty() || is_in(&self.whitelist)) && !is_in(&self.blacklist)
    }
}
