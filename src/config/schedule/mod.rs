//! `schedule`: the runners that the master starts by the clock.

pub mod times;

use std::ops::RangeInclusive;
use std::time::Duration;

use chrono::{Local, NaiveDate, NaiveDateTime};

use self::times::{CronLine, EXAMPLES, Moment};
use super::reader::Reader;
use crate::model::argument::listed;
use crate::model::pack::Pack;
use crate::model::text::suggestion;
use crate::model::{Packed, Value};

const UNITS: [(&str, u64); 4] = [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86_400)];
const CALENDARS: [&str; 3] = ["cron", "when", "once"];
/// Beside the jobs, these hold for all of them.
const SHARED: [&str; 4] = ["enabled", "splay", "skip_during_range", "skip_function"];
const KNOWN: &str = "function func fun args job_args kwargs job_kwargs seconds minutes hours days cron when once \
    once_fmt splay maxrunning jid_include run_on_start enabled range skip_during_range until after name metadata return_job";
/// Without these a job would run at other times than it should.
const REFUSED: [&str; 4] = ["skip_function", "skip_explicit", "run_explicit", "run_after_skip_range"];
const FOR_RETURNERS: [&str; 3] = ["returner", "return_config", "return_kwargs"];
const MOST_SECONDS: u64 = 1 << 30;

/// A job that is enabled.
#[derive(Clone, Debug)]
pub struct Job {
    /// Its key in `schedule`.
    pub key: String,
    pub name: String,
    pub function: String,
    /// A packed list, a packed map, and any packed map.
    pub args: Vec<u8>,
    pub kwargs: Vec<u8>,
    pub metadata: Option<Vec<u8>>,
    pub timing: Timing,
    /// Seconds.
    pub splay: Option<RangeInclusive<u64>>,
    pub maxrunning: usize,
    /// The default depends on the release of Salt.
    pub run_on_start: Option<bool>,
    pub return_job: bool,
    pub range: Option<Span>,
    pub skip_during_range: Option<Span>,
    pub after: Option<Moment>,
    pub until: Option<Moment>,
}

/// When a job is due: at an interval, by a cron line, or at set times.
#[derive(Clone, Debug, PartialEq)]
pub enum Timing {
    Every(Duration),
    Cron(CronLine),
    At(Vec<Moment>),
}

/// The time from a start to an end, or with `invert` all other time.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    start: Moment,
    end: Moment,
    invert: bool,
}

impl Span {
    pub fn contains(&self, time: NaiveDateTime) -> bool {
        (self.start.on(time.date())..=self.end.on(time.date())).contains(&time) != self.invert
    }
}

pub(super) fn read<'a>(reader: &Reader<'a, '_>) -> Vec<Job> {
    let Some(all) = reader.value("schedule").as_dict() else {
        if reader.value("schedule").is_truthy() {
            reader.tolerate("schedule", "a mapping", "No job will run");
        }
        return Vec::new();
    };
    let shared = reader.nested("schedule: ", all);
    if shared.value("skip_function").is_truthy() {
        shared.lacks_support("skip_function", "is not supported");
    }
    let is_on = is_enabled(&shared);
    let splay = splay(&shared);
    let skipped = span(&shared, "skip_during_range");
    let jobs = all.iter().map(|(key, written)| (key.to_string(), written));
    let read_job = |key: String, written: Value<'a>| {
        let written = written.as_dict().or_else(|| shared.expected(&key, "a mapping with a function and a time"))?;
        let prefix = format!("schedule: {key}: ");
        let own = shared.nested(&prefix, written);
        let Some(mut job) = Job::read(&own, &key) else {
            shared.warn(&key, "never runs: it needs seconds, minutes, hours, days, cron, when or once");
            return None;
        };
        if written.field("splay").is_none() {
            job.splay.clone_from(&splay);
        }
        if written.field("skip_during_range").is_none() {
            job.skip_during_range = skipped;
        }
        (is_enabled(&own) && is_on).then_some(job)
    };
    let jobs = jobs.filter(|(key, _)| !SHARED.contains(&key.as_str()));
    jobs.filter_map(|(key, written)| reader.or_do_without("The job does not run", || read_job(key, written))?).collect()
}

impl Job {
    /// `None` if it has no time.
    fn read(own: &Reader<'_, '_>, key: &str) -> Option<Job> {
        review_names(own);
        let either = |names: &[&'static str]| names.iter().copied().find(|name| has(own, name)).unwrap_or(names[0]);
        let packed = |name, is_sound: fn(Value<'_>) -> bool, what| match own.value(name) {
            Value::None => None,
            value if is_sound(value) => Some(value.packed()),
            _ => own.expected(name, what),
        };
        let list = |name| packed(name, |value| value.as_items().is_some(), "a list");
        let mapping = |name| packed(name, |value| value.as_dict().is_some(), "a mapping");
        Some(Job {
            key: key.to_owned(),
            name: own.optional_text("name").unwrap_or_else(|| key.to_owned()),
            function: own.text(either(&["function", "func", "fun"])),
            args: list(either(&["args", "job_args"])).unwrap_or_else(|| Packed::EMPTY_ARRAY.packed()),
            kwargs: mapping(either(&["kwargs", "job_kwargs"])).unwrap_or_else(|| Packed::EMPTY_MAP.packed()),
            metadata: mapping("metadata"),
            splay: splay(own),
            maxrunning: match has(own, "maxrunning") {
                // Salt counts runs by the files that this option has it write.
                _ if has(own, "jid_include") && !own.flag("jid_include") => usize::MAX,
                true => own.number("maxrunning", 1..=1 << 20),
                false => 1,
            },
            run_on_start: has(own, "run_on_start").then(|| own.flag("run_on_start")),
            return_job: !has(own, "return_job") || own.value("return_job").is_truthy(),
            range: span(own, "range"),
            skip_during_range: span(own, "skip_during_range"),
            after: has(own, "after").then(|| moment(own, "after", own.value("after"))).flatten(),
            until: has(own, "until").then(|| moment(own, "until", own.value("until"))).flatten(),
            timing: timing(own)?,
        })
    }
}

fn review_names(own: &Reader<'_, '_>) {
    for (name, value) in own.options.iter().map(|(name, value)| (name.to_string(), value)) {
        let name = name.as_str();
        match name {
            _ if KNOWN.split_whitespace().any(|known| known == name) || !value.is_truthy() => {}
            _ if REFUSED.contains(&name) => own.lacks_support(name, "is not supported"),
            _ if FOR_RETURNERS.contains(&name) => {
                own.warn(name, "is not supported and has no effect. The result is in the job cache")
            }
            _ => own.warn(name, format!("has no effect{}", suggestion(name, KNOWN.split_whitespace()))),
        }
    }
}

fn has(reader: &Reader<'_, '_>, name: &str) -> bool {
    !reader.value(name).is_none()
}

fn is_enabled(reader: &Reader<'_, '_>) -> bool {
    !has(reader, "enabled") || reader.flag("enabled")
}

/// After a fault it gives a stand-in.
fn timing(own: &Reader<'_, '_>) -> Option<Timing> {
    let units: Vec<_> = UNITS.into_iter().filter(|(name, _)| has(own, name)).collect();
    let interval = units.first().map(|(name, _)| *name);
    let mut kinds = interval.into_iter().chain(CALENDARS.into_iter().filter(|name| has(own, name)));
    let kind = kinds.next()?;
    for other in kinds {
        own.refuse(other, format!("cannot be used together with {kind}"));
    }
    Some(match kind {
        "cron" => match CronLine::parse(&own.value(kind).to_string()) {
            Ok(line) => {
                if line.after(Local::now().naive_local()).is_none() {
                    own.warn(kind, "names no day that exists, so the job never runs");
                }
                Timing::Cron(line)
            }
            Err(problem) => {
                own.lacks_support(kind, format!("must be a line such as '*/15 * * * *': {problem}"));
                Timing::At(Vec::new())
            }
        },
        "when" => {
            let written = listed(own.value(kind));
            Timing::At(written.into_iter().filter_map(|written| moment(own, kind, written)).collect())
        }
        "once" => {
            let format = own.optional_text("once_fmt").unwrap_or("%Y-%m-%dT%H:%M:%S".into());
            let text = own.value(kind).to_string();
            let time = NaiveDateTime::parse_from_str(&text, &format).ok();
            let time = time.or_else(|| {
                NaiveDate::parse_from_str(&text, &format).ok().filter(|_| !format.contains(['H', 'I'])).map(Into::into)
            });
            let time = time.or_else(|| own.expected(kind, &format!("a time in the form {format} (once_fmt)")));
            Timing::At(time.map(Moment::At).into_iter().collect())
        }
        _ => {
            let parts = units.iter().map(|(name, seconds)| own.number(name, 0..=MOST_SECONDS / seconds) * seconds);
            let seconds = parts.sum();
            if seconds == 0 && own.value(kind).as_int() == Some(0) {
                own.refuse(kind, "must come to at least one second");
            }
            Timing::Every(Duration::from_secs(seconds))
        }
    })
}

/// YAML makes a number of `17:30`, hence the quotes.
fn moment(reader: &Reader<'_, '_>, name: &str, written: Value<'_>) -> Option<Moment> {
    let moment = written.as_str().and_then(Moment::parse);
    if moment.is_none() {
        // Salt understands more ways to write one.
        reader.lacks_support(name, format!("must be a local time in quotes, such as {EXAMPLES}"));
    }
    moment
}

fn span(reader: &Reader<'_, '_>, name: &str) -> Option<Span> {
    let written = Some(reader.value(name)).filter(|written| written.is_truthy())?;
    let prefix = format!("{}{name}: ", reader.prefix);
    let own = reader.nested(&prefix, written.as_dict().or_else(|| reader.expected(name, "a start and an end"))?);
    own.heed_only(if name == "range" { &["start", "end", "invert"] } else { &["start", "end"] });
    let [start, end] = ["start", "end"].map(|name| moment(&own, name, own.value(name)));
    let (start, end) = start.zip(end)?;
    let week = Local::now().date_naive().iter_days().take(7);
    if week.map(|day| (start.on(day), end.on(day))).all(|(start, end)| end <= start) {
        own.refuse("end", "must be later than start. For a span over midnight, use range with invert");
    }
    Some(Span { start, end, invert: own.flag("invert") })
}

fn splay(reader: &Reader<'_, '_>) -> Option<RangeInclusive<u64>> {
    let written = Some(reader.value("splay")).filter(|written| written.is_truthy())?;
    let Some(bounds) = written.as_dict() else { return Some(1..=reader.number("splay", 1..=MOST_SECONDS)) };
    let prefix = format!("{}splay: ", reader.prefix);
    let own = reader.nested(&prefix, bounds);
    own.heed_only(&["start", "end"]);
    let start = own.number("start", 0..=MOST_SECONDS);
    Some(start..=own.number("end", start..=MOST_SECONDS))
}
