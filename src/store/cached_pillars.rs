//! The pillars that Salt has left on disk, with when and for which pillarenv each was served.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::disk::{self, Error};
use super::job_history::JobHistory;
use crate::model::{MinionId, Packed};

const MAX_FILE_BYTES: u64 = 256 << 20;

pub struct CachedPillars {
    cachedir: PathBuf,
    /// What only a listing can find, by id.
    listed: BTreeMap<String, Vec<Record>>,
}

pub struct CachedPillar {
    /// A map.
    pub packed: Vec<u8>,
    pub time: SystemTime,
    /// `None` also where Salt does not record it.
    pub pillarenv: Option<String>,
    pub origin: Origin,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// `minions/<id>/data.p`, up to Salt 3007.
    Data,
    /// `pillar/<id>.p` or `pillar/<id>:<pillarenv>.p`, from Salt 3008.
    Bank,
    /// The return of a `pillar.items`. Salt 3008.4 keeps no other copy of what it serves.
    Job,
}

#[derive(Clone)]
struct Record {
    path: PathBuf,
    pillarenv: Option<String>,
    origin: Origin,
}

impl CachedPillars {
    pub fn open(cachedir: &Path, hash_type: &str) -> Result<Self, Error> {
        let mut cache = CachedPillars { cachedir: cachedir.to_owned(), listed: BTreeMap::new() };
        for name in disk::names(&cachedir.join("pillar"))? {
            if let Some((id, pillarenv)) = name.strip_suffix(".p").and_then(|key| key.rsplit_once(':')) {
                let path = cachedir.join("pillar").join(&name);
                let record = Record { path, pillarenv: Some(pillarenv.into()), origin: Origin::Bank };
                cache.listed.entry(id.into()).or_default().push(record);
            }
        }
        if cachedir.join("grains").is_dir() {
            cache.list_jobs(hash_type)?;
        }
        Ok(cache)
    }

    /// Whether Salt 3008 was the last to cache this minion's grains.
    pub fn is_banked(&self, id: &MinionId) -> bool {
        modified(&self.cachedir.join(format!("grains/{id}.p"))) > modified(&self.data_file(id))
    }

    pub fn newest(&self, id: &MinionId) -> Result<Option<CachedPillar>, Error> {
        // A `data.p` from before an upgrade to 3008 is not what was last served.
        let records = match self.is_banked(id) {
            false => vec![Record { path: self.data_file(id), pillarenv: None, origin: Origin::Data }],
            true => {
                let path = self.cachedir.join(format!("pillar/{id}.p"));
                let listed = self.listed.get(id.as_str()).into_iter().flatten().cloned();
                listed.chain([Record { path, pillarenv: None, origin: Origin::Bank }]).collect()
            }
        };
        let mut dated: Vec<_> =
            records.into_iter().filter_map(|record| Some((modified(&record.path)?, record))).collect();
        dated.sort_by_key(|(time, _)| *time);
        dated.into_iter().rev().find_map(|(time, record)| record.read(time).transpose()).transpose()
    }

    /// A job that cannot be read is only one chance less to compare.
    fn list_jobs(&mut self, hash_type: &str) -> Result<(), Error> {
        for (_, job) in JobHistory::new(&self.cachedir, hash_type).all()? {
            let Ok(Some(load)) = job.load() else { continue };
            let Some(pillarenv) = Packed::parse(&load).ok().and_then(pillarenv_of_listing) else { continue };
            for id in job.returners().unwrap_or_default() {
                let record = Record { path: job.return_file(&id), pillarenv: pillarenv.clone(), origin: Origin::Job };
                self.listed.entry(id).or_default().push(record);
            }
        }
        Ok(())
    }

    fn data_file(&self, id: &MinionId) -> PathBuf {
        self.cachedir.join(format!("minions/{id}/data.p"))
    }
}

impl Record {
    fn read(self, time: SystemTime) -> Result<Option<CachedPillar>, Error> {
        let Some(content) = disk::read(&self.path, MAX_FILE_BYTES)? else { return Ok(None) };
        let whole = Packed::parse(&content).map_err(|error| Error::unusable(&self.path, error))?;
        let pillar = match self.origin {
            Origin::Data => whole.get("pillar"),
            Origin::Bank => Some(whole),
            Origin::Job => whole.get("return"),
        };
        let packed = pillar.filter(|pillar| pillar.is_map()).map(|pillar| pillar.raw().to_vec());
        Ok(packed.map(|packed| CachedPillar { packed, time, pillarenv: self.pillarenv, origin: self.origin }))
    }
}

/// `None` unless the job asked for the whole pillar, with no override.
fn pillarenv_of_listing(load: Packed<'_>) -> Option<Option<String>> {
    if !["pillar.items", "pillar.data"].contains(&load.get("fun")?.str()?) {
        return None;
    }
    let mut pillarenv = None;
    for argument in load.get("arg").into_iter().flat_map(Packed::items) {
        let keywords = match argument.str() {
            Some(word) => vec![word.split_once('=').map(|(name, value)| (Some(name), Some(value)))?],
            None if argument.is_map() => argument.entries().map(|(name, value)| (name.str(), value.str())).collect(),
            None => return None,
        };
        for (name, value) in keywords {
            match name? {
                "pillarenv" => pillarenv = value.map(str::to_owned),
                "unmask" | "__kwarg__" => {}
                _ => return None,
            }
        }
    }
    Some(pillarenv)
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|metadata| metadata.modified()).ok()
}
