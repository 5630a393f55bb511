//! `ext_pillar: nodegroups`: the groups that the minion is in.
//!
//! In Salt 3007: `salt.pillar.nodegroups.ext_pillar`.

use super::Sources;
use crate::model::Dict;
use crate::model::lookup::Pattern;
use crate::model::target::{self, Kind};
use crate::render::{Failure, RenderContext};
use crate::targeting;
use crate::targeting::Target;

impl<'a> Sources<'_, '_, 'a> {
    pub(super) fn nodegroups(&self, pillar_name: &'a str, names: &'a [String]) -> Result<&'a Dict<'a>, Failure> {
        let mut own = Vec::new();
        for name in names {
            own.extend(self.is_in_nodegroup(name)?.then_some(name.as_str()));
        }
        Ok(self.run.arena.dict([(pillar_name, self.run.arena.list(own))]))
    }

    /// As the master judges it: by the accepted key, and the grains that were cached before this request.
    pub(super) fn is_in_nodegroup(&self, name: &str) -> Result<bool, Failure> {
        let Some(words) = self.run.config.nodegroups.get(name) else { return Ok(false) };
        // Salt reads the definition as a compound target here, so a bare list of ids is malformed.
        let target = match words.iter().any(|word| word.contains(' ')) {
            true => Target { kind: Kind::Nodegroup, text: name, delimiter: ":" },
            false => Target { kind: Kind::Compound(Pattern::Glob), text: &words.join(" "), delimiter: ":" },
        };
        self.run.evaluator.selector.includes(&self.run.request.id, target).or_else(|error| {
            let failure = self.in_configuration("nodegroups", format!("the nodegroup '{name}': {error}"));
            if !matches!(error, targeting::Error::Target(target::Error::Malformed(_))) {
                return Err(failure);
            }
            self.run.caution(failure);
            Ok(false)
        })
    }
}
