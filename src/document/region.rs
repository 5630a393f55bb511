//! One packed value in a file.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use super::{Document, Node, Opened, Part};
use crate::model::msgpack::{self, MAX_DEPTH};
use crate::model::shape::Shape;
use crate::model::text::sanitize;

const READ_BYTES: usize = 256 << 10;

/// An open file, with the words for it in messages.
pub struct Source {
    pub file: File,
    pub name: String,
}

/// Where a value lies.
#[derive(Clone)]
pub struct Region {
    source: Arc<Source>,
    start: u64,
    end: u64,
    /// How many lists and maps of the file are around it.
    depth: u16,
}

/// Reads through a region to find where its values end.
struct Scanner<'r> {
    region: &'r Region,
    /// The place in the file of the buffer's first byte.
    offset: u64,
    buffer: Vec<u8>,
    taken: usize,
}

impl Region {
    pub fn new(source: Arc<Source>, place: Range<u64>) -> Self {
        Region { source, start: place.start, end: place.end, depth: 0 }
    }

    pub fn whole(file: File, length: u64, path: &Path) -> Self {
        let name = sanitize(&path.to_string_lossy()).into_owned();
        Region::new(Arc::new(Source { file, name }), 0..length)
    }

    pub fn length(&self) -> u64 {
        self.end - self.start
    }

    pub fn read(&self) -> Result<Part, String> {
        let mut bytes = Vec::new();
        self.append(self.start..self.end, &mut bytes)?;
        Part::parse(bytes).map_err(|problem| self.fault(problem))
    }

    /// Moves up to `most_bytes` from its start to `out`, unchecked. What is left is then no whole value.
    pub fn drain(&mut self, most_bytes: usize, out: &mut Vec<u8>) -> Result<(), String> {
        let end = self.end.min(self.start + most_bytes as u64);
        self.append(self.start..end, out)?;
        self.start = end;
        Ok(())
    }

    /// Reads through it, and keeps only the keys and the places of the values.
    pub fn split(&self) -> Result<Opened, String> {
        if usize::from(self.depth) >= MAX_DEPTH {
            return Err(self.fault(msgpack::Error::TooDeep));
        }
        let mut scanner = Scanner { region: self, offset: self.start, buffer: Vec::new(), taken: 0 };
        let opened = match scanner.shape()? {
            Shape::Scalar => return self.read().map(Opened::Whole),
            Shape::List(length) => {
                let items = (0..length).map(|_| scanner.child().map(|item| Document(Node::Disk(item))));
                Opened::List(Arc::new(items.collect::<Result<_, _>>()?))
            }
            Shape::Map(length) => {
                let mut entry = || Ok((scanner.child()?.read()?, Document(Node::Disk(scanner.child()?))));
                Opened::Map(Arc::new((0..length).map(|_| entry()).collect::<Result<_, String>>()?))
            }
        };
        if scanner.place() == self.end { Ok(opened) } else { Err(self.fault(msgpack::Error::Malformed)) }
    }

    fn append(&self, place: Range<u64>, out: &mut Vec<u8>) -> Result<(), String> {
        let filled = out.len();
        out.resize(filled + (place.end - place.start) as usize, 0);
        self.source.file.read_exact_at(&mut out[filled..], place.start).map_err(|error| self.fault(error))
    }

    fn fault(&self, problem: impl std::fmt::Display) -> String {
        format!("cannot read {}: {problem}", self.source.name)
    }
}

impl Scanner<'_> {
    fn place(&self) -> u64 {
        self.offset + self.taken as u64
    }

    /// Passes over the next value.
    fn child(&mut self) -> Result<Region, String> {
        let start = self.place();
        let mut unread = 1_usize;
        while unread > 0 {
            unread = unread.saturating_add(self.shape()?.children()) - 1;
        }
        Ok(Region { start, end: self.place(), depth: self.region.depth + 1, source: self.region.source.clone() })
    }

    fn shape(&mut self) -> Result<Shape, String> {
        loop {
            let mut rest = &self.buffer[self.taken..];
            let filled = self.offset + self.buffer.len() as u64;
            match Shape::read(&mut rest) {
                Ok(shape) => {
                    self.taken = self.buffer.len() - rest.len();
                    return Ok(shape);
                }
                Err(msgpack::Error::Incomplete) if filled < self.region.end => {
                    self.offset = self.place();
                    self.buffer.drain(..std::mem::take(&mut self.taken));
                    // A long text has to fit, so the buffer doubles until it does.
                    let more = READ_BYTES.max(self.buffer.len()) as u64;
                    self.region.append(filled..self.region.end.min(filled + more), &mut self.buffer)?;
                }
                Err(error) => return Err(self.region.fault(error)),
            }
        }
    }
}
