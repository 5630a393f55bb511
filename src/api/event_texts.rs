//! The JSON of the latest long events, so that streams which keep pace with each other share one copy of it.

use std::sync::Arc;

use bytes::Bytes;
use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::reply::Outcome;

/// The events whose texts are kept may take this much together.
const KEPT_BYTES: usize = 4 << 20;

/// By the events' numbers in the backlog, each with the event's size.
pub struct EventTexts(Mutex<LruCache<u64, (Text, usize)>>);

type Text = Arc<OnceCell<Bytes>>;

impl EventTexts {
    pub fn new() -> Self {
        EventTexts(LruCache::new_unbounded().into())
    }

    /// Of those that ask at the same time, one runs `write` and the others wait for it.
    pub async fn get(&self, number: u64, bytes: usize, write: impl Future<Output = Outcome<Bytes>>) -> Outcome<Bytes> {
        self.place_for(number, bytes).get_or_try_init(|| write).await.cloned()
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    fn place_for(&self, number: u64, bytes: usize) -> Text {
        let mut texts = self.0.lock();
        if let Some((text, _)) = texts.get(&number) {
            return text.clone();
        }
        while !texts.is_empty() && texts.iter().map(|(_, (_, bytes))| bytes).sum::<usize>() + bytes > KEPT_BYTES {
            texts.remove_lru();
        }
        let text = Text::default();
        texts.insert(number, (text.clone(), bytes));
        text
    }
}
