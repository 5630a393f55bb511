//! What a commit or a working copy would change in each minion's pillar.

use std::collections::BTreeMap;

use foldhash::HashMap;
use openssl::sha::Sha256;
use parking_lot::Mutex;

use super::{Inspector, Progress, Proposal, Shared, Sharing};
use crate::model::pack::Pack;
use crate::model::{Arena, MinionId, Value};
use crate::services::pillar::{Lens, Rendered};

pub struct Diff {
    /// What is served, and what stands in for it.
    pub names: [String; 2],
    pub compared: usize,
    /// Each change is in the one group that has exactly its minions. The largest group is first.
    pub groups: Vec<Group>,
    /// Errors of the new side. Their minions have no changes listed, since a failed pillar is partial.
    pub errors: Shared,
    /// Warnings that the served side does not have.
    pub warnings: Shared,
    /// Minions whose grains are not known, with the reason where it is a fault.
    pub skipped: Vec<(MinionId, Option<String>)>,
}

pub struct Group {
    pub minions: Vec<MinionId>,
    pub changes: Vec<Change>,
}

/// The values are packed, and masked unless secrets are shown.
pub struct Change {
    pub key: Vec<String>,
    pub before: Option<Vec<u8>>,
    pub after: Option<Vec<u8>>,
    /// The values are a mapping's keys, whose order has changed.
    pub reordered: bool,
}

/// A change as it was found.
struct Found<'a> {
    key: Vec<Value<'a>>,
    sides: [Option<Value<'a>>; 2],
    reordered: bool,
}

type Changes = BTreeMap<(Vec<String>, [u8; 32]), (Change, Vec<MinionId>)>;

impl Inspector {
    pub fn diff(&self, proposal: &Proposal, remote: Option<&str>, progress: Progress<'_>) -> Result<Diff, String> {
        let mut views = self.served_views();
        for (remote, view) in views.iter_mut().filter(|(_, view)| view.is_err()) {
            *view = Ok(self.pillars.mirrors.fetch_now(remote)?);
        }
        let swap = self.swap(proposal, remote, &views)?;
        // Tracing finds the values that templates derive from secrets.
        let lens =
            |swap| Lens { traced: !self.show_secrets, show_secrets: self.show_secrets, views: views.clone(), swap };
        let lenses = [lens(None), lens(Some((swap.replaced, swap.replacement)))];
        let (changes, errors, warnings) = (Mutex::new(Changes::new()), Sharing::default(), Sharing::default());
        let ids = self.known()?;
        let skipped = self.for_each(&ids, progress, |arena, request| {
            let [old, mut new] = lenses.each_ref().map(|lens| self.pillars.render(arena, request, lens));
            new.warnings.retain(|warning| old.warnings.iter().all(|known| known.cause != warning.cause));
            warnings.add(&request.id, std::mem::take(&mut new.warnings));
            if !new.errors.is_empty() {
                return errors.add(&request.id, new.errors);
            }
            let mut found = Vec::new();
            if old.packed != new.packed {
                compare(arena, &mut Vec::new(), old.pillar(arena), new.pillar(arena), &mut found);
            }
            for found in found {
                let change = self.shown(arena, &found, [&old, &new]);
                changes
                    .lock()
                    .entry((change.key.clone(), found.digest()))
                    .or_insert((change, Vec::new()))
                    .1
                    .push(request.id.clone());
            }
        })?;
        let (compared, groups) = (ids.len() - skipped.len(), grouped(changes.into_inner()));
        Ok(Diff { names: swap.names, compared, groups, errors: errors.finish(), warnings: warnings.finish(), skipped })
    }

    fn shown<'a>(&self, arena: &'a Arena, found: &Found<'a>, renders: [&Rendered<'_>; 2]) -> Change {
        let hiding = renders.iter().filter(|_| !self.show_secrets);
        let mask = |value| hiding.clone().fold(value, |value, rendered| rendered.secrets.mask_value(arena, value));
        let [before, after] = found.sides.map(|side| side.map(|value| mask(value).packed()));
        Change {
            key: found.key.iter().map(|&part| mask(part).to_string()).collect(),
            before,
            after,
            reordered: found.reordered,
        }
    }
}

impl Found<'_> {
    /// Of the true values, so that two different secrets do not pass for one change.
    fn digest(&self) -> [u8; 32] {
        let mut digest = Sha256::new();
        digest.update(&self.key[..].packed());
        for side in self.sides {
            digest.update(&[u8::from(side.is_some()), u8::from(self.reordered)]);
            digest.update(&side.packed());
        }
        digest.finish()
    }
}

fn compare<'a>(arena: &'a Arena, key: &mut Vec<Value<'a>>, old: Value<'a>, new: Value<'a>, found: &mut Vec<Found<'a>>) {
    let (Value::Dict(old), Value::Dict(new)) = (old, new) else {
        // As bytes, since Python takes 1, 1.0 and true for equal and a minion does not.
        if old.packed() != new.packed() {
            found.push(Found { key: key.clone(), sides: [Some(old), Some(new)], reordered: false });
        }
        return;
    };
    // States loop over mappings, so order can matter as much as content.
    let orders =
        [(old, new), (new, old)].map(|(one, other)| arena.list(one.keys().filter(|&name| other.contains(name))));
    if orders[0] != orders[1] {
        found.push(Found { key: key.clone(), sides: orders.map(Some), reordered: true });
    }
    for name in old.keys().chain(new.keys().filter(|&name| !old.contains(name))) {
        key.push(name);
        match [old.get(name), new.get(name)] {
            [Some(old), Some(new)] => compare(arena, key, old, new, found),
            sides => found.push(Found { key: key.clone(), sides, reordered: false }),
        }
        key.pop();
    }
}

fn grouped(changes: Changes) -> Vec<Group> {
    let mut by_minions: HashMap<Vec<MinionId>, Vec<Change>> = HashMap::default();
    for (change, mut minions) in changes.into_values() {
        minions.sort();
        by_minions.entry(minions).or_default().push(change);
    }
    let mut groups: Vec<_> = by_minions.into_iter().map(|(minions, changes)| Group { minions, changes }).collect();
    groups.sort_by(|a, b| (b.minions.len(), &a.minions).cmp(&(a.minions.len(), &b.minions)));
    groups
}
