//! One directory of `pillar_roots` or `file_roots`. Nothing is remembered, so an edit is seen at once.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, openat, openat2, statat};
use rustix::io::Errno;

use super::{Snapshot, Witnesses, stamp, too_large, too_many_entries, unless_absent};
use crate::config::Limits;
use crate::model::RelPath;
use crate::model::text::sanitize;

/// Should a file become a FIFO between the look and the opening, these keep us from waiting on it.
const FOR_READING: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);
const FOR_DESCENDING: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// A snapshot that reads a directory on disk.
pub struct Directory {
    path: PathBuf,
    follow: bool,
    max_entries: usize,
}

/// A name met on a walk.
pub struct Entry<'a> {
    /// Relative to the root.
    pub path: &'a str,
    /// Also true of a link to a directory.
    pub is_dir: bool,
    pub is_link: bool,
}

impl Directory {
    /// With `follow`, symbolic links may lead outside `path`. A directory that does not exist is empty.
    pub fn new(path: PathBuf, follow: bool, limits: &Limits) -> Self {
        Directory { path, follow, max_entries: limits.tree_entries }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `None` if there is no such regular file within bounds.
    pub fn open(&self, path: &RelPath) -> Result<Option<(File, Metadata)>, String> {
        let full = self.path.join(path.as_str());
        let opened = if self.follow { open_regular(CWD, &full, AtFlags::empty()) } else { self.open_confined(&full) };
        let opened = unless_absent(opened).map_err(failed("read", &full))?.flatten();
        // What this learns lets `glance` answer next time.
        Ok(opened.inspect(|(_, metadata)| _ = stamp::is_local(&full, metadata)))
    }

    /// What [`Directory::open`] would find, if the kernel can tell without waiting for a disk or a network.
    pub fn glance(&self, path: &RelPath) -> Option<Option<Metadata>> {
        let how = if self.follow { ResolveFlags::CACHED } else { ResolveFlags::CACHED | ResolveFlags::NO_SYMLINKS };
        match openat2(CWD, self.path.join(path.as_str()), OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), how) {
            Ok(handle) => {
                let metadata = File::from(handle).metadata().ok().filter(stamp::is_known_local)?;
                Some(metadata.is_file().then_some(metadata))
            }
            Err(Errno::NOENT | Errno::NOTDIR) => Some(None),
            Err(_) => None,
        }
    }

    /// Shows each name to `visit`, which says of a directory whether to go into it. Names that are not UTF-8 are
    /// left out, since no request can name them.
    pub fn walk(&self, visit: impl FnMut(&Entry<'_>) -> Result<bool, String>) -> Result<(), String> {
        self.walk_noting(None, visit)
    }

    pub fn walk_noting(
        &self,
        mut witnesses: Option<&mut Witnesses>,
        mut visit: impl FnMut(&Entry<'_>) -> Result<bool, String>,
    ) -> Result<(), String> {
        let mut look = |action, path: &Path| {
            let metadata = unless_absent(fs::metadata(path)).map_err(failed(action, path))?;
            if let Some(witnesses) = witnesses.as_mut() {
                witnesses.add(path, metadata.as_ref());
            }
            Ok::<_, String>(metadata)
        };
        let mut pending = vec![(String::new(), 0)];
        let mut ancestors = Vec::new();
        let mut count = 0;
        while let Some((mut path, depth)) = pending.pop() {
            let folder = self.path.join(&path);
            let failed = failed("list", &folder);
            let Some(metadata) = look("list", &folder)? else { continue };
            ancestors.truncate(depth);
            if ancestors.contains(&(metadata.dev(), metadata.ino())) {
                continue;
            }
            ancestors.push((metadata.dev(), metadata.ino()));
            let folder_length = path.len();
            for item in unless_absent(fs::read_dir(&folder)).map_err(failed)?.into_iter().flatten() {
                count += 1;
                if count > self.max_entries {
                    return Err(too_many_entries(&self.path.to_string_lossy(), self.max_entries));
                }
                let item = item.map_err(failed)?;
                let Some(kind) = unless_absent(item.file_type()).map_err(failed)? else { continue };
                let Ok(name) = item.file_name().into_string() else { continue };
                path.truncate(folder_length);
                path.push_str(&name);
                let is_link = kind.is_symlink();
                let is_dir = kind.is_dir() || is_link && look("follow", &item.path())?.is_some_and(|end| end.is_dir());
                let wanted = visit(&Entry { path: &path, is_dir, is_link })?;
                if wanted && is_dir && (!is_link || self.may_follow(&item.path())) {
                    pending.push((format!("{path}/"), depth + 1));
                }
            }
        }
        Ok(())
    }

    /// Sorted. What `is_left_out` is neither listed nor gone into.
    pub fn files_but(&self, is_left_out: impl Fn(&str) -> bool) -> Result<Arc<Vec<RelPath>>, String> {
        let mut files = Vec::new();
        self.walk(|entry| {
            let is_wanted = !is_left_out(entry.path);
            if is_wanted && !entry.is_dir {
                files.push(RelPath::new(entry.path).map_err(|error| error.to_string())?);
            }
            Ok(is_wanted)
        })?;
        files.sort_unstable();
        Ok(Arc::new(files))
    }

    fn may_follow(&self, link: &Path) -> bool {
        self.follow || matches!(self.resolve(link), Ok(Some(_)))
    }

    /// The real root and the real path below it, unless `full` leads outside.
    fn resolve(&self, full: &Path) -> io::Result<Option<(PathBuf, PathBuf)>> {
        let root = self.path.canonicalize()?;
        Ok(full.canonicalize()?.strip_prefix(&root).ok().map(|inner| (root.clone(), inner.to_owned())))
    }

    /// Opens the resolved path from the root's handle without following any link, so that one made after the
    /// check cannot lead outside. `openat2` would refuse absolute links that stay inside, and old kernels lack it.
    fn open_confined(&self, full: &Path) -> io::Result<Option<(File, Metadata)>> {
        let Some((root, inner)) = self.resolve(full)? else {
            tracing::warn!(
                "{} leads outside its root, so it is not served; only the file server follows such links, with \
                 fileserver_followsymlinks",
                sanitize(&full.to_string_lossy())
            );
            return Ok(None);
        };
        let (Some(parent), Some(name)) = (inner.parent(), inner.file_name()) else { return Ok(None) };
        let mut folder = openat(CWD, root, FOR_DESCENDING, Mode::empty())?;
        for part in parent {
            folder = openat(&folder, part, FOR_DESCENDING, Mode::empty())?;
        }
        open_regular(&folder, Path::new(name), AtFlags::SYMLINK_NOFOLLOW)
    }
}

impl Snapshot for Directory {
    fn read(&self, path: &RelPath, max_bytes: usize) -> Result<Option<Arc<Vec<u8>>>, String> {
        let Some((file, metadata)) = self.open(path)? else { return Ok(None) };
        let mut content = Vec::new();
        if metadata.len() <= max_bytes as u64 {
            content.reserve_exact(metadata.len() as usize + 1);
            let read = file.take((max_bytes as u64).saturating_add(1)).read_to_end(&mut content);
            read.map_err(|error| failed("read", &self.path.join(path.as_str()))(error))?;
        }
        if metadata.len().max(content.len() as u64) > max_bytes as u64 {
            return Err(too_large(&self.location(path.as_str()), max_bytes));
        }
        Ok(Some(Arc::new(content)))
    }

    /// Like Salt's list, this has dangling links and FIFOs too: a glob that matches one finds its SLS missing.
    fn files(&self) -> Result<Arc<Vec<RelPath>>, String> {
        self.files_but(|_| false)
    }

    fn origin(&self) -> Option<&str> {
        None
    }

    fn location(&self, path: &str) -> String {
        format!("{}/{path}", self.path.to_string_lossy().trim_end_matches('/'))
    }
}

/// Looks before it opens, because merely opening a device or a FIFO has effects.
fn open_regular(folder: impl std::os::fd::AsFd, path: &Path, links: AtFlags) -> io::Result<Option<(File, Metadata)>> {
    if FileType::from_raw_mode(statat(&folder, path, links)?.st_mode) != FileType::RegularFile {
        return Ok(None);
    }
    let flags = if links.is_empty() { FOR_READING } else { FOR_READING | OFlags::NOFOLLOW };
    let file = File::from(openat(&folder, path, flags, Mode::empty())?);
    let metadata = file.metadata()?;
    Ok(metadata.is_file().then_some((file, metadata)))
}

fn failed<'p>(action: &'static str, path: &'p Path) -> impl Fn(io::Error) -> String + Copy + 'p {
    move |cause| format!("cannot {action} {}: {cause}", sanitize(&path.to_string_lossy()))
}
