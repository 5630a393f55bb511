//! Who may publish and call runners. The key in a request, read from a file in `cachedir`, tells who sent it;
//! so does a password or a token of `external_auth`.

mod author;
mod backends;
mod given;
mod grants;
mod logins;
mod rights;
mod scope;
mod socket_acls;
mod spelling;
mod throttle;
mod tokens;

use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

pub use self::author::{Author, Holder, Rights};
pub use self::backends::obstacles;
use self::given::LatestRights;
pub use self::logins::Principal;
use self::scope::Narrowed;
use self::throttle::Throttle;
pub use self::tokens::Token;
use self::tokens::Tokens;
use super::keys::Error;
use super::python::Python;
use crate::config::Config;
use crate::config::acl::Grant;
use crate::config::external_auth::rights::{GivenRights, Right};
use crate::host::user;
pub use crate::model::CREDENTIALS;
use crate::model::glob::matches_glob_or_regex;
use crate::model::pack::{Bin, Map, Pack};
use crate::model::text::shorten;
use crate::model::{Fields, Jid, Packed, Secret};
use crate::store;
use crate::store::job_history::JobHistory;
use crate::store::operator::RootKeyFile;
use crate::targeting::{self, Selector};
use crate::wire::crypto::{SharedKey, same_secret};

/// Checks senders and their rights, under one configuration.
pub struct Access {
    config: Arc<Config>,
    root_key: Secret,
    accounts: Vec<Account>,
    tokens: Arc<Tokens>,
    latest_rights: LatestRights,
    throttle: Arc<Throttle>,
    python: Arc<Python>,
    selector: Arc<Selector>,
}

/// A user of this machine whom `publisher_acl` names.
#[derive(Clone)]
struct Account {
    name: String,
    uid: u32,
    key: Secret,
}

/// Why a sender was not let in, or may not do what they asked.
#[derive(Clone, Debug, thiserror::Error)]
pub enum AccessError {
    /// The log has the reason, which a caller must not learn.
    #[error("the login was not accepted")]
    BadLogin,
    #[error("too many logins of this user or from this address have failed; try again in {} s", .0.as_secs() + 1)]
    TooSoon(Duration),
    #[error("the token is unknown, revoked or expired")]
    BadToken,
    /// The master's fault, not the caller's.
    #[error("{0}")]
    Unavailable(String),
    #[error("it lacks the root key, or the key of the user that it names")]
    WrongKey,
    #[error("{0} is under publisher_acl, which gives no right to runners or the wheel")]
    Runner(String),
    #[error("'{0}' is on the publisher_acl_blacklist")]
    Blacklisted(String),
    #[error("{option} does not let {user} run {function} with these arguments on this target")]
    NotGranted { option: &'static str, user: String, function: String },
    #[error("job {0} exists, and only the root key may replace it")]
    JidTaken(Jid),
    #[error("its target matches no minion")]
    NoMinions,
    #[error("its user may reach only some minions, and so must give a master of masters a compound target")]
    Unscopable,
    #[error("its '{0}' is missing or malformed")]
    Field(&'static str),
    #[error("a target cannot be matched: {0}")]
    Target(String),
}

impl From<targeting::Error> for AccessError {
    fn from(error: targeting::Error) -> Self {
        AccessError::Target(error.to_string())
    }
}

impl Access {
    /// Writes new keys; Salt's tools read their file again when they are refused.
    pub fn open(
        config: &Arc<Config>,
        stores: &store::Stores,
        python: Arc<Python>,
        selector: Arc<Selector>,
    ) -> Result<Self, Error> {
        let file = RootKeyFile::new(&config.cachedir, &config.user);
        let last_key = || file.read().ok().flatten().filter(|old| SharedKey::from_text(old.expose()).is_some());
        // A syndic reads it only once.
        let kept = config.places.of("syndic_master").and_then(|_| last_key());
        let mut root_key = kept.map_or_else(|| SharedKey::random().map(|key| key.text()), Ok)?;
        if let Err(error) = file.write(&root_key) {
            match last_key() {
                Some(old) => {
                    warn!("The root key of the last start stays in use: {error}");
                    root_key = old;
                }
                None => warn!("No job can be published until the root key is written: {error}"),
            }
        }
        let tokens = Arc::new(Tokens::open(stores, &config.cachedir));
        let throttle = Arc::default();
        // Salt's own `LoadAuth`, which its tools and engines use, cannot make this folder.
        _ = std::fs::DirBuilder::new().mode(0o700).create(config.cachedir.join("tokens"));
        if !config.external_auth.backends.is_empty() {
            tokens.adopt_from_salt(config.limits.tokens);
        }
        let accounts = Vec::new();
        Access {
            config: config.clone(),
            root_key,
            accounts,
            tokens,
            latest_rights: LatestRights::default(),
            throttle,
            python: python.clone(),
            selector: selector.clone(),
        }
        .successor(config, python, selector)
    }

    /// Writes the root key again if its file is missing, cut short or from an earlier start.
    pub fn mend_root_key(&self) -> Result<(), store::Error> {
        let file = RootKeyFile::new(&self.config.cachedir, &self.config.user);
        let is_sound = file.read()?.is_some_and(|key| same_secret(key.expose(), self.root_key.expose()));
        if is_sound { Ok(()) } else { file.write(&self.root_key) }
    }

    /// Keys stay good, but for those of users whom `config` no longer names.
    pub fn successor(&self, config: &Arc<Config>, python: Arc<Python>, selector: Arc<Selector>) -> Result<Self, Error> {
        for obstacle in obstacles(config).iter() {
            warn!("{obstacle}");
        }
        let mut accounts = Vec::new();
        for (name, uid) in named_users(config) {
            if let Some(account) = self.accounts.iter().find(|account| (&account.name, account.uid) == (&name, uid)) {
                accounts.push(account.clone());
                continue;
            }
            let key = SharedKey::random()?.text();
            match RootKeyFile::new(&config.cachedir, &name).write_for(uid, &key) {
                Ok(()) => accounts.push(Account { name, uid, key }),
                Err(error) => warn!("{name} cannot use publisher_acl, which needs a master that runs as root: {error}"),
            }
        }
        let tokens = self.tokens.clone();
        let throttle = self.throttle.clone();
        Ok(Access {
            config: config.clone(),
            root_key: self.root_key.clone(),
            accounts,
            tokens,
            latest_rights: self.latest_rights.after_reload(),
            throttle,
            python,
            selector,
        })
    }

    /// Does no I/O. Gives the packed [`Author`], unless the sender has every right.
    pub fn authenticate(&self, load: &Fields<'_>, needs_root: bool) -> Result<Option<Vec<u8>>, AccessError> {
        match self.restricted_user(load)? {
            Some(user) if needs_root => Err(AccessError::Runner(shorten(user))),
            user => Ok(user.map(Author::of_account)),
        }
    }

    /// For a request with a key. `Some` is a packed request to publish instead: without credentials, and
    /// narrowed to what was checked.
    pub fn authorize(&self, load: &Fields<'_>) -> Result<Option<Vec<u8>>, AccessError> {
        let (user, sender) = (self.restricted_user(load)?, load.str("user"));
        self.check_blacklists(sender, load)?;
        let narrowed = user.map(|user| self.check_publisher_acl(user, load)).transpose()?.flatten();
        let handed_down = handed_down_rights(load).map(|rights| self.check_handed_down(rights, load));
        // A user of this master must not widen their own rights with an `auth_list`.
        let narrowed = narrowed.or(handed_down.transpose()?.flatten());
        let in_options = |name| load.get("kwargs").is_some_and(|options| options.get(name).is_some());
        let is_stray = |name| in_options(name) || name != "key" && load.get(name).is_some();
        let differs = narrowed.is_some() || CREDENTIALS.into_iter().any(is_stray);
        Ok(sender.filter(|_| differs).map(|sender| without_credentials(load, sender, narrowed)))
    }

    /// For a later batch of a job whose first was published with the root key or a login, by a command that can read
    /// that key. Gives the packed request to publish.
    pub fn authorize_next_batch(&self, load: Map) -> Result<Vec<u8>, AccessError> {
        let load = load.with("key", Bin(self.root_key.expose())).finish();
        let narrowed = self.authorize(&Fields::parse(&load).map_err(|_| AccessError::Field("load"))?)?;
        Ok(narrowed.unwrap_or(load))
    }

    fn check_publisher_acl(&self, user: &str, load: &Fields<'_>) -> Result<Option<Narrowed>, AccessError> {
        self.check_grants("publisher_acl", user, &self.publisher_grants(user), load)
    }

    fn publisher_grants(&self, user: &str) -> Vec<&Grant> {
        let entries = self.config.publisher_acl.users.iter().filter(|(name, _)| matches_glob_or_regex(name, user));
        entries.flat_map(|(_, grants)| grants).collect()
    }

    fn check_handed_down(&self, rights: Packed<'_>, load: &Fields<'_>) -> Result<Option<Narrowed>, AccessError> {
        let given = GivenRights::read(rights).map_err(|_| AccessError::Field("auth_list"))?;
        let grants: Vec<_> = given.rights.iter().flat_map(Right::on_minions).collect();
        let user = load.get("kwargs").and_then(|options| options.get("user")?.str()).unwrap_or("its user");
        self.check_grants("the master of masters", user, &grants, load)
    }

    fn check_blacklists(&self, user: Option<&str>, load: &Fields<'_>) -> Result<(), AccessError> {
        let acl = &self.config.publisher_acl;
        check_blacklist(&acl.blacklisted_users, user.into_iter())?;
        check_blacklist(&acl.blacklisted_functions, load.get("fun").into_iter().flat_map(Packed::texts))
    }

    fn check_grants(
        &self,
        option: &'static str,
        user: &str,
        granted: &[&Grant],
        load: &Fields<'_>,
    ) -> Result<Option<Narrowed>, AccessError> {
        self.check_jid_is_free(user, load)?;
        let check = || grants::check((&self.config, &self.selector), option, user, granted, load);
        self.config.limits.render_budget().run(check).map_err(|abort| AccessError::Target(abort.to_string()))?
    }

    /// Publishing under an old job's id would rewrite its record and open its folder to the sender. Salt 3008 sends
    /// each batch of a run under the same id, so a user may repeat a job of their own.
    fn check_jid_is_free(&self, user: &str, load: &Fields<'_>) -> Result<(), AccessError> {
        let Some(jid) = load.str("jid").and_then(|jid| Jid::new(jid).ok()) else { return Ok(()) };
        let is_repeated = |old: &Fields<'_>| {
            let part = |job: &Fields<'_>, name| job.get(name).packed();
            old.str("user") == Some(user) && ["fun", "arg"].into_iter().all(|name| part(old, name) == part(load, name))
        };
        match JobHistory::new(&self.config.cachedir, self.config.hash_type).job(&jid).and_then(|job| job.load()) {
            Ok(None) => Ok(()),
            Ok(Some(old)) if Fields::parse(&old).is_ok_and(|old| is_repeated(&old)) => Ok(()),
            _ => Err(AccessError::JidTaken(jid)),
        }
    }

    /// The name under which `publisher_acl` binds the sender, or `None` for one with every right.
    fn restricted_user<'l>(&self, load: &Fields<'l>) -> Result<Option<&'l str>, AccessError> {
        let acl = &self.config.publisher_acl;
        let user = load.str("user");
        if offers(load, &self.root_key) {
            return Ok(user
                .and_then(|user| user.strip_prefix("sudo_"))
                .filter(|_| acl.sudo_acl && !acl.users.is_empty()));
        }
        self.account(load).map(|_| user).ok_or(AccessError::WrongKey)
    }

    fn account(&self, load: &Fields<'_>) -> Option<&Account> {
        self.accounts.iter().find(|account| load.str("user") == Some(&account.name) && offers(load, &account.key))
    }
}

/// Such a request asks for the rights of a user of `external_auth`, whatever key comes with it.
pub fn is_external(load: &Fields<'_>) -> bool {
    let in_options = |name| load.get("kwargs").and_then(|options| options.get(name)).is_some_and(Packed::is_truthy);
    ["eauth", "token"].into_iter().any(|name| load.flag(name) || in_options(name))
}

/// A master of masters cannot see the minions below a syndic. So it sends its user's rights with the job, and the syndic
/// passes them on, with our root key, for us to enforce. There are none if that user may do everything.
pub fn handed_down_rights<'l>(load: &Fields<'l>) -> Option<Packed<'l>> {
    load.get("kwargs")?.get("auth_list").filter(|rights| rights.is_truthy())
}

fn without_credentials(load: &Fields<'_>, user: &str, narrowed: Option<Narrowed>) -> Vec<u8> {
    let replaced: &[&str] = if narrowed.is_some() { &["tgt", "tgt_type"] } else { &[] };
    let job =
        Map::copy_of(load, &[&CREDENTIALS[..], &["user", "kwargs", "wait"], replaced].concat()).with("user", user);
    let job = match Fields::parse(load.get("kwargs").unwrap_or(Packed::EMPTY_MAP).raw()) {
        Ok(options) => {
            let rights = narrowed.as_ref().and_then(Narrowed::auth_list);
            let replaced: &[&str] = if rights.is_some() { &["auth_list"] } else { &[] };
            let options = Map::copy_of(&options, &[&CREDENTIALS[..], replaced].concat());
            job.with("kwargs", options.with_some("auth_list", rights.as_ref().map(|rights| &rights[..])))
        }
        // Publishing refuses it.
        Err(_) => job.with_some("kwargs", load.get("kwargs")),
    };
    let target = narrowed.as_ref().map(|narrowed| &narrowed.target);
    job.with_some("tgt", target).with_some("tgt_type", target.map(|target| target.type_name())).finish()
}

fn offers(load: &Fields<'_>, key: &Secret) -> bool {
    same_secret(load.bytes("key").unwrap_or_default(), key.expose())
}

fn check_blacklist<'n>(patterns: &[String], mut names: impl Iterator<Item = &'n str>) -> Result<(), AccessError> {
    let listed = names.find(|name| patterns.iter().any(|pattern| matches_glob_or_regex(pattern, name)));
    listed.map_or(Ok(()), |name| Err(AccessError::Blacklisted(shorten(name))))
}

/// Root and the master's own user have the root key.
fn named_users(config: &Config) -> Vec<(String, u32)> {
    let patterns: Vec<_> = config.publisher_acl.users.iter().map(|(pattern, _)| pattern.as_str()).collect();
    if patterns.is_empty() {
        return Vec::new();
    }
    let known = user::accounts(&patterns).inspect_err(|error| warn!("No user can use publisher_acl: {error}"));
    let is_named = |name: &str| patterns.iter().any(|pattern| matches_glob_or_regex(pattern, name));
    known.into_iter().flatten().filter(|(name, uid)| *uid != 0 && *name != config.user && is_named(name)).collect()
}
