//! The one place where a sealed request's sender is proved.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tracing::info;

use super::ledger::Member;
use super::{Fleet, unix_time};
use crate::events::ProvenMinion;
use crate::events::pace::Pace;
use crate::model::pack::Map;
use crate::model::text::shorten;
use crate::model::{Fields, FieldsBuf, MinionId};
use crate::wire::crypto::{MinionKey, SharedKey, same_secret, sha256};
use crate::wire::envelope::{self, Algorithms, MinionCommand, Sealed, VERSION};

/// The first version whose replies are signed and carry a nonce.
const OLDEST_VERSION: i64 = 2;

/// A minion that has proved its id, as far as its protocol version can.
#[derive(Clone)]
pub struct VerifiedMinion(Arc<Member>);

impl ProvenMinion for VerifiedMinion {
    fn id(&self) -> &MinionId {
        self.id()
    }

    fn pace(&self) -> &Pace {
        self.pace()
    }
}

/// Who sent a sealed request, as far as it proves.
pub enum Sender {
    /// With a command that it gives in its own name, or `None` for any other.
    Minion(VerifiedMinion, Option<MinionCommand>),
    /// Version 2 shows only that the sender knows the publish key.
    Anonymous,
}

/// A sealed request that has been decrypted, with its sender.
pub struct Verified {
    pub sender: Sender,
    pub command: String,
    pub nonce: String,
    pub algorithms: Algorithms,
    /// Seals the reply.
    pub key: SharedKey,
    load: FieldsBuf,
}

/// Why a sealed request is refused.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum VerifyError {
    #[error("it uses protocol version {0}, and the lowest allowed is {1} (minimum_auth_version)")]
    TooOld(i64, i64),
    #[error("it uses protocol version 2 for {0}, which has used version 3; delete its key to allow that")]
    Downgraded(MinionId),
    #[error("'{0}' has no accepted key")]
    NotAccepted(String),
    #[error("it is sealed with an expired or unknown key")]
    WrongKey,
    #[error("{0} names another minion in it")]
    WrongId(MinionId),
    #[error("it lacks the token of {0}")]
    WrongToken(MinionId),
    #[error("the request of {0} is older than request_server_ttl allows; is its clock right?")]
    Expired(MinionId),
    #[error("it is not signed (require_minion_sign_messages); set minion_sign_messages on the minion")]
    Unsigned,
    #[error("its signature is wrong (drop_messages_signature_fail)")]
    WrongSignature,
    #[error(transparent)]
    Malformed(#[from] envelope::Error),
}

impl VerifiedMinion {
    pub fn id(&self) -> &MinionId {
        &self.0.id
    }

    pub fn key(&self) -> &MinionKey {
        &self.0.key
    }

    pub fn pace(&self) -> &Pace {
        &self.0.pace
    }

    /// Whether [`Fleet::confirm`] would have nothing to write.
    pub fn is_on_record(&self) -> bool {
        !self.0.on_version_3.load(Relaxed) || self.0.version_is_saved.load(Relaxed)
    }

    /// True once after each sign-in.
    pub fn take_start(&self) -> bool {
        self.0.is_starting.swap(false, Relaxed)
    }
}

impl Verified {
    pub fn load(&self) -> Fields<'_> {
        self.load.get()
    }

    /// Leaves an empty one.
    pub fn take_load(&mut self) -> Vec<u8> {
        self.load.take()
    }

    pub fn size(&self) -> usize {
        self.load.size()
    }

    pub fn minion(&self) -> Option<&VerifiedMinion> {
        match &self.sender {
            Sender::Minion(minion, _) => Some(minion),
            Sender::Anonymous => None,
        }
    }
}

impl Fleet {
    pub fn allow_version(&self, version: i64) -> Result<(), VerifyError> {
        let lowest = i64::from(self.config().minimum_auth_version).max(OLDEST_VERSION);
        if version < lowest { Err(VerifyError::TooOld(version, lowest)) } else { Ok(()) }
    }

    /// Never waits for the disk, so the caller first makes sure that the fleet is current.
    pub fn verify(&self, version: i64, sealed: &Sealed<'_>) -> Result<Verified, VerifyError> {
        self.verify_at(unix_time().as_secs(), version, sealed)
    }

    /// For a request that has waited: whether its sender's key is still accepted. May wait for the disk.
    pub fn confirm(&self, minion: &VerifiedMinion) -> bool {
        let is_member = self.member(minion.id().as_str()).is_some_and(|member| Arc::ptr_eq(&member, &minion.0));
        if is_member {
            self.save_version_of(&minion.0);
        }
        is_member
    }

    /// Whether `other` is accepted with the very key of `minion`, which could therefore sign in under that id. The
    /// sub-proxies of a deltaproxy share their control proxy's key.
    pub fn shares_key(&self, minion: &VerifiedMinion, other: &str) -> bool {
        self.member(other).is_some_and(|other| other.digest == minion.0.digest)
    }

    /// For returns, the only requests whose `sig` Salt looks at.
    pub fn check_signature(&self, minion: &VerifiedMinion, request: &Verified) -> Result<(), VerifyError> {
        let options = &self.config().keys;
        let load = request.load();
        let Some(signature) = load.bytes("sig") else {
            return if options.require_minion_sign_messages { Err(VerifyError::Unsigned) } else { Ok(()) };
        };
        // Salt 3006.9, which sends no `ts`, signs before its own event bus stamps the return.
        let stamp = load.get("ts").is_none().then_some("_stamp");
        let added_later: Vec<_> = ["sig", "nonce", "tok"].into_iter().chain(stamp).collect();
        let signed = Map::copy_of(&load, &added_later).finish();
        if !minion.key().signed(request.algorithms.signing, &signed, signature) {
            if options.drop_messages_signature_fail {
                return Err(VerifyError::WrongSignature);
            }
            info!("Took a return of {} whose signature is wrong: drop_messages_signature_fail is off", minion.id());
        }
        Ok(())
    }

    pub(super) fn verify_at(&self, now: u64, version: i64, sealed: &Sealed<'_>) -> Result<Verified, VerifyError> {
        self.allow_version(version)?;
        let claimed = if version >= VERSION { Some(self.named(sealed.id)?) } else { None };
        let open = |key: SharedKey| Some((key.open(sealed.load)?, key));
        let opened = match &claimed {
            Some(member) => (0..=1).find_map(|age| open(self.session_key(member, now, age))),
            None => open(self.publish_key().key.clone()),
        };
        let (plain, key) = opened.ok_or(VerifyError::WrongKey)?;
        let plain = FieldsBuf::parse(plain).map_err(envelope::Error::from)?;
        let load = plain.get();
        let nonce = envelope::nonce(&load)?.to_owned();
        let sender = match claimed {
            Some(member) => self.prove_version_3(member, &load, now)?,
            None => self.prove_version_2(&load)?,
        };
        let command = shorten(load.str("cmd").unwrap_or_default());
        Ok(Verified { sender, command, nonce, algorithms: sealed.algorithms, key, load: plain })
    }

    fn prove_version_3(&self, member: Arc<Member>, load: &Fields<'_>, now: u64) -> Result<Sender, VerifyError> {
        if load.str("id") != Some(member.id.as_str()) {
            return Err(VerifyError::WrongId(member.id.clone()));
        }
        check_token(&member, load)?;
        let ttl = self.config().request_server_ttl.as_secs_f64();
        if ttl > 0.0 && load.int("ts").is_none_or(|sent| now as f64 - sent as f64 > ttl) {
            return Err(VerifyError::Expired(member.id.clone()));
        }
        // A sign-in would not do: anyone who has seen a minion's public key can send one in its name.
        member.on_version_3.store(true, Relaxed);
        Ok(Sender::Minion(VerifiedMinion(member), MinionCommand::of(load)))
    }

    fn prove_version_2(&self, load: &Fields<'_>) -> Result<Sender, VerifyError> {
        let command = MinionCommand::of(load);
        if command.is_none() && load.get("id").is_none() {
            return Ok(Sender::Anonymous);
        }
        // A syndic names itself with each job's returns.
        let forwarder = || load.get("load")?.items().next()?.get("id")?.str();
        let is_forwarded = command == Some(MinionCommand::SyndicReturn);
        let member = self.named(load.str("id").or_else(|| forwarder().filter(|_| is_forwarded)))?;
        if member.on_version_3.load(Relaxed) {
            return Err(VerifyError::Downgraded(member.id.clone()));
        }
        let comes_without_token = matches!(command, None | Some(MinionCommand::Pillar | MinionCommand::Return));
        if !(comes_without_token || is_forwarded) || load.get("tok").is_some() {
            check_token(&member, load)?;
        }
        Ok(Sender::Minion(VerifiedMinion(member), command))
    }

    fn named(&self, id: Option<&str>) -> Result<Arc<Member>, VerifyError> {
        let id = id.ok_or(envelope::Error::Field("id"))?;
        self.member(id).ok_or_else(|| VerifyError::NotAccepted(shorten(id)))
    }
}

fn check_token(member: &Member, load: &Fields<'_>) -> Result<(), VerifyError> {
    let token = load.bytes("tok").unwrap_or_default();
    let digest = sha256(token);
    if member.token.get().is_some_and(|known| same_secret(known, &digest)) || member.key.made_token(token) {
        _ = member.token.set(digest);
        return Ok(());
    }
    Err(VerifyError::WrongToken(member.id.clone()))
}
