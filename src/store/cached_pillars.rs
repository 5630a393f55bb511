//! The pillar that Salt last served each minion, from the minion data cache of any release.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::disk::{self, Error};
use crate::model::{MinionId, Packed, SaltEnv};

const MAX_FILE_BYTES: u64 = 256 << 20;

/// Finds pillars in either layout of the cache.
pub struct CachedPillars {
    cachedir: PathBuf,
    /// By id, those for which there is a `pillar/<id>:<pillarenv>.p`.
    pillarenvs: BTreeMap<String, Vec<SaltEnv>>,
}

/// One minion's cached pillar, with when and for which pillarenv it was rendered.
pub struct CachedPillar {
    /// A map.
    pub packed: Vec<u8>,
    pub time: SystemTime,
    pub pillarenv: Pillarenv,
}

/// What the cache says of the request's `pillarenv`.
#[derive(PartialEq)]
pub enum Pillarenv {
    /// Up to Salt 3007.
    Unrecorded,
    Unset,
    Named(SaltEnv),
}

impl CachedPillars {
    pub fn open(cachedir: &Path) -> Result<Self, Error> {
        let mut pillarenvs: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for name in disk::names(&cachedir.join("pillar"))? {
            if let Some((id, pillarenv)) = name.strip_suffix(".p").and_then(|key| key.rsplit_once(':')) {
                pillarenvs.entry(id.to_owned()).or_default().extend(SaltEnv::new(pillarenv));
            }
        }
        Ok(CachedPillars { cachedir: cachedir.to_owned(), pillarenvs })
    }

    pub fn newest(&self, id: &MinionId) -> Result<Option<CachedPillar>, Error> {
        let named = self.pillarenvs.get(id.as_str()).into_iter().flatten();
        let files = named.map(|env| (format!("pillar/{id}:{env}.p"), Pillarenv::Named(env.clone()))).chain([
            (format!("minions/{id}/data.p"), Pillarenv::Unrecorded),
            (format!("pillar/{id}.p"), Pillarenv::Unset),
        ]);
        let dated = files.filter_map(|(name, pillarenv)| {
            let path = self.cachedir.join(name);
            Some((path.metadata().ok()?.modified().ok()?, path, pillarenv))
        });
        let Some((time, path, pillarenv)) = dated.max_by_key(|(time, ..)| disk::recency(*time)) else {
            return Ok(None);
        };
        let Some(content) = disk::read(&path, MAX_FILE_BYTES)? else { return Ok(None) };
        let whole = Packed::parse(&content).map_err(|error| Error::unusable(&path, error))?;
        match if pillarenv == Pillarenv::Unrecorded { whole.get("pillar") } else { Some(whole) } {
            None => Ok(None),
            Some(pillar) if pillar.is_map() => {
                Ok(Some(CachedPillar { packed: pillar.raw().to_vec(), time, pillarenv }))
            }
            Some(_) => Err(Error::unusable(&path, "its pillar is not a map")),
        }
    }
}
