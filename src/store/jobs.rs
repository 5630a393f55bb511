//! Salt's job cache, as its `local_cache` returner keeps it.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::disk::{self, Error, Survives};
use crate::model::pack::Pack;
use crate::model::{Jid, MinionId, Packed};

pub struct JobCache {
    root: PathBuf,
    hash_type: String,
}

/// One job's directory, which need not exist yet.
pub struct Job {
    directory: PathBuf,
    jid: Jid,
}

impl JobCache {
    pub fn new(cachedir: &Path, hash_type: &str) -> Self {
        JobCache { root: cachedir.join("jobs"), hash_type: hash_type.to_owned() }
    }

    pub fn job(&self, jid: &Jid) -> Result<Job, Error> {
        let digest =
            disk::hex_digest(&self.hash_type, jid.as_str().as_bytes()).map_err(Error::to("use", &self.root))?;
        Ok(Job { directory: self.root.join(&digest[..2]).join(&digest[2..]), jid: jid.clone() })
    }

    /// Removes the jobs that are older than `keep`. A job that cannot be removed does not hold up the rest.
    pub fn expire(&self, keep: Duration, now: SystemTime) -> Result<(), Error> {
        let mut outcome = Ok(());
        let groups = disk::names(&self.root)?.into_iter().map(|group| self.root.join(group));
        for group in groups.filter(|group| group.is_dir()) {
            for job in disk::names(&group)?.into_iter().map(|name| group.join(name)) {
                // A job without its `jid` file may be in the making, so it goes by its directory's age.
                let modified = job.join("jid").metadata().or_else(|_| job.metadata()).and_then(|file| file.modified());
                if modified.is_ok_and(|modified| now.duration_since(modified).is_ok_and(|age| age > keep)) {
                    outcome = outcome.and(disk::remove_tree(&job));
                }
            }
        }
        outcome
    }
}

impl Job {
    pub fn is_recorded(&self) -> bool {
        self.directory.join(".load.p").exists()
    }

    /// `load` is the packed request. It is written last: tools take it to mean that the job is there.
    pub fn record(&self, load: &[u8], minions: Option<&[MinionId]>, keep_returns: bool) -> Result<(), Error> {
        self.write("jid", self.jid.as_str().as_bytes())?;
        if !keep_returns {
            self.write("nocache", b"")?;
        }
        if let Some(minions) = minions {
            self.write(".minions.p", &minions.packed())?;
        }
        self.write(".load.p", load)
    }

    /// Stores a minion's first return, and leaves it as it is after that.
    pub fn add_return(&self, id: &MinionId, packed: &[u8], outputter: Option<Packed<'_>>) -> Result<(), Error> {
        if self.directory.join("nocache").is_file() {
            return Ok(());
        }
        let own = self.directory.join(id.as_str());
        if disk::create(&own.join("return.p"), packed)?
            && let Some(outputter) = outputter
        {
            disk::create(&own.join("out.p"), &outputter.packed())?;
        }
        Ok(())
    }

    fn write(&self, name: &str, content: &[u8]) -> Result<(), Error> {
        disk::replace(&self.directory.join(name), content, disk::PRIVATE, Survives::Kill).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_where_salt_looks_keeps_its_first_return_and_expires() {
        let cachedir = tempfile::tempdir().unwrap();
        let cache = JobCache::new(cachedir.path(), "sha256");
        let job = cache.job(&Jid::new("20260101120000123456").unwrap()).unwrap();
        let id = MinionId::new("web").unwrap();
        job.record(b"\x80", None, true).unwrap();
        job.add_return(&id, b"\x01", None).unwrap();
        job.add_return(&id, b"\x02", None).unwrap();
        // salt.utils.jid.jid_dir("20260101120000123456", "jobs", "sha256")
        let directory = cachedir.path().join("jobs/4c/8d8e8685059b5db50325a627509a7e8c70240a7d68590f508eb5fc3f4e624e");
        assert_eq!(disk::names(&directory.join("web")).unwrap(), ["return.p"]);
        assert_eq!(std::fs::read(directory.join("web/return.p")).unwrap(), b"\x01");

        let (written, hour) = (SystemTime::now(), Duration::from_secs(3600));
        cache.expire(24 * hour, written + 23 * hour).unwrap();
        assert!(job.is_recorded());
        cache.expire(24 * hour, written + 25 * hour).unwrap();
        assert!(!directory.exists());
    }
}
