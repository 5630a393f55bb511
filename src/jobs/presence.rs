//! Who is present, with a ping for the minions of which the connections do not tell.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::Jobs;
use super::follow::Plan;
use crate::keys::presence::{Census, Presence};
use crate::model::MinionId;
use crate::model::pack::Map;

/// Fires Salt's `presence_events`, and remembers the last `salt/presence/present`.
#[derive(Default)]
pub struct PresenceEvents {
    present: BTreeSet<MinionId>,
    /// [`Presence::subscriber_changes`] as it was then.
    subscriber_changes: u64,
}

impl Jobs {
    /// The minions that are present, with the uncertain ones that answer a ping. Blocks as long as `salt` would wait.
    pub fn present(
        &self,
        census: Census,
        user: &str,
        plan: &Plan,
    ) -> Result<BTreeMap<MinionId, Option<IpAddr>>, String> {
        let Census { present, mut uncertain } = census;
        let answers = self.ping(&Vec::from_iter(uncertain.keys().cloned()), user, plan)?;
        uncertain.retain(|id, _| answers.get(id.as_str()).is_some_and(Option::is_some));
        Ok(present.into_iter().map(|(id, address)| (id, Some(address))).chain(uncertain).collect())
    }
}

impl PresenceEvents {
    /// Pings again only if a subscriber has come or gone, or did not answer.
    pub fn fire(&mut self, presence: &Presence, jobs: &Jobs) -> Result<(), String> {
        let subscriber_changes = presence.subscriber_changes();
        let census = presence.census();
        let still_present = self.present.iter().filter(|id| census.uncertain.contains_key(*id));
        let still_present: BTreeSet<_> = census.present.keys().chain(still_present).cloned().collect();
        let is_unchanged = subscriber_changes == self.subscriber_changes;
        let present = if is_unchanged && still_present.len() >= presence.likely_connected().len() {
            still_present
        } else {
            jobs.present(census, &jobs.config.user, &Plan::new(&jobs.config))?.into_keys().collect()
        };
        if present != self.present {
            let new = Vec::from_iter(&present - &self.present);
            let lost = Vec::from_iter(&self.present - &present);
            jobs.events.fire_here("salt/presence/change", Map::new().with("new", &new[..]).with("lost", &lost[..]));
        }
        jobs.events.fire_here("salt/presence/present", Map::new().with("present", &Vec::from_iter(&present)[..]));
        *self = PresenceEvents { present, subscriber_changes };
        Ok(())
    }
}
