//! Which top-level keys of the grains and the pillar a target can look at.

use std::collections::BTreeSet;

use super::Target;
use crate::model::Packed;
use crate::model::pack::map_header;
use crate::model::target::{Kind, Nodegroups};

/// The words of a target that look at grains, and those that look at pillar.
#[derive(Default)]
pub struct Needs<'t> {
    pub grains: Vec<&'t str>,
    pub pillar: Vec<&'t str>,
}

impl<'t> Needs<'t> {
    pub fn of(nodegroups: &'t Nodegroups, target: Target<'t>) -> Self {
        let mut needs = Needs::default();
        let mut groups = BTreeSet::new();
        let group = |name: &str| nodegroups.get(name).into_iter().flatten().map(String::as_str);
        let mut words = Vec::new();
        match target.kind {
            Kind::Glob | Kind::Pcre | Kind::List => {}
            Kind::Grain(_) => needs.grains.push(first_key(target.text, target.delimiter)),
            Kind::Pillar(_) => needs.pillar.push(first_key(target.text, target.delimiter)),
            Kind::Subnet => needs.grains.extend(["ipv4", "ipv6"]),
            Kind::Nodegroup => words.extend(group(target.text)),
            Kind::Compound(_) => words.extend(target.text.split_whitespace()),
        }
        while let Some(word) = words.pop() {
            let Some((prefix, rest)) = word.split_once('@') else { continue };
            match prefix.as_bytes() {
                b"G" | b"P" if !rest.starts_with('@') => needs.grains.push(first_key(rest, ":")),
                b"I" | b"J" if !rest.starts_with('@') => needs.pillar.push(first_key(rest, ":")),
                [b'G' | b'P', ..] => needs.grains.push(rest),
                [b'I' | b'J', ..] => needs.pillar.push(rest),
                b"S" => needs.grains.extend(["ipv4", "ipv6"]),
                b"N" if groups.insert(rest) => words.extend(group(rest)),
                _ => {}
            }
        }
        for words in [&mut needs.grains, &mut needs.pillar] {
            words.sort_unstable();
            words.dedup();
        }
        needs
    }
}

/// All that decides which top-level key an expression reads, so that `roles:web` and `roles:db` share their excerpts.
fn first_key<'t>(expression: &'t str, delimiter: &str) -> &'t str {
    expression.split_once(delimiter).filter(|_| delimiter.len() == 1).map_or(expression, |(key, _)| key)
}

/// A packed map of only the top-level keys that the words could mean, which is a small part of most grains.
pub fn excerpt(packed: Packed<'_>, words: &[&str]) -> Vec<u8> {
    // In `G@@*@x` the delimiter is itself an `@`.
    let is_named =
        |key: &str| words.iter().any(|word| word.trim_start_matches('@').starts_with('*') || word.contains(key));
    let named: Vec<_> = packed.entries().filter(|(key, _)| key.str().is_none_or(is_named)).collect();
    let mut out = Vec::new();
    map_header(&mut out, named.len());
    for part in named.iter().flat_map(|(key, value)| [key, value]) {
        out.extend_from_slice(part.raw());
    }
    out
}
