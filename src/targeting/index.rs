//! The accepted minions, and a version for each part of their cached data. The disk is the truth: a version changes
//! whenever its file may have, and what was read under another version is not used.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use super::excerpts::{ColumnKey, Excerpt, Excerpts, MinionNumber};
use super::{READ_STEPS, excerpt};
use crate::config::Config;
use crate::model::pack::{Pack, Verbatim};
use crate::model::{MinionId, Packed, PackedBuf, budget};
use crate::source::{Stamp, is_local};
use crate::store::Error;
use crate::store::keys::{KeyStore, Status};
use crate::store::minion_data::{Changes, Layout, MinionData, Part, Watch};
use crate::wire::crypto::sha256;

/// What looking at a file's metadata costs of a budget.
const LOOK_STEPS: usize = 50;

/// See the module's description. It reads nothing until it is asked.
pub struct Index {
    pub data: MinionData,
    keys: KeyStore,
    key_folder: PathBuf,
    watch: Option<Watch>,
    /// With the stamp of `key_folder`, if any change will show in that. Locked while notices are taken.
    roster: Mutex<(Arc<Roster>, Option<Stamp>)>,
    /// The latest version. Each new one is higher than all before it, of whichever minion.
    clock: AtomicU64,
    excerpts: Excerpts,
}

/// The index at one moment. It knows of every change that was finished by then.
pub struct View {
    pub roster: Arc<Roster>,
    /// Any later change gives a version above this.
    pub clock: u64,
}

/// The minions that have an accepted key.
#[derive(Default)]
pub struct Roster {
    /// Tells it from other rosters.
    pub number: u64,
    /// In Salt's order, which ignores case.
    pub minions: Vec<Arc<Minion>>,
    pub by_id: foldhash::HashMap<MinionId, Arc<Minion>>,
}

/// An accepted minion, with what is known of its files.
pub struct Minion {
    pub id: MinionId,
    number: MinionNumber,
    /// In the order of [`Part`].
    files: Mutex<[FileState; 3]>,
    /// Held while one is read, so that those who want the same wait and do not read it too.
    reading: Mutex<()>,
}

/// One question to each minion's file, whose answers are kept.
pub struct Column<'i> {
    index: &'i Index,
    key: ColumnKey,
    part: Part,
    cut: Cut<'i>,
}

enum Cut<'i> {
    /// The top-level keys that these words of a target could mean.
    Keys(&'i [&'i str]),
    /// The value of one key.
    Entry(&'i str),
}

struct FileState {
    version: u64,
    bytes: u64,
    following: Following,
}

/// How the next change to a file will be found.
#[derive(PartialEq)]
enum Following {
    /// Nothing has been read under this version yet.
    NotYet,
    ByNotice,
    /// `None` if there is no file.
    ByStamp(Option<Box<Stamp>>),
    /// It has changed too lately for its stamp to be trusted.
    Unsettled,
}

impl Index {
    pub fn new(config: &Config, limit_bytes: usize) -> Self {
        Index {
            // The layout matters only for writing.
            data: MinionData::new(&config.cachedir, Layout::PerMinion),
            keys: KeyStore::new(&config.pki_dir),
            key_folder: config.pki_dir.join(Status::Accepted.directory()),
            watch: None,
            roster: Mutex::default(),
            clock: AtomicU64::new(0),
            excerpts: Excerpts::new(limit_bytes),
        }
    }

    pub fn watching(self) -> Self {
        Index { watch: Some(Watch::new(self.data.clone(), is_local)), ..self }
    }

    pub fn view(&self) -> Result<View, Error> {
        let (roster, listed_at) = &mut *self.roster.lock();
        self.apply_notices(roster);
        let folder = self.key_folder.metadata().ok();
        let folder = folder.filter(|folder| Stamp::is_settled(folder) && is_local(&self.key_folder, folder));
        let stamp = folder.as_ref().map(Stamp::of);
        if stamp.is_none() || stamp != *listed_at {
            self.list_keys(roster)?;
            *listed_at = stamp;
        }
        budget::spend(LOOK_STEPS + roster.minions.len());
        Ok(View { roster: roster.clone(), clock: self.clock.load(SeqCst) })
    }

    pub fn take_notices(&self) {
        self.apply_notices(&self.roster.lock().0);
    }

    pub fn has_key(&self, id: &MinionId) -> Result<bool, Error> {
        Ok(self.keys.read(Status::Accepted, id)?.is_some())
    }

    /// Ask for it before reading the file.
    pub fn version(&self, minion: &Minion, part: Part) -> u64 {
        let file = &mut minion.files.lock()[part as usize];
        if file.following == Following::ByNotice {
            return file.version;
        }
        budget::spend(LOOK_STEPS);
        let is_first_look = file.following == Following::NotYet;
        let is_covered = is_first_look && self.watch.as_ref().is_some_and(|watch| watch.cover(&minion.id, part));
        let metadata = self.data.metadata(&minion.id, part);
        let following = match &metadata {
            _ if is_covered => Following::ByNotice,
            Some(metadata) if !Stamp::is_settled(metadata) => Following::Unsettled,
            _ => Following::ByStamp(metadata.as_ref().map(Stamp::of).map(Box::new)),
        };
        if !is_first_look && (following != file.following || following == Following::Unsettled) {
            file.version = self.next_version();
        }
        file.following = following;
        file.bytes = metadata.map_or(0, |metadata| metadata.len());
        file.version
    }

    pub fn keys_named<'i>(&'i self, part: Part, words: &'i [&'i str]) -> Column<'i> {
        self.column(part, words, Cut::Keys(words))
    }

    pub fn mine_entries<'i>(&'i self, function: &'i str) -> Column<'i> {
        self.column(Part::Mine, &[function], Cut::Entry(function))
    }

    fn column<'i>(&'i self, part: Part, words: &[&str], cut: Cut<'i>) -> Column<'i> {
        let mut question = vec![part as u8];
        words.pack(&mut question);
        let key = sha256(&question);
        self.excerpts.open(&key);
        Column { index: self, key, part, cut }
    }

    fn next_version(&self) -> u64 {
        self.clock.fetch_add(1, SeqCst) + 1
    }

    fn apply_notices(&self, roster: &Roster) {
        let Some(watch) = &self.watch else { return };
        let forget = |minion: &Minion, part: Part| {
            let file = &mut minion.files.lock()[part as usize];
            *file = FileState::new(self.next_version());
        };
        match watch.take_changes() {
            Changes::Only(changes) => {
                for (id, part) in changes {
                    if let Some(minion) = roster.by_id.get(&id) {
                        forget(minion, part);
                    }
                }
            }
            Changes::Unknown => {
                for minion in &roster.minions {
                    Part::ALL.into_iter().for_each(|part| forget(minion, part));
                }
            }
        }
    }

    fn list_keys(&self, roster: &mut Arc<Roster>) -> Result<(), Error> {
        let mut ids = self.keys.list(Status::Accepted)?;
        ids.sort_unstable();
        // A listing may show a name twice if its file is replaced meanwhile.
        ids.dedup();
        if ids.len() == roster.minions.len() && ids.iter().all(|id| roster.by_id.contains_key(id)) {
            return Ok(());
        }
        ids.sort_by_cached_key(|id| id.as_str().to_lowercase());
        let number = self.next_version();
        let known_or_new = |id: MinionId| match roster.by_id.get(&id) {
            Some(known) => known.clone(),
            None => {
                let files = Part::ALL.map(|_| FileState::new(number));
                Arc::new(Minion { id, number: self.next_version(), files: files.into(), reading: Mutex::default() })
            }
        };
        let minions: Vec<_> = ids.into_iter().map(known_or_new).collect();
        let by_id = minions.iter().map(|minion| (minion.id.clone(), minion.clone())).collect();
        *roster = Arc::new(Roster { number, minions, by_id });
        Ok(())
    }
}

impl Column<'_> {
    /// `None` if the minion has no such data.
    pub fn of(&self, minion: &Minion) -> Result<Excerpt, Error> {
        let Index { data, excerpts, .. } = self.index;
        let version = self.index.version(minion, self.part);
        if let Some(kept) = excerpts.get(&self.key, minion.number, version) {
            return Ok(kept);
        }
        budget::spend(READ_STEPS);
        budget::aside(|| {
            let _reading = minion.reading.lock();
            if let Some(kept) = excerpts.get(&self.key, minion.number, version) {
                return Ok(kept);
            }
            let read = data.read_with(&minion.id, self.part, |whole| self.cut.from(whole))?.flatten().map(Arc::new);
            excerpts.offer(&self.key, minion.number, version, &read);
            Ok(read)
        })
    }

    /// Like [`Column::of`] for each of `minions`. What is not in memory is read only when its turn comes.
    pub fn of_each(&self, minions: &[Arc<Minion>]) -> impl Iterator<Item = Result<Excerpt, Error>> {
        let with_version = |minion: &Arc<Minion>| (minion.number, self.index.version(minion, self.part));
        let kept = self.index.excerpts.get_each(&self.key, &Vec::from_iter(minions.iter().map(with_version)));
        minions.iter().zip(kept).map(|(minion, kept)| kept.map_or_else(|| self.of(minion), Ok))
    }

    /// The size of what [`Column::of`] would give, or else that of the file. It reads none.
    pub fn bytes_at_most(&self, minion: &Minion) -> usize {
        let version = self.index.version(minion, self.part);
        match self.index.excerpts.get(&self.key, minion.number, version) {
            Some(kept) => kept.map_or(0, |packed| packed.get().raw().len()),
            None => minion.files.lock()[self.part as usize].bytes as usize,
        }
    }
}

impl Cut<'_> {
    fn from(&self, whole: Packed<'_>) -> Option<PackedBuf> {
        match self {
            Cut::Keys(words) => Some(PackedBuf::of(Verbatim(&excerpt(whole, words)))),
            Cut::Entry(name) => whole.get(name).map(PackedBuf::of),
        }
    }
}

impl FileState {
    fn new(version: u64) -> Self {
        FileState { version, bytes: 0, following: Following::NotYet }
    }
}
