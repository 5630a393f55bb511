//! What a process takes of the machine.

use std::fs;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

/// A process's memory now and at its peak, and its CPU time so far.
#[derive(Clone, Copy)]
pub struct Usage {
    pub resident_bytes: u64,
    pub peak_bytes: u64,
    pub cpu: Duration,
}

impl Usage {
    /// `None` where `/proc` is not mounted.
    pub fn of(pid: u32) -> Option<Usage> {
        let [status, stat] = ["status", "stat"].map(|file| fs::read_to_string(format!("/proc/{pid}/{file}")).ok());
        let bytes = |name| {
            let line = status.as_ref()?.lines().find_map(|line| line.strip_prefix(name))?;
            Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
        };
        let user_and_system = stat.as_ref()?.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
        let ticks = user_and_system.map(|ticks| ticks.parse::<u64>().ok()).sum::<Option<u64>>()?;
        let cpu = Duration::from_millis(1000 * ticks / rustix::param::clock_ticks_per_second());
        Some(Usage { resident_bytes: bytes("VmRSS:")?, peak_bytes: bytes("VmHWM:")?, cpu })
    }
}

/// Cheaper than [`Usage::of`].
pub fn resident_bytes(pid: u32) -> Option<u64> {
    let pages: u64 = fs::read_to_string(format!("/proc/{pid}/statm")).ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}

/// Without the pages of mapped files, which a fork has only once it touches them.
pub fn anonymous_bytes(pid: u32) -> Option<u64> {
    let statm = fs::read_to_string(format!("/proc/{pid}/statm")).ok()?;
    let mut pages = statm.split(' ').skip(1).map(|pages| pages.parse::<u64>().ok());
    Some(pages.next()??.saturating_sub(pages.next()??) * rustix::param::page_size() as u64)
}

/// Whether its first thread waits for something other than the CPU.
pub fn is_asleep(pid: u32) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('S'))
}

/// Gives the number of files that the process may now have open.
pub fn raise_descriptor_limit() -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // If it is refused, the lower limit stands and is the one reported.
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

pub fn open_descriptors() -> Option<usize> {
    Some(fs::read_dir("/proc/self/fd").ok()?.count().saturating_sub(1))
}

pub fn max_descriptors() -> Option<u64> {
    getrlimit(Resource::Nofile).current
}

pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
