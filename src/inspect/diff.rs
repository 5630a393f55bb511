//! What a commit or a working copy would change in each minion's pillar.

use std::sync::atomic::{AtomicUsize, Ordering};

use foldhash::HashMap;

use super::changes::{Changes, Found, Group};
use super::check::Finding;
use super::unseen::Coverage;
use super::{Inspector, Progress, Proposal, Shared, Sharing};
use crate::model::{Arena, MinionId, Packed, Value};
use crate::sls::RenderOptions;
use crate::store::pillar_errors::{Place, Report};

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
        self.demand_top_file(&new.swap)?;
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
        let coverage = Coverage::default();
        let ids = self.known()?;
        let skipped = self.for_each(&ids, progress, |arena, request| {
            let [old, mut new] = sides.each_ref().map(|options| self.evaluator.render(arena, request, options));
            if self.evaluator.config.detached.is_some() {
                [&old, &new].into_iter().for_each(|side| coverage.note(side));
            }
            new.warnings.retain(|warning| old.warnings.iter().all(|known| known.cause != warning.cause));
            let is_unknown = |error: &mut Report| {
                error.needs_master()
                    && old.errors.iter().any(|known| (&known.sls, &known.cause) == (&error.sls, &error.cause))
            };
            let unknown = Vec::from_iter(new.errors.extract_if(.., is_unknown));
            let is_partial = !unknown.is_empty();
            warnings.add(&request.id, [std::mem::take(&mut new.warnings), unknown].concat());
            if !new.errors.is_empty() {
                return errors.add(&request.id, new.errors);
            }
            in_part.fetch_add(is_partial.into(), Ordering::Relaxed);
            if old.packed != new.packed {
                let hiding = [&old, &new].into_iter().filter(|_| !self.show_secrets);
                let mask = |value| hiding.clone().fold(value, |value, side| side.secrets.mask_value(arena, value));
                let [before, after] = without_equal_values(arena, [&old.packed, &new.packed]);
                let found = Found::between(arena, before, after);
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
            errors.extend(self.unseen_changes(old, new, coverage)?.into_iter().map(|path| {
                let cause =
                    "it has changed, but a render that may read it cannot end without the master; compare it there";
                let place = Place { path: Some(path), ..Place::default() };
                (Report { place, stage: "diff".into(), ..Finding::new("needs_master", cause).report }, Vec::new())
            }));
        }
        Ok(Diff { names, compared, in_part, groups, errors, warnings: warnings.finish(), skipped })
    }
}

/// Two pillars, with `None` for each value at the top that both have. Most of a large pillar then stays packed.
fn without_equal_values<'a>(arena: &'a Arena, pillars: [&[u8]; 2]) -> [Value<'a>; 2] {
    let [old, new] =
        pillars.map(|packed| Vec::from_iter(Packed::parse(arena.slice(packed)).into_iter().flat_map(Packed::entries)));
    [(&old, &new), (&new, &old)].map(|(own, other)| {
        let other = HashMap::from_iter(other.iter().map(|(key, value)| (key.raw(), value.raw())));
        let entries = own.iter().map(|(key, value)| {
            let is_equal = other.get(key.raw()) == Some(&value.raw());
            (key.to_value(arena), if is_equal { Value::None } else { value.to_value(arena) })
        });
        arena.dict(entries).into()
    })
}
