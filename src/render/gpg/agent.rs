//! gpg-agent's files in `private-keys-v1.d`. They hold bare numbers, without the OpenPGP key id.

use openssl::sha::{Sha1, sha1};
use openssl::symm::{Cipher, Crypter, Mode, decrypt_aead};
use sequoia_openpgp::crypto::S2K;
use sequoia_openpgp::crypto::mpi::{self, MPI, ProtectedMPI, SecretKeyChecksum};
use sequoia_openpgp::packet::key::{Encrypted, SecretKeyMaterial};
use sequoia_openpgp::types::SymmetricAlgorithm;
use zeroize::Zeroizing;

use super::Obstacle;
use super::sexp::Sexp;
use crate::model::text::shorten;

/// An RSA key of 16,384 bits takes a fifth of this.
const MOST_FILE_BYTES: usize = 128 * 1024;

/// The secret half of a key, as gpg-agent stores it.
pub struct AgentKey {
    /// `(rsa (n ...) (e ...) ...)`, or the like for a curve.
    parameters: Sexp,
    on_card: bool,
}

impl AgentKey {
    pub fn parse(file: &[u8]) -> Option<AgentKey> {
        let whole = match file {
            _ if file.len() > MOST_FILE_BYTES => return None,
            [b'(', ..] => Sexp::parse(file)?,
            _ => Sexp::parse(&key_field(file)?)?,
        };
        let parameters = whole.items().get(1).filter(|parameters| parameters.atom(0).is_some())?.clone();
        Some(AgentKey { parameters, on_card: whole.is_named("shadowed-private-key") })
    }

    pub fn only_signs(&self) -> bool {
        self.parameters.is_named("dsa") || matches!(self.parameters.value("curve"), Some(b"Ed25519" | b"Ed448"))
    }

    pub fn belongs_to(&self, public: &mpi::PublicKey) -> bool {
        let (name, number) = match public {
            mpi::PublicKey::RSA { n, .. } => ("n", n),
            mpi::PublicKey::ECDH { q, .. } | mpi::PublicKey::ECDSA { q, .. } => ("q", q),
            mpi::PublicKey::ElGamal { y, .. } => ("y", y),
            _ => return false,
        };
        self.parameters.value(name).is_some_and(|own| MPI::new(own) == *number)
    }

    /// The result is still encrypted if GnuPG kept the key as it was imported.
    pub fn secret(&self, passphrase: Option<&[u8]>) -> Result<SecretKeyMaterial, Obstacle> {
        if self.on_card {
            return Err(Obstacle::OnCard);
        }
        let Some(protected) = self.parameters.child("protected") else {
            return self.material(&self.parameters).ok_or(Obstacle::Damaged);
        };
        let unlock = match protected.atom(1).ok_or(Obstacle::Damaged)? {
            b"openpgp-native" => return self.as_imported(protected).ok_or(Obstacle::Damaged),
            b"openpgp-s2k3-ocb-aes" => Self::unlock_ocb,
            b"openpgp-s2k3-sha1-aes-cbc" => Self::unlock_cbc,
            other => return Err(Obstacle::Unsupported(shorten(&String::from_utf8_lossy(other)))),
        };
        let lock = Lock::new(protected, passphrase.ok_or(Obstacle::Locked)?).ok_or(Obstacle::Damaged)?;
        let numbers = unlock(self, &lock).ok_or(Obstacle::WrongPassphrase)?;
        self.material(&numbers).ok_or(Obstacle::Damaged)
    }

    fn unlock_ocb(&self, lock: &Lock<'_>) -> Option<Sexp> {
        let (data, tag) = lock.sealed.split_last_chunk::<16>()?;
        let covered = self.with_protected_replaced(&[]);
        let plain = decrypt_aead(Cipher::aes_128_ocb(), &lock.key[..16], Some(lock.iv), &covered, data, tag).ok()?;
        Sexp::parse(&Zeroizing::new(plain))?.items().first().cloned()
    }

    fn unlock_cbc(&self, lock: &Lock<'_>) -> Option<Sexp> {
        let iv = Some(lock.iv).filter(|iv| iv.len() == 16)?;
        let mut crypter = Crypter::new(Cipher::aes_128_cbc(), Mode::Decrypt, &lock.key[..16], Some(iv)).ok()?;
        crypter.pad(false);
        let mut plain = Zeroizing::new(vec![0; lock.sealed.len() + 16]);
        crypter.update(lock.sealed, &mut plain).ok()?;
        let opened = Sexp::parse(&plain)?;
        let numbers = opened.items().first()?;
        let digest = sha1(&self.with_protected_replaced(numbers.items()));
        (opened.child("hash")?.atom(2)? == digest).then(|| numbers.clone())
    }

    fn with_protected_replaced(&self, by: &[Sexp]) -> Zeroizing<Vec<u8>> {
        let items = self.parameters.items().iter();
        let items = items.flat_map(|item| if item.is_named("protected") { by } else { std::slice::from_ref(item) });
        Sexp::List(items.cloned().collect()).canonical()
    }

    /// What `gpg --batch --import` leaves until the key is first used: the fields of the OpenPGP packet.
    fn as_imported(&self, protected: &Sexp) -> Option<SecretKeyMaterial> {
        let imported = protected.child("openpgp-private-key")?;
        let fields = imported.child("skey")?;
        let protection = imported.child("protection")?;
        // Each field follows a flag, and the secret ones come last.
        let from_end = |index: usize| fields.atom(fields.items().len().checked_sub(2 * index + 1)?);
        let checksum = match protection.atom(1)? {
            b"none" if self.parameters.is_named("rsa") => return rsa([3, 2, 1, 0].map(from_end)),
            b"none" => return ecdh(from_end(0)),
            b"sha1" => SecretKeyChecksum::SHA1,
            _ => SecretKeyChecksum::Sum16,
        };
        let text = |index| str::from_utf8(protection.atom(index)?).ok();
        let cipher = cipher_named(text(2)?)?;
        let count: u8 = text(7).filter(|_| text(4) == Some("3"))?.parse().ok()?;
        let s2k = S2K::Iterated {
            hash: text(5)?.parse().ok()?,
            salt: protection.atom(6)?.try_into().ok()?,
            hash_bytes: (16 + u32::from(count & 15)) << ((count >> 4) + 6),
        };
        let sealed = [protection.atom(3)?, from_end(0)?].concat();
        Some(Encrypted::new(s2k, cipher, Some(checksum), sealed.into()).into())
    }

    fn material(&self, numbers: &Sexp) -> Option<SecretKeyMaterial> {
        if self.parameters.is_named("rsa") {
            rsa(["d", "p", "q", "u"].map(|name| numbers.value(name)))
        } else {
            ecdh(numbers.value("d"))
        }
    }
}

/// `(protected MODE ((sha1 SALT COUNT) IV) SEALED)`, with the key that a passphrase gives.
struct Lock<'s> {
    key: Zeroizing<[u8; 20]>,
    iv: &'s [u8],
    sealed: &'s [u8],
}

impl<'s> Lock<'s> {
    fn new(protected: &'s Sexp, passphrase: &[u8]) -> Option<Self> {
        let settings = protected.items().get(2)?;
        let stretching = settings.child("sha1")?;
        let count: u32 = str::from_utf8(stretching.atom(2)?).ok()?.parse().ok()?;
        let salt: &[u8; 8] = stretching.atom(1)?.try_into().ok()?;
        // OpenPGP's iterated S2K, but with a count that the agent does not round to one that OpenPGP can encode.
        let seed = Zeroizing::new([salt, passphrase].concat());
        let block = Zeroizing::new(seed.repeat(1 + 8192 / seed.len()));
        let mut hash = Sha1::new();
        let mut left = seed.len().max(count as usize);
        while left > 0 {
            let step = left.min(block.len());
            hash.update(&block[..step]);
            left -= step;
        }
        Some(Lock { key: Zeroizing::new(hash.finish()), iv: settings.atom(1)?, sealed: protected.atom(3)? })
    }
}

/// The value of `Key:` in the extended format. A line that starts with a blank continues the one before.
fn key_field(file: &[u8]) -> Option<Zeroizing<Vec<u8>>> {
    let mut lines = file.split(|&byte| byte == b'\n');
    let first = lines.find(|line| line.get(..4).is_some_and(|name| name.eq_ignore_ascii_case(b"key:")))?;
    let mut value = Zeroizing::new(Vec::with_capacity(file.len()));
    value.extend_from_slice(first[4..].trim_ascii_end());
    for line in lines.take_while(|line| line.first().is_none_or(u8::is_ascii_whitespace)) {
        match line.trim_ascii_end() {
            [] => value.push(b'\n'),
            [_, rest @ ..] => value.extend_from_slice(rest),
        }
    }
    Some(value)
}

fn rsa(numbers: [Option<&[u8]>; 4]) -> Option<SecretKeyMaterial> {
    let [d, p, q, u] = numbers.map(|number| number.map(ProtectedMPI::from));
    Some(mpi::SecretKeyMaterial::RSA { d: d?, p: p?, q: q?, u: u? }.into())
}

fn ecdh(scalar: Option<&[u8]>) -> Option<SecretKeyMaterial> {
    Some(mpi::SecretKeyMaterial::ECDH { scalar: scalar?.into() }.into())
}

fn cipher_named(name: &str) -> Option<SymmetricAlgorithm> {
    const IDS: [(&str, u8); 11] = [
        ("IDEA", 1),
        ("3DES", 2),
        ("CAST5", 3),
        ("BLOWFISH", 4),
        ("AES", 7),
        ("AES192", 8),
        ("AES256", 9),
        ("TWOFISH", 10),
        ("CAMELLIA128", 11),
        ("CAMELLIA192", 12),
        ("CAMELLIA256", 13),
    ];
    IDS.iter().find(|(known, _)| *known == name).map(|&(_, id)| id.into())
}
