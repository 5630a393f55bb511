//! A directory takes `OMAR` and `ｏｍａｒ` for `omar`. Such a name must not slip past what is set for `omar`.

use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use super::backends::LoginError;
use crate::config::Config;
use crate::config::external_auth::{Backend, Method};
use crate::model::glob;
use crate::model::text::shorten;

/// Names or patterns in one option. A user whom none matches is treated otherwise, and perhaps better.
struct Rule<'c> {
    patterns: Vec<&'c str>,
    matches: fn(&str, &str) -> bool,
}

/// The name whose password to check and whose rights to give: `typed`, unless the configuration spells it otherwise.
pub fn as_configured(config: &Config, backend: &Backend, typed: &str) -> Result<String, LoginError> {
    if matches!(backend.method, Method::File(..) | Method::SharedSecret(_)) {
        return Ok(typed.to_owned());
    }
    let holders = backend.holders.iter().map(|(holder, _)| holder.as_str()).filter(|holder| !holder.ends_with('%'));
    let blacklisted = config.publisher_acl.blacklisted_users.iter().map(String::as_str);
    let mut rules = vec![Rule::new(holders, glob::matches), Rule::new(blacklisted, glob::matches_glob_or_regex)];
    rules.extend(config.api.endpoints.iter().map(|endpoint| Rule::new(endpoint.users_in_acl(), str::eq)));

    let plain = folded(typed);
    let written = rules.iter().flat_map(|rule| &rule.patterns).copied().filter(|name| folded(name) == plain);
    let evaded = |name: &str| rules.iter().find_map(|rule| rule.evaded_by(name, &plain));
    match [typed].into_iter().chain(written).chain([plain.as_str()]).find(|name| evaded(name).is_none()) {
        Some(name) => Ok(name.to_owned()),
        None => {
            let pattern = shorten(evaded(typed).unwrap_or_default());
            Err(LoginError::Wrong(format!(
                "the name must be spelled so that it matches '{pattern}' in the configuration"
            )))
        }
    }
}

/// Without what some directory ignores: case, accents, width, invisible characters and repeated spaces.
pub fn folded(name: &str) -> String {
    let is_visible = |c: &char| !is_combining_mark(*c) && (c.is_ascii() || c.is_alphanumeric() || c.is_whitespace());
    // By way of capitals, so that `ß` is `ss`.
    let letters = name.nfkd().filter(is_visible).flat_map(char::to_uppercase).flat_map(char::to_lowercase);
    letters.collect::<String>().split_whitespace().collect::<Vec<_>>().join(" ")
}

impl<'c> Rule<'c> {
    fn new(patterns: impl Iterator<Item = &'c str>, matches: fn(&str, &str) -> bool) -> Self {
        Rule { patterns: patterns.filter(|pattern| *pattern != "*").collect(), matches }
    }

    /// A pattern that matches the name but for its spelling, if none matches it as it is.
    fn evaded_by(&self, name: &str, plain: &str) -> Option<&'c str> {
        let is_near = |pattern: &&str| (self.matches)(pattern, plain) || (self.matches)(&folded(pattern), plain);
        let is_matched = self.patterns.iter().any(|pattern| (self.matches)(pattern, name));
        self.patterns.iter().copied().find(is_near).filter(|_| !is_matched)
    }
}
