//! Reading and replacing files, with errors that name them.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use openssl::hash::MessageDigest;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::model::text::{hex, sanitize, shorten};

pub const PRIVATE: u32 = 0o600;

/// What could not be done with which file.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system refused. `action` is a verb such as `read`, and serves only the message.
    #[error("cannot {action} {}: {cause}", sanitize(&path.to_string_lossy()))]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    /// The file is there, but its content is of no use, so trying again would not help.
    #[error("cannot use {}: {reason}", sanitize(&path.to_string_lossy()))]
    Unusable { path: PathBuf, reason: String },
}

/// How much a write must survive.
#[derive(Clone, Copy, PartialEq)]
pub enum Survives {
    Kill,
    PowerLoss,
}

impl Error {
    /// For `map_err`.
    pub fn to<'p>(action: &'static str, path: &'p Path) -> impl Fn(io::Error) -> Error + Copy + 'p {
        move |cause| Error::Io { action, path: path.to_owned(), cause }
    }

    /// The file is there, but its content is of no use.
    pub fn is_of_content(&self) -> bool {
        matches!(self, Error::Unusable { .. })
    }

    pub fn unusable(path: &Path, reason: impl ToString) -> Error {
        Error::Unusable { path: path.to_owned(), reason: reason.to_string() }
    }
}

/// `None` if there is no such file. A FIFO or a device is refused without waiting on it.
pub fn open(path: &Path) -> Result<Option<(File, fs::Metadata)>, Error> {
    let failed = Error::to("read", path);
    let opened = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let Some(file) = unless_absent(opened).map_err(failed)? else { return Ok(None) };
    let metadata = file.metadata().map_err(failed)?;
    if metadata.is_file() { Ok(Some((file, metadata))) } else { Err(Error::unusable(path, "it is not a regular file")) }
}

pub fn read(path: &Path, max_bytes: u64) -> Result<Option<Vec<u8>>, Error> {
    let Some((file, metadata)) = open(path)? else { return Ok(None) };
    if metadata.len() > max_bytes {
        return Err(Error::unusable(path, format!("it is longer than {max_bytes} bytes")));
    }
    let mut content = Vec::with_capacity(metadata.len() as usize);
    file.take(max_bytes).read_to_end(&mut content).map_err(Error::to("read", path))?;
    Ok(Some(content))
}

/// For a file that the operator names, which may be a pipe.
pub fn read_any(path: &Path, max_bytes: u64) -> Result<Vec<u8>, Error> {
    let mut content = Vec::new();
    let read = File::open(path).and_then(|file| file.take(max_bytes + 1).read_to_end(&mut content));
    if read.map_err(Error::to("read", path))? as u64 > max_bytes {
        return Err(Error::unusable(path, format!("it is longer than {max_bytes} bytes")));
    }
    Ok(content)
}

/// Puts the whole content in place at once, making directories as needed. Gives the file, open at its end.
pub fn replace(path: &Path, content: &[u8], mode: u32, survives: Survives) -> Result<File, Error> {
    let draft = Draft::write(path, [Ok(content)], mode, survives)?;
    let placed = fs::rename(&draft.path, path).inspect_err(|_| _ = fs::remove_file(&draft.path));
    placed.map_err(Error::to("write", path))?;
    if survives == Survives::PowerLoss {
        sync_parent(path)?;
    }
    Ok(draft.file)
}

/// Like [`replace`], but leaves an existing file alone. Says whether it wrote.
pub fn create(path: &Path, content: &[u8]) -> Result<bool, Error> {
    create_in_pieces(path, [Ok(content)])
}

/// The same, for content that comes a piece at a time.
pub fn create_in_pieces(
    path: &Path,
    pieces: impl IntoIterator<Item = io::Result<impl AsRef<[u8]>>>,
) -> Result<bool, Error> {
    let draft = Draft::write(path, pieces, PRIVATE, Survives::Kill)?;
    if renameat_with(CWD, &draft.path, CWD, path, RenameFlags::NOREPLACE).is_ok() {
        return Ok(true);
    }
    // The file exists, or its file system has no such way to rename.
    let linked = fs::hard_link(&draft.path, path);
    remove(&draft.path)?;
    match linked {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        Err(error) => Err(Error::to("write", path)(error)),
    }
}

/// Says whether there was such a file.
pub fn remove(path: &Path) -> Result<bool, Error> {
    match fs::remove_file(path) {
        // Such a file system refuses before it looks for the file.
        Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem && path.symlink_metadata().is_err() => Ok(false),
        removed => Ok(unless_absent(removed).map_err(Error::to("remove", path))?.is_some()),
    }
}

pub fn remove_tree(path: &Path) -> Result<(), Error> {
    unless_absent(fs::remove_dir_all(path)).map(drop).map_err(Error::to("remove", path))
}

pub fn make_private_dir(path: &Path) -> Result<(), Error> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(Error::to("create", path))
}

/// The names in a directory that are text; none if it does not exist.
pub fn names(directory: &Path) -> Result<Vec<String>, Error> {
    let failed = Error::to("list", directory);
    let entries = unless_absent(fs::read_dir(directory)).map_err(failed)?.into_iter().flatten();
    let names = entries.map(|entry| Ok(entry?.file_name().into_string().ok()));
    names.filter_map(Result::transpose).collect::<io::Result<_>>().map_err(failed)
}

pub fn sync_parent(path: &Path) -> Result<(), Error> {
    let directory = path.parent().unwrap_or(path);
    File::open(directory).and_then(|directory| directory.sync_all()).map_err(Error::to("sync", directory))
}

/// The digest that Salt's `hash_type` names, in hex.
pub fn hex_digest(hash_type: &str, bytes: &[u8]) -> io::Result<String> {
    let unknown = || io::Error::other(format!("hash_type '{}' is not supported", shorten(hash_type)));
    Ok(hex(&openssl::hash::hash(MessageDigest::from_name(hash_type).ok_or_else(unknown)?, bytes)?))
}

/// Orders files by their time. One from the future was written before the clock stepped back, so it is the older.
pub fn recency(modified: SystemTime) -> (bool, SystemTime) {
    const SKEW: Duration = Duration::from_secs(60);
    (modified <= SystemTime::now() + SKEW, modified)
}

fn unless_absent<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// A file written beside its place, under a name that Salt's tools skip.
struct Draft {
    path: PathBuf,
    file: File,
}

impl Draft {
    fn write(
        place: &Path,
        pieces: impl IntoIterator<Item = io::Result<impl AsRef<[u8]>>>,
        mode: u32,
        survives: Survives,
    ) -> Result<Draft, Error> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let failed = Error::to("write", place);
        let (path, mut file) = loop {
            let name = format!(".draft-{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
            let path = place.with_file_name(name);
            let create = || OpenOptions::new().write(true).create_new(true).mode(mode).open(&path);
            let created = match unless_absent(create()).transpose() {
                Some(created) => created,
                None => make_private_dir(place.parent().unwrap_or(place)).map(|()| create())?,
            };
            match created {
                // Left by a killed process that had the same id, as every one in a container has.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                created => break (path, created.map_err(failed)?),
            }
        };
        let written = pieces.into_iter().try_for_each(|piece| file.write_all(piece?.as_ref()));
        let written = written.and_then(|()| if survives == Survives::Kill { Ok(()) } else { file.sync_all() });
        written.inspect_err(|_| _ = fs::remove_file(&path)).map_err(failed)?;
        Ok(Draft { path, file })
    }
}
