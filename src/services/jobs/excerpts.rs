//! The parts of minions' cached data that targets have looked at, so that the next match reads no file.

use std::sync::Arc;

use crate::model::MinionId;
use crate::model::cache::Cache;
use crate::services::selection::excerpt;
use crate::source::Stamp;
use crate::store::minion_data::{MinionData, Part};

pub struct Excerpts {
    data: Arc<MinionData>,
    /// Each with the stamp of its file, which other programs may change.
    known: Cache<(Stamp, Arc<[u8]>)>,
}

impl Excerpts {
    pub fn new(data: Arc<MinionData>, limit_bytes: usize) -> Self {
        Excerpts { data, known: Cache::new("target", limit_bytes) }
    }

    /// A packed map of what `words` could mean. `None` if nothing readable is cached of the minion.
    pub fn of(&self, id: &MinionId, part: Part, words: &[&str]) -> Option<Arc<[u8]>> {
        let file = self.data.metadata(id, part)?;
        let stamp = Stamp::of(&file);
        let mut key = vec![part as u8];
        for text in [id.as_str()].iter().chain(words) {
            key.extend_from_slice(text.as_bytes());
            key.push(0xff);
        }
        if let Some((_, known)) = self.known.get(&key).filter(|(then, _)| *then == stamp) {
            return Some(known);
        }
        let is_settled = Stamp::is_settled(&file);
        let found: Arc<[u8]> = excerpt(&self.data.read(id, part).ok()??, words).into();
        if is_settled {
            self.known.insert(&key, (stamp, found.clone()), size_of::<Stamp>() + found.len());
        }
        Some(found)
    }
}
