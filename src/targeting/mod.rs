//! Which accepted minions a target means, judged by their cached grains and pillar.

use std::collections::BTreeSet;

use crate::config::Config;
use crate::model::lookup::Pattern;
use crate::model::pack::map_header;
use crate::model::target::{self, Kind, Nodegroups, Subject};
use crate::model::{Arena, MinionId, Packed, Value, budget, wrong_type};
use crate::store::keys::{KeyStore, Status};
use crate::store::minion_data::{Layout, MinionData, Part};

/// Matches targets against the keys and the cache on disk.
pub struct Selector<'c> {
    config: &'c Config,
    keys: KeyStore,
    data: MinionData,
}

/// An expression, with its type and the delimiter of its keys.
#[derive(Clone, Copy)]
pub struct Target<'t> {
    pub kind: Kind,
    pub text: &'t str,
    pub delimiter: &'t str,
}

/// Why no minions could be selected.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Target(#[from] target::Error),
    #[error(transparent)]
    Store(#[from] crate::store::Error),
    #[error("it needs the minions' cached data, and minion_data_cache is off")]
    NoCache,
}

/// The words of a target that look at grains, and those that look at pillar.
#[derive(Default)]
pub struct Needs<'t> {
    pub grains: Vec<&'t str>,
    pub pillar: Vec<&'t str>,
}

impl<'c> Selector<'c> {
    pub fn new(config: &'c Config) -> Self {
        // The layout matters only for writing.
        let data = MinionData::new(&config.cachedir, Layout::PerMinion);
        Selector { config, keys: KeyStore::new(&config.pki_dir), data }
    }

    /// In Salt's order, which ignores case.
    pub fn accepted(&self) -> Result<Vec<MinionId>, Error> {
        let mut ids = self.keys.list(Status::Accepted)?;
        budget::spend(10 * ids.len());
        ids.sort_by_cached_key(|id| (id.as_str().to_lowercase(), id.clone()));
        Ok(ids)
    }

    pub fn is_accepted(&self, id: &MinionId) -> Result<bool, Error> {
        budget::spend(100);
        Ok(self.keys.read(Status::Accepted, id)?.is_some())
    }

    /// In the order of [`accepted`](Self::accepted), or for a list in its own. One minion's data is held at a time.
    pub fn select(&self, target: Target<'_>) -> Result<Vec<MinionId>, Error> {
        let accepted = self.accepted()?;
        if target.kind == Kind::List {
            let mut unnamed = BTreeSet::from_iter(accepted);
            return Ok(target.text.split(',').filter_map(|name| unnamed.take(name)).collect());
        }
        let needs = Needs::of(&self.config.nodegroups, target);
        let mut arena = Arena::default();
        let mut selected = Vec::new();
        for id in accepted {
            if self.judge(&mut arena, &id, target, &needs)? {
                selected.push(id);
            }
        }
        Ok(selected)
    }

    /// Whether [`select`](Self::select) would have this minion.
    pub fn includes(&self, id: &MinionId, target: Target<'_>) -> Result<bool, Error> {
        Ok(self.judge(&mut Arena::default(), id, target, &Needs::of(&self.config.nodegroups, target))?
            && self.is_accepted(id)?)
    }

    /// One well-formed packed value.
    pub fn cached(&self, id: &MinionId, part: Part) -> Result<Option<Vec<u8>>, Error> {
        if !(self.config.minion_data_cache || matches!(part, Part::Mine) && self.config.keeps_mine) {
            return Err(Error::NoCache);
        }
        let packed = self.data.read(id, part)?;
        budget::spend(500 + packed.as_ref().map_or(0, Vec::len) / 64);
        Ok(packed)
    }

    fn judge(&self, arena: &mut Arena, id: &MinionId, target: Target<'_>, needs: &Needs<'_>) -> Result<bool, Error> {
        let read = |part, words: &[&str]| if words.is_empty() { Ok(None) } else { self.cached(id, part) };
        let grains = read(Part::Grains, &needs.grains)?;
        let pillar = read(Part::Pillar, &needs.pillar)?;
        arena.reset();
        budget::lend(|| {
            let grains = named_in(arena, grains.as_deref(), &needs.grains);
            let pillar = named_in(arena, pillar.as_deref(), &needs.pillar);
            let subject = Subject { id: id.as_str(), grains, pillar, nodegroups: &self.config.nodegroups };
            Ok(subject.matches(target.kind, target.text, target.delimiter)?)
        })
    }
}

impl<'t> Needs<'t> {
    pub fn of(nodegroups: &'t Nodegroups, target: Target<'t>) -> Self {
        let mut needs = Needs::default();
        let mut groups = BTreeSet::new();
        let group = |name: &str| nodegroups.get(name).into_iter().flatten().map(String::as_str);
        let mut words = Vec::new();
        match target.kind {
            Kind::Glob | Kind::Pcre | Kind::List => {}
            Kind::Grain(_) => needs.grains.push(first_key(target.text, target.delimiter)),
            Kind::Pillar(_) => needs.pillar.push(first_key(target.text, target.delimiter)),
            Kind::Subnet => needs.grains.extend(["ipv4", "ipv6"]),
            Kind::Nodegroup => words.extend(group(target.text)),
            Kind::Compound(_) => words.extend(target.text.split_whitespace()),
        }
        while let Some(word) = words.pop() {
            let Some((prefix, rest)) = word.split_once('@') else { continue };
            match prefix.as_bytes() {
                b"G" | b"P" if !rest.starts_with('@') => needs.grains.push(first_key(rest, ":")),
                b"I" | b"J" if !rest.starts_with('@') => needs.pillar.push(first_key(rest, ":")),
                [b'G' | b'P', ..] => needs.grains.push(rest),
                [b'I' | b'J', ..] => needs.pillar.push(rest),
                b"S" => needs.grains.extend(["ipv4", "ipv6"]),
                b"N" if groups.insert(rest) => words.extend(group(rest)),
                _ => {}
            }
        }
        needs
    }
}

/// All that decides which top-level key an expression reads, so that `roles:web` and `roles:db` share their excerpts.
fn first_key<'t>(expression: &'t str, delimiter: &str) -> &'t str {
    expression.split_once(delimiter).filter(|_| delimiter.len() == 1).map_or(expression, |(key, _)| key)
}

/// For a minion's targets: with wildcards it could guess another's pillar.
pub fn exact(kind: Kind) -> Kind {
    match kind {
        Kind::Pillar(_) => Kind::Pillar(Pattern::Exact),
        Kind::Compound(_) => Kind::Compound(Pattern::Exact),
        other => other,
    }
}

/// A packed map of only the top-level keys that the words could mean, which is a small part of most grains.
pub fn excerpt(packed: &[u8], words: &[&str]) -> Vec<u8> {
    // In `G@@*@x` the delimiter is itself an `@`.
    let is_named =
        |key: &str| words.iter().any(|word| word.trim_start_matches('@').starts_with('*') || word.contains(key));
    let entries = Packed::parse(packed).into_iter().flat_map(Packed::entries);
    let named: Vec<_> = entries.filter(|(key, _)| key.str().is_none_or(is_named)).collect();
    let mut out = Vec::new();
    map_header(&mut out, named.len());
    for part in named.iter().flat_map(|(key, value)| [key, value]) {
        out.extend_from_slice(part.raw());
    }
    out
}

fn named_in<'a>(arena: &'a Arena, packed: Option<&[u8]>, words: &[&str]) -> Value<'a> {
    let named = arena.slice(&excerpt(packed.unwrap_or_default(), words));
    Packed::parse(named).unwrap_or(Packed::EMPTY_MAP).to_value(arena)
}

/// A target that is given as a list, in the form that it has as text.
pub fn target_text(kind: Kind, target: Value<'_>) -> Result<String, String> {
    let joined =
        |items: Vec<Value<'_>>, separator| items.iter().map(Value::to_string).collect::<Vec<_>>().join(separator);
    match (target.as_str(), target.as_items(), kind) {
        (Some(text), ..) => Ok(text.to_owned()),
        (_, Some(ids), Kind::List) => Ok(joined(ids, ",")),
        (_, Some(words), Kind::Compound(_)) if !words.iter().any(|word| word.to_string().contains(' ')) => {
            Ok(joined(words, " "))
        }
        _ => Err(wrong_type("tgt", "text", target)),
    }
}
