//! Which accepted minions are connected to the publish port.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::events::Events;
use super::keys::Fleet;
use crate::model::MinionId;
use crate::model::pack::Map;

/// A subscriber proves nothing, so its name is a claim: fit for reports, never for a decision about trust.
pub struct Presence {
    fleet: Arc<Fleet>,
    /// The address of each open connection, oldest first.
    subscribers: Mutex<BTreeMap<MinionId, Vec<IpAddr>>>,
    has_changed: AtomicBool,
    /// Those in the last `salt/presence/present`.
    announced: Mutex<BTreeSet<MinionId>>,
}

/// Counts a minion as connected until it is dropped.
pub struct Connection<'p> {
    presence: &'p Presence,
    id: MinionId,
    address: IpAddr,
}

impl Presence {
    pub fn new(fleet: Arc<Fleet>) -> Self {
        Presence { fleet, subscribers: Mutex::default(), has_changed: false.into(), announced: Mutex::default() }
    }

    pub fn connect(&self, claimed_id: &[u8], address: IpAddr) -> Option<Connection<'_>> {
        let (id, address) = (MinionId::new(str::from_utf8(claimed_id).ok()?).ok()?, address.to_canonical());
        self.subscribers.lock().entry(id.clone()).or_default().push(address);
        self.has_changed.store(true, Relaxed);
        Some(Connection { presence: self, id, address })
    }

    /// Whether a connection has come or gone since the last call.
    pub fn take_change(&self) -> bool {
        self.has_changed.swap(false, Relaxed)
    }

    /// Fires Salt's `presence_events`.
    pub fn announce(&self, events: &Events) {
        let present: BTreeSet<_> = self.connected().into_iter().map(|(id, _)| id).collect();
        let mut announced = self.announced.lock();
        if present != *announced {
            let (new, lost) = (Vec::from_iter(&present - &announced), Vec::from_iter(&*announced - &present));
            events.fire("salt/presence/change", || Map::new().with("new", &new[..]).with("lost", &lost[..]));
        }
        events.fire("salt/presence/present", || Map::new().with("present", &Vec::from_iter(&present)[..]));
        *announced = present;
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
        self.presence.has_changed.store(true, Relaxed);
        if addresses.is_empty() {
            subscribers.remove(&self.id);
        }
    }
}
