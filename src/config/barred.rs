//! `disable_modules` and its kin. Salt goes by the name of a module's file, which is not always the module's.
//!
//! In Salt 3007: `salt.loader.lazy.LazyLoader.disabled`, `salt.loader.minion_mods`.

use super::reader::Reader;
use crate::model::text::shorten;

/// A kind of Salt module that the configuration can take away.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Module,
    Runner,
    Wheel,
    Source,
    Renderer,
    FileServer,
}

const OPTIONS: [(Kind, &str); 6] = [
    (Kind::Module, "disable_modules"),
    (Kind::Runner, "disable_runners"),
    (Kind::Wheel, "disable_wheels"),
    (Kind::Source, "disable_pillars"),
    (Kind::Renderer, "disable_renders"),
    (Kind::FileServer, "disable_fileservers"),
];
const WHITELIST: &str = "whitelist_modules";
/// The built-in modules whose file in Salt has another name.
const FILES: [(Kind, &str, &str); 5] = [
    (Kind::Module, "cmd", "cmdmod"),
    (Kind::Module, "log", "logmod"),
    (Kind::Module, "random", "mod_random"),
    (Kind::Source, "git", "git_pillar"),
    (Kind::FileServer, "git", "gitfs"),
];

/// What must not be used. Python's own loaders follow the same options.
#[derive(Clone, Default)]
pub struct Barred {
    files: Vec<(Kind, &'static str, String)>,
    /// The only execution modules that may be used, unless there are none.
    whitelist: Vec<String>,
}

impl Barred {
    pub(super) fn read(reader: &Reader<'_, '_>) -> Self {
        let mut files = Vec::new();
        for (kind, option) in OPTIONS {
            for name in reader.texts(option) {
                let file = file_of(kind, &name);
                if file != name {
                    reader.warn(option, format!("lists '{name}', which as in Salt has no effect; write '{file}'"));
                }
                files.push((kind, option, name));
            }
        }
        Barred { files, whitelist: reader.texts(WHITELIST) }
    }

    /// `name` is a module's, or that of a function in it. An `Err` says which option bars it.
    pub fn check(&self, kind: Kind, name: &str) -> Result<(), String> {
        let module = name.split('.').next().unwrap_or(name);
        let file = file_of(kind, module);
        let is_left_out = !self.whitelist.is_empty() && !self.whitelist.iter().any(|allowed| allowed == module);
        let option = match self.files.iter().find(|(of_kind, _, barred)| *of_kind == kind && barred == file) {
            Some((_, option, _)) => option,
            None if kind == Kind::Module && is_left_out => WHITELIST,
            None => return Ok(()),
        };
        Err(format!("'{}' is not available, because of the option {option}", shorten(name)))
    }
}

fn file_of(kind: Kind, module: &str) -> &str {
    FILES.iter().find(|&&(of_kind, name, _)| of_kind == kind && name == module).map_or(module, |(_, _, file)| file)
}
