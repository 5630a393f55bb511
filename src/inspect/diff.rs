//! What a commit or a working copy would change in each minion's pillar.

use super::changes::{Changes, Found, Group};
use super::{Inspector, Progress, Proposal, Shared, Sharing};
use crate::model::MinionId;
use crate::sls::RenderOptions;

/// The result of `master pillar diff`.
pub struct Diff {
    /// What is served, and what stands in for it.
    pub names: [String; 2],
    pub compared: usize,
    pub groups: Vec<Group>,
    /// Errors of the new side. Their minions have no changes listed, since a failed pillar is partial.
    pub errors: Shared,
    /// Warnings that the served side does not have.
    pub warnings: Shared,
    /// Minions whose grains are not known, with the reason where it is a fault.
    pub skipped: Vec<(MinionId, Option<String>)>,
}

impl Inspector {
    pub fn diff(&self, proposal: &Proposal, remote: Option<&str>, progress: Progress<'_>) -> Result<Diff, String> {
        let mut views = self.served_views();
        let mirrors = &self.evaluator.mirrors;
        // What `check` has left for a first start was never served.
        for (remote, view) in views.iter_mut().filter(|(remote, view)| view.is_err() || mirrors.is_new(remote)) {
            *view = Ok(mirrors.fetch_now(remote)?);
        }
        let swap = self.swap(proposal, remote, &views)?;
        // Tracing finds the values that templates derive from secrets.
        let render_options = |swap| RenderOptions {
            traced: !self.show_secrets,
            show_secrets: self.show_secrets,
            views: views.clone(),
            swap,
            ..RenderOptions::default()
        };
        let lenses = [render_options(None), render_options(Some((swap.replaced, swap.replacement)))];
        let changes = Changes::default();
        let errors = Sharing::default();
        let warnings = Sharing::default();
        let ids = self.known()?;
        let skipped = self.for_each(&ids, progress, |arena, request| {
            let [old, mut new] =
                lenses.each_ref().map(|render_options| self.evaluator.render(arena, request, render_options));
            new.warnings.retain(|warning| old.warnings.iter().all(|known| known.cause != warning.cause));
            warnings.add(&request.id, std::mem::take(&mut new.warnings));
            if !new.errors.is_empty() {
                return errors.add(&request.id, new.errors);
            }
            if old.packed != new.packed {
                let hiding = [&old, &new].into_iter().filter(|_| !self.show_secrets);
                let mask = |value| hiding.clone().fold(value, |value, side| side.secrets.mask_value(arena, value));
                for found in Found::between(arena, old.pillar(arena), new.pillar(arena)) {
                    changes.add(&request.id, &found, mask, mask);
                }
            }
        })?;
        let compared = ids.len() - skipped.len();
        let groups = changes.grouped();
        Ok(Diff { names: swap.names, compared, groups, errors: errors.finish(), warnings: warnings.finish(), skipped })
    }
}
