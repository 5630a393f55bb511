//! Which accepted minions are connected to the publish port.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::keys::Fleet;
use crate::model::MinionId;

/// A subscriber proves nothing, so its name is a claim: fit for reports, never for a decision about trust.
pub struct Presence {
    fleet: Arc<Fleet>,
    /// The address of each open connection, oldest first.
    subscribers: Mutex<BTreeMap<MinionId, Vec<IpAddr>>>,
}

/// Counts a minion as connected until it is dropped.
pub struct Connection<'p> {
    presence: &'p Presence,
    id: MinionId,
    address: IpAddr,
}

impl Presence {
    pub fn new(fleet: Arc<Fleet>) -> Self {
        Presence { fleet, subscribers: Mutex::default() }
    }

    pub fn connect(&self, claimed_id: &[u8], address: IpAddr) -> Option<Connection<'_>> {
        let (id, address) = (MinionId::new(str::from_utf8(claimed_id).ok()?).ok()?, address.to_canonical());
        self.subscribers.lock().entry(id.clone()).or_default().push(address);
        Some(Connection { presence: self, id, address })
    }

    /// Sorted.
    pub fn connected(&self) -> Vec<(MinionId, IpAddr)> {
        let subscribers = self.subscribers.lock();
        let accepted = subscribers.iter().filter(|(id, _)| self.fleet.is_accepted(id.as_str()));
        accepted.filter_map(|(id, addresses)| Some((id.clone(), *addresses.last()?))).collect()
    }
}

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        let mut subscribers = self.presence.subscribers.lock();
        let Some(addresses) = subscribers.get_mut(&self.id) else { return };
        if let Some(index) = addresses.iter().position(|address| *address == self.address) {
            addresses.remove(index);
        }
        if addresses.is_empty() {
            subscribers.remove(&self.id);
        }
    }
}
