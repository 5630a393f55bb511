//! A cache limited in bytes, which drops the entry unused for longest.

use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use prometheus::{IntCounter, IntGauge};

use super::metrics::{CACHE_BYTES, CACHE_EVICTIONS, CACHE_HITS, CACHE_LIMIT, CACHE_MISSES};

/// What an entry costs beside its key and value.
const OVERHEAD_BYTES: usize = 96;

/// Values by keys of bytes. It counts its hits, misses and evictions for the metrics.
pub struct Cache<V> {
    limit: usize,
    inner: Mutex<Inner<V>>,
    hits: IntCounter,
    misses: IntCounter,
    evictions: IntCounter,
}

struct Inner<V> {
    entries: LinkedHashMap<Box<[u8]>, (V, usize), foldhash::fast::RandomState>,
    size: Size,
}

/// One cache's bytes. During a reload, two caches add to the same gauge.
struct Size {
    bytes: usize,
    gauge: IntGauge,
}

impl<V: Clone> Cache<V> {
    /// `name` labels its metrics.
    pub fn new(name: &'static str, limit: usize) -> Self {
        CACHE_LIMIT.of(&[name]).set(limit as i64);
        let [hits, misses, evictions] = [&CACHE_HITS, &CACHE_MISSES, &CACHE_EVICTIONS].map(|metric| metric.of(&[name]));
        let size = Size { bytes: 0, gauge: CACHE_BYTES.of(&[name]) };
        Cache { limit, inner: Mutex::new(Inner { entries: LinkedHashMap::default(), size }), hits, misses, evictions }
    }

    /// `make` gives the value and its size. It runs without the lock, and its failures are not kept.
    pub fn get_or_make<E>(&self, key: &[u8], make: impl FnOnce() -> Result<(V, usize), E>) -> Result<V, E> {
        if let Some(value) = self.get(key) {
            return Ok(value);
        }
        let (value, bytes) = make()?;
        self.insert(key, value.clone(), bytes);
        Ok(value)
    }

    pub fn get(&self, key: &[u8]) -> Option<V> {
        let inner = &mut *self.inner.lock();
        let found = inner.entries.to_back(key).map(|(value, _)| value.clone());
        if found.is_some() { &self.hits } else { &self.misses }.inc();
        found
    }

    pub fn insert(&self, key: &[u8], value: V, bytes: usize) {
        let bytes = bytes + key.len() + OVERHEAD_BYTES;
        let inner = &mut *self.inner.lock();
        if let Some((_, replaced)) = inner.entries.remove(key) {
            inner.size.shrink(replaced);
        }
        if bytes > self.limit {
            return;
        }
        inner.entries.insert(key.into(), (value, bytes));
        inner.size.grow(bytes);
        while inner.size.bytes > self.limit
            && let Some((_, (_, freed))) = inner.entries.pop_front()
        {
            inner.size.shrink(freed);
            self.evictions.inc();
        }
    }

    pub fn remove(&self, key: &[u8]) {
        let inner = &mut *self.inner.lock();
        inner.size.shrink(inner.entries.remove(key).map_or(0, |(_, bytes)| bytes));
    }

    pub fn clear(&self) {
        let inner = &mut *self.inner.lock();
        inner.entries = LinkedHashMap::default();
        inner.size.shrink(inner.size.bytes);
    }
}

impl Size {
    fn grow(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.gauge.add(bytes as i64);
    }

    fn shrink(&mut self, bytes: usize) {
        self.bytes -= bytes;
        self.gauge.sub(bytes as i64);
    }
}

impl Drop for Size {
    fn drop(&mut self) {
        self.shrink(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stays_within_its_limit_and_keeps_what_is_used() {
        let cache = Cache::new("under_test", 1000);
        cache.insert(b"kept", 0, 100);
        for number in 0..100_u8 {
            cache.insert(&[number], number, 100);
            assert_eq!(cache.get(b"kept"), Some(0));
            assert!((1..=1000).contains(&CACHE_BYTES.of(&["under_test"]).get()));
        }
        assert_eq!((cache.get(&[0]), cache.get(&[99])), (None, Some(99)));
        cache.insert(b"huge", 1, 1000);
        assert_eq!((cache.get(b"huge"), cache.get(b"kept")), (None, Some(0)));
        drop(cache);
        assert_eq!(CACHE_BYTES.of(&["under_test"]).get(), 0);
    }
}
