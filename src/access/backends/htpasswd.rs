//! The hashes that Apache's `htpasswd` writes, but for DES, which reads only eight characters.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use openssl::hash::MessageDigest;

use super::same;

const ALPHABET: &[u8; 64] = b"./0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
/// The order in which each kind writes its digest's bytes.
const MD5_ORDER: [u8; 16] = [0, 6, 12, 1, 7, 13, 2, 8, 14, 3, 9, 15, 4, 10, 5, 11];
const SHA256_ORDER: [u8; 32] = [
    0, 10, 20, 21, 1, 11, 12, 22, 2, 3, 13, 23, 24, 4, 14, 15, 25, 5, 6, 16, 26, 27, 7, 17, 18, 28, 8, 9, 19, 29, 31,
    30,
];
const SHA512_ORDER: [u8; 64] = [
    0, 21, 42, 22, 43, 1, 44, 2, 23, 3, 24, 45, 25, 46, 4, 47, 5, 26, 6, 27, 48, 28, 49, 7, 50, 8, 29, 9, 30, 51, 31,
    52, 10, 53, 11, 32, 12, 33, 54, 34, 55, 13, 56, 14, 35, 15, 36, 57, 37, 58, 16, 59, 17, 38, 18, 39, 60, 40, 61, 19,
    62, 20, 41, 63,
];

/// The steps that MD5-crypt and SHA-crypt share.
struct Crypt(MessageDigest);

/// `password` is not empty.
pub fn verify(stored: &str, password: &str) -> Result<bool, String> {
    let unknown = || "the password is locked, or not a hash of bcrypt, MD5, SHA-1, SHA-256 or SHA-512".into();
    matches(stored, password.as_bytes()).ok_or_else(unknown)
}

fn matches(stored: &str, password: &[u8]) -> Option<bool> {
    if let Some(digest) = stored.strip_prefix("{SHA}") {
        return Some(same(digest.as_bytes(), BASE64.encode(openssl::sha::sha1(password)).as_bytes()));
    }
    let (kind, rounds, salt, digest) = match stored.split('$').collect::<Vec<_>>()[..] {
        ["", "2a" | "2b" | "2y", ..] => return bcrypt::verify(password, stored).ok(),
        ["", kind, salt, digest] => (kind, 5000, salt.as_bytes(), digest),
        ["", kind, rounds, salt, digest] => {
            (kind, rounds.strip_prefix("rounds=")?.parse().ok()?, salt.as_bytes(), digest)
        }
        _ => return None,
    };
    let made = match kind {
        "1" | "apr1" => spelled(&Crypt(MessageDigest::md5()).md5(password, salt, kind)?, &MD5_ORDER),
        "5" => spelled(&Crypt(MessageDigest::sha256()).sha(password, salt, rounds)?, &SHA256_ORDER),
        "6" => spelled(&Crypt(MessageDigest::sha512()).sha(password, salt, rounds)?, &SHA512_ORDER),
        _ => return None,
    };
    Some(same(&made, digest.as_bytes()))
}

impl Crypt {
    fn md5(&self, password: &[u8], salt: &[u8], kind: &str) -> Option<Vec<u8>> {
        let filler = stretched(&self.hash(&[password, salt, password])?, password.len());
        let tail = by_bits(password.len(), &[0], &password[..1]);
        let start = self.hash(&[password, b"$", kind.as_bytes(), b"$", salt, &filler, &tail])?;
        self.stir(start, password, salt, 1000)
    }

    fn sha(&self, password: &[u8], salt: &[u8], rounds: u32) -> Option<Vec<u8>> {
        let (length, other) = (password.len(), self.hash(&[password, salt, password])?);
        let start = self.hash(&[password, salt, &stretched(&other, length), &by_bits(length, &other, password)])?;
        let password = stretched(&self.hash(&[&password.repeat(length)])?, length);
        let salt = stretched(&self.hash(&[&salt.repeat(16 + usize::from(start[0]))])?, salt.len());
        self.stir(start, &password, &salt, rounds)
    }

    fn stir(&self, start: Vec<u8>, password: &[u8], salt: &[u8], rounds: u32) -> Option<Vec<u8>> {
        (0..rounds).try_fold(start, |digest, round| {
            let (first, last) = if round % 2 == 1 { (password, &digest[..]) } else { (&digest[..], password) };
            let unless_multiple = |period, part| if round % period == 0 { &[][..] } else { part };
            self.hash(&[first, unless_multiple(3, salt), unless_multiple(7, password), last])
        })
    }

    fn hash(&self, parts: &[&[u8]]) -> Option<Vec<u8>> {
        Some(openssl::hash::hash(self.0, &parts.concat()).ok()?.to_vec())
    }
}

fn stretched(bytes: &[u8], length: usize) -> Vec<u8> {
    bytes.iter().copied().cycle().take(length).collect()
}

/// A part for each bit of `number`, from the lowest.
fn by_bits(number: usize, for_one: &[u8], for_zero: &[u8]) -> Vec<u8> {
    let places = 0..usize::BITS - number.leading_zeros();
    places.flat_map(|place| if number >> place & 1 == 1 { for_one } else { for_zero }).copied().collect()
}

fn spelled(digest: &[u8], order: &[u8]) -> Vec<u8> {
    let letters = |group: &[u8]| {
        let number = group.iter().fold(0, |number, &index| number << 8 | usize::from(digest[usize::from(index)]));
        (0..=group.len()).map(move |place| ALPHABET[number >> (6 * place) & 63])
    };
    order.chunks(3).flat_map(letters).collect()
}
