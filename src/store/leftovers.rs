//! The drafts that a killed process leaves beside the files that it was writing. Those in a job go with the job.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::disk::{self, Error};
use super::keys::Status;

/// No write takes this long, so the process with the draft's id is another one.
const STALE_AFTER: Duration = Duration::from_secs(3600);
const IN_CACHEDIR: [&str; 9] = [
    "",
    "grains",
    "pillar",
    "mine",
    "saltern",
    "saltern/minions",
    "saltern/pillar_errors",
    "saltern/status",
    "saltern/tokens",
];

/// A directory that cannot be swept does not hold up the rest.
pub fn sweep(cachedir: &Path, pki_dir: &Path) -> Result<(), Error> {
    let mut directories = vec![pki_dir.to_owned()];
    let minions = cachedir.join("minions");
    directories.extend(Status::ALL.map(|status| pki_dir.join(status.directory())));
    directories.extend(IN_CACHEDIR.map(|name| cachedir.join(name)));
    directories.extend(disk::names(&minions)?.iter().map(|id| minions.join(id)).filter(|own| own.is_dir()));
    let faults: Vec<_> = directories.iter().filter_map(|directory| sweep_one(directory).err()).collect();
    faults.into_iter().next().map_or(Ok(()), Err)
}

fn sweep_one(directory: &Path) -> Result<(), Error> {
    let left = disk::names(directory)?.into_iter().filter_map(|name| abandoned(directory, &name));
    left.into_iter().try_for_each(|draft| disk::remove(&draft).map(drop))
}

fn abandoned(directory: &Path, name: &str) -> Option<PathBuf> {
    let writer = name.strip_prefix(".draft-")?.split_once('-')?.0.parse().ok().and_then(Pid::from_raw)?;
    let path = directory.join(name);
    let written = path.symlink_metadata().ok()?.modified().ok()?;
    let age = SystemTime::now().duration_since(written).unwrap_or_else(|ahead| ahead.duration());
    (age > STALE_AFTER || test_kill_process(writer) == Err(Errno::SRCH)).then_some(path)
}
