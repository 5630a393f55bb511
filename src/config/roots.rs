//! `file_roots` and `pillar_roots`, and which files in them are ignored.
//!
//! In Salt 3007: `salt.config._validate_file_roots`.

use std::path::{Path, PathBuf};

use super::files::expand_glob;
use super::reader::{Reader, as_texts};
use crate::model::regex::{Flags, Regex};
use crate::model::{SaltEnv, Value, glob};

pub const ANY_ENV: &str = "__env__";
/// What Salt serves if the option is left without a value, even as pillar.
const FALLBACK: &str = "/srv/salt";
const LIST: &str = "a list of directories";
const MAPPING: &str = "a mapping from environments to lists of directories";

/// The directories of `file_roots` or of `pillar_roots`.
#[derive(Clone, Default)]
pub struct Roots {
    pub option: &'static str,
    /// Each environment's directories, in configured order.
    pub by_env: Vec<(String, Vec<PathBuf>)>,
    anchors: Vec<Anchor>,
    /// Each written path that has a wildcard, with its environment.
    pub globs: Vec<(String, String)>,
}

/// A directory whose loss would take files from an environment.
#[derive(Clone)]
struct Anchor {
    env: String,
    path: String,
    /// Whether the option spells it out, at least as the start of a pattern.
    is_written: bool,
}

/// `file_ignore_glob` and `file_ignore_regex`.
#[derive(Clone, Default)]
pub struct Ignored {
    globs: Vec<String>,
    regexes: Vec<Regex>,
}

impl Roots {
    pub(super) fn read(reader: &Reader<'_, '_>, name: &'static str) -> Self {
        let expand = |path: &String| match glob::has_magic(path) {
            true => expand_glob(path)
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
            (env, paths)
        };
        let written: Vec<(String, Vec<String>)> = match reader.value(name) {
            Value::Dict(_) => reader.entries(name).into_iter().map(of_env).collect(),
            other if other.is_truthy() => reader.expected(name, MAPPING),
            _ => {
                reader.tolerate(name, MAPPING, &format!("As in Salt, it counts as {FALLBACK}; write {{}} for none"));
                vec![("base".into(), vec![FALLBACK.into()])]
            }
        };
        let by_env = written.iter().map(|(env, paths)| (env.clone(), paths.iter().flat_map(expand).collect()));
        let mut roots = Roots { option: name, by_env: by_env.collect(), ..Roots::default() };
        for (env, path) in written.iter().flat_map(|(env, paths)| paths.iter().map(move |path| (env, path))) {
            roots.add_anchor(env, Path::new(path), true);
            roots.globs.extend(glob::has_magic(path).then(|| (env.clone(), path.clone())));
        }
        // Environments that `__env__` serves come and go with their directories, but `base` is there to stay.
        let base = SaltEnv::new("base").ok().and_then(|base| Some(("base".to_owned(), roots.serving(&base)?)));
        for (env, paths) in roots.by_env.clone().into_iter().chain(base) {
            for path in paths.iter() {
                roots.add_anchor(&env, path, false);
            }
        }
        roots
    }

    /// For a directory that another option names. A relative one lies within a root, which is watched already.
    pub(super) fn watching(option: &'static str, path: &str) -> Self {
        let anchor = Anchor { env: String::new(), path: path.to_owned(), is_written: false };
        Roots { option, anchors: Vec::from_iter(path.starts_with('/').then_some(anchor)), ..Roots::default() }
    }

    /// The directories that only `env` has under `__env__`. They are not among [`Roots::watched`], but for `base`.
    pub fn dynamic(&self, env: Option<&str>) -> Vec<String> {
        let Some(env) = env.filter(|env| *env != "base" && self.named(env).is_none()) else { return Vec::new() };
        let of_env = |pattern: String| pattern.replace(ANY_ENV, env);
        if SaltEnv::new(env).is_ok() { self.dynamic_patterns().map(of_env).collect() } else { Vec::new() }
    }

    /// The paths under `__env__` that have that word in them.
    pub fn dynamic_patterns(&self) -> impl Iterator<Item = String> {
        let paths = self.named(ANY_ENV).into_iter().flatten();
        paths
            .map(|path| path.components().collect::<PathBuf>().display().to_string())
            .filter(|path| path.contains(ANY_ENV))
    }

    /// Of a path with `__env__` or a written wildcard, only the part before that stays put.
    fn add_anchor(&mut self, env: &str, path: &Path, is_written: bool) {
        let varies = |part: &str| env == ANY_ENV && part.contains(ANY_ENV) || is_written && glob::has_magic(part);
        let fixed: PathBuf = path.iter().take_while(|part| !varies(&part.to_string_lossy())).collect();
        let path = fixed.to_string_lossy().into_owned();
        if !path.is_empty() && !self.anchors.iter().any(|known| known.env == env && known.path == path) {
            self.anchors.push(Anchor { env: env.to_owned(), path, is_written });
        }
    }

    /// The directories that `env` depends on, or with `None` any environment.
    pub fn watched<'r>(&'r self, env: Option<&'r str>) -> impl Iterator<Item = &'r str> {
        self.anchors_of(env).map(|anchor| anchor.path.as_str())
    }

    /// Those among [`Roots::watched`] that the option spells out.
    pub fn written<'r>(&'r self, env: Option<&'r str>) -> impl Iterator<Item = &'r str> {
        self.anchors_of(env).filter(|anchor| anchor.is_written).map(|anchor| anchor.path.as_str())
    }

    fn anchors_of<'r>(&'r self, env: Option<&'r str>) -> impl Iterator<Item = &'r Anchor> {
        let is_dynamic = env.is_some_and(|env| self.named(env).is_none());
        let serves =
            move |anchor: &&Anchor| env.is_none_or(|env| anchor.env == env) || is_dynamic && anchor.env == ANY_ENV;
        self.anchors.iter().filter(serves)
    }

    /// The directories of all environments.
    pub fn all(&self) -> impl Iterator<Item = &PathBuf> {
        self.by_env.iter().flat_map(|(_, paths)| paths)
    }

    pub fn envs(&self) -> impl Iterator<Item = &str> {
        self.by_env.iter().map(|(env, _)| env.as_str())
    }

    pub fn named(&self, env: &str) -> Option<&[PathBuf]> {
        self.by_env.iter().find(|(name, _)| name == env).map(|(_, paths)| paths.as_slice())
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
            // Python may understand it, and Salt would then hide files that we would serve.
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
