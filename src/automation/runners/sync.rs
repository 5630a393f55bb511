//! `saltutil.sync_*`, which copy a site's own modules from the state tree to `extension_modules`.
//!
//! In Salt 3007: `salt.utils.extmods.sync`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use super::{Context, Outcome, Runner, Work};
use crate::automation::first_fetch::await_files;
use crate::model::argument::{given, words};
use crate::model::{RelPath, Value};
use crate::render::jinja::Args;
use crate::source::Directory;
use crate::store::disk;

const ENDINGS: [&str; 4] = [".py", ".pyx", ".so", ".zip"];

/// Each row has the end of a runner's name, its key in the result of `sync_all`, and its folder.
macro_rules! kinds {
    ($($name:literal $key:literal $folder:literal,)*) => {
        const KINDS: &[(&str, &str)] = &[$(($key, $folder)),*];

        pub const RUNNERS: &[Runner] = &[
            Runner {
                usage: "saltutil.sync_all saltenv=base extmod_whitelist=None extmod_blacklist=None",
                summary: "Copies the site's own modules of every kind from the state tree",
                run: Work::Value(sync_all),
            },
            $(Runner {
                usage: concat!("saltutil.sync_", $name, " saltenv=base extmod_whitelist=None extmod_blacklist=None"),
                summary: concat!("Copies the modules in salt://_", $folder),
                run: Work::Value(|context, args| sync(context, &args, $folder)),
            }),*
        ];
    };
}

kinds! {
    "clouds" "clouds" "clouds",
    "modules" "modules" "modules",
    "states" "states" "states",
    "grains" "grains" "grains",
    "renderers" "renderers" "renderers",
    "returners" "returners" "returners",
    "output" "output" "output",
    "proxymodules" "proxymodules" "proxy",
    "runners" "runners" "runners",
    "wheel" "wheel" "wheel",
    "engines" "engines" "engines",
    "thorium" "thorium" "thorium",
    "queues" "queues" "queues",
    "pillar" "pillar" "pillar",
    "utils" "utils" "utils",
    "sdb" "sdb" "sdb",
    "cache" "cache" "cache",
    "fileserver" "fileserver" "fileserver",
    "tops" "tops" "tops",
    "eauth_tokens" "tokens" "tokens",
    "serializers" "serializers" "serializers",
    "executors" "executors" "executors",
    "wrapper" "wrapper" "wrapper",
    "roster" "roster" "roster",
}

fn sync_all<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let synced = context.arena.empty_dict();
    for &(key, kind) in
        KINDS.iter().filter(|(key, _)| *key != "wrapper" || context.master.salt_release.as_str() >= "3007")
    {
        synced.insert(key, sync(context, &args, kind)?);
    }
    Ok(synced.into())
}

/// Gives the modules that are new or have changed. Those that the state tree no longer has are removed.
fn sync<'a>(context: &Context<'a>, args: &Args<'a>, kind: &str) -> Outcome<'a> {
    let [saltenvs, whitelist, blacklist] =
        args.bind(context.name, ["saltenv", "extmod_whitelist", "extmod_blacklist"], 0)?;
    let opts = context.config.usable_opts(context.arena);
    let names_in = |argument: Option<Value<'a>>, option| match given(argument).or_else(|| opts.field(option)) {
        Some(Value::Dict(by_kind)) if by_kind.field(kind).is_some_and(Value::is_none) => {
            Err(format!("{option} has '{kind}' without a list of names"))
        }
        Some(Value::Dict(by_kind)) => Ok(words(by_kind.field(kind)).or(by_kind.field(kind).map(|_| Vec::new()))),
        Some(names @ Value::Str(_)) => Ok(words(Some(names))),
        Some(other) if other.is_truthy() => Err(format!("{option} must be a mapping, or names separated by commas")),
        _ => Ok(None),
    };
    let [whitelist, blacklist] = [names_in(whitelist, "extmod_whitelist")?, names_in(blacklist, "extmod_blacklist")?];
    let folder =
        Path::new(&opts.field("extension_modules").map(|path| path.to_string()).unwrap_or_default()).join(kind);
    if !folder.is_absolute() {
        return Err("extension_modules must be an absolute path".into());
    }
    await_files(context.master)?;
    let source = format!("_{kind}/");
    let mut wanted = BTreeSet::new();
    let mut changed = Vec::new();
    for saltenv in words(saltenvs).unwrap_or(vec!["base".into()]) {
        for path in context.master.files.files_below(&saltenv, &source)? {
            let inner = RelPath::new(&path[source.len()..]).map_err(|error| error.to_string())?;
            let Some(stem) = ENDINGS.iter().find_map(|ending| inner.as_str().strip_suffix(ending)) else { continue };
            let name = stem.replace('/', ".");
            if whitelist.as_ref().is_some_and(|names| !names.contains(&name))
                || blacklist.iter().flatten().any(|it| *it == name)
            {
                continue;
            }
            let content = context.master.files.read(&saltenv, &path)?;
            if install(&folder.join(inner.as_str()), &content).map_err(|error| error.to_string())? {
                changed.push(format!("{kind}.{name}"));
            }
            wanted.insert(inner.to_string());
        }
    }
    if opts.field("clean_dynamic_modules") == Some(true.into()) {
        remove_others(&Directory::new(folder, false, &context.config.limits), &wanted)?;
    }
    context.master.python.tend();
    Ok(context.arena.strs(changed))
}

/// Says whether the file was not like that already.
fn install(path: &Path, content: &[u8]) -> Result<bool, disk::Error> {
    if fs::read(path).is_ok_and(|present| present == content) {
        return Ok(false);
    }
    path.parent().map(disk::make_private_dir).transpose()?;
    disk::replace(path, content, disk::PRIVATE, disk::Survives::Kill).map(|_| true)
}

fn remove_others(folder: &Directory, wanted: &BTreeSet<String>) -> Result<(), String> {
    let mut folders = Vec::new();
    folder.walk(|entry| {
        let path = folder.path().join(entry.path);
        // As in Salt, a checkout keeps its `.git`.
        if entry.is_dir && entry.path.starts_with('.') {
            return Ok(false);
        }
        if entry.is_dir {
            folders.push(path);
        } else if !wanted.contains(entry.path) {
            fs::remove_file(&path).map_err(|error| format!("cannot remove {}: {error}", path.display()))?;
        }
        Ok(!entry.is_link)
    })?;
    // Only the empty ones go, the innermost first.
    folders.iter().rev().for_each(|path| _ = fs::remove_dir(path));
    Ok(())
}
