//! The changes between two pillars, gathered over many minions.

use std::collections::BTreeMap;

use foldhash::HashMap;
use openssl::sha::Sha256;
use parking_lot::Mutex;

use crate::model::pack::Pack;
use crate::model::{Arena, MinionId, Value};

/// Changes that all happen to the same minions.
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
pub(super) struct Found<'a> {
    pub key: Vec<Value<'a>>,
    pub sides: [Option<Value<'a>>; 2],
    pub reordered: bool,
}

/// A change's key, and a digest of its true values.
type Identity = (Vec<String>, [u8; 32]);

/// Each distinct change so far, with the minions that have it.
#[derive(Default)]
pub(super) struct Changes(Mutex<BTreeMap<Identity, (Change, Vec<MinionId>)>>);

impl Changes {
    /// `mask` is for the key and the new value, and `mask_old` for the old value.
    pub fn add<'a>(
        &self,
        id: &MinionId,
        found: &Found<'a>,
        mask: impl Fn(Value<'a>) -> Value<'a>,
        mask_old: impl Fn(Value<'a>) -> Value<'a>,
    ) {
        let change = Change {
            key: found.key.iter().map(|&part| mask(part).to_string()).collect(),
            before: found.sides[0].map(|value| mask_old(value).packed()),
            after: found.sides[1].map(|value| mask(value).packed()),
            reordered: found.reordered,
        };
        let identity = (change.key.clone(), found.digest());
        self.0.lock().entry(identity).or_insert((change, Vec::new())).1.push(id.clone());
    }

    /// Each change is in the one group that has exactly its minions. The largest group is first.
    pub fn grouped(self) -> Vec<Group> {
        let mut by_minions: HashMap<Vec<MinionId>, Vec<Change>> = HashMap::default();
        for (change, mut minions) in self.0.into_inner().into_values() {
            minions.sort();
            by_minions.entry(minions).or_default().push(change);
        }
        let mut groups: Vec<_> = by_minions.into_iter().map(|(minions, changes)| Group { minions, changes }).collect();
        groups.sort_by(|a, b| (b.minions.len(), &a.minions).cmp(&(a.minions.len(), &b.minions)));
        groups
    }
}

impl<'a> Found<'a> {
    pub fn between(arena: &'a Arena, old: Value<'a>, new: Value<'a>) -> Vec<Self> {
        let mut found = Vec::new();
        compare(arena, &mut Vec::new(), old, new, &mut found);
        found
    }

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
