//! The options that shape pillar.

use std::path::{Path, PathBuf};

use super::barred::Barred;
use super::git::{PillarRemote, Remote};
use super::reader::Reader;
use super::roots::Roots;
use super::sources::{Entry, Source};
use crate::model::merge::Strategy;
use crate::model::{Arena, RelPath, Value};

/// The environments of one compilation.
#[derive(Clone, Copy)]
pub struct EnvChoice<'e> {
    pub saltenv: Option<&'e str>,
    pub pillarenv: Option<&'e str>,
}

impl<'e> EnvChoice<'e> {
    /// What `__env__` stands for.
    pub fn wanted(self) -> &'e str {
        self.pillarenv.or(self.saltenv).filter(|env| !env.is_empty()).unwrap_or("base")
    }
}

/// Where pillar comes from, and how it is rendered and merged.
pub struct PillarOptions {
    pub roots: Roots,
    pub sources: Vec<Entry>,
    pub ext_pillar_first: bool,
    pub saltenv: Option<String>,
    pub pillarenv: Option<String>,
    pub pillarenv_from_saltenv: bool,
    pub env_order: Vec<String>,
    pub state_top: String,
    pub strategy: Strategy,
    /// With the strategy `none`, and no pillarenv, only the saltenv's top file is read.
    pub only_saltenv_top: bool,
    pub includes_override_sls: bool,
    pub safe_render_error: bool,
    pub pillar_opts: bool,
    pub renderer: String,
    pub renderer_blacklist: Vec<String>,
    pub renderer_whitelist: Vec<String>,
    pub allow_undefined: bool,
    pub decrypt_paths: Vec<String>,
    pub decrypt_delimiter: String,
    pub gpg_keydir: PathBuf,
    pub gpg_decrypt_must_succeed: bool,
    pub git_includes: bool,
    /// A renderer need not be built in.
    pub has_python: bool,
    pub barred: Barred,
}

impl PillarOptions {
    pub(super) fn read<'a>(arena: &'a Arena, reader: &Reader<'a, '_>, barred: &Barred, config_dir: &Path) -> Self {
        let renderer = reader.text("renderer");
        let merge_lists = reader.flag("pillar_merge_lists");
        let strategies = ["smart", "recurse", "overwrite", "aggregate", "none"];
        let chosen = || reader.choice("pillar_source_merging_strategy", &strategies);
        let strategy = reader.or_do_without("As in Salt, dicts are merged and lists are not", chosen);
        let merge_lists = merge_lists && strategy.is_some();
        let strategy = strategy.unwrap_or("recurse");
        let state_top = reader.text("state_top").trim_start_matches("salt://").trim_start_matches('/').to_owned();
        if RelPath::new(&state_top).is_err() {
            reader.refuse("state_top", "must be a path without '..'");
        }
        PillarOptions {
            roots: Roots::read(reader, "pillar_roots"),
            sources: Source::read_all(arena, reader, barred),
            ext_pillar_first: reader.flag("ext_pillar_first"),
            saltenv: reader.optional_text("saltenv").or_else(|| reader.optional_text("environment")),
            pillarenv: reader.optional_text("pillarenv"),
            pillarenv_from_saltenv: reader.flag("pillarenv_from_saltenv"),
            env_order: reader.texts("env_order"),
            state_top,
            strategy: match strategy {
                "smart" if renderer.ends_with("yamlex") || renderer.starts_with("yamlex_") => Strategy::Aggregate,
                "aggregate" => Strategy::Aggregate,
                "overwrite" => Strategy::Overwrite,
                _ => Strategy::Recurse { merge_lists: merge_lists && strategy != "none" },
            },
            only_saltenv_top: strategy == "none",
            includes_override_sls: reader.flag("pillar_includes_override_sls"),
            safe_render_error: reader.flag("pillar_safe_render_error"),
            pillar_opts: reader.flag("pillar_opts"),
            renderer,
            renderer_blacklist: reader.texts("renderer_blacklist"),
            renderer_whitelist: reader.texts("renderer_whitelist"),
            allow_undefined: reader.flag("allow_undefined"),
            decrypt_paths: decrypt_paths(reader, barred),
            decrypt_delimiter: reader.text("decrypt_pillar_delimiter"),
            gpg_keydir: reader.optional_text("gpg_keydir").map_or_else(|| config_dir.join("gpgkeys"), PathBuf::from),
            gpg_decrypt_must_succeed: reader.flag("gpg_decrypt_must_succeed"),
            has_python: reader.has_python(),
            barred: barred.clone(),
            git_includes: reader.flag("git_pillar_includes"),
        }
    }

    pub fn git_remotes(&self) -> Vec<Remote> {
        self.git_entries().map(|entry| entry.remote.clone()).collect()
    }

    /// `pillar_roots`, and the directories of the sources.
    pub fn all_roots(&self) -> impl Iterator<Item = &Roots> {
        let of_sources = self.sources.iter().filter_map(|entry| match &entry.source {
            Source::FileTree(tree) => Some(&tree.watched),
            _ => None,
        });
        [&self.roots].into_iter().chain(of_sources)
    }

    /// For a request that names these.
    pub fn choose<'e>(&'e self, saltenv: Option<&'e str>, pillarenv: Option<&'e str>) -> EnvChoice<'e> {
        let fallback = if self.pillarenv_from_saltenv { saltenv } else { self.pillarenv.as_deref() };
        let pillarenv = pillarenv.or(fallback).filter(|env| !env.is_empty());
        EnvChoice { saltenv: saltenv.or(self.saltenv.as_deref()), pillarenv }
    }

    pub fn git_entries(&self) -> impl Iterator<Item = &PillarRemote> {
        let entries = self.sources.iter().filter_map(|entry| match &entry.source {
            Source::Git(remotes) => Some(remotes),
            _ => None,
        });
        entries.flatten()
    }
}

fn decrypt_paths(reader: &Reader<'_, '_>, barred: &Barred) -> Vec<String> {
    let allowed = reader.texts("decrypt_pillar_renderers");
    let path_of = |(path, renderer): (String, Value<'_>)| {
        let renderer = if renderer.is_truthy() { renderer.to_string() } else { reader.text("decrypt_pillar_default") };
        if renderer != "gpg" {
            reader.refuse("decrypt_pillar", format!("names the renderer '{renderer}'; only gpg is supported"));
        } else if !allowed.is_empty() && !allowed.contains(&renderer) {
            reader.refuse("decrypt_pillar", "needs gpg, which decrypt_pillar_renderers does not list");
        } else if let Err(cause) = barred.check(super::barred::Kind::Renderer, &renderer) {
            reader.refuse("decrypt_pillar", format!("cannot work: {cause}"));
        }
        path
    };
    reader.entries("decrypt_pillar").into_iter().map(path_of).collect()
}
