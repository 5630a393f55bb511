//! Matching a target against the fleet. Each minion's verdict is kept until the data behind it changes.

use std::convert::Infallible;
use std::sync::Arc;

use parking_lot::Mutex;

use super::excerpts::Excerpt;
use super::index::{Minion, View};
use super::{Error, Needs, READ_STEPS, Selector, Target, excerpt};
use crate::model::pack::Verbatim;
use crate::model::target::{Kind, Subject};
use crate::model::{Arena, MinionId, PackedBuf, Value, budget};
use crate::store::minion_data::Part;
use crate::wire::crypto::sha256;

/// It decides what becomes of a minion whose data is missing or cannot be read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// Data that cannot be read is an error.
    Selection,
    /// A minion whose data cannot be read may match anything. One without data has no grain and no pillar key, as in
    /// Salt's `CkMinions._check_cache_minions`, and is in every subnet, as in `_check_ipcidr_minions`.
    Forecast,
}

/// Whether one target means each minion of one roster.
pub struct Verdicts {
    /// A verdict holds unless the minion's data has a version above this.
    clock: u64,
    /// In the roster's order.
    matches: Vec<Option<bool>>,
}

impl Selector {
    /// Whether [`select`](Self::select) would have this minion. It reads only that minion's files.
    pub fn includes(&self, id: &MinionId, target: Target<'_>) -> Result<bool, Error> {
        let needs = Needs::of(&self.nodegroups, target);
        let read = |part, words: &[&str]| -> Result<Excerpt, Error> {
            if words.is_empty() {
                return Ok(None);
            }
            self.check_is_kept(part)?;
            budget::spend(READ_STEPS);
            Ok(self.index.data.read_with(id, part, |whole| PackedBuf::of(Verbatim(&excerpt(whole, words))).into())?)
        };
        let data = [read(Part::Grains, &needs.grains)?, read(Part::Pillar, &needs.pillar)?];
        Ok(self.judge(&mut Arena::default(), id, &data, target)? && self.is_accepted(id)?)
    }

    /// One minion's data is unpacked at a time.
    pub(super) fn matching(
        &self,
        view: &View,
        target: Target<'_>,
        purpose: Purpose,
    ) -> Result<Vec<Arc<Minion>>, Error> {
        let needs = Needs::of(&self.nodegroups, target);
        let columns = [(Part::Grains, &needs.grains), (Part::Pillar, &needs.pillar)]
            .map(|(part, words)| (part, (!words.is_empty()).then(|| self.index.keys_named(part, words))));
        let (kind, text) = in_every_subnet(target);
        let without_grains = Target { kind, text: &text, ..target };
        let mut arena = Arena::default();
        // `None` if the minion may match anything.
        let mut verdict_on = |minion: &Minion| -> Result<Option<bool>, Error> {
            let [grains, pillar] = columns.each_ref().map(|(part, column)| match column {
                Some(column) => self.check_is_kept(*part).and_then(|()| Ok(column.of(minion)?)),
                None => Ok(None),
            });
            if purpose == Purpose::Selection {
                return self.judge(&mut arena, &minion.id, &[grains?, pillar?], target).map(Some);
            }
            let is_known = grains.is_ok() && pillar.is_ok();
            let target = if matches!(grains, Ok(None)) { without_grains } else { target };
            let data = [grains.unwrap_or_default(), pillar.unwrap_or_default()];
            let matches = self.budget.run(|| self.judge(&mut arena, &minion.id, &data, target));
            Ok(is_known.then_some(matches.map_err(Error::Costly)??))
        };
        let shared = self.verdicts_on(view, target, purpose);
        // Those who ask for the same target wait here for the first, and then find the work done.
        let verdicts = &mut *budget::aside(|| shared.lock());
        let mut selected = Vec::new();
        for (minion, verdict) in view.roster.minions.iter().zip(&mut verdicts.matches) {
            let mut needed = columns.iter().filter(|(_, column)| column.is_some());
            if verdict.is_none() || needed.any(|(part, _)| self.index.version(minion, *part) > verdicts.clock) {
                *verdict = verdict_on(minion)?;
            }
            if verdict.unwrap_or(true) {
                selected.push(minion.clone());
            }
        }
        verdicts.clock = verdicts.clock.max(view.clock);
        Ok(selected)
    }

    fn verdicts_on(&self, view: &View, target: Target<'_>, purpose: Purpose) -> Arc<Mutex<Verdicts>> {
        let key = sha256(format!("{} {purpose:?} {target:?}", view.roster.number).as_bytes());
        let count = view.roster.minions.len();
        let Ok(verdicts) = self.verdicts.lock().get_or_make(&key, || {
            let blank = Verdicts { clock: view.clock, matches: vec![None; count] };
            Ok::<_, Infallible>((Arc::new(Mutex::new(blank)), size_of::<Verdicts>() + count))
        });
        verdicts
    }

    /// `data` is the grains and the pillar.
    fn judge(&self, arena: &mut Arena, id: &MinionId, data: &[Excerpt; 2], target: Target<'_>) -> Result<bool, Error> {
        arena.reset();
        let arena = &*arena;
        let [grains, pillar] = data.each_ref().map(|excerpt| match excerpt {
            Some(packed) => budget::aside(|| packed.get().to_value(arena)),
            None => Value::None,
        });
        let subject = Subject { id: id.as_str(), grains, pillar, nodegroups: &self.nodegroups };
        Ok(budget::lend(|| subject.matches(target.kind, target.text, target.delimiter))?)
    }
}

/// The target with `*` in place of each subnet.
fn in_every_subnet(Target { kind, text, .. }: Target<'_>) -> (Kind, String) {
    match kind {
        Kind::Subnet => (Kind::Glob, "*".into()),
        Kind::Compound(_) => {
            let words = text.split_whitespace().map(|word| if word.starts_with("S@") { "*" } else { word });
            (kind, words.collect::<Vec<_>>().join(" "))
        }
        _ => (kind, text.into()),
    }
}
