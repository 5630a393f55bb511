//! Where a job may go, for a user whose rights cover only some minions.
//!
//! Minions match targets themselves, by grains that may be newer than ours. So a single master sends such a job to the
//! list of the minions that it has checked. A master of masters cannot see the minions below its syndics. It sends the
//! target on, less its own minions that the user may not reach, and an `auth_list` that the lower masters enforce.

use std::collections::BTreeSet;

use super::AccessError;
use crate::config::Config;
use crate::model::MinionId;
use crate::model::lookup::Pattern;
use crate::model::pack::Map;
use crate::model::target::{Expanded, Kind, Nodegroups};
use crate::store::syndics::SyndicMarks;

/// What takes the place of a job's target.
pub struct Narrowed {
    pub target: Expanded,
    /// A compound target for all that the user may reach, if there may be syndics.
    scope: Option<String>,
}

impl Narrowed {
    pub fn to_list(minions: &[MinionId]) -> Result<Self, AccessError> {
        if minions.is_empty() {
            return Err(AccessError::NoMinions);
        }
        Ok(Narrowed { target: Expanded::list(minions.iter().map(MinionId::to_string).collect()), scope: None })
    }

    /// `scopes` has, for each of the job's functions, the targets that it is granted on. `barred` are our own minions
    /// that those do not cover.
    pub fn for_syndics(
        target: Expanded,
        delimiter: &str,
        scopes: &[Vec<&str>],
        barred: &BTreeSet<MinionId>,
        config: &Config,
    ) -> Result<Self, AccessError> {
        let nodegroups = &config.nodegroups;
        let any_of = |targets: &Vec<&str>| format!("( ( {} ) )", targets.join(" ) or ( "));
        let scope = scopes.iter().map(any_of).collect::<Vec<_>>().join(" and ");
        let scope = compound(&scope, nodegroups)?.expression().to_owned();
        if barred.is_empty() || target.kind().is_by_id() {
            return Ok(Narrowed { target, scope: Some(scope) });
        }
        let syndics = barred.iter().filter(|id| SyndicMarks::new(config).standing(id).is_some());
        let syndics = Vec::from_iter(syndics.map(MinionId::as_str)).join(",");
        let barred = Vec::from_iter(barred.iter().map(MinionId::as_str));
        let is_one_word = |id: &&str| !id.contains(|c: char| c == ',' || c.is_whitespace());
        let words = as_compound(&target).filter(|_| delimiter == ":" && barred.iter().all(is_one_word));
        let words = words.ok_or(AccessError::Unscopable)?;
        let mut narrowed = format!("( {words} ) and not L@{}", barred.join(","));
        // A minion below may have its syndic's id. What is cached here is not its data, so it matches the rights itself.
        if !syndics.is_empty() {
            narrowed = format!("( {narrowed} ) or ( L@{syndics} and ( {words} ) and {scope} )");
        }
        Ok(Narrowed { target: compound(&narrowed, nodegroups)?, scope: Some(scope) })
    }

    /// The functions and their arguments have been checked here, so it limits only the minions.
    pub fn auth_list(&self) -> Option<[Map; 1]> {
        Some([Map::new().with(self.scope.as_ref()?, &[".*"][..])])
    }
}

fn compound(text: &str, nodegroups: &Nodegroups) -> Result<Expanded, AccessError> {
    Expanded::new(Kind::Compound(Pattern::Glob), text, nodegroups)
        .map_err(|error| AccessError::Target(error.to_string()))
}

fn as_compound(target: &Expanded) -> Option<String> {
    let letter = match target.kind() {
        Kind::Compound(Pattern::Glob) => return Some(target.expression().to_owned()),
        Kind::Grain(Pattern::Glob) => 'G',
        Kind::Grain(Pattern::Regex) => 'P',
        Kind::Pillar(Pattern::Glob) => 'I',
        Kind::Pillar(Pattern::Regex) => 'J',
        Kind::Subnet => 'S',
        _ => return None,
    };
    (!target.expression().contains(char::is_whitespace)).then(|| format!("{letter}@{}", target.expression()))
}
