//! The options that shape pillar, as `master fleet export` gives them away, and the configuration that they make where
//! there is no master.

use std::path::{Path, PathBuf};

use super::files::Files;
use super::git::PillarRemote;
use super::options::Table;
use super::roots::{ANY_ENV, Roots};
use super::sdb::Unresolved;
use super::sources::{Entry, Source};
use super::{Config, Errors, Limits};
use crate::model::pack::Pack;
use crate::model::text::{WITHOUT_MASTER, shorten, suggestion};
use crate::model::{Arena, Dict, Packed, Secret, Value};

/// Of the groups in `options.yaml` whose options hold no credential and shape pillar.
const GROUPS: [&str; 2] = ["Pillar", "Barred modules"];
/// The same holds for these, or templates commonly read them.
const OTHERS: &str = "cachedir cmd_safe conf_file enforce_mine_cache file_ignore_glob file_ignore_regex \
    fileserver_followsymlinks git_pillar_includes hash_type id interface minion_data_cache mine_get nodegroups \
    pillar_opts pki_dir publish_port ret_port root_dir sock_dir user";

/// What a configuration knows of a master that is elsewhere.
#[derive(Clone, Copy)]
pub struct Detached {
    pub has_mine: bool,
    /// It has only Salt's defaults, so it knows neither the master's environments nor its nodegroups.
    pub is_guess: bool,
}

/// The part of a configuration that may leave the master.
pub struct Exported<'a> {
    pub options: &'a Dict<'a>,
    /// The names of the other options that the site has set.
    pub withheld: Vec<String>,
    pub has_python: bool,
}

impl Config {
    /// `added` are the names of further options that the operator vouches for.
    pub fn exported<'a>(&'a self, arena: &'a Arena, added: &[String]) -> Result<Exported<'a>, String> {
        let all = self.opts().to_value(arena).as_dict().unwrap_or_else(|| arena.empty_dict());
        let table = Table::new(arena);
        let is_chosen = |title: Option<Value<'_>>| title.and_then(Value::as_str).is_some_and(|it| GROUPS.contains(&it));
        let groups = table.groups.iter().filter(|group| is_chosen(group.written.field("title")));
        let names = groups.flat_map(|group| group.entries()).map(|entry| entry.name).chain(OTHERS.split_whitespace());
        let options = arena.dict(names.filter_map(|name| Some((name, all.field(name)?))));
        let is_set = |name: &String| self.places.of(name).is_some();
        let set: Vec<_> = all.keys().map(|name| name.to_string()).filter(is_set).collect();
        for name in added {
            let lack = || format!("the configuration has no option '{}'{}", shorten(name), suggestion(name, &set));
            options.insert(arena.str(name), all.field(name).ok_or_else(lack)?);
        }
        options.insert("pillar_roots", existing(arena, &self.pillar.roots));
        options.insert("file_roots", existing(arena, &self.file_roots));
        options.insert("fileserver_backend", arena.strs(self.fileserver_backend.iter().map(|backend| backend.name())));
        options.insert("ext_pillar", arena.list(self.pillar.sources.iter().map(|entry| source(arena, entry))));
        options.insert("saltern", self.exported_settings(arena, all).into());
        let withheld = set.into_iter().filter(|name| options.field(name).is_none()).collect();
        Ok(Exported { options, withheld, has_python: self.python.is_some() })
    }

    /// The limits of a render, and the optional remotes.
    fn exported_settings<'a>(&self, arena: &'a Arena, all: &Dict<'a>) -> &'a Dict<'a> {
        let ours = all.field("saltern");
        let limits = arena.dict(Limits::names().into_iter().filter_map(|name| Some((name, ours?.field(name)?))));
        let optional = self.pillar.git_entries().filter(|entry| entry.remote.optional);
        limits.insert("optional_remotes", arena.strs(optional.map(|entry| entry.remote.to_string())));
        limits
    }

    /// Its keys and caches are in `folder`. Templates still see the master's paths.
    pub fn of_export<'a>(
        arena: &'a Arena,
        exported: &Exported<'a>,
        detached: Detached,
        folder: &Path,
    ) -> Result<Config, Errors> {
        let options = arena.dict(exported.options.iter());
        let ours = arena.dict(options.field("saltern").and_then(Value::as_dict).into_iter().flat_map(Dict::iter));
        // Nothing starts it. It makes a use of Python one that needs the master, and not a fault of the tree.
        ours.insert("python", if exported.has_python { "python3".into() } else { false.into() });
        options.insert("saltern", ours.into());
        options.insert("root_dir", "/".into());
        options.insert("extension_modules", arena.str(folder.join("extmods").to_string_lossy()));
        let main = options.field("conf_file").and_then(Value::as_str).unwrap_or("/etc/salt/master");
        let (config, faults) = Config::of_files(arena, &Files::of_options(main.into(), options), &[]);
        if !faults.is_empty() {
            return Err(Errors(faults));
        }
        let opts =
            Packed::parse(arena.slice(config.opts.expose())).ok().and_then(|opts| opts.to_value(arena).as_dict());
        let opts = opts.unwrap_or(options);
        opts.update(arena.dict(exported.options.field("root_dir").map(|root| ("root_dir", root))));
        let unresolved = Vec::from_iter(exported.withheld.iter().enumerate().map(|(number, option)| {
            let uri = format!("sdb://withheld/{number}");
            opts.insert(arena.str(option), arena.str(&uri));
            let problem = format!("{WITHOUT_MASTER}; `master fleet export --option {option}` adds it");
            Unresolved { option: option.clone(), uri, problem }
        }));
        let opts = Secret::new(Value::Dict(opts).packed());
        let [cachedir, pki_dir] = ["cache", "pki"].map(|name| folder.join(name));
        Ok(Config { cachedir, pki_dir, opts, unresolved, detached: Some(detached), ..config })
    }
}

/// A root that the master lacks counts as empty there, while any other is unknown elsewhere.
fn existing<'a>(arena: &'a Arena, roots: &Roots) -> Value<'a> {
    let exists = |path: &&PathBuf| path.is_dir() || path.to_string_lossy().contains(ANY_ENV);
    let of_env = |paths: &[PathBuf]| arena.strs(paths.iter().filter(exists).map(|path| path.to_string_lossy()));
    arena.dict(roots.by_env.iter().map(|(env, paths)| (arena.str(env), of_env(paths)))).into()
}

/// A command, or the settings of a source in Python, may hold a password.
fn source<'a>(arena: &'a Arena, entry: &'a Entry) -> Value<'a> {
    let settings = match &entry.source {
        Source::Git(remotes) => arena.list(remotes.iter().map(|entry| remote(arena, entry))),
        Source::Python | Source::CmdYaml(_) | Source::CmdJson(_) => "withheld".into(),
        Source::Gpg | Source::FileTree(_) | Source::Stack(_) | Source::Nodegroups { .. } => {
            Packed::parse(entry.arguments.expose()).unwrap_or(Packed::NIL).to_value(arena)
        }
    };
    arena.dict([(entry.name.as_str(), settings)]).into()
}

fn remote<'a>(arena: &'a Arena, entry: &'a PillarRemote) -> Value<'a> {
    let settings = [
        ("name", entry.remote.name.as_deref()),
        ("base", Some(&*entry.base)),
        ("env", entry.env.as_deref()),
        ("fallback", entry.fallback.as_deref()),
        ("all_saltenvs", entry.all_saltenvs.as_deref()),
        ("root", entry.root.as_ref().map(|path| path.as_str())),
        ("mountpoint", entry.mountpoint.as_ref().map(|path| path.as_str())),
    ];
    let settings =
        settings.into_iter().filter_map(|(name, text)| Some(Value::Dict(arena.dict([(name, Value::Str(text?))]))));
    arena.dict([(arena.str(format!("{} {}", entry.branch, entry.remote)), arena.list(settings))]).into()
}
