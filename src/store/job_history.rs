//! Reading Salt's job cache, which Salt's own tools write to as well.

use std::path::{Path, PathBuf};

use super::disk::{self, Error};
use crate::model::{Jid, Packed};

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
        for group in directories(&self.root)? {
            let group = self.root.join(group);
            for job in directories(&group)? {
                let job = PastJob(group.join(job));
                jobs.extend(job.text("jid")?.and_then(|jid| Jid::new(jid.trim()).ok()).map(|jid| (jid, job)));
            }
        }
        jobs.sort_by(|(one, _), (other, _)| one.as_str().cmp(other.as_str()));
        Ok(jobs)
    }
}

impl PastJob {
    pub fn load(&self) -> Result<Option<Vec<u8>>, Error> {
        self.packed(".load.p")
    }

    pub fn targeted(&self) -> Result<Option<Vec<u8>>, Error> {
        self.packed(".minions.p")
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

fn directories(parent: &Path) -> Result<Vec<String>, Error> {
    let mut names = disk::names(parent)?;
    names.retain(|name| !name.starts_with('.') && parent.join(name).is_dir());
    Ok(names)
}
