//! Which keys an SSH host may show, by OpenSSH's reading of `known_hosts`. libssh2 knows neither patterns nor
//! `@revoked`, and gives up at a line that it cannot read.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use openssl::hash::MessageDigest;
use openssl::pkey::PKey;
use openssl::sign::Signer;

use super::folder;
use crate::model::glob;

/// Below `cachedir`: what libgit2 takes for the home directory. The last part is the version of the layout.
pub const STAND_IN_HOME: &str = "saltern/ssh/v1";
const OWN_FILES: [&str; 2] = [".ssh/known_hosts", ".ssh/known_hosts2"];
const SYSTEM_FILES: [&str; 2] = ["/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2"];
const KEY_TYPES: [&str; 5] =
    ["ssh-ed25519", "ecdsa-sha2-nistp256", "ecdsa-sha2-nistp384", "ecdsa-sha2-nistp521", "ssh-rsa"];

/// The keys that are trusted and revoked for one host.
#[derive(Default)]
pub struct HostKeys {
    /// `host`, or `[host]:port`, as the URL spells it.
    label: String,
    trusted: Vec<Key>,
    revoked: Vec<Key>,
}

struct Key {
    kind: &'static str,
    bytes: Vec<u8>,
}

impl HostKeys {
    /// `None` if the URL is not one for SSH.
    pub fn for_url(url: &str) -> Option<Result<Self, String>> {
        let (host, port) = host_and_port(url)?;
        let own = std::env::home_dir().into_iter().flat_map(|home| OWN_FILES.map(|file| home.join(file)));
        let read = |path: PathBuf| match fs::read(&path) {
            Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned() + "\n"),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
            Err(error) => Err(format!("cannot read {}: {error}", path.display())),
        };
        let text: Result<String, _> = own.chain(SYSTEM_FILES.map(PathBuf::from)).map(read).collect();
        Some(text.map(|text| HostKeys::in_text(&text, host, port)))
    }

    fn in_text(text: &str, host: &str, port: u16) -> Self {
        let label = if port == 22 { host.to_owned() } else { format!("[{host}]:{port}") };
        let mut exact = HostKeys::named(text, &label);
        let portless = HostKeys::named(text, host);
        if exact.trusted.is_empty() {
            exact.trusted = portless.trusted;
        }
        exact.revoked.extend(portless.revoked);
        HostKeys { label, ..exact }
    }

    fn named(text: &str, name: &str) -> Self {
        let mut keys = HostKeys::default();
        let name = name.to_lowercase();
        for line in text.lines().filter(|line| !line.trim_start().starts_with('#')) {
            let words: Vec<_> = line.split_ascii_whitespace().collect();
            let (list, hosts, kind, encoded) = match words[..] {
                ["@revoked", hosts, kind, key, ..] => (&mut keys.revoked, hosts, kind, key),
                [hosts, kind, key, ..] => (&mut keys.trusted, hosts, kind, key),
                _ => continue,
            };
            let key = KEY_TYPES.into_iter().find(|known| *known == kind).zip(STANDARD.decode(encoded).ok());
            list.extend(key.filter(|_| lists(hosts, &name)).map(|(kind, bytes)| Key { kind, bytes }));
        }
        keys
    }

    pub fn judge(&self, shown: &[u8]) -> Result<(), String> {
        let is_in = |keys: &[Key]| keys.iter().any(|key| key.bytes == shown);
        let fault = match (is_in(&self.revoked), is_in(&self.trusted)) {
            (true, _) => "is marked @revoked in known_hosts",
            (_, true) => return Ok(()),
            _ if self.trusted.is_empty() => "is unknown; the host's key must be in ~/.ssh/known_hosts",
            _ => "is not one of those that known_hosts has for it",
        };
        let fingerprint = STANDARD.encode(openssl::sha::sha256(shown));
        Err(format!("the key of {}, SHA256:{}, {fault}", self.label, fingerprint.trim_end_matches('=')))
    }

    /// libgit2 asks a host for the types of key that it finds in this file. It is trusted with nothing else.
    pub fn hint(&self, stand_in_home: &Path) -> io::Result<()> {
        let path = stand_in_home.join(OWN_FILES[0]);
        DirBuilder::new().recursive(true).mode(0o700).create(stand_in_home.join(".ssh"))?;
        let lock = File::open(stand_in_home)?;
        lock.lock()?;
        let old = fs::read_to_string(&path).unwrap_or_default();
        let start = format!("{} ", self.label);
        let others = old.split_inclusive('\n').filter(|line| !line.starts_with(&start)).map(str::to_owned);
        let usable = self.trusted.iter().filter(|key| self.judge(&key.bytes).is_ok());
        // A whole key may be more than libssh2 reads in a line, and the type is all that counts.
        let own = usable.map(|key| format!("{start}{} {}\n", key.kind, STANDARD.encode(key.kind.repeat(2))));
        let new: std::collections::BTreeSet<String> = others.chain(own).collect();
        let new = String::from_iter(new);
        if new == old { Ok(()) } else { folder::replace(&path, &new, File::sync_all) }
    }
}

/// Of `ssh://user@host:port/path` or `user@host:path`.
fn host_and_port(url: &str) -> Option<(&str, u16)> {
    let place = match url.split_once("://") {
        Some((scheme, rest)) if scheme.split('+').any(|part| part.eq_ignore_ascii_case("ssh")) => {
            rest.split('/').next()?
        }
        Some(_) => return None,
        None => {
            let end = url.find("]:").map(|bracket| bracket + 1).or(url.find(':'))?;
            let place = Some(&url[..end]).filter(|place| !place.contains('/'))?;
            // libgit2 also takes `[user@host:port]:path`.
            let inner = place.rsplit_once('[').map(|(_, inner)| inner.trim_end_matches(']'));
            inner.filter(|inner| inner.matches(':').count() < 2).unwrap_or(place)
        }
    };
    let place = place.rsplit('@').next()?;
    let (host, port) = place.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).unwrap_or((place, ""));
    Some((host.trim_matches(['[', ']']), port.parse().unwrap_or(22)))
}

/// `hosts` is a hashed name, or patterns with commas between them.
fn lists(hosts: &str, name: &str) -> bool {
    if let Some(hashed) = hosts.strip_prefix("|1|") {
        return is_hash_of(hashed, name) == Some(true);
    }
    let fits = |pattern: &str| glob::matches(&pattern.to_lowercase().replace('[', "[[]"), name);
    hosts.split(',').any(fits) && !hosts.split(',').filter_map(|pattern| pattern.strip_prefix('!')).any(fits)
}

fn is_hash_of(hashed: &str, name: &str) -> Option<bool> {
    let (salt, digest) = hashed.split_once('|')?;
    let salt = PKey::hmac(&STANDARD.decode(salt).ok()?).ok()?;
    let ours = Signer::new(MessageDigest::sha1(), &salt).ok()?.sign_oneshot_to_vec(name.as_bytes()).ok()?;
    Some(STANDARD.encode(ours) == digest)
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_form_of_ssh_url_names_its_host() {
        let cases = [
            ("git@example.org:ops/pillar.git", Some(("example.org", 22))),
            ("example.org:2222/pillar", Some(("example.org", 22))),
            ("ssh://git@example.org:2222/a:b", Some(("example.org", 2222))),
            ("git+ssh://[::1]/pillar", Some(("::1", 22))),
            ("ssh://git@[::1]:2222/pillar", Some(("::1", 2222))),
            ("git@[::1]:pillar", Some(("::1", 22))),
            ("[git@example.org:2222]:pillar", Some(("example.org", 2222))),
            ("https://example.org:8443/pillar", None),
            ("/srv/git/a:b", None),
        ];
        for (url, expected) in cases {
            assert_eq!(super::host_and_port(url), expected, "{url}");
        }
    }
}
