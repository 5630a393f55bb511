//! Reading Salt's job cache, which Salt's own tools write to as well.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::disk::{self, Error};
use crate::model::pack::map_header;
use crate::model::shape::Shape;
use crate::model::{Jid, Packed};

/// So much of a load is read in the hope that only its `return` lies beyond.
const LOAD_START_BYTES: u64 = 4096;

pub(super) const MAX_FILE_BYTES: u64 = 256 << 20;

/// A read-only view of the job cache.
pub struct JobHistory<'c> {
    root: PathBuf,
    hash_type: &'c str,
}

/// One job's directory, which may be gone at any moment. What it gives is one well-formed packed value.
pub struct PastJob(PathBuf);

impl<'c> JobHistory<'c> {
    pub fn new(cachedir: &Path, hash_type: &'c str) -> Self {
        JobHistory { root: cachedir.join("jobs"), hash_type }
    }

    pub fn job(&self, jid: &Jid) -> Result<PastJob, Error> {
        let digest = disk::hex_digest(self.hash_type, jid.as_str().as_bytes())
            .map_err(|cause| Error::unusable(&self.root, cause))?;
        Ok(PastJob(self.root.join(&digest[..2]).join(&digest[2..])))
    }

    /// Oldest first.
    pub fn all(&self) -> Result<Vec<(Jid, PastJob)>, Error> {
        let mut jobs = Vec::new();
        self.visit(|jid, job| {
            jobs.push((jid, job));
            Ok::<_, Error>(())
        })??;
        jobs.sort_by(|(one, _), (other, _)| one.as_str().cmp(other.as_str()));
        Ok(jobs)
    }

    /// Shows `visit` each job, in no order. The inner error is its own, and ends the walk.
    pub fn visit<E>(&self, mut visit: impl FnMut(Jid, PastJob) -> Result<(), E>) -> Result<Result<(), E>, Error> {
        for group in directories(&self.root)? {
            let group = self.root.join(group);
            for job in directories(&group)? {
                let job = PastJob(group.join(job));
                if let Some(jid) = job.text("jid")?.and_then(|jid| Jid::new(jid.trim()).ok())
                    && let Err(error) = visit(jid, job)
                {
                    return Ok(Err(error));
                }
            }
        }
        Ok(Ok(()))
    }
}

impl PastJob {
    pub fn load(&self) -> Result<Option<Vec<u8>>, Error> {
        self.packed(".load.p")
    }

    /// The load of a runner or of a minion's own job holds its whole result. This gives all the rest.
    pub fn load_without_return(&self) -> Result<Option<Vec<u8>>, Error> {
        let path = self.0.join(".load.p");
        let Some((file, _)) = disk::open(&path)? else { return Ok(None) };
        let mut start = Vec::with_capacity(LOAD_START_BYTES as usize);
        file.take(LOAD_START_BYTES).read_to_end(&mut start).map_err(Error::to("read", &path))?;
        if let Some(load) = without_return(&start) {
            return Ok(Some(load));
        }
        Ok(self.load()?.map(|whole| without_return(&whole).unwrap_or(whole)))
    }

    /// False also if there is no such job, or this user may not read it.
    pub fn keeps_returns(&self) -> bool {
        self.0.join(".load.p").is_file() && !self.0.join("nocache").exists()
    }

    /// With the minions below syndics, of which each has a list of its own.
    pub fn targeted(&self) -> Result<BTreeSet<String>, Error> {
        let mut ids = BTreeSet::new();
        for name in disk::names(&self.0)?.iter().filter(|name| name.starts_with(".minions.") && name.ends_with(".p")) {
            let list = self.packed(name)?.unwrap_or_default();
            let listed = Packed::parse(&list).into_iter().flat_map(Packed::items);
            ids.extend(listed.filter_map(Packed::str).map(String::from));
        }
        Ok(ids)
    }

    pub fn end_time(&self) -> Result<Option<String>, Error> {
        self.text("endtime")
    }

    /// Sorted.
    pub fn returners(&self) -> Result<Vec<String>, Error> {
        let mut ids = directories(&self.0)?;
        ids.retain(|id| self.0.join(id).join("return.p").is_file());
        ids.sort();
        Ok(ids)
    }

    /// `id` is one of [`returners`](Self::returners).
    pub fn return_of(&self, id: &str) -> Result<Option<Vec<u8>>, Error> {
        self.packed(&format!("{id}/return.p"))
    }

    /// A map with its `retcode`. Salt and we both write that after the result, so the end of the file is enough.
    pub fn status_of(&self, id: &str) -> Result<Option<Vec<u8>>, Error> {
        const KEY: &[u8] = b"\xa7retcode";
        let Some((file, length, path)) = self.open_return(id)? else { return Ok(None) };
        let mut end = vec![0; length.min(64) as usize];
        let start = length - end.len() as u64;
        file.read_exact_at(&mut end, start).map_err(Error::to("read", &path))?;
        let entries = end.windows(KEY.len()).rposition(|bytes| bytes == KEY).map(|place| &end[place..]);
        // With `success`, which is then the last entry of the file's own map.
        let status = entries.map(|entries| [&[0x82], entries].concat());
        match status.filter(|status| Packed::parse(status).is_ok_and(|status| status.get("success").is_some())) {
            Some(status) => Ok(Some(status)),
            None => self.return_of(id),
        }
    }

    /// A return unread and unchecked, with its length and path. An orchestration's can be of any size.
    pub fn open_return(&self, id: &str) -> Result<Option<(File, u64, PathBuf)>, Error> {
        let path = self.0.join(id).join("return.p");
        Ok(disk::open(&path)?.map(|(file, metadata)| (file, metadata.len(), path)))
    }

    /// When this node stored it.
    pub fn return_time(&self, id: &str) -> Option<std::time::SystemTime> {
        self.0.join(id).join("return.p").metadata().and_then(|file| file.modified()).ok()
    }

    /// `None` if its run had the commits and the time of the job.
    pub fn own_record_of(&self, id: &str) -> Result<Option<Vec<u8>>, Error> {
        self.packed(&format!("{id}/{}", super::jobs::OWN_RECORD_FILE))
    }

    pub fn outputter_of(&self, id: &str) -> Result<Option<Vec<u8>>, Error> {
        self.packed(&format!("{id}/out.p"))
    }

    fn text(&self, name: &str) -> Result<Option<String>, Error> {
        Ok(disk::read(&self.0.join(name), MAX_FILE_BYTES)?.map(|text| String::from_utf8_lossy(&text).into_owned()))
    }

    fn packed(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        let path = self.0.join(name);
        let content = disk::read(&path, MAX_FILE_BYTES)?;
        content.as_deref().map(Packed::parse).transpose().map_err(|error| Error::unusable(&path, error))?;
        Ok(content)
    }
}

/// `None` unless `bytes` start with a map, and hold all of it but for a `return` that is its last entry.
fn without_return(mut bytes: &[u8]) -> Option<Vec<u8>> {
    let Ok(Shape::Map(length)) = Shape::read(&mut bytes) else { return None };
    let mut kept = Vec::new();
    for place in 1..=length {
        let key = Packed::split_from(&mut bytes).ok()?;
        if key.str() != Some("return") {
            kept.push([key.raw(), Packed::split_from(&mut bytes).ok()?.raw()]);
        } else if place < length {
            Packed::split_from(&mut bytes).ok()?;
        }
    }
    let mut load = Vec::new();
    map_header(&mut load, kept.len());
    load.extend(kept.concat().concat());
    Some(load)
}

fn directories(parent: &Path) -> Result<Vec<String>, Error> {
    let mut names = disk::names(parent)?;
    names.retain(|name| !name.starts_with('.') && parent.join(name).is_dir());
    Ok(names)
}
