//! Salt's filters for digests and encodings.

use base64::Engine as _;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::prelude::BASE64_STANDARD;
use openssl::hash::{MessageDigest, hash};

use super::{Table, bare};
use crate::model::text::{hex, shorten};
use crate::model::{Arena, Value, budget};
use crate::render::jinja::python::{self, binary, mapping};
use crate::render::jinja::run::Engine;
use crate::render::jinja::{Args, Outcome};

/// The namespace of Salt's `uuid` filter.
const NAMESPACE: u128 = 0x91633ebf_1c86_5e33_935a_28061f4b480e;

pub(super) const SALT: Table = &[
    ("md5", |engine, value, args| digest_filter(engine, "md5", value, args)),
    ("sha1", |engine, value, args| digest_filter(engine, "sha1", value, args)),
    ("sha256", |engine, value, args| digest_filter(engine, "sha256", value, args)),
    ("sha512", |engine, value, args| digest_filter(engine, "sha512", value, args)),
    ("hmac", |_, value, args| {
        let [key, claimed] = args.exactly("hmac", ["shared_secret", "challenge_hmac"])?;
        Ok((BASE64_STANDARD.encode(hmac(binary(key)?, binary(value)?)).as_bytes() == binary(claimed)?).into())
    }),
    ("hmac_compute", |engine, value, args| {
        let [key] = args.exactly("hmac_compute", ["shared_secret"])?;
        Ok(engine.arena.str(hex(&hmac(binary(key)?, binary(value)?))))
    }),
    ("uuid", |engine, value, args| bare("uuid", args, engine.arena.str(uuid(binary(value)?)))),
    ("base64_encode", |engine, value, args| {
        bare("base64_encode", args, engine.arena.str(BASE64_STANDARD.encode(binary(value)?)))
    }),
    ("base64_decode", |engine, value, args| {
        bare("base64_decode", args, Value::from_bytes(engine.arena.slice(&base64_decode(binary(value)?)?)))
    }),
    ("to_bytes", |engine, value, args| {
        let [encoding, errors] = args.bind("to_bytes", ["encoding", "errors"], 0)?;
        if let Value::Bytes(_) = value {
            Ok(value)
        } else {
            python::encode(engine.arena, python::text(value)?, encoding, errors)
        }
    }),
    ("json_encode_dict json_decode_dict", |engine, value, args| {
        bare("json_encode_dict", args, all_bytes(engine.arena, mapping(value)?.into()))
    }),
    ("json_encode_list json_decode_list", |engine, value, args| {
        bare("json_encode_list", args, all_bytes(engine.arena, engine.arena.list(engine.collect(value)?)))
    }),
];

/// In hexadecimal, by the name that Python's `hashlib` has for the algorithm.
pub fn digest(algorithm: &str, data: &[u8]) -> Outcome<String> {
    budget::spend(32 + data.len() / 16);
    let kind = MessageDigest::from_name(&algorithm.replace('_', "-"));
    let found = kind.and_then(|kind| hash(kind, data).ok());
    found.map(|bytes| hex(&bytes)).ok_or_else(|| format!("the hash '{}' is not supported", shorten(algorithm)))
}

fn digest_filter<'a>(engine: &Engine<'a, '_>, name: &str, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    bare(name, args, engine.arena.str(digest(name, binary(value)?)?))
}

/// HMAC-SHA256. OpenSSL's own refuses an empty key, which Python allows.
pub fn hmac(key: &[u8], message: &[u8]) -> [u8; 32] {
    const BLOCK: usize = 64;
    budget::spend(32 + message.len() / 16);
    let mut key = if key.len() > BLOCK { openssl::sha::sha256(key).to_vec() } else { key.to_vec() };
    key.resize(BLOCK, 0);
    let keyed = |pad: u8, data: &[u8]| {
        let mut hasher = openssl::sha::Sha256::new();
        hasher.update(&key.iter().map(|byte| byte ^ pad).collect::<Vec<_>>());
        hasher.update(data);
        hasher.finish()
    };
    keyed(0x5c, &keyed(0x36, message))
}

/// Version 5.
fn uuid(name: &[u8]) -> String {
    let [start @ .., _, _, _, _] = openssl::sha::sha1(&[&NAMESPACE.to_be_bytes(), name].concat());
    uuid::Builder::from_sha1_bytes(start).into_uuid().to_string()
}

/// As Python does: it skips foreign characters and stray padding, and stops at padding that ends a group.
pub fn base64_decode(text: &[u8]) -> Outcome<Vec<u8>> {
    let mut symbols = Vec::new();
    let mut padding = 0;
    for &byte in text {
        if byte.is_ascii_alphanumeric() || b"+/".contains(&byte) {
            symbols.push(byte);
            padding = 0;
        } else if byte == b'=' && symbols.len() % 4 > 1 {
            padding += 1;
            if (symbols.len() + padding).is_multiple_of(4) {
                break;
            }
        }
    }
    let lenient = GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true);
    let decoder = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        lenient.with_decode_padding_mode(DecodePaddingMode::Indifferent),
    );
    let decoded = decoder.decode(&symbols).ok().filter(|_| (symbols.len() + padding).is_multiple_of(4));
    decoded.ok_or_else(|| "the text is not base64: its length or padding is wrong".into())
}

fn all_bytes<'a>(arena: &'a Arena, value: Value<'a>) -> Value<'a> {
    let _level = budget::descend();
    match (value, value.as_items()) {
        (Value::Dict(dict), _) => {
            let key = |key: Value<'a>| key.as_bytes().map_or(key, Value::Bytes);
            arena.dict(dict.iter().map(|(name, value)| (key(name), all_bytes(arena, value)))).into()
        }
        (_, Some(items)) => arena.list(items.into_iter().map(|item| all_bytes(arena, item))),
        _ => value.as_bytes().map_or(value, Value::Bytes),
    }
}
