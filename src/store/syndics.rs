//! `cachedir/syndics`, where Salt leaves an empty file for each syndic. Its client does not report those as silent.

use std::path::PathBuf;

use super::disk::{self, Error, Survives};
use super::keys::{KeyStore, Status};
use crate::config::Config;
use crate::model::MinionId;
use crate::model::text::hex;

/// Salt looks only at whether the file is there. A digest of the key follows.
const SELF_DECLARED: &str = "saltern 1: self-declared";
const MOST_BYTES: u64 = 1024;

/// Why a key counts as a syndic's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// The operator has named it, or it was a syndic under Salt.
    Named,
    /// It said so when it first started. That holds for this key, and no later one of the same id.
    SelfDeclared,
}

/// The files that mark ids as those of syndics.
pub struct SyndicMarks {
    folder: PathBuf,
    keys: KeyStore,
}

impl SyndicMarks {
    pub fn new(config: &Config) -> Self {
        SyndicMarks { folder: config.cachedir.join("syndics"), keys: KeyStore::new(&config.pki_dir) }
    }

    pub fn standing(&self, id: &MinionId) -> Option<Standing> {
        let path = self.folder.join(id.as_str());
        if path.metadata().ok()?.len() == 0 {
            return Some(Standing::Named);
        }
        (disk::read(&path, MOST_BYTES).ok()?? == self.declaration(id).ok()?).then_some(Standing::SelfDeclared)
    }

    pub fn mark(&self, id: &MinionId, standing: Standing) -> Result<(), Error> {
        let content = if standing == Standing::Named { Vec::new() } else { self.declaration(id)? };
        disk::replace(&self.folder.join(id.as_str()), &content, disk::PRIVATE, Survives::PowerLoss).map(drop)
    }

    fn declaration(&self, id: &MinionId) -> Result<Vec<u8>, Error> {
        let key = self.keys.read(Status::Accepted, id)?.unwrap_or_default();
        Ok(format!("{SELF_DECLARED} {}\n", hex(&openssl::sha::sha256(key.trim_ascii()))).into())
    }
}
