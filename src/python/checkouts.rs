//! Trees from git as folders, for Python that opens the files beside its own.

use std::collections::VecDeque;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tempfile::TempDir;

use crate::config::Config;
use crate::model::RelPath;
use crate::source::Snapshot;
use crate::util::metrics::LIMIT_HITS;

/// The checked-out trees that are kept, within a limit in bytes.
pub struct Checkouts {
    folder: PathBuf,
    limit_bytes: usize,
    /// The one used last is first.
    kept: Mutex<VecDeque<Arc<Checkout>>>,
}

/// Its files are removed when the last render is done with it.
pub struct Checkout {
    /// The remote and commit, the root within it, and the mountpoint.
    key: String,
    folder: TempDir,
    bytes: usize,
}

impl Checkout {
    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

impl Checkouts {
    const MOST: usize = 64;

    pub(super) fn new(config: &Config) -> Self {
        let folder = config.cachedir.join("saltern/python");
        Checkouts { folder, limit_bytes: config.limits.python_checkout_bytes, kept: Mutex::default() }
    }

    /// For the daemon's start and end.
    pub fn remove_all(&self) {
        _ = fs::remove_dir_all(&self.folder);
    }

    pub fn of(&self, snapshot: &dyn Snapshot, mountpoint: Option<&RelPath>) -> Result<Arc<Checkout>, String> {
        let mountpoint = mountpoint.map_or("", RelPath::as_str);
        let key = [snapshot.origin().unwrap_or_default(), &snapshot.location(""), mountpoint].join("\0");
        let mut kept = self.kept.lock();
        let known = kept.iter().position(|checkout| checkout.key == key).and_then(|place| kept.remove(place));
        // A checkout that lacks files would give a wrong pillar, so one that was removed is made again.
        let checkout = match known.filter(|checkout| checkout.path().is_dir()) {
            Some(checkout) => checkout,
            None => Arc::new(self.write(key, snapshot, mountpoint)?),
        };
        kept.push_front(checkout.clone());
        while kept.len() > Checkouts::MOST
            || kept.iter().map(|checkout| checkout.bytes).sum::<usize>() > self.limit_bytes
        {
            kept.pop_back();
        }
        Ok(checkout)
    }

    fn write(&self, key: String, snapshot: &dyn Snapshot, mountpoint: &str) -> Result<Checkout, String> {
        let failed = |error| format!("cannot write a checkout for Python in {}: {error}", self.folder.display());
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder).map_err(failed)?;
        let mut checkout = Checkout { key, folder: tempfile::tempdir_in(&self.folder).map_err(failed)?, bytes: 0 };
        for file in snapshot.files()?.iter() {
            let path = checkout.path().join(mountpoint).join(file.as_str());
            if snapshot.is_encoded(file) {
                // Python that opens it gets an error, and Python that does not is unharmed.
                fs::create_dir_all(&path).map_err(failed)?;
                continue;
            }
            let Some(content) = snapshot.read(file, self.limit_bytes)? else { continue };
            checkout.bytes += content.len().max(4096);
            if checkout.bytes > self.limit_bytes {
                LIMIT_HITS.count("python_checkout_bytes");
                let origin = snapshot.origin().unwrap_or_default();
                let limit = self.limit_bytes;
                return Err(format!(
                    "a checkout of {origin} takes more than {limit} bytes (saltern: python_checkout_bytes)"
                ));
            }
            path.parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| fs::write(&path, &*content))
                .map_err(failed)?;
        }
        Ok(checkout)
    }
}
