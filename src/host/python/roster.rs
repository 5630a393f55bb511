//! The process's Python children by name, for `master status` and the metrics.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;

static ROSTER: Mutex<BTreeMap<String, Post>> = Mutex::new(BTreeMap::new());

/// The processes that run under one name, and how often one has been restarted.
#[derive(Clone, Default)]
pub struct Post {
    pub pids: BTreeSet<u32>,
    /// How often a child had to be replaced. One that ends for want of work does not count.
    pub restarts: u64,
}

/// Lists a child until it is dropped.
pub struct Listed {
    name: String,
    pub pid: u32,
}

impl Listed {
    pub fn new(name: &str, pid: u32) -> Self {
        ROSTER.lock().entry(name.into()).or_default().pids.insert(pid);
        Listed { name: name.into(), pid }
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        ROSTER.lock().get_mut(&self.name).map(|post| post.pids.remove(&self.pid));
    }
}

pub fn count_restart(name: &str) {
    ROSTER.lock().entry(name.into()).or_default().restarts += 1;
}

pub fn all() -> BTreeMap<String, Post> {
    ROSTER.lock().clone()
}
