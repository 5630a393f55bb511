//! Which minions should answer a job. Each minion matches the target itself, so this is only a forecast.
//!
//! In Salt 3007: `salt.utils.minions.CkMinions.check_minions`.

use super::Jobs;
use super::publish::{Error, PublishRequest};
use crate::config::Config;
use crate::model::target::{Expanded, Kind};
use crate::model::{Fields, MinionId, glob};
use crate::targeting::{self, Selector, Target};

/// The minions that a target should reach, and the ids that it names and that have no key.
#[derive(Default)]
pub struct Forecast {
    pub minions: Vec<MinionId>,
    /// Names in a list, or in the `L@` of a compound target, that have no accepted key.
    pub missing: Vec<String>,
}

impl Jobs {
    /// The minions that a `publish` request would be sent to.
    pub fn expected(&self, load: &Fields<'_>) -> Result<Vec<MinionId>, String> {
        let forecast = PublishRequest::read(load, &self.config).and_then(|order| self.forecast(&order));
        forecast.map(|forecast| forecast.minions).map_err(|error| error.to_string())
    }

    pub(super) fn forecast(&self, order: &PublishRequest<'_>) -> Result<Forecast, Error> {
        let target = &order.target;
        match target.kind() {
            Kind::List => Ok(self.forecast_list(target.listed())),
            // A reaction to each minion's start must not go through the whole fleet each time.
            Kind::Glob if !glob::has_magic(target.expression()) => {
                Ok(Forecast { missing: Vec::new(), ..self.forecast_list(vec![target.expression()]) })
            }
            _ => {
                let mut minions = candidates(&self.selector, target, order.delimiter())?;
                minions.retain(|id| self.has_key_file(id));
                minions.sort();
                Ok(Forecast { minions, missing: self.forecast_list(target.listed()).missing })
            }
        }
    }

    /// As in Salt, a minion whose accepted key is damaged is expected too, and so is reported as silent.
    fn has_key_file(&self, id: &MinionId) -> bool {
        self.fleet.is_accepted(id.as_str()) || self.selector.is_accepted(id).unwrap_or(false)
    }

    fn forecast_list(&self, names: Vec<&str>) -> Forecast {
        let mut forecast = Forecast::default();
        let mut seen = foldhash::HashSet::default();
        for name in names.into_iter().filter(|name| !name.is_empty() && seen.insert(*name)) {
            match MinionId::new(name) {
                Ok(id) if self.has_key_file(&id) => forecast.minions.push(id),
                _ => forecast.missing.push(name.to_owned()),
            }
        }
        forecast
    }
}

/// The forecast without a daemon, from the keys and the cache on disk.
pub fn preview(config: &Config, target: &Expanded, delimiter: &str) -> Result<Vec<MinionId>, String> {
    candidates(&Selector::new(config), target, delimiter).map_err(|error| error.to_string())
}

/// In Salt's order, which ignores case.
pub fn candidates(selector: &Selector, target: &Expanded, delimiter: &str) -> Result<Vec<MinionId>, Error> {
    selector.forecast(Target { kind: target.kind(), text: target.expression(), delimiter }).map_err(|error| match error
    {
        targeting::Error::Target(error) => Error::Target(error),
        targeting::Error::Costly(abort) => Error::Costly(abort),
        targeting::Error::Store(error) => Error::Store(error),
        targeting::Error::NoCache | targeting::Error::PillarNotExported | targeting::Error::MineNotExported => {
            unreachable!("without the cache, a minion may match anything")
        }
    })
}
