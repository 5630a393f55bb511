//! What a user of `external_auth` may do.
//!
//! In Salt 3007: `salt.utils.minions.CkMinions.auth_check`, `salt.utils.minions.CkMinions.spec_check`.

use super::grants::{self, Bound};
use super::{Access, AccessError, Principal, without_credentials};
use crate::config::acl::Grant;
use crate::config::external_auth::rights::{Reach, Right};
use crate::model::Jid;
use crate::model::pack::{Pack, Verbatim};
use crate::model::text::shorten;
use crate::model::{Arena, Fields, Packed, glob};
use crate::store::job_history::JobHistory;

const OPTION: &str = "external_auth";

impl Access {
    /// A packed list, in the order of Salt's `/login`: texts first, then mappings.
    pub fn permissions(&self, principal: &Principal) -> Vec<u8> {
        let arena = Arena::default();
        let rights = self.rights(principal);
        let mut written: Vec<_> = rights.iter().filter_map(|right| Packed::parse(&right.written).ok()).collect();
        written.sort_by_cached_key(|right| (right.is_map(), right.to_value(&arena).to_string()));
        written.dedup();
        Vec::from_iter(written.iter().map(|right| Verbatim(right.raw()))).packed()
    }

    /// Whether they hold all of the `jobs` runner, or every function on every minion.
    pub fn sees_all_jobs(&self, principal: &Principal) -> bool {
        self.rights(principal).iter().any(|right| match &right.reach {
            Reach::Minions(grants) => grants.iter().any(Grant::is_unlimited),
            Reach::Master { name, functions } => {
                (name == "jobs" || names_kind(name, "runner"))
                    && functions.as_ref().is_none_or(|grants| grants.iter().any(Grant::is_unlimited))
            }
        })
    }

    /// Whether the job was started under that name. Reads the job cache.
    pub fn is_job_of(&self, jid: &Jid, user: &str) -> bool {
        let history = JobHistory::new(&self.config.cachedir, self.config.hash_type);
        let load = history.job(jid).and_then(|job| job.load_without_return()).ok().flatten().unwrap_or_default();
        Fields::parse(&load).is_ok_and(|load| load.str("user") == Some(user))
    }

    /// Reads the disk. Gives the packed request to publish instead: in the user's name, without credentials, and
    /// narrowed to what was checked unless the right covers all minions.
    pub fn authorize_job(&self, principal: &Principal, load: &Fields<'_>) -> Result<Vec<u8>, AccessError> {
        self.check_blacklists(Some(&principal.name), load)?;
        let narrowed = self.check_grants(OPTION, &principal.name, &self.grants_on_minions(principal), load)?;
        Ok(without_credentials(load, &principal.name, narrowed))
    }

    pub(super) fn grants_on_minions<'r>(&'r self, principal: &'r Principal) -> Vec<&'r Grant> {
        self.rights(principal).into_iter().flat_map(Right::on_minions).collect()
    }

    /// Does no I/O. `arg` is a list and `kwarg` a map, as the runner will get them.
    pub fn authorize_runner(
        &self,
        principal: &Principal,
        fun: &str,
        arg: Packed<'_>,
        kwarg: Packed<'_>,
    ) -> Result<(), AccessError> {
        self.authorize_on_master("runner", principal, fun, (arg, kwarg))
    }

    /// Does no I/O. `wheel::Call::arguments` gives `arg` and `kwarg`.
    pub fn authorize_wheel(
        &self,
        principal: &Principal,
        fun: &str,
        arg: Packed<'_>,
        kwarg: Packed<'_>,
    ) -> Result<(), AccessError> {
        self.authorize_on_master("wheel", principal, fun, (arg, kwarg))
    }

    fn authorize_on_master(
        &self,
        kind: &str,
        principal: &Principal,
        fun: &str,
        (arg, kwarg): (Packed<'_>, Packed<'_>),
    ) -> Result<(), AccessError> {
        let (module, function) = fun.split_once('.').ok_or(AccessError::Field("fun"))?;
        let rights = self.rights(principal);
        let check = || {
            let bound = std::cell::LazyCell::new(|| Bound::with_keywords(arg, kwarg));
            rights.iter().any(|right| {
                let Reach::Master { name, functions } = &right.reach else { return false };
                // Under a module, functions are named without it.
                let Some(called) = names_kind(name, kind).then_some(fun).or((name == module).then_some(function))
                else {
                    return false;
                };
                let allows = |grant| grants::allows(grant, called, bound.as_ref());
                functions.as_ref().is_none_or(|granted| granted.iter().any(allows))
            })
        };
        match self.config.limits.render_budget().run(check) {
            Ok(true) => Ok(()),
            _ => Err(AccessError::NotGranted {
                option: OPTION,
                user: shorten(&principal.name),
                function: format!("{kind} {}", shorten(fun)),
            }),
        }
    }

    /// `*` is for those whom no other name matches, unless `permissive_acl` is on.
    fn rights<'r>(&'r self, principal: &'r Principal) -> Vec<&'r Right> {
        let settings = &self.config.external_auth;
        if let Some(given) = &principal.given {
            return given.rights.iter().collect();
        }
        let holders = settings.backend(&principal.eauth).map_or(&[][..], |backend| &backend.holders);
        let is_named = |holder: &str| holder != "*" && !holder.ends_with('%') && glob::matches(holder, &principal.name);
        let holds = |holder: &str| match holder.strip_suffix('%') {
            Some(group) => principal.groups.iter().any(|own| own == group),
            None if holder == "*" => settings.permissive_acl || !holders.iter().any(|(other, _)| is_named(other)),
            None => is_named(holder),
        };
        holders.iter().filter(|(holder, _)| holds(holder)).flat_map(|(_, rights)| rights).collect()
    }
}

/// Salt takes the plural too.
fn names_kind(name: &str, kind: &str) -> bool {
    name.strip_suffix('s').unwrap_or(name) == kind
}
