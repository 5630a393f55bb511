//! One commit as gitfs serves it. Unlike in a checkout, only the last part of a path may be a symbolic link.

use std::collections::HashSet;
use std::io::Write;
use std::sync::Arc;

use git2::Oid;

use super::objects::{Folder, MAX_LINK_BYTES, Node, Objects};
use super::refs::Commit;
use crate::model::RelPath;
use crate::model::text::normalize_path;
use crate::source::{Snapshot, too_large, too_many_entries};

/// As in Salt.
const MAX_LINKS: usize = 100;

/// The files of one commit, below a remote's `root`.
pub struct Export {
    objects: Arc<Objects>,
    tree: Oid,
    root: Option<RelPath>,
    origin: String,
}

/// A file's content in git.
#[derive(Clone, Copy)]
pub struct Blob {
    id: Oid,
    pub size: u64,
    pub is_executable: bool,
}

/// What a walk meets.
pub enum Item<'a> {
    File,
    Link { target: &'a str },
    Folder,
}

impl Blob {
    pub fn id(&self) -> &[u8] {
        self.id.as_bytes()
    }
}

impl Export {
    pub(super) fn new(objects: Arc<Objects>, commit: Commit, root: Option<&RelPath>) -> Self {
        let origin = format!("{} at {}", objects.remote, commit.short());
        Export { objects, tree: commit.tree, root: root.cloned(), origin }
    }

    /// A link may lead out of the root, but not out of the commit: even an absolute one starts from its folder.
    pub fn find(&self, path: &RelPath) -> Result<Option<Blob>, String> {
        let mut path = self.location(path.as_str());
        for _ in 0..MAX_LINKS {
            match self.node(&path)? {
                Some(Node::File { id, is_executable }) => {
                    return Ok(Some(Blob { id, size: self.objects.size(id)?, is_executable }));
                }
                Some(Node::Link(id)) => path = normalize_path(&format!("{path}/../{}", self.target(id)?)),
                Some(Node::Folder(_)) | None => break,
            }
        }
        Ok(None)
    }

    pub fn copy(&self, blob: Blob, out: &mut impl Write) -> Result<(), String> {
        self.objects.copy(blob.id, out)
    }

    /// Equal for exports that have the same files, whichever commits they are of.
    pub fn content_id(&self) -> Result<Option<Vec<u8>>, String> {
        Ok(self.folder_id(None)?.map(|id| id.as_bytes().to_vec()))
    }

    /// Shows every path below the root that starts with `prefix`, in no order. Says whether there is such a root.
    pub fn walk(&self, prefix: &str, mut visit: impl FnMut(&str, Item<'_>)) -> Result<bool, String> {
        let Some(top) = self.top()? else { return Ok(false) };
        let mut pending = vec![(String::new(), top.id)];
        let mut count = 0;
        while let Some((mut path, id)) = pending.pop() {
            let folder = self.objects.folder(id)?;
            let folder_length = path.len();
            count += folder.names.len();
            if count > self.objects.caches.max_entries {
                return Err(too_many_entries(&self.origin, self.objects.caches.max_entries));
            }
            for (name, node) in &folder.names {
                path.truncate(folder_length);
                path.push_str(name);
                if !path.starts_with(prefix) {
                    let leads_there = prefix.strip_prefix(&path).is_some_and(|rest| rest.starts_with('/'));
                    if leads_there && let Node::Folder(id) = *node {
                        pending.push((format!("{path}/"), id));
                    }
                    continue;
                }
                RelPath::new(&path).map_err(|bad| format!("{}: {bad}", self.origin))?;
                match *node {
                    Node::File { .. } => visit(&path, Item::File),
                    Node::Link(id) => visit(&path, Item::Link { target: &self.target(id)? }),
                    Node::Folder(id) => {
                        visit(&path, Item::Folder);
                        pending.push((format!("{path}/"), id));
                    }
                }
            }
        }
        Ok(!top.names.is_empty())
    }

    fn top(&self) -> Result<Option<Arc<Folder>>, String> {
        self.folder_id(None)?.map(|id| self.objects.folder(id)).transpose()
    }

    /// Of a folder below the root, or with `None` of the root.
    fn folder_id(&self, path: Option<&RelPath>) -> Result<Option<Oid>, String> {
        let node = match (path, &self.root) {
            (Some(path), _) => self.node(&self.location(path.as_str()))?,
            (None, Some(root)) => self.node(root.as_str())?,
            (None, None) => return Ok(Some(self.tree)),
        };
        Ok(if let Some(Node::Folder(id)) = node { Some(id) } else { None })
    }

    fn node(&self, path: &str) -> Result<Option<Node>, String> {
        path.split('/').try_fold(Some(Node::Folder(self.tree)), |node, name| match node {
            Some(Node::Folder(id)) => Ok(self.objects.folder(id)?.names.get(name).copied()),
            _ => Ok(None),
        })
    }

    fn target(&self, link: Oid) -> Result<String, String> {
        let too_long = || format!("{} has a symbolic link longer than {MAX_LINK_BYTES} bytes", self.origin);
        Ok(String::from_utf8_lossy(&self.objects.blob(link, MAX_LINK_BYTES)?.ok_or_else(too_long)?).into_owned())
    }
}

impl Snapshot for Export {
    fn read(&self, path: &RelPath, max_bytes: usize) -> Result<Option<Arc<Vec<u8>>>, String> {
        let Some(blob) = self.find(path)? else { return Ok(None) };
        let name = || format!("{} in {}", self.location(path.as_str()), self.origin);
        self.objects.blob(blob.id, max_bytes)?.map(Some).ok_or_else(|| too_large(&name(), max_bytes))
    }

    fn files(&self) -> Result<Arc<Vec<RelPath>>, String> {
        let Some(top) = self.top()? else { return Ok(Arc::default()) };
        self.objects.caches.listing(&[b"export", top.id.as_bytes()].concat(), || {
            let mut files = Vec::new();
            self.walk("", |path, item| {
                files.extend(RelPath::new(path).ok().filter(|_| !matches!(item, Item::Folder)))
            })?;
            files.sort_unstable();
            Ok(files)
        })
    }

    fn lists_file(&self, path: &RelPath) -> Result<bool, String> {
        Ok(matches!(self.node(&self.location(path.as_str()))?, Some(Node::File { .. } | Node::Link(_))))
    }

    /// A folder in git may hold nothing but submodules.
    fn lists_folder(&self, folder: Option<&RelPath>) -> Result<bool, String> {
        let mut pending = Vec::from_iter(self.folder_id(folder)?);
        let mut seen = HashSet::new();
        while let Some(id) = pending.pop() {
            for node in self.objects.folder(id)?.names.values() {
                let Node::Folder(inner) = *node else { return Ok(true) };
                pending.extend(seen.insert(inner).then_some(inner));
            }
        }
        Ok(false)
    }

    fn origin(&self) -> Option<&str> {
        Some(&self.origin)
    }

    fn location(&self, path: &str) -> String {
        self.root.as_ref().map_or_else(|| path.to_owned(), |root| format!("{root}/{path}"))
    }
}
