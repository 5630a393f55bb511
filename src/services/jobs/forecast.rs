//! Which minions should answer a job. Each minion matches the target itself, so this is only a forecast.

use super::Jobs;
use super::publish::{Error, Order};
use crate::model::target::{Kind, Subject};
use crate::model::{Arena, MinionId, Packed, Value};
use crate::store::minion_data::Part;

#[derive(Default)]
pub struct Forecast {
    pub minions: Vec<MinionId>,
    /// Names in a list target that have no accepted key.
    pub missing: Vec<String>,
}

impl Jobs {
    pub(super) fn forecast(&self, order: &Order<'_>) -> Result<Forecast, Error> {
        let kind = Kind::named(order.target_type)?;
        let words: Option<Vec<_>> = order.target.items().map(Packed::str).collect();
        let words = words.filter(|_| order.target.is_array());
        let target = match (kind, order.target.str(), words) {
            (Kind::List, Some(text), _) => return Ok(self.forecast_list(text.split(',').collect())),
            (Kind::List, _, Some(names)) => return Ok(self.forecast_list(names)),
            (Kind::Compound(_), _, Some(words)) => words.join(" "),
            (_, Some(text), _) => text.to_owned(),
            _ => return Err(Error::Field("tgt")),
        };
        let (mut forecast, mut arena) = (Forecast::default(), Arena::default());
        for id in self.fleet.accepted() {
            let matches = || self.may_match(&arena, &id, kind, &target, order.delimiter());
            if self.config.limits.render_budget().run(matches).map_err(Error::Costly)?? {
                forecast.minions.push(id);
            }
            arena.reset();
        }
        Ok(forecast)
    }

    fn forecast_list(&self, names: Vec<&str>) -> Forecast {
        let (mut forecast, mut seen) = (Forecast::default(), foldhash::HashSet::default());
        for name in names.into_iter().filter(|name| !name.is_empty() && seen.insert(*name)) {
            match MinionId::new(name) {
                Ok(id) if self.fleet.is_accepted(name) => forecast.minions.push(id),
                _ => forecast.missing.push(name.to_owned()),
            }
        }
        forecast
    }

    /// As in Salt, a minion of which nothing is cached may match anything.
    fn may_match(
        &self,
        arena: &Arena,
        id: &MinionId,
        kind: Kind,
        target: &str,
        delimiter: &str,
    ) -> Result<bool, Error> {
        let needs_data = match kind {
            Kind::Glob | Kind::Pcre | Kind::List => false,
            Kind::Compound(_) => target.contains('@'),
            _ => true,
        };
        let cached = |part| {
            let is_wanted = needs_data && self.config.minion_data_cache;
            let packed = is_wanted.then(|| self.minion_data.read(id, part).ok().flatten())??;
            Some(Packed::parse(arena.slice(&packed)).ok()?.to_value(arena))
        };
        let (grains, pillar) = (cached(Part::Grains), cached(Part::Pillar).unwrap_or(Value::None));
        let nodegroups = &self.config.nodegroups;
        let subject = Subject { id: id.as_str(), grains: grains.into(), pillar, nodegroups };
        Ok(subject.matches(kind, target, delimiter)? || needs_data && grains.is_none())
    }
}
