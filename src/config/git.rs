//! Git remotes, and the entries of `ext_pillar: git`.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use super::reader::{Reader, as_entries, as_texts};
use crate::model::text::brief;
use crate::model::{Arena, RelPath, Secret, Value};

/// Each has a `git_pillar_` default.
const WITH_DEFAULTS: [&str; 4] = ["base", "env", "root", "fallback"];
const PER_REMOTE_ONLY: [&str; 2] = ["mountpoint", "all_saltenvs"];

/// Where to fetch from. It prints without the password that a URL may hold.
#[derive(Clone, Default)]
pub struct Remote {
    pub url: String,
    pub credentials: Credentials,
    pub ssl_verify: bool,
    /// Empty for Salt's default, which is every branch and tag.
    pub refspecs: Vec<String>,
    /// A URL, which may hold a password.
    pub proxy: Option<String>,
    pub name: Option<String>,
    pub interval: Duration,
    /// Listed in `saltern: optional_remotes`: while it has nothing to serve, it is left out.
    pub optional: bool,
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
        reader.allow_only(&[WITH_DEFAULTS.as_slice(), &PER_REMOTE_ONLY, &Remote::OPTIONS].concat());
        let folder = |key| {
            let text = reader.optional_text(key)?;
            let path =
                Some(text.trim_start_matches("salt://").trim_matches('/')).filter(|path| !["", "."].contains(path))?;
            RelPath::new(path).ok().or_else(|| reader.expected(key, "a path without '..'"))
        };
        PillarRemote {
            remote: Remote::read(master, "git_pillar_", &reader, url),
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
    /// What [`Remote::read`] takes from a remote's own options. Only gitfs also allows `update_interval` there.
    pub(super) const OPTIONS: [&str; 10] = [
        "name",
        "ssl_verify",
        "refspecs",
        "proxy",
        "user",
        "password",
        "insecure_auth",
        "pubkey",
        "privkey",
        "passphrase",
    ];

    /// An option that `own` lacks is taken from `master`, where its name starts with `prefix`, such as `gitfs_`.
    pub(super) fn read<'a>(master: &Reader<'a, '_>, prefix: &str, own: &Reader<'a, '_>, url: &str) -> Self {
        let options = Inherited { master, prefix, own };
        let text = |key| options.get(key, Reader::optional_text);
        let name = own.optional_text("name");
        let optional = master.value("saltern").as_dict().and_then(|ours| as_texts(ours.field("optional_remotes")?));
        let is_this =
            |listed: &String| listed == url || *listed == without_credentials(url) || Some(listed) == name.as_ref();
        Remote {
            url: url.to_owned(),
            credentials: Credentials {
                user: text("user"),
                password: text("password").map(Secret::new),
                insecure_auth: options.get("insecure_auth", Reader::flag),
                pubkey: text("pubkey").map(PathBuf::from),
                privkey: text("privkey").map(PathBuf::from),
                passphrase: text("passphrase").map(Secret::new),
            },
            ssl_verify: options.get("ssl_verify", Reader::flag),
            refspecs: options.get("refspecs", Reader::texts),
            proxy: text("proxy"),
            interval: options.get("update_interval", interval),
            optional: optional.unwrap_or_default().iter().any(is_this),
            name,
        }
    }

    /// What no message may show: the password, the passphrase, and a login within the URL.
    pub fn secrets(&self) -> Vec<Secret> {
        let login = self.url.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@')).map(|(login, _)| login);
        let login = login.filter(|_| without_credentials(&self.url) != self.url);
        let in_url = login.map(|login| Secret::new(login.split_once(':').map_or(login, |(_, password)| password)));
        [self.credentials.password.clone(), self.credentials.passphrase.clone(), in_url].into_iter().flatten().collect()
    }
}

/// Equal remotes share a mirror, whatever their names and intervals.
impl PartialEq for Remote {
    fn eq(&self, other: &Self) -> bool {
        (&self.url, &self.credentials, self.ssl_verify, &self.refspecs, &self.proxy)
            == (&other.url, &other.credentials, other.ssl_verify, &other.refspecs, &other.proxy)
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&without_credentials(&self.url))
    }
}

struct Inherited<'i, 'a, 'r> {
    master: &'i Reader<'a, 'r>,
    prefix: &'i str,
    own: &'i Reader<'a, 'r>,
}

impl<'a, 'r> Inherited<'_, 'a, 'r> {
    fn get<T>(&self, key: &str, read: impl Fn(&Reader<'a, 'r>, &str) -> T) -> T {
        match self.own.options.field(key) {
            Some(_) => read(self.own, key),
            None => read(self.master, &format!("{}{key}", self.prefix)),
        }
    }
}

fn interval(reader: &Reader<'_, '_>, name: &str) -> Duration {
    let interval = reader.seconds(name);
    if interval.is_zero() {
        reader.refuse(name, "must be more than 0");
    }
    interval
}

/// Over HTTP the user name may itself be a token, so it goes too.
pub fn without_credentials(url: &str) -> String {
    match url.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?))) {
        Some(("file", _)) | None => url.to_owned(),
        Some((scheme, (login, _))) if !scheme.starts_with("http") && !login.contains(':') => url.to_owned(),
        Some((scheme, (_, place))) => format!("{scheme}://{place}"),
    }
}
