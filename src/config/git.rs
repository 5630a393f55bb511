//! The remotes of `ext_pillar: git`.

use std::fmt;
use std::path::PathBuf;

use super::reader::{Reader, as_entries};
use crate::model::text::brief;
use crate::model::{Arena, RelPath, Secret, Value};

/// Each has a `git_pillar_` default.
const WITH_DEFAULTS: [&str; 11] = [
    "base",
    "env",
    "root",
    "fallback",
    "ssl_verify",
    "user",
    "password",
    "insecure_auth",
    "pubkey",
    "privkey",
    "passphrase",
];
const PER_REMOTE_ONLY: [&str; 3] = ["name", "mountpoint", "all_saltenvs"];

/// Where to fetch from. It prints without the password that a URL may hold.
#[derive(Clone, Default, PartialEq)]
pub struct Remote {
    pub url: String,
    pub credentials: Credentials,
    pub ssl_verify: bool,
}

#[derive(Clone, Default, PartialEq)]
pub struct Credentials {
    pub user: Option<String>,
    pub password: Option<Secret>,
    /// Allows a password over plain HTTP.
    pub insecure_auth: bool,
    pub pubkey: Option<PathBuf>,
    pub privkey: Option<PathBuf>,
    pub passphrase: Option<Secret>,
}

/// What to take from a remote, and for which environment.
#[derive(Clone)]
pub struct PillarRemote {
    pub remote: Remote,
    pub name: Option<String>,
    /// A branch, a tag, or `__env__`.
    pub branch: String,
    pub base: String,
    pub env: Option<String>,
    pub fallback: Option<String>,
    pub all_saltenvs: Option<String>,
    pub root: Option<RelPath>,
    pub mountpoint: Option<RelPath>,
}

impl PillarRemote {
    /// The commit of `reference`, or else of the fallback.
    pub fn commit_in<C>(&self, look_up: impl Fn(&str) -> Option<C>, reference: &str) -> Result<C, String> {
        let commit = look_up(reference).or_else(|| look_up(self.fallback.as_deref()?));
        commit.ok_or_else(|| format!("{} has no branch or tag '{}'", self.remote, brief(reference)))
    }

    /// One item of a `git` entry: `BRANCH URL`, alone or as the key of its options.
    pub(super) fn read<'a>(arena: &'a Arena, master: &Reader<'a, '_>, name: &str, options: Value<'a>) -> Self {
        let (branch, url) = match name.trim().split_once(char::is_whitespace) {
            Some((branch, url)) => (branch.to_owned(), url.trim()),
            None => (master.text("git_pillar_branch"), name.trim()),
        };
        let prefix = format!("ext_pillar: git: {}: ", without_credentials(url));
        let all = arena.dict(WITH_DEFAULTS.map(|key| (key, master.value(&format!("git_pillar_{key}")))));
        let reader = master.nested(&prefix, all);
        for (key, value) in as_entries(options).unwrap_or_else(|| reader.expected("options", "a list of 'key: value'"))
        {
            all.insert(arena.str(key), value);
        }
        reader.allow_only(&[WITH_DEFAULTS.as_slice(), &PER_REMOTE_ONLY].concat());
        let secret = |key| reader.optional_text(key).map(Secret::new);
        let folder = |key| {
            let text = reader.optional_text(key)?;
            let path =
                Some(text.trim_start_matches("salt://").trim_matches('/')).filter(|path| !["", "."].contains(path))?;
            RelPath::new(path).ok().or_else(|| reader.expected(key, "a path without '..'"))
        };
        let credentials = Credentials {
            user: reader.optional_text("user"),
            password: secret("password"),
            insecure_auth: reader.flag("insecure_auth"),
            pubkey: reader.optional_text("pubkey").map(PathBuf::from),
            privkey: reader.optional_text("privkey").map(PathBuf::from),
            passphrase: secret("passphrase"),
        };
        PillarRemote {
            remote: Remote { url: url.to_owned(), credentials, ssl_verify: reader.flag("ssl_verify") },
            name: reader.optional_text("name"),
            branch,
            base: reader.text("base"),
            env: reader.optional_text("env"),
            fallback: reader.optional_text("fallback"),
            all_saltenvs: reader.optional_text("all_saltenvs"),
            root: folder("root"),
            mountpoint: folder("mountpoint"),
        }
    }
}

impl Remote {
    /// What no message may show: the password, the passphrase, and a login within the URL.
    pub fn secrets(&self) -> Vec<Secret> {
        let login = self.url.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@')).map(|(login, _)| login);
        let login = login.filter(|_| without_credentials(&self.url) != self.url);
        let in_url = login.map(|login| Secret::new(login.split_once(':').map_or(login, |(_, password)| password)));
        [self.credentials.password.clone(), self.credentials.passphrase.clone(), in_url].into_iter().flatten().collect()
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&without_credentials(&self.url))
    }
}

/// Over HTTP the user name may itself be a token, so it goes too.
pub fn without_credentials(url: &str) -> String {
    match url.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?))) {
        Some(("file", _)) | None => url.to_owned(),
        Some((scheme, (login, _))) if !scheme.starts_with("http") && !login.contains(':') => url.to_owned(),
        Some((scheme, (_, place))) => format!("{scheme}://{place}"),
    }
}
