//! A remote's branches and tags at one moment.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use git2::{ErrorCode, ObjectType, Oid, Repository};

use super::export::Export;
use super::objects::Objects;
use super::store::Store;
use super::tree::Tree;
use crate::config::refspec::{BRANCHES, Refspecs, TAGS};
use crate::model::RelPath;
use crate::source::Snapshot;

/// Never changes: a fetch makes a new one.
pub struct View {
    refs: Refs,
    objects: Arc<Objects>,
}

/// Prints as its full id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Commit {
    pub(super) id: Oid,
    pub(super) tree: Oid,
}

/// As text, a line `COMMIT TREE branch|tag NAME` for each ref.
#[derive(Clone, Default)]
pub struct Refs {
    branches: BTreeMap<String, Commit>,
    tags: BTreeMap<String, Commit>,
    /// The digest of the offer that they were made from, if this process made them.
    source: Option<[u8; 32]>,
}

/// The refs that a remote advertises, with each annotated tag replaced by what it points at.
pub struct Offer(pub BTreeMap<String, Oid>);

impl View {
    pub(super) fn new(refs: Refs, objects: Objects) -> Self {
        View { refs, objects: Arc::new(objects) }
    }

    /// A branch, or else a tag.
    pub fn commit(&self, name: &str) -> Option<Commit> {
        self.branch(name).or_else(|| self.tag(name))
    }

    pub fn branch(&self, name: &str) -> Option<Commit> {
        self.refs.branches.get(name).copied()
    }

    pub fn tag(&self, name: &str) -> Option<Commit> {
        self.refs.tags.get(name).copied()
    }

    /// In the order of their names.
    pub fn branches(&self) -> impl Iterator<Item = (&str, Commit)> {
        self.refs.branches.iter().map(|(name, commit)| (name.as_str(), *commit))
    }

    pub fn tags(&self) -> impl Iterator<Item = (&str, Commit)> {
        self.refs.tags.iter().map(|(name, commit)| (name.as_str(), *commit))
    }

    pub fn has_refs_of(&self, other: &View) -> bool {
        self.refs == other.refs
    }

    /// Of its branches, and then of its tags.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.branches().chain(self.tags()).map(|(name, _)| name)
    }

    /// A branch, a tag or the start of a commit's id, as a clone would spell it, and then steps such as `~1` or `^2`.
    /// `HEAD` stands for the branch `head`.
    pub fn revision(&self, text: &str, head: &str) -> Option<Commit> {
        let (start, steps) = text.split_at(text.find(['~', '^']).unwrap_or(text.len()));
        let without = |prefixes: &[&str]| prefixes.iter().find_map(|prefix| start.strip_prefix(prefix));
        let branch = without_remote(start);
        let start = (self.commit(start))
            .or_else(|| self.commit(if branch == "HEAD" { head } else { branch }))
            .or_else(|| self.tag(without(&[TAGS, "tags/"])?))
            .or_else(|| self.find(start))?;
        let reach = |repository: &Repository| {
            let found = repository.revparse_single(&format!("{start}{steps}"));
            Ok(found.and_then(|found| found.peel_to_commit()).ok().as_ref().map(Commit::of))
        };
        self.objects.with_repository(reach).ok()?
    }

    /// The branch or tag that a revision starts from, if it names one.
    pub fn name_in<'t>(&self, revision: &'t str) -> Option<&'t str> {
        let start = revision.split(['~', '^']).next()?;
        [start, without_remote(start)].into_iter().find(|name| self.commit(name).is_some())
    }

    /// Whether `commit` is the newest of that branch or tag, or an ancestor of it.
    pub fn leads_to(&self, name: &str, commit: Commit) -> bool {
        let is_below = |tip: Commit| {
            // A history that cannot be walked is no reason to fetch the mirror anew.
            self.objects.with_repository(|it| Ok(it.graph_descendant_of(tip.id, commit.id).unwrap_or(false)))
        };
        self.commit(name).is_some_and(|tip| tip == commit || is_below(tip) == Ok(true))
    }

    /// `None` also if the mirror cannot be read.
    pub fn find(&self, id: &str) -> Option<Commit> {
        self.commit_with_id(id).ok()?
    }

    /// The refs of `others`, which this view's store must have, but with `name` at `commit` or gone.
    pub fn with(self: &Arc<Self>, others: &View, name: &str, commit: Option<Commit>) -> Arc<View> {
        let mut refs = others.refs.clone();
        match commit {
            Some(_) => refs.put(name, commit),
            None => refs.remove(name),
        }
        self.with_refs(refs)
    }

    /// Other refs into the same store.
    pub(super) fn with_refs(self: &Arc<Self>, refs: Refs) -> Arc<View> {
        match refs == self.refs {
            true => self.clone(),
            false => Arc::new(View { refs: Refs { source: None, ..refs }, objects: self.objects.clone() }),
        }
    }

    /// The first line of its message.
    pub fn summary_of(&self, commit: Commit) -> Option<String> {
        let read = |repository: &Repository| {
            Ok(repository
                .find_commit(commit.id)?
                .summary_bytes()
                .map(|line| String::from_utf8_lossy(line).into_owned()))
        };
        self.objects.with_repository(read).ok()?
    }

    /// The commit's tree, or its directory `root`. Cheap enough to call for each request.
    pub fn snapshot(&self, commit: Commit, root: Option<&RelPath>) -> Result<Arc<dyn Snapshot>, String> {
        Ok(Arc::new(Tree::new(self.objects.clone(), commit, root)?))
    }

    /// The commit as gitfs serves it. A `root` that it lacks is empty.
    pub fn export(&self, commit: Commit, root: Option<&RelPath>) -> Export {
        Export::new(self.objects.clone(), commit, root)
    }

    /// `id` may be shortened to four digits.
    pub fn commit_with_id(&self, id: &str) -> Result<Option<Commit>, String> {
        if !(4..=40).contains(&id.len()) || !crate::config::gitfs::is_hex(id) {
            return Ok(None);
        }
        self.objects.with_repository(|repository| match repository.find_commit_by_prefix(id) {
            Err(error) if [ErrorCode::NotFound, ErrorCode::Ambiguous].contains(&error.code()) => Ok(None),
            found => Ok(Some(Commit::of(&found?))),
        })
    }

    /// When it was committed.
    pub fn time_of(&self, commit: Commit) -> Option<SystemTime> {
        let seconds =
            self.objects.with_repository(|repository| Ok(repository.find_commit(commit.id)?.time().seconds()));
        // A time after the year 2106 is a mistake, and may be more than a date can hold.
        Some(SystemTime::UNIX_EPOCH + Duration::from_secs(u32::try_from(seconds.ok()?).ok()?.into()))
    }

    pub(super) fn refs(&self) -> &Refs {
        &self.refs
    }

    pub(super) fn store(&self) -> &Arc<Store> {
        &self.objects.store
    }

    /// Tells the store if it is damaged, or lacks one of these commits.
    pub(super) fn verify(&self) {
        let look = || {
            let repository = Repository::open_bare(&self.store().path)?;
            let objects = repository.odb()?;
            self.refs.commits().try_for_each(|commit| objects.read_header(commit.id).map(drop))
        };
        if let Err(error) = look() {
            self.store().report_damage(error.message());
        }
        self.store().verify();
    }
}

/// A branch's name without what a clone puts before it.
pub fn without_remote(name: &str) -> &str {
    ["origin/", "refs/heads/", "refs/remotes/origin/"].iter().find_map(|start| name.strip_prefix(start)).unwrap_or(name)
}

impl Commit {
    pub(super) fn of(commit: &git2::Commit<'_>) -> Self {
        Commit { id: commit.id(), tree: commit.tree_id() }
    }

    pub fn short(&self) -> String {
        crate::model::text::hex(&self.id.as_bytes()[..4])
    }
}

impl fmt::Display for Commit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(out)
    }
}

impl Refs {
    /// Leaves out refs to anything but a commit. `repository` must have what the refspecs select.
    pub fn of(repository: &Repository, offer: &Offer, refspecs: &Refspecs) -> Result<Self, git2::Error> {
        let mut refs = Refs { source: Some(offer.digest()), ..Refs::default() };
        let mut other_tags = Vec::new();
        for (name, &id) in &offer.0 {
            let mut targets = refspecs.targets(name).peekable();
            if targets.peek().is_none() {
                other_tags.extend(name.strip_prefix(TAGS).map(|tag| (tag, id)));
                continue;
            }
            let commit = match repository.find_object(id, None)?.peel_to_commit() {
                Ok(commit) => Commit::of(&commit),
                Err(error) if [ErrorCode::Peel, ErrorCode::InvalidSpec].contains(&error.code()) => continue,
                Err(error) => return Err(error),
            };
            for target in targets {
                refs.branches.extend(target.strip_prefix(BRANCHES).map(|branch| (branch.to_owned(), commit)));
                refs.tags.extend(target.strip_prefix(TAGS).map(|tag| (tag.to_owned(), commit)));
            }
        }
        refs.follow_tags(repository, other_tags)?;
        Ok(refs)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut refs = Refs::default();
        text.lines().try_for_each(|line| refs.add_line(line))?;
        Some(refs)
    }

    /// A name that is neither a branch nor a tag becomes a branch. `None` changes nothing.
    pub fn put(&mut self, name: &str, commit: Option<Commit>) {
        let is_tag = self.tags.contains_key(name) && !self.branches.contains_key(name);
        let kind = if is_tag { &mut self.tags } else { &mut self.branches };
        kind.extend(commit.map(|commit| (name.to_owned(), commit)));
    }

    /// A branch, or else a tag.
    pub fn remove(&mut self, name: &str) {
        _ = self.branches.remove(name).or_else(|| self.tags.remove(name));
    }

    pub fn came_from(&self, offer: &Offer) -> bool {
        self.source == Some(offer.digest())
    }

    pub fn commits(&self) -> impl Iterator<Item = Commit> {
        self.branches.values().chain(self.tags.values()).copied()
    }

    /// As git does, takes the tags that no refspec names if they point into the fetched history.
    fn follow_tags(&mut self, repository: &Repository, mut tags: Vec<(&str, Oid)>) -> Result<(), git2::Error> {
        let objects = repository.odb()?;
        tags.retain(|(_, id)| objects.read_header(*id).is_ok_and(|(_, kind)| kind == ObjectType::Commit));
        let mut unreached: HashSet<Oid> = tags.iter().map(|(_, id)| *id).collect();
        if unreached.is_empty() {
            return Ok(());
        }
        let mut history = repository.revwalk()?;
        self.commits().try_for_each(|commit| history.push(commit.id))?;
        for id in history {
            unreached.remove(&id?);
        }
        for (name, id) in tags.into_iter().filter(|(_, id)| !unreached.contains(id)) {
            self.tags.entry(name.to_owned()).or_insert(Commit::of(&repository.find_commit(id)?));
        }
        Ok(())
    }

    fn add_line(&mut self, line: &str) -> Option<()> {
        let &[id, tree, kind, name] = line.split(' ').collect::<Vec<_>>().as_slice() else { return None };
        let kind = match kind {
            "branch" => &mut self.branches,
            "tag" => &mut self.tags,
            _ => return None,
        };
        kind.insert(name.to_owned(), Commit { id: id.parse().ok()?, tree: tree.parse().ok()? });
        Some(())
    }
}

impl fmt::Display for Refs {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (kind, refs) in [("branch", &self.branches), ("tag", &self.tags)] {
            refs.iter().try_for_each(|(name, commit)| writeln!(out, "{commit} {} {kind} {name}", commit.tree))?;
        }
        Ok(())
    }
}

impl PartialEq for Refs {
    fn eq(&self, other: &Self) -> bool {
        (&self.branches, &self.tags) == (&other.branches, &other.tags)
    }
}

impl Offer {
    fn digest(&self) -> [u8; 32] {
        let mut hasher = openssl::sha::Sha256::new();
        for (name, id) in &self.0 {
            for part in [id.as_bytes(), name.as_bytes(), b"\0"] {
                hasher.update(part);
            }
        }
        hasher.finish()
    }
}
