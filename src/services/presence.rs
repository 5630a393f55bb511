//! Which accepted minions are connected to the publish port.
//!
//! ZeroMQ's subscribers give no name, so each is put down to a minion that last spoke from its address.
//! That is fit for reports and `max_minions`, never for a decision about trust.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;

use super::events::Events;
use super::keys::Fleet;
use crate::model::MinionId;
use crate::model::pack::Map;

pub struct Presence {
    fleet: Arc<Fleet>,
    state: Mutex<State>,
    /// Those in the last `salt/presence/present`.
    announced: Mutex<BTreeSet<MinionId>>,
}

#[derive(Default)]
struct State {
    /// How many there are at each address.
    subscribers: BTreeMap<IpAddr, usize>,
    minions: BTreeMap<MinionId, Whereabouts>,
    has_changed: bool,
}

struct Whereabouts {
    address: IpAddr,
    last_heard: SystemTime,
    /// Connections to the request port on which it has proved itself. A running minion keeps one.
    open_lines: usize,
}

/// Counts a subscriber until it is dropped.
pub struct Subscriber<'p>(&'p Presence, IpAddr);

/// Counts a minion's connection to the request port until it is dropped.
pub struct Line<'p>(&'p Presence, MinionId);

impl Presence {
    /// `known` is where and when minions were last heard before this start.
    pub fn new(fleet: Arc<Fleet>, known: Vec<(MinionId, IpAddr, SystemTime)>) -> Self {
        let minions =
            known.into_iter().map(|(id, address, last_heard)| (id, Whereabouts { address, last_heard, open_lines: 0 }));
        let state = Mutex::new(State { minions: minions.collect(), ..State::default() });
        Presence { fleet, state, announced: Mutex::default() }
    }

    pub fn subscriber(&self, address: IpAddr) -> Subscriber<'_> {
        let (mut state, address) = (self.state.lock(), address.to_canonical());
        *state.subscribers.entry(address).or_default() += 1;
        state.has_changed = true;
        Subscriber(self, address)
    }

    /// Notes a verified request. `line` belongs to the connection that it came on. Gives the minion's open lines.
    pub fn hear<'p>(&'p self, id: &MinionId, address: IpAddr, line: &mut Option<Line<'p>>) -> usize {
        line.take_if(|line| line.1 != *id);
        let (mut state, address, last_heard) = (self.state.lock(), address.to_canonical(), SystemTime::now());
        let place = state.minions.entry(id.clone()).or_insert(Whereabouts { address, last_heard, open_lines: 0 });
        *place = Whereabouts { address, last_heard, open_lines: place.open_lines + usize::from(line.is_none()) };
        line.get_or_insert_with(|| Line(self, id.clone()));
        place.open_lines
    }

    /// Whether a connection has come or gone since the last call.
    pub fn take_change(&self) -> bool {
        std::mem::take(&mut self.state.lock().has_changed)
    }

    /// Fires Salt's `presence_events`.
    pub fn announce(&self, events: &Events) {
        let present: BTreeSet<_> = self.connected().into_iter().map(|(id, _)| id).collect();
        let mut announced = self.announced.lock();
        if present != *announced {
            let (new, lost) = (Vec::from_iter(&present - &announced), Vec::from_iter(&*announced - &present));
            events.fire_here("salt/presence/change", Map::new().with("new", &new[..]).with("lost", &lost[..]));
        }
        events.fire_here("salt/presence/present", Map::new().with("present", &Vec::from_iter(&present)[..]));
        *announced = present;
    }

    /// Sorted. Where an address has more minions than subscribers, those with an open line come first, then the
    /// most recently heard.
    pub fn connected(&self) -> Vec<(MinionId, IpAddr)> {
        let mut state = self.state.lock();
        state.minions.retain(|id, place| place.open_lines > 0 || self.fleet.is_accepted(id.as_str()));
        let (mut unclaimed, mut minions) = (state.subscribers.clone(), Vec::from_iter(&state.minions));
        minions.sort_by_key(|(_, place)| Reverse((place.open_lines > 0, place.last_heard)));
        let mut connected = Vec::new();
        for (id, place) in minions {
            if let Some(count @ 1..) = unclaimed.get_mut(&place.address) {
                *count -= 1;
                connected.extend(self.fleet.is_accepted(id.as_str()).then(|| (id.clone(), place.address)));
            }
        }
        connected.sort();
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
        state.has_changed = true;
    }
}

impl Drop for Line<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        if let Some(place) = state.minions.get_mut(&self.1) {
            place.open_lines -= 1;
        }
        state.has_changed = true;
    }
}
