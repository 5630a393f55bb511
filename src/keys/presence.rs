//! Which accepted minions are connected to the publish port.
//!
//! ZeroMQ's subscribers give no name, so each is put down to a minion that last spoke from its address. Where minions
//! share an address that does not tell, and they have to be pinged. None of this is fit for a decision about trust.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;

use super::Fleet;
use crate::model::MinionId;

/// Matches the subscribers of the publish port to minions.
pub struct Presence {
    fleet: Arc<Fleet>,
    state: Mutex<State>,
}

/// What the connections show. An accepted minion that is in neither map is away.
#[derive(Default)]
pub struct Census {
    pub present: BTreeMap<MinionId, IpAddr>,
    /// Each with the address of its last request, if this node has had one.
    pub uncertain: BTreeMap<MinionId, Option<IpAddr>>,
}

#[derive(Default)]
struct State {
    /// How many there are at each address.
    subscribers: BTreeMap<IpAddr, usize>,
    minions: BTreeMap<MinionId, LastSeen>,
    has_changed: bool,
    /// How often a subscriber has come or gone.
    subscriber_changes: u64,
}

struct LastSeen {
    address: IpAddr,
    last_heard: SystemTime,
    /// Connections to the request port on which it has proved itself. A running minion keeps one.
    open_connections: usize,
}

/// Counts a subscriber until it is dropped.
pub struct Subscriber<'p>(&'p Presence, IpAddr);

/// Counts a minion's connection to the request port until it is dropped.
pub struct ConnectionGuard<'p>(&'p Presence, MinionId);

impl Presence {
    /// `known` is where and when minions were last heard before this start.
    pub fn new(fleet: Arc<Fleet>, known: Vec<(MinionId, IpAddr, SystemTime)>) -> Self {
        let minions = known
            .into_iter()
            .map(|(id, address, last_heard)| (id, LastSeen { address, last_heard, open_connections: 0 }));
        let state = Mutex::new(State { minions: minions.collect(), ..State::default() });
        Presence { fleet, state }
    }

    pub fn subscriber(&self, address: IpAddr) -> Subscriber<'_> {
        let mut state = self.state.lock();
        let address = address.to_canonical();
        *state.subscribers.entry(address).or_default() += 1;
        state.has_changed = true;
        state.subscriber_changes += 1;
        Subscriber(self, address)
    }

    /// Notes a verified request. `line` belongs to the connection that it came on. Gives the minion's open lines.
    pub fn hear<'p>(&'p self, id: &MinionId, address: IpAddr, line: &mut Option<ConnectionGuard<'p>>) -> usize {
        line.take_if(|line| line.1 != *id);
        let mut state = self.state.lock();
        let address = address.to_canonical();
        let last_heard = SystemTime::now();
        let place = state.minions.entry(id.clone()).or_insert(LastSeen { address, last_heard, open_connections: 0 });
        *place =
            LastSeen { address, last_heard, open_connections: place.open_connections + usize::from(line.is_none()) };
        line.get_or_insert_with(|| ConnectionGuard(self, id.clone()));
        place.open_connections
    }

    /// Whether a connection has come or gone since the last call.
    pub fn take_change(&self) -> bool {
        std::mem::take(&mut self.state.lock().has_changed)
    }

    pub fn subscribers(&self) -> usize {
        self.state.lock().subscribers.values().sum()
    }

    pub fn has_heard_since(&self, id: &str, time: SystemTime) -> bool {
        self.state.lock().minions.get(id).is_some_and(|place| place.last_heard >= time)
    }

    /// How often a subscriber has come or gone.
    pub fn subscriber_changes(&self) -> u64 {
        self.state.lock().subscriber_changes
    }

    pub fn census(&self) -> Census {
        let mut state = self.state.lock();
        state.minions.retain(|id, place| place.open_connections > 0 || self.fleet.is_accepted(id.as_str()));
        let mut by_address: BTreeMap<IpAddr, Vec<(&MinionId, &LastSeen)>> = BTreeMap::new();
        for (id, place) in &state.minions {
            by_address.entry(place.address).or_default().push((id, place));
        }
        let mut census = Census::default();
        for (&address, minions) in &by_address {
            let subscribers = state.subscribers.get(&address).copied().unwrap_or(0);
            let is_one_each =
                subscribers == minions.len() && minions.iter().all(|(_, place)| place.open_connections > 0);
            for (id, place) in minions.iter().filter(|(id, _)| self.fleet.is_accepted(id.as_str())) {
                if is_one_each || minions.len() == 1 && subscribers > 0 {
                    census.present.insert((*id).clone(), address);
                // One that still talks to us may subscribe from another address, or at another node.
                } else if subscribers > 0 || place.open_connections > 0 {
                    census.uncertain.insert((*id).clone(), Some(address));
                }
            }
        }
        // Behind a balancer, a subscriber may have sent all its requests to other nodes.
        if self.fleet.config().store.is_some() && state.subscribers.values().sum::<usize>() > census.present.len() {
            let unheard = self.fleet.accepted().into_iter().filter(|id| !state.minions.contains_key(id));
            census.uncertain.extend(unheard.map(|id| (id, None)));
        }
        census
    }

    /// Right in number, for `max_minions` and the metrics. Where an address has more minions than subscribers, those
    /// with an open line come first, then the most recently heard.
    pub fn likely_connected(&self) -> Vec<MinionId> {
        let state = self.state.lock();
        let mut unclaimed = state.subscribers.clone();
        let mut minions = Vec::from_iter(&state.minions);
        minions.retain(|(id, place)| place.open_connections > 0 || self.fleet.is_accepted(id.as_str()));
        minions.sort_by_key(|(_, place)| Reverse((place.open_connections > 0, place.last_heard)));
        let mut connected = Vec::new();
        for (id, place) in minions {
            if let Some(count @ 1..) = unclaimed.get_mut(&place.address) {
                *count -= 1;
                connected.extend(self.fleet.is_accepted(id.as_str()).then(|| id.clone()));
            }
        }
        connected
    }
}

impl Drop for Subscriber<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        match state.subscribers.get_mut(&self.1) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = state.subscribers.remove(&self.1),
        }
        state.subscriber_changes += 1;
        state.has_changed = true;
    }
}

impl Drop for ConnectionGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        if let Some(place) = state.minions.get_mut(&self.1) {
            place.open_connections -= 1;
        }
        state.has_changed = true;
    }
}
