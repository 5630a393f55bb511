//! Sorting out a cache that holds both layouts. An upgrade of Salt leaves the old one behind, and never reads it again.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tracing::warn;

use super::{Layout, MinionData, Part, update};
use crate::model::{MinionId, Packed};
use crate::store::disk::{self, Error};

impl Layout {
    /// The layout with the newest grains or mine, if there are any.
    pub fn last_written(cachedir: &Path) -> Option<Layout> {
        let inside = |name: &str| cachedir.join(name).read_dir().into_iter().flatten().flatten().map(|one| one.path());
        let per_minion = inside("minions").flat_map(|own| [own.join("data.p"), own.join("mine.p")]);
        let banks = inside("grains").chain(inside("mine")).filter(|path| path.extension() == Some("p".as_ref()));
        match (newest(per_minion), newest(banks)) {
            (None, None) => None,
            (per_minion, banks) => Some(if banks >= per_minion { Layout::Banks } else { Layout::PerMinion }),
        }
    }

    fn other(self) -> Layout {
        if self == Layout::Banks { Layout::PerMinion } else { Layout::Banks }
    }
}

impl MinionData {
    /// A minion whose data cannot be copied is still served from where the data is.
    pub fn adopt_all(&self, ids: &[MinionId]) {
        let adopt = |id| self.adopt(id).inspect_err(|error| warn!("The cached data of {id} is not copied: {error}"));
        let copied = ids.iter().filter(|&id| adopt(id).unwrap_or(false)).count();
        if copied > 0 {
            warn!("Copied the cached data of {copied} minions from another release's layout (saltern: salt_version)");
        }
    }

    /// Puts the minion's current data in the layout that is written, where the Salt to go back to will look.
    /// Says whether anything had to be copied. Nothing else may be writing the cache.
    fn adopt(&self, id: &MinionId) -> Result<bool, Error> {
        let own = self.grains_and_mine(id, self.layout);
        let other = self.grains_and_mine(id, self.layout.other());
        let Some(other_time) = newest(&other) else { return Ok(false) };
        let other_is_current = Some(other_time) > newest(&own);
        if own[0].exists() && other[0].exists() {
            // It would stand in for a mine that has been flushed since.
            disk::remove(if other_is_current { &own[1] } else { &other[1] })?;
        }
        let lacks_something = own.iter().zip(&other).any(|(own, other)| !own.exists() && other.exists());
        if !other_is_current && !lacks_something {
            return Ok(false);
        }
        let grains = self.read(id, Part::Grains)?;
        let pillar = self.read(id, Part::Pillar)?;
        if let Some(mine) = self.read(id, Part::Mine)? {
            update(&own[1], &mine)?;
        }
        if let Some(grains) = grains {
            self.write(id, &grains, pillar.as_deref().unwrap_or(Packed::EMPTY_MAP.raw()), None)?;
        }
        Ok(true)
    }

    fn grains_and_mine(&self, id: &MinionId, layout: Layout) -> [PathBuf; 2] {
        match layout {
            Layout::PerMinion => ["data.p", "mine.p"].map(|name| self.own_directory(id).join(name)),
            Layout::Banks => ["grains", "mine"].map(|bank| self.in_bank(bank, id.as_str())),
        }
    }
}

fn newest(files: impl IntoIterator<Item: AsRef<Path>>) -> Option<(bool, SystemTime)> {
    files.into_iter().filter_map(|file| file.as_ref().metadata().ok()?.modified().ok()).map(disk::recency).max()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const LAYOUTS: [Layout; 2] = [Layout::PerMinion, Layout::Banks];

    /// Writes `{v: day}` as grains, pillar and perhaps the mine, as a Salt that knows only `layout` did on that day.
    fn cache(cachedir: &Path, layout: Layout, day: u8, has_mine: bool) -> Vec<u8> {
        let data = MinionData::new(cachedir, layout);
        let value = vec![0x81, 0xa1, b'v', day];
        data.write(&web(), &value, &value, None).unwrap();
        let [grains, mine] = data.grains_and_mine(&web(), layout);
        if has_mine {
            update(&mine, &value).unwrap();
        }
        let pillar = (layout == Layout::Banks).then(|| data.in_bank("pillar", "web"));
        for file in [grains, mine].into_iter().chain(pillar).filter_map(|path| std::fs::File::open(path).ok()) {
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(86_400 * u64::from(day))).unwrap();
        }
        value
    }

    fn web() -> MinionId {
        MinionId::new("web").unwrap()
    }

    #[test]
    fn the_layout_of_the_newest_file_is_the_one_in_use() {
        for layout in LAYOUTS {
            let cachedir = tempfile::tempdir().unwrap();
            assert_eq!(Layout::last_written(cachedir.path()), None);
            cache(cachedir.path(), layout.other(), 1, true);
            assert_eq!(Layout::last_written(cachedir.path()), Some(layout.other()));
            cache(cachedir.path(), layout, 2, false);
            assert_eq!(Layout::last_written(cachedir.path()), Some(layout));
        }
    }

    #[test]
    fn a_mine_flushed_after_an_upgrade_stays_flushed() {
        for (current, written) in LAYOUTS.into_iter().flat_map(|current| LAYOUTS.map(|written| (current, written))) {
            let cachedir = tempfile::tempdir().unwrap();
            cache(cachedir.path(), current.other(), 1, true);
            let grains = cache(cachedir.path(), current, 2, false);
            let data = MinionData::new(cachedir.path(), written);
            assert_eq!(data.adopt(&web()).unwrap(), current != written);
            assert_eq!(data.read(&web(), Part::Mine).unwrap(), None);
            assert_eq!(data.read(&web(), Part::Grains).unwrap(), Some(grains));
        }
    }

    #[test]
    fn clearing_the_pillar_does_not_revive_what_an_upgrade_left_behind() {
        let cachedir = tempfile::tempdir().unwrap();
        cache(cachedir.path(), Layout::PerMinion, 1, true);
        let current = cache(cachedir.path(), Layout::Banks, 2, true);
        let data = MinionData::new(cachedir.path(), Layout::Banks);
        data.clear(&web(), Part::Pillar, None).unwrap();
        data.adopt(&web()).unwrap();
        for part in [Part::Grains, Part::Mine] {
            assert_eq!(data.read(&web(), part).unwrap().as_ref(), Some(&current));
        }
    }

    #[test]
    fn the_layout_that_is_written_gets_all_that_the_other_has() {
        for written in LAYOUTS {
            let cachedir = tempfile::tempdir().unwrap();
            let value = cache(cachedir.path(), written.other(), 1, true);
            let data = MinionData::new(cachedir.path(), written);
            assert_eq!([data.adopt(&web()).unwrap(), data.adopt(&web()).unwrap()], [true, false]);
            for file in data.grains_and_mine(&web(), written.other()) {
                disk::remove(&file).unwrap();
            }
            for part in [Part::Grains, Part::Pillar, Part::Mine] {
                assert_eq!(data.read(&web(), part).unwrap().as_ref(), Some(&value));
            }
        }
    }
}
