//! The returns of chosen jobs, for the queue. It waits for days, so it must not be a listener that gets every event.

use std::collections::BTreeMap;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::ending::failure;
use super::running::Running;
use crate::model::{Fields, Jid, MinionId, Packed};

/// Keeps what is heard of the jobs that it is told to watch, until that is taken.
#[derive(Default)]
pub struct Watch(Mutex<HashMap<String, BTreeMap<String, Heard>>>);

/// One minion's return.
pub struct Heard {
    pub failure: Option<String>,
    /// For `saltutil.find_job`, that the job is running.
    pub is_truthy: bool,
    /// For `saltutil.running`.
    pub has_state_job: bool,
}

impl Watch {
    pub fn add(&self, jid: &str) {
        self.0.lock().entry(jid.into()).or_default();
    }

    pub fn retain(&self, is_wanted: impl Fn(&str) -> bool) {
        self.0.lock().retain(|jid, _| is_wanted(jid));
    }

    /// By minion.
    pub fn take(&self, jid: &str) -> BTreeMap<String, Heard> {
        self.0.lock().get_mut(jid).map(std::mem::take).unwrap_or_default()
    }

    pub(super) fn note(&self, jid: &str, id: &MinionId, load: &Fields<'_>) {
        let is_watched = self.0.lock().contains_key(jid);
        let Some(Ok(job)) = is_watched.then(|| Jid::new(jid)) else { return };
        let result = load.raw("return").unwrap_or(Packed::NIL);
        let heard = Heard {
            failure: failure(load, &job, id.as_str(), load),
            is_truthy: result.is_truthy(),
            has_state_job: Running::read(result).has_state_job(),
        };
        if let Some(all) = self.0.lock().get_mut(jid) {
            all.entry(id.to_string()).or_insert(heard);
        }
    }
}
