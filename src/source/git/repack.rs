//! Keeps a mirror small: each fetch adds a pack, and each force-push leaves objects that nothing names.

use std::error::Error;
use std::fs;
use std::io::{self, Write};
use std::path::Path;

use git2::{Odb, OdbLookupFlags, PackBuilder, Repository};

use super::store::{self, PACKS, PackFile};

/// Of those that are small enough for two to be merged. The number of larger ones is bound by their size.
const MAX_PACKS: usize = 32;
/// Merging takes memory in proportion to what is merged.
const MAX_MERGED_BYTES: u64 = 8 << 20;
const SLACK_BYTES: u64 = 16 << 20;

/// The upkeep that a mirror needs.
pub enum Chore {
    /// Make one pack of all but these.
    Merge { kept: Vec<PackFile> },
    /// Fetch everything afresh.
    Renew,
}

pub fn due(store: &Path) -> io::Result<Option<Chore>> {
    let mut packs = store::pack_files(store)?;
    packs.retain(|file| file.path.extension().is_some_and(|extension| extension == "idx"));
    let mut packs =
        packs.iter().map(|index| PackFile::at(index.path.with_extension("pack"))).collect::<io::Result<Vec<_>>>()?;
    packs.sort_by_key(|pack| pack.bytes);
    let total: u64 = packs.iter().map(|pack| pack.bytes).sum();
    // The largest pack stands for the last full fetch, so renewals cost a fixed share of what is fetched anyway.
    if total > 2 * packs.last().map_or(0, |largest| largest.bytes) + SLACK_BYTES {
        return Ok(Some(Chore::Renew));
    }
    if packs.iter().filter(|pack| pack.bytes <= MAX_MERGED_BYTES / 2).count() <= MAX_PACKS {
        return Ok(None);
    }
    // A pack that outweighs all smaller ones is left alone, so that an object is seldom packed again.
    let mut merged = 0;
    let mut bytes = 0;
    for (index, pack) in packs.iter().enumerate() {
        if bytes + pack.bytes > MAX_MERGED_BYTES {
            break;
        }
        if index < MAX_PACKS / 2 || pack.bytes <= bytes {
            merged = index + 1;
        }
        bytes += pack.bytes;
    }
    Ok(Some(Chore::Merge { kept: packs.split_off(merged) }))
}

/// Gives the empty repository `new` every object of `old`.
pub fn merge(old: &Repository, kept: &[PackFile], new: &Repository) -> Result<(), Box<dyn Error>> {
    for file in kept.iter().flat_map(|pack| [pack.path.clone(), pack.path.with_extension("idx")]) {
        let copy = new.path().join(PACKS).join(file.file_name().unwrap_or_default());
        fs::hard_link(&file, &copy).or_else(|_| fs::copy(&file, &copy).map(drop))?;
    }
    let objects = new.odb()?;
    objects.refresh()?;
    let mut lacking = Vec::new();
    old.odb()?.foreach(|id| {
        lacking.extend((!objects.exists_ext(*id, OdbLookupFlags::NO_REFRESH)).then_some(*id));
        true
    })?;
    if lacking.is_empty() {
        return Ok(());
    }
    let mut builder = old.packbuilder()?;
    lacking.into_iter().try_for_each(|id| builder.insert_object(id, None))?;
    write_pack(&mut builder, &objects, |_| true)
}

/// `goes_on` is told the length of each part that is written.
pub fn write_pack(
    builder: &mut PackBuilder<'_>,
    objects: &Odb<'_>,
    goes_on: impl Fn(usize) -> bool,
) -> Result<(), Box<dyn Error>> {
    let mut writer = objects.packwriter()?;
    let mut written = Ok(());
    let built = builder.foreach(|bytes| {
        written = writer.write_all(bytes);
        written.is_ok() && goes_on(bytes.len())
    });
    written?;
    built?;
    writer.commit()?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is due in a store of 1 GiB, to which `count` fetches have added `bytes` each.
    fn due_after(count: usize, bytes: u64) -> Option<Chore> {
        let store = tempfile::tempdir().unwrap();
        fs::create_dir_all(store.path().join(PACKS)).unwrap();
        for (number, bytes) in std::iter::repeat_n(bytes, count).chain([1 << 30]).enumerate() {
            let pack = store.path().join(PACKS).join(format!("{number}.pack"));
            fs::File::create(&pack).unwrap().set_len(bytes).unwrap();
            fs::write(pack.with_extension("idx"), "").unwrap();
        }
        due(store.path()).unwrap()
    }

    #[test]
    fn a_mirror_is_fetched_afresh_only_once_it_has_doubled() {
        assert!(matches!(due_after(33, 1 << 20), Some(Chore::Merge { kept }) if kept.len() == 26));
        assert!(due_after(40, 10 << 20).is_none());
        assert!(matches!(due_after(110, 10 << 20), Some(Chore::Renew)));
    }
}
