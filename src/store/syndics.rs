//! `cachedir/syndics`, where Salt leaves an empty file for each syndic. Its client does not report those as silent.

use std::path::{Path, PathBuf};

use super::disk::{self, Error, Survives};
use crate::model::MinionId;

/// Salt looks only at whether the file is there.
const SELF_DECLARED: &[u8] = b"saltern 1: self-declared\n";

/// Why a key counts as a syndic's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// The operator has named it, or it was a syndic under Salt.
    Named,
    /// It said so when it first started.
    SelfDeclared,
}

/// The files that mark ids as those of syndics.
pub struct SyndicMarks(PathBuf);

impl SyndicMarks {
    pub fn new(cachedir: &Path) -> Self {
        SyndicMarks(cachedir.join("syndics"))
    }

    pub fn standing(&self, id: &MinionId) -> Option<Standing> {
        let mark = self.0.join(id.as_str()).metadata().ok()?;
        Some(if mark.len() == 0 { Standing::Named } else { Standing::SelfDeclared })
    }

    pub fn mark(&self, id: &MinionId, standing: Standing) -> Result<(), Error> {
        let content = if standing == Standing::Named { b"" } else { SELF_DECLARED };
        disk::replace(&self.0.join(id.as_str()), content, disk::PRIVATE, Survives::PowerLoss).map(drop)
    }
}
