use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::crypto::SharedKey;
use super::event::{self, Event, Framing};
use super::zmtp::{self, Greeting, Header, Kind, Role};
use crate::model::pack::Map;

/// `salt.transport.frame.frame_msg_ipc(b"t\n\n\x80")`; `frame_msg` gives the same without the first four bytes.
const COUNTED_EVENT: &[u8] = b"\0\0\0\x12\x82\xa4head\x80\xa4body\xc4\x04t\n\n\x80";

#[test]
fn what_salt_sealed_opens_and_no_altered_copy_does() {
    // Crypticle({}, key).dumps({"a": 1})
    let key = SharedKey::from_text(BASE64.encode(Vec::from_iter(0..56)).as_bytes()).unwrap();
    let sealed = "ggZQcTRzLX1SXlDUnboykD7zIB5IRv+CDjsW0ZE8j/V1ytCZE9F7iP2851jRza0zZhgvRWvBXjYMzpBePCq3YA==";
    let sealed = BASE64.decode(sealed).unwrap();
    assert_eq!(key.open(&sealed).unwrap(), b"\x81\xa1a\x01");
    for at in 0..sealed.len() {
        let mut altered = sealed.clone();
        altered[at] ^= 1;
        assert_eq!((key.open(&altered), key.open(&sealed[..at])), (None, None));
    }
    assert_eq!(key.open(&key.seal(b"nonce", b"\x01").unwrap()).unwrap(), b"nonce\x01");
}

#[test]
fn what_is_sealed_in_place_opens_at_any_length() {
    let key = SharedKey::random().unwrap();
    for length in (0..40).chain(4070..4110) {
        let packed: Vec<_> = (0..=u8::MAX).cycle().take(length).collect();
        let sealed = key.seal_in_place(b"nonce", packed.clone()).unwrap();
        assert_eq!(key.open(&sealed), Some([b"nonce", &packed[..]].concat()));
    }
}

#[test]
fn an_event_is_taken_in_either_framing_once_it_is_whole() {
    for frame in [COUNTED_EVENT, &COUNTED_EVENT[4..]] {
        for end in 0..frame.len() {
            assert_eq!(Event::split_from(&mut &frame[..end], 100), Ok(None));
        }
        let mut rest = frame;
        let event = Event::split_from(&mut rest, 100).unwrap().unwrap();
        assert_eq!((event.tag(), rest), (&b"t"[..], &[][..]));
        for framing in [Framing::Bare, Framing::Counted] {
            let again = [&event.frame_start(framing), event.body()].concat();
            assert_eq!(Event::split_from(&mut again.as_slice(), 100).unwrap().as_ref(), Some(&event));
        }
    }
    assert_eq!(Event::split_from(&mut &b"\x7f\0\0\0"[..], 100), Err(event::Error::TooLong(100)));
    assert_eq!(Event::split_from(&mut &COUNTED_EVENT[4..], 17), Err(event::Error::TooLong(17)));
    for count in [0x11, 0x13] {
        let miscounted = [&[0, 0, 0, count], &COUNTED_EVENT[4..], b"\0"].concat();
        assert_eq!(Event::split_from(&mut miscounted.as_slice(), 100), Err(event::Error::Malformed));
    }
}

#[test]
fn a_long_event_loses_its_long_values_and_keeps_its_sender() {
    let data = Map::new().with("id", "web").with("return", Map::new().with("long", "x".repeat(2000)).with("ok", true));
    let event = Event::new("t", data, 1000).unwrap();
    let data = event.data().unwrap();
    let result = data.get("return").unwrap();
    assert_eq!((data.str("id"), result.get("long").unwrap().str()), (Some("web"), Some("VALUE_TRIMMED")));
    assert!(result.get("ok").unwrap().is_truthy());
}

#[test]
fn a_stranger_and_the_wrong_kind_of_socket_are_named() {
    assert_eq!(Greeting::parse(b"G"), Err(zmtp::Error::NotZmtp));
    let subscriber = b"\x05READY\x0bSocket-Type\0\0\0\x03SUB\x08Identity\0\0\0\x03web";
    assert_eq!(Role::Publisher.admit(subscriber), Ok(&b"web"[..]));
    assert_eq!(Role::Router.admit(subscriber), Err(zmtp::Error::SocketType));
    let terabyte = Header { kind: Kind::Last, length: 1 << 40 };
    assert_eq!(Header::parse(b"\x02\0\0\x01\0\0\0\0\0"), Ok(Some((terabyte, 9))));
}

#[test]
fn signatures_are_those_of_openssls_own_signer() {
    use super::crypto::{Hash, MasterKey, MinionKey};
    use openssl::hash::MessageDigest;

    let pem = MasterKey::generate_pem(2048, None).unwrap();
    let master = MasterKey::from_pem(pem.expose(), None).unwrap();
    let reference = openssl::pkey::PKey::private_key_from_pem(pem.expose()).unwrap();
    let public = MinionKey::from_pem(master.public_pem()).unwrap();
    for (hash, digest) in [(Hash::Sha1, MessageDigest::sha1()), (Hash::Sha224, MessageDigest::sha224())] {
        let expected = openssl::sign::Signer::new(digest, &reference).unwrap().sign_oneshot_to_vec(b"words").unwrap();
        assert_eq!(master.sign(hash, b"words").unwrap(), expected);
        assert!(public.signed(hash, b"words", &expected));
        assert!(!public.signed(hash, b"sword", &expected) && !public.signed(hash, b"words", &expected[1..]));
    }
}
