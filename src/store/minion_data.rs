//! Salt's minion data cache: the grains and pillar of each minion's last pillar request.

mod reading;
mod takeover;
mod watch;

use std::fs::Metadata;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

pub use self::watch::{Changes, Watch};
use super::disk::{self, Error, Survives};
use super::replication::{Kind, Replication};
use super::versioned::{self, Versioned};
use crate::model::pack::{Map, Verbatim};
use crate::model::{Fields, MinionId, Packed, SaltEnv};

const MAX_FILE_BYTES: u64 = 256 << 20;
const USUAL_DIRECTORY: &str = "saltern/minions";
const LAST_REQUEST_FORMAT: i64 = 1;
const EXTRA_FIELD: &str = "extra_minion_data";
/// The directories of [`Layout::Banks`], in the order of [`Part`].
const BANKS: [&str; 3] = ["grains", "pillar", "mine"];

/// How the cache is arranged: a directory for each minion, or from Salt 3008 one for each kind of data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// `minions/<id>/data.p`, up to Salt 3007.
    PerMinion,
    /// `grains/<id>.p` and `pillar/<id>.p`, from Salt 3008.
    Banks,
}

/// One kind of a minion's cached data.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Grains,
    Pillar,
    Mine,
}

/// What a minion sends with its pillar requests when no command says otherwise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LastRequest {
    pub saltenv: Option<String>,
    pub pillarenv: Option<String>,
    /// `extra_minion_data`, as a packed map.
    #[serde(skip)]
    pub extra: Option<Vec<u8>>,
    /// The `proxy: ids` of the pillar that it then gets.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sub_proxies: Vec<String>,
    /// A keyed digest of the pillar that its daemon holds, if that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held: Option<String>,
    /// It has been sent another pillar since, which its daemon may have taken.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_held_in_doubt: bool,
    /// The environments are from a request that is known to be its daemon's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_of_daemon: bool,
}

/// The cached grains, pillar and mine of each minion.
#[derive(Clone)]
pub struct MinionData {
    cachedir: PathBuf,
    layout: Layout,
    pub(super) replication: Replication,
}

impl Part {
    pub const ALL: [Part; 3] = [Part::Grains, Part::Pillar, Part::Mine];

    fn name(self) -> &'static str {
        BANKS[self as usize]
    }
}

impl MinionData {
    /// Writes `layout`, and reads both. This machine's files alone: whoever changes them takes the handle in
    /// [`super::Stores`] instead.
    pub fn new(cachedir: &Path, layout: Layout) -> Self {
        MinionData { cachedir: cachedir.to_owned(), layout, replication: Replication::Local }
    }

    /// `grains` and `pillar` are packed maps.
    pub fn write(&self, id: &MinionId, grains: &[u8], pillar: &[u8], pillarenv: Option<&SaltEnv>) -> Result<(), Error> {
        if self.layout == Layout::PerMinion {
            let both = Map::new().with("grains", Verbatim(grains)).with("pillar", Verbatim(pillar));
            return update(&self.own_directory(id).join("data.p"), &both.finish()).map(self.announcer(Kind::Data, id));
        }
        update(&self.in_bank("grains", id.as_str()), grains).map(self.announcer(Kind::Data, id))?;
        match pillarenv {
            None => update(&self.in_bank("pillar", id.as_str()), pillar).map(self.announcer(Kind::Data, id)),
            // Such a name is no file name, so Salt's tools could not look it up.
            Some(pillarenv) if pillarenv.as_str().contains('/') => Ok(()),
            Some(pillarenv) => update(&self.in_bank("pillar", &format!("{id}:{pillarenv}")), pillar).map(drop),
        }
    }

    /// For a pillar with a `pillar=` override in it. Salt 3008 caches none: with `pillar_cache` it would be served.
    pub fn write_overridden(&self, id: &MinionId, grains: &[u8], pillar: &[u8]) -> Result<(), Error> {
        match self.layout {
            Layout::PerMinion => self.write(id, grains, pillar, None),
            Layout::Banks => update(&self.in_bank("grains", id.as_str()), grains).map(self.announcer(Kind::Data, id)),
        }
    }

    /// Of the file that [`MinionData::read`] would read.
    pub fn metadata(&self, id: &MinionId, part: Part) -> Option<Metadata> {
        self.newer_file(id, part).2
    }

    pub fn write_mine(&self, id: &MinionId, packed: &[u8]) -> Result<(), Error> {
        let [shared, banked] = self.files(id, Part::Mine);
        let (current, other) = if self.layout == Layout::Banks { (banked, shared) } else { (shared, banked) };
        update(&current, packed).map(self.announcer(Kind::Mine, id))?;
        disk::remove(&other).map(drop)
    }

    pub fn remove_mine(&self, id: &MinionId) -> Result<(), Error> {
        self.files(id, Part::Mine).iter().try_for_each(|path| disk::remove(path).map(self.announcer(Kind::Mine, id)))
    }

    pub fn write_last_request(&self, id: &MinionId, last_request: &LastRequest) -> Result<(), Error> {
        let path = self.usual_file(id.as_str());
        if *last_request == LastRequest::default() {
            return disk::remove(&path).map(self.announcer(Kind::Data, id));
        }
        let extra = last_request.extra.as_deref().map(Verbatim);
        update(&path, &versioned::map(LAST_REQUEST_FORMAT, last_request).with(EXTRA_FIELD, extra).finish())
            .map(self.announcer(Kind::Data, id))
    }

    /// The default, for a minion that sends none of these or has never asked.
    pub fn read_last_request(&self, id: &MinionId) -> Result<LastRequest, Error> {
        let path = self.usual_file(id.as_str());
        let Some(content) = disk::read(&path, MAX_FILE_BYTES)? else { return Ok(LastRequest::default()) };
        let file = Versioned::parse(&path, &content, LAST_REQUEST_FORMAT)?;
        Ok(LastRequest { extra: file.payload(EXTRA_FIELD), ..file.record()? })
    }

    /// Removes all that is cached, in either layout, of minions for which `is_known` is false.
    pub fn retain(&self, is_known: impl Fn(&str) -> bool) -> Result<(), Error> {
        let minions = self.cachedir.join("minions");
        let forget =
            |name: &str| [Kind::Data, Kind::Mine].into_iter().for_each(|kind| self.replication.note_change(kind, name));
        for name in disk::names(&minions)? {
            if !is_known(&name) && minions.join(&name).is_dir() {
                disk::remove_tree(&minions.join(&name))?;
                forget(&name);
            }
        }
        for name in disk::names(&self.cachedir.join(USUAL_DIRECTORY))? {
            if !is_known(&name) && !name.starts_with('.') {
                disk::remove(&self.usual_file(&name))?;
            }
        }
        for bank in BANKS {
            for name in disk::names(&self.cachedir.join(bank))? {
                let Some(key) = name.strip_suffix(".p") else { continue };
                let before_pillarenv = key.rsplit_once(':').filter(|_| bank == "pillar").map(|(id, _)| id);
                if !is_known(key) && !before_pillarenv.is_some_and(&is_known) {
                    disk::remove(&self.in_bank(bank, key))?;
                    forget(key);
                }
            }
        }
        Ok(())
    }

    /// With whether the part has it to itself, and its metadata if it exists.
    fn newer_file(&self, id: &MinionId, part: Part) -> (PathBuf, bool, Option<Metadata>) {
        let [shared, banked] = self.files(id, part);
        let [shared, banked] = [(shared, part == Part::Mine), (banked, true)].map(|(path, is_alone)| {
            let metadata = path.metadata().ok();
            (path, is_alone, metadata)
        });
        let modified = |metadata: &Option<Metadata>| metadata.as_ref()?.modified().ok().map(disk::recency);
        if modified(&banked.2) > modified(&shared.2) { banked } else { shared }
    }

    /// In the minion's own directory, and in a bank.
    fn files(&self, id: &MinionId, part: Part) -> [PathBuf; 2] {
        let name = if part == Part::Mine { "mine.p" } else { "data.p" };
        [self.own_directory(id).join(name), self.in_bank(part.name(), id.as_str())]
    }

    /// Removes a part from both layouts, or only one `entry` of the mine.
    pub fn clear(&self, id: &MinionId, part: Part, entry: Option<&str>) -> Result<(), Error> {
        let (bank, file, key) = match part {
            Part::Grains => ("grains", "data.p", Some("grains")),
            Part::Pillar => ("pillar", "data.p", Some("pillar")),
            Part::Mine => ("mine", "mine.p", entry),
        };
        for (path, key) in [(self.own_directory(id).join(file), key), (self.in_bank(bank, id.as_str()), entry)] {
            let Some(content) = disk::read(&path, MAX_FILE_BYTES)? else { continue };
            let rest = key.zip(Fields::parse(&content).ok()).map(|(key, all)| Map::copy_of(&all, &[key]).finish());
            match rest.filter(|rest| entry.is_some() || rest != Packed::EMPTY_MAP.raw()) {
                Some(rest) => update_keeping_age(&path, &rest)?,
                None => _ = disk::remove(&path)?,
            }
            self.replication.note_change(if let Part::Mine = part { Kind::Mine } else { Kind::Data }, id.as_str());
        }
        Ok(())
    }

    fn usual_file(&self, id: &str) -> PathBuf {
        self.cachedir.join(USUAL_DIRECTORY).join(id)
    }

    fn own_directory(&self, id: &MinionId) -> PathBuf {
        self.cachedir.join("minions").join(id.as_str())
    }

    fn in_bank(&self, bank: &str, key: &str) -> PathBuf {
        self.cachedir.join(bank).join(format!("{key}.p"))
    }

    /// Gives a function that tells the other nodes, if it is told that the file has changed.
    fn announcer(&self, kind: Kind, id: &MinionId) -> impl Fn(bool) {
        move |has_changed| {
            if has_changed {
                self.replication.note_change(kind, id.as_str());
            }
        }
    }
}

/// Says whether the file has changed. Most requests change nothing, and comparing costs a tenth of what replacing does.
fn update(path: &Path, content: &[u8]) -> Result<bool, Error> {
    if let Ok(Some((mut file, metadata))) = disk::open(path)
        && metadata.len() == content.len() as u64
    {
        let mut old = vec![0; content.len()];
        if file.read_exact(&mut old).is_ok() && old == content && file.set_modified(SystemTime::now()).is_ok() {
            return Ok(false);
        }
    }
    disk::replace(path, content, disk::PRIVATE, Survives::Kill).map(|_| true)
}

/// Age tells which layout is current, so what an upgrade of Salt left behind must not become the newer.
fn update_keeping_age(path: &Path, content: &[u8]) -> Result<(), Error> {
    let failed = Error::to("keep the time of", path);
    let modified = path.metadata().and_then(|metadata| metadata.modified()).map_err(failed)?;
    disk::replace(path, content, disk::PRIVATE, Survives::Kill)?.set_modified(modified).map_err(failed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_minion_usually_sends_is_kept_in_format_1_until_it_sends_nothing() {
        let cachedir = tempfile::tempdir().unwrap();
        let data = MinionData::new(cachedir.path(), Layout::PerMinion);
        let id = MinionId::new("web").unwrap();
        let last_request = LastRequest {
            saltenv: None,
            pillarenv: Some("dev".into()),
            extra: Some(b"\x81\xa1k\x01".to_vec()),
            ..LastRequest::default()
        };
        data.write_last_request(&id, &last_request).unwrap();
        let format_1 = b"\x84\xa6format\x01\xa7saltenv\xc0\xa9pillarenv\xa3dev\xb1extra_minion_data\x81\xa1k\x01";
        assert_eq!(std::fs::read(cachedir.path().join("saltern/minions/web")).unwrap(), format_1);
        assert_eq!(data.read_last_request(&id).unwrap(), last_request);
        data.write_last_request(&id, &LastRequest::default()).unwrap();
        assert_eq!(data.read_last_request(&id).unwrap(), LastRequest::default());
    }

    #[test]
    fn the_newer_layout_is_read_and_strangers_are_removed_from_both() {
        let cachedir = tempfile::tempdir().unwrap();
        let [old, new] = [Layout::PerMinion, Layout::Banks].map(|layout| MinionData::new(cachedir.path(), layout));
        let [kept, gone] = ["kept", "gone"].map(|id| MinionId::new(id).unwrap());
        for id in [&kept, &gone] {
            old.write(id, b"\x81\xa1g\x01", b"\x81\xa1p\x01", None).unwrap();
            new.write(id, b"\x81\xa1g\x02", b"\x81\xa1p\x02", Some(&SaltEnv::new("dev").unwrap())).unwrap();
        }
        let shared = std::fs::File::open(cachedir.path().join("minions/kept/data.p")).unwrap();
        shared.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        assert_eq!(old.read(&kept, Part::Grains).unwrap().unwrap(), b"\x81\xa1g\x02");
        assert_eq!(new.read(&kept, Part::Pillar).unwrap().unwrap(), b"\x81\xa1p\x01");

        old.retain(|id| id == "kept").unwrap();
        let left = ["minions", "grains", "pillar"].map(|name| disk::names(&cachedir.path().join(name)).unwrap());
        assert_eq!(left, [["kept"], ["kept.p"], ["kept:dev.p"]]);
    }
}
