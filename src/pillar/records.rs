//! What is on disk about a minion's pillar requests, from which its pillar can be rendered while it is away.

use std::sync::Arc;

use crate::model::{MinionId, Packed};
use crate::sls::Request;
use crate::store::Stores;
use crate::store::minion_data::{LastRequest, MinionData, Part};
use crate::store::pillar_errors::{Mark, PillarErrors};

/// What a minion's daemon sends when it asks for its pillar.
pub struct Minion {
    pub id: MinionId,
    /// A packed map; `None` if the minion has never asked.
    pub grains: Option<Vec<u8>>,
    pub saltenv: Option<String>,
    pub pillarenv: Option<String>,
    /// `extra_minion_data`, as a packed map.
    pub extra: Option<Vec<u8>>,
}

/// What is on disk about minions.
#[derive(Clone)]
pub struct Records {
    pub data: Arc<MinionData>,
    pub marks: PillarErrors,
}

impl Records {
    pub fn new(stores: &Stores) -> Self {
        Records { data: stores.minion_data.clone(), marks: stores.pillar_errors.clone() }
    }

    pub fn minion(&self, id: &MinionId) -> Result<Minion, String> {
        let read = || {
            if let Some(mark) = self.marks.read(id).ok().flatten().filter(|mark| mark.grains.is_some()) {
                let Mark { grains, saltenv, pillarenv, .. } = mark;
                return Ok(Minion { id: id.clone(), grains, saltenv, pillarenv, extra: None });
            }
            let grains = self.data.read(id, Part::Grains)?;
            let LastRequest { saltenv, pillarenv, extra, .. } = self.data.read_last_request(id)?;
            Ok(Minion { id: id.clone(), grains, saltenv, pillarenv, extra })
        };
        read().map_err(|error: crate::store::Error| error.to_string())
    }
}

impl Minion {
    pub fn request(&self) -> Request<'_> {
        let grains = self.grains.as_deref().and_then(|grains| Packed::parse(grains).ok());
        Request {
            id: self.id.clone(),
            grains: grains.unwrap_or(Packed::EMPTY_MAP),
            saltenv: self.saltenv.clone(),
            pillarenv: self.pillarenv.clone(),
            overrides: None,
            extra: self.extra.as_deref().and_then(|extra| Packed::parse(extra).ok()),
        }
    }
}
