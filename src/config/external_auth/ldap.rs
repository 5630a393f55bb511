//! The `auth.ldap.*` options.

use std::path::PathBuf;

use crate::config::reader::Reader;
use crate::model::Secret;

/// How to reach the directory, and how to find users and their groups in it.
pub struct Ldap {
    /// Tried in order.
    pub uris: Vec<String>,
    pub starttls: bool,
    pub no_verify: bool,
    pub ca_file: Option<PathBuf>,
    pub basedn: String,
    pub lookup: Lookup,
    pub groups: Groups,
    pub accountattributename: String,
    pub groupattribute: String,
    pub groupclass: String,
}

/// How a user's name becomes the name to bind with.
pub enum Lookup {
    Direct(Template),
    /// Without an account, the search is anonymous. `scope` is LDAP's number: base, one level or subtree.
    Search {
        account: Option<(String, Secret)>,
        filter: Template,
        scope: u8,
    },
}

/// The schema by which a user's groups are found.
pub enum Groups {
    Posix { base: String },
    ActiveDirectory { persontype: String },
    FreeIpa { base: String, filter: Template },
}

/// The texts around each `{{ username }}`.
pub struct Template(Vec<String>);

/// Reads options by their last word, with Salt's defaults.
struct Options<'o, 'a, 'r>(&'o Reader<'a, 'r>);

impl Ldap {
    pub(super) fn read(reader: &Reader<'_, '_>, ca_file: Option<PathBuf>) -> Ldap {
        let options = Options(reader);
        let starttls = options.flag("starttls");
        let tls = options.flag("tls");
        let basedn = options.or("basedn", "");
        if starttls && tls {
            reader.refuse("auth.ldap.starttls", "cannot be used together with auth.ldap.tls");
        }
        if options.flag("auth_by_group_membership_only") {
            reader.warn("auth.ldap.auth_by_group_membership_only", "has no effect: every login needs its password");
        }
        let scheme = if tls { "ldaps" } else { "ldap" };
        let uri = format!("{scheme}://{}:{}", options.or("server", "localhost"), options.or("port", "389"));
        let uris: Vec<_> = options.or("uri", &uri).replace(',', " ").split_whitespace().map(str::to_owned).collect();
        if !uris.iter().all(|uri| ["ldap://", "ldaps://", "ldapi://"].iter().any(|start| uri.starts_with(start))) {
            reader.refuse("auth.ldap.uri", "must start with ldap://, ldaps:// or ldapi://");
        } else if tls && uris.iter().any(|uri| uri.starts_with("ldap://")) {
            reader
                .warn("auth.ldap.tls", "has no effect beside an ldap:// auth.ldap.uri: passwords travel in the clear");
        }
        Ldap {
            no_verify: options.flag("no_verify"),
            lookup: options.lookup(),
            groups: options.groups(&basedn),
            accountattributename: options.or("accountattributename", "memberUid"),
            groupattribute: options.or("groupattribute", "memberOf"),
            groupclass: options.or("groupclass", "posixGroup"),
            uris,
            starttls,
            ca_file,
            basedn,
        }
    }
}

impl Template {
    /// `username` is escaped already.
    pub fn filled(&self, username: &str) -> String {
        self.0.join(username)
    }

    fn parse(text: &str) -> Option<Template> {
        let mut pieces = text.split("{{");
        let first = pieces.next().map(Some);
        let rest = pieces.map(|piece| piece.split_once("}}").filter(|(name, _)| name.trim() == "username"));
        let texts = first.into_iter().chain(rest.map(|piece| Some(piece?.1))).map(|text| text.map(str::to_owned));
        texts.collect::<Option<Vec<_>>>().filter(|texts| texts.len() > 1 && !text.contains("{%")).map(Template)
    }
}

impl Options<'_, '_, '_> {
    fn lookup(&self) -> Lookup {
        let account = self.text("binddn").zip(self.text("bindpw").map(Secret::new));
        let searches_anonymously = self.flag("anonymous") && self.text("binddn").is_none();
        if account.is_none() && !searches_anonymously {
            return Lookup::Direct(self.template("binddn"));
        }
        let scope = if self.text("scope").is_some() { self.0.number("auth.ldap.scope", 0..=2) } else { 2 };
        Lookup::Search { account, filter: self.template("filter"), scope }
    }

    fn groups(&self, basedn: &str) -> Groups {
        if self.flag("activedirectory") {
            return Groups::ActiveDirectory { persontype: self.or("persontype", "person") };
        }
        if self.flag("freeipa") {
            let filter = self.0.text("auth.ldap.group_filter");
            let filter = if filter.contains('{') { self.template("group_filter") } else { Template(vec![filter]) };
            return Groups::FreeIpa { base: self.0.text("auth.ldap.group_basedn"), filter };
        }
        let is_set = self.0.options.field("auth.ldap.groupou").is_some();
        let unit = if is_set { self.text("groupou") } else { Some("Groups".into()) };
        Groups::Posix { base: unit.map_or(basedn.into(), |unit| format!("ou={unit},{basedn}")) }
    }

    /// Without the user's name in it, one password would open every account.
    fn template(&self, name: &str) -> Template {
        Template::parse(&self.or(name, "")).unwrap_or_else(|| {
            self.0.lacks_support(&format!("auth.ldap.{name}"), "must hold {{ username }}, and no other Jinja");
            Template(Vec::new())
        })
    }

    fn flag(&self, name: &str) -> bool {
        self.0.flag(&format!("auth.ldap.{name}"))
    }

    fn text(&self, name: &str) -> Option<String> {
        self.0.optional_text(&format!("auth.ldap.{name}"))
    }

    fn or(&self, name: &str, default: &str) -> String {
        self.text(name).unwrap_or_else(|| default.into())
    }
}
