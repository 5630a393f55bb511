//! `_file_recv`, which `cp.push` sends.
//!
//! In Salt 3007: `salt.master.AESFuncs._file_recv`.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use super::Files;
use crate::keys::VerifiedMinion;
use crate::model::text::shorten;
use crate::model::{Fields, Packed, RelPath};
use crate::store::disk;

impl Files {
    /// Stores one chunk below the minion's own directory. The error is the reason for refusing it.
    pub fn receive(&self, minion: &VerifiedMinion, load: &Fields<'_>) -> Result<(), String> {
        let limit = self.config.file_recv_bytes.ok_or("file_recv is off")?;
        let parts = load.get("path").filter(|path| path.is_array()).map(|path| path.items().map(Packed::str));
        let parts: Vec<&str> = parts.and_then(Iterator::collect).ok_or("its path is not a list of names")?;
        let path = RelPath::new(&parts.join("/")).map_err(|error| error.to_string())?;
        let offset = load.int("loc").and_then(|offset| u64::try_from(offset).ok());
        let (offset, data) = offset.zip(load.bytes("data")).ok_or("it lacks an offset or data")?;
        let announced = load.int("size").and_then(|size| u64::try_from(size).ok()).unwrap_or(0);
        if announced.max(offset + data.len() as u64) > limit {
            return Err(format!("{} is larger than {limit} bytes (file_recv_max_size)", shorten(path.as_str())));
        }
        let place = self.config.cachedir.join("minions").join(minion.id().as_str()).join("files").join(path.as_str());
        if let Some(folder) = place.parent().filter(|_| offset == 0) {
            disk::make_private_dir(folder).map_err(|error| error.to_string())?;
        }
        let mut options = File::options();
        options.write(true).create(offset == 0).truncate(offset == 0);
        options.mode(disk::PRIVATE).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        // A chunk that is sent twice overwrites itself.
        let written = options.open(&place).and_then(|file| match file.metadata()? {
            stored if !stored.is_file() => Err(io::Error::other("it is not a regular file")),
            stored if stored.len() < offset => Err(io::Error::other("an earlier chunk is missing")),
            _ => file.write_all_at(data, offset),
        });
        written.map_err(|error| disk::Error::to("write", &place)(error).to_string())
    }
}
