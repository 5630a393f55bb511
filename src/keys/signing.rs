//! Making key pairs, and the second pair that vouches for the master's public key (`master_sign_pubkey`).

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use tracing::{info, warn};

use super::Error;
use crate::config::Config;
use crate::model::Secret;
use crate::store::keys::{KeyFile, KeyStore};
use crate::wire::crypto::{Hash, MasterKey, MinionKey, tidy_pem};

/// `pub_sig` for each algorithm that a minion may ask for.
pub struct Endorsement {
    sha1: String,
    sha224: String,
}

/// What `--gen-signature` was told; `None` means the usual place.
pub struct SignatureOrder<'o> {
    pub private: Option<&'o Path>,
    pub public: Option<&'o Path>,
    pub folder: Option<&'o Path>,
    /// The size of the signing key to make if there is none.
    pub create_with_bits: Option<u32>,
}

impl Endorsement {
    /// `None` unless `master_sign_pubkey` is on.
    pub(super) fn of(config: &Config, public_pem: &str) -> Result<Option<Self>, Error> {
        if !config.keys.master_sign_pubkey {
            return Ok(None);
        }
        if config.keys.master_use_pubkey_signature {
            let stored = stored_signature(config, public_pem)?;
            return Ok(Some(Endorsement { sha1: stored.clone(), sha224: stored }));
        }
        let key = signing_key(config, Some(config.keysize))?;
        let sign = |hash| signature(&key, hash, public_pem);
        Ok(Some(Endorsement { sha1: sign(Hash::Sha1)?, sha224: sign(Hash::Sha224)? }))
    }

    pub(super) fn under(&self, hash: Hash) -> &str {
        match hash {
            Hash::Sha1 => &self.sha1,
            Hash::Sha224 => &self.sha224,
        }
    }
}

/// Writes `name.pem` and `name.pub`, unless either is there.
pub fn make_pair(folder: &Path, name: &str, bits: u32, passphrase: Option<&Secret>) -> Result<MasterKey, Error> {
    let (private, public) = KeyFile::pair(folder, name);
    if let Some(file) = [&private, &public].into_iter().find(|file| file.is_present()) {
        return Err(file.unusable("it exists already, and keys are never overwritten").into());
    }
    let pem = MasterKey::generate_pem(bits, passphrase)?;
    let key = MasterKey::from_pem(pem.expose(), passphrase)?;
    private.write_private(pem.expose())?;
    public.write_public(key.public_pem())?;
    Ok(key)
}

/// Writes the file that `master_use_pubkey_signature` reads.
pub fn store_signature(config: &Config, order: &SignatureOrder<'_>) -> Result<(), Error> {
    let path = order.folder.unwrap_or(&config.pki_dir).join(&config.keys.master_pubkey_signature);
    let file = KeyFile::at(&path);
    if file.is_present() {
        return Err(file.unusable("it exists already; remove it to make another").into());
    }
    let public = order.public.map_or_else(|| KeyStore::new(&config.pki_dir).master_pair(&config.id).1, KeyFile::at);
    let public_pem = tidy_pem(&required(&public, "there is no such public key")?);
    MinionKey::from_pem(&public_pem).map_err(|error| public.unusable(error))?;
    let key = match order.private {
        Some(private) => private_key(config, &KeyFile::at(private), "there is no such private key")?,
        None => signing_key(config, order.create_with_bits)?,
    };
    file.write_public(&signature(&key, Hash::Sha1, &public_pem)?)?;
    Ok(())
}

fn signing_key(config: &Config, create_with_bits: Option<u32>) -> Result<MasterKey, Error> {
    let name = &config.keys.master_sign_key_name;
    let (private, public) = KeyFile::pair(&config.pki_dir, name);
    match create_with_bits {
        Some(bits) if !private.is_present() && !public.is_present() => {
            info!("Making the signing key pair {name} in {}", config.pki_dir.display());
            make_pair(&config.pki_dir, name, bits, config.keys.signing_key_pass.as_ref())
        }
        Some(_) => {
            private_key(config, &private, "it is missing; restore it, or remove the public key to make a new pair")
        }
        None => private_key(config, &private, "there is no such private key; --auto-create makes one"),
    }
}

fn stored_signature(config: &Config, public_pem: &str) -> Result<String, Error> {
    let path = config.pki_dir.join(&config.keys.master_pubkey_signature);
    let file = KeyFile::at(&path);
    let text = tidy_pem(&required(&file, "master_use_pubkey_signature needs it; `key --gen-signature` makes it")?);
    let bytes = BASE64.decode(text.replace('\n', "")).map_err(|_| file.unusable("it is not a signature in base64"))?;
    let signer = KeyFile::pair(&config.pki_dir, &config.keys.master_sign_key_name).1.read()?;
    if let Some(signer) = signer.and_then(|pem| MinionKey::from_pem(&tidy_pem(&pem)).ok())
        && ![Hash::Sha1, Hash::Sha224].into_iter().any(|hash| signer.signed(hash, public_pem.as_bytes(), &bytes))
    {
        warn!("{} is not the signing key's signature of the master's key, so minions may refuse it", path.display());
    }
    Ok(text)
}

fn private_key(config: &Config, file: &KeyFile, if_absent: &str) -> Result<MasterKey, Error> {
    let pem = Secret::new(required(file, if_absent)?);
    let key = MasterKey::from_pem(pem.expose(), config.keys.signing_key_pass.as_ref());
    Ok(key.map_err(|error| file.unusable(error))?)
}

fn required(file: &KeyFile, if_absent: &str) -> Result<Vec<u8>, Error> {
    Ok(file.read()?.ok_or_else(|| file.unusable(if_absent))?)
}

fn signature(key: &MasterKey, hash: Hash, public_pem: &str) -> Result<String, Error> {
    Ok(BASE64.encode(key.sign(hash, public_pem.as_bytes())?))
}
