//! Homes and messages are made by the `gpg` on the path, which is also the judge of what should decrypt.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::*;
use crate::render::gpg::{Error, Obstacle, Plaintexts, decrypt_text, has_message};

const LIMIT: usize = 1 << 20;
const PASSPHRASE: &str = "pä55 phrase";

struct Home(TempDir);

impl Home {
    fn new() -> Home {
        let home = Home(TempDir::new().unwrap());
        fs::set_permissions(home.0.path(), fs::Permissions::from_mode(0o700)).unwrap();
        home.write("gpg-agent.conf", "s2k-count 70001\n");
        home
    }

    /// Adds a signing key with one subkey, and gives the subkey's id.
    fn generate(&self, name: &str, algorithm: &str, passphrase: &str) -> String {
        self.gpg(&["--passphrase", passphrase, "--quick-gen-key", name, "ed25519", "sign", "1d"], b"");
        let primary = self.listed(name, "fpr", 9);
        self.gpg(&["--passphrase", passphrase, "--quick-add-key", &primary, algorithm, "encr", "1d"], b"");
        self.listed(name, "sub", 4)
    }

    fn listed(&self, name: &str, record: &str, field: usize) -> String {
        let listing = String::from_utf8(self.gpg(&["--with-colons", "--list-keys", name], b"")).unwrap();
        listing.lines().find(|line| line.starts_with(record)).unwrap().split(':').nth(field).unwrap().into()
    }

    fn encrypt(&self, options: &str, plaintext: &[u8]) -> String {
        let arguments: Vec<_> = options.split(' ').chain(["--armor", "--encrypt", "--trust-model=always"]).collect();
        String::from_utf8(self.gpg(&arguments, plaintext)).unwrap()
    }

    fn gpg(&self, arguments: &[&str], input: &[u8]) -> Vec<u8> {
        let output = self.run(arguments, input);
        assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    fn run(&self, arguments: &[&str], input: &[u8]) -> std::process::Output {
        let mut gpg = Command::new("gpg");
        gpg.arg("--homedir").arg(self.0.path()).args(["--batch", "--pinentry-mode=loopback"]).args(arguments);
        let mut child = gpg.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output().unwrap()
        })
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        fs::write(&path, content).unwrap();
        path
    }

    fn open(&self, passphrase: Option<&str>) -> GpgHome {
        GpgHome::new(self.0.path().into(), passphrase.map(|text| self.write("passphrase", format!("{text}\r\n"))))
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        _ = Command::new("gpgconf").arg("--homedir").arg(self.0.path()).args(["--kill", "all"]).output();
    }
}

fn decrypt(home: &GpgHome, text: &str) -> Result<Vec<u8>, Error> {
    let mut decrypted = decrypt_text(&home.key_ring(), &Plaintexts::new(LIMIT), text.as_bytes(), LIMIT);
    decrypted.failures.pop().map_or(Ok(decrypted.text.to_vec()), |failure| Err(failure.error))
}

fn armored(packets: &[u8]) -> String {
    use base64::Engine;
    let digits = base64::engine::general_purpose::STANDARD.encode(packets);
    format!("-----BEGIN PGP MESSAGE-----\n\n{digits}\n-----END PGP MESSAGE-----")
}

#[test]
fn every_kind_of_home_decrypts() {
    let made = Home::new();
    let algorithms = ["cv25519", "rsa2048", "nistp256", "nistp521"];
    let messages = algorithms.map(|name| {
        made.generate(name, name, "");
        made.encrypt(&format!("-r {name}"), name.as_bytes())
    });
    let exported = made.gpg(&["--export-secret-keys"], b"");
    let [imported, old_files, secring, asc] = [(); 4].map(|()| Home::new());
    imported.gpg(&["--import"], &exported);
    old_files.write("pubring.gpg", "");
    old_files.write("gpg-agent.conf", "disable-extended-key-format\n");
    old_files.gpg(&["--import"], &exported);
    old_files.gpg(&["--decrypt"], messages[1].as_bytes());
    secring.write("secring.gpg", &exported);
    let blocks =
        algorithms.map(|name| String::from_utf8(made.gpg(&["-a", "--export-secret-keys", name], b"")).unwrap());
    asc.write("keys.asc", format!("\u{feff}{}", blocks.concat().replace('\n', "\r\n")));

    for (index, home) in [&made, &imported, &old_files, &secring, &asc].map(|home| home.open(None)).iter().enumerate() {
        assert_eq!(home.key_ring().problems(), [""; 0], "home {index}");
        for (name, message) in algorithms.iter().zip(&messages) {
            assert_eq!(decrypt(home, message), Ok(name.as_bytes().into()), "home {index}");
        }
    }
}

#[test]
fn an_expired_primary_key_bound_with_sha1_decrypts() {
    let home = Home::new();
    home.write("gpg.conf", "faked-system-time 20150101T000000!\ncert-digest-algo SHA1\nallow-weak-key-signatures\n");
    home.gpg(&["--passphrase", "", "--quick-gen-key", "old", "rsa2048", "sign,encr", "1d"], b"");
    assert_eq!(decrypt(&home.open(None), &home.encrypt("-r old", b"still")), Ok(b"still".into()));
}

#[test]
fn locked_keys_need_their_passphrase() {
    for (algorithm, agent_option) in [("cv25519", ""), ("rsa2048", "disable-extended-key-format")] {
        let [made, imported, asc] = [(); 3].map(|()| Home::new());
        made.write("gpg-agent.conf", format!("s2k-count 70001\n{agent_option}\n"));
        let key_id = made.generate("locked", algorithm, PASSPHRASE);
        let message = made.encrypt("-r locked", b"open");
        let exported = made.gpg(&["--passphrase", PASSPHRASE, "-a", "--export-secret-keys"], b"");
        imported.gpg(&["--import"], &exported);
        asc.write("key.asc", &exported);
        for (index, home) in [&made, &imported, &asc].into_iter().enumerate() {
            for (passphrase, obstacle) in [(None, Obstacle::Locked), (Some("wrong"), Obstacle::WrongPassphrase)] {
                let home = home.open(passphrase);
                assert_eq!(home.key_ring().problems(), [format!("secret key {key_id} {obstacle}")]);
                assert_eq!(decrypt(&home, &message), Err(Error::UnusableKey { key_id: key_id.clone(), obstacle }));
            }
            assert_eq!(decrypt(&home.open(Some(PASSPHRASE)), &message), Ok(b"open".into()), "{algorithm} {index}");
        }
    }
}

#[test]
fn follows_imports_and_deletions_and_so_does_the_cache() {
    let [made, home] = [(); 2].map(|()| Home::new());
    let key_id = made.generate("late", "cv25519", "");
    let message = made.encrypt("-r late", b"here");
    let watched = home.open(None);
    let cache = Plaintexts::new(LIMIT);
    let errors = || {
        let decrypted = decrypt_text(&watched.key_ring(), &cache, message.as_bytes(), LIMIT);
        // Take the path of a home that has long been at rest, where only the stamps can show a change.
        Arc::get_mut(watched.loaded.write().as_mut().unwrap()).unwrap().settled = true;
        decrypted.failures.iter().map(|failure| failure.error.to_string()).collect::<String>()
    };
    assert!(errors().contains(&key_id));
    home.gpg(&["--import"], &made.gpg(&["--export-secret-keys"], b""));
    assert_eq!(errors(), "");
    let generation = watched.key_ring().generation();
    home.write("unrelated", "");
    assert_eq!(watched.key_ring().generation(), generation);
    assert_eq!(errors(), "");
    home.gpg(&["--yes", "--delete-secret-keys", &home.listed("late", "fpr", 9)], b"");
    assert!(errors().contains(&key_id));
}

#[test]
fn damaged_files_are_named_and_the_rest_still_serves() {
    let home = Home::new();
    home.generate("good", "cv25519", "");
    let message = home.encrypt("-r good", b"fine");
    let keybox = fs::read(home.0.path().join("pubring.kbx")).unwrap();
    home.write("pubring.kbx", [&keybox[..], b"\xff\xff\xff\xff\x02"].concat());
    home.write("private-keys-v1.d/bad.key", "(11:private-key(3:rsa");
    let opened = home.open(None);
    assert_eq!(decrypt(&opened, &message), Ok(b"fine".into()));
    assert!(matches!(opened.key_ring().problems(), [a, b] if a.contains("pubring.kbx") && b.contains("bad.key")));
    fs::remove_file(home.0.path().join("pubring.kbx")).unwrap();
    assert!(opened.key_ring().problems().concat().contains("without its public key"));
}

#[test]
fn messages_read_as_gpg_prints_them() {
    let home = Home::new();
    home.generate("first", "cv25519", "");
    home.generate("second", "cv25519", "");
    let opened = home.open(None);
    let options = "-r first,-r first -r second,-R second,-r first --sign,-r first -z0,-r first --textmode";
    let ciphers = ["AES", "3DES", "CAST5"].map(|name| format!("-r first --cipher-algo {name}"));
    let packings = ["zip", "zlib", "bzip2"].map(|name| format!("-r first --compress-algo {name}"));
    home.write("gpg.conf", "ignore-invalid-option allow-old-cipher-algos\nallow-old-cipher-algos\n");
    for options in options.split(',').chain(ciphers.iter().chain(&packings).map(String::as_str)) {
        let message = home.encrypt(options, &b"a\r\nb\n\xff".repeat(3000));
        assert!(decrypt(&opened, &message) == Ok(home.run(&["--decrypt"], message.as_bytes()).stdout), "{options}");
    }
}

#[test]
fn armor_passes_exactly_when_gpg_prints_the_secret() {
    let home = Home::new();
    home.generate("key", "cv25519", "");
    let opened = home.open(None);
    let mut passed = 0;
    let mut refused = 0;
    for plaintext in ["a", "ab", "abc"] {
        let message = home.encrypt("-r key -z0", plaintext.as_bytes()).trim_end().to_owned();
        let checksum = &message[message.rfind("\n=").unwrap()..][..6];
        let edits = [
            ("\n", "\n    "),
            ("\n", "\r\n"),
            ("\n", "\n\n"),
            ("\n", " "),
            ("\n\n", "\n"),
            ("\n\n", " \n\n"),
            ("\n\n", " x\n\n"),
            ("\n\n", "\nVersion: 1\nOdd:\n\n"),
            ("\n\n", "\nVersion: 1\n"),
            ("\n\n", "\nVersion:1\n\n"),
            ("\n\n", "\n\nVersion: 1\n\n"),
            ("\n\n", "\n\n!"),
            ("\n\n", "\n\nA"),
            (checksum, ""),
            (checksum, "\n=AAAA"),
            (checksum, "\n=AA"),
        ];
        for edited in edits.map(|(old, new)| message.replace(old, new)) {
            let prints = home.run(&["--decrypt"], edited.as_bytes()).stdout == plaintext.as_bytes();
            // Whether gpg reads on without a checksum depends on its version and on the padding.
            let lacks_checksum = edited == message.replace(checksum, "");
            // For a cut checksum gpg may print the secret and then fail, which counts as a failure here.
            let expected = (lacks_checksum || prints && !edited.contains("\n=AA\n")).then(|| plaintext.into());
            assert_eq!(decrypt(&opened, &edited).ok(), expected, "{edited}");
            *(if prints { &mut passed } else { &mut refused }) += 1;
        }
    }
    assert!(passed > 10 && refused > 10);
}

#[test]
fn replaces_spans_as_salt_does() {
    let [home, stranger] = [(); 2].map(|()| Home::new());
    home.generate("key", "cv25519", "");
    let wanted = vec![stranger.generate("other", "cv25519", "")];
    let good = home.encrypt("-r key", b"x\\n\n");
    let bad = stranger.encrypt("-r other", b"y");
    let text = format!("<{}|{}\n", good.trim_end().replace('\n', "\\n"), bad.trim_end().replace('\n', "\\n"));
    let decrypted = decrypt_text(&home.open(None).key_ring(), &Plaintexts::new(LIMIT), text.as_bytes(), LIMIT);
    assert_eq!(*decrypted.text, format!("<x\\n\n|{}", bad.trim_end()).into_bytes());
    assert_eq!(decrypted.secrets, [Arc::new(Secret::new("x\\n\n"))]);
    let failures: Vec<_> = decrypted.failures.into_iter().map(|failure| (failure.offset, failure.error)).collect();
    assert_eq!(failures, [(text.find('|').unwrap() + 1, Error::NoKey { wanted })]);

    let unfinished = "-----BEGIN PGP MESSAGE-----\n\n";
    assert!(has_message(good.as_bytes()) && !has_message(unfinished.as_bytes()));
    assert_eq!(decrypt(&home.open(None), unfinished), Ok(unfinished.into()));
}

#[test]
fn empty_huge_and_altered_messages_fail() {
    let home = Home::new();
    home.generate("key", "cv25519", "");
    let opened = home.open(None);
    assert_eq!(decrypt(&opened, &home.encrypt("-r key", b"")), Err(Error::Empty));
    assert_eq!(decrypt(&opened, &home.encrypt("-r key", &vec![0; LIMIT])).map(|text| text.len()), Ok(LIMIT));
    assert_eq!(decrypt(&opened, &home.encrypt("-r key", &vec![0; LIMIT + 1])), Err(Error::TooLarge { limit: LIMIT }));

    let packets = home.gpg(&["-r", "key", "-z0", "--encrypt"], b"unchanged");
    assert_eq!(decrypt(&opened, &armored(&packets)), Ok(b"unchanged".into()));
    for at in 0..packets.len() {
        assert!(decrypt(&opened, &armored(&packets[..at])).is_err(), "cut at {at}");
        let mut altered = packets.clone();
        altered[at] ^= 1;
        let outcome = decrypt(&opened, &armored(&altered));
        assert!(outcome.as_ref().ok().is_none_or(|text| text == b"unchanged"), "changed at {at}");
        if at >= packets.len() - 30 {
            assert_eq!(outcome, Err(Error::Integrity), "changed at {at}");
        }
    }
}

#[test]
fn compressed_packets_that_are_only_skipped_count_against_the_limit() {
    let packet = |tag: u8, body: &[u8]| [&[0xc0 | tag, 0xff][..], &(body.len() as u32).to_be_bytes(), body].concat();
    let padded = |count: usize| {
        let mut compressed = flate2::write::ZlibEncoder::new(vec![2], flate2::Compression::fast());
        compressed.write_all(&packet(21, &vec![0; LIMIT / 4]).repeat(count)).unwrap();
        compressed.write_all(&packet(11, b"b\0\0\0\0\0text")).unwrap();
        armored(&packet(8, &compressed.finish().unwrap()))
    };
    let home = Home::new();
    assert_eq!(decrypt(&home.open(None), &padded(1)), Ok(b"text".into()));
    assert_eq!(decrypt(&home.open(None), &padded(5)), Err(Error::TooLarge { limit: LIMIT }));
}
