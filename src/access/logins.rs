//! From a password or a token to the user whom it proves.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::warn;

use super::backends::{self, Identity, LoginError};
use super::{Access, AccessError, Token, spelling};
use crate::config::external_auth::rights::GivenRights;
use crate::events::audit;
use crate::model::Secret;
use crate::model::text::shorten;
use crate::store;
use crate::util::metrics::LOGINS;

const NAME_BYTES: usize = 256;
const PASSWORD_BYTES: usize = 4096;

/// A user of `external_auth`. Rights follow the configuration in force, unless the back end gave its own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Principal {
    pub name: String,
    pub eauth: String,
    /// As they were at the login.
    pub groups: Vec<String>,
    pub given: Option<Arc<GivenRights>>,
}

impl Access {
    /// Blocks. After [`AccessError::TooSoon`] the caller may wait and try again, as `Server::log_in` does.
    pub fn log_in(
        &self,
        eauth: &str,
        username: &str,
        password: &Secret,
        from: IpAddr,
    ) -> Result<Principal, AccessError> {
        let attempt = self.throttle.admit(username, from, Instant::now()).map_err(AccessError::TooSoon)?;
        let admission = self.check_password(eauth, username, password);
        self.throttle.conclude(attempt, admission.is_ok(), Instant::now(), self.config.limits.login_records);
        let (result, reason) = match admission {
            Ok((name, Identity { groups, given })) => {
                LOGINS.count("ok");
                return Ok(Principal { name, eauth: eauth.into(), groups, given });
            }
            Err(LoginError::Wrong(reason)) => ("denied", reason),
            Err(LoginError::Broken(reason)) => ("error", reason),
        };
        LOGINS.count(result);
        warn!("Refused the login of '{}' from {from} through '{}': {reason}", shorten(username), shorten(eauth));
        Err(AccessError::BadLogin)
    }

    /// Writes a file. `token_expire` is in seconds, and counts only under `token_expire_user_override`.
    pub fn issue_token(&self, principal: &Principal, token_expire: Option<f64>) -> Result<Token, AccessError> {
        let settings = &self.config.external_auth;
        let chosen =
            token_expire.filter(|_| settings.token_expire_user_override.include(&principal.eauth, &principal.name));
        let chosen =
            chosen.map(Duration::try_from_secs_f64).transpose().map_err(|_| AccessError::Field("token_expire"))?;
        let token = self.tokens.issue(principal, chosen.unwrap_or(settings.token_expire), self.config.limits.tokens)?;
        if self.has_changing_rights(principal) {
            self.latest_rights.note(token.principal.clone(), principal.given.clone());
        }
        audit::logged_in(&principal.name, &principal.eauth);
        Ok(token)
    }

    /// Does no I/O. A token is no good while its back end is not configured.
    pub fn redeem(&self, token: &str) -> Result<Token, AccessError> {
        let mut token = self.tokens.redeem(token)?;
        if self.has_changing_rights(&token.principal) {
            token.principal = self.latest_rights.apply_to(token.principal.clone(), token.age())?;
        }
        self.config.external_auth.backend(&token.principal.eauth).map(|_| token).ok_or(AccessError::BadToken)
    }

    /// Blocks. For a token that Salt's own code has issued since the start. As in Salt, Python is asked at each use.
    pub fn redeem_from_salt(&self, token: &str) -> Result<Token, AccessError> {
        let mut token = self.tokens.redeem_from_salt(token)?;
        self.config.external_auth.backend(&token.principal.eauth).ok_or(AccessError::BadToken)?;
        if self.has_changing_rights(&token.principal) {
            let given = self.rights_now(&token.principal).map_err(AccessError::Unavailable)?;
            token.principal = Arc::new(Principal { given, ..Principal::clone(&token.principal) });
        }
        Ok(token)
    }

    /// Removes a file.
    pub fn revoke(&self, token: &str) {
        _ = self
            .tokens
            .revoke(token)
            .inspect_err(|error| warn!("A revoked token will be back after a restart: {error}"));
    }

    pub fn adopt_token(&self, digest: &str, packed: Option<&[u8]>) {
        self.tokens.adopt(digest, packed);
    }

    pub fn sweep_tokens(&self) -> Result<(), store::Error> {
        self.tokens.sweep()
    }

    /// Also gives the name as the configuration spells it.
    fn check_password(&self, eauth: &str, username: &str, password: &Secret) -> Result<(String, Identity), LoginError> {
        let backend = self.config.external_auth.backend(eauth);
        let backend =
            backend.ok_or_else(|| LoginError::wrong("external_auth has no supported back end of that name"))?;
        // A back end might drop the spaces, and take it for a name that the rights treat otherwise.
        let is_plain = username.trim() == username && !username.contains(char::is_control);
        if !is_plain || !(1..=NAME_BYTES).contains(&username.len()) {
            return Err(LoginError::wrong("the name is empty, too long, or has control characters or outer spaces"));
        }
        let password = std::str::from_utf8(password.expose()).ok();
        let password = password.filter(|text| (1..=PASSWORD_BYTES).contains(&text.len()) && !text.contains('\0'));
        let password = password.ok_or_else(|| LoginError::wrong("the password is empty, too long or not text"))?;
        let name = spelling::as_configured(&self.config, backend, username)?;
        let time = self.config.limits.login_seconds;
        match backends::check(backend, &self.python, &name, password, time) {
            Err(LoginError::Wrong(reason)) if name != username => Err(LoginError::Wrong(format!(
                "{reason}; the name was taken for '{}' of the configuration",
                shorten(&name)
            ))),
            checked => checked.map(|admission| (name, admission)),
        }
    }
}
