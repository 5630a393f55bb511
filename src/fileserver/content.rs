//! The bytes and digests of served files. Each version of a file has a key, under which a copy of it may be kept:
//! a small one in memory, a large one in the spool.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use openssl::hash::{Hasher, MessageDigest};
use parking_lot::Mutex;

use super::gitfs::GitFile;
use super::spool::Spool;
use super::{FileError, IoMode};
use crate::config::Config;
use crate::model::text::{hex, sanitize};
use crate::model::{PackedBuf, RelPath};
use crate::source::Stamp;
use crate::util::cache::Cache;

const SMALL_BYTES: u64 = 64 << 10;
/// Going through a file of up to this size takes no longer than serving one chunk.
const BRIEF_BYTES: u64 = 1 << 20;

/// Whoever goes through the whole of one large file holds this meanwhile. The others wait for it, and find the work done.
pub type Turns = Arc<TurnLock>;
type TurnLock = tokio::sync::Mutex<()>;

/// A file that a backend has found for a request.
pub struct Found {
    pub path: RelPath,
    /// For git, where Salt would keep its copy.
    pub location: String,
    pub backend: String,
    pub source: Source,
    /// What to tell in place of the source's own, for a copy.
    pub stat: Option<PackedBuf>,
}

/// Where a found file's bytes are.
pub enum Source {
    /// A regular file, which is open unless it was only glanced at.
    Disk(Option<File>, Metadata),
    Git(GitFile),
}

/// Tells one content of a file from another, without reading it.
#[derive(Clone)]
pub struct Version {
    /// The id of the blob, or the file's stamp.
    identity: Arc<[u8]>,
    /// Tells apart readings of a file that has changed too lately for its stamp to be trusted. Otherwise 0.
    reading: u64,
    pub size: u64,
}

/// A copy of a file, from which its chunks are served.
pub enum Body {
    Memory(Arc<Vec<u8>>),
    Spooled(File),
}

/// The caches of files' bytes and digests.
pub struct Contents {
    config: Arc<Config>,
    small: Cache<Arc<Vec<u8>>>,
    digests: Cache<Arc<str>>,
    /// Apart, so that many small files cannot push out a digest that took minutes.
    large_digests: Cache<Arc<str>>,
    spool: Spool,
    /// By the identity of each large file that somebody waits for.
    turns: Mutex<foldhash::HashMap<Arc<[u8]>, Weak<TurnLock>>>,
}

impl Found {
    pub fn new(path: &RelPath, location: String, backend: &str, source: Source) -> Self {
        Found { path: path.clone(), location, backend: backend.into(), source, stat: None }
    }

    pub fn version(&self) -> Version {
        static READINGS: AtomicU64 = AtomicU64::new(1);
        match &self.source {
            Source::Git(GitFile { blob, .. }) => Version { identity: blob.id().into(), reading: 0, size: blob.size },
            Source::Disk(_, metadata) => Version {
                identity: Stamp::of(metadata).as_bytes().into(),
                reading: if Stamp::is_settled(metadata) { 0 } else { READINGS.fetch_add(1, Relaxed) },
                size: metadata.len(),
            },
        }
    }

    pub fn failed(&self, error: io::Error) -> FileError {
        format!("cannot read {}: {error}", sanitize(&self.location)).into()
    }

    pub fn changed(&self) -> FileError {
        FileError::Changed(sanitize(&self.location).into_owned())
    }

    /// Reads a file on disk, and makes sure that it stayed as it was found.
    fn read<T>(&self, read: impl FnOnce(&File) -> io::Result<T>) -> Result<T, FileError> {
        let Source::Disk(Some(file), before) = &self.source else { return Err(FileError::WouldWait) };
        let outcome = read(file);
        match file.metadata() {
            Ok(after) if Stamp::of(&after) != Stamp::of(before) => Err(self.changed()),
            after => after.and(outcome).map_err(|error| self.failed(error)),
        }
    }

    pub fn copy(&self, out: &mut impl Write) -> Result<(), FileError> {
        match &self.source {
            Source::Git(GitFile { export, blob }) => Ok(export.copy(*blob, out)?),
            Source::Disk(_, metadata) => self
                .read(|mut file| file.rewind().and_then(|()| io::copy(&mut file.take(metadata.len()), out).map(drop))),
        }
    }
}

impl Version {
    pub fn looks_like(&self, other: &Version) -> bool {
        self.identity == other.identity
    }

    fn key(&self) -> Vec<u8> {
        [&*self.identity, &self.reading.to_le_bytes()].concat()
    }
}

impl Body {
    pub fn chunk(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        match self {
            Body::Memory(bytes) => Ok(bytes.iter().skip(offset as usize).take(length).copied().collect()),
            Body::Spooled(file) => chunk_of(file, offset, length),
        }
    }
}

impl Contents {
    pub fn new(config: Arc<Config>) -> Self {
        let quarter = config.limits.file_hash_cache_bytes / 4;
        Contents {
            small: Cache::new("file", config.limits.file_cache_bytes),
            digests: Cache::new("file_hash", 3 * quarter),
            large_digests: Cache::new("large_file_hash", quarter),
            turns: Mutex::default(),
            spool: Spool::new(&config),
            config,
        }
    }

    pub fn clear(&self) {
        self.small.clear();
        self.digests.clear();
        self.large_digests.clear();
        self.spool.clear();
    }

    /// In hex, of the kind that `hash_type` names.
    pub fn digest(&self, found: &Found, io_mode: IoMode) -> Result<Arc<str>, FileError> {
        let version = found.version();
        let digests = if version.size > BRIEF_BYTES { &self.large_digests } else { &self.digests };
        if let Some(digest) = digests.get(&version.key()) {
            return Ok(digest);
        }
        self.may_read_whole(&version, io_mode)?;
        let kind = MessageDigest::from_name(self.config.hash_type).ok_or("OpenSSL lacks the hash_type".to_owned())?;
        let mut hasher = Hasher::new(kind).map_err(|error| found.failed(error.into()))?;
        found.copy(&mut hasher)?;
        let digest: Arc<str> = hex(&hasher.finish().map_err(|error| found.failed(error.into()))?).into();
        if version.reading == 0 {
            digests.insert(&version.key(), digest.clone(), digest.len());
        }
        Ok(digest)
    }

    /// The copy of that version, if there still is one.
    pub fn kept(&self, version: &Version, io_mode: IoMode) -> Result<Option<Body>, FileError> {
        if version.size <= SMALL_BYTES {
            return Ok(self.small.get(&version.key()).map(Body::Memory));
        }
        io_mode.may_wait()?;
        Ok(self.spool.open(&version.key()).map(Body::Spooled))
    }

    /// Reads from the file itself. It keeps a copy if that is small, or if later chunks will need it.
    pub fn chunk(
        &self,
        found: &Found,
        version: &Version,
        offset: u64,
        length: usize,
        io_mode: IoMode,
    ) -> Result<Vec<u8>, FileError> {
        let key = version.key();
        let size = version.size;
        let spooled = || self.spool.keep(&key, size, |file| found.copy(file)).map(Body::Spooled);
        let body = if size <= SMALL_BYTES {
            let mut bytes = Vec::with_capacity(size as usize);
            found.copy(&mut bytes)?;
            let bytes = Arc::new(bytes);
            self.small.insert(&key, bytes.clone(), bytes.len());
            Body::Memory(bytes)
        } else if matches!(found.source, Source::Git(_)) {
            self.may_read_whole(version, io_mode)?;
            spooled().map_err(|halt| found.failed(io::Error::other(halt.to_string())))?
        } else {
            // A copy only lets a download outlive an edit, so one that cannot be made is done without.
            let is_worth_a_copy = offset == 0 && size > length as u64 && self.spool.has_room_to_spare(size);
            if is_worth_a_copy {
                self.may_read_whole(version, io_mode)?;
            }
            let warn =
                |halt: &FileError| tracing::warn!("Serving {} without a copy: {halt}", sanitize(&found.location));
            match is_worth_a_copy.then(spooled).and_then(|body| body.inspect_err(warn).ok()) {
                Some(body) => body,
                None => return found.read(|file| chunk_of(file, offset, length)),
            }
        };
        body.chunk(offset, length).map_err(|error| found.failed(error))
    }

    fn may_read_whole(&self, version: &Version, io_mode: IoMode) -> Result<(), FileError> {
        io_mode.may_wait()?;
        if io_mode == IoMode::Blocking || version.size <= BRIEF_BYTES {
            return Ok(());
        }
        let mut all = self.turns.lock();
        if let Some(turns) = all.get(&version.identity).and_then(Weak::upgrade) {
            return Err(FileError::Long(turns));
        }
        all.retain(|_, turns| turns.strong_count() > 0);
        let turns = Turns::default();
        all.insert(version.identity.clone(), Arc::downgrade(&turns));
        Err(FileError::Long(turns))
    }
}

fn chunk_of(file: &File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut chunk = vec![0; length];
    file.read_exact_at(&mut chunk, offset).map(|()| chunk)
}
