//! `external_auth`: the back ends that check passwords, and the rights of their users.

pub mod ldap;
pub mod rights;

use std::path::{Path, PathBuf};
use std::time::Duration;

use self::ldap::Ldap;
use self::rights::Right;
use super::acl::one_or_many;
use super::reader::{Reader, as_entries, as_texts};
use crate::model::text::{shorten, suggestion};
use crate::model::{Arena, Secret, Value};

const OPTION: &str = "external_auth";
const BACKENDS: [&str; 4] = ["pam", "file", "sharedsecret", "ldap"];
const LDAP_TARGET: &str =
    "has an ldap(...) target, which grants nothing without the ldap back end and `saltern: python`";
const FILE_SETTINGS: [&str; 7] =
    ["^filename", "^filetype", "^hashtype", "^field_separator", "^username_field", "^password_field", "^realm"];
const HASH_TYPES: [&str; 7] = ["plaintext", "md5", "sha1", "sha224", "sha256", "sha384", "sha512"];

/// Who may log in with a password, and how their tokens are kept.
pub struct ExternalAuth {
    /// Those that are supported. Nobody can log in through another.
    pub backends: Vec<Backend>,
    pub token_expire: Duration,
    pub token_expire_user_override: Choosers,
    pub permissive_acl: bool,
    pub keep_acl_in_token: bool,
    /// As written: it may start with `~`.
    pub token_file: Option<String>,
}

/// One entry of `external_auth`: a way to check passwords, and the rights of those who pass it.
pub struct Backend {
    pub name: String,
    pub method: Method,
    /// By a glob for the user's name, or a group's name and `%`.
    pub holders: Vec<(String, Vec<Right>)>,
    /// Python may give its users other rights than those of `holders`.
    pub asks_python: bool,
}

/// How a back end checks a password.
pub enum Method {
    Pam {
        helper: String,
        service: String,
    },
    File(PathBuf, Format),
    SharedSecret(Secret),
    Ldap(Box<Ldap>),
    /// One that is not built in.
    Python,
}

/// Of a file of passwords.
pub enum Format {
    /// Fields count from 0. Without a hash, passwords are plain text.
    Text {
        separator: String,
        username_field: usize,
        password_field: usize,
        hash: Option<&'static str>,
    },
    Htpasswd,
    Htdigest {
        realm: String,
    },
}

/// Who may choose how long their token lasts.
pub enum Choosers {
    All,
    /// The users of each back end.
    Listed(Vec<(String, Vec<String>)>),
}

impl ExternalAuth {
    pub(super) fn read<'a>(arena: &'a Arena, reader: &Reader<'a, '_>, ours: &Reader<'a, '_>, folder: &Path) -> Self {
        let has_acl_module = reader.value("eauth_acl_module").is_truthy() && reader.has_python();
        let backend = |(name, body): (String, Value<'a>)| {
            let prefix = format!("{OPTION}: {name}: ");
            let entries = as_entries(body).unwrap_or_else(|| reader.expected(OPTION, "a mapping for each back end"));
            let (settings, holders): (Vec<_>, Vec<_>) = entries.into_iter().partition(|(key, _)| key.starts_with('^'));
            let settings = arena.dict(settings.into_iter().map(|(key, value)| (arena.str(key), value)));
            let settings = reader.nested(&prefix, settings);
            let method = Method::read(&name, reader, ours, &settings, folder)?;
            if !matches!(method, Method::Python) {
                settings.heed_only(if name == "file" { &FILE_SETTINGS } else { &[] });
            }
            let mut asks_python = has_acl_module || matches!(method, Method::Python);
            let holders = holders.into_iter().map(|(holder, entries)| {
                let mut rights = rights_of(&settings, &holder, entries);
                // Salt's `ldap.process_acl` turns such a target into minions.
                if rights.extract_if(.., |right| right.takes_minions_from_ldap()).count() > 0 {
                    match name == "ldap" && reader.has_python() {
                        true => asks_python = true,
                        false => settings.warn(&holder, LDAP_TARGET),
                    }
                }
                (holder, rights)
            });
            let holders = holders.collect();
            Some(Backend { method, holders, asks_python, name })
        };
        let sound_backend = |entry| reader.or_do_without("Nobody can log in through it", || backend(entry))?;
        ExternalAuth {
            backends: reader.entries(OPTION).into_iter().filter_map(sound_backend).collect(),
            token_expire: reader.seconds("token_expire"),
            token_expire_user_override: Choosers::read(reader),
            permissive_acl: reader.flag("permissive_acl"),
            // As in Salt, since `rest` can tell the rights only while it has the password.
            keep_acl_in_token: reader.flag("keep_acl_in_token") || reader.value(OPTION).field("rest").is_some(),
            token_file: reader.optional_text("token_file"),
        }
    }

    pub fn backend(&self, name: &str) -> Option<&Backend> {
        self.backends.iter().find(|backend| backend.name == name)
    }
}

impl Method {
    fn read(
        name: &str,
        reader: &Reader<'_, '_>,
        ours: &Reader<'_, '_>,
        settings: &Reader<'_, '_>,
        folder: &Path,
    ) -> Option<Method> {
        Some(match name {
            "pam" => Method::Pam {
                helper: ours.optional_text("pam_helper").unwrap_or("pamtester".into()),
                service: reader.optional_text("auth.pam.service").unwrap_or("login".into()),
            },
            "file" => Method::File(settings.text("^filename").into(), Format::read(settings)),
            "sharedsecret" => Method::SharedSecret(Secret::new(reader.text("sharedsecret"))),
            "ldap" => {
                let ca_file = ours.optional_text("ldap_ca_file").map(|path| folder.join(path));
                Method::Ldap(Box::new(Ldap::read(reader, ca_file)))
            }
            _ if reader.has_python() => Method::Python,
            _ => {
                let near = suggestion(name, BACKENDS);
                let known = BACKENDS.join(", ");
                let outcome = format!("{near}. Nobody can log in through it; built in are {known}");
                reader.lacks_python(&format!("{OPTION}: {}", shorten(name)), &outcome);
                return None;
            }
        })
    }
}

impl Format {
    fn read(settings: &Reader<'_, '_>) -> Format {
        let is_set = |name| !settings.value(name).is_none();
        let choice =
            |name, choices: &[&'static str]| if is_set(name) { settings.choice(name, choices) } else { choices[0] };
        let field =
            |name, default| if is_set(name) { settings.number(name, 1..=1000_usize).max(1) - 1 } else { default };
        match choice("^filetype", &["text", "htpasswd", "htdigest"]) {
            "htpasswd" => Format::Htpasswd,
            "htdigest" => Format::Htdigest { realm: settings.text("^realm") },
            _ => Format::Text {
                separator: settings.optional_text("^field_separator").unwrap_or(":".into()),
                username_field: field("^username_field", 0),
                password_field: field("^password_field", 1),
                hash: Some(choice("^hashtype", &HASH_TYPES)).filter(|hash| *hash != "plaintext"),
            },
        }
    }
}

impl Choosers {
    fn read(reader: &Reader<'_, '_>) -> Choosers {
        const NAME: &str = "token_expire_user_override";
        if reader.value(NAME).as_dict().is_none() {
            return if reader.flag(NAME) { Choosers::All } else { Choosers::Listed(Vec::new()) };
        }
        let users =
            |value| as_texts(value).unwrap_or_else(|| reader.expected(NAME, "a list of users for each back end"));
        Choosers::Listed(reader.entries(NAME).into_iter().map(|(backend, value)| (backend, users(value))).collect())
    }

    pub fn include(&self, backend: &str, user: &str) -> bool {
        match self {
            Choosers::All => true,
            Choosers::Listed(lists) => {
                lists.iter().any(|(name, users)| name == backend && users.iter().any(|listed| listed == user))
            }
        }
    }
}

fn rights_of(backend: &Reader<'_, '_>, holder: &str, entries: Value<'_>) -> Vec<Right> {
    let warn = |flaw| backend.warn(holder, format!("has a faulty entry, which grants nothing: {flaw}"));
    one_or_many(entries).into_iter().filter_map(|entry| Right::read(entry).map_err(warn).ok()).collect()
}
