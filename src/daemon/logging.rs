//! The log, in the format of Salt's or as JSON, on stderr and in `log_file`.

use std::collections::{HashMap, HashSet};
use std::fmt::Debug;
use std::fs::{File, OpenOptions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write as _};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use tracing::callsite::Identifier;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::log_entry::{Entry, SUBJECT};
use crate::config::Config;
use crate::services::audit;

/// Anyone who can reach a port can cause warnings, so each kind gets only so many lines in each period.
const WARNINGS_PER_PERIOD: u64 = 200;
/// Past those, each further subject gets one line.
const SUBJECTS_PER_PERIOD: usize = 200;
const PERIOD: Duration = Duration::from_secs(10);

static FILE: Mutex<Option<LogFile>> = Mutex::new(None);

static SETTINGS: RwLock<Settings> =
    RwLock::new(Settings { console: LevelFilter::OFF, file: LevelFilter::OFF, is_json: false });

#[derive(Clone, Copy)]
struct Settings {
    console: LevelFilter,
    file: LevelFilter,
    is_json: bool,
}

struct Logger {
    warnings: Mutex<HashMap<Identifier, Tally>>,
}

struct Tally {
    since: Instant,
    count: u64,
    /// Digests of the subjects that got a line past the limit.
    subjects: HashSet<u64>,
}

struct LogFile {
    path: PathBuf,
    file: File,
}

/// `asked` is the level on the command line. Nothing goes to a file before [`add_file`].
pub fn start(config: &Config, asked: Option<&str>) {
    configure(config, asked);
    let logger = Logger { warnings: Mutex::default() };
    // It fails only if logging has started already.
    _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(logger));
}

pub fn configure(config: &Config, asked: Option<&str>) {
    let console = asked.unwrap_or(config.log_level);
    let file = level(config.log_level_logfile.unwrap_or(console));
    *SETTINGS.write() = Settings { console: level(console), file, is_json: config.logs_json };
    tracing::callsite::rebuild_interest_cache();
}

/// If `log_file` cannot be opened, the file that is open stays in use.
pub fn reopen(config: &Config) {
    match &config.log_file {
        None => *FILE.lock() = None,
        Some(path) => add_file(path)
            .unwrap_or_else(|error| tracing::warn!("Cannot reopen the log_file {}: {error}", path.display())),
    }
}

/// For a command that changes keys while there is no daemon to record that. Its terminal gets no copy.
pub fn audit_to_file(config: &Config) {
    _ = config.log_file.as_deref().map(add_file);
    SETTINGS.write().console = LevelFilter::OFF;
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

/// The log may be a link, such as `/dev/stdout`. Root must not write wherever another user has pointed one.
fn open(path: &Path) -> io::Result<File> {
    let is_roots_link = path.symlink_metadata().is_ok_and(|link| link.is_symlink() && link.uid() == 0);
    let flags = if is_roots_link || !rustix::process::geteuid().is_root() { 0 } else { libc::O_NOFOLLOW };
    let opened = OpenOptions::new().append(true).create(true).mode(0o640).custom_flags(flags).open(path);
    opened.map_err(|error| match error.raw_os_error() {
        Some(libc::ELOOP) if flags != 0 => io::Error::other("it is a link that root does not own"),
        _ => error,
    })
}

impl<S: Subscriber> Layer<S> for Logger {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        let Settings { console, file, .. } = *SETTINGS.read();
        metadata.is_event() && weight(metadata) <= console.max(file)
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (level, settings) = (weight(event.metadata()), *SETTINGS.read());
        let left_out = if level == Level::WARN { self.admit(event) } else { Some(0) };
        let Some(left_out) = left_out else { return };
        let entry = Entry::of(event, left_out);
        let entry = if settings.is_json { entry.as_json() } else { entry.as_text() };
        // A log that cannot be written has nowhere to say so.
        if level <= settings.console {
            _ = io::stderr().write_all(entry.as_bytes());
        }
        if level <= settings.file
            && let Some(file) = &mut *FILE.lock()
        {
            _ = file.append(&entry);
        }
    }
}

/// An audit line is written wherever errors are.
fn weight(metadata: &Metadata<'_>) -> Level {
    if metadata.target() == audit::TARGET { Level::ERROR } else { *metadata.level() }
}

impl Logger {
    /// How many of this kind were left out since the last one shown, or `None` to leave this one out.
    fn admit(&self, warning: &Event<'_>) -> Option<u64> {
        let (now, kind, subject) = (Instant::now(), warning.metadata().callsite(), subject_of(warning));
        self.warnings.lock().entry(kind).or_insert_with(|| Tally::new(now)).admit(now, subject)
    }
}

fn subject_of(warning: &Event<'_>) -> Option<u64> {
    let mut digest = None;
    warning.record(&mut |field: &Field, value: &dyn Debug| {
        if field.name() == SUBJECT {
            let mut hasher = DefaultHasher::new();
            format!("{value:?}").hash(&mut hasher);
            digest = Some(hasher.finish());
        }
    });
    digest
}

impl Tally {
    fn new(since: Instant) -> Self {
        Tally { since, count: 0, subjects: HashSet::new() }
    }

    fn admit(&mut self, now: Instant, subject: Option<u64>) -> Option<u64> {
        if now - self.since >= PERIOD {
            let ended = std::mem::replace(self, Tally { count: 1, ..Tally::new(now) });
            return Some(ended.count.saturating_sub(WARNINGS_PER_PERIOD));
        }
        let has_room = self.count >= WARNINGS_PER_PERIOD && self.subjects.len() < SUBJECTS_PER_PERIOD;
        if has_room && subject.is_some_and(|subject| self.subjects.insert(subject)) {
            return Some(0);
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
        let mut tally = Tally::new(start);
        assert_eq!((0..1000).filter_map(|_| tally.admit(start, None)).count(), 200);
        assert_eq!([tally.admit(start + PERIOD, None), tally.admit(start + PERIOD, None)], [Some(800), Some(0)]);
    }

    #[test]
    fn a_flood_about_one_subject_hides_no_other_up_to_a_limit() {
        let start = Instant::now();
        let mut tally = Tally::new(start);
        assert_eq!((0..1000).filter_map(|_| tally.admit(start, Some(0))).count(), 201);
        assert_eq!([tally.admit(start, Some(1)), tally.admit(start, Some(1))], [Some(0), None]);
        assert_eq!((2..1000).filter_map(|subject| tally.admit(start, Some(subject))).count(), 198);
        assert_eq!(tally.admit(start + PERIOD, None), Some(1600));
    }
}
