//! What is on disk about a minion's pillar requests, from which its pillar can be rendered while it is away.

use std::sync::Arc;

use crate::model::{MinionId, Packed};
use crate::sls::Request;
use crate::store::Stores;
use crate::store::minion_data::{MinionData, Part};
use crate::store::pillar_errors::PillarErrors;

/// What a minion's daemon sends when it asks for its pillar.
pub struct Minion {
    pub id: MinionId,
    /// A packed map; `None` if the minion has never asked.
    pub grains: Option<Vec<u8>>,
    pub saltenv: Option<String>,
    pub pillarenv: Option<String>,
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
                return Ok(Minion {
                    id: id.clone(),
                    grains: mark.grains,
                    saltenv: mark.saltenv,
                    pillarenv: mark.pillarenv,
                });
            }
            let grains = self.data.read(id, Part::Grains)?;
            let last_request = self.data.read_last_request(id)?;
            Ok(Minion { id: id.clone(), grains, saltenv: last_request.saltenv, pillarenv: last_request.pillarenv })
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
            extra: None,
        }
    }
}
