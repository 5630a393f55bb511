//! Salt's own clones of the remotes. `salt-run` and `salt-ssh` read them and leave the fetching to the master, so
//! they are given the mirrors' packs and refs. Salt checks out by itself, and fetches as before if it is master again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::error::Error;
use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use git2::{Oid, Repository, RepositoryInitOptions};
use openssl::hash::{MessageDigest, hash};
use parking_lot::Mutex;

use super::refs::View;
use super::repack;
use super::store::{self, PACKS};
use crate::config::Config;
use crate::config::git::{Remote, Role};
use crate::config::refspec::{BRANCHES, TAGS};
use crate::model::text::sanitize;

/// Holds the release of Salt that made the clones beside it. Any other release deletes them.
const VERSION_FILE: &str = "cache_version";
/// Marks the packs that are links to a mirror's.
const LINKED: &str = "pack-saltern-";
/// Salt's name for the one clone of a remote whose branch is not `__env__`.
const ONLY_CLONE: &str = "_";

/// The clones of one entry in the configuration.
pub struct SaltCache {
    pub remote: Remote,
    cachedir: PathBuf,
    folder: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// What each clone was last given.
    given: HashMap<PathBuf, (CloneIdentity, Weak<View>)>,
    fault: Option<String>,
}

/// Tells a clone from one that Salt has made in its place.
type CloneIdentity = (u64, SystemTime);

impl SaltCache {
    pub fn all(config: &Config) -> Vec<Self> {
        config.git_remotes().into_iter().filter_map(|remote| SaltCache::new(config, remote)).collect()
    }

    fn new(config: &Config, remote: Remote) -> Option<Self> {
        let digest = hash(MessageDigest::from_name(config.hash_type)?, remote.entry.as_bytes()).ok()?;
        let name = remote.name.clone().unwrap_or_else(|| STANDARD.encode(digest).replace('/', "_"));
        let folder = config.cachedir.join(remote.role.name()).join(name);
        Some(SaltCache { remote, cachedir: config.cachedir.clone(), folder, state: Mutex::default() })
    }

    /// Does what Salt's master does on its first start, so that [`SaltCache::follow`] can make the clone.
    pub fn found(&self, salt_release: &str) {
        let root = self.gitfs_root();
        let version = self.gitfs_root().join(VERSION_FILE);
        if self.remote.role == Role::Gitfs && !root.exists() {
            // Without it, Salt's tools make the clone, and it is filled then.
            _ = fs::create_dir(root).and_then(|()| fs::write(version, salt_release));
        }
    }

    /// Brings every clone to `view`. Costs a few system calls if none is behind, unless it `checks_refs`.
    pub fn follow(&self, view: &Arc<View>, checks_refs: bool) {
        let mut state = self.state.lock();
        let mut fault = self.make_clone().err();
        let mut earlier = std::mem::take(&mut state.given);
        for clone in clones_in(&self.folder) {
            // Salt may be making or deleting it.
            let Ok(identity) = identity_of(&clone) else { continue };
            let is_current = |(mark, given): (_, Weak<View>)| mark == identity && given.as_ptr() == Arc::as_ptr(view);
            let has_it = earlier.remove(&clone).is_some_and(is_current) && !checks_refs;
            match if has_it { Ok(()) } else { self.give(&clone, view) } {
                Ok(()) => _ = state.given.insert(clone, (identity, Arc::downgrade(view))),
                Err(error) => fault = Some(error),
            }
        }
        let fault = fault.map(|error| sanitize(&error.to_string()).to_string());
        if let Some(fault) = fault.as_ref().filter(|_| fault != state.fault) {
            tracing::error!(
                "salt-run and salt-ssh will read old commits of {}: cannot update Salt's cache in {}: {fault}",
                self.remote,
                self.folder.display()
            );
        }
        state.fault = fault;
    }

    fn gitfs_root(&self) -> PathBuf {
        self.cachedir.join(Role::Gitfs.name())
    }

    /// Salt's tools fetch a git_pillar clone that is new, but take a new gitfs clone for an empty repository.
    fn make_clone(&self) -> Result<(), Box<dyn Error>> {
        let has_secret_url = self.remote.url != self.remote.to_string();
        let is_wanted = self.remote.role == Role::Gitfs && self.gitfs_root().join(VERSION_FILE).exists();
        if is_wanted && !has_secret_url && !self.folder.exists() {
            let mut options = RepositoryInitOptions::new();
            options.external_template(false).origin_url(&self.remote.url);
            // Salt's tools fail on a clone that is half made.
            let draft = tempfile::tempdir_in(self.gitfs_root())?;
            Repository::init_opts(draft.path().join("folder").join(ONLY_CLONE), &options)?;
            match fs::rename(draft.path().join("folder"), &self.folder) {
                // One of them was quicker.
                Err(_) if self.folder.exists() => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    fn give(&self, clone: &Path, view: &View) -> Result<(), Box<dyn Error>> {
        let outdated = link_packs(&view.store().path, clone)?;
        let repository = Repository::open_bare(clone)?;
        if move_refs(&repository, view)? && self.remote.role == Role::Gitfs {
            self.forget_listings()?;
        }
        if !outdated.is_empty() {
            keep_checked_out(&repository, view)?;
            outdated.iter().try_for_each(|pack| remove_pack(pack))?;
        }
        Ok(())
    }

    /// Salt's master would write these anew. Its tools do without.
    fn forget_listings(&self) -> io::Result<()> {
        let lists = fs::read_dir(self.cachedir.join("file_lists/gitfs")).into_iter().flatten().flatten();
        let lists = lists.map(|entry| entry.path()).filter(|path| path.extension().is_some_and(|end| end == "p"));
        lists.chain([self.gitfs_root().join("envs.p")]).try_for_each(|path| remove(&path))
    }
}

/// The git directories. For `__env__`, Salt keeps a clone for each branch, whose name may have slashes.
fn clones_in(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path());
    let clones =
        |path: PathBuf| match [path.join(".git"), path.clone()].into_iter().find(|git| git.join(PACKS).is_dir()) {
            Some(git) => vec![git],
            None if path.ends_with(".git") => Vec::new(),
            None => clones_in(&path),
        };
    folders.flat_map(clones).collect()
}

fn identity_of(clone: &Path) -> io::Result<CloneIdentity> {
    let config = fs::metadata(clone.join("config"))?;
    Ok((config.ino(), config.modified()?))
}

/// Gives the indexes of the earlier links, to packs that the mirror no longer has.
fn link_packs(mirror: &Path, clone: &Path) -> io::Result<Vec<PathBuf>> {
    let is_index = |path: &Path| path.extension().is_some_and(|end| end == "idx");
    let mut files: Vec<_> = store::pack_files(mirror)?.into_iter().map(|file| file.path).collect();
    // An index makes its pack visible.
    files.sort_by_key(|path| is_index(path));
    let mut current = BTreeSet::new();
    for file in files {
        let mut name = OsString::from(LINKED);
        name.push(file.file_name().unwrap_or_default());
        let link = clone.join(PACKS).join(name);
        if !link.exists() && fs::hard_link(&file, &link).is_err() {
            let draft = link.with_extension("draft");
            fs::copy(&file, &draft)?;
            fs::rename(draft, &link)?;
        }
        current.insert(link);
    }
    let is_link =
        |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(LINKED.as_bytes()));
    let present = store::pack_files(clone)?.into_iter().map(|file| file.path);
    Ok(present.filter(|path| is_index(path) && is_link(path) && !current.contains(path)).collect())
}

/// Says whether any moved. An annotated tag that leads to the right commit stays as it is.
fn move_refs(clone: &Repository, view: &View) -> Result<bool, git2::Error> {
    let branches = view.branches().map(|(name, commit)| (format!("{BRANCHES}{name}"), commit.id));
    let mut wanted: BTreeMap<String, Oid> =
        branches.chain(view.tags().map(|(name, commit)| (format!("{TAGS}{name}"), commit.id))).collect();
    let mut has_moved = false;
    // Deleting comes first, since `a` is in the way of `a/b`.
    for mut reference in clone.references()?.collect::<Result<Vec<_>, _>>()? {
        let name = String::from_utf8_lossy(reference.name_bytes()).into_owned();
        let Some(target) = reference.target().filter(|_| name.starts_with(BRANCHES) || name.starts_with(TAGS)) else {
            continue;
        };
        match wanted.get(&name) {
            Some(&id) if id == target || reference.peel_to_commit().is_ok_and(|commit| commit.id() == id) => {
                wanted.remove(&name);
            }
            Some(_) => {}
            None => {
                reference.delete()?;
                has_moved = true;
            }
        }
    }
    wanted.iter().try_for_each(|(name, id)| clone.reference(name, *id, true, "served by saltern").map(drop))?;
    Ok(has_moved || !wanted.is_empty())
}

/// What Salt last checked out may have been force-pushed away, and git cannot leave a commit that it cannot read.
fn keep_checked_out(clone: &Repository, view: &View) -> Result<(), Box<dyn Error>> {
    let mirror = Repository::open_bare(&view.store().path)?;
    let own = clone.references_glob("refs/heads/*")?.flatten().chain(clone.head());
    let lost: Vec<Oid> = own.filter_map(|head| head.target()).filter(|id| mirror.find_commit(*id).is_err()).collect();
    if lost.is_empty() {
        return Ok(());
    }
    let mut history = clone.revwalk()?;
    let mut builder = clone.packbuilder()?;
    lost.into_iter().try_for_each(|id| history.push(id))?;
    view.refs().commits().try_for_each(|commit| history.hide(commit.id))?;
    builder.insert_walk(&mut history)?;
    repack::write_pack(&mut builder, &clone.odb()?, |_| true)
}

fn remove_pack(index: &Path) -> io::Result<()> {
    remove(index).and_then(|()| remove(&index.with_extension("pack")))
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
