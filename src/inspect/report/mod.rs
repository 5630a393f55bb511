//! What the fleet's state runs came to, from their history.

mod drift;
mod failures;
mod slow;
mod timeline;

use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

pub use self::drift::{Affected, Behind};
pub use self::failures::{Failure, Since};
pub use self::slow::Timing;
pub use self::timeline::Timeline;
use crate::config::Config;
use crate::history::{Error, Reader, StateName};
use crate::jobs::commits;
use crate::model::MinionId;
use crate::model::time::Time;
use crate::source::git::Mirrors;

/// Each minion may have a layout of its own, so only so many are kept at hand.
const MOST_LAYOUTS: usize = 64;

/// What a report is to cover.
pub struct Question {
    pub minions: Vec<MinionId>,
    /// How far back.
    pub span: Duration,
    pub drift: bool,
    pub slow: bool,
    pub timeline: bool,
}

/// The answer. A part that was not asked for is `None`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub from: Time,
    pub until: Time,
    pub ok: Vec<String>,
    pub failed: Vec<String>,
    pub did_not_run: Vec<String>,
    /// Those of the most minions first, as in the other lists.
    pub failures: Vec<Failure>,
    /// What the latest test runs would change.
    pub pending: Option<Vec<Affected>>,
    /// What failed in them, so that it is not known what it would change.
    pub failed_tests: Option<Vec<Failure>>,
    pub always_changing: Option<Vec<Affected>>,
    pub older_commits: Option<Vec<Behind>>,
    /// The slowest first.
    pub slow: Option<Vec<Timing>>,
    pub timeline: Option<Timeline>,
    pub warnings: Vec<String>,
}

/// The history, with the parts that many runs share at hand.
struct Source<'s> {
    reader: Reader,
    /// The minions asked about that have ever run, each with its number there.
    minions: Vec<(&'s str, i64)>,
    from: Time,
    layouts: HashMap<i64, Rc<[i64]>>,
    names: HashMap<i64, Rc<StateName>>,
}

impl Report {
    pub fn make(config: &Config, mirrors: &Mirrors, question: &Question) -> Result<Report, Error> {
        let until = Time::now();
        let mut ids = Vec::from_iter(question.minions.iter().map(MinionId::as_str));
        ids.sort_unstable();
        let mut report = Report { from: Time(until.before(question.span).0.max(0)), until, ..Report::default() };
        (report.pending, report.always_changing) = (question.drift.then(Vec::new), question.drift.then(Vec::new));
        report.failed_tests = question.drift.then(Vec::new);
        (report.older_commits, report.slow) = (question.drift.then(Vec::new), question.slow.then(Vec::new));
        if let Some(reader) = Reader::open(&config.cachedir)? {
            reader.hold_still()?;
            let (horizon, whole_since) = (reader.horizon()?, reader.whole_since()?);
            if horizon > report.from {
                report
                    .warnings
                    .push(format!("runs before {horizon} were removed to make room (saltern: history_bytes)"));
            }
            if whole_since > report.from.max(horizon) {
                report.warnings.push(format!(
                    "runs before {whole_since} may be missing: the job cache had none so old when the history last began"
                ));
            }
            let known = reader.minions()?;
            let minions = ids.iter().filter_map(|id| Some((*id, *known.get(*id)?))).collect();
            let mut source =
                Source { reader, minions, from: report.from, layouts: HashMap::default(), names: HashMap::default() };
            failures::add(&mut source, &mut report)?;
            if question.drift {
                drift::add(&mut source, &|ran| commits::now(config, mirrors, ran), &mut report)?;
            }
            report.slow = question.slow.then(|| slow::timings(&mut source)).transpose()?;
            report.timeline = question.timeline.then(|| Timeline::make(&source, until)).transpose()?;
        }
        let has_run = |id: &str| {
            [&report.ok, &report.failed].iter().any(|ids| ids.binary_search_by(|it| it.as_str().cmp(id)).is_ok())
        };
        report.did_not_run = ids.into_iter().filter(|id| !has_run(id)).map(String::from).collect();
        Ok(report)
    }
}

impl Source<'_> {
    fn layout(&mut self, id: i64) -> Result<Rc<[i64]>, Error> {
        if let Some(layout) = self.layouts.get(&id) {
            return Ok(layout.clone());
        }
        if self.layouts.len() >= MOST_LAYOUTS {
            self.layouts.clear();
        }
        let layout: Rc<[i64]> = self.reader.layout(id)?.into();
        self.layouts.insert(id, layout.clone());
        Ok(layout)
    }

    fn name(&mut self, state: i64) -> Result<Rc<StateName>, Error> {
        if let Some(name) = self.names.get(&state) {
            return Ok(name.clone());
        }
        let name = Rc::new(self.reader.state(state)?);
        self.names.insert(state, name.clone());
        Ok(name)
    }
}
