//! Which minions should answer a job. Each minion matches the target itself, so this is only a forecast.

use std::sync::Arc;

use super::Jobs;
use super::publish::{Error, Order};
use crate::config::Config;
use crate::model::target::{Kind, Subject};
use crate::model::{Arena, Fields, MinionId, Packed, Value, glob};
use crate::services::selection::{Needs, Selector, Target, excerpt};
use crate::store::minion_data::Part;

#[derive(Default)]
pub struct Forecast {
    pub minions: Vec<MinionId>,
    /// Names in a list target that have no accepted key.
    pub missing: Vec<String>,
}

impl Jobs {
    /// The minions that a `publish` request would be sent to.
    pub fn expected(&self, load: &Fields<'_>) -> Result<Vec<MinionId>, String> {
        let forecast = Order::read(load).and_then(|order| self.forecast(&order));
        forecast.map(|forecast| forecast.minions).map_err(|error| error.to_string())
    }

    pub(super) fn forecast(&self, order: &Order<'_>) -> Result<Forecast, Error> {
        let kind = Kind::named(order.target_type)?;
        let words: Option<Vec<_>> = order.target.items().map(Packed::str).collect();
        let words = words.filter(|_| order.target.is_array());
        let target = match (kind, order.target.str(), words) {
            (Kind::List, Some(text), _) => return Ok(self.forecast_list(text.split(',').collect())),
            (Kind::List, _, Some(names)) => return Ok(self.forecast_list(names)),
            // A reaction to each minion's start must not go through the whole fleet each time.
            (Kind::Glob, Some(id), _) if !glob::has_magic(id) => {
                return Ok(Forecast { missing: Vec::new(), ..self.forecast_list(vec![id]) });
            }
            (Kind::Compound(_), _, Some(words)) => words.join(" "),
            (_, Some(text), _) => text.to_owned(),
            _ => return Err(Error::Field("tgt")),
        };
        let target = Target { kind, text: &target, delimiter: order.delimiter() };
        let cached = |id: &MinionId, part, words: &[&str]| self.excerpts.of(id, part, words);
        Ok(Forecast { minions: candidates(&self.config, self.fleet.accepted(), target, cached)?, missing: Vec::new() })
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
}

/// The forecast without a daemon, from the keys and the cache on disk.
pub fn preview(config: &Config, kind: Kind, text: &str, delimiter: &str) -> Result<Vec<MinionId>, String> {
    let selector = Selector::new(config);
    let accepted = selector.accepted().map_err(|error| error.to_string())?;
    let cached = |id: &MinionId, part, words: &[&str]| Some(excerpt(&selector.cached(id, part).ok()??, words).into());
    candidates(config, accepted, Target { kind, text, delimiter }, cached).map_err(|error| error.to_string())
}

/// As in Salt, a minion of which nothing is cached may match anything.
fn candidates(
    config: &Config,
    accepted: impl IntoIterator<Item = MinionId>,
    target: Target<'_>,
    cached: impl Fn(&MinionId, Part, &[&str]) -> Option<Arc<[u8]>>,
) -> Result<Vec<MinionId>, Error> {
    let needs_data = match target.kind {
        Kind::Glob | Kind::Pcre | Kind::List => false,
        Kind::Compound(_) => target.text.split_whitespace().any(looks_at_data),
        _ => true,
    };
    let (needs, mut minions, mut arena) = (Needs::of(&config.nodegroups, target), Vec::new(), Arena::default());
    for id in accepted {
        let read = |part, words| {
            let packed = (needs_data && config.minion_data_cache).then(|| cached(&id, part, words))??;
            Some(Packed::parse(arena.slice(&packed)).ok()?.to_value(&arena))
        };
        let may_match = || {
            let grains = read(Part::Grains, &needs.grains);
            let pillar = if needs.pillar.is_empty() { Value::None } else { read(Part::Pillar, &needs.pillar).into() };
            let subject = Subject { id: id.as_str(), grains: grains.into(), pillar, nodegroups: &config.nodegroups };
            let matches = subject.matches(target.kind, target.text, target.delimiter);
            matches.map(|matches| matches || needs_data && grains.is_none())
        };
        if config.limits.render_budget().run(may_match).map_err(Error::Costly)?? {
            minions.push(id);
        }
        arena.reset();
    }
    Ok(minions)
}

fn looks_at_data(word: &str) -> bool {
    word.contains('@') && !word.starts_with("L@") && !word.starts_with("E@")
}
