//! Which of a remote's refs are fetched, and under which names they are served.

use super::reader::Reader;

const DEFAULT: [&str; 2] = ["+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*"];
/// Where Salt looks for each kind of ref.
pub const BRANCHES: &str = "refs/remotes/origin/";
pub const TAGS: &str = "refs/tags/";

/// Pairs of a source and a target. Either both have one `*`, or neither has.
#[derive(Clone, Debug, PartialEq)]
pub struct Refspecs(Vec<(String, String)>);

impl Refspecs {
    pub(super) fn read(reader: &Reader<'_, '_>, name: &str) -> Self {
        let texts = match reader.value(name).as_str() {
            Some(text) => text.split(',').map(|text| text.trim().to_owned()).collect(),
            None => reader.texts(name),
        };
        let pairs: Option<Vec<_>> = texts.iter().map(|text| parse(text)).collect();
        let Some(mut pairs) = pairs.filter(|pairs| !pairs.is_empty()) else {
            return reader.expected(name, &format!("a list of refspecs such as '{}'", DEFAULT[0]));
        };
        for (_, target) in pairs.extract_if(.., |(_, to)| !to.starts_with(BRANCHES) && !to.starts_with(TAGS)) {
            reader.warn(name, format!("has the target '{target}'; only {BRANCHES} and {TAGS} are served"));
        }
        Refspecs(pairs)
    }

    pub fn texts(&self) -> Vec<String> {
        self.0.iter().map(|(source, target)| format!("+{source}:{target}")).collect()
    }

    /// The local names of the remote's ref.
    pub fn targets<'s>(&'s self, name: &'s str) -> impl Iterator<Item = String> + 's {
        self.0.iter().filter_map(move |(source, target)| match source.split_once('*') {
            Some((start, end)) => Some(target.replace('*', name.strip_prefix(start)?.strip_suffix(end)?)),
            None => (source == name).then(|| target.clone()),
        })
    }
}

impl Default for Refspecs {
    fn default() -> Self {
        Refspecs(DEFAULT.into_iter().filter_map(parse).collect())
    }
}

fn parse(text: &str) -> Option<(String, String)> {
    let (source, target) = text.strip_prefix('+').unwrap_or(text).split_once(':')?;
    let stars = [source, target].map(|side| side.matches('*').count());
    let is_name = |side: &str| !side.is_empty() && !side.contains(|c: char| c.is_control() || " :^~?[\\".contains(c));
    let folder = if source.starts_with("refs/") { "" } else { "refs/heads/" };
    (is_name(source) && is_name(target) && matches!(stars, [0, 0] | [1, 1]))
        .then(|| (format!("{folder}{source}"), target.to_owned()))
}
