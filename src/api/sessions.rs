//! Who is asking: tokens and passwords, `/login`, `/logout` and `/token`.

use std::sync::Arc;

use bytes::Bytes;
use hyper::StatusCode;
use hyper::header::{CACHE_CONTROL, COOKIE, SET_COOKIE, WWW_AUTHENTICATE};
use tracing::warn;

use super::exchange::Exchange;
use super::lowstate::mappings;
use super::reply::{ApiError, Outcome, Response, set};
use crate::access::{Access, AccessError, Principal, Token};
use crate::config::api::Module;
use crate::model::pack::{Map, Pack, Verbatim};
use crate::model::text::shorten;
use crate::model::{Dict, Secret, Value};

const HEADER: &str = "x-auth-token";
const COOKIE_NAME: &str = "session_id";

/// How a request proves its user.
#[derive(PartialEq)]
pub enum Credentials {
    Token(Secret),
    Password(Login),
}

/// The fields of a login with a password, named as in Salt.
#[derive(Clone, PartialEq)]
pub struct Login {
    eauth: String,
    username: String,
    password: Secret,
    token_expire: Option<f64>,
}

impl Credentials {
    pub fn read(low: &Dict<'_>) -> Outcome<Option<Self>> {
        Ok(match text(low, "token")? {
            Some(token) => Some(Credentials::Token(Secret::new(token))),
            None => Login::read(low)?.map(Credentials::Password),
        })
    }
}

impl Login {
    fn read(low: &Dict<'_>) -> Outcome<Option<Self>> {
        let (Some(eauth), Some(username), Some(password)) =
            (text(low, "eauth")?, text(low, "username")?, text(low, "password")?.or(text(low, "sharedsecret")?))
        else {
            return Ok(None);
        };
        let seconds = |given: String| given.parse().ok().filter(|seconds: &f64| seconds.is_finite() && *seconds >= 0.0);
        let token_expire = text(low, "token_expire")?
            .map(|given| seconds(given).ok_or_else(|| ApiError::bad("'token_expire' must be a number of seconds")));
        Ok(Some(Login { eauth, username, password: Secret::new(password), token_expire: token_expire.transpose()? }))
    }
}

impl Exchange {
    /// From the header, or else the cookie.
    pub fn token(&self) -> Option<&str> {
        self.header(HEADER).filter(|token| !token.is_empty()).or_else(|| {
            // Another program's cookie beside ours need not be ASCII.
            let cookies = self.head.headers.get_all(COOKIE).iter().flat_map(|all| all.as_bytes().split(|&c| c == b';'));
            let mut ours =
                cookies.filter_map(|one| str::from_utf8(one).ok()?.trim().strip_prefix(COOKIE_NAME)?.strip_prefix('='));
            ours.next().map(|token| token.trim_matches('"')).filter(|_| self.may_use_cookie())
        })
    }

    pub fn session(&self) -> Outcome<Arc<Principal>> {
        self.redeem(self.token())
    }

    pub fn redeem(&self, token: Option<&str>) -> Outcome<Arc<Principal>> {
        let token = token.ok_or_else(|| ApiError::unauthorized("No authentication credentials given"))?;
        let token = self.master().access.redeem(token)?;
        self.prove();
        Ok(token.principal)
    }

    pub async fn check_password(&self, login: &Login) -> Outcome<Principal> {
        let Login { eauth, username, password, .. } = login;
        self.check_api_acl(username)?;
        let principal = self.dispatcher().log_in(eauth, username, password, self.address()).await?;
        // The configuration may spell the name otherwise.
        self.check_api_acl(&principal.name)?;
        self.prove();
        Ok(principal)
    }

    fn check_api_acl(&self, username: &str) -> Outcome<()> {
        if !self.endpoint.may_log_in(username, self.address()) {
            warn!("Refused the login of {} from {}: api_acl does not allow it", shorten(username), self.address());
            return Err(AccessError::BadLogin.into());
        }
        Ok(())
    }

    pub async fn ask_to_log_in(&self) -> Outcome {
        let (status, said) = match self.endpoint.module {
            Module::Cherrypy => (StatusCode::OK, None),
            Module::Tornado => (StatusCode::UNAUTHORIZED, Some("401 Unauthorized")),
        };
        let mut response =
            self.reply(status, Map::new().with("status", said).with("return", "Please log in").finish()).await?;
        set(&mut response, WWW_AUTHENTICATE, "Session");
        Ok(response)
    }

    pub async fn log_in(self: &Arc<Self>, body: Bytes) -> Outcome {
        let login =
            self.read(body, |_, body, _| mappings(body)?.first().map_or(Ok(None), |low| Login::read(low))).await?;
        let lacking = || ApiError::unauthorized("Could not authenticate: give username, password and eauth");
        let token = self.issue(&login.ok_or_else(lacking)?).await?;
        let permissions = self.master().access.permissions(&token.principal);
        let shown = Map::new().with("token", &token.token).with("expire", Value::Float(token.expire));
        let shown = shown.with("start", Value::Float(token.start)).with("user", &token.principal.name);
        let shown = shown.with("eauth", &token.principal.eauth).with("perms", Verbatim(&permissions));
        let mut response = self.reply(StatusCode::OK, Map::new().with("return", &[shown][..]).finish()).await?;
        set(&mut response, HEADER, &token.token);
        self.set_cookie(&mut response, &token.token, (token.expire - token.start).ceil() as u64);
        Ok(response)
    }

    pub async fn log_out(&self) -> Outcome {
        self.session()?;
        let token = self.token().unwrap_or_default().to_owned();
        let revoke = move |access: &Access| {
            access.revoke(&token);
            Ok(())
        };
        self.dispatcher().on_login_lane(self.address(), 0, revoke).await?;
        let farewell = Map::new().with("return", "Your token has been cleared");
        let mut response = self.reply(StatusCode::OK, farewell.finish()).await?;
        self.set_cookie(&mut response, "", 0);
        Ok(response)
    }

    pub async fn make_tokens(self: &Arc<Self>, body: Bytes) -> Outcome {
        let lacking = || ApiError::bad(r#"Require "username", "password", and "eauth" params"#);
        let logins: Vec<_> = self
            .read(body, move |_, body, _| {
                mappings(body)?.into_iter().map(|low| Login::read(low)?.ok_or_else(lacking)).collect()
            })
            .await?;
        let mut records = Vec::new();
        for login in &logins {
            records.push(self.issue(login).await?.record());
        }
        let mut response = self.reply(StatusCode::OK, records[..].packed()).await?;
        set(&mut response, CACHE_CONTROL, "no-store");
        Ok(response)
    }

    async fn issue(&self, login: &Login) -> Outcome<Token> {
        let principal = self.check_password(login).await?;
        Ok(self.dispatcher().issue_token(principal, login.token_expire, self.address()).await?)
    }

    fn set_cookie(&self, response: &mut Response, token: &str, seconds: u64) {
        let secure = if self.endpoint.tls.is_some() { "; Secure" } else { "" };
        let cookie = format!("{COOKIE_NAME}={token}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Lax{secure}");
        set(response, SET_COOKIE, &cookie);
        set(response, CACHE_CONTROL, "no-store");
    }
}

impl From<AccessError> for ApiError {
    fn from(refusal: AccessError) -> Self {
        match refusal {
            AccessError::BadLogin => ApiError::unauthorized("Could not authenticate using provided credentials"),
            // It may name the master's files, and is in the log.
            AccessError::Unavailable(_) => ApiError::unavailable("logins are not possible now; see the master's log"),
            AccessError::Field(_) | AccessError::Target(_) => ApiError::bad(refusal),
            // Salt's status for a lack of rights too.
            _ => ApiError::unauthorized(refusal),
        }
    }
}

/// Numbers count, since YAML makes one of a password such as `1234`.
fn text(low: &Dict<'_>, name: &str) -> Outcome<Option<String>> {
    match low.field(name) {
        None | Some(Value::None) => Ok(None),
        Some(value @ (Value::Str(_) | Value::Int(_) | Value::Big(_) | Value::Float(_))) => Ok(Some(value.to_string())),
        Some(_) => Err(ApiError::bad(format!("'{name}' must be text"))),
    }
}
