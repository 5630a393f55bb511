//! The log, in the format of Salt's or as JSON, on stderr and in `log_file`, which may be syslog.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{self, Write as _};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use tracing::callsite::Identifier;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::log_entry::Entry;
use super::syslog::SyslogSender;
use super::throttle::{PERIOD, Tally};
use crate::config::Config;
use crate::config::log::LineFormat;
use crate::events::audit;
use crate::exec::SENDER;

/// By the place in the code that warns.
static WARNINGS: LazyLock<Mutex<HashMap<Identifier, Tally>>> = LazyLock::new(Mutex::default);

static FILE: Mutex<Option<Destination>> = Mutex::new(None);

/// For stderr, and for `log_file`.
static FORMATS: LazyLock<RwLock<[LineFormat; 2]>> = LazyLock::new(RwLock::default);

static SETTINGS: RwLock<Settings> =
    RwLock::new(Settings { console: LevelFilter::OFF, file: LevelFilter::OFF, is_json: false });

#[derive(Clone, Copy)]
struct Settings {
    console: LevelFilter,
    file: LevelFilter,
    is_json: bool,
}

struct Logger;

enum Destination {
    File(LogFile),
    Syslog(SyslogSender),
}

struct LogFile {
    path: PathBuf,
    file: File,
}

/// `asked` is the level on the command line. Nothing goes to a file before [`open_destination`].
pub fn start(config: &Config, asked: Option<&str>) {
    configure(config, asked);
    // It fails only if logging has started already.
    _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Logger));
}

/// Ends each count of warnings that is at least `age` old, and logs how many it has left out.
pub fn report_left_out(age: Duration) {
    let ended: Vec<_> = WARNINGS.lock().extract_if(|_, tally| tally.since.elapsed() >= age).collect();
    for report in ended.into_iter().filter_map(|(_, tally)| tally.report()) {
        write(Level::WARN, &Entry::warning(report));
    }
}

pub fn configure(config: &Config, asked: Option<&str>) {
    let console = asked.unwrap_or(config.log_level);
    let file = level(config.log_level_logfile.unwrap_or(console));
    *SETTINGS.write() = Settings { console: level(console), file, is_json: config.logs_json };
    *FORMATS.write() = [config.log.console_format.clone(), config.log.file_format.clone()];
    tracing::callsite::rebuild_interest_cache();
}

/// If `log_file` cannot be opened, the file that is open stays in use.
pub fn reopen(config: &Config) {
    if let Err(problem) = open_destination(config) {
        tracing::warn!("Cannot reopen {problem}");
    }
}

/// For a command that changes keys while there is no daemon to record that. Its terminal gets no copy.
pub fn audit_to_file(config: &Config) {
    _ = open_destination(config);
    SETTINGS.write().console = LevelFilter::OFF;
}

/// An `Err` names the destination, and the cause.
pub fn open_destination(config: &Config) -> Result<(), String> {
    if let Some(syslog) = &config.log.syslog {
        let (sender, error) = SyslogSender::new(syslog);
        *FILE.lock() = Some(Destination::Syslog(sender));
        return error.map_or(Ok(()), |error| Err(format!("the syslog that log_file names: {error}")));
    }
    let open_file = |path: &PathBuf| match open(path) {
        Ok(file) => Ok(Destination::File(LogFile { file, path: path.clone() })),
        Err(error) => Err(format!("the log_file {}: {error}", path.display())),
    };
    *FILE.lock() = config.log.file.as_ref().map(open_file).transpose()?;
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
        let level = weight(event.metadata());
        let entry = Entry::of(event);
        if level != Level::WARN || admit(event.metadata().callsite(), entry.message()) {
            write(level, &entry);
        }
    }
}

fn write(level: Level, entry: &Entry) {
    let settings = *SETTINGS.read();
    let [console_format, file_format] = &*FORMATS.read();
    let line = |entry: &Entry, format| if settings.is_json { entry.as_json() } else { entry.as_text(format) };
    // A log that cannot be written has nowhere to say so.
    let print = |entry: &Entry| _ = io::stderr().write_all(line(entry, console_format).as_bytes());
    if level <= settings.console {
        print(entry);
    }
    if level > settings.file {
        return;
    }
    match &mut *FILE.lock() {
        Some(Destination::File(file)) => _ = file.append(&line(entry, file_format)),
        Some(Destination::Syslog(sender)) => {
            if let Err(error) = sender.send(entry.level_numbers().1, line(entry, file_format).trim_end()) {
                print(&Entry::warning(format!("Lines are lost, since the syslog that log_file names fails: {error}")));
            }
        }
        None => {}
    }
}

/// An audit line is written wherever errors are.
fn weight(metadata: &Metadata<'_>) -> Level {
    if metadata.target() == audit::TARGET { Level::ERROR } else { *metadata.level() }
}

fn admit(kind: Identifier, message: &str) -> bool {
    if WARNINGS.lock().get(&kind).is_some_and(|tally| tally.since.elapsed() >= PERIOD) {
        report_left_out(PERIOD);
    }
    let sender = SENDER.try_with(Clone::clone).ok();
    WARNINGS.lock().entry(kind).or_insert_with(|| Tally::new(Instant::now())).admit(sender, message)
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
