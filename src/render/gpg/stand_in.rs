//! What can be told of a message without its key, and the words that stand for it where it is not decrypted.

use std::ops::Range;

use openssl::sha::sha256;
use sequoia_openpgp::packet::Tag;
use sequoia_openpgp::parse::{Dearmor, PacketParserBuilder, PacketParserResult, Parse};
use sequoia_openpgp::{KeyID, Packet};

use super::{Error, messages, packets_of};
use crate::model::text::{hex, shorten};
use crate::model::{Arena, Secret, Value, budget};

/// How a key's id is written in a message that hides its recipient.
const HIDDEN: &str = "0000000000000000";
/// No encrypted data is shorter: it has a random start and a code for its integrity.
const LEAST_SEALED_BYTES: u64 = 40;
/// A line of armor has 64 digits. A commit's id has 40.
const LEAST_DIGITS_HIDDEN: usize = 48;

/// The ids of the keys that a message is encrypted to. It is an error if its armor or its packets are not whole.
pub fn recipients_of(armored: &[u8]) -> Result<Vec<String>, Error> {
    let packets = packets_of(armored)?;
    let damaged = |cause: &dyn std::fmt::Display| Error::Malformed(shorten(&cause.to_string()));
    let builder = PacketParserBuilder::from_bytes(&*packets).map_err(|cause| damaged(&cause))?;
    let mut next = builder.dearmor(Dearmor::Disabled).build().map_err(|cause| damaged(&cause))?;
    let mut ids = Vec::new();
    let mut has_password = false;
    while let PacketParserResult::Some(mut parser) = next {
        match (&parser.packet, parser.packet.tag()) {
            (Packet::PKESK(recipient), _) => {
                ids.push(recipient.recipient().map_or(HIDDEN.into(), |key| KeyID::from(key).to_hex()));
            }
            (_, Tag::SKESK) => has_password = true,
            (_, Tag::PKESK | Tag::Marker | Tag::Padding) => {}
            (_, Tag::SED) => return Err(Error::Unsupported("encryption without an integrity check".into())),
            (_, Tag::SEIP | Tag::AED) => {
                let sealed = std::io::copy(&mut parser, &mut std::io::sink()).map_err(|cause| damaged(&cause))?;
                parser.finish().map_err(|cause| damaged(&cause))?;
                return match () {
                    () if sealed < LEAST_SEALED_BYTES => Err(damaged(&"it is cut short")),
                    () if !ids.is_empty() => Ok(ids),
                    () if has_password => Err(Error::Symmetric),
                    () => Err(damaged(&"it names no recipient")),
                };
            }
            (_, tag) => return Err(damaged(&format_args!("unexpected packet ({tag})"))),
        }
        next = parser.next().map_err(|cause| damaged(&cause))?.1;
    }
    Err(damaged(&"it holds no data"))
}

/// One plain word, which is the same however the message is indented. With `keys`, it must be encrypted to one of them.
pub(super) fn for_secret(keys: Option<&[String]>, armored: &[u8]) -> Result<Secret, Error> {
    let wanted = recipients_of(armored)?;
    if keys.is_some_and(|keys| !wanted.iter().any(|id| id == HIDDEN || keys.contains(id))) {
        return Err(Error::NoKey { wanted });
    }
    Ok(Secret::new(word("secret", &packets_of(armored)?)))
}

/// For an error's text, which may quote a message or one of its lines.
pub fn text_without_ciphertext(text: &str) -> String {
    let is_digit = |c: char| u8::try_from(c).is_ok_and(is_digit);
    let text = with_stand_ins(text).replace(str::from_utf8(super::BEGIN).unwrap_or_default(), "(a PGP message)");
    let runs = text.split_inclusive(|c| !is_digit(c)).map(|run| match run.trim_end_matches(|c| !is_digit(c)) {
        digits if digits.len() >= LEAST_DIGITS_HIDDEN && !digits.starts_with('/') => run.replacen(digits, "...", 1),
        _ => run.to_owned(),
    });
    runs.collect()
}

/// A copy with a word for each message that no stage has opened.
pub fn value_without_ciphertext<'a>(arena: &'a Arena, value: Value<'a>) -> Value<'a> {
    let _level = budget::descend();
    match value {
        _ if !super::may_hold_message(value) => value,
        Value::Dict(dict) => {
            let hidden = |value| value_without_ciphertext(arena, value);
            arena.dict(dict.iter().map(|(key, value)| (hidden(key), hidden(value)))).into()
        }
        Value::List(list) => {
            // A template may have split a message into its lines.
            let is_split =
                list.iter().filter_map(Value::as_str).any(|item| remains_in(&with_stand_ins(item)).is_some());
            let is_armor = |line: &str| !line.is_empty() && line.bytes().all(|it| is_digit(it) || it == b'=');
            arena.list(list.iter().map(|item| match item.as_str().map(str::trim) {
                Some(line) if is_split && is_armor(line) => arena.str(word("ciphertext", line.as_bytes())),
                _ => value_without_ciphertext(arena, item),
            }))
        }
        other => {
            let mut text = with_stand_ins(&String::from_utf8_lossy(other.as_bytes().unwrap_or_default()));
            if let Some(span) = remains_in(&text) {
                text.replace_range(span.clone(), &word("ciphertext", text[span].as_bytes()));
            }
            arena.str(text)
        }
    }
}

/// Whether it has as many digits in a row as a line of armor.
pub(super) fn has_armor(text: &[u8]) -> bool {
    text.split(|&byte| !is_digit(byte)).any(|run| run.len() >= LEAST_DIGITS_HIDDEN)
}

/// All that may be of a message, in a text that has no whole one.
fn remains_in(text: &str) -> Option<Range<usize>> {
    let [begin, end] = ["BEGIN", "END"].map(|word| format!("{word}{}", super::MARKER));
    let (first, last) = (text.find(&begin), text.rfind(&end));
    let is_marked = super::mentions_message(text.as_bytes()) || super::broken_message(text.as_bytes()).is_some();
    let start = first.filter(|&first| text.find(&end).is_none_or(|end| first < end));
    let stop = last.filter(|&last| text.rfind(&begin).is_none_or(|begin| begin < last));
    let start = start.map_or(0, |at| text[..at].trim_end_matches('-').len());
    let stop = text.len() - stop.map_or(0, |at| text[at + end.len()..].trim_start_matches('-').len());
    is_marked.then_some(start..stop)
}

fn is_digit(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'+' || byte == b'/'
}

fn with_stand_ins(text: &str) -> String {
    let mut out = String::new();
    let mut copied = 0;
    for span in messages(text.as_bytes()) {
        out += &text[copied..span.start];
        copied = span.end;
        out += &word("ciphertext", text[span].as_bytes());
    }
    out + &text[copied..]
}

/// With `secret` it has 20 digits of base64, so it may stand where YAML or a filter decodes that.
fn word(kind: &str, content: &[u8]) -> String {
    format!("{kind}-{}", hex(&sha256(content)[..7]))
}
