//! Keeps the key files equal to the store's keys, and notices what other programs do to them.
//!
//! On joining, every key in the store is written to its file (`compare`), and then the files that the store lacks are dealt
//! with (`finish`). From there on `known` mirrors the store. A record from the log changes the file and `known` together. So
//! a file that differs from `known` was changed by another program, such as `salt-key`, and is sent to the store.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use foldhash::{HashMap, HashSet};
use tracing::{error, info, warn};

use crate::model::MinionId;
use crate::store::disk::{self, Error, Survives};
use crate::store::keys::{Changes, KeyStore, Status, Watch};
use crate::store::replication::{Kind, Record};
use crate::wire::crypto::tidy_pem;

/// Modification times are coarse: a folder that changed less than this long ago may change again and keep its time.
const SETTLING: Duration = Duration::from_millis(50);

/// The key files, with what the database is known to have of each.
pub struct KeyCopy {
    root: PathBuf,
    files: KeyStore,
    /// A digest of each key in the store.
    known: HashMap<(Status, MinionId), u64>,
    /// The folders' times when they were last found as the store has them.
    compared: Option<[Option<SystemTime>; 4]>,
    /// Tells of accepted keys that are overwritten, which changes no name.
    watch: Option<Watch>,
    /// Those of them that have not yet been found as the store has them.
    touched: BTreeSet<MinionId>,
}

/// The store's keys while they are read at a start.
#[derive(Default)]
pub struct KeyComparison {
    /// Those of which it has or had any key.
    pub ids: HashSet<MinionId>,
    /// Those whose files differed, though this node had followed the store that far.
    overruled: BTreeSet<MinionId>,
}

impl KeyCopy {
    pub fn new(pki_dir: &Path) -> Self {
        let root = pki_dir.into();
        let files = KeyStore::new(pki_dir);
        KeyCopy { root, files, known: HashMap::default(), compared: None, watch: None, touched: BTreeSet::new() }
    }

    pub fn missing_folder(&self) -> Option<PathBuf> {
        Status::ALL.into_iter().map(|status| self.root.join(status.directory())).find(|folder| !folder.exists())
    }

    pub fn forget(&mut self) {
        self.known.clear();
    }

    /// Says whether the file had to change.
    pub fn apply(&mut self, status: Status, id: &MinionId, pem: Option<&[u8]>) -> Result<bool, Error> {
        let name = (status, id.clone());
        let wanted = pem.map(digest);
        let differs = self.on_file(status, id)? != wanted;
        match pem {
            Some(pem) if differs => self.files.write(status, id, &String::from_utf8_lossy(pem))?,
            None if differs => self.files.remove(status, id)?,
            _ => {}
        }
        match wanted {
            Some(wanted) => self.known.insert(name, wanted),
            None => self.known.remove(&name),
        };
        Ok(differs)
    }

    /// Whether the store is known to have this. A record that this node sent comes back in the log, and must not be applied
    /// then: the file may have changed again.
    pub fn has(&self, status: Status, id: &MinionId, pem: Option<&[u8]>) -> bool {
        self.known.get(&(status, id.clone())).copied() == pem.map(digest)
    }

    pub fn note_sent(&mut self, record: &Record) {
        let (Kind::Key(status), Some(Ok(id))) = (record.kind, record.key.as_deref().map(MinionId::new)) else { return };
        match record.body.as_deref().map(digest) {
            Some(digest) => self.known.insert((status, id), digest),
            None => self.known.remove(&(status, id)),
        };
    }

    /// Writes one of the store's keys while joining. `was_followed`: this node had applied this record before.
    pub fn compare(
        &mut self,
        comparison: &mut KeyComparison,
        status: Status,
        id: MinionId,
        pem: Option<&[u8]>,
        was_followed: bool,
    ) -> Result<(), Error> {
        if self.apply(status, &id, pem)? && was_followed {
            comparison.overruled.insert(id.clone());
        }
        comparison.ids.insert(id);
        Ok(())
    }

    /// Deals with the files that the store lacks. If this node has followed the store before (`is_member`), the keys of
    /// minions that the store has never heard of stay, and are sent later. All others are moved to `not_in_store`. So are
    /// pending and denied keys if the node `is_stale`, since the store may have forgotten that it has removed them.
    pub fn finish(&mut self, mut comparison: KeyComparison, is_member: bool, is_stale: bool) -> Result<(), Error> {
        let mut moved = 0;
        for status in Status::ALL {
            for id in self.files.list(status)?.into_iter().filter(|id| !self.known.contains_key(&(status, id.clone())))
            {
                let may_be_forgotten = is_stale && matches!(status, Status::Pending | Status::Denied);
                if !is_member || may_be_forgotten || comparison.ids.contains(&id) {
                    self.set_aside(status, &id)?;
                    moved += 1;
                    comparison.overruled.extend((is_member && !may_be_forgotten).then_some(id));
                }
            }
        }
        if moved > 0 {
            let folder = self.root.join("not_in_store");
            warn!(
                "Moved {moved} keys that the store does not have to {}. To add them, copy them back while the daemon runs",
                folder.display()
            );
        }
        for id in comparison.overruled {
            error!("The key files of {id} were changed while the daemon was stopped. That is undone; use `master key`");
        }
        self.compared = None;
        Ok(())
    }

    /// What other programs have changed. `thoroughly` reads every file, and not only those whose names have changed.
    pub fn local_changes(&mut self, thoroughly: bool) -> Result<Vec<Record>, Error> {
        let thoroughly = !self.note_touched() || thoroughly;
        let times = Status::ALL
            .map(|status| self.root.join(status.directory()).metadata().and_then(|folder| folder.modified()).ok());
        if self.compared == Some(times) && !thoroughly && self.touched.is_empty() {
            return Ok(Vec::new());
        }
        let mut listed = HashSet::default();
        for status in Status::ALL {
            listed.extend(self.files.list(status)?.into_iter().map(|id| (status, id)));
        }
        let new = listed.iter().filter(|name| thoroughly || !self.known.contains_key(name));
        let gone = self.known.keys().filter(|name| !listed.contains(name));
        let mut changes = Vec::new();
        for id in BTreeSet::from_iter(new.chain(gone).map(|(_, id)| id).chain(&self.touched)) {
            for status in Status::ALL {
                let Ok(pem) = self.files.read(status, id) else { continue };
                if !self.has(status, id, pem.as_deref()) {
                    let deed = if pem.is_some() { "written" } else { "removed" };
                    info!("Another program has {deed} {}/{id}; that goes for every node", status.directory());
                    changes.push(Record::named(Kind::Key(status), id.as_str(), pem));
                }
            }
        }
        if let Some(folder) = self.missing_folder() {
            return Err(Error::unusable(&folder, "it is gone, which deletes no key in the store"));
        }
        let is_settled =
            |time: &Option<SystemTime>| time.is_some_and(|time| time.elapsed().is_ok_and(|age| age > SETTLING));
        self.compared = (changes.is_empty() && times.iter().all(is_settled)).then_some(times);
        if changes.is_empty() {
            self.touched.clear();
        }
        Ok(changes)
    }

    /// False if notices were lost. Without a watch, the thorough comparisons must do.
    fn note_touched(&mut self) -> bool {
        match self.watch.as_ref().map(Watch::take_changes) {
            Some(Changes::Only(ids)) => self.touched.extend(ids),
            Some(Changes::Unknown) => {
                self.watch = self.files.watch().ok();
                return false;
            }
            None => self.watch = self.files.watch().ok(),
        }
        true
    }

    /// A file that is no key counts as one that differs.
    fn on_file(&self, status: Status, id: &MinionId) -> Result<Option<u64>, Error> {
        match self.files.read(status, id) {
            Err(error) if error.is_of_content() => Ok(Some(0)),
            read => Ok(read?.as_deref().map(digest)),
        }
    }

    fn set_aside(&self, status: Status, id: &MinionId) -> Result<(), Error> {
        if let Ok(Some(pem)) = self.files.read(status, id) {
            let path = self.root.join("not_in_store").join(status.directory()).join(id.as_str());
            disk::replace(&path, &pem, disk::PRIVATE, Survives::PowerLoss)?;
        }
        self.files.remove(status, id)
    }
}

fn digest(pem: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(tidy_pem(pem).as_bytes());
    hasher.finish()
}
