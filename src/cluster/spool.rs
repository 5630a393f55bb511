//! `cachedir/saltern/unsent/`: the jobs and returns that wait for the store, a numbered file for each batch.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use crate::model::Packed;
use crate::model::pack::Map;
use crate::store::disk::{self, Error, Survives};
use crate::store::replication::Record;
use crate::util::metrics::LIMIT_HITS;

const FORMAT: i64 = 1;
const BLOCK_BYTES: usize = 4096;

/// Jobs and returns on disk, oldest first, up to a limit.
pub struct Spool {
    folder: PathBuf,
    limit_bytes: usize,
    /// Each file's number and size, oldest first.
    files: VecDeque<(u64, usize)>,
    pub bytes: usize,
}

impl Spool {
    pub fn open(cachedir: &Path, limit_bytes: usize) -> Result<Self, Error> {
        let folder = cachedir.join("saltern/unsent");
        let sized =
            |name: &String| Some((name.parse().ok()?, on_disk(folder.join(name).metadata().ok()?.len() as usize)));
        let mut files: Vec<_> = disk::names(&folder)?.iter().filter_map(sized).collect();
        files.sort_unstable();
        Ok(Spool { bytes: files.iter().map(|(_, bytes)| bytes).sum(), files: files.into(), folder, limit_bytes })
    }

    pub fn add(&mut self, records: &[Record]) -> Result<(), String> {
        let records: Vec<_> = records.iter().map(Record::for_spool).collect();
        let content = Map::new().with("format", FORMAT).with("records", &records[..]).finish();
        let (number, bytes) = (self.files.back().map_or(0, |(last, _)| last + 1), on_disk(content.len()));
        if self.bytes + bytes > self.limit_bytes {
            LIMIT_HITS.count("store_spool_bytes");
            return Err("the store is away, and its spool is full (saltern: store_spool_bytes)".into());
        }
        disk::replace(&self.path(number), &content, disk::PRIVATE, Survives::PowerLoss)
            .map_err(|error| error.to_string())?;
        self.files.push_back((number, bytes));
        self.bytes += bytes;
        Ok(())
    }

    /// The records of the oldest files, up to about `bytes`, and how many files that is. One that cannot be read is set aside.
    pub fn oldest(&self, bytes: usize) -> (Vec<Record>, usize) {
        let (mut records, mut taken, mut count) = (Vec::new(), 0, 0);
        for &(number, size) in &self.files {
            if taken >= bytes {
                break;
            }
            let path = self.path(number);
            let content = disk::read(&path, u64::MAX).ok().flatten().unwrap_or_default();
            let file =
                Packed::parse(&content).ok().filter(|file| file.get("format").and_then(Packed::int) == Some(FORMAT));
            match file.and_then(|file| file.get("records")?.items().map(Record::from_spool).collect::<Option<Vec<_>>>())
            {
                Some(read) => records.extend(read),
                None => {
                    tracing::error!(
                        "The returns in {} cannot be read; it is kept with the ending .bad",
                        path.display()
                    );
                    _ = std::fs::rename(&path, path.with_extension("bad"));
                }
            }
            (taken, count) = (taken + size, count + 1);
        }
        (records, count)
    }

    pub fn remove_oldest(&mut self, count: usize) {
        for (number, bytes) in self.files.drain(..count).collect::<Vec<_>>() {
            // One that stays is sent again after a restart, which changes nothing.
            _ = disk::remove(&self.path(number));
            self.bytes -= bytes;
        }
    }

    fn path(&self, number: u64) -> PathBuf {
        self.folder.join(number.to_string())
    }
}

fn on_disk(bytes: usize) -> usize {
    bytes.next_multiple_of(BLOCK_BYTES)
}
