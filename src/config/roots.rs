//! `file_roots` and `pillar_roots`, and which files in them are ignored.

use std::path::PathBuf;

use super::files::expand_glob;
use super::reader::{Reader, as_texts};
use crate::model::regex::{Flags, Regex};
use crate::model::{SaltEnv, Value, glob};

pub const ANY_ENV: &str = "__env__";
/// What Salt serves if the option is left without a value, even as pillar.
const FALLBACK: &str = "/srv/salt";
const LIST: &str = "a list of directories";
const MAPPING: &str = "a mapping from environments to lists of directories";

/// Each environment's directories, in configured order.
#[derive(Clone, Default)]
pub struct Roots(pub Vec<(String, Vec<PathBuf>)>);

/// `file_ignore_glob` and `file_ignore_regex`.
#[derive(Clone, Default)]
pub struct Ignored {
    globs: Vec<String>,
    regexes: Vec<Regex>,
}

impl Roots {
    pub(super) fn read(reader: &Reader<'_, '_>, name: &str) -> Self {
        let expand = |path: String| match glob::has_magic(&path) {
            true => expand_glob(&path)
                .map_err(|fault| reader.refuse(name, format!("has a bad root: {fault}")))
                .unwrap_or_default(),
            false => vec![path.into()],
        };
        let of_env = |(env, paths): (String, Value<'_>)| {
            let own = format!("{name}: {env}");
            let paths = match paths {
                Value::None | Value::List(_) => as_texts(paths).unwrap_or_else(|| reader.expected(&own, LIST)),
                _ => {
                    reader.tolerate(&own, LIST, "It counts as an empty one, as in Salt");
                    Vec::new()
                }
            };
            (env, paths.into_iter().flat_map(expand).collect())
        };
        match reader.value(name) {
            Value::Dict(_) => Roots(reader.entries(name).into_iter().map(of_env).collect()),
            other if other.is_truthy() => reader.expected(name, MAPPING),
            _ => {
                reader.tolerate(name, MAPPING, &format!("As in Salt, it counts as {FALLBACK}; write {{}} for none"));
                Roots(vec![("base".into(), vec![FALLBACK.into()])])
            }
        }
    }

    pub fn envs(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(env, _)| env.as_str())
    }

    pub fn named(&self, env: &str) -> Option<&[PathBuf]> {
        self.0.iter().find(|(name, _)| name == env).map(|(_, paths)| paths.as_slice())
    }

    /// The environment's own directories, or those of `__env__` with that word replaced.
    pub fn serving(&self, env: &SaltEnv) -> Option<Vec<PathBuf>> {
        let for_env = |path: &PathBuf| path.to_string_lossy().replace(ANY_ENV, env.as_str()).into();
        self.named(env.as_str()).map(<[_]>::to_vec).or_else(|| Some(self.named(ANY_ENV)?.iter().map(for_env).collect()))
    }
}

impl Ignored {
    pub(super) fn read(reader: &Reader<'_, '_>) -> Self {
        let compile = |pattern: String| {
            let refuse = |fault| reader.refuse("file_ignore_regex", format!("has an {fault}"));
            Regex::new(&pattern, Flags::default()).map_err(refuse).ok()
        };
        let regexes = reader.texts("file_ignore_regex").into_iter().filter_map(compile).collect();
        Ignored { globs: reader.texts("file_ignore_glob"), regexes }
    }

    pub fn matches(&self, path: &str) -> bool {
        self.globs.iter().any(|pattern| glob::matches(pattern, path))
            || self.regexes.iter().any(|regex| regex.is_match(path) == Ok(true))
    }
}
