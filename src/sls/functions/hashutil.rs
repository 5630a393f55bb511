//! `hashutil.*`, but for the one that writes a file.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::arguments::{bytes, text, text_or};
use super::{Function, Outcome};
use crate::model::text::{hex, shorten};
use crate::model::{Arena, Value};
use crate::render::jinja::Args;
use crate::render::jinja::encodings::{self, base64_decode, hmac};
use crate::sls::location::Location;
use crate::sls::scope::Scope;

/// What fills a line of MIME's base64.
const BYTES_PER_LINE: usize = 57;

pub const FUNCTIONS: &[(&str, Function)] = &[
    ("hashutil.md5_digest", |scope, args| digest(scope.arena, "md5", input("hashutil.md5_digest", &args)?)),
    ("hashutil.sha256_digest", |scope, args| digest(scope.arena, "sha256", input("hashutil.sha256_digest", &args)?)),
    ("hashutil.sha512_digest", |scope, args| digest(scope.arena, "sha512", input("hashutil.sha512_digest", &args)?)),
    ("hashutil.digest", |scope, args| {
        let ([data], [name]) = args.split("hashutil.digest", ["instr"], ["checksum"])?;
        digest(scope.arena, checksum(name)?, bytes("instr", data)?)
    }),
    ("hashutil.digest_file", |scope, args| {
        let ([path], [name]) = args.split("hashutil.digest_file", ["infile"], ["checksum"])?;
        digest(scope.arena, checksum(name)?, read(scope, path)?)
    }),
    ("hashutil.base64_b64encode", |scope, args| {
        Ok(scope.arena.str(BASE64_STANDARD.encode(input("hashutil.base64_b64encode", &args)?)))
    }),
    ("hashutil.base64_encodestring", |scope, args| {
        Ok(in_lines(scope.arena, input("hashutil.base64_encodestring", &args)?))
    }),
    ("hashutil.base64_encodefile", |scope, args| {
        Ok(in_lines(scope.arena, read(scope, args.exactly("hashutil.base64_encodefile", ["fname"])?[0])?))
    }),
    ("hashutil.base64_b64decode", |scope, args| decode(scope.arena, input("hashutil.base64_b64decode", &args)?)),
    ("hashutil.base64_decodestring", |scope, args| decode(scope.arena, input("hashutil.base64_decodestring", &args)?)),
    ("hashutil.hmac_compute", |scope, args| {
        let [message, key] = args.exactly("hashutil.hmac_compute", ["string", "shared_secret"])?;
        Ok(scope.arena.str(hex(&hmac(bytes("shared_secret", key)?, bytes("string", message)?))))
    }),
    ("hashutil.hmac_signature", |_, args| {
        let [message, key, claimed] =
            args.exactly("hashutil.hmac_signature", ["string", "shared_secret", "challenge_hmac"])?;
        let signature = BASE64_STANDARD.encode(hmac(bytes("shared_secret", key)?, bytes("string", message)?));
        Ok((signature.as_bytes() == bytes("challenge_hmac", claimed)?).into())
    }),
];

pub fn digest<'a>(arena: &'a Arena, algorithm: &str, data: &[u8]) -> Outcome<'a> {
    Ok(arena.str(encodings::digest(algorithm, data)?))
}

fn input<'a>(function: &str, args: &Args<'a>) -> Result<&'a [u8], String> {
    bytes("instr", args.exactly(function, ["instr"])?[0])
}

fn read<'a>(scope: &Scope<'_, 'a>, path: Value<'a>) -> Result<&'a [u8], String> {
    Location::new(scope.compilation, text("the path", path)?)?.read()
}

fn checksum(name: Option<Value<'_>>) -> Result<&str, String> {
    match text_or("checksum", name, "md5")? {
        name @ ("md5" | "sha256" | "sha512") => Ok(name),
        other => Err(format!("the checksum '{}' is not md5, sha256 or sha512", shorten(other))),
    }
}

fn in_lines<'a>(arena: &'a Arena, data: &[u8]) -> Value<'a> {
    arena.str(data.chunks(BYTES_PER_LINE).map(|line| BASE64_STANDARD.encode(line) + "\n").collect::<String>())
}

fn decode<'a>(arena: &'a Arena, text: &[u8]) -> Outcome<'a> {
    Ok(Value::from_bytes(arena.slice(&base64_decode(text)?)))
}
