//! The searches of `jobs.list_jobs`.

use chrono::{NaiveDate, NaiveDateTime, NaiveTime};

use crate::model::argument::{word, words};
use crate::model::pack::Pack;
use crate::model::text::shorten;
use crate::model::{Arena, Jid, Packed, Value, glob};

const DATES: [&str; 8] =
    ["%Y, %b %d", "%Y-%m-%d", "%Y/%m/%d", "%Y %b %d", "%b %d, %Y", "%b %d %Y", "%d %b %Y", "%Y%m%d"];
const TIMES: [&str; 2] = ["%H:%M:%S%.f", "%H:%M"];

/// The filters that a job must pass to be listed.
#[derive(Default)]
pub(super) struct Search {
    /// A packed map, of which any one entry must be in the job's metadata.
    metadata: Option<Vec<u8>>,
    functions: Option<Vec<String>>,
    targets: Option<Vec<String>>,
    start: Option<NaiveDateTime>,
    end: Option<NaiveDateTime>,
    hides_find_job: bool,
}

impl Search {
    pub fn everything(with_find_job: bool) -> Self {
        Search { hides_find_job: !with_find_job, ..Search::default() }
    }

    pub fn new(
        metadata: Option<Value<'_>>,
        function: Option<Value<'_>>,
        target: Option<Value<'_>>,
    ) -> Result<Self, String> {
        let metadata = metadata.filter(|metadata| metadata.is_truthy());
        if metadata.is_some_and(|metadata| metadata.as_dict().is_none()) {
            return Err("the metadata to search for must be a dictionary".into());
        }
        let globs = |globs: Option<Value<'_>>| words(globs.filter(|globs| globs.is_truthy()));
        let metadata = metadata.map(|metadata| metadata.packed());
        Ok(Search { metadata, functions: globs(function), targets: globs(target), ..Search::default() })
    }

    pub fn between(self, start: Option<Value<'_>>, end: Option<Value<'_>>) -> Result<Self, String> {
        let read = |time: Option<Value<'_>>| {
            let unreadable = |text| format!("cannot read the time '{}'; write it as 2026-01-31 18:00", shorten(text));
            let Some(text) = word(time).filter(|text| !text.is_empty()) else { return Ok(None) };
            parse_time(&text).map(Some).ok_or_else(|| unreadable(&text))
        };
        Ok(Search { start: read(start)?, end: read(end)?, ..self })
    }

    pub fn matches(&self, jid: &Jid, load: Packed<'_>) -> bool {
        let is_among = |globs: &Option<Vec<String>>, field| {
            let names = load.get(field).into_iter().flat_map(|one| std::iter::once(one).chain(one.items()));
            let mut names = names.filter_map(Packed::str);
            globs.as_ref().is_none_or(|globs| names.any(|name| globs.iter().any(|glob| glob::matches(glob, name))))
        };
        let has_metadata = |wanted: &Vec<u8>| {
            let arena = Arena::default();
            let Some(own) = metadata(load.to_value(&arena)).and_then(Value::as_dict) else { return false };
            let mut wanted = Packed::parse(wanted).into_iter().flat_map(Packed::entries);
            wanted.any(|(key, value)| own.get(key.to_value(&arena)) == Some(value.to_value(&arena)))
        };
        let time = time_of(jid.as_str());
        !(self.hides_find_job && load.get("fun").and_then(Packed::str) == Some("saltutil.find_job"))
            && is_among(&self.functions, "fun")
            && is_among(&self.targets, "tgt")
            && self.start.is_none_or(|start| time.is_some_and(|time| time >= start))
            && self.end.is_none_or(|end| time.is_some_and(|time| time <= end))
            && self.metadata.as_ref().is_none_or(has_metadata)
    }
}

/// From any of the three places where Salt looks.
pub(super) fn metadata(load: Value<'_>) -> Option<Value<'_>> {
    let among_arguments = || {
        let mut keywords = load.field("arg")?.as_items()?.into_iter().filter(|one| one.field("__kwarg__").is_some());
        keywords.find_map(|keywords| keywords.field("metadata"))
    };
    load.field("metadata").or_else(|| load.field("kwargs")?.field("metadata")).or_else(among_arguments)
}

/// Salt's `jid_to_time`.
pub(super) fn start_time(jid: &str) -> String {
    time_of(jid).map(|time| time.format("%Y, %b %d %H:%M:%S%.6f").to_string()).unwrap_or_default()
}

fn time_of(jid: &str) -> Option<NaiveDateTime> {
    NaiveDateTime::parse_from_str(jid.get(..20)?, "%Y%m%d%H%M%S%6f").ok()
}

/// A date, a time of today, or both.
fn parse_time(text: &str) -> Option<NaiveDateTime> {
    let clock = |text: &str| match text.trim_start_matches([' ', ',', 'T']) {
        "" => Some(NaiveTime::MIN),
        text => TIMES.iter().find_map(|format| NaiveTime::parse_from_str(text, format).ok()),
    };
    let dated = DATES.iter().find_map(|format| {
        let (date, rest) = NaiveDate::parse_and_remainder(text, format).ok()?;
        Some(date.and_time(clock(rest)?))
    });
    dated.or_else(|| Some(chrono::Utc::now().date_naive().and_time(clock(text)?)))
}
