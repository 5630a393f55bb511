//! Whose rights a rollout or a queued job runs with. They are checked again each time that it is sent.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::backends::{LoginError, groups_now};
use super::{Access, AccessError, Principal, without_credentials};
use crate::config::external_auth::rights::GivenRights;
use crate::model::pack::{Map, encode};
use crate::model::text::shorten;
use crate::model::{Fields, MinionId, Packed};

/// Somebody who lacks the root key, or does not use it.
#[derive(Serialize, Deserialize)]
pub struct Author {
    name: String,
    /// `None` for a user of `publisher_acl`.
    eauth: Option<String>,
    groups: Vec<String>,
    #[serde(with = "serde_bytes")]
    given: Option<Vec<u8>>,
}

impl Author {
    pub fn of_login(Principal { name, eauth, groups, given }: &Principal) -> Vec<u8> {
        let given = given.as_ref().map(|given| given.packed.clone());
        encode(&Author { name: name.clone(), eauth: Some(eauth.clone()), groups: groups.clone(), given })
    }

    pub(super) fn of_account(name: &str) -> Vec<u8> {
        encode(&Author { name: name.into(), eauth: None, groups: Vec::new(), given: None })
    }
}

/// What an author may do now.
pub struct Rights<'r> {
    access: &'r Access,
    holder: Holder,
}

/// An author, with all that the configuration does not say of them.
#[derive(Clone)]
pub enum Holder {
    Root,
    Account(String),
    Login(Principal),
}

impl Access {
    /// Blocks if Python gives the rights. `author` is packed, and empty for a holder of the root key.
    pub fn rights_of(&self, author: &[u8]) -> Result<Rights<'_>, AccessError> {
        Ok(self.rights_held_by(self.with_given_rights(self.as_stored(author)?)?))
    }

    /// Blocks while it asks the back end too, since the groups of the login may be weeks old.
    pub fn look_up(&self, author: &[u8]) -> Result<Holder, AccessError> {
        let mut holder = self.as_stored(author)?;
        if let Holder::Login(Principal { name, eauth, groups, .. }) = &mut holder
            && let Some(backend) = self.config.external_auth.backend(eauth).filter(|_| !groups.is_empty())
        {
            let now = groups_now(backend, name, self.config.limits.login_seconds);
            let unavailable = |(LoginError::Wrong(cause) | LoginError::Broken(cause))| AccessError::Unavailable(cause);
            if let Some(now) = now.map_err(unavailable)? {
                *groups = now;
            }
        }
        self.with_given_rights(holder)
    }

    pub fn rights_held_by(&self, holder: Holder) -> Rights<'_> {
        Rights { access: self, holder }
    }

    fn as_stored(&self, author: &[u8]) -> Result<Holder, AccessError> {
        if author.is_empty() {
            return Ok(Holder::Root);
        }
        let Author { name, eauth, groups, given } =
            rmp_serde::from_slice(author).map_err(|_| AccessError::Field("author"))?;
        let Some(eauth) = eauth else { return Ok(Holder::Account(name)) };
        let given = given.map(|given| Packed::parse(&given).ok().and_then(|list| GivenRights::read(list).ok()));
        let given = given.map(|given| Arc::new(given.unwrap_or_else(GivenRights::none)));
        self.config.external_auth.backend(&eauth).ok_or(AccessError::BadLogin)?;
        Ok(Holder::Login(Principal { name, eauth, groups, given }))
    }

    fn with_given_rights(&self, mut holder: Holder) -> Result<Holder, AccessError> {
        if let Holder::Login(principal) = &mut holder
            && self.has_changing_rights(principal)
        {
            principal.given = self.rights_now(principal).map_err(AccessError::Unavailable)?;
        }
        Ok(holder)
    }
}

impl Rights<'_> {
    /// Gives the packed request to publish, in the name of its `user` or of the author.
    pub fn authorize(&self, load: Map) -> Result<Vec<u8>, AccessError> {
        let packed = load.finish();
        let load = Fields::parse(&packed).map_err(|_| AccessError::Field("load"))?;
        let access = self.access;
        match &self.holder {
            Holder::Root => {
                access.check_blacklists(load.str("user"), &load)?;
                Ok(without_credentials(&load, load.str("user").unwrap_or(&access.config.user), None))
            }
            Holder::Account(name) => {
                // Under `sudo_acl` the blacklist knows it as `sudo_NAME`.
                let user = load.str("user").unwrap_or(name);
                access.check_blacklists(Some(user), &load)?;
                Ok(without_credentials(&load, user, access.check_publisher_acl(name, &load)?))
            }
            Holder::Login(principal) => access.authorize_job(principal, &load),
        }
    }

    pub fn sees_all_jobs(&self) -> bool {
        match &self.holder {
            Holder::Root => true,
            Holder::Account(_) => false,
            Holder::Login(principal) => self.access.sees_all_jobs(principal),
        }
    }

    pub fn owns(&self, user: &str) -> bool {
        match &self.holder {
            Holder::Root => true,
            Holder::Account(name) => name == user.strip_prefix("sudo_").unwrap_or(user),
            Holder::Login(principal) => principal.name == user,
        }
    }

    pub fn may_call_runner(&self, name: &str) -> bool {
        match &self.holder {
            Holder::Root => true,
            Holder::Account(_) => false,
            Holder::Login(principal) => {
                self.access.authorize_runner(principal, name, Packed::EMPTY_ARRAY, Packed::EMPTY_MAP).is_ok()
            }
        }
    }

    /// Those of `minions` whose states the author could run, and so see fail. Seeing all jobs is enough only if they were
    /// chosen by id, since another target tells of their grains or pillar.
    pub fn with_visible_states(
        &self,
        mut minions: Vec<MinionId>,
        is_by_id: bool,
    ) -> Result<Vec<MinionId>, AccessError> {
        let (name, grants): (_, Vec<_>) = match &self.holder {
            _ if is_by_id && self.sees_all_jobs() => return Ok(minions),
            Holder::Root => return Ok(minions),
            Holder::Account(name) => (name, self.access.publisher_grants(name)),
            Holder::Login(principal) => (&principal.name, self.access.grants_on_minions(principal)),
        };
        super::check_blacklist(&self.access.config.publisher_acl.blacklisted_users, [name.as_str()].into_iter())?;
        let runs_states = |grant: &&&super::Grant| {
            ["state.apply", "state.highstate"].iter().any(|it| super::grants::allows(grant, it, None))
        };
        let scopes =
            Vec::from_iter(grants.iter().filter(runs_states).map(|grant| grant.target.as_deref().unwrap_or("*")));
        if scopes.is_empty() {
            return Err(AccessError::NotGranted {
                option: "the configuration",
                user: shorten(name),
                function: "state.apply".into(),
            });
        }
        let covered = super::grants::covered(&self.access.selector, &scopes)?;
        minions.retain(|id| covered.contains(id));
        Ok(minions)
    }
}
