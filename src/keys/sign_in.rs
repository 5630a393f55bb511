//! Signing in: what becomes of an offered key, and what an accepted minion is given.
//!
//! A key that is not on file becomes *pending*, or *accepted* or *rejected* at once by the operator's autosign rules.
//! Only an operator or those rules move it on from there. A key that differs from the pending or accepted one of its id
//! is filed as *denied*, and the one on file stays. Only an accepted key is given the publish key.
//!
//! In Salt 3007: `salt.channel.server.ReqServerChannel._auth`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::{info, warn};

use super::autosign::Autosign;
use super::presence::Presence;
use super::verify::VerifyError;
use super::{Error, Fleet, unix_time};
use crate::events::audit;
use crate::model::pack::{Bin, Map};
use crate::model::text::shorten;
use crate::model::{Fields, MinionId, Packed};
use crate::store::keys::Status;
use crate::util::metrics::{LIMIT_HITS, SIGN_INS};
use crate::wire::crypto::{MinionKey, sha256, tidy_pem};
use crate::wire::envelope::{self, Algorithms, VERSION};
use crate::wire::reply;

/// How long a count of keys is trusted, in spite of what operators do meanwhile.
const RECOUNT_AFTER: Duration = Duration::from_secs(1);

/// Answers `_auth` requests.
pub struct SignIns {
    fleet: Arc<Fleet>,
    /// Held while a key that is not accepted is judged and filed, so that two cannot take one id.
    filed: Mutex<Filed>,
    presence: Arc<Presence>,
}

/// The keys that strangers can add to.
#[derive(Default)]
struct Filed {
    pending: Option<Count>,
    rejected: Option<Count>,
}

struct Count {
    keys: usize,
    taken: Instant,
}

/// What became of an offered key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    Accepted,
    Pending,
    Rejected,
    /// Just now, by `autoreject_file`.
    AutoRejected,
    Denied,
    Full,
}

impl Verdict {
    fn label(self) -> &'static str {
        match self {
            Verdict::Accepted => "accepted",
            Verdict::Pending => "pending",
            Verdict::Rejected | Verdict::AutoRejected => "rejected",
            Verdict::Denied => "denied",
            Verdict::Full => "full",
        }
    }
}

impl SignIns {
    pub fn new(fleet: Arc<Fleet>, presence: Arc<Presence>) -> Self {
        SignIns { fleet, filed: Mutex::default(), presence }
    }

    /// The reply to an `_auth`. A fault of the master's own is an `Err`, because a refusal ends the minion's process.
    pub fn answer(&self, version: i64, load: &Fields<'_>) -> Result<Vec<u8>, Error> {
        self.fleet.refresh()?;
        let claimed = load.str("id").unwrap_or_default();
        let refuse = |cause: &dyn std::fmt::Display| {
            SIGN_INS.count("refused");
            warn!("Refused the sign-in of '{}': {cause}", shorten(claimed));
        };
        let nonce = match self.allow(version, claimed).and_then(|()| Ok(envelope::nonce(load)?)) {
            Ok(nonce) => nonce,
            Err(refusal) => {
                refuse(&refusal);
                return Ok(reply::sign_in_again());
            }
        };
        let algorithms = match Algorithms::of(load) {
            Ok(algorithms) => algorithms,
            Err(unknown) => {
                refuse(&format_args!("its {} is not supported", unknown.field()));
                return Ok(reply::unknown_algorithm(unknown));
            }
        };
        let pem = tidy_pem(load.bytes("pub").unwrap_or_default());
        let outcome = match (MinionId::new(claimed), MinionKey::from_pem(&pem)) {
            (Ok(id), Ok(_)) => self.outcome(&id, &pem, load, algorithms)?,
            (id, key) => {
                let cause =
                    id.err().map(|error| error.to_string()).or(key.err().map(|error| format!("its key: {error}")));
                refuse(&cause.unwrap_or_default());
                Map::new().with("ret", false)
            }
        };
        Ok(reply::signed(self.fleet.master(), algorithms.signing, nonce, outcome)?)
    }

    /// The id of a sign-in that offers that minion's accepted key. It proves nothing, and does no I/O.
    pub fn recognise(&self, load: &Fields<'_>) -> Option<MinionId> {
        let member = self.fleet.member(load.str("id")?)?;
        (member.digest == sha256(tidy_pem(load.bytes("pub")?).as_bytes())).then(|| member.id.clone())
    }

    pub fn is_accepted(&self, id: &str) -> bool {
        self.fleet.member(id).is_some()
    }

    fn allow(&self, version: i64, id: &str) -> Result<(), VerifyError> {
        self.fleet.allow_version(version)?;
        match self.fleet.member(id) {
            Some(member) if version < VERSION && member.on_version_3.load(Relaxed) => {
                Err(VerifyError::Downgraded(member.id.clone()))
            }
            _ => Ok(()),
        }
    }

    fn outcome(&self, id: &MinionId, pem: &str, load: &Fields<'_>, algorithms: Algorithms) -> Result<Map, Error> {
        let verdict = self.judge(id, pem, load.get("autosign_grains"))?;
        let refusal = Map::new();
        let (outcome, act) = match verdict {
            Verdict::Accepted => match self.grant(id, pem, load.bytes("token"), algorithms)? {
                Some(grant) => (grant, Some("accept")),
                // The key went just now. The minion will ask again, and be judged anew.
                None => return Ok(refusal.with("ret", true)),
            },
            Verdict::Pending => (refusal.with("ret", true), Some("pend")),
            Verdict::Rejected => (refusal.with("ret", false), None),
            Verdict::AutoRejected => (refusal.with("ret", false), Some("reject")),
            Verdict::Denied => (refusal.with("ret", false), Some("denied")),
            Verdict::Full => (refusal.with("ret", "full"), Some("full")),
        };
        info!("Sign-in of {id}: {verdict:?}");
        SIGN_INS.count(verdict.label());
        let config = self.fleet.config();
        if config.auth_events {
            let result = matches!(verdict, Verdict::Accepted | Verdict::Pending);
            let shows_grains = config.keys.auth_events_autosign_grains.iter().any(|it| it == act.unwrap_or("reject"));
            let grains = load.get("autosign_grains").filter(|grains| shows_grains && grains.is_truthy());
            let data = || Map::new().with("result", result).with_some("act", act).with("id", id).with("pub", pem);
            self.fleet.events.fire("salt/auth", || data().with_some("autosign_grains", grains));
        }
        Ok(outcome)
    }

    pub(super) fn judge(&self, id: &MinionId, pem: &str, grains: Option<Packed<'_>>) -> Result<Verdict, Error> {
        let config = &self.fleet.config();
        let store = &self.fleet.stores.keys;
        if self.is_full_without(id) {
            warn!("Refused the sign-in of {id}: {} minions are connected (max_minions)", config.max_minions);
            return Ok(Verdict::Full);
        }
        let read = |status| store.read(status, id).map(|file| file.map(|file| tidy_pem(&file)));
        if read(Status::Accepted)?.as_deref() == Some(pem) && read(Status::Rejected)?.is_none() {
            return Ok(Verdict::Accepted);
        }
        let mut filed = self.filed.lock();
        if config.keys.open_mode {
            if read(Status::Accepted)?.as_deref() != Some(pem) {
                store.write(Status::Accepted, id, pem)?;
                audit::changed_key("open_mode", "accept", id);
            }
            return Ok(Verdict::Accepted);
        }
        // In the order in which operators move keys, so that one on its way is seen somewhere.
        let pending = read(Status::Pending)?;
        let accepted = read(Status::Accepted)?;
        let rejected = read(Status::Rejected)?;
        if rejected.is_some() {
            return Ok(Verdict::Rejected);
        }
        if accepted.is_none() && Autosign(config).rejects(id)? {
            if pending.is_some() {
                store.change_status(id, Status::Pending, Status::Rejected)?;
            } else if !self.file_within_limit(&mut filed.rejected, Status::Rejected, id, pem)? {
                return Ok(Verdict::Full);
            }
            audit::changed_key("autoreject_file", "reject", id);
            return Ok(Verdict::AutoRejected);
        }
        if accepted.as_ref().or(pending.as_ref()).is_some_and(|known| known != pem) {
            warn!("Denied the sign-in of {id}: its key differs from the one on file");
            if read(Status::Denied)?.as_deref() != Some(pem) {
                store.write(Status::Denied, id, pem)?;
            }
            return Ok(Verdict::Denied);
        }
        let is_signed = accepted.is_none() && Autosign(config).accepts(id, grains)?;
        match (accepted, pending) {
            (Some(_), _) => {}
            (None, Some(_)) if is_signed => store.change_status(id, Status::Pending, Status::Accepted)?,
            (None, None) if is_signed => store.write(Status::Accepted, id, pem)?,
            (None, Some(_)) => return Ok(Verdict::Pending),
            (None, None) => {
                let is_filed = self.file_within_limit(&mut filed.pending, Status::Pending, id, pem)?;
                return Ok(if is_filed { Verdict::Pending } else { Verdict::Full });
            }
        }
        if is_signed {
            audit::changed_key(if config.auto_accept { "auto_accept" } else { "autosign" }, "accept", id);
        }
        Ok(Verdict::Accepted)
    }

    fn file_within_limit(
        &self,
        count: &mut Option<Count>,
        status: Status,
        id: &MinionId,
        pem: &str,
    ) -> Result<bool, Error> {
        let store = &self.fleet.stores.keys;
        let limit = self.fleet.config().limits.pending_keys;
        let count = match count.take().filter(|count| count.taken.elapsed() < RECOUNT_AFTER) {
            Some(recent) => count.insert(recent),
            None => count.insert(Count { keys: store.list(status)?.len(), taken: Instant::now() }),
        };
        if count.keys >= limit {
            LIMIT_HITS.count("pending_keys");
            let state = if status == Status::Pending { "pending" } else { "rejected" };
            warn!("Did not file the key of {id}: {limit} keys are {state} already (saltern: pending_keys)");
            return Ok(false);
        }
        store.write(status, id, pem)?;
        count.keys += 1;
        Ok(true)
    }

    fn is_full_without(&self, id: &MinionId) -> bool {
        let most = self.fleet.config().max_minions;
        if most == 0 {
            return false;
        }
        let connected = self.presence.likely_connected();
        connected.len() >= most && !connected.contains(id)
    }

    fn grant(
        &self,
        id: &MinionId,
        pem: &str,
        challenge: Option<&[u8]>,
        algorithms: Algorithms,
    ) -> Result<Option<Map>, Error> {
        let fleet = &self.fleet;
        let hash = algorithms.encryption;
        let Some((member, publish_key)) = fleet.enrol(id, pem)? else { return Ok(None) };
        let session = fleet.session_key(&member, unix_time().as_secs(), 0);
        // A minion that knows another master key sends a challenge we cannot open, and is told so by its absence.
        let answer = challenge.and_then(|challenge| fleet.master().decrypt(hash, challenge).ok());
        let answer = answer.and_then(|answer| member.key.encrypt(hash, &answer).ok());
        let grant = Map::new()
            .with("enc", "pub")
            .with("pub_key", &fleet.public_pem)
            .with("publish_port", u64::from(fleet.config().publish_port))
            .with("aes", Bin(&member.key.encrypt(hash, &publish_key.key.text())?))
            .with("session", Bin(&member.key.encrypt(hash, &session.text())?))
            .with_some("token", answer.as_deref().map(Bin))
            .with_some("pub_sig", fleet.endorsement.as_ref().map(|signature| signature.under(algorithms.signing)))
            .with("sig", Bin(&publish_key.proof));
        Ok(Some(grant))
    }
}
