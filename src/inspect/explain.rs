//! How one minion's pillar came about, and who set one of its keys.

use super::Inspector;
use crate::model::merge::Strategy;
use crate::model::text::suggestion;
use crate::model::{Arena, Flavor, Value, lookup};
use crate::render::gpg;
use crate::sls::trace::Setting;
use crate::sls::{Rendered, place_of};
use crate::store::pillar_errors::Place;

/// One key's value in the pillar, and each place that had a say in it.
pub struct Key<'a> {
    /// `None` if the pillar has no such key.
    pub value: Option<Value<'a>>,
    /// For a missing key, a near spelling as a sentence's end.
    pub near: String,
    /// The latest first.
    pub settings: Vec<Origin<'a>>,
}

/// One place that set or removed a key.
pub struct Origin<'a> {
    pub effect: Effect,
    pub place: Place,
    pub value: Value<'a>,
}

/// What one place did to the key's final value.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    /// The value, or with others a part of it.
    Sets,
    Overridden,
    /// It replaces a mapping above the key with something that lacks the key.
    Removes,
}

impl Inspector {
    /// `rendered` must be traced. `key` is `a:b:c`.
    pub fn explain_key<'a>(&self, arena: &'a Arena, rendered: &Rendered<'a>, key: &str) -> Key<'a> {
        let parts: Vec<_> = key.split(':').collect();
        let shown = |value| match self.show_secrets {
            true if self.evaluator.gpg_home.has_stand_ins() => gpg::value_without_ciphertext(arena, value),
            true => value,
            false => rendered.secrets.mask_value(arena, value),
        };
        let strategy = self.evaluator.config.pillar.strategy;
        let mut origins: Vec<Origin<'a>> = Vec::new();
        for Setting { spot, value, depth } in
            rendered.trace.layers.iter().filter_map(|layer| layer.setting(arena, &parts))
        {
            let place = place_of(spot);
            let reaches_key = depth == parts.len();
            // An include that is merged twice says the same twice.
            origins.retain(|origin| origin.place != place || origin.value != value);
            let last = origins.iter().rfind(|origin| origin.effect == Effect::Sets).map(|origin| origin.value);
            let joins = match reaches_key {
                true => last.is_none_or(|last| joins(strategy, last, value)),
                false => last.is_none() || joins(strategy, value, value),
            };
            if !joins {
                for origin in origins.iter_mut() {
                    origin.effect = Effect::Overridden;
                }
            }
            if reaches_key || !joins {
                origins.push(Origin { effect: if reaches_key { Effect::Sets } else { Effect::Removes }, place, value });
            }
        }
        let pillar = rendered.pillar(arena);
        let value = lookup::traverse(pillar, key, ":");
        Key {
            value: value.map(shown),
            near: if value.is_none() { near_key(shown(pillar), &parts) } else { String::new() },
            settings: origins.into_iter().rev().map(|origin| Origin { value: shown(origin.value), ..origin }).collect(),
        }
    }
}

/// Whether merging `new` over `old` keeps what `old` has.
fn joins(strategy: Strategy, old: Value<'_>, new: Value<'_>) -> bool {
    match (strategy, old, new) {
        (Strategy::Recurse { .. }, Value::Dict(_), Value::Dict(_)) => true,
        (Strategy::Recurse { merge_lists }, Value::List(_), Value::List(_)) => merge_lists,
        (Strategy::Aggregate, Value::Dict(old), Value::Dict(new)) => {
            [old.flavor.get(), new.flavor.get()] == [Flavor::Aggregate; 2]
        }
        (Strategy::Aggregate, Value::List(old), Value::List(new)) => {
            [old.flavor.get(), new.flavor.get()] == [Flavor::Aggregate; 2]
        }
        _ => false,
    }
}

fn near_key(mut value: Value<'_>, parts: &[&str]) -> String {
    for part in parts {
        match lookup::step(value, part) {
            Some(inner) => value = inner,
            None => {
                return suggestion(
                    part,
                    value.as_dict().iter().flat_map(|dict| dict.keys()).map(|key| key.to_string()),
                );
            }
        }
    }
    String::new()
}
