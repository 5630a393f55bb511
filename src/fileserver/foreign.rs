//! Backends that are not built in, such as s3fs. Whoever runs them puts a copy of each file on this machine's disk,
//! and it is hashed and sent from there like any other.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use super::content::{Found, Source};
use super::lists::{Sorted, Unsorted};
use super::{Files, Listing};
use crate::model::pack::Map;
use crate::model::{Packed, PackedBuf, RelPath, SaltEnv};
use crate::source::{Directory, Snapshot};

/// Calls a backend's functions. It is passed in, since Python is in a higher layer.
pub trait ForeignBackends: Send + Sync {
    /// Blocks. `function` is a name in Salt's interface for backends, or `copy`, which gives the fields of a [`Copy`].
    fn call(&self, backend: &str, function: &str, load: Map) -> Result<PackedBuf, String>;
}

/// One environment of such a backend.
pub struct ForeignTree {
    pub files: Arc<Files>,
    pub backend: String,
    pub env: SaltEnv,
}

/// A backend's file on this machine.
struct Copy {
    path: String,
    /// What the backend says of the original, as `os.stat` would. It may be nil.
    stat: PackedBuf,
}

impl Files {
    /// Has the backend look for changes.
    pub fn update_foreign(&self, backend: &str) -> Result<(), String> {
        self.call_foreign(backend, "update", Map::new()).map(drop)
    }

    pub(super) fn foreign_envs(&self, backend: &str) -> Result<Vec<String>, String> {
        let envs = self.call_foreign(backend, "envs", Map::new())?;
        Ok(envs.get().items().filter_map(Packed::str).map(str::to_owned).collect())
    }

    pub(super) fn foreign_list(
        &self,
        backend: &str,
        listing: Listing,
        env: &SaltEnv,
        prefix: &str,
    ) -> Result<Sorted, String> {
        let function = match listing {
            Listing::Files => "file_list",
            Listing::Dirs => "dir_list",
            Listing::EmptyDirs => "file_list_emptydirs",
            Listing::Links => "symlink_list",
        };
        let paths = self.call_foreign(backend, function, for_list(env, prefix))?;
        let mut found = Unsorted::default();
        paths
            .get()
            .items()
            .filter_map(Packed::str)
            .filter(|path| path.starts_with(prefix))
            .for_each(|path| found.add(path));
        Ok(found.sorted())
    }

    pub(super) fn foreign_links(
        &self,
        backend: &str,
        env: &SaltEnv,
        prefix: &str,
    ) -> Result<BTreeMap<String, String>, String> {
        let links = self.call_foreign(backend, "symlink_list", for_list(env, prefix))?;
        let links = links.get().entries().filter_map(|(path, target)| path.str().zip(target.str()));
        Ok(links
            .filter(|(path, _)| path.starts_with(prefix))
            .map(|(path, target)| (path.into(), target.into()))
            .collect())
    }

    pub(super) fn foreign_file(&self, backend: &str, env: &SaltEnv, path: &RelPath) -> Result<Option<Found>, String> {
        let Some(copy) = self.copy_of(backend, env, path)? else { return Ok(None) };
        let opened = File::open(&copy.path).and_then(|file| Ok((file.metadata()?, file)));
        let (metadata, file) = opened.map_err(|error| format!("cannot read {}: {error}", copy.path))?;
        let found = Found::new(path, copy.path, backend, Source::Disk(Some(file), metadata));
        Ok(Some(Found { stat: Some(copy.stat), ..found }))
    }

    fn copy_of(&self, backend: &str, env: &SaltEnv, path: &RelPath) -> Result<Option<Copy>, String> {
        let answer = self.call_foreign(backend, "copy", Map::new().with("saltenv", env.as_str()).with("path", path))?;
        let answer = answer.get();
        let stat = PackedBuf::of(answer.get("stat"));
        Ok(answer.get("path").and_then(Packed::str).map(|path| Copy { path: path.into(), stat }))
    }

    fn call_foreign(&self, backend: &str, function: &str, load: Map) -> Result<PackedBuf, String> {
        let backends = self.foreign.get().and_then(|backends| backends.upgrade());
        let called =
            backends.ok_or("a reload has replaced it".to_owned()).and_then(|it| it.call(backend, function, load));
        called.map_err(|problem| format!("the file server's back end {backend} failed: {problem}"))
    }
}

impl Snapshot for ForeignTree {
    fn read(&self, path: &RelPath, max_bytes: usize) -> Result<Option<Arc<Vec<u8>>>, String> {
        let Some(copy) = self.files.copy_of(&self.backend, &self.env, path)? else { return Ok(None) };
        let (folder, name) = copy.path.rsplit_once('/').unwrap_or_default();
        let name = RelPath::new(name).map_err(|error| error.to_string())?;
        Directory::new(folder.into(), false, &self.files.config.limits).read(&name, max_bytes)
    }

    fn files(&self) -> Result<Arc<Vec<RelPath>>, String> {
        let list = self.files.foreign_list(&self.backend, Listing::Files, &self.env, "")?;
        Ok(Arc::new(list.paths().filter_map(|path| RelPath::new(path).ok()).collect()))
    }

    fn location(&self, path: &str) -> String {
        format!("salt://{path}")
    }

    fn origin(&self) -> Option<&str> {
        Some(&self.backend)
    }
}

fn for_list(env: &SaltEnv, prefix: &str) -> Map {
    Map::new().with("saltenv", env.as_str()).with("prefix", prefix)
}
