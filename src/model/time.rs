//! Points in time as our records and reports have them, and spans as operators write them.

use std::time::{Duration, SystemTime};

use chrono::{DateTime, NaiveDateTime, SecondsFormat, Utc};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Jid;

const UNITS: [(&str, u64); 5] = [("s", 1), ("m", 60), ("h", 3600), ("d", 86_400), ("w", 604_800)];

/// Microseconds since 1970. It is written as in RFC 3339, in whole seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub i64);

impl Time {
    pub fn now() -> Time {
        SystemTime::now().into()
    }

    /// `None` if its digits are no date.
    pub fn of_job(jid: &Jid) -> Option<Time> {
        let time = NaiveDateTime::parse_from_str(jid.as_str().get(..20)?, "%Y%m%d%H%M%S%6f").ok()?;
        Some(Time(time.and_utc().timestamp_micros()))
    }

    pub fn before(self, span: Duration) -> Time {
        Time(self.0.saturating_sub(span.as_micros().try_into().unwrap_or(i64::MAX)))
    }

    pub fn after(self, span: Duration) -> Time {
        Time(self.0.saturating_add(span.as_micros().try_into().unwrap_or(i64::MAX)))
    }

    /// Zero for a time to come.
    pub fn elapsed(self) -> Duration {
        Duration::from_micros(Time::now().0.saturating_sub(self.0).try_into().unwrap_or_default())
    }

    pub fn seconds(self) -> f64 {
        self.0 as f64 / 1e6
    }

    pub fn utc(self) -> DateTime<Utc> {
        DateTime::from_timestamp_micros(self.0).unwrap_or_default()
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Time {
        Time(DateTime::<Utc>::from(time).timestamp_micros())
    }
}

impl std::fmt::Display for Time {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.utc().to_rfc3339_opts(SecondsFormat::Secs, true))
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let time = DateTime::parse_from_rfc3339(&String::deserialize(deserializer)?);
        time.map(|time| Time(time.timestamp_micros())).map_err(serde::de::Error::custom)
    }
}

/// Such as `24h`. A bare number is seconds.
pub fn parse_span(text: &str) -> Result<Duration, &'static str> {
    let with_unit = UNITS.iter().find_map(|(unit, seconds)| Some((text.trim().strip_suffix(unit)?, *seconds)));
    let (number, unit) = with_unit.unwrap_or((text.trim(), 1));
    let seconds = number.parse::<f64>().ok().map(|number| number * unit as f64);
    let seconds = seconds.filter(|seconds| *seconds > 0.0 && *seconds <= f64::from(u32::MAX));
    seconds.map(Duration::from_secs_f64).ok_or("it must be a time above zero, such as 90s, 30m, 24h or 7d")
}
