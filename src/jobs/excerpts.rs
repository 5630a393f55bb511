//! The parts of minions' cached data that targets have looked at, so that the next match reads no file.

use std::sync::Arc;

use super::forecast::Cached;
use crate::model::MinionId;
use crate::source::Stamp;
use crate::store::minion_data::{MinionData, Part};
use crate::targeting::excerpt;
use crate::util::cache::Cache;

/// A cache of the grains and pillar keys that targets have named, for each minion.
pub struct Excerpts {
    data: Arc<MinionData>,
    /// Each with the stamp of its file, which other programs may change.
    known: Cache<(Stamp, Arc<[u8]>)>,
}

impl Excerpts {
    pub fn new(data: Arc<MinionData>, limit_bytes: usize) -> Self {
        Excerpts { data, known: Cache::new("target", limit_bytes) }
    }

    /// What `words` could mean.
    pub(super) fn of(&self, id: &MinionId, part: Part, words: &[&str]) -> Cached {
        let read = || match self.data.read(id, part) {
            Ok(Some(packed)) => Cached::Excerpt(excerpt(&packed, words).into()),
            Ok(None) => Cached::Nothing,
            Err(_) => Cached::Unknown,
        };
        let Some(file) = self.data.metadata(id, part) else { return read() };
        let stamp = Stamp::of(&file);
        let mut key = vec![part as u8];
        for text in [id.as_str()].iter().chain(words) {
            key.extend_from_slice(text.as_bytes());
            key.push(0xff);
        }
        if let Some((_, known)) = self.known.get(&key).filter(|(then, _)| *then == stamp) {
            return Cached::Excerpt(known);
        }
        let is_settled = Stamp::is_settled(&file);
        let found = read();
        if is_settled && let Cached::Excerpt(found) = &found {
            self.known.insert(&key, (stamp, found.clone()), size_of::<Stamp>() + found.len());
        }
        found
    }
}
