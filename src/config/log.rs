//! Where the log goes, and the formats of its lines: those of Python's `logging`, such as `[%(levelname)-8s]`.
//!
//! In Salt 3007: `salt._logging.impl.setup_logfile_handler`.

use std::path::{Path, PathBuf};

use chrono::format::{Item, StrftimeItems};

use super::reader::Reader;
use crate::model::text::shorten;

const DEFAULT_FORMAT: &str = "%(asctime)s,%(msecs)03d [%(levelname)-8s] %(message)s";
const DEFAULT_DATE_FORMAT: &str = "%Y-%m-%d %H:%M:%S";
const SYSLOG_PORT: u16 = 514;
const MAX_WIDTH: usize = 1000;
/// Each at the place of its number. Those without a name are not for programs.
const FACILITIES: [&str; 24] = [
    "KERN", "USER", "MAIL", "DAEMON", "AUTH", "SYSLOG", "LPR", "NEWS", "UUCP", "CRON", "AUTHPRIV", "FTP", "", "", "",
    "", "LOCAL0", "LOCAL1", "LOCAL2", "LOCAL3", "LOCAL4", "LOCAL5", "LOCAL6", "LOCAL7",
];

/// `log_file`, and the options for formats.
pub struct LogOptions {
    pub file: Option<PathBuf>,
    /// In place of the file.
    pub syslog: Option<Syslog>,
    pub console_format: LineFormat,
    pub file_format: LineFormat,
}

/// A `log_file` such as `udp://loghost:514/LOG_DAEMON`.
#[derive(Clone, Debug, PartialEq)]
pub struct Syslog {
    pub address: SyslogAddress,
    pub facility: u8,
}

/// Where a syslog daemon listens.
#[derive(Clone, Debug, PartialEq)]
pub enum SyslogAddress {
    Socket(PathBuf),
    Udp(String, u16),
    Tcp(String, u16),
}

/// A format of Python's `logging`, taken apart.
#[derive(Clone, Debug, PartialEq)]
pub struct LineFormat {
    pub pieces: Vec<Piece>,
    /// For `strftime`, and known to be valid.
    pub date_format: String,
}

/// A part of a [`LineFormat`].
#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Text(String),
    Field(Field, Padding),
}

/// What a line can show. Salt's `color*` fields are its `bracket*` ones here.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Field {
    Time,
    Milliseconds,
    Seconds,
    Level,
    LevelNumber,
    BracketLevel,
    Message,
    Name,
    BracketName,
    File,
    Line,
    Process,
    BracketProcess,
    ProcessName,
    Thread,
    /// One that Salt's master leaves empty outside a job.
    Empty,
}

/// What stands between a field's name and its letter, as in `-8` or `03.0`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Padding {
    pub width: usize,
    pub is_left_aligned: bool,
    pub has_zeros: bool,
    /// The most characters of a text.
    pub cut: Option<usize>,
}

impl LogOptions {
    /// `is_set` tells whether the files have an option. Without one, a line has saltern's own format.
    pub(super) fn read(reader: &Reader<'_, '_>, is_set: impl Fn(&str) -> bool) -> Self {
        let given = |name: &'static str| (is_set(name) && reader.value(name).is_truthy()).then_some(name);
        let format = |line_option, date_option, salts_date_format| {
            let (line_option, date_option) = (given(line_option), given(date_option));
            let date_format = date_option.and_then(|name| date_format(reader, name));
            let default_date_format = if line_option.is_some() { salts_date_format } else { DEFAULT_DATE_FORMAT };
            LineFormat {
                pieces: line_option.and_then(|name| line_format(reader, name)).unwrap_or(LineFormat::default().pieces),
                date_format: date_format.unwrap_or(default_date_format.into()),
            }
        };
        let destination = reader.optional_text("log_file");
        let address = destination.as_deref().and_then(|text| text.split_once("://"));
        let syslog = address.and_then(|(scheme, rest)| {
            let expected =
                "a path, or file://, udp:// or tcp:// with an address and perhaps a facility such as /LOG_USER";
            Syslog::parse(scheme, rest).or_else(|| reader.expected("log_file", expected))
        });
        LogOptions {
            file: destination.as_ref().filter(|_| address.is_none()).map(PathBuf::from),
            syslog,
            console_format: format("log_fmt_console", "log_datefmt", "%H:%M:%S"),
            file_format: format("log_fmt_logfile", "log_datefmt_logfile", DEFAULT_DATE_FORMAT),
        }
    }
}

impl Syslog {
    fn parse(scheme: &str, rest: &str) -> Option<Self> {
        let named = rest.rsplit_once('/').and_then(|(place, last)| {
            Some((place, last.to_uppercase().strip_prefix("LOG_").filter(|name| !name.is_empty())?.to_owned()))
        });
        let (place, facility) = named.unwrap_or((rest, "USER".into()));
        let facility = FACILITIES.iter().position(|name| *name == facility)? as u8;
        let host_and_port = || {
            let place = Some(place.trim_end_matches('/')).filter(|place| !place.is_empty() && !place.contains('/'))?;
            let (host, port) = match place.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')) {
                Some((host, port)) => (host, port.parse().ok()?),
                None => (place, SYSLOG_PORT),
            };
            Some((host.trim_matches(['[', ']']).to_owned(), port))
        };
        let address = match scheme {
            "file" if Path::new(place).is_absolute() => SyslogAddress::Socket(place.into()),
            "udp" => host_and_port().map(|(host, port)| SyslogAddress::Udp(host, port))?,
            "tcp" => host_and_port().map(|(host, port)| SyslogAddress::Tcp(host, port))?,
            _ => return None,
        };
        Some(Syslog { address, facility })
    }
}

impl Default for LineFormat {
    fn default() -> Self {
        LineFormat { pieces: pieces(DEFAULT_FORMAT).unwrap_or_default(), date_format: DEFAULT_DATE_FORMAT.into() }
    }
}

impl Field {
    fn named(name: &str) -> Option<Field> {
        Some(match name {
            "asctime" => Field::Time,
            "msecs" => Field::Milliseconds,
            "created" => Field::Seconds,
            "levelname" => Field::Level,
            "levelno" => Field::LevelNumber,
            "bracketlevel" | "colorlevel" => Field::BracketLevel,
            "message" | "msg" | "colormsg" => Field::Message,
            "name" | "module" | "funcName" => Field::Name,
            "bracketname" | "colorname" => Field::BracketName,
            "filename" | "pathname" => Field::File,
            "lineno" => Field::Line,
            "process" => Field::Process,
            "bracketprocess" | "colorprocess" => Field::BracketProcess,
            "processName" => Field::ProcessName,
            "thread" | "threadName" => Field::Thread,
            "jid" | "minion_id" => Field::Empty,
            _ => return None,
        })
    }
}

fn line_format(reader: &Reader<'_, '_>, name: &str) -> Option<Vec<Piece>> {
    let unusable = |problem| reader.warn(name, format!("has no effect, since it {problem}"));
    pieces(&reader.value(name).to_string()).map_err(unusable).ok()
}

fn date_format(reader: &Reader<'_, '_>, name: &str) -> Option<String> {
    let format = reader.value(name).to_string();
    if StrftimeItems::new(&format).any(|item| item == Item::Error) {
        reader.tolerate(name, "a format of strftime", "It is not used");
        return None;
    }
    Some(format)
}

fn pieces(mut format: &str) -> Result<Vec<Piece>, String> {
    let mut pieces = Vec::new();
    while let Some((text, rest)) = format.split_once('%') {
        pieces.push(Piece::Text(text.into()));
        if let Some(rest) = rest.strip_prefix('%') {
            pieces.push(Piece::Text("%".into()));
            format = rest;
            continue;
        }
        let malformed = || format!("has '%{}', which is not of the form %(name)s", shorten(rest));
        let (name, rest) = rest.strip_prefix('(').and_then(|rest| rest.split_once(')')).ok_or_else(malformed)?;
        let field = Field::named(name).ok_or_else(|| format!("names the unknown field '{}'", shorten(name)))?;
        let (padding, rest) = padding(rest).ok_or_else(malformed)?;
        pieces.push(Piece::Field(field, padding));
        format = rest;
    }
    pieces.push(Piece::Text(format.into()));
    Ok(pieces)
}

/// Also gives what follows the letter.
fn padding(text: &str) -> Option<(Padding, &str)> {
    let (written, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && !"-+ #.".contains(c))?);
    let (width, precision) = written.split_once('.').map_or((written, None), |(width, after)| (width, Some(after)));
    let digits = width.trim_start_matches(['-', '+', ' ', '#', '0']);
    let flags = &width[..width.len() - digits.len()];
    let number = |digits: &str| if digits.is_empty() { Some(0) } else { digits.parse().ok() };
    let padding = Padding {
        width: number(digits).filter(|width| *width <= MAX_WIDTH)?,
        is_left_aligned: flags.contains('-'),
        has_zeros: flags.contains('0') && !rest.starts_with('s'),
        cut: precision.filter(|_| rest.starts_with('s')).and_then(number),
    };
    Some((padding, rest.strip_prefix(['s', 'd', 'i', 'f', 'r'])?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn syslog_addresses_have_a_default_port_and_facility() {
        let parse = |text: &str| text.split_once("://").and_then(|(scheme, rest)| Syslog::parse(scheme, rest));
        let syslog = |address, facility| Some(Syslog { address, facility });
        assert_eq!(parse("file:///dev/log"), syslog(SyslogAddress::Socket("/dev/log".into()), 1));
        assert_eq!(parse("file:///dev/log/LOG_DAEMON"), syslog(SyslogAddress::Socket("/dev/log".into()), 3));
        assert_eq!(parse("udp://[::1]"), syslog(SyslogAddress::Udp("::1".into(), 514), 1));
        assert_eq!(parse("tcp://logs:10514/log_local7"), syslog(SyslogAddress::Tcp("logs".into(), 10514), 23));
        for bad in ["udp://logs/DAEMON", "udp://logs/LOG_NONE", "udp://logs:port", "udp://", "http://logs"] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }
}
