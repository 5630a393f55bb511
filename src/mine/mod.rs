//! The mine: what minions publish for each other, and who may read it.

mod answer;

use std::hash::BuildHasher;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

pub use self::answer::Answer;
use crate::config::Config;
use crate::model::pack::{Pack, map_header};
use crate::model::target::Kind;
use crate::model::{Arena, Fields, MinionId, Packed};
use crate::store::minion_data::{MinionData, Part};
use crate::targeting::{self, Selector};
use crate::util::metrics::LIMIT_HITS;

/// More than sealing adds to an answer.
const SEAL_BYTES: usize = 512;
const LOCKS: usize = 32;

/// Reads and changes mine data in the minion data cache.
pub struct Mine {
    config: Arc<Config>,
    data: Arc<MinionData>,
    selector: Arc<Selector>,
    /// One of these is held from reading a mine until it is written back.
    changing: Arc<[Mutex<()>; LOCKS]>,
}

/// What came of packing an answer.
pub enum Packing {
    Done(Vec<u8>),
    /// It did not fit. It should in this many bytes.
    Needs(usize),
}

impl Mine {
    pub fn new(config: Arc<Config>, data: Arc<MinionData>, selector: Arc<Selector>) -> Self {
        Mine { config, data, selector, changing: Arc::default() }
    }

    pub fn successor(&self, config: Arc<Config>, selector: Arc<Selector>) -> Self {
        Mine { config, data: self.data.clone(), selector, changing: self.changing.clone() }
    }

    pub fn update(&self, id: &MinionId, load: &Fields<'_>) -> Result<(), String> {
        let new = load.get("data").filter(|data| data.is_map()).ok_or("its 'data' is not a map")?;
        // A mine that Salt has left may be over the limit, and can still be kept current.
        let held = || self.data.metadata(id, Part::Mine).map_or(0, |file| file.len());
        if new.raw().len() > self.config.limits.mine_bytes && new.raw().len() as u64 > held() {
            return Err(self.too_large());
        }
        let names: foldhash::HashSet<_> = new.entries().map(|(name, _)| name.bytes()).collect();
        let clears = load.flag("clear");
        self.rewrite(id, |name| !clears && !names.contains(&name.bytes()), new)
    }

    pub fn delete(&self, id: &MinionId, load: &Fields<'_>) -> Result<(), String> {
        let function = load.str("fun").ok_or("its 'fun' is not text")?;
        self.rewrite(id, |name| name.str() != Some(function), Packed::EMPTY_MAP)
    }

    pub fn flush(&self, id: &MinionId) -> Result<(), String> {
        let _changing = self.lock(id);
        self.data.remove_mine(id).map_err(|error| error.to_string())
    }

    /// The packed answer to a `_mine_get`, if it fits in `room` bytes.
    pub fn get(&self, asker: &MinionId, load: &Fields<'_>, room: usize) -> Result<Packing, String> {
        let arena = Arena::default();
        let limit = self.config.limits.mine_answer_bytes;
        let room = room.min(limit);
        let pack = || {
            let field = |name| load.get(name).map(|value| value.to_value(&arena)).ok_or(format!("it has no '{name}'"));
            let kind = Kind::named(load.str("tgt_type").or(load.str("expr_form")).unwrap_or("glob"));
            let kind = kind.map_err(|error| error.to_string())?;
            let answer = Answer::find(&self.config, &self.selector, asker, kind, field("tgt")?, field("fun")?)?;
            let mut packed = Vec::new();
            packed.try_reserve_exact(room + SEAL_BYTES).map_err(|error| error.to_string())?;
            if answer.pack_within(&mut packed, room)? {
                return Ok(Packing::Done(packed));
            }
            if room == limit {
                LIMIT_HITS.count("mine_answer_bytes");
                return Err(format!("the answer would take over {limit} bytes (saltern: mine_answer_bytes)"));
            }
            // With some to spare, since mines change while the asker waits.
            let needed = answer.bytes_at_most().max(room);
            Ok(Packing::Needs(limit.min(needed + needed / 8)))
        };
        self.config.limits.render_budget().run(pack).map_err(|abort| abort.to_string())?
    }

    fn lock(&self, id: &MinionId) -> MutexGuard<'_, ()> {
        self.changing[foldhash::fast::FixedState::default().hash_one(id) as usize % LOCKS].lock()
    }

    fn too_large(&self) -> String {
        LIMIT_HITS.count("mine_bytes");
        format!("its mine would take over {} bytes (saltern: mine_bytes)", self.config.limits.mine_bytes)
    }

    fn rewrite(&self, id: &MinionId, stays: impl Fn(Packed<'_>) -> bool, new: Packed<'_>) -> Result<(), String> {
        if !self.config.keeps_mine {
            return Err(targeting::Error::NoCache.to_string());
        }
        let _changing = self.lock(id);
        let old = match self.data.read(id, Part::Mine) {
            Err(error) if error.is_of_content() => {
                tracing::warn!("The mine of {id} starts anew: {error}");
                Vec::new()
            }
            old => old.map_err(|error| error.to_string())?.unwrap_or_default(),
        };
        let old = Packed::parse(&old).unwrap_or(Packed::EMPTY_MAP);
        let entries = || old.entries().filter(|(name, _)| stays(*name)).chain(new.entries());
        let mut content = Vec::new();
        let limit = self.config.limits.mine_bytes;
        map_header(&mut content, entries().count());
        for (name, value) in entries() {
            name.pack(&mut content);
            value.pack(&mut content);
        }
        if content.len() > limit.max(old.raw().len()) {
            return Err(self.too_large());
        }
        self.data.write_mine(id, &content).map_err(|error| error.to_string())
    }
}
