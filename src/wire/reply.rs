//! What the master sends to minions.

use super::crypto::{Error, Hash, MasterKey, MinionKey, SharedKey};
use super::envelope::{Algorithms, UnknownAlgorithm};
use crate::model::Packed;
use crate::model::pack::{Bin, Map, Pack, Verbatim};

/// The fields of a reply that is too long to send at once. Only our own commands get one.
pub const PIECE: &str = "saltern_piece";
pub const NEXT: &str = "saltern_next";

/// Makes a minion sign in and repeat its request.
pub fn sign_in_again() -> Vec<u8> {
    "bad load".packed()
}

/// Makes the minion raise an error. It would take a sealed failure for "no such file" or an empty list, and
/// text under 32 characters for [`sign_in_again`].
pub fn failure(reason: &str) -> Vec<u8> {
    format!("The master could not serve this request: {reason}").packed()
}

pub fn sealed(key: &SharedKey, nonce: &str, packed_result: &[u8]) -> Result<Vec<u8>, Error> {
    Ok(Bin(&key.seal(nonce.as_bytes(), packed_result)?).packed())
}

/// The answer to a sign-in, whether granted or not.
pub fn signed(master: &MasterKey, hash: Hash, nonce: &str, outcome: Map) -> Result<Vec<u8>, Error> {
    let load = outcome.with("nonce", nonce).finish();
    let signature = master.sign(hash, &load)?;
    Ok(Map::new().with("enc", "clear").with("load", Bin(&load)).with("sig", Bin(&signature)).finish())
}

pub fn clear(load: Map) -> Vec<u8> {
    Map::new().with("enc", "clear").with("load", load).finish()
}

/// The answer to a job whose target matches nothing.
pub fn no_minions(reason: &str) -> Vec<u8> {
    clear(Map::new().with("jid", Packed::NIL).with("minions", Packed::EMPTY_ARRAY).with("error", reason))
}

/// For an operator's tool, which raises the exception of that name.
pub fn error(name: &str, message: &str) -> Vec<u8> {
    Map::new().with("error", Map::new().with("name", name).with("message", message)).finish()
}

pub fn unknown_algorithm(unknown: UnknownAlgorithm) -> Vec<u8> {
    let words = match unknown {
        UnknownAlgorithm::Encryption => "bad enc algo",
        UnknownAlgorithm::Signing => "bad sig algo",
    };
    clear(Map::new().with("ret", words))
}

/// A pillar that only `minion` can open, and that only `master` can have sent in answer to `nonce`.
pub fn pillar(
    master: &MasterKey,
    minion: &MinionKey,
    algorithms: Algorithms,
    nonce: &str,
    packed_pillar: &[u8],
) -> Result<Vec<u8>, Error> {
    let key = SharedKey::random()?;
    let wrapped = minion.encrypt(algorithms.encryption, &key.text())?;
    let data = Map::new().with("key", Bin(&wrapped)).with("pillar", Verbatim(packed_pillar)).with("nonce", nonce);
    let data = data.finish();
    let signature = master.sign(algorithms.signing, &data)?;
    let sealed = key.seal(b"", &Map::new().with("data", Bin(&data)).with("sig", Bin(&signature)).finish())?;
    Ok(Map::new().with("key", Bin(&wrapped)).with("pillar", Bin(&sealed)).finish())
}

pub fn publication(key: &SharedKey, signer: Option<(&MasterKey, Hash)>, job: Map) -> Result<Vec<u8>, Error> {
    let sealed = key.seal(b"", &job.finish())?;
    let mut message = Map::new().with("enc", "aes").with("load", Bin(&sealed));
    if let Some((master, hash)) = signer {
        message = message.with("sig", Bin(&master.sign(hash, &sealed)?)).with("sig_algo", hash.signing_name());
    }
    Ok(message.finish())
}
