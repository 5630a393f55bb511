//! Reads a GnuPG home, and reads it again when it has changed. Never writes to it.

#[cfg(test)]
mod tests;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use openssl::sha::Sha256;
use parking_lot::{Mutex, RwLock};

use crate::config::Config;
use crate::model::Secret;
use crate::model::text::sanitize;
use crate::render::gpg::{KeyFile, KeyFormat, KeyRing};

const MOST_FILE_BYTES: u64 = 64 << 20;
/// File times are coarse: a file this young may change again without its times showing it.
const SETTLING_SECONDS: u64 = 2;

/// A GnuPG home, with the key ring that was last read from it.
pub struct GpgHome {
    dir: PathBuf,
    passphrase_file: Option<PathBuf>,
    loaded: RwLock<Option<Arc<Loaded>>>,
    loading: Mutex<()>,
    has_stand_ins: bool,
}

struct Loaded {
    ring: Arc<KeyRing>,
    digest: [u8; 32],
    watched: Vec<(PathBuf, Option<Stamp>)>,
    settled: bool,
}

#[derive(PartialEq)]
struct Stamp {
    inode: u64,
    bytes: u64,
    changed: (i64, i64),
}

/// One pass over the home.
#[derive(Default)]
struct Reading {
    files: Vec<KeyFile>,
    passphrase: Option<Secret>,
    problems: Vec<String>,
    /// A read may fail for a passing cause, such as too many open files, so it is tried again.
    failed: bool,
    watched: Vec<(PathBuf, Option<Stamp>)>,
}

impl GpgHome {
    pub fn new(dir: PathBuf, passphrase_file: Option<PathBuf>) -> Self {
        GpgHome { dir, passphrase_file, loaded: RwLock::new(None), loading: Mutex::new(()), has_stand_ins: false }
    }

    pub fn of(config: &Config) -> Self {
        GpgHome::new(config.pillar.gpg_keydir.clone(), config.gpg_passphrase_file.clone())
    }

    /// It reads nothing, and always gives a ring [with stand-ins](KeyRing::with_stand_ins).
    pub fn with_stand_ins(ids: Option<Vec<String>>) -> Self {
        let ring = Arc::new(KeyRing::with_stand_ins(ids));
        let loaded = Some(Arc::new(Loaded { ring, digest: [0; 32], watched: Vec::new(), settled: true })).into();
        GpgHome { loaded, has_stand_ins: true, ..GpgHome::new(PathBuf::new(), None) }
    }

    pub fn has_stand_ins(&self) -> bool {
        self.has_stand_ins
    }

    /// Of the keys that can decrypt. An error if there are none because some cannot be read.
    pub fn key_ids(&self) -> Result<Vec<String>, String> {
        let ring = self.key_ring();
        match ring.problems().first().filter(|_| ring.ids().is_empty()) {
            Some(problem) => Err(format!("cannot tell the ids of the master's keys: {problem}")),
            None => Ok(ring.ids()),
        }
    }

    pub fn directory(&self) -> &Path {
        &self.dir
    }

    /// An error if one of them cannot be read.
    pub fn files(&self) -> Result<Vec<KeyFile>, String> {
        let Reading { files, problems, .. } = Reading::of(&self.dir, None);
        problems.into_iter().next().map_or(Ok(files), Err)
    }

    /// The keys as they are on disk now. Costs one `stat` for each key file unless something has changed.
    pub fn key_ring(&self) -> Arc<KeyRing> {
        let last = self.loaded.read().clone();
        if let Some(last) = last.filter(|last| last.is_current()) {
            return last.ring.clone();
        }
        let _alone = self.loading.lock();
        let reading = Reading::of(&self.dir, self.passphrase_file.as_deref());
        let digest = reading.digest();
        // Every run of gpg touches the directory; the same keys keep their generation, and so their plaintexts.
        let same = self.loaded.read().as_ref().filter(|last| last.digest == digest).map(|last| last.ring.clone());
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs().cast_signed());
        let mut stamps = reading.watched.iter().filter_map(|(_, stamp)| stamp.as_ref());
        let settled = stamps.all(|stamp| now.abs_diff(stamp.changed.0) >= SETTLING_SECONDS);
        let settled = settled && !reading.failed;
        let ring = same
            .unwrap_or_else(|| Arc::new(KeyRing::new(&reading.files, reading.passphrase.as_ref(), reading.problems)));
        *self.loaded.write() = Some(Arc::new(Loaded { ring: ring.clone(), digest, watched: reading.watched, settled }));
        ring
    }
}

impl Loaded {
    fn is_current(&self) -> bool {
        self.settled && self.watched.iter().all(|(path, stamp)| Stamp::of(path) == *stamp)
    }
}

impl Stamp {
    fn of(path: &Path) -> Option<Stamp> {
        let file = fs::metadata(path).ok()?;
        Some(Stamp { inode: file.ino(), bytes: file.len(), changed: (file.ctime(), file.ctime_nsec()) })
    }
}

impl Reading {
    fn of(dir: &Path, passphrase_file: Option<&Path>) -> Reading {
        let mut reading = Reading::default();
        let agent_dir = dir.join("private-keys-v1.d");
        // Once GnuPG has moved the keys of secring.gpg it ignores that file, so keys deleted since are still in it.
        let migrated = dir.join(".gpg-v21-migrated").exists() && agent_dir.exists();
        for path in reading.list(dir) {
            match path.file_name().unwrap_or_default().as_encoded_bytes() {
                b"pubring.kbx" => reading.add(&path, KeyFormat::Keybox),
                b"pubring.gpg" | [.., b'.', b'a', b's', b'c'] => reading.add(&path, KeyFormat::Packets),
                b"secring.gpg" if !migrated => reading.add(&path, KeyFormat::Packets),
                b"public-keys.d" => reading.add(&path.join("pubring.db"), KeyFormat::Keyboxd),
                _ => {}
            }
        }
        for path in reading.list(&agent_dir) {
            if path.extension().is_some_and(|extension| extension == "key") {
                reading.add(&path, KeyFormat::Agent);
            }
        }
        reading.passphrase = passphrase_file.and_then(|path| reading.read(path)).map(|file| first_line(&file));
        reading
    }

    /// A missing directory is no problem: most sites have no secrets.
    fn list(&mut self, dir: &Path) -> Vec<PathBuf> {
        self.watched.push((dir.into(), Stamp::of(dir)));
        let listed: io::Result<Vec<_>> = fs::read_dir(dir).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
        let mut paths = listed.unwrap_or_else(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                self.cannot_read(dir, &error);
            }
            Vec::new()
        });
        paths.sort();
        paths
    }

    fn add(&mut self, path: &Path, format: KeyFormat) {
        if let Some(content) = self.read(path) {
            self.files.push(KeyFile { name: sanitize(&path.to_string_lossy()).into(), format, content });
        }
    }

    fn read(&mut self, path: &Path) -> Option<Secret> {
        self.watched.push((path.into(), Stamp::of(path)));
        read_regular_file(path).inspect_err(|error| self.cannot_read(path, error)).ok()
    }

    fn cannot_read(&mut self, path: &Path, error: &io::Error) {
        self.failed = true;
        let hint = if error.kind() == io::ErrorKind::PermissionDenied { "; give it to the master's user" } else { "" };
        self.problems.push(format!("cannot read {}: {error}{hint}", sanitize(&path.to_string_lossy())));
    }

    fn digest(&self) -> [u8; 32] {
        let files = self.files.iter().flat_map(|file| [file.name.as_bytes(), file.content.expose()]);
        let problems = self.problems.iter().map(String::as_bytes);
        let mut hash = Sha256::new();
        for part in files.chain(problems).chain(self.passphrase.iter().map(Secret::expose)) {
            hash.update(&part.len().to_le_bytes());
            hash.update(part);
        }
        hash.finish()
    }
}

fn read_regular_file(path: &Path) -> io::Result<Secret> {
    let file = fs::metadata(path)?;
    if !file.is_file() || file.len() > MOST_FILE_BYTES {
        return Err(io::Error::other(format!("not a regular file of at most {} MiB", MOST_FILE_BYTES >> 20)));
    }
    let mut content = Vec::with_capacity(file.len() as usize);
    File::open(path)?.take(MOST_FILE_BYTES).read_to_end(&mut content)?;
    Ok(Secret::new(content))
}

fn first_line(file: &Secret) -> Secret {
    let text = file.expose();
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let line = &text[..memchr::memchr(b'\n', text).unwrap_or(text.len())];
    Secret::new(line.strip_suffix(b"\r").unwrap_or(line))
}
