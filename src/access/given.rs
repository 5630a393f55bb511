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

use super::{Access, AccessError, Principal};
use crate::config::external_auth::rights::GivenRights;
use crate::model::Packed;
use crate::model::text::shorten;
use crate::python::{Purpose, Python, call};
use crate::render::MASK;

const REFRESH_PERIOD: Duration = Duration::from_secs(30);
/// Older rights may have been revoked, and are not used.
const MAX_AGE: Duration = Duration::from_secs(120);

/// `None` stands for the rights under `external_auth`.
type Given = Option<Arc<GivenRights>>;

/// What Python last said of each holder of a token.
#[derive(Default)]
pub(super) struct LatestRights(RwLock<HashMap<Arc<Principal>, Answer>>);

#[derive(Clone)]
struct Answer {
    given: Given,
    time: Instant,
    is_from_before_reload: bool,
}

impl LatestRights {
    /// The same answers, each to be asked for again at once.
    pub fn after_reload(&self) -> LatestRights {
        let mut answers = self.0.read().clone();
        answers.values_mut().for_each(|answer| answer.is_from_before_reload = true);
        LatestRights(RwLock::new(answers))
    }

    /// `holder` with those rights in place of the ones from the login.
    pub fn apply_to(&self, holder: Arc<Principal>, since_login: Duration) -> Result<Arc<Principal>, AccessError> {
        let latest = self.0.read().get(&holder).map(|answer| (answer.given.clone(), answer.time.elapsed()));
        let (given, age) = latest.unwrap_or_else(|| (holder.given.clone(), since_login));
        if age > MAX_AGE {
            let name = shorten(&holder.name);
            return Err(AccessError::Unavailable(format!("Python has yet to tell the rights of {name}; try again")));
        }
        Ok(if given == holder.given { holder } else { Arc::new(Principal { given, ..Principal::clone(&holder) }) })
    }

    pub fn note(&self, holder: Arc<Principal>, given: Given) {
        self.0.write().insert(holder, Answer { given, time: Instant::now(), is_from_before_reload: false });
    }

    fn is_current(&self, holder: &Principal) -> bool {
        let is_current = |answer: &Answer| !answer.is_from_before_reload && answer.time.elapsed() < REFRESH_PERIOD;
        self.0.read().get(holder).is_some_and(is_current)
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
            if self.latest_rights.is_current(&holder) {
                continue;
            }
            let given = self.rights_now(&holder).unwrap_or_else(|problem| {
                outcome = Err(format!("The tokens of {} give no rights for now: {problem}", shorten(&holder.name)));
                Some(Arc::new(GivenRights::none()))
            });
            self.latest_rights.note(holder, given);
        }
        outcome
    }

    /// Blocks.
    pub(super) fn rights_now(&self, holder: &Principal) -> Result<Given, String> {
        match self.asks_python_about(holder) {
            true => ask(&self.python, &holder.eauth, &holder.name, None, &holder.groups),
            false => Ok(None),
        }
    }

    pub(super) fn has_changing_rights(&self, holder: &Principal) -> bool {
        !self.config.external_auth.keep_acl_in_token && (holder.given.is_some() || self.asks_python_about(holder))
    }

    fn asks_python_about(&self, holder: &Principal) -> bool {
        self.config.external_auth.backend(&holder.eauth).is_some_and(|backend| backend.asks_python)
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
