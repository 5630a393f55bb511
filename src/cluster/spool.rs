//! `cachedir/saltern/unsent/`: the jobs and returns that wait for the store, a numbered file for each batch.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::model::pack::encode;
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

/// The content of one file.
#[derive(Serialize, Deserialize)]
struct Batch {
    format: i64,
    records: Vec<Record>,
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

    pub fn add(&mut self, records: Vec<Record>) -> Result<(), String> {
        let content = encode(&Batch { format: FORMAT, records });
        let number = self.files.back().map_or(0, |(last, _)| last + 1);
        let bytes = on_disk(content.len());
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
        let mut records = Vec::new();
        let mut taken = 0;
        let mut count = 0;
        for &(number, size) in &self.files {
            if taken >= bytes {
                break;
            }
            let path = self.path(number);
            let content = disk::read(&path, u64::MAX).ok().flatten().unwrap_or_default();
            match rmp_serde::from_slice::<Batch>(&content) {
                Ok(batch) if batch.format == FORMAT => records.extend(batch.records),
                _ => {
                    tracing::error!(
                        "The returns in {} cannot be read; it is kept with the ending .bad",
                        path.display()
                    );
                    _ = std::fs::rename(&path, path.with_extension("bad"));
                }
            }
            taken += size;
            count += 1;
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::replication::Kind;

    const FORMAT_1: &[u8] = b"\x82\xa6format\x01\xa7records\x92\
        \x85\xa4kind\xa6return\xa3key\xa11\xa4part\xa3web\xa4body\xc4\x01\x80\xa8replaces\xc2\
        \x85\xa4kind\xa3job\xa3key\xa12\xa4part\xa0\xa4body\xc0\xa8replaces\xc3";

    #[test]
    fn format_1_keeps_its_bytes_and_a_damaged_file_is_set_aside() {
        let cachedir = tempfile::tempdir().unwrap();
        let records = vec![Record::job_return("1", "web", vec![0x80]), Record::named(Kind::Job, "2", None)];
        let mut spool = Spool::open(cachedir.path(), 1 << 20).unwrap();
        spool.add(records.clone()).unwrap();
        assert_eq!(std::fs::read(spool.path(0)).unwrap(), FORMAT_1);

        std::fs::write(spool.path(1), &FORMAT_1[..30]).unwrap();
        let spool = Spool::open(cachedir.path(), 1 << 20).unwrap();
        assert_eq!(spool.oldest(1 << 20), (records, 2));
        assert!(spool.path(1).with_extension("bad").exists());
    }
}
