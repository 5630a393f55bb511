//! The fleet's secrets, and which minions know them. Kept on disk so that minions carry on through a restart.

use std::sync::Arc;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use openssl::sha::sha256;

use super::{Error, unix_time};
use crate::events::pace::Pace;
use crate::model::MinionId;
use crate::model::text::hex;
use crate::store::state::{self, Secrets, StateFile};
use crate::wire::crypto::{self, MasterKey, MinionKey, SharedKey};

/// More publications than fit between two saves.
const SERIALS_RESERVED: u64 = 1 << 32;

/// A minion whose key is accepted.
pub struct Member {
    pub id: MinionId,
    pub key: MinionKey,
    pub digest: [u8; 32],
    /// The digest of its `tok`, which never changes, once that has been verified.
    pub token: OnceLock<[u8; 32]>,
    pub holds_publish_key: AtomicBool,
    pub on_version_3: AtomicBool,
    pub version_is_saved: AtomicBool,
    /// It has signed in and not yet asked for its pillar.
    pub is_starting: AtomicBool,
    pub pace: Pace,
}

/// The key with which jobs are encrypted, which all signed-in minions share.
pub struct PublishKey {
    pub key: SharedKey,
    /// The master's signature of the key.
    pub proof: Vec<u8>,
    /// Unix seconds.
    pub made: u64,
}

/// The secrets, and the file that keeps them.
pub struct Ledger {
    pub file: StateFile,
    master_digest: String,
    pub session_secret: SharedKey,
}

/// What an earlier run left, as far as it can be trusted.
pub struct Inheritance {
    pub publish_key: Option<PublishKey>,
    pub session_secret: SharedKey,
    pub first_serial: u64,
    pub members: Vec<state::Member>,
}

impl Member {
    /// `pem` is tidy.
    pub fn new(id: MinionId, pem: &str) -> Result<Self, crypto::Error> {
        Ok(Member {
            id,
            key: MinionKey::from_pem(pem)?,
            digest: sha256(pem.as_bytes()),
            token: OnceLock::new(),
            holds_publish_key: AtomicBool::new(false),
            on_version_3: AtomicBool::new(false),
            version_is_saved: AtomicBool::new(false),
            is_starting: AtomicBool::new(false),
            pace: Pace::default(),
        })
    }

    pub fn record(&self) -> state::Member {
        state::Member {
            id: self.id.to_string(),
            key: hex(&self.digest),
            holds_publish_key: self.holds_publish_key.load(Relaxed),
            on_version_3: self.on_version_3.load(Relaxed),
        }
    }

    pub fn restore(&self, record: &state::Member) {
        self.holds_publish_key.store(record.holds_publish_key, Relaxed);
        self.on_version_3.store(record.on_version_3, Relaxed);
        self.version_is_saved.store(record.on_version_3, Relaxed);
    }
}

impl PublishKey {
    pub fn fresh(master: &MasterKey) -> Result<Self, crypto::Error> {
        PublishKey::of(master, SharedKey::random()?, unix_time().as_secs())
    }

    pub fn of(master: &MasterKey, key: SharedKey, made: u64) -> Result<Self, crypto::Error> {
        Ok(PublishKey { proof: master.vouch_for(&key)?, key, made })
    }
}

impl Ledger {
    pub fn open(file: StateFile, master: &MasterKey) -> Result<(Ledger, Inheritance), Error> {
        let saved = file.read()?;
        if saved.damaged {
            tracing::warn!("{} is damaged, so every minion will sign in again", file.path().display());
        }
        let master_digest = hex(&sha256(master.public_pem().as_bytes()));
        let secrets = saved.secrets.filter(|secrets| secrets.master == master_digest && !saved.damaged);
        let keys = secrets.as_ref().and_then(|secrets| {
            let key = |text: &str| SharedKey::from_text(text.as_bytes());
            Some((key(&secrets.publish_key)?, secrets.publish_key_made, key(&secrets.session_secret)?))
        });
        let (publish_key, session_secret) = match keys {
            Some((key, made, session_secret)) => (Some(PublishKey::of(master, key, made)?), session_secret),
            None => (None, SharedKey::random()?),
        };
        let first_serial = secrets.map_or(0, |secrets| secrets.serials_reserved).max(unix_time().as_micros() as u64);
        let ledger = Ledger { file, master_digest, session_secret: session_secret.clone() };
        Ok((ledger, Inheritance { publish_key, session_secret, first_serial, members: saved.members }))
    }

    pub fn save(&mut self, publish_key: &PublishKey, serial: u64, members: &[Arc<Member>]) -> Result<(), Error> {
        let text = |key: &SharedKey| String::from_utf8_lossy(key.text().expose()).into_owned();
        let secrets = Secrets {
            master: self.master_digest.clone(),
            publish_key: text(&publish_key.key),
            publish_key_made: publish_key.made,
            session_secret: text(&self.session_secret),
            serials_reserved: serial + SERIALS_RESERVED,
        };
        let records = members.iter().map(|member| member.record());
        Ok(self.file.rewrite(&secrets, records.filter(|record| record.holds_publish_key || record.on_version_3))?)
    }
}
