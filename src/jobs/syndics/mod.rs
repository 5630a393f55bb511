//! Being the master of masters: which keys are those of syndics, and whom a syndic may speak for.
//!
//! A syndic signs in like any minion, and Salt lets every minion forward returns. Here a key is a syndic's only if the
//! operator names it, if it was one under Salt, or if it is new and the first start that it announces is a syndic's.
//! So a minion that is broken into cannot become one, unless it can get a new key accepted.

mod events;
mod returns;

use std::net::IpAddr;

use tracing::warn;

use super::Jobs;
use crate::events::pace::Pace;
use crate::events::{ProvenMinion, audit};
use crate::model::{MinionId, glob};
use crate::store::minion_data::Part;
use crate::store::syndics::{Standing, SyndicMarks};

/// A sender that has been found to be a syndic.
pub struct Syndic {
    id: MinionId,
    standing: Standing,
}

/// Why what a sender forwards is not taken.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("this master takes nothing from syndics; set order_masters")]
    NotOrdering,
    #[error("it is not known as a syndic; if it is one, name it under saltern: syndics")]
    NotSyndic,
    #[error("{0} has a key here, and only a syndic that is named under saltern: syndics may speak for such a minion")]
    OwnMinion(MinionId),
}

/// The source of one forwarded return or event. A syndic carries a whole fleet's, so each has a minion's full allowance.
struct Forwarded(MinionId, Pace);

impl Forwarded {
    fn of(id: &MinionId) -> Self {
        Forwarded(id.clone(), Pace::default())
    }
}

impl ProvenMinion for Forwarded {
    fn id(&self) -> &MinionId {
        &self.0
    }

    fn pace(&self) -> &Pace {
        &self.1
    }
}

impl Jobs {
    /// Reads the disk.
    pub fn syndic(&self, id: &MinionId) -> Result<Syndic, Refusal> {
        let options = self.config.syndics.as_ref().ok_or(Refusal::NotOrdering)?;
        let standing = match &options.named {
            Some(names) => names.iter().any(|name| glob::matches(name, id.as_str())).then_some(Standing::Named),
            None => self.marks().standing(id),
        };
        Ok(Syndic { id: id.clone(), standing: standing.ok_or(Refusal::NotSyndic)? })
    }

    /// Whether a syndic was last heard from there. Reads the disk.
    pub fn has_syndic_at(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        self.activity.last_seen().iter().any(|(id, seen_at, _)| *seen_at == address && self.syndic(id).is_ok())
    }

    /// For the first request that this master gets from an id. Reads the disk.
    pub fn meet(&self, id: &MinionId) {
        // Without grains, a minion from Salt's time cannot be told from a new one; nor can one of another node.
        let is_new = self.replication.is_local() && matches!(self.selector.cached(id, Part::Grains), Ok(None));
        if is_new {
            self.newcomers.lock().insert(id.clone());
        }
    }

    /// It has done what only a minion does, and so cannot declare itself a syndic any more.
    pub(super) fn note_minion(&self, id: &MinionId) {
        if self.config.syndics.is_some() {
            self.newcomers.lock().remove(id);
        }
    }

    fn note_syndic_start(&self, id: &MinionId) {
        let is_new = self.newcomers.lock().remove(id);
        let may_declare = is_new && self.config.syndics.as_ref().is_some_and(|options| options.named.is_none());
        match self.syndic(id) {
            Ok(syndic) => self.mark(&syndic),
            Err(Refusal::NotSyndic) if may_declare => {
                audit::declared_syndic(id);
                self.mark(&Syndic { id: id.clone(), standing: Standing::SelfDeclared });
            }
            Err(refusal) => warn!("{id} has started as a syndic, but what it forwards will be refused: {refusal}"),
        }
    }

    fn mark(&self, syndic: &Syndic) {
        if self.marks().standing(&syndic.id).is_none()
            && let Err(error) = self.marks().mark(&syndic.id, syndic.standing)
        {
            warn!("{} is not recorded as a syndic: {error}", syndic.id);
        }
    }

    fn marks(&self) -> SyndicMarks {
        SyndicMarks::new(&self.config)
    }

    /// A syndic's host often runs a minion of the lower master, under the same id.
    fn may_speak_for(&self, syndic: &Syndic, minion: &str) -> bool {
        syndic.standing == Standing::Named || minion == syndic.id.as_str() || !self.fleet.is_accepted(minion)
    }
}
