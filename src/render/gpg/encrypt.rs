//! Encrypting to public keys, in a form that every release of GnuPG opens.

use std::io::Write;

use sequoia_openpgp::cert::{Cert, CertParser};
use sequoia_openpgp::packet::key::{PublicParts, UnspecifiedRole};
use sequoia_openpgp::parse::Parse;
use sequoia_openpgp::policy::AsymmetricAlgorithm::{DSA1024, ElGamal1024, RSA1024};
use sequoia_openpgp::policy::StandardPolicy;
use sequoia_openpgp::serialize::stream::{self, Armorer, Encryptor, LiteralWriter, Message};
use sequoia_openpgp::types::{Features, HashAlgorithm, SymmetricAlgorithm};
use sequoia_openpgp::{KeyHandle, packet};

use super::key_ring::{KeyFile, each_block};
use crate::model::text::shorten;

/// The part of an OpenPGP key that encrypts, with the names that people know the key by.
pub struct Recipient {
    key: packet::Key<PublicParts, UnspecifiedRole>,
    /// Of the primary key, and then of each subkey.
    fingerprints: Vec<String>,
    users: Vec<String>,
}

impl Recipient {
    /// One for each key in the files that can be encrypted to today: its newest part that `is_usable`.
    pub fn all_in(files: &[KeyFile], is_usable: impl Fn(&str) -> bool) -> Result<Vec<Recipient>, String> {
        let mut found: Vec<Recipient> = Vec::new();
        for file in files {
            let read = each_block(file, &mut |packets| {
                let certificates = CertParser::from_bytes(packets).map_err(|error| shorten(&error.to_string()))?;
                found.extend(certificates.flatten().filter_map(|it| Recipient::of(&it, &is_usable)));
                Ok(())
            });
            read.map_err(|cause| format!("{} is damaged: {cause}", file.name))?;
        }
        found.sort_by_key(Recipient::id);
        found.dedup_by_key(|recipient| recipient.id());
        Ok(found)
    }

    fn of(certificate: &Cert, is_usable: impl Fn(&str) -> bool) -> Option<Recipient> {
        let mut policy = StandardPolicy::new();
        // GnuPG 1 bound subkeys with it, and made keys of 1024 bits.
        policy.accept_hash(HashAlgorithm::SHA1);
        [RSA1024, DSA1024, ElGamal1024].into_iter().for_each(|kind| policy.accept_asymmetric_algo(kind));
        let valid = certificate.with_policy(&policy, None).ok().filter(|valid| valid.alive().is_ok())?;
        let keys = valid.keys().supported().alive().revoked(false).for_transport_encryption().for_storage_encryption();
        let keys = keys.map(|it| it.key()).filter(|key| is_usable(&key.keyid().to_hex()));
        let is_revoked = matches!(valid.revocation_status(), sequoia_openpgp::types::RevocationStatus::Revoked(_));
        Some(Recipient {
            key: keys.max_by_key(|key| key.creation_time()).filter(|_| !is_revoked)?.clone().take_secret().0,
            fingerprints: certificate.keys().map(|it| it.key().fingerprint().to_hex()).collect(),
            users: certificate.userids().map(|it| String::from_utf8_lossy(it.userid().value()).into()).collect(),
        })
    }

    /// As messages name it.
    pub fn id(&self) -> String {
        self.key.keyid().to_hex()
    }

    /// By a fingerprint, a key id, or a part of a user id.
    pub fn is_called(&self, name: &str) -> bool {
        let digits = name.trim_start_matches("0x").replace(' ', "").to_uppercase();
        digits.len() >= 8 && self.fingerprints.iter().any(|fingerprint| fingerprint.ends_with(&digits))
            || self.users.iter().any(|user| user.to_lowercase().contains(&name.to_lowercase()))
    }
}

impl std::fmt::Display for Recipient {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} ({})", self.id(), shorten(self.users.first().map_or("no name", String::as_str)))
    }
}

/// An armored message, which ends with a newline.
pub fn encrypt(recipients: &[Recipient], plaintext: &[u8]) -> Result<String, String> {
    let mut armored = Vec::new();
    let mut write = || -> sequoia_openpgp::Result<()> {
        let keys = recipients.iter().map(|it| {
            stream::Recipient::new(Features::empty().set_seipdv1(), KeyHandle::from(it.key.keyid()), &it.key)
        });
        let message = Armorer::new(Message::new(&mut armored)).build()?;
        let message = Encryptor::for_recipients(message, keys).symmetric_algo(SymmetricAlgorithm::AES256).build()?;
        let mut message = LiteralWriter::new(message).build()?;
        message.write_all(plaintext)?;
        message.finalize()
    };
    write().map_err(|error| format!("cannot encrypt: {error}"))?;
    String::from_utf8(armored).map_err(|error| error.to_string())
}
