//! A cache limited in bytes, which drops the entry unused for longest.

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

/// What an entry costs beside its key and value.
const OVERHEAD_BYTES: usize = 96;

pub struct Cache<V> {
    limit: usize,
    inner: Mutex<Inner<V>>,
}

struct Inner<V> {
    entries: LinkedHashMap<Box<[u8]>, (V, usize), foldhash::fast::RandomState>,
    usage: Usage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub bytes: usize,
    pub hits: u64,
    pub misses: u64,
    pub evictions: u64,
}

impl<V: Clone> Cache<V> {
    pub fn new(limit: usize) -> Self {
        Cache { limit, inner: Mutex::new(Inner { entries: LinkedHashMap::default(), usage: Usage::default() }) }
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
        *(if found.is_some() { &mut inner.usage.hits } else { &mut inner.usage.misses }) += 1;
        found
    }

    pub fn insert(&self, key: &[u8], value: V, bytes: usize) {
        let bytes = bytes + key.len() + OVERHEAD_BYTES;
        let inner = &mut *self.inner.lock();
        if let Some((_, replaced)) = inner.entries.remove(key) {
            inner.usage.bytes -= replaced;
        }
        if bytes > self.limit {
            return;
        }
        inner.entries.insert(key.into(), (value, bytes));
        inner.usage.bytes += bytes;
        while inner.usage.bytes > self.limit
            && let Some((_, (_, freed))) = inner.entries.pop_front()
        {
            inner.usage.bytes -= freed;
            inner.usage.evictions += 1;
        }
    }

    pub fn remove(&self, key: &[u8]) {
        let inner = &mut *self.inner.lock();
        inner.usage.bytes -= inner.entries.remove(key).map_or(0, |(_, bytes)| bytes);
    }

    pub fn clear(&self) {
        let inner = &mut *self.inner.lock();
        inner.entries = LinkedHashMap::default();
        inner.usage.bytes = 0;
    }

    #[cfg(test)]
    pub fn usage(&self) -> Usage {
        self.inner.lock().usage
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stays_within_its_limit_and_keeps_what_is_used() {
        let cache = Cache::new(1000);
        cache.insert(b"kept", 0, 100);
        for number in 0..100_u8 {
            cache.insert(&[number], number, 100);
            assert_eq!(cache.get(b"kept"), Some(0));
            assert!(cache.usage().bytes <= 1000);
        }
        assert_eq!((cache.get(&[0]), cache.get(&[99])), (None, Some(99)));
        cache.insert(b"huge", 1, 1000);
        assert_eq!((cache.get(b"huge"), cache.get(b"kept")), (None, Some(0)));
    }
}
