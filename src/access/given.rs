//! Rights that come from Python: from a back end's `acl` or `process_acl`, or from `eauth_acl_module`.
//!
//! Without `keep_acl_in_token`, Salt asks for them again at each use of a token. A request cannot wait for Python here,
//! so they are asked for in the background for as long as the token lasts.
//!
//! In Salt 3007: `salt.auth.LoadAuth.get_auth_list`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::RwLock;

use super::{Access, Principal};
use crate::config::external_auth::rights::GivenRights;
use crate::model::Packed;
use crate::model::text::shorten;
use crate::python::{Purpose, Python, call};
use crate::render::MASK;

const REFRESH_PERIOD: Duration = Duration::from_secs(30);

/// `None` stands for the rights under `external_auth`.
type Given = Option<Arc<GivenRights>>;

/// What Python last said of each holder of a token, and when.
#[derive(Default)]
pub(super) struct LatestRights(RwLock<HashMap<Arc<Principal>, (Given, Instant)>>);

impl LatestRights {
    /// `holder` with those rights in place of the ones from the login.
    pub fn apply_to(&self, holder: Arc<Principal>) -> Arc<Principal> {
        let latest = self.0.read().get(&holder).map(|(given, _)| given.clone());
        match latest {
            Some(given) if given != holder.given => Arc::new(Principal { given, ..Principal::clone(&holder) }),
            _ => holder,
        }
    }

    pub fn note_login(&self, holder: &Arc<Principal>) {
        self.0.write().insert(holder.clone(), (holder.given.clone(), Instant::now()));
    }
}

impl Access {
    /// Blocks. A user whose rights cannot be told has none until they can.
    pub fn refresh_rights(&self) -> Result<(), String> {
        let mut holders = self.tokens.holders();
        holders.retain(|holder| self.has_changing_rights(holder));
        self.latest_rights.0.write().retain(|holder, _| holders.contains(holder));
        let mut outcome = Ok(());
        for holder in holders {
            if self.latest_rights.0.read().get(&holder).is_some_and(|(_, time)| time.elapsed() < REFRESH_PERIOD) {
                continue;
            }
            let is_from_python = self.config.external_auth.backend(&holder.eauth).is_some_and(|it| it.asks_python);
            let asked = match is_from_python {
                true => ask(&self.python, &holder.eauth, &holder.name, None, &holder.groups),
                false => Ok(None),
            };
            let given = asked.unwrap_or_else(|problem| {
                outcome = Err(format!("The tokens of {} give no rights for now: {problem}", shorten(&holder.name)));
                Some(Arc::new(GivenRights::none()))
            });
            self.latest_rights.0.write().insert(holder, (given, Instant::now()));
        }
        outcome
    }

    pub(super) fn has_changing_rights(&self, holder: &Principal) -> bool {
        let settings = &self.config.external_auth;
        !settings.keep_acl_in_token && (holder.given.is_some() || settings.has_acl_module)
    }
}

/// Blocks. `password` is known only at the login.
pub(super) fn ask(
    python: &Python,
    eauth: &str,
    username: &str,
    password: Option<&str>,
    groups: &[String],
) -> Result<Given, String> {
    let request = call("rights").with("name", eauth).with("username", username).with("password", password);
    let reply = python.session(Purpose::Login).call(request.with("groups", groups));
    let masked = |fault: String| password.iter().fold(fault, |fault, password| fault.replace(password, MASK));
    let reply = reply.map_err(|fault| masked(fault.to_string()))?;
    read(Packed::parse(&reply).ok().and_then(|reply| reply.get("result")).ok_or("Python gave no answer")?)
}

/// From a map that may have `rights`.
pub(super) fn read(result: Packed<'_>) -> Result<Given, String> {
    Ok(result.get("rights").map(GivenRights::read).transpose()?.map(Arc::new))
}
