//! `cachedir/saltern/changed-1/`: an empty file for each changed file that the store does not have yet, so that a
//! restart does not forget it.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::Kind;
use crate::store::disk::{self, Error};

/// Jobs and returns have the spool instead.
const KINDS: [Kind; 4] = [Kind::Token, Kind::Mine, Kind::PillarErrors, Kind::Data];

/// The folder of those empty files.
pub struct Marks(PathBuf);

impl Marks {
    pub fn new(cachedir: &Path) -> Self {
        Marks(cachedir.join("saltern/changed-1"))
    }

    pub fn list(&self) -> Result<Vec<(Kind, String)>, Error> {
        let mut names = Vec::new();
        for kind in KINDS {
            let keys = disk::names(&self.0.join(kind.name()))?.into_iter().filter(|key| !key.starts_with(".draft-"));
            names.extend(keys.map(|key| (kind, key)));
        }
        Ok(names)
    }

    pub fn add(&self, kind: Kind, key: &str) -> Result<(), Error> {
        let Some(path) = self.path(kind, key) else { return Ok(()) };
        let create = || File::options().append(true).create(true).mode(disk::PRIVATE).open(&path).map(drop);
        let created = match create() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                disk::make_private_dir(&self.0.join(kind.name()))?;
                create()
            }
            created => created,
        };
        created.map_err(Error::to("write", &path))
    }

    /// One that stays only has its file sent again after a restart.
    pub fn remove(&self, kind: Kind, key: &str) {
        _ = self.path(kind, key).map(|path| disk::remove(&path));
    }

    fn path(&self, kind: Kind, key: &str) -> Option<PathBuf> {
        KINDS.contains(&kind).then(|| self.0.join(kind.name()).join(key))
    }
}
