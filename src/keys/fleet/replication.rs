//! The publish key of several nodes. Whichever finds a rotation due writes it to the store, and all adopt it from there.

use std::sync::Arc;

use tracing::{info, warn};

use super::Fleet;
use crate::keys::Error;
use crate::keys::ledger::PublishKey;
use crate::model::pack::Map;
use crate::store::replication::{ClusterClient, ClusterError, Condition, Secrets, Stream};

impl Fleet {
    /// Takes the cluster's publish key and session secret for this node's own. `is_rotation` is false at a start.
    pub fn adopt(&self, secrets: &Secrets, is_rotation: bool) -> Result<(), Error> {
        // A minion whose key has just gone must not get the new one by a sign-in that is under way.
        _ = self.refresh().inspect_err(|error| warn!("The accepted keys may be out of date: {error}"));
        let mut ledger = self.ledger.lock();
        *self.session_secret.write() = secrets.session_secret.clone();
        ledger.session_secret = secrets.session_secret.clone();
        *self.publish_key.write() = Arc::new(PublishKey::of(&self.master, secrets.publish_key.clone(), secrets.made)?);
        if is_rotation {
            self.round.lock().note_shared_rotation();
            info!("Rotated the publish key");
        }
        _ = self.save(&mut ledger).inspect_err(|error| warn!("The new publish key is not saved yet: {error}"));
        Ok(())
    }

    /// Does any rotation that is due, once minions have had time to sign in after the one before. Gives the key epoch in
    /// which no more is due.
    pub fn settle_publish_key(&self, client: &ClusterClient) -> Result<i64, Error> {
        loop {
            let mut status = client.status();
            if let Some(outage) = status.of(Stream::Control).outage.take() {
                return Err(ClusterError::Unavailable(outage).into());
            }
            let has_lost_holder = self.config().rotate_aes_key && status.key_epoch > status.secrets_seq;
            let held_until = {
                let round = self.round.lock();
                if !has_lost_holder && !round.rotation_is_owed {
                    return Ok(status.key_epoch);
                }
                round.held_until(self.longest_hold())
            };
            if let Some(end) = held_until {
                std::thread::sleep(end.saturating_duration_since(std::time::Instant::now()));
                continue;
            }
            let secrets = Secrets::fresh(self.session_secret.read().clone())?;
            let condition = Condition { key_epoch: Some(status.key_epoch), ..Condition::default() };
            match client.commit(vec![secrets.record()], condition) {
                Ok(()) => self.events.fire("key", || Map::new().with("rotate_aes_key", true)),
                // Another node has rotated, or removed a key, in the meantime.
                Err(ClusterError::Conflict) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}
