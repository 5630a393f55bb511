//! The outcomes of all real runs over time, and when commits were first run.

use foldhash::HashSet;
use serde::{Deserialize, Serialize};

use super::Source;
use crate::history::{Error, Served};
use crate::model::time::Time;

const PERIODS: i64 = 48;

/// The data of the plot.
#[derive(Serialize, Deserialize)]
pub struct Timeline {
    /// Of equal length, oldest first.
    pub periods: Vec<Period>,
    pub commits: Vec<FirstRun>,
}

/// How many runs of each outcome there were, from `time` until the next period.
#[derive(Serialize, Deserialize)]
pub struct Period {
    pub time: Time,
    pub unchanged: u64,
    pub changed: u64,
    pub failed: u64,
}

/// When any minion first ran with a commit.
#[derive(Serialize, Deserialize)]
pub struct FirstRun {
    pub time: Time,
    pub served: Served,
}

impl Timeline {
    pub(super) fn make(source: &Source<'_>, until: Time) -> Result<Timeline, Error> {
        let from = source.from;
        let length = ((until.0 - from.0) / PERIODS).max(1);
        let wanted = HashSet::from_iter(source.minions.iter().map(|(_, number)| *number));
        let mut counts = [[0; 3]; PERIODS as usize];
        source.reader.each_verdict(from, |minion, time, verdict| {
            counts[((time.0 - from.0) / length).clamp(0, PERIODS - 1) as usize][verdict.min(2)] +=
                u64::from(wanted.contains(&minion));
        })?;
        let period = |(place, [unchanged, changed, failed]): (i64, [u64; 3])| Period {
            time: Time(from.0 + place * length),
            unchanged,
            changed,
            failed,
        };
        let mut seen = HashSet::default();
        let all = source
            .reader
            .all_commits()?
            .into_iter()
            .flat_map(|(time, all)| all.into_iter().map(move |served| FirstRun { time, served }));
        let commits = all
            .filter(|it| it.served.commit.is_some() && seen.insert(it.served.to_string()) && it.time >= from)
            .collect();
        Ok(Timeline { periods: (0..).zip(counts).map(period).collect(), commits })
    }
}
