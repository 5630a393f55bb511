//! The site's own module files, in the folders where Salt's loader looks.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::config::Config;
use crate::model::Packed;
use crate::model::text::WITHOUT_PYTHON;

const MOST_FILES: usize = 10_000;

/// The kind of Salt module that a site's file provides.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Kind {
    Module,
    Renderer,
    Source,
    Runner,
    /// Of these, none replaces anything of the daemon's.
    Other,
}

/// Each kind's folder, and the option that names more.
const FOLDERS: [(Kind, &str, &str); 11] = [
    (Kind::Module, "modules", "module_dirs"),
    (Kind::Renderer, "renderers", "render_dirs"),
    (Kind::Source, "pillar", "pillar_dirs"),
    (Kind::Runner, "runners", "runner_dirs"),
    (Kind::Other, "auth", "auth_dirs"),
    (Kind::Other, "engines", "engines_dirs"),
    (Kind::Other, "fileserver", "fileserver_dirs"),
    (Kind::Other, "returners", "returner_dirs"),
    (Kind::Other, "sdb", "sdb_dirs"),
    (Kind::Other, "tops", "top_dirs"),
    (Kind::Other, "utils", "utils_dirs"),
];

/// The files of each kind, by their modules' names.
#[derive(Default, PartialEq)]
pub struct SiteModules(BTreeMap<Kind, BTreeMap<String, Vec<PathBuf>>>);

impl SiteModules {
    pub fn find(config: &Config) -> Self {
        let opts = config.opts();
        let mut found = SiteModules::default();
        let paths = |option| {
            let value = opts.get(option).unwrap_or(Packed::NIL);
            value.texts().map(Path::new)
        };
        let bases: Vec<_> = paths("module_dirs").collect();
        let synced: Vec<_> = paths("extension_modules").collect();
        for (kind, name, option) in
            FOLDERS.into_iter().filter(|(kind, ..)| *kind != Kind::Other || config.python.is_some())
        {
            let below = bases.iter().flat_map(|base| [base.join(name), base.join(format!("_{name}"))]);
            let folders =
                below.chain(synced.iter().map(|base| base.join(name))).chain(paths(option).map(Path::to_owned));
            for entry in folders.flat_map(std::fs::read_dir).flatten().flatten().take(MOST_FILES) {
                let path = entry.path();
                let file = entry.file_name().to_string_lossy().into_owned();
                let module = file.strip_suffix(".py").or_else(|| path.join("__init__.py").is_file().then_some(&file));
                if let Some(module) = module.filter(|module| !module.starts_with(['_', '.'])) {
                    found.0.entry(kind).or_default().entry(module.to_owned()).or_default().push(path);
                }
            }
        }
        found
    }

    /// Each module that runs on the master when it is called for: its kind as Python names it, its name and its file.
    pub fn files(&self) -> impl Iterator<Item = (&'static str, String, PathBuf)> + use<> {
        let kinds = [
            (Kind::Module, "module"),
            (Kind::Renderer, "renderer"),
            (Kind::Source, "source"),
            (Kind::Runner, "runner"),
        ];
        let mut files = Vec::new();
        for (kind, word) in kinds {
            let modules = self.0.get(&kind).into_iter().flatten();
            files.extend(modules.filter_map(|(name, paths)| Some((word, name.clone(), paths.first()?.clone()))));
        }
        files.into_iter()
    }

    /// The file that has the module of `name`, which may be a function's.
    pub fn file_of(&self, kind: Kind, name: &str) -> Option<&Path> {
        let module = name.split('.').next().unwrap_or(name);
        self.0.get(&kind)?.get(module)?.first().map(PathBuf::as_path)
    }

    /// Whether Salt would run the site's code in place of the built-in `name`. Without Python that is an error.
    pub fn replaces(&self, config: &Config, kind: Kind, name: &str) -> Result<bool, String> {
        match self.file_of(kind, name) {
            Some(path) if config.python.is_none() => {
                Err(format!("the site has its own '{name}' in {}, which {WITHOUT_PYTHON}", path.display()))
            }
            found => Ok(found.is_some()),
        }
    }
}
