//! What the master sends to minions.

use super::crypto::{Error, Hash, MasterKey, MinionKey, SharedKey};
use super::envelope::{Algorithms, UnknownAlgorithm};
use crate::model::Packed;
use crate::model::pack::{Bin, Map, Pack, bin_header, map_header};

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

/// Like [`sealed`], for a result that is too long to copy.
pub fn sealed_in_place(key: &SharedKey, nonce: &str, packed_result: Vec<u8>) -> Result<Vec<u8>, Error> {
    let mut reply = key.seal_in_place(nonce.as_bytes(), packed_result)?;
    let mut header = Vec::new();
    bin_header(&mut header, reply.len());
    reply.splice(..0, header);
    reply.shrink_to_fit();
    Ok(reply)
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
    packed_pillar: Vec<u8>,
) -> Result<Vec<u8>, Error> {
    let key = SharedKey::random()?;
    let wrapped = minion.encrypt(algorithms.encryption, &key.text())?;
    // A pillar may be long, so the three maps around it are written by hand, in its own buffer.
    let mut data = packed_pillar;
    let mut head = Vec::new();
    map_header(&mut head, 3);
    "key".pack(&mut head);
    Bin(&wrapped).pack(&mut head);
    "pillar".pack(&mut head);
    prepend(&mut data, &head);
    "nonce".pack(&mut data);
    nonce.pack(&mut data);

    let signature = master.sign(algorithms.signing, &data)?;
    head.clear();
    map_header(&mut head, 2);
    "data".pack(&mut head);
    bin_header(&mut head, data.len());
    prepend(&mut data, &head);
    "sig".pack(&mut data);
    Bin(&signature).pack(&mut data);

    let mut sealed = key.seal(b"", &data)?;
    head.clear();
    map_header(&mut head, 2);
    "key".pack(&mut head);
    Bin(&wrapped).pack(&mut head);
    "pillar".pack(&mut head);
    bin_header(&mut head, sealed.len());
    prepend(&mut sealed, &head);
    Ok(sealed)
}

/// Leaves room for a nonce or a signature at the end.
fn prepend(bytes: &mut Vec<u8>, head: &[u8]) {
    bytes.reserve_exact(head.len() + 1024);
    bytes.splice(..0, head.iter().copied());
}

pub fn publication(key: &SharedKey, signer: Option<(&MasterKey, Hash)>, job: Map) -> Result<Vec<u8>, Error> {
    let sealed = key.seal(b"", &job.finish())?;
    let mut message = Map::new().with("enc", "aes").with("load", Bin(&sealed));
    if let Some((master, hash)) = signer {
        message = message.with("sig", Bin(&master.sign(hash, &sealed)?)).with("sig_algo", hash.signing_name());
    }
    Ok(message.finish())
}
