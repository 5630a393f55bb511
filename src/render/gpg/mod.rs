//! Salt's `gpg` renderer without the `gpg` program: finds OpenPGP messages in text and decrypts them.
//!
//! In Salt 3007: `salt.renderers.gpg._decrypt_ciphertexts`.

mod agent;
mod armor;
mod ciphers;
mod encrypt;
mod key_ring;
mod message;
mod sexp;
mod sqlite;
mod stand_in;

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use memchr::memmem::Finder;
use zeroize::Zeroizing;

pub use self::encrypt::{Recipient, encrypt};
pub use self::key_ring::{KeyFile, KeyFormat, KeyRing, Obstacle};
pub use self::stand_in::{recipients_of, text_without_ciphertext, value_without_ciphertext};
use crate::model::{Secret, Value};
use crate::util::cache::Cache;
use crate::util::metrics::LIMIT_HITS;

pub const BEGIN: &[u8] = b"-----BEGIN PGP MESSAGE-----";
pub const END: &[u8] = b"-----END PGP MESSAGE-----";
static FIND_BEGIN: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(BEGIN));
static FIND_END: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(END));
/// What is left of a BEGIN or an END line whose dashes are damaged.
const MARKER: &str = " PGP MESSAGE";
static FIND_MARKER: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(MARKER));
/// A whole line of armor is at most so far from a marker, even with headers or a deep indent between them.
const NEAR_BYTES: usize = 400;

/// Why a message was not decrypted.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("{}", no_key(wanted))]
    NoKey { wanted: Vec<String> },
    #[error("the message is encrypted to key {key_id}, which {obstacle}")]
    UnusableKey { key_id: String, obstacle: Obstacle },
    #[error("the message is encrypted to key {key_id}, but that key does not open it: the message is damaged")]
    SessionKey { key_id: String },
    #[error("the message is encrypted with a password, not to a key")]
    Symmetric,
    #[error("the message's armor is damaged: {0}")]
    Armor(&'static str),
    #[error("the message is damaged: {0}")]
    Malformed(String),
    #[error("the message uses {0}, which is not supported; encrypt the secret again")]
    Unsupported(String),
    #[error("the message failed its integrity check: it was changed after it was encrypted")]
    Integrity,
    #[error("the secret is empty, which Salt takes for a failed decryption")]
    Empty,
    #[error("the secret is larger than {limit} bytes (saltern: secret_bytes)")]
    TooLarge { limit: usize },
}

impl Error {
    fn too_large(limit: usize) -> Self {
        LIMIT_HITS.count("secret_bytes");
        Error::TooLarge { limit }
    }
}

/// Plaintexts by ciphertext and key ring generation.
pub struct Plaintexts(Cache<Arc<Secret>>);

/// A text with its messages replaced by their plaintexts, where that worked.
pub struct Decrypted {
    pub text: Zeroizing<Vec<u8>>,
    /// The plaintexts that `text` now holds, for masking.
    pub secrets: Vec<Arc<Secret>>,
    pub failures: Vec<Failure>,
}

/// A message that was not decrypted, with its place in the text.
#[derive(Debug)]
pub struct Failure {
    /// Where the message starts in the text given.
    pub offset: usize,
    pub error: Error,
}

pub fn has_message(text: &[u8]) -> bool {
    next_message(text, 0).is_some()
}

/// Whether it has a BEGIN or an END line, even without the other.
pub fn mentions_message(text: &[u8]) -> bool {
    FIND_BEGIN.find(text).or_else(|| FIND_END.find(text)).is_some()
}

/// Whether it has what may be a BEGIN or an END line, even a damaged one.
pub fn has_marker(text: &[u8]) -> bool {
    FIND_MARKER.find(text).is_some()
}

/// Where armor stands that lacks a sound BEGIN or END line, so that no stage takes it for a message, and what it lacks.
pub fn broken_message(text: &[u8]) -> Option<(usize, &'static str)> {
    let starts = [0].into_iter().chain(messages(text).map(|span| span.end));
    let ends = messages(text).map(|span| span.start).chain([text.len()]);
    starts.zip(ends).find_map(|(start, end)| {
        let gap = &text[start..end];
        let is_beside_armor = |&at: &usize| match &gap[..at] {
            before if before.ends_with(b"BEGIN") => stand_in::has_armor(&gap[at..gap.len().min(at + NEAR_BYTES)]),
            before => before.ends_with(b"END") && stand_in::has_armor(&before[at.saturating_sub(NEAR_BYTES)..]),
        };
        let at = FIND_MARKER.find_iter(gap).find(is_beside_armor)?;
        Some((start + at, if FIND_BEGIN.find(gap).is_some() { "END" } else { "BEGIN" }))
    })
}

/// One message's plaintext, or its stand-in if the ring gives those.
pub fn open(ring: &KeyRing, armored: &[u8], limit: usize) -> Result<Secret, Error> {
    match ring.stand_ins() {
        Some(keys) => stand_in::for_secret(keys, armored),
        None => message::decrypt(ring, &packets_of(armored)?, limit),
    }
}

fn packets_of(armored: &[u8]) -> Result<Zeroizing<Vec<u8>>, Error> {
    armor::decode(&with_real_newlines(armored), BEGIN).map_err(Error::Armor)
}

/// Whether any text in `value` has a part of a message, as far as that shows without unfolding it.
pub fn may_hold_message(value: Value<'_>) -> bool {
    match (value, value.folded()) {
        (_, Some(folded)) => has_marker(folded.bytes),
        (Value::Dict(_) | Value::List(_), None) => true,
        _ => value.as_bytes().is_some_and(has_marker),
    }
}

/// Where each message is.
pub fn messages(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    std::iter::successors(next_message(text, 0), |last| next_message(text, last.end))
}

/// Replaces each message with its plaintext and, if there was one, drops the newlines that end the text.
/// A message that fails stays, with its `\n` escapes made newlines, as in Salt's `_decrypt_ciphertext`.
pub fn decrypt_text(ring: &KeyRing, cache: &Plaintexts, text: &[u8], max_secret_bytes: usize) -> Decrypted {
    let mut outcomes = Vec::new();
    let mut from = 0;
    let mut most_bytes = text.len();
    while let Some(span) = next_message(text, from) {
        let outcome = cache.get_or_decrypt(ring, &text[span.clone()], max_secret_bytes);
        most_bytes += outcome.as_ref().map_or(0, |secret| secret.expose().len());
        from = span.end;
        outcomes.push((span, outcome));
    }

    // Allocated once: growing would leave copies of the plaintext behind.
    let mut out = Zeroizing::new(Vec::with_capacity(most_bytes));
    let mut secrets = Vec::new();
    let mut failures = Vec::new();
    let mut copied = 0;
    for (span, outcome) in outcomes {
        out.extend_from_slice(&text[copied..span.start]);
        copied = span.end;
        match outcome {
            Ok(secret) => {
                out.extend_from_slice(secret.expose());
                secrets.push(secret);
            }
            Err(error) => {
                failures.push(Failure { offset: span.start, error });
                out.extend_from_slice(&with_real_newlines(&text[span]));
            }
        }
    }
    out.extend_from_slice(&text[copied..]);
    while copied > 0 && out.last() == Some(&b'\n') {
        out.pop();
    }
    Decrypted { text: out, secrets, failures }
}

impl Plaintexts {
    pub fn new(limit_bytes: usize) -> Self {
        Plaintexts(Cache::new("plaintext", limit_bytes))
    }

    fn get_or_decrypt(&self, ring: &KeyRing, armored: &[u8], limit: usize) -> Result<Arc<Secret>, Error> {
        let key = [&ring.generation().to_le_bytes(), armored].concat();
        let secret = self.0.get_or_make(&key, || {
            let secret = open(ring, armored, limit)?;
            let bytes = secret.expose().len();
            Ok((Arc::new(secret), bytes))
        })?;
        if secret.expose().len() > limit { Err(Error::too_large(limit)) } else { Ok(secret) }
    }
}

fn next_message(text: &[u8], from: usize) -> Option<Range<usize>> {
    let start = from + FIND_BEGIN.find(&text[from..])?;
    let body = start + BEGIN.len();
    Some(start..body + FIND_END.find(&text[body..])? + END.len())
}

fn with_real_newlines(armored: &[u8]) -> Cow<'_, [u8]> {
    match str::from_utf8(armored) {
        Ok(text) if text.contains("\\n") => text.replace("\\n", "\n").into_bytes().into(),
        _ => armored.into(),
    }
}

fn no_key(wanted: &[String]) -> String {
    match wanted {
        [] => "the message hides its recipient, and no secret key in gpg_keydir opens it".into(),
        _ => format!("the message is encrypted to key {}, and gpg_keydir has no such secret key", wanted.join(" or ")),
    }
}
