//! Keeps values on disk until they are needed.

use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::region::{Region, Source};
use super::{Document, Node, Part};
use crate::model::text::sanitize;

/// So much stays in memory, which spares most results the file.
const MEMORY_BYTES: usize = 256 << 10;

/// A private file without a name. It is made when first needed, and is gone with the last document in it.
pub struct Spool {
    directory: PathBuf,
    in_memory: usize,
    source: Option<Arc<Source>>,
    length: u64,
}

impl Spool {
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Spool { directory: directory.into(), in_memory: 0, source: None, length: 0 }
    }

    /// For a command, whose user may not be able to write to `cachedir`. `/tmp` is often memory.
    pub fn temporary() -> Self {
        Spool::new(std::env::var_os("TMPDIR").unwrap_or("/var/tmp".into()))
    }

    /// Whether [`Spool::keep`] would write it to disk.
    pub fn would_write(&self, part: &Part) -> bool {
        self.in_memory + part.raw().len() > MEMORY_BYTES
    }

    pub fn keep(&mut self, part: Part) -> Result<Document, String> {
        if !self.would_write(&part) {
            self.in_memory += part.raw().len();
            return Ok(part.into());
        }
        let start = self.length;
        let source = self.append(part.raw())?;
        Ok(Document(Node::Disk(Region::new(source, start..self.length))))
    }

    /// Takes the next bytes of a value that arrives in pieces. It must be all that this spool holds.
    pub fn add_piece(&mut self, piece: &[u8]) -> Result<(), String> {
        self.append(piece).map(drop)
    }

    /// The value that the pieces make up.
    pub fn joined(self) -> Document {
        self.source.map_or_else(Document::nil, |source| Document(Node::Disk(Region::new(source, 0..self.length))))
    }

    fn append(&mut self, bytes: &[u8]) -> Result<Arc<Source>, String> {
        let name = || format!("a temporary file in {}", sanitize(&self.directory.to_string_lossy()));
        let failed = |error| format!("cannot keep a large result in {}: {error}", name());
        let source = match &self.source {
            Some(source) => source.clone(),
            None => Arc::new(Source { file: tempfile::tempfile_in(&self.directory).map_err(failed)?, name: name() }),
        };
        source.file.write_all_at(bytes, self.length).map_err(failed)?;
        self.length += bytes.len() as u64;
        self.source = Some(source.clone());
        Ok(source)
    }
}
