//! The log, in the format of Salt's, on stderr and in `log_file`.

use std::collections::HashMap;
use std::fmt::{self, Write as _};
use std::fs::{File, OpenOptions};
use std::io::{self, Write as _};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::model::text::harmless;

/// Anyone who can reach a port can cause warnings, so each kind gets only so many lines in each period.
const WARNINGS_PER_PERIOD: u64 = 200;
const PERIOD: Duration = Duration::from_secs(10);

static FILE: Mutex<Option<LogFile>> = Mutex::new(None);

struct Logger {
    console: LevelFilter,
    file: LevelFilter,
    warnings: Mutex<HashMap<Identifier, Tally>>,
}

struct Tally {
    since: Instant,
    count: u64,
}

struct LogFile {
    path: PathBuf,
    file: File,
}

/// Takes Salt's names for levels. Nothing goes to a file before [`add_file`].
pub fn start(console: &str, file: &str) {
    let logger = Logger { console: level(console), file: level(file), warnings: Mutex::default() };
    // It fails only if logging has started already.
    _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(logger));
}

pub fn add_file(path: &Path) -> io::Result<()> {
    *FILE.lock() = Some(LogFile { file: open(path)?, path: path.to_owned() });
    Ok(())
}

fn level(name: &str) -> LevelFilter {
    match name {
        "all" | "garbage" | "trace" => LevelFilter::TRACE,
        "debug" => LevelFilter::DEBUG,
        "profile" | "info" => LevelFilter::INFO,
        "error" | "critical" => LevelFilter::ERROR,
        "quiet" => LevelFilter::OFF,
        _ => LevelFilter::WARN,
    }
}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(0o640).open(path)
}

impl<S: Subscriber> Layer<S> for Logger {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        metadata.is_event() && *metadata.level() <= self.console.max(self.file)
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let level = *event.metadata().level();
        let left_out = if level == Level::WARN { self.admit(event.metadata().callsite()) } else { Some(0) };
        let Some(left_out) = left_out else { return };
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            }
        });
        if left_out > 0 {
            _ = write!(message, " ({left_out} earlier warnings of this kind were left out)");
        }
        // Further lines are indented, so that none can pass for an entry of its own.
        let message = message.split('\n').map(harmless).collect::<Vec<_>>().join("\n    ");
        let name = if level == Level::WARN { "WARNING" } else { level.as_str() };
        let entry = format!("{} [{name:<8}] {message}\n", chrono::Local::now().format("%F %T,%3f"));
        // A log that cannot be written has nowhere to say so.
        if level <= self.console {
            _ = io::stderr().write_all(entry.as_bytes());
        }
        if level <= self.file
            && let Some(file) = &mut *FILE.lock()
        {
            _ = file.append(&entry);
        }
    }
}

impl Logger {
    /// How many of this kind were left out since the last one shown, or `None` to leave this one out.
    fn admit(&self, kind: Identifier) -> Option<u64> {
        let now = Instant::now();
        self.warnings.lock().entry(kind).or_insert(Tally { since: now, count: 0 }).admit(now)
    }
}

impl Tally {
    fn admit(&mut self, now: Instant) -> Option<u64> {
        if now - self.since >= PERIOD {
            let ended = std::mem::replace(self, Tally { since: now, count: 1 });
            return Some(ended.count.saturating_sub(WARNINGS_PER_PERIOD));
        }
        self.count += 1;
        (self.count <= WARNINGS_PER_PERIOD).then_some(0)
    }
}

impl LogFile {
    /// Follows logrotate, which renames the file and, as packaged for Salt, sends no signal.
    fn append(&mut self, entry: &str) -> io::Result<()> {
        let identity = |metadata: io::Result<std::fs::Metadata>| metadata.ok().map(|file| (file.dev(), file.ino()));
        if identity(self.path.metadata()) != identity(self.file.metadata())
            && let Ok(file) = open(&self.path)
        {
            self.file = file;
        }
        self.file.write_all(entry.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_warnings_is_cut_off_and_counted() {
        let start = Instant::now();
        let mut tally = Tally { since: start, count: 0 };
        assert_eq!((0..1000).filter_map(|_| tally.admit(start)).count(), 200);
        assert_eq!([tally.admit(start + PERIOD), tally.admit(start + PERIOD)], [Some(800), Some(0)]);
    }
}
