//! `reactor`, and the reactor's entry in `engines`.

use std::path::PathBuf;

use super::reader::{Reader, as_entries, as_texts};
use crate::model::text::shorten;
use crate::model::{Arena, Value};

/// The reactor's map of tags to files, and its number of threads.
pub struct ReactorOptions {
    pub rules: Vec<Rule>,
    /// The YAML file that has the rules instead.
    pub file: Option<PathBuf>,
    /// There are rules, or `engines` names the reactor.
    pub is_on: bool,
    pub worker_threads: usize,
}

/// The SLS files for the events whose tags match a glob.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub tag: String,
    pub files: Vec<String>,
}

impl ReactorOptions {
    pub(super) fn read<'a>(arena: &'a Arena, reader: &Reader<'a, '_>) -> Self {
        let written = reader.value("reactor");
        let mut options = ReactorOptions {
            rules: Vec::new(),
            file: written.as_str().filter(|path| !path.is_empty()).map(PathBuf::from),
            is_on: written.is_truthy(),
            worker_threads: reader.number("reactor_worker_threads", 1..=1000),
        };
        match written.as_items() {
            Some(entries) => options.rules = Rule::list(&entries, |problem| reader.warn("reactor", problem)),
            None if options.file.is_some() || !options.is_on => {}
            None => reader.tolerate("reactor", "a list, or the path of a file with one", "No reaction will run"),
        }
        for (_, settings) in reader.entries("engines").into_iter().filter(|(name, _)| name == "reactor") {
            options.is_on = true;
            let settings = as_entries(settings).unwrap_or_else(|| reader.expected("engines: reactor", "a mapping"));
            let settings = arena.dict(settings.into_iter().map(|(key, value)| (arena.str(key), value)));
            let engine = reader.nested("engines: reactor: ", settings);
            engine.heed_only(&["refresh_interval", "worker_threads", "worker_hwm"]);
            if !engine.value("worker_threads").is_none() {
                options.worker_threads = engine.number("worker_threads", 1..=1000);
            }
            if !engine.value("worker_hwm").is_none() {
                engine.note("worker_hwm", "has no effect. The queues are limited by `saltern: reactor_queue_bytes`.");
            }
        }
        options
    }
}

impl Rule {
    /// As in Salt, an entry of another shape is left out. `warn` is told of it.
    pub fn list(entries: &[Value<'_>], mut warn: impl FnMut(String)) -> Vec<Rule> {
        let read = |entry: Value<'_>| match entry.as_dict().and_then(|entry| Some((entry.entry_at(0)?, entry.len()))) {
            Some(((tag, files), 1)) => as_texts(files)
                .filter(|files| !files.is_empty())
                .map(|files| Rule { tag: tag.to_string(), files })
                .ok_or_else(|| format!("'{}' needs an SLS file or a list of them", shorten(&tag.to_string()))),
            Some(((tag, _), _)) => {
                Err(format!("'{}' shares it with another tag; each needs a '- ' of its own", shorten(&tag.to_string())))
            }
            None => Err("it must be a tag with its SLS files".into()),
        };
        let rules = entries.iter().zip(1..).map(|(entry, number)| {
            read(*entry).map_err(|problem| warn(format!("has no effect in its entry {number}: {problem}")))
        });
        rules.flatten().collect()
    }
}
