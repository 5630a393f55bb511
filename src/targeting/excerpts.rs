//! What has been cut from minions' files, kept within a limit.
//!
//! Each question goes through the whole fleet, so dropping the entry unused for longest would drop the very one that
//! is needed next. Instead the excerpts of one question form a *column*, which keeps what it has and takes no more
//! when there is no room. A column gets room only from those that are idle, or larger than itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashlink::LinkedHashMap;
use parking_lot::RwLock;
use prometheus::{IntCounter, IntGauge};

use crate::model::PackedBuf;
use crate::util::metrics::{CACHE_BYTES, CACHE_EVICTIONS, CACHE_HITS, CACHE_LIMIT, CACHE_MISSES};

const NAME: &str = "target";
/// What an entry costs beside its bytes.
const OVERHEAD_BYTES: usize = 112;
const MAX_COLUMNS: usize = 1024;
const IDLE_AFTER: Duration = Duration::from_secs(600);

/// A digest of the question.
pub type ColumnKey = [u8; 32];
/// Stands for a minion, and is quicker to look up than its id.
pub type MinionNumber = u64;
/// `None` if the minion has no such data.
pub type Excerpt = Option<Arc<PackedBuf>>;

/// See the module's description.
pub struct Excerpts {
    limit: usize,
    table: RwLock<Table>,
    hits: IntCounter,
    misses: IntCounter,
}

struct Table {
    /// The one unused for longest comes first.
    columns: LinkedHashMap<ColumnKey, Cells, foldhash::fast::RandomState>,
    bytes: usize,
    gauge: IntGauge,
    evictions: IntCounter,
}

struct Cells {
    /// Each with the version of the file that it was cut from.
    by_minion: foldhash::HashMap<MinionNumber, (u64, Excerpt)>,
    bytes: usize,
    last_use: Instant,
}

impl Excerpts {
    pub fn new(limit: usize) -> Self {
        CACHE_LIMIT.of(&[NAME]).set(limit as i64);
        let [hits, misses, evictions] = [&CACHE_HITS, &CACHE_MISSES, &CACHE_EVICTIONS].map(|metric| metric.of(&[NAME]));
        let table = Table { columns: LinkedHashMap::default(), bytes: 0, gauge: CACHE_BYTES.of(&[NAME]), evictions };
        Excerpts { limit, table: table.into(), hits, misses }
    }

    /// Makes the column, or notes that it is in use.
    pub fn open(&self, key: &ColumnKey) {
        let table = &mut *self.table.write();
        if let Some(cells) = table.columns.to_back(key) {
            cells.last_use = Instant::now();
            return;
        }
        if table.columns.len() >= MAX_COLUMNS {
            table.drop_oldest();
        }
        table.columns.insert(*key, Cells { by_minion: Default::default(), bytes: 0, last_use: Instant::now() });
    }

    pub fn get(&self, key: &ColumnKey, minion: MinionNumber, version: u64) -> Option<Excerpt> {
        let excerpt = self.table.read().columns.get(key)?.get(minion, version)?;
        self.hits.inc();
        Some(excerpt)
    }

    /// Like [`Excerpts::get`] for each minion and version, with one lock for them all.
    pub fn get_each(&self, key: &ColumnKey, wanted: &[(MinionNumber, u64)]) -> Vec<Option<Excerpt>> {
        let table = self.table.read();
        let cells = table.columns.get(key);
        let found: Vec<_> = wanted.iter().map(|&(minion, version)| cells?.get(minion, version)).collect();
        self.hits.inc_by(found.iter().flatten().count() as u64);
        found
    }

    /// Keeps what had to be read, if there is room.
    pub fn offer(&self, key: &ColumnKey, minion: MinionNumber, version: u64, excerpt: &Excerpt) {
        self.misses.inc();
        let table = &mut *self.table.write();
        let Some(cells) = table.columns.get_mut(key) else { return };
        if let Some((_, outdated)) = cells.by_minion.remove(&minion) {
            cells.bytes -= weight(&outdated);
            table.bytes -= weight(&outdated);
        }
        let bytes = weight(excerpt);
        let grown = cells.bytes + bytes;
        if grown <= self.limit / 2
            && table.shrink_to(self.limit - bytes, grown)
            && let Some(cells) = table.columns.get_mut(key)
        {
            cells.by_minion.insert(minion, (version, excerpt.clone()));
            cells.bytes += bytes;
            table.bytes += bytes;
        }
        table.gauge.set(table.bytes as i64);
    }
}

impl Cells {
    fn get(&self, minion: MinionNumber, version: u64) -> Option<Excerpt> {
        self.by_minion.get(&minion).filter(|(then, _)| *then == version).map(|(_, excerpt)| excerpt.clone())
    }
}

impl Table {
    /// Says whether that could be done without leaving any column in use smaller than `floor`.
    fn shrink_to(&mut self, limit: usize, floor: usize) -> bool {
        while self.bytes > limit {
            if self.columns.front().is_some_and(|(_, oldest)| oldest.last_use.elapsed() > IDLE_AFTER) {
                self.drop_oldest();
                continue;
            }
            let Some(largest) = self.columns.values_mut().max_by_key(|cells| cells.bytes) else { return false };
            let rest = largest.bytes / 8 * 7;
            if rest < floor {
                return false;
            }
            largest.by_minion.retain(|_, (_, excerpt)| {
                let stays = largest.bytes <= rest;
                if !stays {
                    largest.bytes -= weight(excerpt);
                    self.bytes -= weight(excerpt);
                    self.evictions.inc();
                }
                stays
            });
            largest.by_minion.shrink_to_fit();
        }
        true
    }

    fn drop_oldest(&mut self) {
        if let Some((_, cells)) = self.columns.pop_front() {
            self.bytes -= cells.bytes;
            self.evictions.inc_by(cells.by_minion.len() as u64);
        }
    }
}

fn weight(excerpt: &Excerpt) -> usize {
    OVERHEAD_BYTES + excerpt.as_ref().map_or(0, |packed| packed.get().raw().len())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Goes through 100 minions, and counts those whose excerpt was there.
    fn scan(excerpts: &Excerpts, column: u8, bytes: usize) -> usize {
        let key = [column; 32];
        excerpts.open(&key);
        let mut hits = 0;
        for minion in 0..100 {
            match excerpts.get(&key, minion, 1) {
                Some(_) => hits += 1,
                None => excerpts.offer(&key, minion, 1, &Some(PackedBuf::of("x".repeat(bytes)).into())),
            }
            assert!(excerpts.table.read().bytes <= excerpts.limit);
        }
        hits
    }

    #[test]
    fn scans_that_do_not_fit_keep_a_share_each_and_leave_room_for_a_small_one() {
        let excerpts = Excerpts::new(100_000);
        let round = || [(0, 2000), (1, 2000), (2, 2000), (3, 10)].map(|(column, bytes)| scan(&excerpts, column, bytes));
        round();
        for _ in 0..3 {
            let [large @ .., small] = round();
            assert!(large.iter().all(|hits| *hits >= 10), "{large:?}");
            assert_eq!(small, 100);
        }
    }
}
