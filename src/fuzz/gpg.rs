//! GnuPG's files and messages: a damaged key never gives a wrong secret or keeps a sound key from serving, and
//! nothing that is reported can forge a line of the log.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sequoia_openpgp::parse::Parse;
use sequoia_openpgp::serialize::Serialize;
use sequoia_openpgp::{Packet, PacketPile};

use super::{FOLDER, cases, files_in, seed};
use crate::model::Secret;
use crate::model::text::sanitize;
use crate::render::gpg::{self, Decrypted, KeyFile, KeyFormat, KeyRing, Plaintexts};

/// The words of the files that `tests/fuzz/gpg-seeds` makes, in the order of the choices.
const SORTS: [&str; 6] = ["keybox", "keyboxd", "exported", "agent", "packets", "armored"];
const PASSPHRASE: &str = "fuzz";
/// It is encrypted to both of the keys.
const MESSAGE: &[u8] = include_bytes!("../../tests/fuzz/message.asc");
const PLAINTEXT: &[u8] = b"plaintext";
const SECRET_BYTES: usize = 4096;

/// The keys of the pillar cases, without signatures, which take long to parse: secret packets, and public ones.
static KEYS: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    let [mut secret, mut public] = [Vec::new(), Vec::new()];
    let armored = include_bytes!("../../tests/pillar/cases/test-keys.asc");
    for packet in PacketPile::from_bytes(armored).unwrap().into_children() {
        let bare = match packet.clone() {
            Packet::SecretKey(key) => Packet::PublicKey(key.take_secret().0),
            Packet::SecretSubkey(key) => Packet::PublicSubkey(key.take_secret().0),
            _ => continue,
        };
        packet.serialize(&mut secret).unwrap();
        bare.serialize(&mut public).unwrap();
    }
    [secret, public]
});
static RING: LazyLock<KeyRing> = LazyLock::new(|| ring(&[(KeyFormat::Packets, &KEYS[0])]));

pub fn check(choice: usize, data: &[u8]) {
    let [secret, public] = KEYS.each_ref().map(|keys| (KeyFormat::Packets, keys.as_slice()));
    match SORTS[choice % SORTS.len()] {
        "keybox" => assert!(opens(&[(KeyFormat::Keybox, data), secret])),
        "keyboxd" => assert!(opens(&[(KeyFormat::Keyboxd, data), secret])),
        "exported" => _ = opens(&[(KeyFormat::Packets, data)]),
        "agent" => _ = opens(&[public, (KeyFormat::Agent, data)]),
        "packets" => {
            let digits = BASE64_STANDARD.encode(data);
            decrypt(&RING, format!("-----BEGIN PGP MESSAGE-----\n\n{digits}\n-----END PGP MESSAGE-----").as_bytes());
        }
        _ => _ = decrypt(&RING, data),
    }
}

fn ring(files: &[(KeyFormat, &[u8])]) -> KeyRing {
    let file = |&(format, content): &(_, &[u8])| KeyFile { name: "file".into(), format, content: Secret::new(content) };
    KeyRing::new(&Vec::from_iter(files.iter().map(file)), Some(&Secret::new(PASSPHRASE)), Vec::new())
}

fn opens(files: &[(KeyFormat, &[u8])]) -> bool {
    let ring = ring(files);
    for problem in ring.problems().iter() {
        assert_eq!(sanitize(problem), **problem);
    }
    let decrypted = decrypt(&ring, MESSAGE);
    assert_eq!(decrypted.failures.is_empty(), *decrypted.text == PLAINTEXT);
    decrypted.failures.is_empty()
}

fn decrypt(ring: &KeyRing, text: &[u8]) -> Decrypted {
    let decrypted = gpg::decrypt_text(ring, &Plaintexts::new(SECRET_BYTES), text, SECRET_BYTES);
    assert_eq!(decrypted.secrets.len() + decrypted.failures.len(), gpg::messages(text).count());
    assert!(decrypted.secrets.iter().all(|secret| (1..=SECRET_BYTES).contains(&secret.expose().len())));
    for error in decrypted.failures.iter().map(|failure| failure.error.to_string()) {
        assert_eq!(sanitize(&error), error);
    }
    decrypted
}

pub fn seeds() -> Vec<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let made = Command::new(Path::new(FOLDER).join("gpg-seeds")).arg(folder.path()).arg(PASSPHRASE).output().unwrap();
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    let choice = |name: &str| SORTS.iter().position(|sort| name.split('-').next() == Some(sort)).unwrap();
    let mut seeds: Vec<_> = files_in(folder.path()).iter().map(|(name, file)| seed(choice(name), file)).collect();
    // Or their mutations would never reach the code that uses a key.
    assert!(seeds.iter().filter(|seed| seed[0] == 2).all(|seed| opens(&[(KeyFormat::Packets, &seed[1..])])));
    let texts = cases::texts().into_iter().filter(|text| gpg::has_message(text.as_bytes()));
    let unindented = texts.map(|text| Vec::from_iter(text.lines().map(str::trim_start)).join("\n"));
    seeds.extend(unindented.map(|text| seed(choice("armored"), text)));
    seeds
}
