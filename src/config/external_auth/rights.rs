//! One item in the list of a user's or a group's rights.

use crate::config::acl::{Flaw, Grant, one_or_many, sole_entry};
use crate::model::Value;
use crate::model::pack::Pack;

pub struct Right {
    /// Packed, for showing to its holder.
    pub written: Vec<u8>,
    pub reach: Reach,
}

pub enum Reach {
    Minions(Vec<Grant>),
    /// `@runner`, `@wheel`, or `@` and a module of either. Without `functions`, all of it.
    Master {
        name: String,
        functions: Option<Vec<Grant>>,
    },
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
