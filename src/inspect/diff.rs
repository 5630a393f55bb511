//! What a commit or a working copy would change in each minion's pillar.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::changes::{Changes, Found, Group};
use super::check::Finding;
use super::{Inspector, Progress, Proposal, Shared, Sharing};
use crate::model::{MinionId, RelPath};
use crate::sls::RenderOptions;
use crate::sls::swap::{Replaced, Replacement, Swap};
use crate::source::Snapshot;
use crate::store::pillar_errors::{Place, Report};

const PILLAR_ENDINGS: [&str; 5] = [".sls", ".jinja", ".j2", ".yaml", ".yml"];

/// The result of `master pillar diff`.
pub struct Diff {
    /// The old side and the new.
    pub names: [String; 2],
    pub compared: usize,
    /// Of those, the minions with a part that needs the master on both sides. The warnings name it.
    pub in_part: usize,
    pub groups: Vec<Group>,
    /// Errors of the new side. Their minions have no changes listed, since a failed pillar is partial.
    pub errors: Shared,
    /// Warnings that the old side does not have.
    pub warnings: Shared,
    /// Minions whose grains are not known, with the reason where it is a fault.
    pub skipped: Vec<(MinionId, Option<String>)>,
}

impl Inspector {
    /// The old side is `base`, a revision of the proposal's repository, or else what is served.
    pub fn diff(&self, proposal: Proposal<'_>, base: Option<&str>, progress: Progress<'_>) -> Result<Diff, String> {
        let mut views = self.served_views();
        let mirrors = &self.evaluator.mirrors;
        // What `check` has left for a first start was never served.
        for (remote, view) in views.iter_mut().filter(|(remote, view)| view.is_err() || mirrors.is_new(remote)) {
            *view = Ok(mirrors.as_ruled(remote, &mirrors.fetch_now(remote)?)?);
        }
        let new = self.swap(proposal, &views)?.ok_or("give a revision, or a working copy with --dir")?;
        let old =
            base.map(|base| self.swap(Proposal { revision: Some(base), ..proposal }, &views)).transpose()?.flatten();
        let names = [old.as_ref().map_or(new.served, |old| old.proposed.clone()), new.proposed];
        // Tracing finds the values that templates derive from secrets.
        let sides = [old.map(|old| old.swap), Some(new.swap)].map(|swap| RenderOptions {
            traced: !self.show_secrets || self.evaluator.config.detached.is_some(),
            show_secrets: self.show_secrets,
            views: views.clone(),
            swap,
            ..RenderOptions::default()
        });
        let changes = Changes::default();
        let errors = Sharing::default();
        let warnings = Sharing::default();
        let in_part = AtomicUsize::new(0);
        let compared_files = Mutex::new(BTreeSet::new());
        let ids = self.known()?;
        let skipped = self.for_each(&ids, progress, |arena, request| {
            let [old, mut new] = sides.each_ref().map(|options| self.evaluator.render(arena, request, options));
            new.warnings.retain(|warning| old.warnings.iter().all(|known| known.cause != warning.cause));
            let is_unknown = |error: &mut Report| {
                error.needs_master()
                    && old.errors.iter().any(|known| (&known.sls, &known.cause) == (&error.sls, &error.cause))
            };
            let unknown = Vec::from_iter(new.errors.extract_if(.., is_unknown));
            let is_partial = !unknown.is_empty();
            if self.evaluator.config.detached.is_some() {
                let places = unknown.iter().flat_map(|error| error.chain.iter().skip(1).chain([&error.place]));
                let cut_short = Vec::from_iter(places.filter_map(|place| place.path.as_ref()));
                let read = new.trace.files.iter().map(|file| &file.spot.path).filter(|path| !cut_short.contains(path));
                compared_files.lock().extend(read.map(PathBuf::from));
            }
            warnings.add(&request.id, [std::mem::take(&mut new.warnings), unknown].concat());
            if !new.errors.is_empty() {
                return errors.add(&request.id, new.errors);
            }
            in_part.fetch_add(is_partial.into(), Ordering::Relaxed);
            if old.packed != new.packed {
                let hiding = [&old, &new].into_iter().filter(|_| !self.show_secrets);
                let mask = |value| hiding.clone().fold(value, |value, side| side.secrets.mask_value(arena, value));
                let found = Found::between(arena, old.pillar(arena), new.pillar(arena));
                // Those sentences may name the place of each side's files.
                for found in found.iter().filter(|found| !is_partial || found.key.first() != Some(&"_errors".into())) {
                    changes.add(&request.id, found, mask, mask);
                }
            }
        })?;
        let (compared, in_part) = (ids.len() - skipped.len(), in_part.into_inner());
        let groups = changes.grouped();
        let mut errors = errors.finish();
        if let ([Some(old), Some(new)], 1..) = (sides.each_ref().map(|side| side.swap.as_ref()), in_part) {
            let compared_files = compared_files.into_inner();
            let unseen =
                self.changed_files(old, new)?.into_iter().filter(|path| !compared_files.contains(Path::new(path)));
            errors.extend(unseen.map(|path| {
                let cause = "it has changed, but no render gets to its end without the master; compare it there";
                let place = Place { path: Some(path), ..Place::default() };
                (Report { place, stage: "diff".into(), ..Finding::new("needs_master", cause).report }, Vec::new())
            }));
        }
        Ok(Diff { names, compared, in_part, groups, errors, warnings: warnings.finish(), skipped })
    }

    /// The pillar files of a working copy that are not as in another, named as a render names them.
    fn changed_files(&self, old: &Swap, new: &Swap) -> Result<Vec<String>, String> {
        let config = &self.evaluator.config;
        let (Replacement::Directory(old), Replacement::Directory(checkout)) = (&old.replacement, &new.replacement)
        else {
            return Ok(Vec::new());
        };
        let folders: BTreeSet<PathBuf> = match &new.replaced {
            Replaced::Remote { url, branch } => {
                let entries = config.pillar.git_entries().filter(|it| (&it.remote.url, &it.branch) == (url, branch));
                entries.map(|entry| entry.root.as_ref().map_or("", RelPath::as_str).into()).collect()
            }
            Replaced::Folders(_) => {
                config.pillar.roots.all().filter_map(|root| Some(new.in_checkout(root)?.1)).collect()
            }
        };
        let mut changed = Vec::new();
        for [old, new] in folders.iter().map(|folder| [old.tree(folder), checkout.tree(folder)]) {
            let read = |tree: &dyn Snapshot, path| tree.read(path, config.limits.pillar_file_bytes).ok();
            let files = new.files()?;
            let is_pillar = |path: &&RelPath| {
                !path.as_str().starts_with('.') && PILLAR_ENDINGS.iter().any(|end| path.as_str().ends_with(end))
            };
            let differing = files.iter().filter(is_pillar).filter(|path| read(&*old, path) != read(&*new, path));
            changed.extend(differing.map(|path| new.location(path.as_str())));
        }
        Ok(changed)
    }
}
