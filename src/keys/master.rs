//! The master's own key pair.

use tracing::{info, warn};

use super::Error;
use crate::config::Config;
use crate::model::Secret;
use crate::store::keys::{KeyFile, KeyStore};
use crate::wire::crypto::{MasterKey, tidy_pem};

/// The key, and the public half as minions are told it. Makes a pair only where there is no trace of one.
pub fn load_or_make(config: &Config, store: &KeyStore) -> Result<(MasterKey, String), Error> {
    let (private, public) = store.master_pair(&config.id);
    let passphrase = config.keys.key_pass.as_ref();
    let pem = match read_private(&private, &public)? {
        Some(pem) => pem,
        None => {
            info!("Making the master's key pair in {}", config.pki_dir.display());
            let pem = MasterKey::generate_pem(config.keysize, passphrase)?;
            private.write_private(pem.expose())?;
            pem
        }
    };
    let key = MasterKey::from_pem(pem.expose(), passphrase).map_err(|error| private.unusable(error))?;
    // Minions compare the text with the one they stored, so the file's own wording is kept.
    let public_pem = match public.read()?.map(|pem| tidy_pem(&pem)) {
        Some(pem) if key.is_pair_of(&pem) => pem,
        stale => {
            if stale.is_some() {
                warn!("Replacing the public key in {}: it does not match the private key", config.pki_dir.display());
            }
            public.write_public(key.public_pem())?;
            key.public_pem().to_owned()
        }
    };
    Ok((key, public_pem))
}

/// The key that the daemon would start on, if there is one. Writes nothing.
pub fn existing_master_key(config: &Config) -> Result<Option<MasterKey>, Error> {
    let (private, public) = KeyStore::new(&config.pki_dir).master_pair(&config.id);
    let Some(pem) = read_private(&private, &public)? else { return Ok(None) };
    let key = MasterKey::from_pem(pem.expose(), config.keys.key_pass.as_ref());
    Ok(Some(key.map_err(|error| private.unusable(error))?))
}

fn read_private(private: &KeyFile, public: &KeyFile) -> Result<Option<Secret>, Error> {
    let reason = match private.read()? {
        None if private.is_present() => "it is a link to a file that is not there",
        None if public.is_present() => {
            "it is missing; restore it, or remove the public key beside it to make a new pair"
        }
        pem => return Ok(pem.map(Secret::new)),
    };
    Err(private.unusable(reason).into())
}
