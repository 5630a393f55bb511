//! The secret keys in the files of a GnuPG home. Expiry, revocation and binding signatures are not looked at:
//! GnuPG decrypts with any key that it holds.

use std::sync::atomic::{AtomicU64, Ordering};

use memchr::memmem;
use openssl::sha::sha256;
use sequoia_openpgp::crypto::mpi::{self, PublicKey};
use sequoia_openpgp::crypto::{KeyPair, Password};
use sequoia_openpgp::packet::Tag;
use sequoia_openpgp::packet::key::{Encrypted, PublicParts, SecretKeyMaterial, UnspecifiedRole};
use sequoia_openpgp::parse::{Dearmor, PacketParserBuilder, PacketParserResult, Parse};
use sequoia_openpgp::{KeyID, Packet};

use super::agent::AgentKey;
use super::{armor, ciphers, sqlite};
use crate::model::Secret;
use crate::model::text::shorten;

type Key = sequoia_openpgp::packet::Key<PublicParts, UnspecifiedRole>;

/// The keys that can decrypt, and for the others the reason why not.
pub struct KeyRing {
    generation: u64,
    usable: Vec<(KeyID, KeyPair)>,
    unusable: Vec<(KeyID, Obstacle)>,
    /// Public keys of a kind whose secret half we could not even recognise.
    foreign: Vec<(KeyID, Obstacle)>,
    problems: Vec<String>,
    stand_ins: Option<StandIns>,
}

/// For a ring that decrypts nothing. It has the ids of the master's keys, if those are known.
struct StandIns(Option<Vec<String>>);

#[derive(Default)]
struct Found {
    keys: Vec<Key>,
    foreign: Vec<(KeyID, Obstacle)>,
}

/// One file of a GnuPG home, already read.
pub struct KeyFile {
    /// For messages.
    pub name: String,
    pub format: KeyFormat,
    pub content: Secret,
}

/// The ways in which GnuPG stores keys.
#[derive(Clone, Copy, PartialEq)]
pub enum KeyFormat {
    /// `pubring.kbx`
    Keybox,
    /// `public-keys.d/pubring.db`
    Keyboxd,
    /// `pubring.gpg`, `secring.gpg` and exported keys, with or without armor.
    Packets,
    /// `private-keys-v1.d/*.key`
    Agent,
}

/// Why a secret key that is there cannot be used. Each reads on from the key's name.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Obstacle {
    #[error(
        "is locked; put its passphrase in the file named by `saltern: gpg_passphrase_file`, or remove it with `gpg --passwd`"
    )]
    Locked,
    #[error("is locked, and the passphrase in `saltern: gpg_passphrase_file` does not open it")]
    WrongPassphrase,
    #[error("is on a smart card or offline; import the secret key itself")]
    OnCard,
    #[error("uses {0}, which is not supported; encrypt the secrets to an RSA or Curve25519 key")]
    Unsupported(String),
    #[error("is damaged; import it again")]
    Damaged,
}

impl KeyRing {
    /// `problems` are those met while reading the files.
    pub fn new(files: &[KeyFile], passphrase: Option<&Secret>, problems: Vec<String>) -> KeyRing {
        static GENERATIONS: AtomicU64 = AtomicU64::new(1);
        let generation = GENERATIONS.fetch_add(1, Ordering::Relaxed);
        let (usable, unusable, foreign) = Default::default();
        let mut ring = KeyRing { generation, usable, unusable, foreign, problems, stand_ins: None };
        let passphrase = passphrase.map(Secret::expose);

        let mut public_keys = Vec::new();
        for file in files {
            let mut found = Found::default();
            if let Err(cause) = each_block(file, &mut |packets| read_packets(packets, &mut found)) {
                ring.problems.push(format!("{} is damaged ({cause}); import its keys again", file.name));
            }
            ring.foreign.extend(found.foreign);
            for (key, secret) in found.keys.into_iter().map(Key::take_secret) {
                if let Some(secret) = secret {
                    ring.add(&key, || Ok(secret), passphrase);
                }
                public_keys.push(key);
            }
        }
        for file in files.iter().filter(|file| file.format == KeyFormat::Agent) {
            ring.add_agent_file(file, &public_keys, passphrase);
        }
        ring.problems.extend(ring.unusable.iter().map(|(id, obstacle)| format!("secret key {id:X} {obstacle}")));
        ring
    }

    /// It gives a stand-in for each message that is whole and, with `ids`, is encrypted to one of those keys.
    pub fn with_stand_ins(ids: Option<Vec<String>>) -> KeyRing {
        KeyRing { stand_ins: Some(StandIns(ids)), ..KeyRing::new(&[], None, Vec::new()) }
    }

    /// `Some` for such a ring, with its `ids`.
    pub fn stand_ins(&self) -> Option<Option<&[String]>> {
        self.stand_ins.as_ref().map(|StandIns(ids)| ids.as_deref())
    }

    /// Of the keys that can decrypt, as messages name them.
    pub fn ids(&self) -> Vec<String> {
        self.usable.iter().map(|(id, _)| id.to_hex()).collect()
    }

    /// No two rings in a process have the same.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Each key or file that cannot be used, and what to do about it.
    pub fn problems(&self) -> &[String] {
        &self.problems
    }

    /// The key with that id or, for a hidden recipient, all of them.
    pub(super) fn candidates(&self, id: Option<&KeyID>) -> impl Iterator<Item = &KeyPair> {
        self.usable.iter().filter(move |(own, _)| id.is_none_or(|id| id == own)).map(|(_, pair)| pair)
    }

    pub(super) fn obstacle(&self, id: &KeyID) -> Option<Obstacle> {
        self.unusable.iter().chain(&self.foreign).find(|(own, _)| own == id).map(|(_, obstacle)| obstacle.clone())
    }

    fn add_agent_file(&mut self, file: &KeyFile, public_keys: &[Key], passphrase: Option<&[u8]>) {
        let Some(secret) = AgentKey::parse(file.content.expose()) else {
            return self.problems.push(format!("{} {}", file.name, Obstacle::Damaged));
        };
        let mut owners = public_keys.iter().filter(|key| secret.belongs_to(key.mpis())).peekable();
        // It may be the other half of a foreign key, and a message to that one says so.
        if owners.peek().is_none() && !secret.only_signs() && self.foreign.is_empty() {
            self.problems.push(format!("{} is a secret key without its public key; import that too", file.name));
        }
        for key in owners {
            self.add(key, || secret.secret(passphrase), passphrase);
        }
    }

    /// `secret` is called only if it is needed, since unlocking is slow by design.
    fn add(
        &mut self,
        key: &Key,
        secret: impl FnOnce() -> Result<SecretKeyMaterial, Obstacle>,
        passphrase: Option<&[u8]>,
    ) {
        let id = key.keyid();
        if !key.pk_algo().for_encryption() || self.candidates(Some(&id)).next().is_some() {
            return;
        }
        self.unusable.retain(|(own, _)| *own != id);
        match unsupported(key).map_or_else(|| secret().and_then(|secret| unlock(key, secret, passphrase)), Err) {
            Ok(pair) => self.usable.push((id, pair)),
            Err(obstacle) => self.unusable.push((id, obstacle)),
        }
    }
}

fn unsupported(key: &Key) -> Option<Obstacle> {
    let name = match (key.mpis(), u8::from(key.pk_algo())) {
        (PublicKey::ECDH { curve, .. }, _) if !curve.is_supported() => curve.to_string(),
        (_, 16 | 20) => "ElGamal".into(),
        _ if key.pk_algo().is_supported() => return None,
        _ => key.pk_algo().to_string(),
    };
    Some(Obstacle::Unsupported(name))
}

/// GnuPG's own kind of key, for Curve448 and Kyber, which Sequoia does not read. `body` is a public key's packet.
fn of_version_5(body: &[u8]) -> Option<(KeyID, Obstacle)> {
    const KYBER: u8 = 8;
    let [5, _, _, _, _, algorithm, ..] = body else { return None };
    let fingerprint = sha256(&[&[0x9a][..], &(body.len() as u32).to_be_bytes(), body].concat());
    let name = if *algorithm == KYBER { "Kyber" } else { "key format 5, as for Curve448" };
    Some((KeyID::from_bytes(&fingerprint[..8]), Obstacle::Unsupported(name.into())))
}

/// GnuPG 1 locks keys with CAST5.
fn unlock_with_own_cipher(key: &Key, sealed: &Encrypted, password: &Password) -> Option<SecretKeyMaterial> {
    #[expect(deprecated, reason = "its successor guards against costly settings in a stranger's message")]
    let secret = sealed.s2k().derive_key(password, sealed.algo().key_size().ok()?).ok()?;
    let plain = ciphers::decrypt_cfb(sealed.algo(), &secret, sealed.ciphertext().ok()?)?;
    // The first block is the initialisation vector.
    let numbers = plain.get(sealed.algo().block_size().ok()?..)?;
    mpi::SecretKeyMaterial::from_bytes_with_checksum(key.pk_algo(), numbers, sealed.checksum()?).ok().map(Into::into)
}

fn unlock(key: &Key, secret: SecretKeyMaterial, passphrase: Option<&[u8]>) -> Result<KeyPair, Obstacle> {
    let is_stub = matches!(&secret, SecretKeyMaterial::Encrypted(sealed) if !sealed.s2k().is_supported());
    if is_stub {
        return Err(Obstacle::OnCard);
    }
    let secret = match &secret {
        SecretKeyMaterial::Encrypted(sealed) if !sealed.algo().is_supported() => {
            let password = Password::from(passphrase.ok_or(Obstacle::Locked)?);
            unlock_with_own_cipher(key, sealed, &password).ok_or(Obstacle::WrongPassphrase)?
        }
        _ => secret,
    };
    let is_locked = secret.is_encrypted();
    let (mut key, _) = key.clone().add_secret(secret);
    if is_locked {
        let password = Password::from(passphrase.ok_or(Obstacle::Locked)?);
        key = key.decrypt_secret(&password).map_err(|_| Obstacle::WrongPassphrase)?;
    }
    key.into_keypair().map_err(|_| Obstacle::Damaged)
}

type Visit<'v> = &'v mut dyn FnMut(&[u8]) -> Result<(), String>;

/// Shows `visit` each run of OpenPGP packets in the file, up to any damage.
pub(super) fn each_block(file: &KeyFile, visit: Visit<'_>) -> Result<(), String> {
    let content = file.content.expose();
    match file.format {
        KeyFormat::Agent => Ok(()),
        KeyFormat::Keybox => read_keybox(content, visit),
        KeyFormat::Keyboxd => {
            let blobs = sqlite::last_column(content, "pubkey").ok_or("its table of keys cannot be read")?;
            blobs.iter().filter(|blob| is_packet(blob)).try_for_each(|blob| visit(blob))
        }
        KeyFormat::Packets if is_packet(content) => visit(content),
        KeyFormat::Packets => read_armored(content, visit),
    }
}

/// Tells packets from armor, with or without a byte order mark, and from X.509 certificates.
fn is_packet(bytes: &[u8]) -> bool {
    matches!(bytes, [0x80..0xe0, ..])
}

fn read_armored(content: &[u8], visit: Visit<'_>) -> Result<(), String> {
    let blocks = [&b"-----BEGIN PGP PRIVATE KEY BLOCK-----"[..], b"-----BEGIN PGP PUBLIC KEY BLOCK-----"];
    for begin in blocks {
        for start in memmem::find_iter(content, begin) {
            visit(&armor::decode(&content[start..], begin)?)?;
        }
    }
    Ok(())
}

/// A keybox is a row of records: length, type, three more bytes, then the offset and length of the key's packets.
fn read_keybox(mut rest: &[u8], visit: Visit<'_>) -> Result<(), String> {
    const OPENPGP: u8 = 2;
    const CUT_SHORT: &str = "a record is cut short";
    let number = |bytes: &[u8], at: usize| Some(u32::from_be_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
    while !rest.is_empty() {
        let length = number(rest, 0).filter(|&length| length > 4).ok_or(CUT_SHORT)?;
        let record = rest.split_off(..length).ok_or(CUT_SHORT)?;
        if record[4] == OPENPGP {
            let packets = || record.get(number(record, 8)?..)?.get(..number(record, 12)?);
            visit(packets().ok_or(CUT_SHORT)?)?;
        }
    }
    Ok(())
}

fn read_packets(packets: &[u8], keys: &mut Found) -> Result<(), String> {
    let mut read = || -> sequoia_openpgp::Result<()> {
        let mut next =
            PacketParserBuilder::from_bytes(packets)?.dearmor(Dearmor::Disabled).buffer_unread_content().build()?;
        while let PacketParserResult::Some(parser) = next {
            let packet;
            (packet, next) = parser.next()?;
            let key = match packet {
                Packet::PublicKey(key) => key.role_into_unspecified(),
                Packet::PublicSubkey(key) => key.role_into_unspecified(),
                Packet::SecretKey(key) => key.parts_into_public().role_into_unspecified(),
                Packet::SecretSubkey(key) => key.parts_into_public().role_into_unspecified(),
                Packet::Unknown(other) if matches!(other.tag(), Tag::PublicKey | Tag::PublicSubkey) => {
                    keys.foreign.extend(of_version_5(other.body()));
                    continue;
                }
                _ => continue,
            };
            let is_foreign = matches!(key.mpis(), PublicKey::Unknown { .. } | PublicKey::ElGamal { .. });
            keys.foreign.extend(unsupported(&key).filter(|_| is_foreign).map(|obstacle| (key.keyid(), obstacle)));
            keys.keys.push(key);
        }
        Ok(())
    };
    read().map_err(|error| shorten(&error.to_string()))
}
