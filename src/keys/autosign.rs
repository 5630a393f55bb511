//! The operator's standing orders for keys that are not accepted yet. Files are read anew each time.
//!
//! In Salt 3007: `salt.daemons.masterapi.AutoKey`.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use tracing::warn;

use super::Error;
use crate::config::Config;
use crate::model::glob::matches_glob_or_regex;
use crate::model::text::without_bom;
use crate::model::{Arena, MinionId, Packed};
use crate::store::disk;

const MAX_LIST_BYTES: u64 = 16 << 20;
/// A stranger's value is decoded with no budget, and a map whose keys all hash alike takes quadratic time.
const MAX_GRAIN_BYTES: usize = 4096;
const GROUP_WRITES: u32 = 0o020;
const OTHERS_WRITE: u32 = 0o002;

/// Decides by the `autosign_*` and `autoreject_file` options.
pub struct Autosign<'c>(pub &'c Config);

impl Autosign<'_> {
    pub fn rejects(&self, id: &MinionId) -> Result<bool, Error> {
        self.names(self.0.keys.autoreject_file.as_deref(), id)
    }

    /// `grains` are those that the minion offers, and prove only that it knows them.
    pub fn accepts(&self, id: &MinionId, grains: Option<Packed<'_>>) -> Result<bool, Error> {
        Ok(self.0.auto_accept
            || self.names(self.0.keys.autosign_file.as_deref(), id)?
            || self.take_ticket(id)?
            || self.knows_one_of(grains)?)
    }

    fn names(&self, list: Option<&Path>, id: &MinionId) -> Result<bool, Error> {
        list.map_or(Ok(false), |list| self.any_line(list, |line| matches_glob_or_regex(line, id.as_str())))
    }

    /// A file in `minions_autosign` admits the minion of its name once.
    fn take_ticket(&self, id: &MinionId) -> Result<bool, Error> {
        let ticket = self.0.pki_dir.join("minions_autosign").join(id.as_str());
        let Some((_, metadata)) = disk::open(&ticket)? else { return Ok(false) };
        let age = metadata.modified().ok().and_then(|made| made.elapsed().ok()).unwrap_or_default();
        let lifetime = self.0.keys.autosign_timeout;
        let has_expired = !lifetime.is_zero() && age > lifetime;
        if has_expired {
            warn!("Removing {}: it is older than autosign_timeout allows", ticket.display());
        }
        Ok(disk::remove(&ticket)? && !has_expired)
    }

    fn knows_one_of(&self, grains: Option<Packed<'_>>) -> Result<bool, Error> {
        let (Some(folder), Some(grains)) = (&self.0.keys.autosign_grains_dir, grains) else { return Ok(false) };
        let arena = Arena::default();
        for name in disk::names(folder)? {
            let Some(value) = grains.get(&name).filter(|value| value.raw().len() <= MAX_GRAIN_BYTES) else { continue };
            let value = value.to_value(&arena).to_string();
            if self.any_line(&folder.join(name), |line| line == value)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn any_line(&self, list: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<bool, Error> {
        let Some((_, metadata)) = disk::open(list)? else { return Ok(false) };
        let is_own_group = || {
            let groups = rustix::process::getgroups().unwrap_or_default();
            groups.into_iter().chain([rustix::process::getegid()]).any(|group| group.as_raw() == metadata.gid())
        };
        let trusts_group =
            self.0.keys.permissive_pki_access && (!rustix::process::geteuid().is_root() || is_own_group());
        if metadata.mode() & OTHERS_WRITE != 0 || metadata.mode() & GROUP_WRITES != 0 && !trusts_group {
            warn!("Ignored {}: others than its owner may write it (permissive_pki_access)", list.display());
            return Ok(false);
        }
        let content = disk::read(list, MAX_LIST_BYTES)?.unwrap_or_default();
        let content = String::from_utf8_lossy(&content);
        let lines = without_bom(&content).lines().map(str::trim);
        Ok(lines.filter(|line| !line.is_empty() && !line.starts_with('#')).any(is_wanted))
    }
}
