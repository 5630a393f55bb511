//! `saltern: webhooks`: the hooks whose callers prove themselves with a git host's secret.

use std::path::{Path, PathBuf};

use super::reader::{Reader, as_entries};
use crate::model::Arena;

/// One path under `/hook/`, with the secret that its callers must prove.
#[derive(Clone)]
pub struct Webhook {
    /// What follows `/hook/`, without slashes at its ends.
    pub path: String,
    /// A file, since templates can read the configuration.
    pub secret_file: PathBuf,
    pub fetch: bool,
}

impl Webhook {
    pub(super) fn read_all<'a>(arena: &'a Arena, ours: &Reader<'a, '_>, config_dir: &Path) -> Vec<Webhook> {
        let read = |(path, options): (String, _)| {
            let entries = as_entries(options).unwrap_or_else(|| ours.expected("webhooks", "a mapping for each path"));
            let prefix = format!("saltern: webhooks: {path}: ");
            let hook =
                ours.nested(&prefix, arena.dict(entries.into_iter().map(|(key, value)| (arena.str(key), value))));
            hook.allow_only(&["secret_file", "fetch"]);
            let secret_file = config_dir.join(hook.text("secret_file"));
            if secret_file.try_exists().is_ok_and(|exists| !exists) {
                hook.warn("secret_file", "does not exist, so every call of this hook is refused");
            }
            Webhook { path: path.trim_matches('/').to_owned(), secret_file, fetch: hook.flag("fetch") }
        };
        ours.entries("webhooks").into_iter().map(read).collect()
    }

    /// The one with the longest path that is `called` or lies above it.
    pub fn guarding<'h>(hooks: &'h [Webhook], called: &str) -> Option<&'h Webhook> {
        let parts = |path| str::split(path, '/').filter(|part| !part.is_empty()).collect::<Vec<_>>();
        let called = parts(called);
        hooks.iter().filter(|hook| called.starts_with(&parts(&hook.path))).max_by_key(|hook| hook.path.len())
    }
}
