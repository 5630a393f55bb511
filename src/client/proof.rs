//! How a command proves who runs it: with a key from `cachedir`, a token, or a password.

use std::path::PathBuf;

use super::{TIMEOUT, ask, sudo_user};
use crate::config::Config;
use crate::model::pack::Map;
use crate::model::{Packed, Secret};
use crate::store::disk::{self, PRIVATE, Survives};
use crate::store::operator::RootKeyFile;

const TOKEN_BYTES: u64 = 4096;

/// What a command sends along to prove its user.
pub enum Proof {
    /// The root key, or that of a user of `publisher_acl`.
    Key,
    Token(Secret),
    Password {
        eauth: String,
        username: String,
        password: Secret,
    },
}

impl Proof {
    /// For a command that names no back end: a saved token serves whoever has no key.
    pub fn at_hand(config: &Config) -> Proof {
        let token = saved_token(config).filter(|_| own_key(config).is_err());
        token.map_or(Proof::Key, Proof::Token)
    }

    /// The token in `token_file`, if the master knows it as one of that back end.
    pub async fn saved(config: &Config, eauth: &str) -> Result<Option<Proof>, String> {
        let Some(token) = saved_token(config).map(Proof::Token) else { return Ok(None) };
        let record = ask(config, token.request(config, "get_token")?, TIMEOUT).await?;
        Ok((field(&record, "eauth") == Some(eauth)).then_some(token))
    }

    /// Trades a password for a token, and saves that in `token_file`.
    pub async fn made_token(&self, config: &Config) -> Result<Proof, String> {
        let path = token_file(config).ok_or("HOME is not set, so token_file must be a full path")?;
        let record = Secret::new(ask(config, self.request(config, "mk_token")?, TIMEOUT).await?);
        let token = field(record.expose(), "token").ok_or("the master did not accept the login; its log says why")?;
        disk::replace(&path, token.as_bytes(), PRIVATE, Survives::Kill).map_err(|error| error.to_string())?;
        Ok(Proof::Token(Secret::new(token)))
    }

    pub fn is_external(&self) -> bool {
        !matches!(self, Proof::Key)
    }

    /// The start of a request. Salt looks for a job's credentials in its `kwargs`, where [`Proof::added_to`] puts them.
    pub(super) fn request(&self, config: &Config, command: &str) -> Result<Map, String> {
        let request = Map::new().with("cmd", command);
        Ok(match self {
            Proof::Key => {
                let (user, key) = own_key(config)?;
                request.with("user", user).with("key", text(&key))
            }
            _ if command == "publish" => request.with("user", super::operator()),
            _ => self.added_to(request),
        })
    }

    pub(super) fn added_to(&self, fields: Map) -> Map {
        match self {
            Proof::Key => fields,
            Proof::Token(token) => fields.with("token", text(token)),
            Proof::Password { eauth, username, password } => {
                fields.with("eauth", eauth).with("username", username).with("password", text(password))
            }
        }
    }
}

/// With the name to send it under.
fn own_key(config: &Config) -> Result<(String, Secret), String> {
    let read = |user: &str| RootKeyFile::new(&config.cachedir, user).read().map_err(|error| error.to_string());
    let is_root = rustix::process::geteuid().is_root();
    if !is_root && !config.publisher_acl.users.is_empty() {
        let name = crate::host::user::own_name()?;
        if let Some(key) = read(&name)?.filter(|_| name != config.user) {
            return Ok((name, key));
        }
    }
    let key = read(&config.user)?.ok_or_else(|| format!("there is no root key in {}", config.cachedir.display()))?;
    Ok((sudo_user().unwrap_or_else(|| if is_root { "root".into() } else { config.user.clone() }), key))
}

fn saved_token(config: &Config) -> Option<Secret> {
    let content = Secret::new(disk::read(&token_file(config)?, TOKEN_BYTES).ok()??);
    Some(Secret::new(content.expose().trim_ascii())).filter(|token| !token.expose().is_empty())
}

/// Where Salt's tools keep it too.
fn token_file(config: &Config) -> Option<PathBuf> {
    let home = std::env::var_os("HOME").map(PathBuf::from);
    match config.external_auth.token_file.as_deref() {
        Some(path) => path.strip_prefix("~/").map_or_else(|| Some(path.into()), |rest| Some(home?.join(rest))),
        None => {
            let settings = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
            let own = settings.or_else(|| Some(home.as_ref()?.join(".config"))).map(|folder| folder.join("salt"));
            Some(own.filter(|folder| folder.is_dir()).or(home)?.join("salt_token"))
        }
    }
}

fn field<'r>(record: &'r [u8], name: &str) -> Option<&'r str> {
    Packed::parse(record).ok()?.get(name)?.str()
}

fn text(secret: &Secret) -> String {
    String::from_utf8_lossy(secret.expose()).into_owned()
}
