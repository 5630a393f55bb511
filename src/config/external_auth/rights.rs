//! One item in the list of a user's or a group's rights.

use std::fmt;
use std::hash::{Hash, Hasher};

use crate::config::acl::{Flaw, Grant, one_or_many, sole_entry};
use crate::model::pack::Pack;
use crate::model::{Arena, Packed, Value};

/// One right, both as it was written and as it is checked.
pub struct Right {
    /// Packed, for showing to its holder.
    pub written: Vec<u8>,
    pub reach: Reach,
}

/// What a right allows: functions on minions, or functions on the master.
pub enum Reach {
    Minions(Vec<Grant>),
    /// `@runner`, `@wheel`, or `@` and a module of either. Without `functions`, all of it.
    Master {
        name: String,
        functions: Option<Vec<Grant>>,
    },
}

/// What a back end itself gave at a login, in place of the rights under `external_auth`.
pub struct GivenRights {
    pub packed: Vec<u8>,
    pub rights: Vec<Right>,
}

impl GivenRights {
    const MOST_BYTES: usize = 64 << 10;

    pub fn none() -> GivenRights {
        GivenRights { packed: Packed::EMPTY_ARRAY.packed(), rights: Vec::new() }
    }

    pub fn read(list: Packed<'_>) -> Result<GivenRights, String> {
        if !list.is_array() || list.raw().len() > GivenRights::MOST_BYTES {
            return Err(format!("its acl gave no list, or one of more than {} bytes", GivenRights::MOST_BYTES));
        }
        let arena = Arena::default();
        let rights = list.items().map(|entry| Right::read(entry.to_value(&arena))).collect::<Result<_, _>>();
        let rights = rights.map_err(|flaw| format!("its acl gave a faulty entry: {flaw}"))?;
        Ok(GivenRights { packed: list.raw().into(), rights })
    }
}

impl PartialEq for GivenRights {
    fn eq(&self, other: &Self) -> bool {
        self.packed == other.packed
    }
}

impl Eq for GivenRights {}

impl Hash for GivenRights {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.packed.hash(state);
    }
}

impl fmt::Debug for GivenRights {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} rights", self.rights.len())
    }
}

impl Right {
    pub(super) fn read(entry: Value<'_>) -> Result<Right, Flaw> {
        let (key, functions) = match entry {
            Value::Str(text) => (text.to_owned(), None),
            _ => sole_entry(entry).map(|(key, functions)| (key, Some(one_or_many(functions))))?,
        };
        let grants = |functions: Vec<_>| functions.into_iter().map(|one| Grant::of_function(None, one)).collect();
        let reach = match key.strip_prefix('@') {
            Some(name) => Reach::Master { name: name.into(), functions: functions.map(grants).transpose()? },
            None => Reach::Minions(Grant::read(entry)?),
        };
        Ok(Right { written: entry.packed(), reach })
    }

    pub fn on_minions(&self) -> &[Grant] {
        match &self.reach {
            Reach::Minions(grants) => grants,
            Reach::Master { .. } => &[],
        }
    }

    pub(super) fn takes_minions_from_ldap(&self) -> bool {
        self.on_minions().iter().filter_map(|grant| grant.target.as_deref()).any(|target| target.starts_with("ldap("))
    }
}
