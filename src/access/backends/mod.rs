//! The ways to check a password.

mod file;
mod htpasswd;
mod ldap;
mod pam;

use std::sync::Arc;
use std::time::Duration;

use super::given;
use crate::config::Config;
use crate::config::external_auth::rights::GivenRights;
use crate::config::external_auth::{Backend, Method};
use crate::model::Packed;
use crate::python::{Purpose, Python, call};
use crate::wire::crypto::{same_secret, sha256};

/// The reason is for the log alone, and never holds a password.
#[derive(Debug, PartialEq)]
pub enum LoginError {
    Wrong(String),
    /// The back end could not tell.
    Broken(String),
}

impl LoginError {
    pub fn wrong(reason: &str) -> LoginError {
        LoginError::Wrong(reason.into())
    }
}

/// What a back end knows of a user whose password was right.
pub struct Identity {
    pub groups: Vec<String>,
    pub given: Option<Arc<GivenRights>>,
}

/// Blocks. `None` if the back end needs the user's password to tell.
pub fn groups_now(backend: &Backend, username: &str, time: Duration) -> Result<Option<Vec<String>>, LoginError> {
    match &backend.method {
        Method::Pam { .. } => pam::groups(username, time).map(Some),
        Method::Ldap(settings) => ldap::groups(settings, username, time),
        _ => Ok(None),
    }
}

/// Blocks.
pub fn check(
    backend: &Backend,
    python: &Python,
    username: &str,
    password: &str,
    time: Duration,
) -> Result<Identity, LoginError> {
    let groups = match &backend.method {
        Method::Python => return in_python(python, &backend.name, username, password),
        Method::Pam { helper, service } => pam::check(helper, service, username, password, time),
        Method::File(path, format) => file::check(path, format, username, password).map(|()| Vec::new()),
        Method::SharedSecret(secret) => verdict(same(secret.expose(), password.as_bytes())).map(|()| Vec::new()),
        Method::Ldap(settings) => ldap::check(settings, username, password, time),
    };
    let groups = groups?;
    let given = match backend.asks_python {
        true => given::ask(python, &backend.name, username, Some(password), &groups).map_err(LoginError::Broken)?,
        false => None,
    };
    Ok(Identity { groups, given })
}

fn in_python(python: &Python, name: &str, username: &str, password: &str) -> Result<Identity, LoginError> {
    let request = call("login").with("name", name).with("username", username).with("password", password);
    let reply = python.session(Purpose::Login).call(request);
    let reply = reply.map_err(|fault| LoginError::Broken(fault.to_string().replace(password, crate::render::MASK)))?;
    let result = Packed::parse(&reply).ok().and_then(|reply| reply.get("result")).filter(|result| result.is_map());
    let result = result.ok_or_else(|| LoginError::wrong("the back end refused it"))?;
    let groups = result.get("groups").into_iter().flat_map(Packed::items).filter_map(Packed::str);
    Ok(Identity {
        groups: groups.map(str::to_owned).collect(),
        given: given::read(result).map_err(LoginError::Broken)?,
    })
}

/// What would make every login through a back end fail, as far as this machine can tell.
pub fn obstacles(config: &Config) -> Vec<String> {
    let obstacles = config.external_auth.backends.iter().filter_map(|backend| {
        let obstacle = match &backend.method {
            Method::Pam { helper, .. } => pam::obstacle(helper),
            Method::File(path, _) => file::read(path).err(),
            Method::SharedSecret(_) | Method::Python => None,
            Method::Ldap(settings) => ldap::obstacle(settings),
        };
        Some(format!("Nobody can log in through external_auth: {}: {}", backend.name, obstacle?))
    });
    obstacles.collect()
}

/// Takes as long whatever the lengths are.
fn same(one: &[u8], other: &[u8]) -> bool {
    same_secret(&sha256(one), &sha256(other))
}

fn verdict(is_right: bool) -> Result<(), LoginError> {
    if is_right { Ok(()) } else { Err(LoginError::wrong("the password is wrong")) }
}
