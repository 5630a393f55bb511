//! Making room in the job cache. A minion that floods it loses its own returns first, and then the oldest jobs go.
//! A day of scheduled jobs may be hundreds of thousands, so there is never a list of them all.

use std::collections::{BTreeMap, BinaryHeap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::disk::{self, Error};
use super::jobs::JobCache;

/// So many jobs are picked in one pass over the cache.
const JOBS_AT_ONCE: usize = 20_000;

/// What the cache takes of the disk.
#[derive(Default)]
pub struct Survey {
    pub bytes: u64,
    by_minion: BTreeMap<String, u64>,
    /// It may still be running, and always stays.
    newest: Option<(Recency, PathBuf)>,
}

/// What was removed.
#[derive(Default)]
pub struct Trimmed {
    pub bytes: u64,
    pub jobs: usize,
    /// The minions that held too much, each with the number of returns that it lost.
    pub returns: BTreeMap<String, usize>,
}

type Recency = (bool, SystemTime);

/// What one minion has in a job.
struct Part {
    minion: String,
    path: PathBuf,
    bytes: u64,
}

impl JobCache {
    pub(super) fn survey(&self) -> Result<Survey, Error> {
        let mut survey = Survey::default();
        self.each_job(|made, job| {
            let (bytes, parts) = measure(&job);
            survey.bytes += bytes;
            for part in parts {
                *survey.by_minion.entry(part.minion).or_default() += part.bytes;
            }
            survey.newest = survey.newest.take().max(Some((disk::recency(made), job)));
        })?;
        Ok(survey)
    }

    /// Frees `excess` bytes: first by the oldest returns of minions that hold over `share`, then by the oldest of the
    /// jobs that `may_go`, which is given a job's time.
    pub(super) fn trim(
        &self,
        survey: Survey,
        excess: u64,
        share: u64,
        may_go: impl Fn(SystemTime) -> bool,
    ) -> Result<Trimmed, Error> {
        let mut trimmed = Trimmed::default();
        let Some((newest, _)) = survey.newest.as_ref() else { return Ok(trimmed) };
        let is_older = |made, job: &Path| {
            disk::recency(made) <= *newest && survey.newest.as_ref().is_some_and(|(_, newest)| newest != job)
        };
        let mut greedy = survey.by_minion.clone();
        greedy.retain(|_, bytes| *bytes > share);
        let names: Vec<_> = greedy.keys().cloned().collect();
        if !names.is_empty() {
            let has_greedy = |made, job: &Path| is_older(made, job) && names.iter().any(|id| job.join(id).is_dir());
            self.oldest_first(has_greedy, |job| {
                for part in measure(job).1 {
                    let Some(held) = greedy.get_mut(&part.minion).filter(|held| **held > share) else { continue };
                    disk::remove_tree(&part.path)?;
                    *held = held.saturating_sub(part.bytes);
                    trimmed.bytes += part.bytes;
                    *trimmed.returns.entry(part.minion).or_default() += 1;
                }
                Ok(trimmed.bytes < excess && greedy.values().any(|held| *held > share))
            })?;
        }
        if trimmed.bytes < excess {
            let is_dispensable = |made, job: &Path| is_older(made, job) && may_go(made);
            self.oldest_first(is_dispensable, |job| {
                trimmed.bytes += disk_usage(job);
                trimmed.jobs += 1;
                disk::remove_tree(job)?;
                Ok(trimmed.bytes < excess)
            })?;
        }
        Ok(trimmed)
    }

    /// Gives `visit` each job that `is_wanted`, for as long as it asks for more.
    fn oldest_first(
        &self,
        is_wanted: impl Fn(SystemTime, &Path) -> bool,
        mut visit: impl FnMut(&Path) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        let mut last = None;
        loop {
            let mut oldest = BinaryHeap::new();
            self.each_job(|made, job| {
                let job = (disk::recency(made), job);
                if last.as_ref().is_none_or(|last| job > *last) && is_wanted(made, &job.1) {
                    oldest.push(job);
                }
                if oldest.len() > JOBS_AT_ONCE {
                    oldest.pop();
                }
            })?;
            let has_more = oldest.len() == JOBS_AT_ONCE;
            for job in oldest.into_sorted_vec() {
                if !visit(&job.1)? {
                    return Ok(());
                }
                last = Some(job);
            }
            if !has_more {
                return Ok(());
            }
        }
    }
}

/// A job's bytes, and its parts. A minion that is alone has all of it: the record of its own job repeats the return.
fn measure(job: &Path) -> (u64, Vec<Part>) {
    let mut total = job.symlink_metadata().map_or(0, |own| own.blocks() * 512);
    let mut parts = Vec::new();
    for entry in job.read_dir().into_iter().flatten().flatten() {
        let path = entry.path();
        let bytes = disk_usage(&path);
        total += bytes;
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            parts.push(Part { minion: entry.file_name().to_string_lossy().into(), path, bytes });
        }
    }
    if let [only] = &mut parts[..] {
        only.path = job.to_owned();
        only.bytes = total;
    }
    (total, parts)
}

fn disk_usage(path: &Path) -> u64 {
    let Ok(metadata) = path.symlink_metadata() else { return 0 };
    let inner = metadata.is_dir().then(|| path.read_dir().ok()).flatten().into_iter().flatten().flatten();
    (metadata.blocks() * 512).max(metadata.len()) + inner.map(|entry| disk_usage(&entry.path())).sum::<u64>()
}
