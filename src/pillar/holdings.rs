//! Which pillar each minion's daemon holds, as a digest that tells nothing of the pillar without the master's key.
//!
//! A daemon takes a pillar when it starts and when it refreshes. `saltutil.refresh_pillar` marks its request. A start's looks
//! like that of `salt-call` or of a state run, so it is only *offered*, and counts once the start's event follows. The refresh
//! after `saltutil.sync_*` or a change of grains has neither sign, so any other pillar that is sent casts doubt.

use std::time::{Duration, Instant};

use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use crate::model::MinionId;
use crate::model::text::hex;
use crate::wire::crypto::{self, MasterKey, SharedKey};

/// A start's event comes this soon after its pillar. A later one is that of a minion that has only reconnected.
const OFFER_LIFE: Duration = Duration::from_secs(120);
const DIGEST_BYTES: usize = 16;

/// Makes those digests, and keeps the recent offers.
pub struct Holdings {
    key: SharedKey,
    /// The oldest come first.
    offers: Mutex<LinkedHashMap<MinionId, (Offer, Instant)>>,
}

/// What a minion's first request after a sign-in asked for and got.
pub(super) struct Offer {
    pub digest: String,
    pub saltenv: Option<String>,
    pub pillarenv: Option<String>,
}

impl Holdings {
    pub fn new(master: &MasterKey) -> Result<Self, crypto::Error> {
        Ok(Holdings { key: master.derive(b"held pillar")?, offers: Mutex::default() })
    }

    /// With the id in it, equal digests do not show which minions share a pillar.
    pub fn digest(&self, id: &MinionId, packed: &[u8]) -> String {
        hex(&self.key.mac(&[id.as_str().as_bytes(), b"/", packed])[..DIGEST_BYTES])
    }

    /// `None` withdraws the minion's last offer.
    pub(super) fn note_offer(&self, id: &MinionId, offer: Option<Offer>) {
        let mut offers = self.offers.lock();
        offers.remove(id);
        while offers.front().is_some_and(|(_, (_, time))| time.elapsed() > OFFER_LIFE) {
            offers.pop_front();
        }
        offers.extend(offer.map(|offer| (id.clone(), (offer, Instant::now()))));
    }

    pub(super) fn take_offer(&self, id: &MinionId) -> Option<Offer> {
        self.offers.lock().remove(id).filter(|(_, time)| time.elapsed() <= OFFER_LIFE).map(|(offer, _)| offer)
    }
}
