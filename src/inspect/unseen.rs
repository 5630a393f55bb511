//! The changed files whose effect a diff cannot show, because renders stop at what only the master knows.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use memchr::memmem;
use parking_lot::Mutex;

use super::Inspector;
use crate::model::RelPath;
use crate::sls::Rendered;
use crate::sls::swap::{Replacement, Swap};
use crate::source::Snapshot;

/// A template may compute the name of such a file.
const PILLAR_ENDINGS: [&str; 12] =
    ["sls", "jinja", "j2", "yaml", "yml", "json", "txt", "py", "asc", "gpg", "pem", "cfg"];
/// A field of a fleet file, which may lie in the checkout.
const OF_FLEET_FILE: &[u8] = b"\"withheld_options\"";

/// How far the renders of both sides got through each file.
#[derive(Default)]
pub(super) struct Coverage(Mutex<Files>);

#[derive(Default)]
struct Files {
    read: BTreeSet<PathBuf>,
    /// What some render made of them was lost, since it stopped in them or in the file that imports them.
    cut_short: BTreeSet<PathBuf>,
}

impl Coverage {
    /// `rendered` must be traced.
    pub fn note(&self, rendered: &Rendered<'_>) {
        let unknown = || rendered.errors.iter().filter(|error| error.needs_master());
        let places = unknown().flat_map(|error| error.chain.iter().skip(error.sls.iter().len()).chain([&error.place]));
        let stops = Vec::from_iter(places.filter_map(|place| place.path.as_ref()));
        // A source that stops loses all of its files, and the trace does not tell those from imports.
        let has_lost_source = unknown().any(|error| error.sls.is_none() && error.place.line.is_some());
        let mut files = self.0.lock();
        let mut is_importer_lost = false;
        for file in &rendered.trace.files {
            let is_stop = stops.contains(&&file.spot.path);
            if let Some(render) = &file.render {
                is_importer_lost = is_stop || unknown().any(|error| error.sls.as_ref() == Some(&render.sls));
            }
            let is_lost = is_stop || is_importer_lost || has_lost_source && file.render.is_none();
            let set = if is_lost { &mut files.cut_short } else { &mut files.read };
            if !set.contains(Path::new(&file.spot.path)) {
                set.insert(PathBuf::from(&file.spot.path));
            }
        }
    }
}

impl Inspector {
    /// Of the files that were changed, added or deleted between two working copies. They are named as in the new one.
    pub(super) fn unseen_changes(&self, old: &Swap, new: &Swap, coverage: Coverage) -> Result<Vec<String>, String> {
        let config = &self.evaluator.config;
        let (Replacement::Directory(base), Replacement::Directory(checkout)) = (&old.replacement, &new.replacement)
        else {
            return Ok(Vec::new());
        };
        let Files { read, cut_short } = coverage.0.into_inner();
        let content =
            |tree: &dyn Snapshot, path: &RelPath| tree.read(path, config.limits.pillar_file_bytes).ok().flatten();
        let mut unfinished = Vec::new();
        let mut changed = Vec::new();
        for folder in self.folders_in_checkout(new, super::folders_read(config)) {
            let trees = [base.tree(&folder), checkout.tree(&folder)];
            for path in BTreeSet::from_iter(trees[0].files()?.iter().chain(trees[1].files()?.iter())) {
                let places = trees.each_ref().map(|tree| tree.location(path.as_str()));
                let [was_read, was_cut] =
                    [&read, &cut_short].map(|set| places.iter().any(|it| set.contains(Path::new(it))));
                let [before, after] = trees.each_ref().map(|tree| content(&**tree, path));
                unfinished.extend(after.clone().filter(|_| was_cut));
                // A new and empty file may be the one that the diff is written to.
                let is_output = before.is_none() && after.as_ref().is_some_and(|it| it.is_empty());
                let is_fleet =
                    after.as_ref().is_some_and(|it| it.starts_with(b"{") && memmem::find(it, OF_FLEET_FILE).is_some());
                if before != after && (was_cut || !is_output && !is_fleet && !path.as_str().starts_with('.')) {
                    changed.push((path.clone(), places[1].clone(), was_read, was_cut));
                }
            }
        }
        let is_mentioned = |word: &str| unfinished.iter().any(|text| memmem::find(text, word.as_bytes()).is_some());
        changed.retain(|(path, _, was_read, was_cut)| {
            let mut parts = path.as_str().rsplit('/');
            let (name, folder) = (parts.next().unwrap_or_default(), parts.next());
            let may_be_pillar = || {
                name.rsplit_once('.').is_some_and(|(_, ending)| PILLAR_ENDINGS.contains(&ending))
                    || folder.is_some_and(|folder| is_mentioned(&format!("{folder}/")))
            };
            let is_named = || ["'", "\""].iter().any(|quote| is_mentioned(&format!("{name}{quote}")));
            *was_cut || is_named() || !was_read && may_be_pillar()
        });
        Ok(Vec::from_iter(BTreeSet::from_iter(changed.into_iter().map(|(_, place, ..)| place))))
    }
}
