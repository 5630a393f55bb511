//! Keeps the data of YAML texts that come again and again, such as a long list of users that every minion gets.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::RandomState;
use parking_lot::Mutex;

use super::load::{Dialect, Error, load, load_fully};
use super::quick;
use crate::model::folded::{Folded, fold};
use crate::model::{Arena, Value, budget};
use crate::util::cache::Cache;

/// A shorter text that a template has made is not worth keeping.
const LONG_BYTES: usize = 4096;
const SIGHTINGS: usize = 256;

/// Folded data by its text.
pub struct Documents {
    cache: Cache<Arc<Vec<u8>>>,
    hasher: RandomState,
    /// The hashes of some texts that templates have made lately, each with that of whom it was for.
    sightings: Mutex<Vec<(u64, u64)>>,
}

/// Where a text is from, which tells whether it is likely to come again.
#[derive(Clone, Copy)]
pub enum Provenance<'p> {
    /// A file, as its author wrote it.
    Written,
    /// A template has made it for this minion. It is kept once a second minion gets the same.
    MadeFor(&'p str),
}

impl Documents {
    pub fn new(limit_bytes: usize) -> Self {
        Documents {
            cache: Cache::new("yaml", limit_bytes),
            hasher: RandomState::default(),
            sightings: Mutex::default(),
        }
    }

    /// Gives what [`load`] does. `text` must hold no secret.
    pub fn load<'a>(
        &self,
        arena: &'a Arena,
        text: &str,
        dialect: Dialect,
        provenance: Provenance<'_>,
    ) -> Result<Value<'a>, Error> {
        let is_trifle = matches!(provenance, Provenance::MadeFor(_)) && text.len() < LONG_BYTES;
        if is_trifle || dialect == Dialect::Extended {
            return load(arena, text, dialect);
        }
        // The other two dialects differ only in this.
        let flavor = dialect.flavor();
        let unfold = |bytes: Arc<Vec<u8>>| {
            budget::take(bytes.len());
            Folded { bytes: arena.hold(bytes).as_slice(), flavor }.to_value(arena)
        };
        let keep = |mut bytes: Vec<u8>| {
            bytes.shrink_to_fit();
            let bytes = Arc::new(bytes);
            self.cache.insert(text.as_bytes(), bytes.clone(), bytes.len());
            bytes
        };
        budget::scan(text.len());
        if let Some(bytes) = self.cache.get(text.as_bytes()) {
            return Ok(unfold(bytes));
        }
        if matches!(provenance, Provenance::MadeFor(minion) if !self.was_made_for_another(text, minion)) {
            return load(arena, text, dialect);
        }
        if let Ok(Some(bytes)) = budget::catch(|| quick::fold(arena, text)) {
            return Ok(unfold(keep(bytes)));
        }
        let value = load_fully(arena, text, dialect, None)?;
        match budget::catch(|| fold(value, flavor)) {
            Ok(Some(bytes)) => Ok(unfold(keep(bytes))),
            _ => Ok(value),
        }
    }

    fn was_made_for_another(&self, text: &str, minion: &str) -> bool {
        let sighting = (self.hasher.hash_one(text), self.hasher.hash_one(minion));
        let mut sightings = self.sightings.lock();
        sightings.resize(SIGHTINGS, (0, 0));
        let earlier = std::mem::replace(&mut sightings[sighting.0 as usize % SIGHTINGS], sighting);
        earlier.0 == sighting.0 && earlier.1 != sighting.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kept_text_loads_as_it_did_and_aliases_stay_one_object() {
        let documents = Documents::new(1 << 20);
        let texts = ["a: [1, {b: 2.5}]", "a: >\n  folded\n", "a: &x [1]\nb: *x", "a: 99999999999999999999", ""];
        for (text, is_kept) in texts.into_iter().zip([true, true, false, false, true]) {
            for dialect in [Dialect::Plain, Dialect::Renderer, Dialect::Plain] {
                let arena = Arena::default();
                let loaded = documents.load(&arena, text, dialect, Provenance::Written).unwrap();
                assert_eq!(format!("{loaded:?}"), format!("{:?}", load_fully(&arena, text, dialect, None).unwrap()));
            }
            assert_eq!(documents.cache.get(text.as_bytes()).is_some(), is_kept, "{text}");
        }
    }

    #[test]
    fn what_a_template_makes_is_kept_only_if_minions_share_it() {
        let documents = Documents::new(1 << 20);
        let text = "- item\n".repeat(LONG_BYTES);
        let kept = ["web", "web", "db"].map(|minion| {
            documents.load(&Arena::default(), &text, Dialect::Renderer, Provenance::MadeFor(minion)).unwrap();
            documents.cache.get(text.as_bytes()).is_some()
        });
        assert_eq!(kept, [false, false, true]);
    }
}
