//! The `minionfs` backend: what minions have sent with `cp.push`, as `MOUNTPOINT/MINION/PATH`.
//!
//! In Salt 3007: `salt.fileserver.minionfs`.

use std::fs;
use std::io::ErrorKind;
use std::sync::Arc;

use super::Listing;
use super::content::{Found, Source};
use super::lists::{Sorted, Unsorted};
use crate::config::Config;
use crate::model::{MinionId, RelPath};
use crate::source::{Directory, Snapshot};

/// The pushed files of all minions, as one tree.
pub struct Minionfs(pub Arc<Config>);

impl Minionfs {
    pub(super) fn find(&self, path: &RelPath) -> Result<Option<Found>, String> {
        let Some((folder, inner)) = self.place_of(path) else { return Ok(None) };
        let location = folder.location(inner.as_str());
        let opened = folder.open(&inner)?.map(|(file, metadata)| Source::Disk(Some(file), metadata));
        Ok(opened.map(|source| Found::new(path, location, "minionfs", source)))
    }

    pub(super) fn list(&self, listing: Listing, prefix: &str) -> Result<Sorted, String> {
        let mut found = Unsorted::default();
        let minions = self.0.cachedir.join("minions");
        let unreadable = |error| format!("cannot list {}: {error}", minions.display());
        let entries = match fs::read_dir(&minions) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            entries => Some(entries.map_err(unreadable)?),
        };
        for entry in entries.into_iter().flatten() {
            let minion = entry.map_err(unreadable)?.file_name().to_string_lossy().into_owned();
            let start = format!("{}{minion}/", self.mount());
            let is_wanted = start.starts_with(prefix) || prefix.starts_with(&start);
            let Some(folder) = self.folder_of(&minion).filter(|_| is_wanted) else { continue };
            folder.walk(|entry| {
                let path = [&start, entry.path].concat();
                let belongs = match listing {
                    Listing::Files => !entry.is_dir && !self.0.file_ignore.matches(&path),
                    Listing::Dirs => entry.is_dir,
                    Listing::EmptyDirs | Listing::Links => false,
                };
                if belongs && !entry.is_link && path.starts_with(prefix) {
                    found.add(&path);
                }
                Ok(!entry.is_link)
            })?;
        }
        Ok(found.sorted())
    }

    fn mount(&self) -> String {
        self.0.minionfs.mountpoint.as_ref().map(|mountpoint| format!("{mountpoint}/")).unwrap_or_default()
    }

    fn folder_of(&self, minion: &str) -> Option<Directory> {
        let id = MinionId::new(minion).ok().filter(|_| self.0.minionfs.exposes(minion))?;
        Some(Directory::new(self.0.cachedir.join("minions").join(id.as_str()).join("files"), false, &self.0.limits))
    }

    /// A minion must not decide which states others get, so no `top.sls` is served.
    fn place_of(&self, path: &RelPath) -> Option<(Directory, RelPath)> {
        let (minion, inner) = path.as_str().strip_prefix(&self.mount())?.split_once('/')?;
        let folder = self.folder_of(minion)?;
        let is_hidden =
            inner.rsplit('/').next() == Some("top.sls") || self.0.file_ignore.matches(&folder.location(inner));
        Some((folder, RelPath::new(inner).ok().filter(|_| !is_hidden)?))
    }
}

impl Snapshot for Minionfs {
    fn read(&self, path: &RelPath, max_bytes: usize) -> Result<Option<Arc<Vec<u8>>>, String> {
        self.place_of(path).map_or(Ok(None), |(folder, inner)| folder.read(&inner, max_bytes))
    }

    fn files(&self) -> Result<Arc<Vec<RelPath>>, String> {
        Ok(Arc::new(self.list(Listing::Files, "")?.paths().filter_map(|path| RelPath::new(path).ok()).collect()))
    }

    fn location(&self, path: &str) -> String {
        format!("salt://{path}")
    }

    fn origin(&self) -> Option<&str> {
        Some("minionfs")
    }
}
