//! Tokens. Only their digests are kept, in memory and on disk.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use foldhash::{HashMap, HashSet};
use parking_lot::RwLock;
use tracing::{info, warn};

use super::{AccessError, Principal};
use crate::config::external_auth::rights::GivenRights;
use crate::model::pack::{Map, Verbatim};
use crate::model::text::{hex, shorten};
use crate::model::{Arena, Packed, Value};
use crate::store::replication::Replication;
use crate::store::tokens::TokenFiles;
use crate::store::{self, Stores};
use crate::util::metrics::LIMIT_HITS;
use crate::wire::crypto::sha256;

const FORMAT: i64 = 1;

/// Times are Unix seconds. It has no `Debug`, so that it cannot be logged by mistake.
#[derive(Clone)]
pub struct Token {
    pub token: String,
    pub principal: Arc<Principal>,
    pub start: f64,
    pub expire: f64,
}

/// The tokens that have been issued and have not expired.
pub(super) struct Tokens {
    files: TokenFiles,
    /// Salt's files, which are named by their tokens. Those names must stay out of the log.
    of_salt: TokenFiles,
    replication: Replication,
    held: RwLock<Held>,
}

#[derive(Default)]
struct Held {
    by_digest: HashMap<String, Record>,
    /// A user's tokens share one list of groups, which may be long.
    principals: HashSet<Arc<Principal>>,
}

struct Record {
    principal: Arc<Principal>,
    start: f64,
    expire: f64,
}

impl Token {
    pub(super) fn age(&self) -> Duration {
        Duration::try_from_secs_f64(now() - self.start).unwrap_or_default()
    }

    /// As `mk_token` and `get_token` give it.
    pub fn record(&self) -> Map {
        describe(&self.principal, self.start, self.expire).with("token", &self.token)
    }
}

impl Tokens {
    /// A record that cannot be read is a token that does not work.
    pub fn open(stores: &Stores, cachedir: &Path) -> Self {
        let files = stores.tokens.clone();
        let mut held = Held::default();
        for name in files.names().inspect_err(|error| warn!("Users must log in again: {error}")).unwrap_or_default() {
            let packed = files.read(&name).ok().flatten().unwrap_or_default();
            let packed =
                Packed::parse(&packed).ok().filter(|it| it.get("format").and_then(Packed::int) == Some(FORMAT));
            match packed.and_then(Record::read) {
                Some(record) => _ = held.insert(name, record),
                None => {
                    warn!("Dropped the token record {}, which cannot be read", shorten(&name));
                    _ = files.remove(&name);
                }
            }
        }
        Tokens {
            files,
            of_salt: TokenFiles::of_salt(cachedir),
            replication: stores.replication.clone(),
            held: held.into(),
        }
    }

    /// Replaces the files that Salt's master left by digests.
    pub fn adopt_from_salt(&self, limit: usize) {
        let mut adopted = 0;
        for name in self.of_salt.names().unwrap_or_default() {
            let Some(record) = self.record_of_salt(&name) else { continue };
            if self.of_salt.remove(&name).is_ok() && record.expire > now() {
                adopted += usize::from(self.keep(name.trim_end_matches(".p"), record, limit).is_ok());
            }
        }
        if adopted > 0 {
            info!("Took over {adopted} tokens that Salt issued");
        }
    }

    /// For one that Salt's own code has issued since the start, as in an engine. That code goes on reading the file, so
    /// it stays, and is read at each use.
    pub fn redeem_from_salt(&self, token: &str) -> Result<Token, AccessError> {
        let record = files_of_salt(token).find_map(|name| self.record_of_salt(&name));
        let Record { principal, start, expire } = record.filter(|it| now() < it.expire).ok_or(AccessError::BadToken)?;
        Ok(Token { token: token.into(), principal, start, expire })
    }

    fn record_of_salt(&self, file: &str) -> Option<Record> {
        let packed = self.of_salt.read(file).ok()??;
        let packed = Packed::parse(&packed).ok()?;
        // Salt 3008 wraps the record.
        Record::read(packed.get("data").unwrap_or(packed))
    }

    /// Returns once every node can learn of the token, since its holder may turn to any of them next.
    pub fn issue(&self, principal: &Principal, lifetime: Duration, limit: usize) -> Result<Token, AccessError> {
        let mut random = [0; 32];
        let start = now();
        openssl::rand::rand_bytes(&mut random).map_err(|error| AccessError::Unavailable(error.to_string()))?;
        let token = hex(&random);
        let expire = start + lifetime.as_secs_f64();
        let record = Record { principal: principal.clone().into(), start, expire };
        let principal = self.replication.write_through(|| self.keep(&token, record, limit));
        Ok(Token {
            principal: principal.map_err(|error| AccessError::Unavailable(error.to_string()))?,
            token,
            start,
            expire,
        })
    }

    pub fn redeem(&self, token: &str) -> Result<Token, AccessError> {
        let digest = digest(token);
        let held = self.held.read();
        let Record { principal, start, expire } = held.by_digest.get(&digest).ok_or(AccessError::BadToken)?;
        let token = Token { token: token.into(), principal: principal.clone(), start: *start, expire: *expire };
        if now() < *expire { Ok(token) } else { Err(AccessError::BadToken) }
    }

    /// Each user who has a token, with the groups and rights of their login.
    pub fn holders(&self) -> HashSet<Arc<Principal>> {
        self.held.read().principals.clone()
    }

    pub fn revoke(&self, token: &str) -> Result<(), store::Error> {
        self.replication.write_through(|| self.discard(&digest(token)))
    }

    /// For a token that another node has issued or revoked.
    pub fn adopt(&self, digest: &str, packed: Option<&[u8]>) {
        match packed.and_then(|packed| Record::read(Packed::parse(packed).ok()?)) {
            Some(record) => _ = self.held.write().insert(digest.into(), record),
            None => _ = self.held.write().by_digest.remove(digest),
        }
    }

    pub fn sweep(&self) -> Result<(), store::Error> {
        let mut held = self.held.write();
        let now = now();
        let expired: Vec<_> =
            held.by_digest.extract_if(|_, record| record.expire <= now).map(|(name, _)| name).collect();
        held.principals.retain(|principal| Arc::strong_count(principal) > 1);
        drop(held);
        expired.iter().try_for_each(|name| self.files.remove(name))
    }

    fn keep(&self, token: &str, record: Record, limit: usize) -> Result<Arc<Principal>, store::Error> {
        self.make_room(limit)?;
        let digest = digest(token);
        let packed = describe(&record.principal, record.start, record.expire);
        self.files.write(&digest, &packed.with("format", FORMAT).finish())?;
        Ok(self.held.write().insert(digest, record))
    }

    /// The user with the most tokens loses their oldest.
    fn make_room(&self, limit: usize) -> Result<(), store::Error> {
        let is_full = || self.held.read().by_digest.len() >= limit;
        if is_full() {
            self.sweep()?;
        }
        while is_full() {
            let Some((digest, user)) = self.held.read().oldest_of_greediest() else { break };
            LIMIT_HITS.count("tokens");
            warn!("Ended the oldest token of {}, who holds the most (saltern: tokens)", shorten(&user));
            self.discard(&digest)?;
        }
        Ok(())
    }

    fn discard(&self, digest: &str) -> Result<(), store::Error> {
        let was_held = self.held.write().by_digest.remove(digest).is_some();
        if was_held { self.files.remove(digest) } else { Ok(()) }
    }
}

impl Held {
    fn insert(&mut self, digest: String, record: Record) -> Arc<Principal> {
        let principal = self.principals.get(&record.principal).unwrap_or(&record.principal).clone();
        self.principals.insert(principal.clone());
        self.by_digest.insert(digest, Record { principal: principal.clone(), ..record });
        principal
    }

    fn oldest_of_greediest(&self) -> Option<(String, String)> {
        let mut counts = HashMap::<&str, usize>::default();
        for record in self.by_digest.values() {
            *counts.entry(&record.principal.name).or_default() += 1;
        }
        let (user, _) = counts.into_iter().max_by_key(|(_, count)| *count)?;
        let own = self.by_digest.iter().filter(|(_, record)| record.principal.name == user);
        own.min_by(|(_, one), (_, other)| one.start.total_cmp(&other.start))
            .map(|(digest, _)| (digest.clone(), user.into()))
    }
}

impl Record {
    fn read(packed: Packed<'_>) -> Option<Record> {
        let text = |name| Some(packed.get(name)?.str()?.to_owned());
        let time = |name| packed.get(name)?.to_value(&Arena::default()).as_float().filter(|time| time.is_finite());
        let groups = packed.get("groups").into_iter().flat_map(Packed::items).filter_map(Packed::str);
        let given = packed.get("auth_list").filter(|list| list.is_array()).map(GivenRights::read).transpose().ok()?;
        let groups = groups.map(Into::into).collect();
        let given = given.map(Arc::new);
        let principal = Principal { name: text("name")?, eauth: text("eauth")?, groups, given };
        Some(Record { principal: principal.into(), start: time("start")?, expire: time("expire")? })
    }
}

fn describe(principal: &Principal, start: f64, expire: f64) -> Map {
    let times = Map::new().with("start", Value::Float(start)).with("expire", Value::Float(expire));
    let groups = Some(&principal.groups[..]).filter(|groups| !groups.is_empty());
    let record = times.with("name", &principal.name).with("eauth", &principal.eauth).with_some("groups", groups);
    record.with_some("auth_list", principal.given.as_ref().map(|given| Verbatim(&given.packed)))
}

/// The names that Salt's releases give a token's file. None for a text that is no token, and so might be a path.
fn files_of_salt(token: &str) -> impl Iterator<Item = String> {
    let is_token = (32..=128).contains(&token.len()) && token.bytes().all(|byte| byte.is_ascii_hexdigit());
    ["", ".p"].into_iter().filter(move |_| is_token).map(move |ending| format!("{token}{ending}"))
}

fn digest(token: &str) -> String {
    hex(&sha256(token.as_bytes()))
}

fn now() -> f64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}
