//! How long each state takes.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::Source;
use crate::history::{Error, StateName, milliseconds};

/// About so many runs are read: the same number of each minion's latest.
const RUNS: usize = 8000;

/// One state's durations, in milliseconds.
#[derive(Serialize, Deserialize)]
pub struct Timing {
    pub state: Option<String>,
    pub function: Option<String>,
    pub sls: Option<String>,
    pub median_ms: u64,
    pub p95_ms: u64,
    pub runs: usize,
}

impl Timing {
    pub fn name(&self) -> StateName {
        StateName { state: self.state.clone(), function: self.function.clone(), sls: self.sls.clone() }
    }
}

pub(super) fn timings(source: &mut Source<'_>) -> Result<Vec<Timing>, Error> {
    let each = RUNS.div_ceil(source.minions.len().max(1));
    let mut samples = HashMap::<i64, Vec<u16>>::default();
    for (_, number) in source.minions.clone() {
        for run in source.reader.runs(number, false, source.from, each)? {
            for (state, code) in source.layout(run.layout)?.iter().zip(run.durations()) {
                samples.entry(*state).or_default().push(code);
            }
        }
    }
    let mut all = Vec::new();
    for (state, mut codes) in samples {
        let StateName { state, function, sls } = source.reader.state(state)?;
        let runs = codes.len();
        // By the nearest rank.
        let [median_ms, p95_ms] =
            [50, 95].map(|share| milliseconds(*codes.select_nth_unstable((runs * share).div_ceil(100) - 1).1));
        all.extend(function.is_some().then_some(Timing { state, function, sls, median_ms, p95_ms, runs }));
    }
    all.sort_by_cached_key(|it| (std::cmp::Reverse((it.median_ms, it.p95_ms)), it.name()));
    Ok(all)
}
