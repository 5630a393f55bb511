//! Notices of changes to the minion data cache, whichever program makes them. The kernel queues each notice before
//! the call that made the change returns, so a file of which there is none need not be looked at again.

use std::fs::{self, Metadata};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;
use tracing::warn;

use super::{MinionData, Part};
use crate::model::MinionId;
use crate::store::disk;

const FLAGS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::ONLYDIR);
/// The folders of `cachedir` that hold minions' data.
const FOLDERS: [(&str, Folder); 4] = [
    ("minions", Folder::Minions),
    ("grains", Folder::Bank(Part::Grains)),
    ("pillar", Folder::Bank(Part::Pillar)),
    ("mine", Folder::Bank(Part::Mine)),
];
const WATCHES_OF_OLD_KERNELS: usize = 8192;

/// Whether a folder is on a file system that only this machine changes.
pub type IsLocal = fn(&Path, &Metadata) -> bool;

/// Watches nothing until it is asked to [`cover`](Watch::cover) a minion.
pub struct Watch {
    data: MinionData,
    is_local: IsLocal,
    session: Mutex<Option<Session>>,
}

/// Which cached data has changed since the last look.
pub enum Changes {
    Only(Vec<(MinionId, Part)>),
    /// Notices were lost, or a whole folder came or went. No minion is covered any more.
    Unknown,
}

/// Lasts for as long as each of [`FOLDERS`] stays the same directory, or stays absent.
struct Session {
    /// The device and inode of each.
    identities: [Option<(u64, u64)>; 4],
    /// `None` if they cannot be watched.
    notices: Option<OwnedFd>,
    watched: foldhash::HashMap<i32, Folder>,
    max_watches: usize,
    has_warned: bool,
}

enum Folder {
    Minions,
    Bank(Part),
    OfMinion(MinionId),
}

impl Watch {
    pub fn new(data: MinionData, is_local: IsLocal) -> Self {
        Watch { data, is_local, session: Mutex::default() }
    }

    /// Says whether the next change to this part will be noticed. Call it again after each such change.
    pub fn cover(&self, id: &MinionId, part: Part) -> bool {
        let is_watched = self.session.lock().get_or_insert_with(|| self.start()).add(id, &self.data.own_directory(id));
        is_watched && self.data.files(id, part).iter().all(|path| changes_only_in_its_folder(path))
    }

    pub fn take_changes(&self) -> Changes {
        let mut current = self.session.lock();
        let Some(session) = current.as_mut() else { return Changes::Only(Vec::new()) };
        if session.identities == self.identities()
            && let Some(changes) = session.read_notices()
        {
            return Changes::Only(changes);
        }
        *current = None;
        Changes::Unknown
    }

    fn start(&self) -> Session {
        let allowed = fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").unwrap_or_default();
        let mut session = Session {
            identities: self.identities(),
            notices: None,
            watched: foldhash::HashMap::default(),
            // The user's other programs draw on the same allowance.
            max_watches: allowed.trim().parse().unwrap_or(WATCHES_OF_OLD_KERNELS) / 2,
            has_warned: false,
        };
        let is_remote = |path: PathBuf| path.metadata().is_ok_and(|found| !(self.is_local)(&path, &found));
        if FOLDERS.iter().any(|(name, _)| is_remote(self.data.cachedir.join(name))) {
            return session;
        }
        if let Err(error) = session.watch_folders(&self.data.cachedir) {
            warn!("Targets and the mine are slower, since inotify cannot watch the minion data cache: {error}");
        }
        session
    }

    fn identities(&self) -> [Option<(u64, u64)>; 4] {
        FOLDERS.map(|(name, _)| self.data.cachedir.join(name).metadata().ok().map(|found| (found.dev(), found.ino())))
    }
}

impl Session {
    fn watch_folders(&mut self, cachedir: &Path) -> Result<(), Errno> {
        let notices = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC)?;
        for (name, folder) in FOLDERS {
            match inotify::add_watch(&notices, cachedir.join(name), FLAGS) {
                Ok(number) => _ = self.watched.insert(number, folder),
                Err(Errno::NOENT) => {}
                Err(error) => return Err(error),
            }
        }
        self.notices = Some(notices);
        Ok(())
    }

    fn add(&mut self, id: &MinionId, own_directory: &Path) -> bool {
        let Some(notices) = &self.notices else { return false };
        match inotify::add_watch(notices, own_directory, FLAGS | WatchFlags::DONT_FOLLOW) {
            Ok(number) if self.watched.len() < self.max_watches || self.watched.contains_key(&number) => {
                self.watched.insert(number, Folder::OfMinion(id.clone()));
                return true;
            }
            Ok(number) => _ = inotify::remove_watch(notices, number),
            // The watch on its parent tells when it comes.
            Err(Errno::NOENT) => return true,
            Err(Errno::NOSPC) => {}
            Err(_) => return false,
        }
        if !std::mem::replace(&mut self.has_warned, true) {
            warn!("Targets and the mine are slower until fs.inotify.max_user_watches is twice the number of minions");
        }
        false
    }

    /// `None` if they do not tell all that has changed.
    fn read_notices(&mut self) -> Option<Vec<(MinionId, Part)>> {
        let mut changes = Vec::new();
        let Some(notices) = &self.notices else { return Some(changes) };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(notices, &mut buffer);
        loop {
            let notice = match reader.next() {
                Ok(notice) if notice.events().contains(inotify::ReadFlags::QUEUE_OVERFLOW) => return None,
                Ok(notice) => notice,
                Err(Errno::INTR) => continue,
                Err(Errno::AGAIN) => return Some(changes),
                Err(_) => return None,
            };
            // A notice without a name is of the watched folder itself.
            let name = notice.file_name().map(|name| name.to_str().unwrap_or_default());
            let (id, parts): (_, &[Part]) = match (self.watched.get(&notice.wd()), name) {
                (Some(Folder::Minions | Folder::Bank(_)), None) => return None,
                (Some(Folder::Minions), Some(name)) => (MinionId::new(name).ok(), &Part::ALL),
                (Some(Folder::Bank(part)), Some(name)) => {
                    (name.strip_suffix(".p").and_then(|id| MinionId::new(id).ok()), std::slice::from_ref(part))
                }
                (Some(Folder::OfMinion(id)), None) => (Some(id.clone()), &Part::ALL),
                (Some(Folder::OfMinion(id)), Some("data.p")) => (Some(id.clone()), &[Part::Grains, Part::Pillar]),
                (Some(Folder::OfMinion(id)), Some("mine.p")) => (Some(id.clone()), &[Part::Mine]),
                (Some(Folder::OfMinion(_)), Some(_)) | (None, _) => continue,
            };
            if let Some(id) = id {
                changes.extend(parts.iter().map(|&part| (id.clone(), part)));
            }
            if notice.events().contains(inotify::ReadFlags::IGNORED) {
                self.watched.remove(&notice.wd());
            }
        }
    }
}

/// A link can be written under another name. A file from the future becomes the newer one as time passes.
fn changes_only_in_its_folder(path: &Path) -> bool {
    match path.symlink_metadata() {
        Ok(file) => file.is_file() && file.nlink() == 1 && file.modified().is_ok_and(|time| disk::recency(time).0),
        Err(error) => error.kind() == std::io::ErrorKind::NotFound,
    }
}
