//! `pki_dir`: the master's key pair, and a directory for each status of a minion's key.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;

use super::disk::{self, Error, Survives};
use super::replication::{ClusterClient, ClusterError, Condition, FOLLOWING_TIME, Kind, Purpose, Record, Replication};
use crate::model::MinionId;

const MAX_KEY_BYTES: u64 = 64 << 10;
const PUBLIC: u32 = 0o644;

/// In the order that `salt-key` lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Status {
    Accepted,
    Pending,
    Rejected,
    Denied,
}

/// The minions' keys. In a cluster a change is committed to the database, and the cluster's thread then writes the files.
#[derive(Clone)]
pub struct KeyStore {
    root: PathBuf,
    pub(super) replication: Replication,
}

/// A file with a key or a signature that is not a minion's.
pub struct KeyFile(PathBuf);

/// Notices changes to the accepted keys. The kernel queues each notice before the call that made the change returns.
pub struct Watch {
    notices: OwnedFd,
    root: PathBuf,
}

/// Which keys have changed since the last look.
pub enum Changes {
    Only(BTreeSet<MinionId>),
    /// Notices were lost, or the directory itself was replaced.
    Unknown,
}

impl Status {
    pub const ALL: [Status; 4] = [Status::Accepted, Status::Pending, Status::Rejected, Status::Denied];

    pub fn directory(self) -> &'static str {
        match self {
            Status::Accepted => "minions",
            Status::Pending => "minions_pre",
            Status::Rejected => "minions_rejected",
            Status::Denied => "minions_denied",
        }
    }
}

impl KeyStore {
    /// This machine's files alone. Whoever changes them takes the handle in [`super::Stores`] instead.
    pub fn new(pki_dir: &Path) -> Self {
        KeyStore { root: pki_dir.to_owned(), replication: Replication::Local }
    }

    pub fn make_directories(&self) -> Result<(), Error> {
        Status::ALL.iter().try_for_each(|status| disk::make_private_dir(&self.root.join(status.directory())))
    }

    /// In no order.
    pub fn list(&self, status: Status) -> Result<Vec<MinionId>, Error> {
        let names = disk::names(&self.root.join(status.directory()))?;
        Ok(names.iter().filter_map(|name| MinionId::new(name).ok()).collect())
    }

    pub fn read(&self, status: Status, id: &MinionId) -> Result<Option<Vec<u8>>, Error> {
        disk::read(&self.path(status, id), MAX_KEY_BYTES)
    }

    pub fn write(&self, status: Status, id: &MinionId, pem: &str) -> Result<(), Error> {
        if let Some(client) = self.replication.client() {
            // Whoever writes has gone by the keys on file, so the store must have no others.
            let is_unseen = |other| status == Status::Pending || !self.path(other, id).exists();
            let absent = Status::ALL.into_iter().filter(|&other| other != Status::Denied && is_unseen(other));
            let condition = Condition {
                absent: absent.filter(|_| status != Status::Denied).map(Kind::Key).collect(),
                ..Condition::default()
            };
            return self.commit(client, id, &[(status, Some(pem.into()))], condition);
        }
        disk::replace(&self.path(status, id), pem.as_bytes(), PUBLIC, Survives::PowerLoss).map(drop)
    }

    pub fn change_status(&self, id: &MinionId, from: Status, to: Status) -> Result<(), Error> {
        if let Some(client) = self.replication.client() {
            let pem = self
                .read(from, id)?
                .ok_or_else(|| Error::to("move", &self.path(from, id))(ErrorKind::NotFound.into()))?;
            return self.commit(
                client,
                id,
                &[(to, Some(pem)), (from, None)],
                Condition { present: Some(Kind::Key(from)), ..Condition::default() },
            );
        }
        let from = self.path(from, id);
        let to = self.path(to, id);
        self.make_directories()?;
        fs::rename(&from, &to).map_err(Error::to("move", &from))?;
        disk::sync_parent(&to)
    }

    pub fn remove(&self, status: Status, id: &MinionId) -> Result<(), Error> {
        if let Some(client) = self.replication.client() {
            return self.commit(client, id, &[(status, None)], Condition::default());
        }
        let path = self.path(status, id);
        disk::remove(&path)?;
        disk::sync_parent(&path)
    }

    /// With several nodes the store changes first, and the files follow it.
    fn commit(
        &self,
        client: &ClusterClient,
        id: &MinionId,
        changes: &[(Status, Option<Vec<u8>>)],
        condition: Condition,
    ) -> Result<(), Error> {
        let path = self.path(changes[0].0, id);
        let failed = |cause: String| Error::to("change", &path)(std::io::Error::other(cause));
        let records = changes.iter().map(|(status, pem)| Record::named(Kind::Key(*status), id.as_str(), pem.clone()));
        let outcome = client.commit(records.collect(), Condition { subject: Some(id.to_string()), ..condition });
        let is_done =
            || changes.iter().all(|(status, pem)| self.read(*status, id).is_ok_and(|on_file| on_file == *pem));
        match outcome {
            Ok(()) => {
                let asked = Instant::now();
                while client.purpose == Purpose::CommandBesideDaemon && !is_done() && asked.elapsed() < FOLLOWING_TIME {
                    std::thread::sleep(Duration::from_millis(1));
                }
                Ok(())
            }
            // Another node has made the very same change.
            Err(ClusterError::Conflict) if is_done() => Ok(()),
            Err(ClusterError::Conflict) => Err(failed("another node has just changed this minion's keys".into())),
            Err(error) => Err(failed(error.to_string())),
        }
    }

    /// The private and the public file. Salt 3008 names them after the master, and prefers those names.
    pub fn master_pair(&self, master_id: &str) -> (KeyFile, KeyFile) {
        let own = stem_in_3008(master_id).filter(|own| self.root.join(format!("{own}.pem")).exists());
        let stem = own.as_ref().map_or("master", MinionId::as_str);
        KeyFile::pair(&self.root, stem)
    }

    /// Puts the public key where the tools of Salt 3008 look for it, if the pair still has the older names.
    pub fn show_to_3008(&self, master_id: &str, public_pem: &str) -> Result<(), Error> {
        let Some(stem) = stem_in_3008(master_id) else { return Ok(()) };
        let (private, public) = KeyFile::pair(&self.root, stem.as_str());
        let is_there = private.is_present() || public.read()?.is_some_and(|pem| pem == public_pem.as_bytes());
        if is_there { Ok(()) } else { public.write_public(public_pem) }
    }

    /// The key files of the master itself, by name.
    pub fn local_files(&self) -> Result<Vec<(String, KeyFile)>, Error> {
        let names =
            disk::names(&self.root)?.into_iter().filter(|name| name.ends_with(".pem") || name.ends_with(".pub"));
        Ok(names.map(|name| (name.clone(), KeyFile(self.root.join(name)))).collect())
    }

    pub fn watch(&self) -> Result<Watch, Error> {
        let notices = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC);
        let watch = Watch { notices: notices.map_err(watch_error(&self.root))?, root: self.root.clone() };
        watch.renew().map(|()| watch)
    }

    fn path(&self, status: Status, id: &MinionId) -> PathBuf {
        self.root.join(status.directory()).join(id.as_str())
    }
}

fn stem_in_3008(master_id: &str) -> Option<MinionId> {
    MinionId::new(master_id.strip_suffix("_master").unwrap_or(master_id)).ok()
}

impl KeyFile {
    pub fn at(path: &Path) -> Self {
        KeyFile(path.to_owned())
    }

    /// The private and the public file.
    pub fn pair(folder: &Path, name: &str) -> (KeyFile, KeyFile) {
        (KeyFile(folder.join(format!("{name}.pem"))), KeyFile(folder.join(format!("{name}.pub"))))
    }

    pub fn read(&self) -> Result<Option<Vec<u8>>, Error> {
        disk::read(&self.0, MAX_KEY_BYTES)
    }

    pub fn write_private(&self, pem: &[u8]) -> Result<(), Error> {
        disk::replace(&self.0, pem, 0o400, Survives::PowerLoss).map(drop)
    }

    pub fn write_public(&self, pem: &str) -> Result<(), Error> {
        disk::replace(&self.0, format!("{pem}\n").as_bytes(), PUBLIC, Survives::PowerLoss).map(drop)
    }

    /// Also true of a link to a file that is not there, as on a volume that is not mounted yet.
    pub fn is_present(&self) -> bool {
        self.0.symlink_metadata().is_ok()
    }

    pub fn unusable(&self, reason: impl ToString) -> Error {
        Error::unusable(&self.0, reason)
    }
}

impl Watch {
    /// Asks only the kernel's memory, so it never waits for a disk.
    pub fn is_quiet(&self) -> bool {
        rustix::io::ioctl_fionread(&self.notices) == Ok(0)
    }

    pub fn take_changes(&self) -> Changes {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.notices, &mut buffer);
        let mut ids = BTreeSet::new();
        let mut complete = true;
        loop {
            match reader.next() {
                Ok(notice) => match notice.file_name().and_then(|name| name.to_str().ok()) {
                    Some(name) if name != Status::Accepted.directory() => ids.extend(MinionId::new(name).ok()),
                    _ => complete = false,
                },
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) if complete => return Changes::Only(ids),
                Err(_) => return Changes::Unknown,
            }
        }
    }

    /// Watches whichever directories now have the names.
    pub fn renew(&self) -> Result<(), Error> {
        let names = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        let flags = names | WatchFlags::CLOSE_WRITE | WatchFlags::MOVE_SELF | WatchFlags::DELETE_SELF;
        inotify::add_watch(&self.notices, &self.root, flags).map_err(watch_error(&self.root))?;
        let accepted = self.root.join(Status::Accepted.directory());
        match inotify::add_watch(&self.notices, &accepted, flags) {
            // The watch on its parent tells when it is back.
            Ok(_) | Err(Errno::NOENT) => Ok(()),
            Err(error) => Err(watch_error(&accepted)(error)),
        }
    }
}

fn watch_error(path: &Path) -> impl Fn(Errno) -> Error {
    move |errno| Error::to("watch (with inotify)", path)(errno.into())
}
