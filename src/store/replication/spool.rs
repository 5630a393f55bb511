//! `cachedir/saltern/unsent/`: the records that wait on disk for the store, a numbered file for each batch.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rmp::Marker;
use rmp::decode::{read_array_len, read_bin_len, read_map_len};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::rejects::Rejects;
use super::{BATCH_BYTES, BATCH_RECORDS, MAX_RECORD_BYTES, Record};
use crate::model::pack::encode;
use crate::store::disk::{self, Error, Survives};
use crate::util::metrics::LIMIT_HITS;

const FORMAT: i64 = 1;
const BLOCK_BYTES: usize = 4096;

/// Records on disk, oldest first, up to a limit. Any thread adds to it, and one takes from it.
pub struct Spool {
    folder: PathBuf,
    limit_bytes: usize,
    index: Mutex<Index>,
}

struct Index {
    /// Each file's number, size and time, oldest first.
    files: VecDeque<(u64, usize, SystemTime)>,
    /// Includes the files that are being written.
    bytes: usize,
    next_number: u64,
    /// Where the oldest file goes on, if a part of it has been sent.
    rest: Option<Place>,
}

/// One batch of the oldest records.
#[derive(Default)]
pub struct Portion {
    pub records: Vec<Record>,
    bytes: usize,
    /// How many files it has read to their end.
    files: usize,
    /// Where it has stopped in the next one.
    rest: Option<Place>,
}

/// The start of a record in a file, and how many records are left from there.
#[derive(Clone, Copy)]
struct Place {
    offset: u64,
    records: u32,
}

/// The content of one file.
#[derive(Serialize)]
struct Batch<'r> {
    format: i64,
    records: &'r [Record],
}

/// Reads a file one record at a time, since it may be of any size.
struct Reader(BufReader<File>);

impl Spool {
    pub(super) fn open(cachedir: &Path, limit_bytes: usize) -> Result<Self, Error> {
        let folder = cachedir.join("saltern/unsent");
        let describe = |name: &String| {
            let file = folder.join(name).metadata().ok()?;
            Some((name.parse::<u64>().ok()?, on_disk(file.len() as usize), file.modified().ok()?))
        };
        let mut files: Vec<_> = disk::names(&folder)?.iter().filter_map(describe).collect();
        files.sort_unstable();
        let bytes = files.iter().map(|(_, bytes, _)| bytes).sum();
        let next_number = files.last().map_or(0, |(last, ..)| last + 1);
        Ok(Spool { folder, limit_bytes, index: Index { files: files.into(), bytes, next_number, rest: None }.into() })
    }

    pub fn bytes(&self) -> usize {
        self.index.lock().bytes
    }

    pub fn is_empty(&self) -> bool {
        self.index.lock().files.is_empty()
    }

    /// Of its oldest records.
    pub fn age(&self) -> Option<Duration> {
        self.index.lock().files.front().map(|(.., time)| time.elapsed().unwrap_or_default())
    }

    pub(super) fn add(&self, records: &[Record], survives: Survives) -> Result<(), String> {
        let content = file_content(records);
        let bytes = on_disk(content.len());
        let number = {
            let mut index = self.index.lock();
            if index.bytes + bytes > self.limit_bytes {
                LIMIT_HITS.count("store_spool_bytes");
                return Err("too much is waiting for the store: its spool is full (saltern: store_spool_bytes)".into());
            }
            index.bytes += bytes;
            index.next_number += 1;
            index.next_number - 1
        };
        let written = disk::replace(&self.path(number), &content, disk::PRIVATE, survives);
        let mut index = self.index.lock();
        match written {
            Ok(_) => index.files.push_back((number, bytes, SystemTime::now())),
            Err(_) => index.bytes -= bytes,
        }
        written.map(drop).map_err(|error| error.to_string())
    }

    /// A file that is damaged, or a record that is too long, is set aside. One that cannot be opened just now ends the portion.
    pub fn oldest(&self, rejects: &Rejects) -> Portion {
        let mut portion = Portion { rest: self.index.lock().rest, ..Portion::default() };
        while !portion.is_full() {
            let Some((number, ..)) = self.index.lock().files.get(portion.files).copied() else { break };
            let path = self.path(number);
            if let Err(error) = portion.read(&path, rejects) {
                if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::EINTR)) {
                    tracing::warn!("Cannot read the returns in {} just now: {error}", path.display());
                    break;
                }
                tracing::error!("Cannot read the returns in {}: {error}. It gets the ending .bad", path.display());
                _ = std::fs::rename(&path, path.with_extension("bad"));
                portion.rest = None;
            }
            portion.files += usize::from(portion.rest.is_none());
        }
        portion
    }

    /// For what [`Spool::oldest`] gave last.
    pub fn remove(&self, portion: &Portion) {
        let files: Vec<_> = {
            let mut index = self.index.lock();
            index.rest = portion.rest;
            index.files.drain(..portion.files).collect()
        };
        for (number, bytes, _) in files {
            // One that stays is sent again after a restart, which changes nothing.
            _ = disk::remove(&self.path(number));
            self.index.lock().bytes -= bytes;
        }
    }

    fn path(&self, number: u64) -> PathBuf {
        self.folder.join(number.to_string())
    }
}

impl Portion {
    fn is_full(&self) -> bool {
        self.bytes >= BATCH_BYTES || self.records.len() >= BATCH_RECORDS
    }

    /// Goes on until the file ends or this is full.
    fn read(&mut self, path: &Path, rejects: &Rejects) -> io::Result<()> {
        let mut reader = Reader(BufReader::new(File::open(path)?));
        let mut left = match self.rest.take() {
            Some(place) => reader.0.seek(SeekFrom::Start(place.offset)).map(|_| place.records)?,
            None => reader.header()?,
        };
        while left > 0 {
            if self.is_full() {
                self.rest = Some(Place { offset: reader.0.stream_position()?, records: left });
                break;
            }
            let (record, length) = reader.record()?;
            if length > MAX_RECORD_BYTES {
                rejects.add_spool_file(path, &record, &format!("it has {length} bytes"));
            } else {
                self.bytes += record.bytes();
                self.records.push(record);
            }
            left -= 1;
        }
        Ok(())
    }
}

impl Reader {
    /// Gives the number of records.
    fn header(&mut self) -> io::Result<u32> {
        read_map_len(&mut self.0).map_err(io::Error::other)?;
        if self.field::<i64>("format")? != FORMAT {
            return Err(io::Error::other(format!("its format is not {FORMAT}")));
        }
        self.name("records")?;
        read_array_len(&mut self.0).map_err(io::Error::other)
    }

    /// Also gives the length of its body. One that is too long is left out.
    fn record(&mut self) -> io::Result<(Record, usize)> {
        read_map_len(&mut self.0).map_err(io::Error::other)?;
        let kind = self.field("kind")?;
        let key = self.field("key")?;
        let part = self.field("part")?;
        self.name("body")?;
        let mut marker = [0];
        self.0.read_exact(&mut marker)?;
        let mut length = 0;
        let mut body = None;
        if Marker::from_u8(marker[0]) != Marker::Null {
            length = read_bin_len(&mut marker.chain(&mut self.0)).map_err(io::Error::other)? as usize;
            if length > MAX_RECORD_BYTES {
                self.0.seek_relative(length as i64)?;
            } else {
                self.0.read_exact(body.insert(vec![0; length]))?;
            }
        }
        Ok((Record { kind, key, part, body, replaces: self.field("replaces")? }, length))
    }

    fn field<T: DeserializeOwned>(&mut self, name: &str) -> io::Result<T> {
        self.name(name)?;
        self.short_value()
    }

    fn name(&mut self, name: &str) -> io::Result<()> {
        if self.short_value::<String>()? == name { Ok(()) } else { Err(io::Error::other(format!("it lacks {name}"))) }
    }

    fn short_value<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        rmp_serde::from_read((&mut self.0).take(BATCH_BYTES as u64)).map_err(io::Error::other)
    }
}

pub(super) fn file_content(records: &[Record]) -> Vec<u8> {
    encode(&Batch { format: FORMAT, records })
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
        let spool = Spool::open(cachedir.path(), 1 << 20).unwrap();
        spool.add(&records, Survives::Kill).unwrap();
        assert_eq!(std::fs::read(spool.path(0)).unwrap(), FORMAT_1);

        std::fs::write(spool.path(1), &FORMAT_1[..30]).unwrap();
        let spool = Spool::open(cachedir.path(), 1 << 20).unwrap();
        let portion = spool.oldest(&Rejects::new(cachedir.path(), 0));
        assert_eq!((portion.records, portion.files), (records, 2));
        assert!(spool.path(1).with_extension("bad").exists());
    }

    #[test]
    fn a_long_file_is_read_a_batch_at_a_time() {
        let cachedir = tempfile::tempdir().unwrap();
        let rejects = Rejects::new(cachedir.path(), 0);
        let records = ["a", "b", "c", "d", "e"].map(|id| Record::job_return("1", id, vec![0; BATCH_BYTES / 2]));
        let spool = Spool::open(cachedir.path(), usize::MAX).unwrap();
        spool.add(&records[..3], Survives::Kill).unwrap();
        spool.add(&records[3..], Survives::Kill).unwrap();
        for expected in records.chunks(2) {
            let portion = spool.oldest(&rejects);
            assert!(portion.records == expected);
            spool.remove(&portion);
        }
        assert_eq!((spool.bytes(), disk::names(&spool.folder).unwrap().len()), (0, 0));
    }
}
