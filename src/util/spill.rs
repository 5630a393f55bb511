//! Room on disk for what a queue cannot keep in memory. The files have no names, so nobody else can open them, and they
//! go with the process, however that ends.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus::IntGauge;
use rustix::io::{ReadWriteFlags, preadv2};
use tokio::runtime::{Handle, RuntimeFlavor};
use tracing::error;

use super::disk_space::DiskSpace;
use super::metrics::SPILLED_BYTES;

/// A file is given back once all in it has been read. Files grow with the total, so that there are never many.
const SMALLEST_FILE_BYTES: u64 = 16 << 20;
/// After a failed write, the disk is left alone for this long.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const WARNING_PERIOD: Duration = Duration::from_secs(60);

/// One queue's files.
pub struct Spill {
    /// The queue's name, in the log and the metrics.
    name: &'static str,
    directory: PathBuf,
    /// The length of all its files.
    used: IntGauge,
    writing: Mutex<Writing>,
}

/// Bytes on disk, which stay there until this is dropped.
#[derive(Clone)]
pub struct Extent {
    segment: Arc<Segment>,
    offset: u64,
    length: usize,
}

/// An item of a queue, wherever there was room for it.
#[derive(Clone)]
pub enum Parked {
    InMemory(Vec<u8>),
    OnDisk(Extent),
}

#[derive(Default)]
struct Writing {
    segment: Weak<Segment>,
    /// The length at which the next file is begun.
    full_at: u64,
    last_failure: Option<Instant>,
    last_warning: Option<Instant>,
}

struct Segment {
    /// `None` only while it is dropped.
    file: Option<File>,
    length: Mutex<u64>,
    used: IntGauge,
}

impl Spill {
    pub fn new(name: &'static str, directory: PathBuf) -> Self {
        Spill { name, directory, used: SPILLED_BYTES.of(&[name]), writing: Mutex::default() }
    }

    /// The caller waits for the disk, which slows whoever fills the queue. `None` if the disk has failed or is nearly
    /// full, which is logged.
    pub fn write(&self, parts: &[&[u8]]) -> Option<Extent> {
        beside_runtime(|| {
            if self.writing.lock().last_failure.is_some_and(|time| time.elapsed() < RETRY_PAUSE) {
                return None;
            }
            self.append(parts).inspect_err(|error| self.note_failure(error)).ok()
        })
    }

    /// Puts `bytes` on disk, unless that fails or the files would take over `limit`.
    pub fn park(&self, bytes: Vec<u8>, limit: usize) -> Parked {
        let has_room = self.used.get() as usize + bytes.len() <= limit;
        match has_room.then(|| self.write(&[&bytes])).flatten() {
            Some(extent) => Parked::OnDisk(extent),
            None => Parked::InMemory(bytes),
        }
    }

    fn append(&self, parts: &[&[u8]]) -> io::Result<Extent> {
        let extent = self.reserve(parts.iter().map(|part| part.len()).sum())?;
        let mut offset = extent.offset;
        for part in parts {
            extent.segment.file().write_all_at(part, offset)?;
            offset += part.len() as u64;
        }
        Ok(extent)
    }

    fn reserve(&self, length: usize) -> io::Result<Extent> {
        let mut writing = self.writing.lock();
        let space = DiskSpace::at(&self.directory)?;
        if space.free < length as u64 + space.last_reserve() {
            return Err(io::Error::other("its file system is nearly full"));
        }
        let segment = match writing.segment.upgrade().filter(|segment| *segment.length.lock() < writing.full_at) {
            Some(segment) => segment,
            None => {
                let file = Some(tempfile::tempfile_in(&self.directory)?);
                let segment = Arc::new(Segment { file, length: 0.into(), used: self.used.clone() });
                writing.segment = Arc::downgrade(&segment);
                writing.full_at = SMALLEST_FILE_BYTES.max(self.used.get() as u64 / 8);
                segment
            }
        };
        let offset = *segment.length.lock();
        *segment.length.lock() += length as u64;
        self.used.add(length as i64);
        Ok(Extent { segment, offset, length })
    }

    fn note_failure(&self, error: &io::Error) {
        let mut writing = self.writing.lock();
        writing.last_failure = Some(Instant::now());
        if writing.last_warning.is_none_or(|time| time.elapsed() > WARNING_PERIOD) {
            writing.last_warning = writing.last_failure;
            error!(
                "What waits for {} must fit in memory: cannot write in {}: {error}",
                self.name,
                self.directory.display()
            );
        }
    }
}

impl Extent {
    pub fn read(&self) -> io::Result<Vec<u8>> {
        let file = self.segment.file();
        let mut bytes = vec![0; self.length];
        // What the kernel still has in memory is read without leaving the runtime.
        let at_hand = preadv2(file, &mut [IoSliceMut::new(&mut bytes)], self.offset, ReadWriteFlags::NOWAIT);
        let at_hand = at_hand.unwrap_or(0);
        if at_hand < self.length {
            beside_runtime(|| file.read_exact_at(&mut bytes[at_hand..], self.offset + at_hand as u64))?;
        }
        Ok(bytes)
    }
}

impl Parked {
    pub fn bytes_in_memory(&self) -> usize {
        match self {
            Parked::InMemory(bytes) => bytes.len(),
            Parked::OnDisk(_) => 0,
        }
    }

    pub fn into_bytes(self) -> io::Result<Vec<u8>> {
        match self {
            Parked::InMemory(bytes) => Ok(bytes),
            Parked::OnDisk(extent) => extent.read(),
        }
    }
}

impl Segment {
    fn file(&self) -> &File {
        self.file.as_ref().expect("it is taken only when the segment is dropped")
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.used.sub(*self.length.get_mut() as i64);
        // Closing it frees its blocks, which may take a while.
        let file = self.file.take();
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn_blocking(move || drop(file));
        }
    }
}

/// If this thread serves the runtime's tasks, another takes them over first.
fn beside_runtime<T>(work: impl FnOnce() -> T) -> T {
    let is_shared = Handle::try_current().is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread);
    if is_shared { tokio::task::block_in_place(work) } else { work() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_files_have_no_names_stay_within_the_limit_and_are_given_back() {
        let directory = tempfile::tempdir().unwrap();
        let spill = Spill::new("a test of spills", directory.path().into());
        let parked = [1, 2, 3].map(|byte| spill.park(vec![byte; 10], 25));
        assert_eq!(parked.each_ref().map(Parked::bytes_in_memory), [0, 0, 10]);
        assert_eq!(directory.path().read_dir().unwrap().count(), 0);
        assert_eq!(parked.map(|parked| parked.into_bytes().unwrap()), [[1; 10], [2; 10], [3; 10]]);
        assert_eq!(spill.used.get(), 0);
    }
}
