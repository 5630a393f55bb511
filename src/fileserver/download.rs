//! `_serve_file`. A minion does not check what it has put together, so all chunks of one download must come from
//! the version that gave the first.

use std::io::Read;
use std::net::SocketAddr;

use flate2::Compression;
use flate2::read::GzEncoder;

use super::content::Version;
use super::{FileError, Files, IoMode, Wanted, saltenv};
use crate::model::pack::{Bin, Map, Pack};
use crate::model::text::sanitize;
use crate::model::{Fields, MinionId, Packed};

/// Who asks for a file. It tells one download from another.
#[derive(Clone, Copy)]
pub struct Asker<'a> {
    pub peer: SocketAddr,
    /// Version 2 of the protocol names none.
    pub minion: Option<&'a MinionId>,
}

impl Asker<'_> {
    /// The connection tells apart the jobs of one minion. The minion carries a download over to a new connection.
    fn keys(&self, wanted: &Wanted) -> [Vec<u8>; 2] {
        let host = match self.minion {
            Some(minion) => minion.as_str().as_bytes().to_vec(),
            None => format!("/{}", self.peer.ip()).into_bytes(),
        };
        let root = wanted.index.map_or(0, |index| index.saturating_add(1)).to_le_bytes();
        let file = [&*host, wanted.env.as_str().as_bytes(), wanted.path.as_str().as_bytes(), &root].join(&0);
        [[&*file, &self.peer.port().to_le_bytes()].concat(), file]
    }
}

impl Files {
    pub(super) fn serve(&self, load: &Fields<'_>, asker: Asker<'_>, io_mode: IoMode) -> Result<Vec<u8>, FileError> {
        let missing = || Ok(Map::new().with("data", "").with("dest", "").finish());
        let (Some(offset), Some(wanted)) = (load.raw("loc"), Wanted::read(load, saltenv(load), io_mode)?) else {
            return missing();
        };
        let offset = offset.int().and_then(|offset| u64::try_from(offset).ok());
        let offset = offset.ok_or_else(|| format!("the offset asked of {} is not a whole number", wanted.name()))?;
        let gzip = load.get("gzip").filter(|level| level.is_truthy());
        let level = gzip.map(|level| io_mode.may_wait().and_then(|()| gzip_level(level))).transpose()?;
        let keys = asker.keys(&wanted);
        let begun = keys.iter().filter(|_| offset > 0).find_map(|key| self.downloads.get(key));
        let is_new = begun.is_none();
        let Some((version, mut chunk)) = self.chunk(&wanted, begun, offset, io_mode)? else { return missing() };
        if chunk.is_empty() {
            self.downloads.remove(&keys[0]);
        } else if is_new {
            for key in keys.iter() {
                self.downloads.insert(key, version.clone(), 2 * size_of::<Version>());
            }
        }
        let gzip = gzip.filter(|_| !chunk.is_empty());
        if let Some(level) = gzip.and(level) {
            let plain = std::mem::take(&mut chunk);
            GzEncoder::new(plain.as_slice(), level).read_to_end(&mut chunk).map_err(|error| error.to_string())?;
        }
        // The chunk comes last, so that the reply is allocated once at its full size.
        Ok(Map::new().with("dest", &wanted.path).with_some("gzip", gzip).with("data", Bin(&chunk)).finish())
    }

    fn chunk(
        &self,
        wanted: &Wanted,
        begun: Option<Version>,
        offset: u64,
        io_mode: IoMode,
    ) -> Result<Option<(Version, Vec<u8>)>, FileError> {
        let (version, found) = match begun {
            Some(version) => (version, None),
            None => match self.find(wanted, io_mode)? {
                Some(found) => (found.version(), Some(found)),
                None => return Ok(None),
            },
        };
        let length = version.size.saturating_sub(offset).min(self.config.file_buffer_size as u64) as usize;
        let chunk = if length == 0 {
            Vec::new()
        } else if let Some(body) = self.contents.kept(&version, io_mode)? {
            body.chunk(offset, length).map_err(|error| format!("cannot read the copy of {}: {error}", wanted.name()))?
        } else {
            io_mode.may_wait()?;
            let found = found.map_or_else(|| self.find(wanted, io_mode), |found| Ok(Some(found)))?;
            let found = found.filter(|found| found.version().looks_like(&version));
            let found = found.ok_or_else(|| FileError::Changed(wanted.name()))?;
            self.contents.chunk(&found, &version, offset, length, io_mode)?
        };
        Ok(Some((version, chunk)))
    }
}

impl Wanted {
    fn name(&self) -> String {
        sanitize(&format!("{} in {}", self.path, self.env)).into_owned()
    }
}

fn gzip_level(level: Packed<'_>) -> Result<Compression, FileError> {
    match level.int() {
        Some(level @ 1..=9) => Ok(Compression::new(level as u32)),
        Some(-1) => Ok(Compression::default()),
        _ if level.raw() == true.packed() => Ok(Compression::fast()),
        _ => Err("gzip must be a level of compression from 1 to 9".to_owned().into()),
    }
}
