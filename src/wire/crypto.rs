//! Salt's primitives: sealing with a key string, and its three uses of RSA.
//!
//! In Salt 3007: `salt.crypt.Crypticle`.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use openssl::bn::BigNum;
use openssl::cipher::{Cipher, CipherRef};
use openssl::cipher_ctx::CipherCtx;
use openssl::encrypt::{Decrypter, Encrypter};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::pkey::{HasPublic, PKey, Private, Public};
use openssl::rsa::{Padding, Rsa};
use openssl::sha::{Sha1, Sha224, Sha256};
use zeroize::Zeroizing;

use crate::model::Secret;
use crate::model::text::hex;

const AES_KEY_BYTES: usize = 24;
const KEY_BYTES: usize = AES_KEY_BYTES + MAC_BYTES;
const BLOCK_BYTES: usize = 16;
const MAC_BYTES: usize = 32;
const MARKER: &[u8] = b"pickle::";
/// OpenSSL's `RSA_X931_PADDING`, which the crate does not name.
const X931: i32 = 5;
/// A smaller key has no room for a key string under OAEP.
const MINION_KEY_BITS: std::ops::RangeInclusive<u32> = 1024..=16384;

/// Why a key cannot be read or used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is not an RSA public key of 1024 to 16384 bits in PEM form")]
    NotPublicKey,
    #[error("it is not an RSA private key in PEM form")]
    NotPrivateKey,
    #[error("it has a passphrase, and key_pass (for the signing key, signing_key_pass) is missing or wrong")]
    LockedKey,
    #[error("OpenSSL failed: {0}")]
    OpenSsl(#[from] ErrorStack),
}

/// The hash under OAEP or a PKCS #1 signature.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hash {
    Sha1,
    Sha224,
}

/// What Salt calls a key string: an AES-192 key and an HMAC key.
#[derive(Clone)]
pub struct SharedKey(Zeroizing<[u8; KEY_BYTES]>);

/// The master's RSA key pair.
pub struct MasterKey {
    key: PKey<Private>,
    public_pem: String,
}

/// Only the numbers: there are thousands of these, and OpenSSL's own form is several times their size.
#[derive(Clone, PartialEq)]
pub struct MinionKey {
    modulus: Box<[u8]>,
    exponent: Box<[u8]>,
}

impl Hash {
    pub fn for_encryption(name: &str) -> Option<Hash> {
        Hash::named(name.strip_prefix("OAEP-")?)
    }

    pub fn for_signing(name: &str) -> Option<Hash> {
        Hash::named(name.strip_prefix("PKCS1v15-")?)
    }

    pub fn signing_name(self) -> &'static str {
        match self {
            Hash::Sha1 => "PKCS1v15-SHA1",
            Hash::Sha224 => "PKCS1v15-SHA224",
        }
    }

    fn named(name: &str) -> Option<Hash> {
        match name {
            "SHA1" => Some(Hash::Sha1),
            "SHA224" => Some(Hash::Sha224),
            _ => None,
        }
    }

    /// What PKCS #1 signs: the name of the hash in DER, then the digest (RFC 8017, 9.2).
    fn digest_info(self, message: &[u8]) -> Vec<u8> {
        match self {
            Hash::Sha1 => {
                let mut hasher = Sha1::new();
                hasher.update(message);
                [&b"\x30\x21\x30\x09\x06\x05\x2b\x0e\x03\x02\x1a\x05\x00\x04\x14"[..], &hasher.finish()].concat()
            }
            Hash::Sha224 => {
                let mut hasher = Sha224::new();
                hasher.update(message);
                [&b"\x30\x2d\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x04\x05\x00\x04\x1c"[..], &hasher.finish()]
                    .concat()
            }
        }
    }

    fn digest(self) -> MessageDigest {
        match self {
            Hash::Sha1 => MessageDigest::sha1(),
            Hash::Sha224 => MessageDigest::sha224(),
        }
    }
}

impl SharedKey {
    pub fn random() -> Result<Self, Error> {
        let mut key = Zeroizing::new([0; KEY_BYTES]);
        openssl::rand::rand_priv_bytes(&mut *key)?;
        Ok(SharedKey(key))
    }

    pub fn from_text(text: &[u8]) -> Option<Self> {
        let bytes = Zeroizing::new(BASE64.decode(text).ok()?);
        Some(SharedKey(Zeroizing::new(bytes.as_slice().try_into().ok()?)))
    }

    pub fn text(&self) -> Secret {
        Secret::new(BASE64.encode(self.0.as_slice()))
    }

    /// Another key, which only a holder of this one can compute from `context`.
    pub fn derive(&self, context: &[u8]) -> SharedKey {
        let mut key = Zeroizing::new([0; KEY_BYTES]);
        key[..AES_KEY_BYTES].copy_from_slice(&self.mac(&[b"aes", context])[..AES_KEY_BYTES]);
        key[AES_KEY_BYTES..].copy_from_slice(&self.mac(&[b"mac", context]));
        SharedKey(key)
    }

    /// Only replies have a `nonce`; it is empty otherwise.
    pub fn seal(&self, nonce: &[u8], packed: &[u8]) -> Result<Vec<u8>, Error> {
        let mut out = vec![0; 3 * BLOCK_BYTES + MARKER.len() + nonce.len() + packed.len() + MAC_BYTES];
        openssl::rand::rand_bytes(&mut out[..BLOCK_BYTES])?;
        let key = &self.0[..AES_KEY_BYTES];
        let iv = &out[..BLOCK_BYTES];
        let mut crypter = CipherCtx::new()?;
        crypter.encrypt_init(Some(aes()), Some(key), Some(iv))?;
        let mut end = BLOCK_BYTES;
        for part in [MARKER, nonce, packed] {
            end += crypter.cipher_update(part, Some(&mut out[end..]))?;
        }
        end += crypter.cipher_final(&mut out[end..])?;
        out.truncate(end);
        out.extend(self.mac(&[&out]));
        Ok(out)
    }

    /// Like [`SharedKey::seal`], in the memory that `packed` has.
    pub fn seal_in_place(&self, nonce: &[u8], packed: Vec<u8>) -> Result<Vec<u8>, Error> {
        const PIECE_BYTES: usize = 256 * BLOCK_BYTES;
        let mut iv = [0; BLOCK_BYTES];
        openssl::rand::rand_bytes(&mut iv)?;
        let mut out = packed;
        out.splice(..0, [&iv[..], MARKER, nonce].concat());
        // PKCS #7. With whole blocks, each piece comes out as long as it went in.
        let padding = BLOCK_BYTES - out.len() % BLOCK_BYTES;
        out.resize(out.len() + padding, padding as u8);
        let mut crypter = CipherCtx::new()?;
        crypter.encrypt_init(Some(aes()), Some(&self.0[..AES_KEY_BYTES]), Some(&iv))?;
        crypter.set_padding(false);
        let mut encrypted = [0; PIECE_BYTES + BLOCK_BYTES];
        for piece in out[BLOCK_BYTES..].chunks_mut(PIECE_BYTES) {
            let length = crypter.cipher_update(piece, Some(&mut encrypted))?;
            piece.copy_from_slice(&encrypted[..length]);
        }
        out.extend(self.mac(&[&out]));
        Ok(out)
    }

    /// `None` unless it was sealed with this key.
    pub fn open(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        let (body, mac) = sealed.split_last_chunk::<MAC_BYTES>()?;
        let (iv, ciphertext) = body.split_at_checked(BLOCK_BYTES)?;
        if !openssl::memcmp::eq(&self.mac(&[body]), mac) {
            return None;
        }
        let mut crypter = CipherCtx::new().ok()?;
        let mut plain = Vec::with_capacity(ciphertext.len() + 2 * BLOCK_BYTES);
        crypter.decrypt_init(Some(aes()), Some(&self.0[..AES_KEY_BYTES]), Some(iv)).ok()?;
        crypter.cipher_update_vec(ciphertext, &mut plain).and_then(|_| crypter.cipher_final_vec(&mut plain)).ok()?;
        plain.starts_with(MARKER).then(|| {
            plain.drain(..MARKER.len());
            plain
        })
    }

    /// HMAC-SHA256. OpenSSL 3 takes longer to set up its own than this takes for a whole request.
    pub fn mac(&self, parts: &[&[u8]]) -> [u8; MAC_BYTES] {
        let keyed = |pad: u8, parts: &[&[u8]]| {
            let mut block = Zeroizing::new([pad; 64]);
            for (byte, key) in block.iter_mut().zip(&self.0[AES_KEY_BYTES..]) {
                *byte ^= key;
            }
            let mut hasher = Sha256::new();
            hasher.update(&*block);
            for part in parts.iter() {
                hasher.update(part);
            }
            hasher.finish()
        };
        keyed(0x5c, &[&keyed(0x36, parts)])
    }
}

impl MasterKey {
    /// A new private key, in the PEM form that Salt writes.
    pub fn generate_pem(bits: u32, passphrase: Option<&Secret>) -> Result<Secret, Error> {
        let key = Rsa::generate(bits)?;
        Ok(Secret::new(match passphrase {
            Some(passphrase) => {
                key.private_key_to_pem_passphrase(openssl::symm::Cipher::aes_256_cbc(), passphrase.expose())?
            }
            None => key.private_key_to_pem()?,
        }))
    }

    pub fn from_pem(pem: &[u8], passphrase: Option<&Secret>) -> Result<Self, Error> {
        // With a callback, OpenSSL does not ask for a passphrase at the terminal.
        let mut is_locked = false;
        let give = |room: &mut [u8]| {
            is_locked = true;
            let given = passphrase.map(Secret::expose).filter(|given| given.len() <= room.len()).unwrap_or_default();
            room[..given.len()].copy_from_slice(given);
            Ok(given.len())
        };
        let rsa = Rsa::private_key_from_pem_callback(pem, give);
        let rsa = rsa.map_err(|_| if is_locked { Error::LockedKey } else { Error::NotPrivateKey })?;
        let public_pem = tidy_pem(&rsa.public_key_to_pem()?);
        Ok(MasterKey { key: PKey::from_rsa(rsa)?, public_pem })
    }

    /// A key that only a holder of this one can compute, however its file is encoded.
    pub fn derive(&self, context: &[u8]) -> Result<SharedKey, Error> {
        let rsa = self.key.rsa()?;
        let prime = Zeroizing::new(rsa.p().min(rsa.q()).ok_or(Error::NotPrivateKey)?.to_vec());
        let digest = Zeroizing::new(openssl::sha::sha512(&prime));
        Ok(SharedKey(Zeroizing::new(std::array::from_fn(|index| digest[index]))).derive(context))
    }

    pub fn public_pem(&self) -> &str {
        &self.public_pem
    }

    pub fn is_pair_of(&self, public_pem: &str) -> bool {
        MinionKey::from_pem(public_pem)
            .is_ok_and(|public| self.key.rsa().is_ok_and(|own| public == MinionKey::of(&own)))
    }

    pub fn sign(&self, hash: Hash, message: &[u8]) -> Result<Vec<u8>, Error> {
        self.sign_padded(&hash.digest_info(message), Padding::PKCS1)
    }

    /// The proof that a publish key comes from this master.
    pub fn vouch_for(&self, key: &SharedKey) -> Result<Vec<u8>, Error> {
        self.sign_padded(hex(&sha256(key.text().expose())).as_bytes(), Padding::from_raw(X931))
    }

    pub fn decrypt(&self, hash: Hash, ciphertext: &[u8]) -> Result<Secret, Error> {
        let mut decrypter = Decrypter::new(&self.key)?;
        decrypter.set_rsa_padding(Padding::PKCS1_OAEP)?;
        decrypter.set_rsa_oaep_md(hash.digest())?;
        let mut plain = Zeroizing::new(vec![0; self.key.size()]);
        let length = decrypter.decrypt(ciphertext, &mut plain)?;
        Ok(Secret::new(&plain[..length]))
    }

    fn sign_padded(&self, digest: &[u8], padding: Padding) -> Result<Vec<u8>, Error> {
        let mut signature = vec![0; self.key.size()];
        self.key.rsa()?.private_encrypt(digest, &mut signature, padding)?;
        Ok(signature)
    }
}

impl MinionKey {
    /// Takes the output of [`tidy_pem`]. OpenSSL's own PEM reader is slow, and may ask for a passphrase.
    pub fn from_pem(pem: &str) -> Result<Self, Error> {
        let der = |label: &str| {
            let body = pem.strip_prefix(&format!("-----BEGIN {label}-----"))?;
            let body = body.strip_suffix(&format!("-----END {label}-----"))?;
            BASE64.decode(body.split_ascii_whitespace().collect::<String>()).ok()
        };
        let rsa = match der("PUBLIC KEY") {
            Some(der) => Rsa::public_key_from_der(&der).ok(),
            None => der("RSA PUBLIC KEY").and_then(|der| Rsa::public_key_from_der_pkcs1(&der).ok()),
        };
        let rsa = rsa.filter(|rsa| MINION_KEY_BITS.contains(&(rsa.size() * 8)) && rsa.e().num_bits() <= 64);
        rsa.map(|rsa| MinionKey::of(&rsa)).ok_or(Error::NotPublicKey)
    }

    pub fn encrypt(&self, hash: Hash, plain: &Secret) -> Result<Vec<u8>, Error> {
        let rsa = self.rsa()?;
        let mut ciphertext = vec![0; self.modulus.len()];
        if hash == Hash::Sha1 {
            rsa.public_encrypt(plain.expose(), &mut ciphertext, Padding::PKCS1_OAEP)?;
            return Ok(ciphertext);
        }
        let key = PKey::from_rsa(rsa)?;
        let mut encrypter = Encrypter::new(&key)?;
        encrypter.set_rsa_padding(Padding::PKCS1_OAEP)?;
        encrypter.set_rsa_oaep_md(hash.digest())?;
        encrypter.encrypt(plain.expose(), &mut ciphertext)?;
        Ok(ciphertext)
    }

    pub fn signed(&self, hash: Hash, message: &[u8], signature: &[u8]) -> bool {
        signature.len() == self.modulus.len() && self.opens_to(signature, Padding::PKCS1, &hash.digest_info(message))
    }

    /// Whether `token` is this key's X9.31 signature of the word `salt`.
    pub fn made_token(&self, token: &[u8]) -> bool {
        self.opens_to(token, Padding::from_raw(X931), b"salt")
    }

    fn opens_to(&self, signature: &[u8], padding: Padding, expected: &[u8]) -> bool {
        let mut message = vec![0; self.modulus.len()];
        if !(1..=message.len()).contains(&signature.len()) {
            return false;
        }
        let opened = self.rsa().and_then(|rsa| rsa.public_decrypt(signature, &mut message, padding));
        opened.is_ok_and(|length| &message[..length] == expected)
    }

    fn of(rsa: &Rsa<impl HasPublic>) -> Self {
        MinionKey { modulus: rsa.n().to_vec().into(), exponent: rsa.e().to_vec().into() }
    }

    fn rsa(&self) -> Result<Rsa<Public>, ErrorStack> {
        Rsa::from_public_components(BigNum::from_slice(&self.modulus)?, BigNum::from_slice(&self.exponent)?)
    }
}

/// OpenSSL 3 looks an algorithm up by name at each use of its usual calls, which costs more than a short message does.
fn aes() -> &'static CipherRef {
    static FETCHED: LazyLock<Option<Cipher>> = LazyLock::new(|| Cipher::fetch(None, "AES-192-CBC", None).ok());
    FETCHED.as_deref().unwrap_or(Cipher::aes_192_cbc())
}

/// Without that look-up.
pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hasher = Sha256::new();
    hasher.update(bytes);
    hasher.finish()
}

/// The form in which keys are compared: no BOM, no outer white space, and plain line ends.
pub fn tidy_pem(pem: &[u8]) -> String {
    let text = String::from_utf8_lossy(pem);
    crate::model::text::without_bom(&text).trim().lines().collect::<Vec<_>>().join("\n")
}

/// Compares in a time that says nothing about where two secrets differ.
pub fn same_secret(one: &[u8], other: &[u8]) -> bool {
    one.len() == other.len() && openssl::memcmp::eq(one, other)
}
