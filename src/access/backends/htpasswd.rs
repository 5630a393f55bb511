//! The hashes that Apache's `htpasswd` writes, but for DES, which reads only eight characters.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use openssl::hash::MessageDigest;
use sha_crypt::{Params, sha256_crypt, sha512_crypt};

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
        ["", kind, salt, digest] => (kind, Params::default(), salt.as_bytes(), digest),
        ["", kind, rounds, salt, digest] => {
            let rounds = rounds.strip_prefix("rounds=")?.parse().ok()?;
            (kind, Params::new(rounds).ok()?, salt.as_bytes(), digest)
        }
        _ => return None,
    };
    let made = match kind {
        "1" | "apr1" => spelled(&md5_crypt(password, salt, kind)?, &MD5_ORDER),
        "5" => spelled(&sha256_crypt(password, salt, rounds), &SHA256_ORDER),
        "6" => spelled(&sha512_crypt(password, salt, rounds), &SHA512_ORDER),
        _ => return None,
    };
    Some(same(&made, digest.as_bytes()))
}

/// Apache's `apr1` differs from the C library's `1` only in that `kind`, which is hashed too.
fn md5_crypt(password: &[u8], salt: &[u8], kind: &str) -> Option<Vec<u8>> {
    let md5 = |parts: &[&[u8]]| Some(openssl::hash::hash(MessageDigest::md5(), &parts.concat()).ok()?.to_vec());
    let filler: Vec<u8> = md5(&[password, salt, password])?.into_iter().cycle().take(password.len()).collect();
    // A byte for each bit of the password's length, from the lowest.
    let bits = 0..usize::BITS - password.len().leading_zeros();
    let tail: Vec<u8> = bits.map(|bit| if password.len() >> bit & 1 == 1 { 0 } else { password[0] }).collect();
    let mut digest = md5(&[password, b"$", kind.as_bytes(), b"$", salt, &filler, &tail])?;
    for round in 0..1000 {
        let (first, last) = if round % 2 == 1 { (password, &digest[..]) } else { (&digest[..], password) };
        let unless_multiple = |period, part| if round % period == 0 { &[][..] } else { part };
        digest = md5(&[first, unless_multiple(3, salt), unless_multiple(7, password), last])?;
    }
    Some(digest)
}

fn spelled(digest: &[u8], order: &[u8]) -> Vec<u8> {
    let letters = |group: &[u8]| {
        let number = group.iter().fold(0, |number, &index| number << 8 | usize::from(digest[usize::from(index)]));
        (0..=group.len()).map(move |place| ALPHABET[number >> (6 * place) & 63])
    };
    order.chunks(3).flat_map(letters).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Made by `openssl passwd`.
    const HASHES: [&str; 5] = [
        "$1$tide$WMNS5NtVkwZvR1FrrXaPt0",
        "$apr1$tide$9Nm2aI3zVmnQwPg5mZbHp0",
        "$5$tide$svCWdtwOnjKS9gCpXir9mCPbt20Yl6KNK3Gduavcm55",
        "$5$rounds=1000$sixteen_letters.$nhmgKjcPC0LZfQs4qQeahEKeKgVd955S5lcSXYfGEj4",
        "$6$tide$4ZWmaDuXn.0U4MoUEQYA8N/VvJ3WPOjCG3VVua5zGKH8dAWerUl/w8TTQQixjddzy3RUd59QZTrkrUaaHxT8b1",
    ];

    #[test]
    fn each_kind_of_crypt_takes_only_its_password() {
        for stored in HASHES {
            assert_eq!(matches(stored, b"slack water"), Some(true), "{stored}");
            assert_eq!(matches(stored, b"high water"), Some(false), "{stored}");
        }
    }
}
