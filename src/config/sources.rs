//! The entries of `ext_pillar`.

use std::path::Path;

use super::barred::{Barred, Kind};
use super::git::PillarRemote;
use super::reader::{Reader, as_entries, as_texts};
use super::roots::Roots;
use crate::model::pack::Pack;
use crate::model::text::{WITHOUT_PYTHON, suggestion};
use crate::model::{Arena, Secret, Value};

/// One item in the list of `ext_pillar`.
pub struct Entry {
    pub name: String,
    pub source: Source,
    /// What follows the name, packed.
    pub arguments: Secret,
}

/// An `ext_pillar` module, with its settings if it is built in.
pub enum Source {
    /// One that is not built in.
    Python,
    Git(Vec<PillarRemote>),
    Gpg,
    CmdYaml(String),
    CmdJson(String),
    FileTree(FileTree),
    Stack(Stack),
    /// With the groups' names in the order in which they were written.
    Nodegroups {
        pillar_name: String,
        names: Vec<String>,
    },
}

/// The settings of `file_tree`, named as in Salt.
pub struct FileTree {
    pub root_dir: String,
    /// `root_dir` again, if it is absolute, to be watched as a root is.
    pub watched: Roots,
    pub follow_dir_links: bool,
    /// Globs of the files that keep their last newline.
    pub keep_newline: Vec<String>,
    pub template: bool,
    pub render_default: Option<String>,
    pub renderer_blacklist: Vec<String>,
    pub renderer_whitelist: Vec<String>,
}

/// The settings of `stack`: the configs for every minion, and those that are chosen for it.
#[derive(Default)]
pub struct Stack {
    pub configs: Vec<String>,
    pub choices: Vec<StackChoice>,
}

/// Configs that are chosen by a value in the minion's data.
pub struct StackChoice {
    pub data: StackData,
    pub key: String,
    /// Each value, packed so that it keeps its type, with its configs.
    pub configs: Vec<(Vec<u8>, Vec<String>)>,
}

/// Where the key of a [`StackChoice`] is looked up.
#[derive(Clone, Copy)]
pub enum StackData {
    Pillar,
    Grains,
    Opts,
}

impl Source {
    const NAMES: [&str; 7] = ["git", "gpg", "cmd_yaml", "cmd_json", "file_tree", "stack", "nodegroups"];

    pub(super) fn read_all<'a>(arena: &'a Arena, reader: &Reader<'a, '_>, barred: &Barred) -> Vec<Entry> {
        let excluded = reader.texts("exclude_ext_pillar");
        if reader.value("ext_pillar").as_dict().is_some_and(|dict| !dict.is_empty()) {
            return reader.expected("ext_pillar", "a list, with a '- ' before each source");
        }
        let entries = reader.entries("ext_pillar").into_iter().filter(|(name, _)| !excluded.contains(name));
        let read = |(name, options): (String, Value<'a>)| {
            if let Err(cause) = barred.check(Kind::Source, &name) {
                reader.warn(&format!("ext_pillar: {name}"), format!("is left out, as in Salt: {cause}"));
                return None;
            }
            let arguments = Secret::new(options.packed());
            Some(Entry { source: Source::read(arena, reader, &name, options)?, name, arguments })
        };
        entries.filter_map(read).collect()
    }

    fn read<'a>(arena: &'a Arena, reader: &Reader<'a, '_>, name: &str, options: Value<'a>) -> Option<Source> {
        let prefix = format!("ext_pillar: {name}: ");
        // Salt passes a mapping by name, a list by position, and anything else as the first argument.
        let parameters = |names: &[&'static str]| {
            let listed = options.as_items().unwrap_or_else(|| vec![options]);
            if listed.len() > names.len() {
                reader.refuse(&format!("ext_pillar: {name}"), format!("takes only {}", names.join(", ")));
            }
            let named = options.as_dict().unwrap_or_else(|| arena.dict(names.iter().copied().zip(listed)));
            let own = reader.nested(&prefix, named);
            own.allow_only(names);
            own
        };
        Some(match name {
            "git" => {
                let remotes =
                    options.as_str().map(|one| vec![(one.to_owned(), Value::None)]).or_else(|| as_entries(options));
                let remotes = remotes.unwrap_or_else(|| reader.expected("ext_pillar: git", "a list of remotes"));
                let read = |(name, options): (String, _)| PillarRemote::read(arena, reader, &name, options);
                Source::Git(remotes.into_iter().filter_map(read).collect())
            }
            "gpg" => Source::Gpg,
            "cmd_yaml" => Source::CmdYaml(parameters(&["command"]).text("command")),
            "cmd_json" => Source::CmdJson(parameters(&["command"]).text("command")),
            "file_tree" => Source::FileTree(FileTree::read(&parameters(&FileTree::PARAMETERS))),
            "stack" => Source::Stack(Stack::read(reader, options)),
            "nodegroups" => Source::Nodegroups {
                pillar_name: parameters(&["pillar_name"]).optional_text("pillar_name").unwrap_or("nodegroups".into()),
                names: reader.entries("nodegroups").into_iter().map(|(name, _)| name).collect(),
            },
            _ if reader.has_python() => Source::Python,
            _ => {
                let near = suggestion(name, Source::NAMES);
                reader.refuse("ext_pillar", format!("names the source '{name}', which {WITHOUT_PYTHON}{near}"));
                return None;
            }
        })
    }
}

impl Source {
    /// The directories of the master that it reads, as far as the configuration tells. They may hold `__env__`.
    pub fn folders(&self) -> Vec<&Path> {
        match self {
            Source::Stack(stack) => stack.all_configs().filter_map(|config| Path::new(config).parent()).collect(),
            // A relative one lies within the roots.
            Source::FileTree(tree) => Vec::from_iter(Some(Path::new(&tree.root_dir)).filter(|it| it.is_absolute())),
            _ => Vec::new(),
        }
    }
}

impl FileTree {
    const PARAMETERS: [&str; 8] = [
        "root_dir",
        "follow_dir_links",
        "debug",
        "keep_newline",
        "render_default",
        "renderer_blacklist",
        "renderer_whitelist",
        "template",
    ];

    fn read(reader: &Reader<'_, '_>) -> Self {
        if reader.flag("debug") {
            reader.warn("debug", "has no effect; `master pillar explain` shows the files that are read");
        }
        FileTree {
            root_dir: reader.text("root_dir"),
            watched: Roots::watching("ext_pillar", &reader.text("root_dir")),
            follow_dir_links: reader.flag("follow_dir_links"),
            keep_newline: match reader.value("keep_newline") {
                Value::None | Value::Bool(false) => Vec::new(),
                Value::Bool(true) => vec!["*".into()],
                Value::List(_) => reader.texts("keep_newline"),
                _ => reader.expected("keep_newline", "true, false or a list of globs"),
            },
            template: reader.flag("template"),
            render_default: reader.optional_text("render_default"),
            renderer_blacklist: reader.texts("renderer_blacklist"),
            renderer_whitelist: reader.texts("renderer_whitelist"),
        }
    }
}

impl Stack {
    pub fn all_configs(&self) -> impl Iterator<Item = &String> {
        let chosen = self.choices.iter().flat_map(|choice| &choice.configs).flat_map(|(_, paths)| paths);
        self.configs.iter().chain(chosen)
    }

    fn read(reader: &Reader<'_, '_>, options: Value<'_>) -> Self {
        let paths = |name: &str, value: Value<'_>| {
            let paths = as_texts(value).filter(|_| !value.is_none());
            paths.unwrap_or_else(|| reader.expected(name, "the path of a stack config, or a list of them"))
        };
        let Some(matchers) = options.as_dict() else {
            return Stack { configs: paths("ext_pillar: stack", options), ..Stack::default() };
        };
        let choice = |(matcher, table): (Value<'_>, Value<'_>)| {
            let name = format!("ext_pillar: stack: {matcher}");
            let matcher = matcher.to_string();
            let (data, key) = match matcher.split_once(':') {
                Some(("pillar", key)) => (StackData::Pillar, key),
                Some(("grains", key)) => (StackData::Grains, key),
                Some(("opts", key)) => (StackData::Opts, key),
                _ => return reader.expected(&name, "named pillar:KEY, grains:KEY or opts:KEY"),
            };
            let table = table.as_dict().or_else(|| reader.expected(&name, "a mapping from values to stack configs"))?;
            let configs = table.iter().map(|(value, configs)| (value.packed(), paths(&name, configs))).collect();
            Some(StackChoice { data, key: key.to_owned(), configs })
        };
        Stack { choices: matchers.iter().filter_map(choice).collect(), ..Stack::default() }
    }
}
