//! LDAP: binding as the user proves the password, and a search finds the groups.

use std::path::PathBuf;
use std::time::Duration;

use ldap3::{LdapConn, LdapConnSettings, LdapError, Scope, SearchEntry, dn_escape, ldap_escape};
use native_tls::{Certificate, TlsConnector};

use super::LoginError;
use crate::config::external_auth::ldap::{Groups, Ldap, Lookup};
use crate::model::text::sanitize;
use crate::util::metrics::LIMIT_HITS;

const NO_SUCH_OBJECT: u32 = 32;
const INVALID_CREDENTIALS: u32 = 49;
/// Where OpenLDAP's clients, and so Salt, are told whom to trust.
const CLIENT_CONFIGS: [&str; 2] = ["/etc/ldap/ldap.conf", "/etc/openldap/ldap.conf"];

struct Directory<'d> {
    link: LdapConn,
    settings: &'d Ldap,
    time: Duration,
}

/// `password` is not empty: a server would take that for an anonymous bind, and agree.
pub fn check(settings: &Ldap, username: &str, password: &str, time: Duration) -> Result<Vec<String>, LoginError> {
    let mut directory = Directory::connect(settings, time)?;
    let dn = match &settings.lookup {
        Lookup::Direct(template) => template.filled(&dn_escape(username)),
        Lookup::Search { filter, scope, .. } => {
            directory.bind_for_search()?;
            let scope = [Scope::Base, Scope::OneLevel, Scope::Subtree][usize::from(*scope)];
            match &directory.search(&settings.basedn, scope, &filter.filled(&ldap_escape(username)))?[..] {
                [entry] if !entry.dn.is_empty() => entry.dn.clone(),
                found => {
                    return Err(LoginError::Wrong(format!("auth.ldap.filter finds {} entries, not one", found.len())));
                }
            }
        }
    };
    directory.bind(&dn, password).map_err(|error| match error {
        LdapError::LdapResult { result } if result.rc == INVALID_CREDENTIALS => {
            LoginError::wrong("the password is wrong")
        }
        other => broken("bind as the user", &other),
    })?;
    directory.bind_for_search()?;
    let groups = match directory.groups(username) {
        // A site that binds directly and gives rights only by name needs no place to search in.
        Err(_) if settings.basedn.is_empty() && !matches!(settings.groups, Groups::FreeIpa { .. }) => Vec::new(),
        groups => groups?,
    };
    _ = directory.link.with_timeout(time).unbind();
    Ok(groups)
}

/// `None` if only the user may search for them.
pub fn groups(settings: &Ldap, username: &str, time: Duration) -> Result<Option<Vec<String>>, LoginError> {
    let Lookup::Search { account: Some(_), .. } = settings.lookup else { return Ok(None) };
    let mut directory = Directory::connect(settings, time)?;
    directory.bind_for_search()?;
    let groups = directory.groups(username)?;
    _ = directory.link.with_timeout(time).unbind();
    Ok(Some(groups))
}

pub fn obstacle(settings: &Ldap) -> Option<String> {
    connector(settings).err()
}

impl<'d> Directory<'d> {
    fn connect(settings: &'d Ldap, time: Duration) -> Result<Self, LoginError> {
        let mut terms = LdapConnSettings::new().set_conn_timeout(time).set_starttls(settings.starttls);
        if let Some(connector) = connector(settings).map_err(LoginError::Broken)? {
            terms = terms.set_connector(connector);
        }
        let mut fault = LoginError::Broken("auth.ldap.uri names no server".into());
        for uri in &settings.uris {
            match LdapConn::with_settings(terms.clone(), uri) {
                Ok(link) => return Ok(Directory { link, settings, time }),
                Err(error) => fault = broken(&format!("connect to {uri}"), &error),
            }
        }
        Err(fault)
    }

    fn bind(&mut self, dn: &str, password: &str) -> Result<(), LdapError> {
        self.link.with_timeout(self.time).simple_bind(dn, password)?.success().map(drop)
    }

    /// Without an account for searching, the connection keeps the rights that it has.
    fn bind_for_search(&mut self) -> Result<(), LoginError> {
        let Lookup::Search { account: Some((dn, password)), .. } = &self.settings.lookup else { return Ok(()) };
        let bound = self.bind(dn, &String::from_utf8_lossy(password.expose()));
        bound.map_err(|error| broken("bind as auth.ldap.binddn", &error))
    }

    /// Referrals are not followed. A base that does not exist holds nothing.
    fn search(&mut self, base: &str, scope: Scope, filter: &str) -> Result<Vec<SearchEntry>, LoginError> {
        let wanted = ["cn", &self.settings.accountattributename, &self.settings.groupattribute];
        let found = self.link.with_timeout(self.time).search(base, scope, filter, wanted);
        match found.and_then(|found| found.success()) {
            Ok((entries, _)) => Ok(entries.into_iter().map(SearchEntry::construct).collect()),
            Err(LdapError::LdapResult { result }) if result.rc == NO_SUCH_OBJECT => Ok(Vec::new()),
            Err(error) => Err(broken(&format!("search '{base}'"), &error)),
        }
    }

    fn groups(&mut self, username: &str) -> Result<Vec<String>, LoginError> {
        let Ldap { basedn, accountattributename: account, groupattribute, groupclass, groups: way, .. } = self.settings;
        let both =
            |name: &str, value: &str, class: &str| format!("(&({name}={})(objectClass={class}))", ldap_escape(value));
        let common_name = |entry: &SearchEntry| values(entry, "cn").next().map(str::to_owned);
        let mut groups = Vec::new();
        match way {
            Groups::ActiveDirectory { persontype } => {
                if let Some(person) = self.search(basedn, Scope::Subtree, &both(account, username, persontype))?.first()
                {
                    let found = self.search(basedn, Scope::Subtree, &both("member", &person.dn, groupclass))?;
                    groups.extend(found.iter().filter_map(common_name));
                }
            }
            Groups::FreeIpa { base, filter } => {
                for group in self.search(base, Scope::Subtree, &filter.filled(&ldap_escape(username)))? {
                    let mut members = values(&group, account).chain(values(&group, groupattribute));
                    groups.extend(members.any(|member| leaf(member) == username).then(|| leaf(&group.dn).to_owned()));
                }
            }
            // An entry is a group that lists the user, or the user's own, which lists groups.
            Groups::Posix { base } => {
                for entry in self.search(base, Scope::Subtree, &both(account, username, groupclass))? {
                    groups.extend(common_name(&entry).filter(|_| values(&entry, account).any(|name| name == username)));
                    if leaf(&entry.dn) == username {
                        groups.extend(values(&entry, groupattribute).map(|group| leaf(group).to_owned()));
                    }
                }
            }
        }
        Ok(groups)
    }
}

fn values<'e>(entry: &'e SearchEntry, attribute: &'e str) -> impl Iterator<Item = &'e str> {
    let named = entry.attrs.iter().filter(move |(name, _)| name.eq_ignore_ascii_case(attribute));
    named.flat_map(|(_, values)| values).map(String::as_str)
}

/// `ops` of `cn=ops,dc=example`. Escapes stay, so that `cn=ops\,x` cannot pass for it.
fn leaf(dn: &str) -> &str {
    let first = dn.split(',').next().unwrap_or(dn);
    first.split_once('=').map_or(first, |(_, value)| value)
}

/// `None` if no connection uses TLS.
fn connector(settings: &Ldap) -> Result<Option<TlsConnector>, String> {
    if !settings.starttls && !settings.uris.iter().any(|uri| uri.starts_with("ldaps:")) {
        return Ok(None);
    }
    let mut builder = TlsConnector::builder();
    builder.danger_accept_invalid_certs(settings.no_verify);
    if let Some(path) = settings.ca_file.clone().or_else(ca_file_of_openldap).filter(|_| !settings.no_verify) {
        let unusable = |cause: String| format!("cannot use the CA file {}: {cause}", path.display());
        let pem = std::fs::read(&path).map_err(|error| unusable(error.to_string()))?;
        let roots = Certificate::stack_from_pem(&pem).ok().filter(|roots| !roots.is_empty());
        builder.disable_built_in_roots(true);
        for root in roots.ok_or_else(|| unusable("it holds no certificate".into()))? {
            builder.add_root_certificate(root);
        }
    }
    builder.build().map(Some).map_err(|error| error.to_string())
}

fn ca_file_of_openldap() -> Option<PathBuf> {
    let setting = |line: &str| {
        let (name, path) = line.trim().split_once(char::is_whitespace)?;
        name.eq_ignore_ascii_case("TLS_CACERT").then(|| PathBuf::from(path.trim()))
    };
    let in_file = |path| std::fs::read_to_string(path).ok()?.lines().rev().find_map(setting);
    std::env::var_os("LDAPTLS_CACERT").map(PathBuf::from).or_else(|| CLIENT_CONFIGS.into_iter().find_map(in_file))
}

fn broken(step: &str, error: &LdapError) -> LoginError {
    if matches!(error, LdapError::Timeout { .. }) {
        LIMIT_HITS.count("login_seconds");
        return LoginError::Broken(format!("cannot {step}: the server took too long (saltern: login_seconds)"));
    }
    LoginError::Broken(format!("cannot {step}: {}", sanitize(&error.to_string())))
}
