//! The publish key of several nodes. Whichever finds a rotation due writes it to the store, and all adopt it from there.

use std::sync::Arc;

use tracing::{info, warn};

use super::Fleet;
use crate::keys::Error;
use crate::keys::ledger::PublishKey;
use crate::model::pack::Map;
use crate::store::shared::{Condition, Link, Secrets};

impl Fleet {
    /// `is_rotation` is false at a start.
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

    /// Does any rotation that is due, once the one before has had its time. Gives the guard under which none is due.
    pub fn settle_publish_key(&self, link: &Link) -> Result<i64, Error> {
        loop {
            let standing = link.standing();
            if let Some(trouble) = standing.trouble {
                return Err(Error::Shared(trouble));
            }
            let has_lost_holder = self.config().rotate_aes_key && standing.guard > standing.secrets_seq;
            let held_until = {
                let round = self.round.lock();
                if !has_lost_holder && !round.rotation_is_owed {
                    return Ok(standing.guard);
                }
                round.held_until(self.longest_hold())
            };
            if let Some(end) = held_until {
                std::thread::sleep(end.saturating_duration_since(std::time::Instant::now()));
                continue;
            }
            let secrets = Secrets::fresh(self.session_secret.read().clone())?;
            let condition = Condition { guard: Some(standing.guard), ..Condition::default() };
            if link.commit(vec![secrets.record()], condition).map_err(Error::Shared)? {
                self.events.fire("key", || Map::new().with("rotate_aes_key", true));
            }
        }
    }
}
