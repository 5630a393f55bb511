//! Reading one part of a minion's cached data. Up to Salt 3007 the grains share a file with the pillar, which may be
//! a hundred times their size, so a file is read only as far as needed.

use std::io::Read;
use std::path::Path;

use super::{MAX_FILE_BYTES, MinionData, Part};
use crate::model::{MinionId, Packed, msgpack};
use crate::store::disk::{self, Error};

/// Enough for most grains.
const FIRST_READ_BYTES: u64 = 48 << 10;

impl MinionData {
    /// One well-formed packed value, from the layout that has the newer file.
    pub fn read(&self, id: &MinionId, part: Part) -> Result<Option<Vec<u8>>, Error> {
        self.read_with(id, part, |packed| packed.raw().to_vec())
    }

    /// Like [`MinionData::read`], for one who keeps only what `take` makes of the value.
    pub fn read_with<T>(&self, id: &MinionId, part: Part, take: impl Fn(Packed<'_>) -> T) -> Result<Option<T>, Error> {
        let (path, is_alone, _) = self.newer_file(id, part);
        if is_alone {
            return read_until(&path, MAX_FILE_BYTES, |content| Ok(Some(take(Packed::parse(content)?))));
        }
        let first_bytes = if part == Part::Grains { FIRST_READ_BYTES } else { MAX_FILE_BYTES };
        read_until(&path, first_bytes, |content| {
            let Some(mut rest) = after_key(content, part.name())? else { return Ok(None) };
            Ok(Some(take(Packed::split_from(&mut rest)?)))
        })
    }

    /// Whether the part is cached. Its value is not read.
    pub fn has(&self, id: &MinionId, part: Part) -> Result<bool, Error> {
        let (path, is_alone, _) = self.newer_file(id, part);
        if is_alone {
            return Ok(disk::open(&path)?.is_some());
        }
        Ok(read_until(&path, FIRST_READ_BYTES, |content| Ok(after_key(content, part.name())?.map(drop)))?.is_some())
    }
}

/// Gives `parse` ever more of the file, for as long as it finds the content cut short.
fn read_until<T>(
    path: &Path,
    first_bytes: u64,
    parse: impl Fn(&[u8]) -> Result<Option<T>, msgpack::Error>,
) -> Result<Option<T>, Error> {
    let Some((file, metadata)) = disk::open(path)? else { return Ok(None) };
    if metadata.len() > MAX_FILE_BYTES {
        return Err(Error::unusable(path, format!("it is longer than {MAX_FILE_BYTES} bytes")));
    }
    let mut content = Vec::new();
    let mut wanted = first_bytes;
    loop {
        let more = wanted.min(metadata.len()) - content.len() as u64;
        content.reserve_exact(more as usize);
        let added = (&file).take(more).read_to_end(&mut content).map_err(Error::to("read", path))?;
        match parse(&content) {
            Err(msgpack::Error::Incomplete) if added > 0 => wanted *= 2,
            outcome => return outcome.map_err(|error| Error::unusable(path, error)),
        }
    }
}

/// What follows `key` in a map of which `content` may be only the start.
fn after_key<'c>(content: &'c [u8], key: &str) -> Result<Option<&'c [u8]>, msgpack::Error> {
    let mut rest = content;
    let Ok(length) = rmp::decode::read_map_len(&mut rest) else { return Packed::parse(content).map(|_| None) };
    for _ in 0..length {
        if Packed::split_from(&mut rest)?.str() == Some(key) {
            return Ok(Some(rest));
        }
        Packed::split_from(&mut rest)?;
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pack::{Map, Pack};
    use crate::store::minion_data::Layout;

    #[test]
    fn grains_of_any_size_are_read_without_the_pillar_behind_them() {
        let cachedir = tempfile::tempdir().unwrap();
        let data = MinionData::new(cachedir.path(), Layout::PerMinion);
        let id = MinionId::new("web").unwrap();
        for size in [1, 5 * FIRST_READ_BYTES as usize] {
            let grains = Map::new().with("note", "x".repeat(size)).packed();
            let malformed = [0xc1];
            data.write(&id, &grains, &malformed, None).unwrap();
            assert_eq!(data.read(&id, Part::Grains).unwrap(), Some(grains));
            assert!(data.has(&id, Part::Pillar).unwrap());
            assert!(data.read(&id, Part::Pillar).unwrap_err().is_of_content());
        }
    }
}
