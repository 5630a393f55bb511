//! Salt's job cache, as its `local_cache` returner keeps it.
//!
//! In Salt 3007: `salt.returners.local_cache.returner`, `salt.returners.local_cache.save_load`.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use super::disk::{self, Error, Survives};
use super::job_history::MAX_FILE_BYTES;
use super::job_trimming::Trimmed;
use crate::model::pack::{Map, Pack};
use crate::model::{Fields, Jid, MinionId, Packed};
use crate::util::disk_space::DiskSpace;

/// The key that we add to a job's record, and Salt ignores.
pub const OWN_FIELD: &str = "saltern";
pub(super) const OWN_RECORD_FILE: &str = "saltern.p";
/// The most that a file and a directory for it take beyond the content.
const FILE_OVERHEAD_BYTES: u64 = 8192;
/// Jobs up to this age may be running, so they stay even if the disk is short of room, which may be another's doing.
const RECENT: Duration = Duration::from_secs(3600);

/// Writes jobs and returns, and removes old ones.
pub struct JobCache {
    root: PathBuf,
    hash_type: String,
    /// Bytes written since the cache was measured, and how many fitted within its limit then.
    written: AtomicU64,
    room: AtomicU64,
}

/// Why the cache was trimmed.
#[derive(Debug, PartialEq)]
pub enum Shortage {
    Limit,
    /// With the bytes that were free.
    Disk(u64),
}

/// One job's directory, which need not exist yet.
pub struct Job<'c> {
    cache: &'c JobCache,
    directory: PathBuf,
    jid: Jid,
}

impl JobCache {
    pub fn new(cachedir: &Path, hash_type: &str) -> Self {
        JobCache { root: cachedir.join("jobs"), hash_type: hash_type.to_owned(), written: 0.into(), room: 0.into() }
    }

    pub fn job(&self, jid: &Jid) -> Result<Job<'_>, Error> {
        let digest = disk::hex_digest(&self.hash_type, jid.as_str().as_bytes())
            .map_err(|cause| Error::unusable(&self.root, cause))?;
        Ok(Job { cache: self, directory: self.root.join(&digest[..2]).join(&digest[2..]), jid: jid.clone() })
    }

    /// Removes the jobs that are older than `keep`. A job that cannot be removed does not hold up the rest.
    pub fn expire(&self, keep: Duration, now: SystemTime) -> Result<(), Error> {
        let mut outcome = Ok(());
        self.each_job(|made, job| {
            if now.duration_since(made).is_ok_and(|age| age > keep)
                && let Err(error) = disk::remove_tree(&job)
            {
                outcome = Err(error);
            }
        })?;
        outcome
    }

    /// Once the cache takes over `max_bytes`, brings it down to nine tenths of that. Once its file system is down to its
    /// reserve, frees as much again. It measures the cache only when enough has been written to matter.
    pub fn shrink(&self, max_bytes: u64) -> Result<Option<(Shortage, Trimmed)>, Error> {
        self.shrink_within(max_bytes, DiskSpace::at(&self.root).unwrap_or(DiskSpace { size: 0, free: 0 }))
    }

    fn shrink_within(&self, max_bytes: u64, space: DiskSpace) -> Result<Option<(Shortage, Trimmed)>, Error> {
        let written = self.written.load(Relaxed);
        let could_be_over = space.size == 0 || space.size.saturating_sub(space.free) > max_bytes;
        let may_be_over = could_be_over && written >= self.room.load(Relaxed);
        let is_short = space.free < space.reserve();
        // The less is free, the sooner it looks again.
        if !(may_be_over || is_short && written > space.free / 8) {
            return Ok(None);
        }
        self.written.store(0, Relaxed);
        let survey = self.survey()?;
        let used = survey.bytes;
        let (shortage, trimmed) = if used > max_bytes {
            (Shortage::Limit, self.trim(survey, used - max_bytes / 10 * 9, max_bytes / 4, |_| true)?)
        } else if is_short {
            let is_old = |made: SystemTime| made.elapsed().is_ok_and(|age| age > RECENT);
            // In a small cache, a quarter is no sign of a flood.
            let share = (used / 4).max(space.reserve());
            (Shortage::Disk(space.free), self.trim(survey, 2 * space.reserve() - space.free, share, is_old)?)
        } else {
            (Shortage::Limit, Trimmed::default())
        };
        let left = used.saturating_sub(trimmed.bytes);
        self.room.store(max_bytes.saturating_sub(left).max(max_bytes / 100 + 1), Relaxed);
        Ok((trimmed.bytes > 0).then_some((shortage, trimmed)))
    }

    /// Gives `visit` each job's time and directory, in no order.
    pub(super) fn each_job(&self, mut visit: impl FnMut(SystemTime, PathBuf)) -> Result<(), Error> {
        let groups = disk::names(&self.root)?.into_iter().map(|group| self.root.join(group));
        for group in groups.filter(|group| group.is_dir()) {
            for job in disk::names(&group)?.into_iter().map(|name| group.join(name)) {
                // A job without its `jid` file may be in the making, so it goes by its directory's age.
                let modified = job.join("jid").metadata().or_else(|_| job.metadata()).and_then(|file| file.modified());
                if let Ok(modified) = modified {
                    visit(modified, job);
                }
            }
        }
        Ok(())
    }
}

impl Job<'_> {
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn is_recorded(&self) -> bool {
        self.directory.join(".load.p").exists()
    }

    pub fn keeps_returns(&self) -> bool {
        !self.directory.join("nocache").is_file()
    }

    /// `load` is the packed request. It is written last: tools take it to mean that the job is there.
    pub fn record(&self, load: &[u8], minions: Option<&[MinionId]>, keep_returns: bool) -> Result<(), Error> {
        self.make_group();
        self.write("jid", self.jid.as_str().as_bytes())?;
        if !keep_returns {
            self.write("nocache", b"")?;
        }
        if let Some(minions) = minions {
            self.add_minions(".minions.p", minions)?;
        }
        self.write(".load.p", load)
    }

    /// The minions that the master behind a syndic has sent the job to.
    pub fn add_minions_below(&self, syndic: &MinionId, minions: &[MinionId]) -> Result<(), Error> {
        self.make_group();
        self.add_minions(&format!(".minions.{syndic}.p"), minions)
    }

    /// Salt 3008 publishes every batch of a run under one id, and its `local_cache.save_minions` adds them up.
    fn add_minions(&self, file: &str, minions: &[MinionId]) -> Result<(), Error> {
        let Ok(Some(earlier)) = self.read(file) else { return self.write(file, &minions.packed()) };
        let earlier = Packed::parse(&earlier).into_iter().flat_map(Packed::items).filter_map(Packed::str);
        let all = BTreeSet::from_iter(earlier.chain(minions.iter().map(MinionId::as_str)));
        self.write(file, &Vec::from_iter(all).packed())
    }

    /// The packed state of Salt 3008's batch run with this id.
    pub fn batch_state(&self) -> Result<Option<Vec<u8>>, Error> {
        self.read(".batch.p")
    }

    pub fn save_batch_state(&self, state: &[u8]) -> Result<(), Error> {
        self.make_group();
        self.write(".batch.p", state)
    }

    /// Stores a minion's first return, and leaves it as it is after that.
    pub fn add_return(
        &self,
        id: &MinionId,
        packed: &[u8],
        outputter: Option<Packed<'_>>,
        own_record: Option<&[u8]>,
    ) -> Result<(), Error> {
        if !self.keeps_returns() {
            return Ok(());
        }
        self.count(packed);
        let own = self.directory.join(id.as_str());
        // This comes first, since the history may read the return at once, and takes the job's if it finds none.
        if let Some(record) = own_record.filter(|_| !own.join("return.p").exists()) {
            disk::create(&own.join(OWN_RECORD_FILE), record)?;
        }
        if disk::create(&own.join("return.p"), packed)?
            && let Some(outputter) = outputter
        {
            disk::create(&own.join("out.p"), &outputter.packed())?;
        }
        Ok(())
    }

    /// The same, for a result that may be too large to hold.
    pub fn add_return_in_pieces(
        &self,
        id: &MinionId,
        pieces: impl Iterator<Item = std::io::Result<Vec<u8>>>,
    ) -> Result<(), Error> {
        let counted = pieces.inspect(|piece| self.count(piece.as_deref().unwrap_or_default()));
        disk::create_in_pieces(&self.directory.join(id.as_str()).join("return.p"), counted).map(drop)
    }

    /// The same, from a whole `_return` request that another node has checked.
    pub fn add_return_in(&self, id: &MinionId, load: &Fields<'_>) -> Result<(), Error> {
        self.add_result(id, load.raw("return"), load, load.get(OWN_FIELD))
    }

    /// The same, with `result` for the request's `return`. `own_record` is for a run with other commits or another time than its job.
    pub fn add_result(
        &self,
        id: &MinionId,
        result: Option<impl Pack>,
        load: &Fields<'_>,
        own_record: Option<impl Pack>,
    ) -> Result<(), Error> {
        let outcome = Map::new().with_some("return", result);
        let outcome = outcome.with_some("retcode", load.raw("retcode")).with_some("success", load.raw("success"));
        self.add_return(id, &outcome.finish(), load.get("out"), own_record.map(|it| it.packed()).as_deref())
    }

    /// A packed `{id: {ret, out}}`. The returns may take `max_bytes` together.
    pub fn returns_for_peer(&self, max_bytes: u64) -> Result<Vec<u8>, Error> {
        let mut returns = Map::new();
        let mut room = max_bytes;
        for id in disk::names(&self.directory)?.iter().filter(|name| self.directory.join(name).is_dir()) {
            let read = |name| disk::read(&self.directory.join(id).join(name), room);
            let (Some(outcome), outputter) = (read("return.p")?, read("out.p")?) else { continue };
            room -= (outcome.len() as u64).min(room);
            let value = Packed::parse(&outcome).map_err(|error| Error::unusable(&self.directory, error))?.get("return");
            let outputter = outputter.as_deref().and_then(|packed| Packed::parse(packed).ok());
            returns = returns.with(id, Map::new().with("ret", value).with_some("out", outputter));
        }
        Ok(returns.finish())
    }

    /// The directory above a job's outlives us and gets Salt's jobs too, which users of `publisher_acl` must reach.
    /// So it is as open as Salt has made `jobs`. If this fails, the first write makes it or says why not.
    fn make_group(&self) {
        if let Some(group) = self.directory.parent().filter(|group| !group.exists())
            && let Ok(root) = self.cache.root.metadata()
        {
            let mode = if root.mode() & 0o001 == 0 { 0o700 } else { 0o711 };
            _ = fs::create_dir(group).and_then(|()| fs::set_permissions(group, Permissions::from_mode(mode)));
        }
    }

    fn read(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        disk::read(&self.directory.join(name), MAX_FILE_BYTES)
    }

    fn write(&self, name: &str, content: &[u8]) -> Result<(), Error> {
        self.count(content);
        disk::replace(&self.directory.join(name), content, disk::PRIVATE, Survives::Kill).map(drop)
    }

    fn count(&self, content: &[u8]) {
        self.cache.written.fetch_add(content.len() as u64 + FILE_OVERHEAD_BYTES, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Jobs of 1 MiB, with their ages in minutes.
    fn jobs_aged<const N: usize>(cache: &JobCache, ages: [u64; N]) -> [Job<'_>; N] {
        ages.map(|age| {
            let job = cache.job(&Jid::new(&format!("20260101120000{age:06}")).unwrap()).unwrap();
            job.record(&[0; 1 << 20], None, true).unwrap();
            let jid = std::fs::File::open(job.directory.join("jid")).unwrap();
            jid.set_modified(SystemTime::now() - Duration::from_secs(60 * age)).unwrap();
            job
        })
    }

    #[test]
    fn a_full_cache_loses_its_oldest_jobs() {
        let cachedir = tempfile::tempdir().unwrap();
        let cache = JobCache::new(cachedir.path(), "sha256");
        let jobs = jobs_aged(&cache, [0, 1, 2]);
        let (shortage, trimmed) = cache.shrink(5 << 19).unwrap().unwrap();
        assert_eq!((shortage, trimmed.jobs), (Shortage::Limit, 1));
        assert_eq!(jobs.map(|job| job.is_recorded()), [true, true, false]);
    }

    #[test]
    fn by_default_jobs_go_early_only_when_the_disk_is_short_and_recent_ones_never() {
        let cachedir = tempfile::tempdir().unwrap();
        let cache = JobCache::new(cachedir.path(), "sha256");
        let jobs = jobs_aged(&cache, [0, 30, 90, 120]);
        let limit = crate::config::Limits::default().job_cache_bytes as u64;
        // A day of hourly highstates on 10,000 minions takes 60 GB.
        assert!(cache.shrink_within(limit, DiskSpace { size: 100 << 30, free: 30 << 30 }).unwrap().is_none());
        let (shortage, trimmed) = cache.shrink_within(limit, DiskSpace { size: 100 << 30, free: 9 }).unwrap().unwrap();
        assert_eq!((shortage, trimmed.jobs), (Shortage::Disk(9), 2));
        assert_eq!(jobs.map(|job| job.is_recorded()), [true, true, false, false]);
    }

    #[test]
    fn others_can_pass_through_to_salts_later_jobs_but_not_into_ours() {
        for (jobs_mode, group_mode) in [(0o755, 0o711), (0o700, 0o700)] {
            let cachedir = tempfile::tempdir().unwrap();
            let cache = JobCache::new(cachedir.path(), "sha256");
            fs::create_dir(&cache.root).unwrap();
            fs::set_permissions(&cache.root, Permissions::from_mode(jobs_mode)).unwrap();
            let job = cache.job(&Jid::new("20260101120000123456").unwrap()).unwrap();
            job.record(b"\x80", None, true).unwrap();
            let modes = job.directory.ancestors().take(2).map(|path| path.metadata().unwrap().mode() & 0o777);
            assert_eq!(modes.collect::<Vec<_>>(), [0o700, group_mode]);
        }
    }

    #[test]
    fn whoever_sees_a_return_sees_its_commits() {
        let cachedir = tempfile::tempdir().unwrap();
        let cache = JobCache::new(cachedir.path(), "sha256");
        let job = cache.job(&Jid::new("20260101120000123456").unwrap()).unwrap();
        job.record(b"\x80", None, true).unwrap();
        for number in 0..200 {
            let id = MinionId::new(&format!("web{number}")).unwrap();
            let own = job.directory.join(id.as_str());
            std::thread::scope(|scope| {
                let writer = scope.spawn(|| job.add_return(&id, b"\x01", None, Some(b"\x80")).unwrap());
                while !own.join("return.p").exists() && !writer.is_finished() {}
                assert!(own.join(OWN_RECORD_FILE).exists());
            });
        }
    }

    #[test]
    fn a_job_is_where_salt_looks_keeps_its_first_return_and_expires() {
        let cachedir = tempfile::tempdir().unwrap();
        let cache = JobCache::new(cachedir.path(), "sha256");
        let job = cache.job(&Jid::new("20260101120000123456").unwrap()).unwrap();
        let id = MinionId::new("web").unwrap();
        job.record(b"\x80", None, true).unwrap();
        job.add_return(&id, b"\x01", None, None).unwrap();
        job.add_return(&id, b"\x02", None, None).unwrap();
        // salt.utils.jid.jid_dir("20260101120000123456", "jobs", "sha256")
        let directory = cachedir.path().join("jobs/4c/8d8e8685059b5db50325a627509a7e8c70240a7d68590f508eb5fc3f4e624e");
        assert_eq!(disk::names(&directory.join("web")).unwrap(), ["return.p"]);
        assert_eq!(std::fs::read(directory.join("web/return.p")).unwrap(), b"\x01");

        let written = SystemTime::now();
        let hour = Duration::from_secs(3600);
        cache.expire(24 * hour, written + 23 * hour).unwrap();
        assert!(job.is_recorded());
        cache.expire(24 * hour, written + 25 * hour).unwrap();
        assert!(!directory.exists());
    }
}
