//! Whether a user's grants cover a job: each of its functions, with its arguments, on each of its minions.

use std::collections::BTreeSet;

use super::AccessError;
use super::scope::Narrowed;
use crate::config::Config;
use crate::config::acl::{Condition, Grant, Pattern};
use crate::model::regex::Regex;
use crate::model::target::{Expanded, Kind};
use crate::model::text::shorten;
use crate::model::{Arena, Fields, MinionId, Packed, Value};
use crate::targeting;
use crate::targeting::{Selector, Target};

/// Every client calls it to learn whether a silent minion is still at work.
const FIND_JOB: &str = "saltutil.find_job";
const KEYWORD_MARK: &str = "__kwarg__";
/// Text that a minion may take for a keyword argument.
const SPELLED_KEYWORD: &str = r"[^\d\W][\w.-]*=(?!=)";

/// A call's arguments as the minion will bind them, in Python's spelling.
#[derive(Default)]
pub struct Bound {
    positional: Vec<String>,
    keywords: Vec<(String, String)>,
}

/// Where to send the job, or `None` if it is granted on all minions. `option` holds the grants.
pub fn check(
    (config, selector): (&Config, &Selector),
    option: &'static str,
    user: &str,
    grants: &[&Grant],
    job: &Fields<'_>,
) -> Result<Option<Narrowed>, AccessError> {
    let mut limited = Vec::new();
    for (function, arguments) in calls(job)? {
        let bound = Bound::of(arguments);
        let fitting = grants.iter().filter(|grant| function == FIND_JOB || allows(grant, function, bound.as_ref()));
        let scopes = fitting.map(|grant| grant.target.as_deref()).collect::<Option<Vec<_>>>();
        limited.extend(scopes.map(|scopes| (function, scopes)));
    }
    if limited.is_empty() {
        return Ok(None);
    }
    let target = job.get("tgt").ok_or(AccessError::Field("tgt"))?;
    let target = Expanded::read(job.str("tgt_type").unwrap_or("glob"), target, &config.nodegroups);
    let target = target.map_err(targeting::Error::from)?;
    let delimiter = job.get("kwargs").and_then(|options| options.get("delimiter")?.str());
    let delimiter = delimiter.filter(|given| !given.is_empty()).unwrap_or(":");
    let minions = selector.select(Target { kind: target.kind(), text: target.expression(), delimiter })?;
    let everyone = if config.syndics.is_some() { covered(selector, &["*"])? } else { BTreeSet::new() };
    let mut barred = BTreeSet::new();
    for (function, scopes) in &limited {
        let covered = covered(selector, scopes)?;
        if scopes.is_empty() || !minions.iter().all(|id| covered.contains(id)) {
            return Err(AccessError::NotGranted { option, user: shorten(user), function: shorten(function) });
        }
        barred.extend(everyone.iter().filter(|id| !covered.contains(*id)).cloned());
    }
    let scopes: Vec<_> = limited.into_iter().map(|(_, scopes)| scopes).collect();
    match config.syndics {
        Some(_) => Narrowed::for_syndics(target, delimiter, &scopes, &barred, config).map(Some),
        None => Narrowed::to_list(&minions).map(Some),
    }
}

/// The minions that any of these compound targets means.
pub fn covered(selector: &Selector, scopes: &[&str]) -> Result<BTreeSet<MinionId>, targeting::Error> {
    let mut covered = BTreeSet::new();
    for text in scopes {
        covered.extend(selector.select(Target { kind: Kind::named("compound")?, text, delimiter: ":" })?);
    }
    Ok(covered)
}

/// At least one.
fn calls<'j>(job: &Fields<'j>) -> Result<Vec<(&'j str, Packed<'j>)>, AccessError> {
    let functions = job.get("fun").ok_or(AccessError::Field("fun"))?;
    let arguments = job.get("arg").ok_or(AccessError::Field("arg"))?;
    if let Some(function) = functions.str() {
        return Ok(vec![(function, arguments)]);
    }
    let names = functions.items().map(Packed::str).collect::<Option<Vec<_>>>().filter(|names| !names.is_empty());
    let arguments = arguments.items().chain(std::iter::repeat(Packed::EMPTY_ARRAY));
    Ok(names.ok_or(AccessError::Field("fun"))?.into_iter().zip(arguments).collect())
}

pub fn allows(grant: &Grant, function: &str, arguments: Option<&Bound>) -> bool {
    let is_met = |condition| arguments.is_some_and(|arguments| arguments.meet(condition));
    grant.function.matches(function) && grant.conditions.as_ref().is_none_or(|conditions| conditions.iter().any(is_met))
}

impl Bound {
    /// For a function of the master.
    pub fn with_keywords(arguments: Packed<'_>, keywords: Packed<'_>) -> Option<Bound> {
        let arena = Arena::default();
        let mut bound = Bound::of(arguments)?;
        let spelled = |part: Packed<'_>| part.to_value(&arena).to_string();
        bound.keywords.extend(keywords.entries().map(|(name, value)| (spelled(name), spelled(value))));
        Some(bound)
    }

    /// `None` if only the minion can tell which are keywords.
    fn of(arguments: Packed<'_>) -> Option<Bound> {
        let arena = Arena::default();
        let mut bound = Bound::default();
        for argument in arguments.is_array().then_some(arguments)?.items().map(|argument| argument.to_value(&arena)) {
            match argument {
                Value::Str(text) if Regex::matches_start(SPELLED_KEYWORD, text) != Ok(false) => return None,
                Value::Dict(keywords) => match keywords.field(KEYWORD_MARK) {
                    Some(Value::Bool(true)) => {
                        bound
                            .keywords
                            .extend(keywords.iter().map(|(name, value)| (name.to_string(), value.to_string())));
                    }
                    Some(_) => return None,
                    None => bound.positional.push(argument.to_string()),
                },
                other => bound.positional.push(other.to_string()),
            }
        }
        Some(bound)
    }

    fn meet(&self, condition: &Condition) -> bool {
        let fits =
            |pattern: &Option<Pattern>, value: &str| pattern.as_ref().is_none_or(|pattern| pattern.matches(value));
        let keyword_fits = |(name, pattern): &(String, Option<Pattern>)| {
            let mut given = self.keywords.iter().filter(|(other, _)| other == name).peekable();
            given.peek().is_some() && given.all(|(_, value)| fits(pattern, value))
        };
        self.positional.len() >= condition.positional.len()
            && condition.positional.iter().zip(&self.positional).all(|(pattern, value)| fits(pattern, value))
            && condition.keywords.iter().all(keyword_fits)
    }
}
