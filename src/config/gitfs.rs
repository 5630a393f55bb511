//! The remotes of the `gitfs` backend.

use std::collections::BTreeMap;

use super::backends::Backend;
use super::git::{Remote, Role, without_credentials};
use super::reader::{Reader, as_entries};
use crate::model::regex::{Flags, Regex};
use crate::model::{Arena, RelPath, Value, glob};

/// Each has a `gitfs_` default.
const WITH_DEFAULTS: [&str; 8] = [
    "base",
    "fallback",
    "root",
    "mountpoint",
    "ref_types",
    "disable_saltenv_mapping",
    "saltenv_whitelist",
    "saltenv_blacklist",
];
/// `depth` is harmless: mirrors hold the whole history.
const OTHERS: [&str; 4] = ["all_saltenvs", "saltenv", "update_interval", "depth"];

/// Has no remotes unless `fileserver_backend` names it.
#[derive(Default)]
pub struct Gitfs {
    pub remotes: Vec<GitfsRemote>,
}

/// An entry of `gitfs_remotes`, with the rules by which its refs become environments.
pub struct GitfsRemote {
    pub remote: Remote,
    /// The ref of the environment `base`.
    pub base: String,
    pub fallback: Option<String>,
    pub ref_types: Vec<RefType>,
    pub all_saltenvs: Option<String>,
    maps_refs: bool,
    whitelist: Vec<Pattern>,
    blacklist: Vec<Pattern>,
    layout: Layout,
    saltenvs: BTreeMap<String, PerSaltenv>,
}

/// An entry of `gitfs_ref_types`: a kind of ref that may be an environment.
#[derive(Clone, Copy, PartialEq)]
pub enum RefType {
    Branch,
    Tag,
    Sha,
}

/// Which directory of the repository is served, and where.
#[derive(Clone, Default)]
pub struct Layout {
    pub root: Option<RelPath>,
    pub mountpoint: Option<RelPath>,
}

struct PerSaltenv {
    reference: Option<String>,
    layout: Layout,
}

/// Matches as a glob, or else as a regular expression.
struct Pattern(String, Option<Regex>);

impl Gitfs {
    pub(super) fn read<'a>(arena: &'a Arena, master: &Reader<'a, '_>, backends: &[Backend]) -> Self {
        let entries = master.entries("gitfs_remotes");
        if !backends.contains(&Backend::Gitfs) {
            if !entries.is_empty() {
                master.warn("gitfs_remotes", "has no effect, since fileserver_backend lacks gitfs");
            }
            return Gitfs::default();
        }
        let read = |(url, options): (String, _)| GitfsRemote::read(arena, master, &url, options);
        Gitfs { remotes: entries.into_iter().map(read).collect() }
    }
}

impl GitfsRemote {
    pub fn exposes(&self, env: &str) -> bool {
        let is_in = |list: &[Pattern]| list.iter().any(|pattern| pattern.matches(env));
        !is_in(&self.blacklist) && (self.whitelist.is_empty() || is_in(&self.whitelist))
    }

    /// The branch, tag or commit to serve as `env`.
    pub fn reference<'r>(&'r self, env: &'r str) -> Option<&'r str> {
        let configured = || self.saltenvs.get(env)?.reference.as_deref();
        let base = (env == "base").then_some(self.base.as_str());
        self.all_saltenvs.as_deref().or(base).or_else(configured).or(self.maps_refs.then_some(env))
    }

    pub fn layout(&self, env: &str) -> &Layout {
        self.saltenvs.get(env).map_or(&self.layout, |own| &own.layout)
    }

    /// The environments that exist whatever refs the remote has.
    pub fn configured_envs(&self) -> impl Iterator<Item = &str> {
        let with_refs = self.saltenvs.iter().filter(|(_, own)| own.reference.is_some()).map(|(env, _)| env.as_str());
        with_refs.chain(is_hex(&self.base).then_some("base"))
    }

    /// The environment that a branch or tag makes by existing. One that a setting names makes none.
    pub fn env_of<'r>(&self, reference: &'r str) -> Option<&'r str> {
        if self.saltenvs.values().any(|own| own.reference.as_deref() == Some(reference)) {
            return None;
        }
        if reference == self.base { Some("base") } else { self.maps_refs.then_some(reference) }
    }

    fn read<'a>(arena: &'a Arena, master: &Reader<'a, '_>, entry: &str, options: Value<'a>) -> Self {
        let url = entry.trim();
        let prefix = format!("gitfs_remotes: {}: ", without_credentials(url));
        let own = nested(arena, master, &prefix, options);
        own.allow_only(&[WITH_DEFAULTS.as_slice(), &OTHERS, &Remote::OPTIONS].concat());
        let from = |key: &str| match own.options.field(key) {
            Some(_) => (&own, key.to_owned()),
            None => (master, format!("gitfs_{key}")),
        };
        let [base, fallback, root, mountpoint, ref_types, unmapped, whitelist, blacklist] = WITH_DEFAULTS.map(from);
        let layout = Layout { root: folder(root.0, &root.1), mountpoint: folder(mountpoint.0, &mountpoint.1) };
        let mut remote = GitfsRemote {
            remote: Remote::read(master, Role::Gitfs, &own, entry, url),
            base: base.0.text(&base.1),
            fallback: fallback.0.optional_text(&fallback.1),
            ref_types: RefType::read(ref_types.0, &ref_types.1),
            all_saltenvs: own.optional_text("all_saltenvs"),
            maps_refs: !unmapped.0.flag(&unmapped.1),
            whitelist: Pattern::read(whitelist.0, &whitelist.1),
            blacklist: Pattern::read(blacklist.0, &blacklist.1),
            layout,
            saltenvs: BTreeMap::new(),
        };
        remote.read_saltenvs(arena, master, "gitfs_saltenv", false);
        remote.read_saltenvs(arena, &own, "saltenv", true);
        remote
    }

    /// Each setting replaces the one read before. As in Salt, only a remote's own `ref` can move `base`.
    fn read_saltenvs<'a>(&mut self, arena: &'a Arena, reader: &Reader<'a, '_>, name: &str, is_own: bool) {
        for (env, options) in reader.entries(name) {
            let prefix = format!("{}{name}: {env}: ", reader.prefix);
            let reader = nested(arena, reader, &prefix, options);
            reader.heed_only(&["ref", "root", "mountpoint"]);
            let moves_base = is_own && env == "base";
            let unset = || PerSaltenv { reference: None, layout: self.layout.clone() };
            let own = self.saltenvs.entry(env).or_insert_with(unset);
            if let Some(reference) = reader.optional_text("ref") {
                if moves_base {
                    self.base = reference.clone();
                }
                own.reference = Some(reference);
            }
            for (key, place) in [("root", &mut own.layout.root), ("mountpoint", &mut own.layout.mountpoint)] {
                if reader.options.field(key).is_some() {
                    *place = folder(&reader, key);
                }
            }
        }
    }
}

impl RefType {
    fn read(reader: &Reader<'_, '_>, name: &str) -> Vec<RefType> {
        let named = |word: String| match word.to_lowercase().as_str() {
            "branch" => Some(RefType::Branch),
            "tag" => Some(RefType::Tag),
            "sha" => Some(RefType::Sha),
            _ => reader.expected(name, "a list of branch, tag and sha"),
        };
        words(reader, name).into_iter().filter_map(named).collect()
    }
}

impl Pattern {
    fn read(reader: &Reader<'_, '_>, name: &str) -> Vec<Pattern> {
        // Many a glob is no regular expression.
        let compile = |text: &str| Regex::new(&format!(r"\A{text}\Z"), Flags { anchored: true, ..Flags::default() });
        words(reader, name).into_iter().map(|text| Pattern(text.clone(), compile(&text).ok())).collect()
    }

    fn matches(&self, env: &str) -> bool {
        glob::matches(&self.0, env) || self.1.as_ref().is_some_and(|regex| regex.is_match(env) == Ok(true))
    }
}

/// Whether it could be the id of a commit.
pub fn is_hex(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn nested<'a, 'n>(arena: &'a Arena, outer: &Reader<'a, 'n>, prefix: &'n str, options: Value<'a>) -> Reader<'a, 'n> {
    let reader = outer.nested(prefix, arena.empty_dict());
    for (key, value) in as_entries(options).unwrap_or_else(|| reader.expected("options", "a list of 'key: value'")) {
        reader.options.insert(arena.str(key), value);
    }
    reader
}

/// A list, or one text with commas.
pub(super) fn words(reader: &Reader<'_, '_>, name: &str) -> Vec<String> {
    match reader.value(name).as_str() {
        Some(text) => text.split(',').map(str::trim).filter(|word| !word.is_empty()).map(str::to_owned).collect(),
        None => reader.texts(name),
    }
}

/// A `root` or a `mountpoint`. `None` stands for the top.
pub(super) fn folder(reader: &Reader<'_, '_>, name: &str) -> Option<RelPath> {
    let text = reader.optional_text(name)?;
    let path = Some(text.trim_start_matches("salt://").trim_matches('/')).filter(|path| !["", "."].contains(path))?;
    RelPath::new(path).ok().or_else(|| reader.expected(name, "a path without '..'"))
}
