//! Git remotes, and the entries of `ext_pillar: git`.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use super::gitfs::folder;
use super::pillar::EnvChoice;
use super::reader::{Reader, as_entries, as_texts};
use super::refspec::Refspecs;
use super::roots::ANY_ENV;
use crate::model::text::shorten;
use crate::model::{Arena, RelPath, Secret, Value};

/// The folder in `cachedir` with the pins, and the verdicts of `hold_failing_pillar`.
pub const RULINGS: &str = "saltern/git/rulings";
/// Each has a `git_pillar_` default.
const WITH_DEFAULTS: [&str; 4] = ["base", "env", "root", "fallback"];
/// Salt takes them, but they do not change which commit its pillar reads.
const WITHOUT_EFFECT: [&str; 3] = ["ref_types", "disable_saltenv_mapping", "depth"];
/// Salt's default, which it also takes for an interval of 0.
const SALTS_INTERVAL: Duration = Duration::from_secs(60);
const PER_REMOTE_ONLY: [&str; 2] = ["mountpoint", "all_saltenvs"];

/// Where to fetch from. It prints without the password that a URL may hold.
#[derive(Clone, Default)]
pub struct Remote {
    pub url: String,
    pub role: Role,
    /// As the configuration has it, such as `BRANCH URL`. Salt names its cache of the remote after this.
    pub entry: String,
    pub credentials: Credentials,
    pub ssl_verify: bool,
    pub refspecs: Refspecs,
    /// A URL, which may hold a password.
    pub proxy: Option<String>,
    pub name: Option<String>,
    pub interval: Duration,
    /// Listed in `saltern: optional_remotes`: while it has nothing to serve, it is left out.
    pub optional: bool,
}

/// Whether a remote serves files or pillar.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Role {
    #[default]
    Gitfs,
    GitPillar,
}

/// What a remote is logged in to with, over HTTP or SSH.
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

impl Role {
    /// What its options start with, and its folder in `cachedir`.
    pub fn name(self) -> &'static str {
        match self {
            Role::Gitfs => "gitfs",
            Role::GitPillar => "git_pillar",
        }
    }
}

impl PillarRemote {
    /// The branch or tag that it serves; of many, the one for `base`.
    pub fn usual_reference(&self) -> &str {
        if self.branch == ANY_ENV { self.all_saltenvs.as_ref().unwrap_or(&self.base) } else { &self.branch }
    }

    /// The branch or tag to read, and the environment that it stands for. `None` if that is not the pillarenv.
    pub fn serves<'e>(&'e self, choice: EnvChoice<'e>) -> Option<(&'e str, &'e str)> {
        let wanted = choice.wanted();
        let reference = match (self.branch.as_str(), &self.all_saltenvs) {
            (ANY_ENV, Some(pinned)) => return Some((pinned, wanted)),
            (ANY_ENV, None) if wanted == "base" => &self.base,
            (ANY_ENV, None) => wanted,
            (branch, _) => branch,
        };
        let env = match self.env.as_deref().filter(|env| !env.is_empty()) {
            Some(ANY_ENV) if choice.pillarenv.or(choice.saltenv).is_none() => &self.base,
            Some(ANY_ENV) => wanted,
            Some(env) => env,
            None if reference == self.base => "base",
            None => reference,
        };
        choice.pillarenv.is_none_or(|pillarenv| pillarenv == env).then_some((reference, env))
    }

    /// The commit of `reference`, or else of the fallback.
    pub fn commit_in<C>(&self, look_up: impl Fn(&str) -> Option<C>, reference: &str) -> Result<C, String> {
        let commit = look_up(reference).or_else(|| look_up(self.fallback.as_deref()?));
        commit.ok_or_else(|| format!("{} has no branch or tag '{}'", self.remote, shorten(reference)))
    }

    /// One item of a `git` entry: `BRANCH URL`, alone or as the key of its options. `None` if Salt serves nothing of it.
    pub(super) fn read<'a>(arena: &'a Arena, master: &Reader<'a, '_>, name: &str, options: Value<'a>) -> Option<Self> {
        let mut words = name.split_whitespace().skip(1);
        if let Some(key) =
            words.find_map(|word| ["root", "env"].into_iter().find(|key| word.starts_with(&format!("{key}="))))
        {
            let problem = format!(
                "has a git remote with the old word '{key}='. Salt takes that for part of the URL and serves nothing \
                 from the remote, and so does saltern. End the line with ':', and put '- {key}: VALUE' below it"
            );
            master.warn("ext_pillar", problem);
            return None;
        }
        let (branch, url) = match name.trim().split_once(char::is_whitespace) {
            // Neither part is quoted, since either may hold a piece of a password.
            Some((branch, _)) if branch.contains(':') => {
                master.refuse("ext_pillar", "has a git remote that is not 'BRANCH URL': its first word has a ':'");
                (String::new(), "")
            }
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
        reader.allow_only(&[WITH_DEFAULTS.as_slice(), &PER_REMOTE_ONLY, &WITHOUT_EFFECT, &Remote::OPTIONS].concat());
        Some(PillarRemote {
            remote: Remote::read(master, Role::GitPillar, &reader, name, url),
            branch,
            base: reader.text("base"),
            env: reader.optional_text("env"),
            fallback: reader.optional_text("fallback"),
            all_saltenvs: reader.optional_text("all_saltenvs"),
            root: folder(&reader, "root"),
            mountpoint: folder(&reader, "mountpoint"),
        })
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

    /// An option that `own` lacks is taken from `master`, where its name starts with the role's.
    pub(super) fn read<'a>(master: &Reader<'a, '_>, role: Role, own: &Reader<'a, '_>, entry: &str, url: &str) -> Self {
        let options = Inherited { master, role, own };
        let text = |key| options.get(key, Reader::optional_text);
        let login = |key| if is_local(url) { None } else { text(key) };
        let remote = Remote {
            url: url.to_owned(),
            role,
            entry: entry.to_owned(),
            credentials: Credentials {
                user: login("user"),
                password: login("password").map(Secret::new),
                insecure_auth: options.get("insecure_auth", Reader::flag),
                pubkey: login("pubkey").map(PathBuf::from),
                privkey: login("privkey").map(PathBuf::from),
                passphrase: login("passphrase").map(Secret::new),
            },
            ssl_verify: options.get("ssl_verify", Reader::flag),
            refspecs: options.get("refspecs", Refspecs::read),
            proxy: text("proxy"),
            interval: options.get("update_interval", interval),
            optional: false,
            name: own.optional_text("name"),
        };
        remote.review_login(own);
        let listed = as_texts(optional_remotes(master)).unwrap_or_default();
        Remote { optional: listed.iter().any(|name| remote.is_called(name)), ..remote }
    }

    fn review_login(&self, own: &Reader<'_, '_>) {
        let Credentials { user, password, insecure_auth, .. } = &self.credentials;
        let scheme = self.url.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
        match (scheme.as_deref(), user, password) {
            (Some("http" | "https"), Some(_), None) => own.refuse("user", "needs a password beside it"),
            (Some("http" | "https"), None, Some(_)) => own.refuse("password", "needs a user beside it"),
            (Some("http"), _, Some(_)) if !insecure_auth => {
                own.refuse("password", "would be sent unencrypted; use https, or set insecure_auth");
            }
            _ => {}
        }
    }

    /// By its `name`, or by its URL with or without credentials.
    pub fn is_called(&self, name: &str) -> bool {
        self.name.as_deref() == Some(name)
            || [&self.url, &self.without_login(), &self.to_string()].iter().any(|url| *url == name)
    }

    /// Only to name its files by, since the query may hold a token.
    pub fn without_login(&self) -> String {
        without_login(&self.url)
    }

    /// Whether `url` reaches the same host and path, by whatever transport and login.
    pub fn is_respelled(&self, url: &str) -> bool {
        host_and_path(&self.url) == host_and_path(url)
    }

    pub fn is_local(&self) -> bool {
        is_local(&self.url)
    }

    /// What no message may show: the password, the passphrase, the URL's query, and a login within the URL or the proxy's.
    pub fn secrets(&self) -> Vec<Secret> {
        let in_urls = [Some(&self.url), self.proxy.as_ref()].map(|url| secret_in(url?));
        let query = split_query(&self.url).1.filter(|query| !query.is_empty()).map(Secret::new);
        [self.credentials.password.clone(), self.credentials.passphrase.clone(), query]
            .into_iter()
            .chain(in_urls)
            .flatten()
            .collect()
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
    role: Role,
    own: &'i Reader<'a, 'r>,
}

impl<'a, 'r> Inherited<'_, 'a, 'r> {
    fn get<T>(&self, key: &str, read: impl Fn(&Reader<'a, 'r>, &str) -> T) -> T {
        match self.own.options.field(key) {
            Some(_) => read(self.own, key),
            None => read(self.master, &format!("{}_{key}", self.role.name())),
        }
    }
}

/// Warns of entries in `saltern: optional_remotes` that name none of `remotes`.
pub(super) fn review_optional(master: &Reader<'_, '_>, remotes: &[Remote]) {
    const OPTION: &str = "saltern: optional_remotes";
    let listed =
        as_texts(optional_remotes(master)).unwrap_or_else(|| master.expected(OPTION, "a list of URLs or names"));
    for name in listed.iter().filter(|name| !remotes.iter().any(|remote| remote.is_called(name))) {
        master.warn(OPTION, format!("lists '{}', which is not a remote's URL or name", without_credentials(name)));
    }
}

fn optional_remotes<'a>(master: &Reader<'a, '_>) -> Value<'a> {
    let ours = as_entries(master.value("saltern")).unwrap_or_default();
    ours.into_iter().find(|(name, _)| name == "optional_remotes").map_or(Value::None, |(_, value)| value)
}

fn is_local(url: &str) -> bool {
    url.starts_with("file://") || url.starts_with('/')
}

fn secret_in(url: &str) -> Option<Secret> {
    let (url, _) = split_query(url);
    let (login, _) = url.split_once("://").map_or(url, |(_, rest)| rest).rsplit_once('@')?;
    let password = login.split_once(':').map(|(_, password)| password);
    password.or((without_credentials(url) != url).then_some(login)).map(Secret::new)
}

fn interval(reader: &Reader<'_, '_>, name: &str) -> Duration {
    if reader.value(name).is_truthy() {
        return reader.seconds(name).max(Duration::from_millis(1));
    }
    reader.tolerate(name, "more than 0", "It counts as 60, as in Salt");
    SALTS_INTERVAL
}

/// Over HTTP the user name or the query may be a token, so those go too.
pub fn without_credentials(url: &str) -> String {
    without_login(split_query(url).0)
}

/// A password may hold a `?`, and a query an `@`. It is the login's `@` that has the path behind it.
fn split_query(url: &str) -> (&str, Option<&str>) {
    let Some((_, rest)) = url.split_once("://").filter(|(scheme, _)| scheme.to_ascii_lowercase().starts_with("http"))
    else {
        return (url, None);
    };
    let path_before = |at: usize| rest[..at].rsplit_once('?').is_some_and(|(before, _)| before.contains('/'));
    let login_end = rest.rmatch_indices('@').find(|&(at, _)| !path_before(at) || rest[at..].contains('/'));
    let place = &rest[login_end.map_or(0, |(at, _)| at)..];
    place.split_once('?').map_or((url, None), |(_, query)| (&url[..url.len() - query.len() - 1], Some(query)))
}

fn host_and_path(url: &str) -> (String, String) {
    let url = without_credentials(url);
    let (host, path) = match url.split_once("://") {
        Some((_, rest)) => rest.split_once('/').unwrap_or((rest, "")),
        None => url.split_once(':').filter(|_| !is_local(&url)).unwrap_or(("", &url)),
    };
    let host = host.rsplit('@').next().unwrap_or(host);
    let host = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
    let path = path.trim_matches('/');
    (host.to_lowercase(), path.strip_suffix(".git").unwrap_or(path).trim_end_matches('/').to_lowercase())
}

fn without_login(url: &str) -> String {
    match url.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?))) {
        Some(("file", _)) | None => url.to_owned(),
        Some((scheme, (login, _))) if !scheme.starts_with("http") && !login.contains(':') => url.to_owned(),
        Some((scheme, (_, place))) => format!("{scheme}://{place}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_login_or_a_query_is_shown() {
        for login in ["", "token@", "u:pa?ss@", "u:pa/ss@", "u:p@ss@", "u:p/a?ss@"] {
            for query in ["", "?token=abc", "?token=a@b"] {
                let url = format!("https://{login}host/z.git{query}");
                assert_eq!(without_credentials(&url), "https://host/z.git", "{url}");
            }
        }
    }

    #[test]
    fn a_repository_is_known_by_its_host_and_path() {
        let remote = Remote { url: "https://u:p@Git.example/ops/pillar.git".into(), ..Remote::default() };
        for url in ["git@git.example:ops/pillar", "ssh://git@git.example:2222/ops/pillar.git/"] {
            assert!(remote.is_respelled(url), "{url}");
        }
        assert!(!remote.is_respelled("https://other.example/ops/pillar.git"));
    }
}
