//! One commit as a snapshot. Attributes and symbolic links work as in a checkout, but no link can leave the repository.

use std::sync::Arc;

use git2::Oid;

use super::attributes::{self, Attributes};
use super::objects::{Folder, MAX_LINK_BYTES, Node, Objects};
use super::refs::Commit;
use crate::model::RelPath;
use crate::model::text::sanitize;
use crate::source::{Snapshot, too_large, too_many_entries};

/// As on Linux.
const MAX_LINKS: usize = 40;

/// The files of one commit, as git_pillar reads them.
pub struct Tree {
    objects: Arc<Objects>,
    origin: String,
    root: Option<RelPath>,
    place: Place,
}

/// A folder with its name, after all those above it up to the top of the repository. Never empty.
type Place = Vec<(Arc<str>, Arc<Folder>)>;

enum Found {
    /// With its name. The place has moved to its folder.
    File(Arc<str>, Oid),
    /// The place has moved to it.
    Folder,
    Nothing,
    Outside,
}

impl Tree {
    pub fn new(objects: Arc<Objects>, commit: Commit, root: Option<&RelPath>) -> Result<Self, String> {
        let origin = format!("{} at {}", objects.remote, commit.short());
        let mut place = vec![(Arc::default(), objects.folder(commit.tree)?)];
        if let Some(root) = root
            && !matches!(follow(&objects, &mut place, root.as_str(), &mut 0)?, Found::Folder)
        {
            return Err(format!("{origin} has no directory '{}'", sanitize(root.as_str())));
        }
        Ok(Tree { objects, origin, root: root.cloned(), place })
    }

    fn attributes_of(&self, place: &Place, name: &str) -> Result<Option<Attributes>, String> {
        if !place.iter().any(|(_, folder)| folder.names.contains_key(attributes::FILE_NAME)) {
            return Ok(None);
        }
        let rules = place.iter().map(|(_, folder)| self.objects.rules(folder)).collect::<Result<Vec<_>, _>>()?;
        let path: Vec<&str> = place.iter().skip(1).map(|(name, _)| &**name).chain([name]).collect();
        Ok(Some(Attributes::of(&path, &Vec::from_iter(rules.iter().map(Option::as_deref)))))
    }

    fn list(&self) -> Result<Vec<RelPath>, String> {
        let mut files = Vec::new();
        let mut pending = vec![(String::new(), self.place.clone(), 0)];
        let mut ancestors = Vec::new();
        let mut count = 0;
        while let Some((prefix, place, depth)) = pending.pop() {
            let Some((_, folder)) = place.last() else { continue };
            ancestors.truncate(depth);
            if ancestors.contains(&folder.id) {
                continue;
            }
            ancestors.push(folder.id);
            count += folder.names.len();
            if count > self.objects.caches.max_entries {
                return Err(too_many_entries(&self.origin, self.objects.caches.max_entries));
            }
            for (name, node) in &folder.names {
                let path = RelPath::new(&format!("{prefix}{name}")).map_err(|bad| format!("{}: {bad}", self.origin))?;
                if let Node::File { .. } = node {
                    files.push(path);
                    continue;
                }
                let mut inner = place.clone();
                match follow(&self.objects, &mut inner, name, &mut 0)? {
                    Found::Folder => pending.push((format!("{path}/"), inner, depth + 1)),
                    _ => files.push(path),
                }
            }
        }
        files.sort_unstable();
        Ok(files)
    }
}

impl Snapshot for Tree {
    fn read(&self, path: &RelPath, max_bytes: usize) -> Result<Option<Arc<Vec<u8>>>, String> {
        let name = || format!("{} in {}", self.location(path.as_str()), self.origin);
        let mut place = self.place.clone();
        match follow(&self.objects, &mut place, path.as_str(), &mut 0)? {
            Found::File(own_name, id) => {
                let attributes = self.attributes_of(&place, &own_name)?;
                if let Some(obstacle) = attributes.as_ref().and_then(Attributes::obstacle) {
                    let name = name();
                    let cause = format!("{name} is stored encoded: saltern cannot apply its git attribute {obstacle}");
                    return Err(sanitize(&cause).to_string());
                }
                let stored = self.objects.blob(id, max_bytes)?.ok_or_else(|| too_large(&name(), max_bytes))?;
                Ok(Some(attributes.and_then(|attributes| attributes.convert(&stored, id)).map_or(stored, Arc::new)))
            }
            Found::Folder | Found::Nothing => Ok(None),
            // Salt would read the master's own file, so to call it absent would change the pillar silently.
            Found::Outside => Err(format!("{} leads outside the repository by a symbolic link", sanitize(&name()))),
        }
    }

    fn is_encoded(&self, path: &RelPath) -> bool {
        let mut place = self.place.clone();
        let Ok(Found::File(name, _)) = follow(&self.objects, &mut place, path.as_str(), &mut 0) else { return false };
        matches!(self.attributes_of(&place, &name), Ok(Some(attributes)) if attributes.obstacle().is_some())
    }

    fn files(&self) -> Result<Arc<Vec<RelPath>>, String> {
        let key: Vec<u8> = self.place.iter().flat_map(|(_, folder)| folder.id.as_bytes()).copied().collect();
        self.objects.caches.listing(&key, || self.list())
    }

    fn origin(&self) -> Option<&str> {
        Some(&self.origin)
    }

    fn location(&self, path: &str) -> String {
        self.root.as_ref().map_or_else(|| path.to_owned(), |root| format!("{root}/{path}"))
    }
}

/// Walks `path` from `place`. `links` counts those followed so far.
fn follow(objects: &Objects, place: &mut Place, path: &str, links: &mut usize) -> Result<Found, String> {
    let mut found = Found::Folder;
    for name in path.split('/') {
        match found {
            Found::Folder => {}
            Found::Outside => break,
            Found::File(..) | Found::Nothing => return Ok(Found::Nothing),
        }
        let entry = place.last().and_then(|(_, folder)| folder.names.get_key_value(name));
        match (name, entry.map(|(name, node)| (name.clone(), *node))) {
            ("" | ".", _) => {}
            ("..", _) if place.len() == 1 => found = Found::Outside,
            ("..", _) => _ = place.pop(),
            (_, None) => found = Found::Nothing,
            (_, Some((name, Node::File { id, .. }))) => found = Found::File(name, id),
            (_, Some((name, Node::Folder(id)))) => place.push((name, objects.folder(id)?)),
            (_, Some((_, Node::Link(id)))) => {
                *links += 1;
                let target = objects.blob(id, MAX_LINK_BYTES)?.filter(|_| *links <= MAX_LINKS);
                found = match target.as_deref().map(|target| std::str::from_utf8(target)) {
                    Some(Ok(target)) if target.starts_with('/') => Found::Outside,
                    Some(Ok(target)) if !target.is_empty() => follow(objects, place, target, links)?,
                    _ => Found::Nothing,
                };
            }
        }
    }
    Ok(found)
}
