//! The ciphers that GnuPG offers and our OpenSSL is built without.

use cfb_mode::Decryptor;
use cfb_mode::cipher::consts::{U15, U16};
use cfb_mode::cipher::{BlockCipherDecrypt, BlockCipherEncrypt, BlockSizeUser, InnerIvInit, KeyInit};
use ocb3::Ocb3;
use ocb3::aead::{AeadInOut, Tag};
use openssl::symm::{Cipher, decrypt_aead};
use sequoia_openpgp::types::SymmetricAlgorithm;
use zeroize::Zeroizing;

/// Decrypted bytes, which are zeroed when they are dropped.
pub type Plain = Zeroizing<Vec<u8>>;
/// Takes the key, the nonce, the further data that the tag covers, the ciphertext and the tag.
pub type OpenOcb = fn(&[u8], &[u8; 15], &[u8], &[u8], &[u8; 16]) -> Option<Plain>;

/// CFB from a block of zeros, which is how OpenPGP uses it. `None` for another cipher, or a key of the wrong length.
pub fn decrypt_cfb(algorithm: SymmetricAlgorithm, key: &[u8], data: &[u8]) -> Option<Plain> {
    let decrypt = match u8::from(algorithm) {
        1 => cfb::<idea::Idea>,
        2 => cfb::<des::TdesEde3>,
        3 => cfb::<cast5::Cast5>,
        4 => cfb::<blowfish::Blowfish>,
        10 => cfb::<twofish::Twofish>,
        11 => cfb::<camellia::Camellia128>,
        12 => cfb::<camellia::Camellia192>,
        13 => cfb::<camellia::Camellia256>,
        _ => return None,
    };
    decrypt(key, data)
}

/// OCB needs blocks of 16 bytes, which the older ciphers lack.
pub fn in_ocb_mode(algorithm: SymmetricAlgorithm) -> Option<OpenOcb> {
    Some(match u8::from(algorithm) {
        7..=9 => aes_ocb,
        10 => ocb::<twofish::Twofish>,
        11 => ocb::<camellia::Camellia128>,
        12 => ocb::<camellia::Camellia192>,
        13 => ocb::<camellia::Camellia256>,
        _ => return None,
    })
}

fn cfb<C: BlockCipherEncrypt + KeyInit>(key: &[u8], data: &[u8]) -> Option<Plain> {
    let mut plain = Zeroizing::new(data.to_vec());
    Decryptor::inner_iv_init(C::new_from_slice(key).ok()?, &Default::default()).decrypt(&mut plain);
    Some(plain)
}

fn ocb<C>(key: &[u8], nonce: &[u8; 15], covered: &[u8], data: &[u8], tag: &[u8; 16]) -> Option<Plain>
where
    C: BlockSizeUser<BlockSize = U16> + BlockCipherEncrypt + BlockCipherDecrypt + KeyInit,
{
    let (mode, mut plain) = (Ocb3::<C, U15>::from(C::new_from_slice(key).ok()?), Zeroizing::new(data.to_vec()));
    let tag = Tag::<Ocb3<C, U15>>::from(*tag);
    mode.decrypt_inout_detached(nonce.into(), covered, plain.as_mut_slice().into(), &tag).ok().map(|()| plain)
}

fn aes_ocb(key: &[u8], nonce: &[u8; 15], covered: &[u8], data: &[u8], tag: &[u8; 16]) -> Option<Plain> {
    let sizes = [Cipher::aes_128_ocb(), Cipher::aes_192_ocb(), Cipher::aes_256_ocb()];
    let cipher = sizes.into_iter().find(|cipher| cipher.key_len() == key.len())?;
    decrypt_aead(cipher, key, Some(nonce), covered, data, tag).ok().map(Zeroizing::new)
}
