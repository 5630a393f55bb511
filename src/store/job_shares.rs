//! Each minion's share of the job cache, so that one which floods it loses its own returns and not everyone's jobs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::disk::{self, Error};
use super::jobs::disk_usage;

/// A minion whose returns were removed, and how many.
pub type Trimmed = BTreeMap<String, usize>;

/// Removes the oldest returns of minions that hold over `share` bytes, until `excess` is freed or none does.
/// `jobs` has each job's bytes and directory, oldest first, and is kept true.
pub fn trim(jobs: &mut [(u64, PathBuf)], share: u64, mut excess: u64) -> Result<Trimmed, Error> {
    let (mut held, mut trimmed) = (BTreeMap::<String, u64>::new(), Trimmed::new());
    for (bytes, job) in &*jobs {
        for (id, _, bytes) in parts(job, *bytes)? {
            *held.entry(id).or_default() += bytes;
        }
    }
    for (job_bytes, job) in jobs {
        held.retain(|_, bytes| *bytes > share);
        if held.is_empty() || excess == 0 {
            break;
        }
        for (id, path, bytes) in parts(job, *job_bytes)? {
            let Some(total) = held.get_mut(&id) else { continue };
            disk::remove_tree(&path)?;
            for sum in [total, &mut *job_bytes, &mut excess] {
                *sum = sum.saturating_sub(bytes);
            }
            *trimmed.entry(id).or_default() += 1;
        }
    }
    Ok(trimmed)
}

/// What each minion has in a job. One that is alone has all of it: the record of its own job repeats the return.
fn parts(job: &Path, job_bytes: u64) -> Result<Vec<(String, PathBuf, u64)>, Error> {
    let mut ids = if job.is_dir() { disk::names(job)? } else { Vec::new() };
    ids.retain(|id| job.join(id).is_dir());
    let is_alone = ids.len() == 1;
    let part = |id: String| match is_alone {
        true => (id, job.to_owned(), job_bytes),
        false => {
            let path = job.join(&id);
            let bytes = disk_usage(&path);
            (id, path, bytes)
        }
    };
    Ok(ids.into_iter().map(part).collect())
}
