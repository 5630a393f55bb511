//! A mirror on disk: its lock, its stores, and the records of what is served and how the last fetch went.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use super::refs::Refs;

/// The last part is the version of the layout.
pub const HOME: &str = "saltern/git/v1";
const SERVED: &str = "served";
/// In the form of `served`, and there only while it differs from that.
const NEWEST: &str = "newest";
const HISTORY: &str = "fetched";
const DRAFT: &str = "draft";

/// The directory of one mirror.
pub struct Folder(pub PathBuf);

/// When a remote was last tried and last fetched, and how the last try failed.
#[derive(Clone, Default)]
pub struct History {
    pub attempt: Option<SystemTime>,
    pub success: Option<SystemTime>,
    pub error: Option<String>,
}

impl Folder {
    /// The kernel frees the lock when its holder dies, so none is ever stale.
    pub fn lock(&self, deadline: Instant) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let folder = File::open(&self.0)?;
        loop {
            match folder.try_lock() {
                Ok(()) => return Ok(folder),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Oldest first.
    pub fn stores(&self) -> io::Result<Vec<PathBuf>> {
        let paths = fs::read_dir(&self.0)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        let mut stores: Vec<_> = paths.into_iter().filter(|path| number_of(path).is_some()).collect();
        stores.sort_by_key(|path| number_of(path));
        Ok(stores)
    }

    /// Where to build a store, with nothing there. Needs the lock.
    pub fn draft(&self) -> PathBuf {
        let draft = self.0.join(DRAFT);
        _ = fs::remove_dir_all(&draft);
        draft
    }

    /// Makes the draft the newest store. No name is used twice, since libgit2 shares packs by their path.
    pub fn adopt_draft(&self) -> io::Result<PathBuf> {
        let newest = self.stores()?.last().and_then(|path| number_of(path)).unwrap_or(0);
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        let path = self.0.join(format!("{}.git", now.max(newest.saturating_add(1))));
        fs::rename(self.0.join(DRAFT), &path)?;
        Ok(path)
    }

    /// Deletes the stores that no process reads, and says whether that was all of them. Needs the lock.
    pub fn sweep(&self) -> io::Result<bool> {
        let mut is_empty = true;
        for path in self.stores()? {
            let store = File::open(&path)?;
            match store.try_lock() {
                Ok(()) => fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path))?,
                Err(_) => is_empty = false,
            }
        }
        Ok(is_empty)
    }

    /// Leaves a mirror that is in use, and says whether it is gone.
    pub fn delete(&self) -> io::Result<bool> {
        let Ok(_lock) = self.lock(Instant::now()) else { return Ok(false) };
        Ok(self.sweep()? && fs::remove_dir_all(&self.0).map(|()| true)?)
    }

    /// The store and its refs.
    pub fn served(&self) -> io::Result<(PathBuf, Refs)> {
        self.read_refs(SERVED)
    }

    /// The remote's own refs, if a ruling has others served.
    pub fn newest(&self) -> Option<(PathBuf, Refs)> {
        self.read_refs(NEWEST).ok()
    }

    fn read_refs(&self, file: &str) -> io::Result<(PathBuf, Refs)> {
        let text = fs::read_to_string(self.0.join(file))?;
        // The last line shows that none is missing.
        let lines = text.strip_suffix("end\n").and_then(|lines| lines.split_once('\n'));
        let parts = lines.filter(|(store, _)| number_of(Path::new(store)).is_some() && !store.contains('/'));
        let served = parts.and_then(|(store, refs)| Some((self.0.join(store), Refs::parse(refs)?)));
        served.ok_or_else(|| io::Error::other("its list of served commits is damaged"))
    }

    pub fn has_served(&self) -> bool {
        self.0.join(SERVED).exists()
    }

    pub fn save_served(&self, store: &Path, served: &Refs, newest: &Refs) -> io::Result<()> {
        let save = |file, refs| {
            let text = format!("{}\n{refs}end\n", store.file_name().unwrap_or_default().display());
            replace(&self.0.join(file), &text, File::sync_all)
        };
        if newest != served {
            return save(NEWEST, newest).and_then(|()| save(SERVED, served));
        }
        save(SERVED, served)?;
        _ = fs::remove_file(self.0.join(NEWEST));
        Ok(())
    }

    pub fn history(&self) -> History {
        let text = fs::read_to_string(self.0.join(HISTORY)).unwrap_or_default();
        let mut lines = text.splitn(3, '\n');
        let mut time = || UNIX_EPOCH.checked_add(Duration::from_secs(lines.next()?.parse().ok()?));
        let attempt = time();
        let success = time();
        History { attempt, success, error: lines.next().filter(|error| !error.is_empty()).map(str::to_owned) }
    }

    pub fn save_history(&self, history: &History) -> io::Result<()> {
        let [attempt, success] = [history.attempt, history.success]
            .map(|time| Some(time?.duration_since(UNIX_EPOCH).ok()?.as_secs().to_string()))
            .map(Option::unwrap_or_default);
        let text = format!("{attempt}\n{success}\n{}", history.error.as_deref().unwrap_or_default());
        replace(&self.0.join(HISTORY), &text, |_| Ok(()))
    }

    pub fn fault(&self, error: impl std::fmt::Display) -> String {
        format!("{}: {error}", self.0.display())
    }
}

/// Readers see the old text or the new.
pub fn replace(path: &Path, text: &str, flush: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let draft = path.with_extension(DRAFT);
    let mut file = File::create(&draft)?;
    file.write_all(text.as_bytes())?;
    flush(&file)?;
    fs::rename(draft, path)
}

fn number_of(store: &Path) -> Option<u128> {
    store.file_name()?.to_str()?.strip_suffix(".git")?.parse().ok()
}
