//! What `salt-key` does. It works on the store alone; a running daemon notices.
//!
//! In Salt 3007: `salt.key.Key`.

use foldhash::HashSet;

use super::{Error, Fleet, VerifiedMinion};
use crate::config::Config;
use crate::events::audit;
use crate::model::pack::Map;
use crate::model::{MinionId, glob};
use crate::store::Stores;
use crate::store::disk::hex_digest;
pub use crate::store::keys::Status;
use crate::store::operator::Dropfile;
use crate::wire::crypto::{MinionKey, tidy_pem};

/// Minions' ids by the status of their keys.
pub type Listing = Vec<(Status, Vec<MinionId>)>;
/// Names with their keys or fingerprints, under `local` or the directory of a status.
pub type Sections = Vec<(&'static str, Vec<(String, String)>)>;

/// What an operator does to a key.
#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Accept,
    Reject,
    Delete,
}

/// Lists and changes keys for an operator.
pub struct KeyAdmin<'c> {
    config: &'c Config,
    stores: Stores,
    hash_type: &'c str,
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Action::Accept => "accept",
            Action::Reject => "reject",
            Action::Delete => "delete",
        }
    }

    /// The tag and data that announce it.
    pub fn event(self, id: &MinionId) -> (&'static str, Map) {
        ("salt/key", Map::new().with("result", true).with("act", self.name()).with("id", id))
    }

    /// The statuses that it applies to, given those that the operator asked to include.
    pub fn scope(self, is_included: impl Fn(Status) -> bool) -> Vec<Status> {
        let applies = |&status: &Status| match (self, status) {
            (Action::Delete, _) | (_, Status::Pending) => true,
            (Action::Accept, Status::Accepted) | (Action::Reject, Status::Rejected) => false,
            _ => is_included(status),
        };
        Status::ALL.into_iter().filter(applies).collect()
    }
}

impl<'c> KeyAdmin<'c> {
    pub fn new(config: &'c Config, stores: Stores) -> Self {
        KeyAdmin { config, stores, hash_type: config.hash_type }
    }

    /// For fingerprints by another digest than the configured one.
    pub fn hashing(self, hash_type: Option<&'c str>) -> Self {
        KeyAdmin { hash_type: hash_type.unwrap_or(self.hash_type), ..self }
    }

    pub fn list(&self, statuses: &[Status]) -> Result<Listing, Error> {
        let of = |&status: &Status| {
            let mut ids = self.stores.keys.list(status)?;
            ids.sort_by_cached_key(|id| (id.as_str().to_lowercase(), id.clone()));
            Ok((status, ids))
        };
        statuses.iter().map(of).collect()
    }

    /// `globs` are separated by commas. Statuses without a match are left out.
    pub fn matching(&self, statuses: &[Status], globs: &str) -> Result<Listing, Error> {
        let mut listing = self.list(statuses)?;
        for (_, ids) in listing.iter_mut() {
            ids.retain(|id| matches_any(globs, id.as_str()));
        }
        listing.retain(|(_, ids)| !ids.is_empty());
        Ok(listing)
    }

    /// The public keys of minions, as they are on file.
    pub fn texts(&self, globs: &str) -> Result<Sections, Error> {
        self.describe(globs, |pem| Ok(String::from_utf8_lossy(&pem.unwrap_or_default()).into_owned()))
    }

    pub fn fingerprints(&self, globs: &str) -> Result<Sections, Error> {
        let mut sections = self.describe(globs, |pem| self.fingerprint(pem))?;
        let mut local = Vec::new();
        for (name, file) in self.stores.keys.local_files()?.into_iter().filter(|(name, _)| matches_any(globs, name)) {
            local.push((name, self.fingerprint(file.read()?)?));
        }
        local.sort();
        sections.extend((!local.is_empty()).then_some(("local", local)));
        Ok(sections)
    }

    pub fn apply(&self, action: Action, status: Status, id: &MinionId) -> Result<(), Error> {
        match action {
            Action::Accept => {
                if let Some(pem) = self.stores.keys.read(status, id)? {
                    MinionKey::from_pem(&tidy_pem(&pem))?;
                }
                Ok(self.stores.keys.change_status(id, status, Status::Accepted)?)
            }
            Action::Reject => Ok(self.stores.keys.change_status(id, status, Status::Rejected)?),
            Action::Delete => Ok(self.stores.keys.remove(status, id)?),
        }
    }

    /// After keys were rejected or deleted: asks for a new publish key, and forgets minions that have no key.
    pub fn finish(&self, action: Action, preserve_cache: bool) -> Result<(), Error> {
        // With several nodes, the store knows that a rotation is due.
        if action != Action::Accept && self.config.rotate_aes_key && self.stores.replication.is_local() {
            Dropfile::new(&self.config.cachedir).write(&self.config.id)?;
        }
        if action != Action::Accept && !preserve_cache && !self.config.preserve_minion_cache {
            let known: HashSet<_> = self.list(&Status::ALL)?.into_iter().flat_map(|(_, ids)| ids).collect();
            self.stores.minion_data.retain(|id| known.contains(id))?;
        }
        Ok(self.stores.replication.flush()?)
    }

    fn describe(
        &self,
        globs: &str,
        text: impl Fn(Option<Vec<u8>>) -> Result<String, Error>,
    ) -> Result<Sections, Error> {
        let section = |(status, ids): (Status, Vec<MinionId>)| {
            let of = |id: &MinionId| Ok((id.to_string(), text(self.stores.keys.read(status, id)?)?));
            Ok((status.directory(), ids.iter().map(of).collect::<Result<_, Error>>()?))
        };
        self.matching(&Status::ALL, globs)?.into_iter().map(section).collect()
    }

    /// The digest of the lines between the first and the last, in pairs of digits.
    pub fn fingerprint(&self, pem: Option<Vec<u8>>) -> Result<String, Error> {
        let pem = tidy_pem(&pem.unwrap_or_default());
        let lines: Vec<_> = pem.split_inclusive('\n').filter(|line| !line.trim().is_empty()).collect();
        let body = lines.get(1..lines.len().saturating_sub(1)).unwrap_or_default().concat();
        let digest = hex_digest(self.hash_type, body.as_bytes())
            .map_err(crate::store::Error::to("take a fingerprint in", &self.config.pki_dir))?;
        Ok((0..digest.len()).step_by(2).map(|at| &digest[at..at + 2]).collect::<Vec<_>>().join(":"))
    }
}

impl Fleet {
    /// A minion asks for its own key to be deleted.
    pub fn revoke(&self, minion: &VerifiedMinion, preserve_cache: bool) -> Result<(), Error> {
        let config = self.config();
        let admin = KeyAdmin::new(&config, self.stores.clone());
        let id = minion.id();
        if !config.keys.allow_minion_key_revoke {
            tracing::warn!("Refused 'revoke_auth' from {id}: allow_minion_key_revoke is off");
            return Ok(());
        }
        [Status::Accepted, Status::Denied]
            .into_iter()
            .try_for_each(|status| admin.apply(Action::Delete, status, id))?;
        audit::changed_key(&format!("minion {id}"), Action::Delete.name(), id);
        let (tag, data) = Action::Delete.event(id);
        self.events.fire(tag, || data);
        admin.finish(Action::Delete, preserve_cache)
    }
}

fn matches_any(globs: &str, name: &str) -> bool {
    globs.split(',').any(|pattern| glob::matches(pattern, name))
}
