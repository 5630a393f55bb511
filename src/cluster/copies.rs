//! Reacting once to an event that a minion sends to every node, and again each time that it happens anew.
//!
//! Events have no id. One counts as a copy if another node has just reacted to the same content, unless the minion has
//! said something else under that tag in between, as a beacon does that goes down, up and down again.

use std::net::SocketAddr;

use crate::config::Limits;
use crate::events::Sending;
use crate::model::pack::{Map, Pack};
use crate::model::text::hex;
use crate::model::{Fields, MinionId, Packed};
use crate::store::replication::{Claim, ClusterError, Replication};
use crate::util::cache::Cache;
use crate::wire::crypto::sha256;

/// Tells the first of an event's copies from the rest.
pub struct Copies {
    replication: Replication,
    /// For each minion whose last event was a copy, the connection that it came on. That connection has fallen behind,
    /// so its next event may be a copy too, however late it is.
    behind: Cache<SocketAddr>,
}

impl Copies {
    pub fn new(limits: &Limits, replication: Replication) -> Self {
        Copies { replication, behind: Cache::new("event_copies", limits.replay_cache_bytes) }
    }

    /// Blocks. Without the store, nothing is a copy.
    pub fn is_copy(&self, minion: &MinionId, sending: Option<Sending>, tag: &str, data: Packed<'_>) -> bool {
        let Some(client) = self.replication.client() else { return false };
        let key = minion.as_str().as_bytes();
        let in_time = sending.filter(|sending| self.behind.get(key) != Some(sending.connection));
        let topic = Map::new().with("minion", minion).with("tag", tag);
        let claim = Claim {
            topic: hex(&sha256(&topic.packed())),
            event: hex(&sha256(&topic.with("data", content(minion, tag, data)).finish())),
            time: in_time.and_then(|sending| sending.time.try_into().ok()),
        };
        let is_copy = client.claim(claim) == Err(ClusterError::Conflict);
        match sending {
            Some(sending) if is_copy => self.behind.insert(key, sending.connection, size_of::<SocketAddr>()),
            Some(_) => self.behind.remove(key),
            None => {}
        }
        is_copy
    }
}

/// What all copies of an event have in common.
fn content(minion: &MinionId, tag: &str, data: Packed<'_>) -> Option<Map> {
    // Each master is told of a start with another time in it.
    if tag == "minion_start" || tag == format!("salt/minion/{minion}/start") {
        return None;
    }
    let data = Fields::parse(data.raw()).ok()?;
    // A single event is its whole request, which the minion stamps and signs anew for each master.
    let is_request = data.str("cmd") == Some("_minion_event");
    Some(Map::copy_of(&data, if is_request { &["_stamp", "ts", "sig"] } else { &["_stamp"] }))
}
