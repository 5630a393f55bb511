//! `cachedir/saltern/rejected/`: records that the database does not take, in files like those of the spool.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tracing::error;

use super::Record;
use super::spool::file_content;
use crate::store::disk::{self, Error, Survives};
use crate::util::metrics::STORE_RECORDS;

const MOST_FILES: usize = 1000;

/// Keeps such records for the operator, who removes them.
pub struct Rejects {
    folder: PathBuf,
    limit_bytes: u64,
}

impl Rejects {
    pub(super) fn new(cachedir: &Path, limit_bytes: usize) -> Self {
        Rejects { folder: cachedir.join("saltern/rejected"), limit_bytes: limit_bytes as u64 }
    }

    pub fn files(&self) -> usize {
        self.names().len()
    }

    pub fn add(&self, record: &Record, cause: &str) {
        let path = self.folder.join(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().to_string());
        let kept = self.check_room(record.bytes()).and_then(|()| {
            disk::replace(&path, &file_content(std::slice::from_ref(record)), disk::PRIVATE, Survives::Kill)
        });
        report(record, cause, kept.map(|_| path));
    }

    /// For a record that is too long to be read, of which `name` has no body. The whole file is kept, by a second link.
    pub(super) fn add_spool_file(&self, file: &Path, name: &Record, cause: &str) {
        let link = || {
            let failed = Error::to("link", file);
            let path = self.folder.join(file.metadata().map_err(failed)?.ino().to_string());
            if !path.exists() {
                disk::make_private_dir(&self.folder)?;
                std::fs::hard_link(file, &path).map_err(failed)?;
            }
            Ok(path)
        };
        report(name, cause, link());
    }

    fn check_room(&self, bytes: usize) -> Result<(), Error> {
        let names = self.names();
        let used: u64 = names.iter().flat_map(|name| self.folder.join(name).metadata()).map(|file| file.len()).sum();
        if names.len() >= MOST_FILES || used + bytes as u64 > self.limit_bytes {
            return Err(Error::unusable(&self.folder, "it is full"));
        }
        Ok(())
    }

    fn names(&self) -> Vec<String> {
        let mut names = disk::names(&self.folder).unwrap_or_default();
        names.retain(|name| !name.starts_with('.'));
        names
    }
}

fn report(record: &Record, cause: &str, kept: Result<PathBuf, Error>) {
    STORE_RECORDS.count("rejected");
    let fate = match kept {
        Ok(path) => format!("It is set aside in {}", path.display()),
        Err(error) => format!("It is not set aside: {error}"),
    };
    error!("The store does not take the {record}, so the other nodes lack it: {cause}. {fate}");
}
