//! How the master is doing, read from what the daemon leaves on disk.

use std::collections::BTreeMap;

use crate::cluster;
use crate::cluster::Node;
use crate::config::Config;
use crate::host::usage;
use crate::model::MinionId;
use crate::remotes::status::RemoteLine;
use crate::source::git::Mirrors;
use crate::store::activity::{ActivityFile, FailedReaction, Faults, Seen};
use crate::store::keys::{self, KeyStore};
use crate::store::pillar_errors::PillarErrors;
use crate::store::{self, lock};

/// The result of `master status`.
pub struct Status {
    pub is_running: bool,
    /// Then the daemon cannot record what it sees, and the rest may be old.
    pub is_disk_full: bool,
    pub remotes: Vec<RemoteLine>,
    /// A sentence for each pin whose remote is no longer configured.
    pub stray_pins: Vec<String>,
    pub fleet: FleetStatus,
    /// None where the store is the disk.
    pub nodes: Result<Vec<Node>, String>,
}

/// The part of the status that is about keys, minions and the daemon's own faults.
pub struct FleetStatus {
    /// How many keys are in each state.
    pub keys: Vec<(&'static str, usize)>,
    /// The accepted ones, sorted.
    pub minions: Vec<MinionLine>,
    pub faults: Faults,
    pub reactions: BTreeMap<String, FailedReaction>,
    pub python: Vec<ChildLine>,
}

/// One Python child in the status.
pub struct ChildLine {
    pub name: String,
    /// Its id and resident bytes, unless none of that name is running.
    pub process: Option<(u32, u64)>,
    pub restarts: u64,
}

/// One accepted minion in the status.
pub struct MinionLine {
    pub id: MinionId,
    /// Set while it is connected.
    pub address: Option<String>,
    /// `None` where the connections do not tell, as when minions share an address.
    pub is_connected: Option<bool>,
    pub seen: Option<Seen>,
    pub pillar_failed: bool,
}

impl FleetStatus {
    fn read(config: &Config, is_running: bool) -> Result<Self, store::Error> {
        use keys::Status::{Accepted, Denied, Pending, Rejected};
        let store = KeyStore::new(&config.pki_dir);
        let mut record = ActivityFile::new(&config.cachedir).read()?;
        let mut accepted = store.list(Accepted)?;
        let failed = PillarErrors::new(&config.cachedir).list()?;
        accepted.sort();
        let mut keys = vec![("accepted", accepted.len())];
        for (name, state) in [("pending", Pending), ("rejected", Rejected), ("denied", Denied)] {
            keys.push((name, store.list(state)?.len()));
        }
        let minions = accepted.into_iter().map(|id| MinionLine {
            is_connected: match is_running && record.uncertain.contains(id.as_str()) {
                true => None,
                false => Some(is_running && record.connected.contains_key(id.as_str())),
            },
            address: record.connected.remove(id.as_str()).filter(|_| is_running),
            seen: record.minions.remove(id.as_str()),
            pillar_failed: failed.binary_search(&id).is_ok(),
            id,
        });
        let minions = minions.collect();
        let mut python = Vec::new();
        for (name, children) in record.python.into_iter().filter(|_| is_running) {
            let running: Vec<_> =
                children.pids.iter().filter_map(|&pid| Some(Some((pid, usage::resident_bytes(pid)?)))).collect();
            let processes = if running.is_empty() { vec![None] } else { running };
            python.extend(processes.into_iter().map(|process| ChildLine {
                name: name.clone(),
                process,
                restarts: children.restarts,
            }));
        }
        Ok(FleetStatus { keys, minions, faults: record.faults, reactions: record.reactions, python })
    }
}

impl Status {
    pub fn read(config: &Config) -> Result<Status, String> {
        let mirrors = Mirrors::new(config)?;
        let is_running = lock::is_held(&config.cachedir);
        let fleet = FleetStatus::read(config, is_running).map_err(|error| error.to_string())?;
        let is_disk_full =
            rustix::fs::statvfs(&config.cachedir).is_ok_and(|disk| disk.f_blocks > 0 && disk.f_bavail == 0);
        Ok(Status {
            is_running,
            is_disk_full,
            fleet,
            remotes: RemoteLine::all(config, &mirrors),
            stray_pins: mirrors.stray_pins(),
            nodes: cluster::nodes(config),
        })
    }
}
