//! Target expressions: whether one minion is meant.
//!
//! In Salt 3007: `salt.matchers.compound_match.match`, `salt.utils.minions.nodegroup_comp`.

use std::collections::BTreeMap;

use super::lookup::Pattern;
use super::pack::Pack;
use super::regex::Regex;
use super::text::{shorten, suggestion};
use super::{Packed, Value, budget, glob, net};

const OPERATORS: [&str; 5] = ["and", "or", "not", "(", ")"];

/// Salt's `tgt_type`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Glob,
    Pcre,
    List,
    Grain(Pattern),
    Pillar(Pattern),
    Subnet,
    Nodegroup,
    /// With the way its `I@` words compare; if exactly, so do its `J@` words.
    Compound(Pattern),
}

const KINDS: [(&str, Kind); 12] = [
    ("glob", Kind::Glob),
    ("pcre", Kind::Pcre),
    ("list", Kind::List),
    ("grain", Kind::Grain(Pattern::Glob)),
    ("grain_pcre", Kind::Grain(Pattern::Regex)),
    ("pillar", Kind::Pillar(Pattern::Glob)),
    ("pillar_pcre", Kind::Pillar(Pattern::Regex)),
    ("pillar_exact", Kind::Pillar(Pattern::Exact)),
    ("ipcidr", Kind::Subnet),
    ("nodegroup", Kind::Nodegroup),
    ("compound", Kind::Compound(Pattern::Glob)),
    ("compound_pillar_exact", Kind::Compound(Pattern::Exact)),
];

/// Why a target cannot be matched.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// Salt logs these and matches nothing, and working trees depend on that.
    #[error("the target is malformed: {0}")]
    Malformed(String),
    #[error("{0}")]
    Invalid(String),
}

/// Each nodegroup's words.
pub type Nodegroups = BTreeMap<String, Vec<String>>;

/// A target that minions read as the master does. They do not know the master's nodegroups, so those are written out.
/// A job can be published to nothing else.
#[derive(Clone)]
pub struct Expanded {
    kind: Kind,
    expression: String,
    /// For a list that was given as one. Its ids may hold commas.
    ids: Option<Vec<String>>,
}

/// One minion, as a target sees it.
#[derive(Clone, Copy)]
pub struct Subject<'s, 'a> {
    pub id: &'s str,
    pub grains: Value<'a>,
    pub pillar: Value<'a>,
    pub nodegroups: &'s Nodegroups,
}

impl Kind {
    pub fn named(name: &str) -> Result<Kind, Error> {
        let known = KINDS.iter().find(|(known, _)| *known == name).map(|&(_, kind)| kind);
        known.ok_or_else(|| {
            Error::Invalid(format!(
                "there is no matcher '{}'{}",
                shorten(name),
                suggestion(name, KINDS.map(|kind| kind.0))
            ))
        })
    }

    /// It needs nothing of a minion but its id.
    pub fn is_by_id(self) -> bool {
        matches!(self, Kind::Glob | Kind::Pcre | Kind::List)
    }
}

impl Expanded {
    /// From a request's `tgt_type` and `tgt`.
    pub fn read(type_name: &str, target: Packed<'_>, nodegroups: &Nodegroups) -> Result<Self, Error> {
        let kind = Kind::named(type_name)?;
        if let Some(text) = target.str() {
            return Expanded::new(kind, text, nodegroups);
        }
        let words: Option<Vec<_>> = target.items().map(|word| word.str().map(String::from)).collect();
        match (kind, words.filter(|_| target.is_array())) {
            (Kind::List, Some(ids)) => Ok(Expanded::list(ids)),
            (Kind::Compound(_) | Kind::Nodegroup, Some(words)) => Expanded::new(kind, &words.join(" "), nodegroups),
            _ => Err(Error::Invalid("'tgt' must be text, or with the tgt_type 'list' a list of ids".into())),
        }
    }

    pub fn new(kind: Kind, text: &str, nodegroups: &Nodegroups) -> Result<Self, Error> {
        let group = |name: &str| match nodegroups.contains_key(name) {
            true => Ok(expand(nodegroups, name, &mut Vec::new()).join(" ")),
            false => Err(Error::Malformed(format!("there is no nodegroup '{}'", shorten(name)))),
        };
        let (kind, expression) = match kind {
            Kind::Nodegroup => (Kind::Compound(Pattern::Glob), group(text)?),
            Kind::Compound(_) => {
                let words = text.split_whitespace().map(|word| word.strip_prefix("N@").map_or(Ok(word.into()), group));
                (kind, words.collect::<Result<Vec<_>, _>>()?.join(" "))
            }
            Kind::Subnet if net::network(text).is_none() => {
                return Err(Error::Malformed("it is not an address or a subnet".into()));
            }
            _ => (kind, text.to_owned()),
        };
        Ok(Expanded { kind, expression, ids: None })
    }

    pub fn list(ids: Vec<String>) -> Self {
        Expanded { kind: Kind::List, expression: ids.join(","), ids: Some(ids) }
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Salt's `tgt_type`.
    pub fn type_name(&self) -> &'static str {
        KINDS.iter().find(|(_, kind)| *kind == self.kind).map_or("glob", |(name, _)| name)
    }

    pub fn expression(&self) -> &str {
        &self.expression
    }

    /// The ids that it asks for by name, in order. Like Salt's `CkMinions._check_compound_minions`, this leaves out
    /// an `L@` that directly follows `not`.
    pub fn listed(&self) -> Vec<&str> {
        match (&self.ids, self.kind) {
            (Some(ids), _) => ids.iter().map(String::as_str).collect(),
            (None, Kind::List) => self.expression.split(',').collect(),
            (None, Kind::Compound(_)) => {
                let words = self.expression.split_whitespace();
                let wanted = [""].into_iter().chain(words.clone()).zip(words).filter(|(before, _)| *before != "not");
                wanted.filter_map(|(_, word)| word.strip_prefix("L@")).flat_map(|ids| ids.split(',')).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// As Salt's `tgt`.
impl Pack for Expanded {
    fn pack(&self, out: &mut Vec<u8>) {
        match &self.ids {
            Some(ids) => ids.pack(out),
            None => self.expression.pack(out),
        }
    }
}

impl Subject<'_, '_> {
    pub fn matches(&self, kind: Kind, target: &str, delimiter: &str) -> Result<bool, Error> {
        budget::scan(target.len());
        match kind {
            Kind::Glob => Ok(glob::matches(target, self.id)),
            Kind::Pcre => Regex::matches_start(target, self.id).map_err(Error::Invalid),
            Kind::List => Ok(target == self.id || target.split(',').any(|id| id == self.id)),
            Kind::Grain(pattern) => Ok(pattern.finds(self.grains, target, delimiter)),
            Kind::Pillar(pattern) => Ok(pattern.finds(self.pillar, target, delimiter)),
            Kind::Subnet => Ok(self.in_subnet(target)),
            Kind::Nodegroup if !self.nodegroups.contains_key(target) => {
                Err(Error::Malformed(format!("there is no nodegroup '{}'", shorten(target))))
            }
            Kind::Nodegroup => self.compound(expand(self.nodegroups, target, &mut Vec::new()), Pattern::Glob),
            Kind::Compound(pattern) => {
                let words = target.split_whitespace().flat_map(|word| match word.strip_prefix("N@") {
                    Some(name) => expand(self.nodegroups, name, &mut Vec::new()),
                    None => vec![word.to_owned()],
                });
                self.compound(words.collect(), pattern)
            }
        }
    }

    fn in_subnet(&self, target: &str) -> bool {
        let Some(subnet) = net::network(target) else { return false };
        let own = self.grains.field(if subnet.addr().is_ipv4() { "ipv4" } else { "ipv6" });
        let own = own.map(|own| own.as_items().unwrap_or_else(|| vec![own])).unwrap_or_default();
        own.iter().filter_map(|address| net::address(address.as_str()?)).any(|address| subnet.contains(&address))
    }

    fn compound(&self, words: Vec<String>, pillar_pattern: Pattern) -> Result<bool, Error> {
        let mut expression = Expression { subject: self, words: &words, pillar_pattern };
        let outcome = expression.any_of()?;
        match expression.words.first() {
            None => Ok(outcome),
            Some(word) => Err(Error::Malformed(format!("expected 'and' or 'or' before '{}'", shorten(word)))),
        }
    }
}

/// A nodegroup's words. Salt brackets them only where groups nest, which shows in precedence.
fn expand<'n>(nodegroups: &'n Nodegroups, name: &'n str, outer: &mut Vec<&'n str>) -> Vec<String> {
    let _level = budget::descend();
    let Some(words) = nodegroups.get(name).filter(|_| !outer.contains(&name)) else { return Vec::new() };
    let is_plain_name = |word: &String| {
        let prefixed = matches!(word.as_bytes(), [b'A'..=b'Z', b'@', ..]);
        !prefixed && !word.contains('*') && !OPERATORS.contains(&word.as_str())
    };
    if words.iter().all(is_plain_name) {
        let is_regex = words.iter().any(|word| word.contains(['(', '[', '{', '\\', '?', '}', ']', ')']));
        return vec![format!("{}@{}", if is_regex { 'E' } else { 'L' }, words.join(","))];
    }
    if outer.is_empty() && !words.iter().any(|word| word.starts_with("N@")) {
        return words.clone();
    }
    outer.push(name);
    let mut expanded = vec!["(".to_owned()];
    for word in words {
        match word.strip_prefix("N@") {
            Some(inner) => expanded.extend(expand(nodegroups, inner, outer)),
            None => expanded.push(word.clone()),
        }
    }
    outer.pop();
    expanded.push(")".into());
    if expanded.len() == 2 { Vec::new() } else { expanded }
}

struct Expression<'e, 'a> {
    subject: &'e Subject<'e, 'a>,
    words: &'e [String],
    pillar_pattern: Pattern,
}

/// Every word is evaluated, so that a bad one is noticed whichever minion asks.
impl Expression<'_, '_> {
    fn at(&self, word: &str) -> bool {
        self.words.first().is_some_and(|first| first == word)
    }

    fn eat(&mut self, word: &str) -> bool {
        self.at(word) && self.words.split_off_first().is_some()
    }

    fn any_of(&mut self) -> Result<bool, Error> {
        let mut outcome = self.all_of()?;
        while self.eat("or") {
            outcome |= self.all_of()?;
        }
        Ok(outcome)
    }

    fn all_of(&mut self) -> Result<bool, Error> {
        let mut outcome = self.term()?;
        // `a not b` means `a and not b`.
        while self.eat("and") || self.at("not") {
            outcome &= self.term()?;
        }
        Ok(outcome)
    }

    fn term(&mut self) -> Result<bool, Error> {
        let _level = budget::descend();
        let malformed = |problem: &str| Err(Error::Malformed(problem.into()));
        match self.words.split_off_first().map(String::as_str) {
            None => malformed("it ends where a target is expected"),
            Some("not") if self.at("not") => malformed("'not' follows 'not'"),
            Some("not") => Ok(!self.term()?),
            // What is left of `( N@unknown )`; Python takes the empty brackets for false.
            Some("(") if self.eat(")") => Ok(false),
            Some("(") => {
                let outcome = self.any_of()?;
                if self.eat(")") {
                    Ok(outcome)
                } else {
                    malformed("a '(' is not closed; brackets need spaces around them")
                }
            }
            Some(word) if OPERATORS.contains(&word) => {
                malformed(&format!("'{word}' stands where a target is expected"))
            }
            Some(word) => {
                let (kind, target, delimiter) = read_word(word, self.pillar_pattern)?;
                self.subject.matches(kind, target, delimiter)
            }
        }
    }
}

/// Finds a part of a target that no minion can match. Salt takes such a part for false, and says nothing.
pub fn review(kind: Kind, target: &str, delimiter: &str, nodegroups: &Nodegroups) -> Result<(), Error> {
    let invalid =
        |problem: String| Err(Error::Invalid(format!("no minion can match '{}': {problem}", shorten(target))));
    match kind {
        Kind::Compound(pattern) => target.split_whitespace().try_for_each(|word| match word.strip_prefix("N@") {
            Some(name) => review(Kind::Nodegroup, name, delimiter, nodegroups),
            None => {
                read_word(word, pattern).and_then(|(kind, text, delimiter)| review(kind, text, delimiter, nodegroups))
            }
        }),
        Kind::Nodegroup if !nodegroups.contains_key(target) => Err(Error::Invalid(format!(
            "there is no nodegroup '{}'{}",
            shorten(target),
            suggestion(target, nodegroups.keys())
        ))),
        Kind::Subnet if net::network(target).is_none() => invalid("it is not an address or a subnet".into()),
        Kind::Grain(_) | Kind::Pillar(_) if !target.contains(delimiter) => {
            invalid(format!("it needs a '{delimiter}' between the key and the value"))
        }
        Kind::Grain(Pattern::Regex) | Kind::Pillar(Pattern::Regex) => {
            let patterns = target.match_indices(delimiter).map(|(at, _)| target[at + delimiter.len()..].to_lowercase());
            let faults: Option<Vec<_>> = patterns.map(|pattern| Regex::matches_start(&pattern, "").err()).collect();
            faults.and_then(|faults| faults.into_iter().next()).map_or(Ok(()), invalid)
        }
        _ => Ok(()),
    }
}

/// The kind, the target and the delimiter of one word of a compound target.
fn read_word(word: &str, pillar_pattern: Pattern) -> Result<(Kind, &str, &str), Error> {
    let kind = match word.as_bytes() {
        [b'G', ..] => Kind::Grain(Pattern::Glob),
        [b'P', ..] => Kind::Grain(Pattern::Regex),
        [b'I', ..] => Kind::Pillar(pillar_pattern),
        [b'J', ..] if pillar_pattern == Pattern::Exact => Kind::Pillar(Pattern::Exact),
        [b'J', ..] => Kind::Pillar(Pattern::Regex),
        [b'L', b'@', ..] => Kind::List,
        [b'S', b'@', ..] => Kind::Subnet,
        [b'E', b'@', ..] => Kind::Pcre,
        [b'R', b'@', _, ..] => return Err(Error::Invalid("range targets (R@) are not supported".into())),
        _ => return Ok((Kind::Glob, word, ":")),
    };
    let rest = &word[1..];
    let (delimiter, after) = rest.split_at(rest.ceil_char_boundary(1));
    let takes_delimiter = matches!(kind, Kind::Grain(_) | Kind::Pillar(_));
    Ok(match after.strip_prefix('@') {
        Some(target) if takes_delimiter && !target.is_empty() => (kind, target, delimiter),
        _ if delimiter == "@" && !after.is_empty() => (kind, after, ":"),
        _ => (Kind::Glob, word, ":"),
    })
}
