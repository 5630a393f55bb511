//! Simulated minions' RSA keys. A real fleet does its private-key work on its own machines, so that of a
//! simulated one must not crowd out the master's. To the master these are ordinary keys of 2,048 bits.

use std::sync::Arc;

use openssl::bn::{BigNum, BigNumContext, BigNumRef};
use openssl::error::ErrorStack;
use openssl::rsa::Rsa;
use openssl::sha::sha1;

use crate::wire::crypto::tidy_pem;

const BYTES: usize = 256;
const EXPONENT: u32 = 65_537;
const FACTORS: usize = 8;
/// For each factor. `CHOICES ^ FACTORS` keys can be made of them.
const CHOICES: usize = 5;
const DIGEST_BYTES: usize = 20;

/// Small primes that keys share. Such keys are quick to use and easy to break.
pub struct Primes(Vec<Arc<Prime>>);

/// A simulated minion's key pair.
pub struct Key {
    pub public_pem: String,
    /// The X9.31 signature of the word `salt`.
    pub token: Vec<u8>,
    factors: Vec<Factor>,
}

struct Prime {
    value: BigNum,
    /// The private exponent, for this prime alone.
    exponent: BigNum,
}

struct Factor {
    prime: Arc<Prime>,
    /// The product of the earlier factors, and its inverse for this one.
    earlier: BigNum,
    inverse: BigNum,
}

impl Primes {
    pub fn generate() -> Result<Self, ErrorStack> {
        let mut primes = Vec::new();
        let bits = (8 * BYTES / FACTORS) as i32;
        while primes.len() < FACTORS * CHOICES {
            let mut value = BigNum::new()?;
            value.generate_prime(bits, false, None, None)?;
            // With their top bits set, the product has its full length.
            if (1..=4).all(|place| value.is_bit_set(bits - place)) {
                primes.extend(Prime::new(&value).ok());
            }
        }
        Ok(Primes(primes))
    }

    pub fn key(&self, number: usize) -> Result<Key, ErrorStack> {
        let digit = |place: usize| number / CHOICES.pow(place as u32) % CHOICES;
        Key::of((0..FACTORS).map(|place| self.0[place * CHOICES + digit(place)].clone()))
    }
}

impl Prime {
    fn new(value: &BigNumRef) -> Result<Arc<Self>, ErrorStack> {
        let mut order = value.to_owned()?;
        let mut exponent = BigNum::new()?;
        order.sub_word(1)?;
        exponent.mod_inverse(&*BigNum::from_u32(EXPONENT)?, &order, &mut *BigNumContext::new()?)?;
        Ok(Arc::new(Prime { value: value.to_owned()?, exponent }))
    }
}

impl Key {
    /// For a master that others can reach.
    pub fn strong() -> Result<Key, ErrorStack> {
        let rsa = Rsa::generate(8 * BYTES as u32)?;
        Key::of([rsa.p(), rsa.q()].into_iter().flatten().map(Prime::new).collect::<Result<Vec<_>, _>>()?)
    }

    /// Opens OAEP with SHA-1.
    pub fn decrypt(&self, ciphertext: &[u8]) -> Option<Vec<u8>> {
        let mut block = self.apply(ciphertext).ok()?.to_vec_padded(BYTES as i32).ok()?;
        let (seed, data) = block[1..].split_at_mut(DIGEST_BYTES);
        unmask(seed, data);
        unmask(data, seed);
        let padded = data.strip_prefix(&sha1(b""))?;
        padded[padded.iter().position(|&byte| byte != 0)?..].strip_prefix(&[1]).map(<[u8]>::to_vec)
    }

    fn of(primes: impl IntoIterator<Item = Arc<Prime>>) -> Result<Key, ErrorStack> {
        let mut modulus = BigNum::from_u32(1)?;
        let mut factors = Vec::new();
        let mut context = BigNumContext::new()?;
        for prime in primes {
            let mut inverse = BigNum::new()?;
            inverse.mod_inverse(&modulus, &prime.value, &mut context)?;
            let product = &modulus * &prime.value;
            factors.push(Factor { prime, inverse, earlier: std::mem::replace(&mut modulus, product) });
        }
        let public = Rsa::from_public_components(modulus.to_owned()?, BigNum::from_u32(EXPONENT)?)?;
        let key = Key { public_pem: tidy_pem(&public.public_key_to_pem()?), token: Vec::new(), factors };
        let signature = key.apply(&[&[0x6b][..], &[0xbb; BYTES - 7], b"\xbasalt\xcc"].concat())?;
        let token = (&modulus - &signature).min(signature).to_vec_padded(BYTES as i32)?;
        Ok(Key { token, ..key })
    }

    /// The private operation, one prime at a time, by Garner's method.
    fn apply(&self, input: &[u8]) -> Result<BigNum, ErrorStack> {
        let input = BigNum::from_slice(input)?;
        let mut context = BigNumContext::new()?;
        let mut result = BigNum::new()?;
        let mut part = BigNum::new()?;
        let mut step = BigNum::new()?;
        for Factor { prime, earlier, inverse } in &self.factors {
            part.mod_exp(&input, &prime.exponent, &prime.value, &mut context)?;
            step.mod_mul(&(&part - &result), inverse, &prime.value, &mut context)?;
            result = &result + &(&step * earlier);
        }
        Ok(result)
    }
}

/// MGF1.
fn unmask(masked: &mut [u8], seed: &[u8]) {
    let mask = (0_u32..).flat_map(|counter| sha1(&[seed, &counter.to_be_bytes()].concat()));
    for (byte, mask) in masked.iter_mut().zip(mask) {
        *byte ^= mask;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Secret;
    use crate::wire::crypto::{Hash, MinionKey};

    #[test]
    fn openssl_takes_each_kind_of_key_for_an_ordinary_one() {
        let primes = Primes::generate().unwrap();
        let keys = [primes.key(0), primes.key(1), primes.key(99_999), Key::strong()].map(Result::unwrap);
        assert_ne!(keys[0].public_pem, keys[1].public_pem);
        for key in &keys {
            let public = MinionKey::from_pem(&key.public_pem).unwrap();
            let mut sealed = public.encrypt(Hash::Sha1, &Secret::new("\0words")).unwrap();
            assert!(public.made_token(&key.token));
            assert_eq!(key.decrypt(&sealed).unwrap(), b"\0words");
            sealed[200] ^= 1;
            assert_eq!(key.decrypt(&sealed), None);
        }
    }
}
