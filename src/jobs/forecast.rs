//! Which minions should answer a job. Each minion matches the target itself, so this is only a forecast.
//!
//! In Salt 3007: `salt.utils.minions.CkMinions.check_minions`.

use std::sync::Arc;

use super::Jobs;
use super::publish::{Error, PublishRequest};
use crate::config::Config;
use crate::model::target::{Expanded, Kind, Nodegroups, Subject};
use crate::model::{Arena, Fields, MinionId, Packed, Value, glob};
use crate::store::minion_data::Part;
use crate::targeting::{Needs, Selector, Target, excerpt};

/// What the cache has of one minion's grains or pillar.
pub(super) enum Cached {
    /// A packed map of the keys that the target names.
    Excerpt(Arc<[u8]>),
    Nothing,
    /// The cache is off, or the file cannot be read. The minion may match anything.
    Unknown,
}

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
                let cached = |id: &MinionId, part, words: &[&str]| self.excerpts.of(id, part, words);
                let minions = candidates(&self.config, self.fleet.accepted(), target, order.delimiter(), cached)?;
                Ok(Forecast { minions, missing: self.forecast_list(target.listed()).missing })
            }
        }
    }

    fn forecast_list(&self, names: Vec<&str>) -> Forecast {
        let mut forecast = Forecast::default();
        let mut seen = foldhash::HashSet::default();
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
pub fn preview(config: &Config, target: &Expanded, delimiter: &str) -> Result<Vec<MinionId>, String> {
    let selector = Selector::new(config);
    let accepted = selector.accepted().map_err(|error| error.to_string())?;
    let cached = |id: &MinionId, part, words: &[&str]| match selector.cached(id, part) {
        Ok(Some(packed)) => Cached::Excerpt(excerpt(&packed, words).into()),
        Ok(None) => Cached::Nothing,
        Err(_) => Cached::Unknown,
    };
    candidates(config, accepted, target, delimiter, cached).map_err(|error| error.to_string())
}

/// A minion without cached data has no grain and no pillar key, as in Salt's `CkMinions._check_cache_minions`. It is
/// in every subnet, as in `_check_ipcidr_minions`.
fn candidates(
    config: &Config,
    accepted: impl IntoIterator<Item = MinionId>,
    target: &Expanded,
    delimiter: &str,
    cached: impl Fn(&MinionId, Part, &[&str]) -> Cached,
) -> Result<Vec<MinionId>, Error> {
    let nodegroups = &Nodegroups::new();
    let kind = target.kind();
    let text = target.expression();
    let needs = Needs::of(nodegroups, Target { kind, text, delimiter });
    let (kind_without_grains, text_without_grains) = in_every_subnet(kind, text);
    let mut arena = Arena::default();
    let mut minions = Vec::new();
    for id in accepted {
        let read = |part, words: &[&str]| match () {
            () if words.is_empty() => Cached::Nothing,
            () if config.minion_data_cache => cached(&id, part, words),
            () => Cached::Unknown,
        };
        let may_match = || {
            let grains = read(Part::Grains, &needs.grains);
            let pillar = read(Part::Pillar, &needs.pillar);
            let subject =
                Subject { id: id.as_str(), grains: grains.value(&arena), pillar: pillar.value(&arena), nodegroups };
            let matches = match grains {
                Cached::Nothing => subject.matches(kind_without_grains, &text_without_grains, delimiter),
                _ => subject.matches(kind, text, delimiter),
            };
            matches.map(|matches| matches || matches!((&grains, &pillar), (Cached::Unknown, _) | (_, Cached::Unknown)))
        };
        if config.limits.render_budget().run(may_match).map_err(Error::Costly)?? {
            minions.push(id);
        }
        arena.reset();
    }
    Ok(minions)
}

/// The target with `*` in place of each subnet.
fn in_every_subnet(kind: Kind, text: &str) -> (Kind, String) {
    match kind {
        Kind::Subnet => (Kind::Glob, "*".into()),
        Kind::Compound(_) => {
            let words = text.split_whitespace().map(|word| if word.starts_with("S@") { "*" } else { word });
            (kind, words.collect::<Vec<_>>().join(" "))
        }
        _ => (kind, text.into()),
    }
}

impl Cached {
    fn value<'a>(&self, arena: &'a Arena) -> Value<'a> {
        match self {
            Cached::Excerpt(packed) => {
                Packed::parse(arena.slice(packed)).map_or(Value::None, |map| map.to_value(arena))
            }
            Cached::Nothing | Cached::Unknown => Value::None,
        }
    }
}
