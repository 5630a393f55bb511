//! Requests: msgpack against another reader, envelopes and the names and keys in them, and sealed loads.

use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use openssl::hash::MessageDigest;
use openssl::pkey::PKey;
use openssl::sign::Signer;
use serde::de::IgnoredAny;

use super::{BUDGET, seed};
use crate::model::pack::{Bin, Map, Pack, Verbatim};
use crate::model::{Arena, Fields, Jid, MinionId, Packed, RelPath, SaltEnv, msgpack};
use crate::wire::crypto::{Hash, MasterKey, MinionKey, SharedKey, tidy_pem};
use crate::wire::envelope::{self, ClearCommand, Content, Envelope, MinionCommand};

const KEY_BYTES: [u8; 56] = [7; 56];
static KEY: LazyLock<SharedKey> =
    LazyLock::new(|| SharedKey::from_text(BASE64_STANDARD.encode(KEY_BYTES).as_bytes()).unwrap());

pub fn check(choice: usize, data: &[u8]) {
    match choice % 4 {
        0 => value(data),
        1 => request(data),
        2 => {
            assert_eq!(KEY.open(&KEY.seal(b"", data).unwrap()).as_deref(), Some(data));
            request(&sealed(data));
        }
        _ => {
            // A minion has the key, so it can vouch for any ciphertext.
            let key = PKey::hmac(&KEY_BYTES[24..]).unwrap();
            let mac = Signer::new(MessageDigest::sha256(), &key).unwrap().sign_oneshot_to_vec(data).unwrap();
            assert!(KEY.open(&[data, &mac].concat()).is_none_or(|plain| plain.len() < data.len()));
        }
    }
}

fn value(data: &[u8]) {
    let mut rest = data;
    let mut their_rest = data;
    let packed = match Packed::split_from(&mut rest) {
        Err(msgpack::Error::TooDeep) => return,
        outcome => outcome.ok(),
    };
    let theirs = rmp_serde::from_read::<_, IgnoredAny>(&mut their_rest);
    assert_eq!(packed.map(|_| rest), theirs.ok().map(|_| their_rest));
    let Some(packed) = packed else { return };
    let cut = &packed.raw()[..packed.raw().len() - 1];
    assert_eq!(Packed::parse(cut), Err(msgpack::Error::Incomplete));

    let copy = packed.packed();
    let copy = Packed::parse(&copy).unwrap();
    assert_eq!((copy.items().count(), copy.entries().count()), (packed.items().count(), packed.entries().count()));
    _ = BUDGET.run(|| {
        let arena = Arena::default();
        let value = packed.to_value(&arena);
        let again = Packed::parse(arena.slice(&value.packed())).unwrap();
        assert_eq!([copy, again].map(|other| other.to_value(&arena).to_string()), [(); 2].map(|()| value.to_string()));
    });
}

fn request(frame: &[u8]) {
    match Envelope::parse(frame).map(|envelope| envelope.content) {
        Ok(Content::Clear(fields)) => load(&fields),
        Ok(Content::Sealed(sealed)) => _ = KEY.open(sealed.load).map(|plain| Fields::parse(&plain).map(|f| load(&f))),
        Err(_) => {}
    }
}

fn load(fields: &Fields<'_>) {
    _ = (ClearCommand::of(fields), MinionCommand::of(fields), envelope::nonce(fields));
    let copy = Map::copy_of(fields, &[]).finish();
    let copy = Fields::parse(&copy).unwrap();
    assert!(copy.iter().map(|(name, _)| name).eq(fields.iter().map(|(name, _)| name)));
    for (name, value) in fields.iter() {
        assert_eq!(
            (copy.bytes(name), copy.int(name), copy.flag(name)),
            (value.bytes(), value.int(), value.is_truthy())
        );
        value.str().into_iter().for_each(names);
    }
    if let Some(Ok(key)) = fields.bytes("pub").map(|pem| MinionKey::from_pem(&tidy_pem(pem))) {
        let token = fields.bytes("token").unwrap_or_default();
        _ = (key.made_token(token), key.signed(Hash::Sha1, b"", token));
        _ = [Hash::Sha1, Hash::Sha224].map(|hash| key.encrypt(hash, &KEY.text()));
    }
}

/// No name that passes leads out of a directory.
fn names(text: &str) {
    let passed = [
        MinionId::new(text).map(|name| name.to_string()),
        Jid::new(text).map(|name| name.to_string()),
        SaltEnv::new(text).map(|name| name.to_string()),
        RelPath::new(text).map(|name| name.to_string()),
    ];
    for name in passed.into_iter().flatten() {
        assert!(!name.contains('\0') && name.split('/').all(|part| !["", ".", ".."].contains(&part)), "{name:?}");
    }
}

fn sealed(load: &[u8]) -> Vec<u8> {
    let envelope = Map::new().with("enc", "aes").with("load", Bin(&KEY.seal(b"", load).unwrap()));
    envelope.with("version", envelope::VERSION).with("id", "web").with("enc_algo", "OAEP-SHA224").finish()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let key = MasterKey::from_pem(MasterKey::generate_pem(1024, None).unwrap().expose(), None).unwrap();
    let sign_in = Map::new().with("cmd", "_auth").with("id", "web").with("nonce", "n").with("pub", key.public_pem());
    let sign_in = Envelope::clear(sign_in.with("token", Bin(&key.vouch_for(&KEY).unwrap())));
    let scalars = b"\x9c\xc0\xc3\xff\xd1\xff8\xcf\xff\xff\xff\xff\xff\xff\xff\xff\xca?\xf8\0\0\xcb\x7f\xf8\0\0\0\0\0\0\
        \xc4\x01\xff\xd9\x02\xc3\xa9\xd4\x01a\xc7\x18N20260101T12:00:00.000000\xde\0\x02\x01\x90\x91\x01\x80";
    let load = Map::new().with("cmd", "_return").with("jid", "20260101120000123456_7").with("path", "a/./b//c");
    let load = load.with("return", Verbatim(scalars)).finish();
    let ciphertext = KEY.seal(b"", &load).unwrap();
    vec![
        seed(0, scalars),
        seed(0, &load),
        seed(0, [vec![0x91; 240], vec![0x80]].concat()),
        seed(1, sign_in),
        seed(1, sealed(&load)),
        seed(2, &load),
        seed(3, &ciphertext[..ciphertext.len() - 32]),
    ]
}
