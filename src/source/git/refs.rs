//! A remote's branches and tags at one moment.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use git2::{ErrorCode, Oid, Repository};

use super::objects::Objects;
use super::tree::Tree;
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
    id: Oid,
    pub(super) tree: Oid,
}

/// As text, a line `COMMIT TREE branch|tag NAME` for each ref.
#[derive(Default, PartialEq)]
pub struct Refs {
    branches: BTreeMap<String, Commit>,
    tags: BTreeMap<String, Commit>,
}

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

    /// A branch, a tag, or the id of a commit, which may be shortened.
    pub fn revision(&self, text: &str) -> Option<Commit> {
        let by_id = |repository: &Repository| Ok(Commit::of(&repository.find_commit_by_prefix(text)?));
        self.commit(text).or_else(|| self.objects.with_repository(by_id).ok())
    }

    /// The commit's tree, or its directory `root`. Cheap enough to call for each request.
    pub fn snapshot(&self, commit: Commit, root: Option<&RelPath>) -> Result<Arc<dyn Snapshot>, String> {
        Ok(Arc::new(Tree::new(self.objects.clone(), commit, root)?))
    }

    pub(super) fn refs(&self) -> &Refs {
        &self.refs
    }
}

impl Commit {
    fn of(commit: &git2::Commit<'_>) -> Self {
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
    /// Leaves out names that are not UTF-8. Deletes tags of anything but a commit: while a mirror has one,
    /// libgit2 cannot fetch into it from a local path.
    pub fn of(repository: &Repository) -> Result<Self, git2::Error> {
        let mut refs = Refs::default();
        for reference in repository.references()? {
            let mut reference = reference?;
            let commit = match reference.peel_to_commit() {
                Ok(commit) => Commit::of(&commit),
                Err(error) if [ErrorCode::Peel, ErrorCode::InvalidSpec].contains(&error.code()) => {
                    reference.delete()?;
                    continue;
                }
                Err(error) => return Err(error),
            };
            let name = std::str::from_utf8(reference.name_bytes()).unwrap_or_default();
            if let Some(branch) = name.strip_prefix("refs/heads/") {
                refs.branches.insert(branch.to_owned(), commit);
            } else if let Some(tag) = name.strip_prefix("refs/tags/") {
                refs.tags.insert(tag.to_owned(), commit);
            }
        }
        Ok(refs)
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

impl FromStr for Refs {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut refs = Refs::default();
        text.lines().try_for_each(|line| refs.add_line(line)).ok_or("its list of served commits is damaged")?;
        Ok(refs)
    }
}
