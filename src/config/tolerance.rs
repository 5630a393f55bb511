//! How many minions may fail.

use super::pillar::PillarOptions;
use super::reader::Reader;
use crate::model::Value;

/// A number of minions, or a share of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tolerance {
    Count(u64),
    Percent(f64),
}

impl Tolerance {
    pub fn parse(text: &str) -> Option<Self> {
        match text.trim().strip_suffix('%') {
            Some(share) => {
                share.trim().parse().ok().filter(|share| (0.0..=100.0).contains(share)).map(Tolerance::Percent)
            }
            None => text.trim().parse().ok().map(Tolerance::Count),
        }
    }

    pub fn is_exceeded(self, failed: u64, all: u64) -> bool {
        match self {
            Tolerance::Count(count) => failed > count,
            Tolerance::Percent(share) => failed as f64 * 100.0 > share * all as f64,
        }
    }

    /// `saltern: hold_failing_pillar`.
    pub(super) fn read_for_gate(
        reader: &Reader<'_, '_>,
        ours: &Reader<'_, '_>,
        pillar: &PillarOptions,
    ) -> Option<Self> {
        const NAME: &str = "hold_failing_pillar";
        let tolerance = match ours.value(NAME) {
            Value::None | Value::Bool(false) => return None,
            given => Tolerance::parse(&given.to_string()),
        };
        if !reader.flag("minion_data_cache") {
            ours.refuse(NAME, "needs the minions' grains, so minion_data_cache must be on");
        } else if pillar.git_entries().next().is_none() {
            ours.warn(NAME, "has no effect, since ext_pillar has no git remote");
        }
        tolerance.or_else(|| ours.expected(NAME, "a number of minions, such as 0, or a percentage, such as 5%"))
    }
}
