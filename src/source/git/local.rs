//! Fetching from a repository on this machine.
//!
//! libgit2's own transport for those ignores the refspecs, and with each fetch copies the whole tree of every annotated
//! tag. So it only lists the refs, and the objects are chosen here.

use std::collections::HashSet;
use std::error::Error;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use git2::{ObjectType, Odb, OdbLookupFlags, Oid, PackBuilder, Repository};

use super::fetch::Progress;
use super::repack;

/// An object that is yet to be looked at. Versions of a file are found by its name, to be stored as changes.
struct Wanted {
    id: Oid,
    kind: ObjectType,
    name: Option<String>,
}

/// The repository's path, if libgit2 would take the URL for one.
pub fn path_of(url: &[u8]) -> Option<PathBuf> {
    let path = match url.strip_prefix(b"file://") {
        Some(rest) => percent_encoding::percent_decode(rest.strip_prefix(b"localhost").unwrap_or(rest)).collect(),
        None if url.contains(&b':') => return None,
        None => url.to_vec(),
    };
    Some(OsString::from_vec(path).into())
}

/// Gives `mirror` one pack of what it lacks to hold `tips`, which are no annotated tags.
pub fn copy(source: &Path, tips: &[Oid], mirror: &Repository, progress: &Progress) -> Result<(), Box<dyn Error>> {
    let held = mirror.odb()?;
    if tips.iter().all(|&id| held.exists_ext(id, OdbLookupFlags::NO_REFRESH)) {
        return Ok(());
    }
    let source = Repository::open(source)?;
    // A pack is built with the settings of its repository, and only the mirror's limit the memory for that.
    let packer = Repository::open_bare(mirror.path())?;
    packer.set_odb(&source.odb()?)?;
    let mut builder = packer.packbuilder()?;
    builder.set_progress_callback(|_, _, _| progress.is_in_time())?;
    add_lacking(&source, tips, &held, &mut builder, progress)?;
    repack::write_pack(&mut builder, &held, |bytes| progress.advance(bytes))
}

/// A mirror that has an object has all that it leads to, so the search ends there.
fn add_lacking(
    source: &Repository,
    tips: &[Oid],
    held: &Odb<'_>,
    builder: &mut PackBuilder<'_>,
    progress: &Progress,
) -> Result<(), git2::Error> {
    let mut added = HashSet::new();
    let mut pending = Vec::new();
    for &id in tips {
        pending.push(Wanted { id, kind: ObjectType::Any, name: None });
    }
    while let Some(Wanted { id, kind, name }) = pending.pop() {
        if held.exists_ext(id, OdbLookupFlags::NO_REFRESH) || !added.insert(id) {
            continue;
        }
        if !progress.is_in_time() {
            return Err(git2::Error::from_str("it took too long"));
        }
        builder.insert_object(id, name.as_deref())?;
        if kind == ObjectType::Blob {
            continue;
        }
        let object = source.find_object(id, None)?;
        if let Some(commit) = object.as_commit() {
            pending.extend(commit.parent_ids().map(|id| Wanted { id, kind: ObjectType::Commit, name: None }));
            pending.push(Wanted { id: commit.tree_id(), kind: ObjectType::Tree, name: None });
        }
        for entry in object.as_tree().into_iter().flatten() {
            // A commit here is a submodule's, which is in another repository.
            if let Some(kind @ (ObjectType::Tree | ObjectType::Blob)) = entry.kind() {
                let name = Some(String::from_utf8_lossy(entry.name_bytes()).into_owned());
                pending.push(Wanted { id: entry.id(), kind, name });
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_paths_and_file_urls_are_local() {
        for url in ["/srv/my states", "file:///srv/my%20states", "file://localhost/srv/my states"] {
            assert_eq!(path_of(url.as_bytes()), Some("/srv/my states".into()), "{url}");
        }
        for url in ["https://example.net/states", "git@example.net:states"] {
            assert_eq!(path_of(url.as_bytes()), None, "{url}");
        }
    }
}
