//! One bare repository of a mirror. Packs are only ever added to it: to shrink or mend a mirror, a new store takes
//! its place, and readers finish with the old one.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use git2::{Repository, RepositoryInitOptions};
use parking_lot::Mutex;
use tokio::sync::Notify;

pub const PACKS: &str = "objects/pack";
const CHECKSUM_BYTES: u64 = 20;
const LOOK_EVERY: Duration = Duration::from_millis(50);

/// An open repository. It holds a lease, so that no other process deletes it meanwhile.
pub struct Store {
    pub path: PathBuf,
    /// A shared `flock`, which keeps every process from deleting the store.
    _lease: File,
    damage: OnceLock<String>,
    verified: OnceLock<()>,
    /// Told of damage.
    alarm: Arc<Notify>,
    seen: Mutex<Seen>,
}

/// The packs and their indexes, and when they were last found unchanged.
struct Seen {
    files: Vec<PackFile>,
    at: Instant,
}

/// One pack of a store.
#[derive(PartialEq)]
pub struct PackFile {
    pub path: PathBuf,
    pub bytes: u64,
    modified: SystemTime,
}

impl Store {
    pub fn lease(path: PathBuf, alarm: Arc<Notify>) -> io::Result<Arc<Store>> {
        let lease = File::open(&path)?;
        lease.lock_shared()?;
        // This also fails if the store was deleted before the lock was taken.
        let seen = Mutex::new(Seen { files: pack_files(&path)?, at: Instant::now() });
        Ok(Arc::new(Store { path, _lease: lease, damage: OnceLock::new(), verified: OnceLock::new(), alarm, seen }))
    }

    pub fn damage(&self) -> Option<&str> {
        self.damage.get().map(String::as_str)
    }

    pub fn report_damage(&self, cause: &str) {
        if self.damage.set(cause.to_owned()).is_ok() {
            self.alarm.notify_one();
        }
    }

    /// Call before libgit2 reads. It maps packs into memory, where one that was cut short would end the process.
    pub fn watch(&self) -> Result<(), git2::Error> {
        let mut seen = self.seen.lock();
        if seen.at.elapsed() < LOOK_EVERY {
            return Ok(());
        }
        for known in &mut seen.files {
            let now = PackFile::at(known.path.clone()).ok();
            // git touches the packs that Salt's caches share with this store.
            let is_touched = |now: &&PackFile| now.bytes == known.bytes && now.modified != known.modified;
            if let Some(now) = now.as_ref().filter(is_touched).filter(|_| self.damage().is_none())
                && check_sum(&now.path).is_ok()
            {
                known.modified = now.modified;
            }
            if now.as_ref() != Some(known) {
                let cause = format!("{} was changed or deleted", known.path.display());
                self.report_damage(&cause);
                if now.is_some_and(|now| now.bytes < known.bytes) {
                    return Err(git2::Error::from_str(&cause));
                }
            }
        }
        seen.at = Instant::now();
        Ok(())
    }

    pub fn note_new_packs(&self) -> io::Result<()> {
        self.seen.lock().files = pack_files(&self.path)?;
        Ok(())
    }

    /// Checks every pack and index against its checksum, the first time that it is called.
    pub fn verify(&self) {
        self.verified.get_or_init(|| {
            let paths: Vec<PathBuf> = self.seen.lock().files.iter().map(|file| file.path.clone()).collect();
            for path in paths {
                // An index whose pack is gone counts too.
                if let Err(error) = fs::metadata(path.with_extension("pack")).and_then(|_| check_sum(&path)) {
                    return self.report_damage(&format!("{}: {error}", path.display()));
                }
            }
        });
    }

    /// For a store whose packs were checked as they were written.
    pub fn trust(&self) {
        _ = self.verified.set(());
    }

    pub fn is_sound(&self) -> bool {
        self.verified.get().is_some() && self.damage().is_none()
    }

    /// Needs the mirror's lock, which proves that whatever is half-written was left by a dead process.
    pub fn open_to_write(&self) -> Result<Repository, git2::Error> {
        self.watch()?;
        for entry in fs::read_dir(self.path.join(PACKS)).into_iter().flatten().flatten() {
            if !is_pack_file(&entry.path()) {
                _ = fs::remove_file(entry.path());
            }
        }
        Repository::open_bare(&self.path)
    }
}

impl PackFile {
    pub fn at(path: PathBuf) -> io::Result<Self> {
        let metadata = fs::metadata(&path)?;
        Ok(PackFile { path, bytes: metadata.len(), modified: metadata.modified()? })
    }
}

pub fn create(path: &Path) -> Result<Repository, git2::Error> {
    let repository = Repository::init_opts(path, RepositoryInitOptions::new().bare(true).external_template(false))?;
    let mut config = repository.config()?;
    // The record of what is served must never outlive the objects that it names.
    config.set_bool("core.fsyncObjectFiles", true)?;
    for limit in ["pack.deltaCacheSize", "pack.windowMemory"] {
        config.set_i64(limit, 4 << 20)?;
    }
    Ok(repository)
}

pub fn pack_files(store: &Path) -> io::Result<Vec<PackFile>> {
    let paths = fs::read_dir(store.join(PACKS))?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.into_iter().filter(|path| is_pack_file(path)).map(PackFile::at).collect()
}

fn is_pack_file(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "pack" || extension == "idx")
}

/// Packs and indexes both end in the SHA-1 of the rest.
fn check_sum(path: &Path) -> io::Result<()> {
    let mut file = File::open(path)?;
    let length = file.metadata()?.len().saturating_sub(CHECKSUM_BYTES);
    let mut hasher = openssl::hash::Hasher::new(openssl::hash::MessageDigest::sha1())?;
    io::copy(&mut (&mut file).take(length), &mut hasher)?;
    let mut recorded = [0; CHECKSUM_BYTES as usize];
    file.read_exact(&mut recorded)?;
    if *hasher.finish()? == recorded { Ok(()) } else { Err(io::Error::other("its checksum is wrong")) }
}
