//! `fileserver.*`.

use super::fetching::update_all;
use super::{Context, Outcome, Runner, Work};
use crate::automation::first_fetch::await_files;
use crate::config::backends::Backend;
use crate::fileserver::Files;
use crate::model::Value;
use crate::model::argument::{word, words};
use crate::model::text::shorten;
use crate::render::jinja::Args;

pub const RUNNERS: &[Runner] = &[
    Runner {
        usage: "fileserver.clear_cache backend=None",
        summary: "Drops what is cached of served files; the mirrors stay",
        run: Work::Value(|context, args| {
            let backends = backends(context, args.bind("fileserver.clear_cache", ["backend"], 0)?[0]);
            context.master.files.clear_caches();
            Ok(match context.master.files.backends(&backends).contains(&Backend::Gitfs) {
                true => {
                    let cleared = context.arena.strs(["The gitfs fileserver cache was successfully cleared"]);
                    context.arena.dict([("cleared", cleared)]).into()
                }
                false => "No cache was cleared".into(),
            })
        }),
    },
    Runner {
        usage: "fileserver.clear_file_list_cache saltenv=None backend=None",
        summary: "Drops the cached lists, though none can be stale",
        run: Work::Value(clear_lists),
    },
    Runner {
        usage: "fileserver.clear_lock backend=None remote=None",
        summary: "Does nothing, since no lock outlives its holder",
        run: Work::Value(|_, args| {
            args.bind("fileserver.clear_lock", ["backend", "remote"], 0)?;
            Ok("No locks were removed".into())
        }),
    },
    Runner {
        usage: "fileserver.dir_list saltenv=base backend=None",
        summary: "An environment's directories",
        run: Work::Value(|context, args| {
            Ok(context.arena.strs(listed(context, &args, "fileserver.dir_list", Files::dir_list)?))
        }),
    },
    Runner {
        usage: "fileserver.empty_dir_list saltenv=base backend=None",
        summary: "An environment's empty directories",
        run: Work::Value(|context, args| {
            Ok(context.arena.strs(listed(context, &args, "fileserver.empty_dir_list", Files::empty_dir_list)?))
        }),
    },
    Runner {
        usage: "fileserver.envs backend=None",
        summary: "The environments",
        run: Work::Value(|context, args| {
            let backends = backends(context, args.bind("fileserver.envs", ["backend"], 0)?[0]);
            await_files(context.master)?;
            let mut envs = context.master.files.envs(&backends)?;
            envs.sort();
            Ok(context.arena.strs(envs))
        }),
    },
    Runner {
        usage: "fileserver.file_list saltenv=base backend=None",
        summary: "An environment's files",
        run: Work::Value(|context, args| {
            Ok(context.arena.strs(listed(context, &args, "fileserver.file_list", Files::file_list)?))
        }),
    },
    Runner {
        usage: "fileserver.symlink_list saltenv=base backend=None",
        summary: "An environment's symbolic links, with their targets",
        run: Work::Value(|context, args| {
            let arena = context.arena;
            let links = listed(context, &args, "fileserver.symlink_list", Files::symlink_list)?;
            Ok(arena.dict(links.iter().map(|(link, target)| (arena.str(link), arena.str(target)))).into())
        }),
    },
    Runner {
        usage: "fileserver.update backend=None remotes=None",
        summary: "Fetches gitfs remotes now",
        run: Work::Value(update),
    },
];

fn update<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let [backend, chosen] = args.bind("fileserver.update", ["backend", "remotes"], 0)?;
    let backends = context.master.files.backends(&backends(context, backend));
    for backend in backends.iter().filter(|backend| matches!(backend, Backend::Python(_))) {
        context.master.files.update_foreign(backend.name())?;
    }
    if !backends.contains(&Backend::Gitfs) {
        return Ok(true.into());
    }
    let all = &context.config.gitfs.remotes;
    let chosen = words(chosen).unwrap_or_default();
    if let Some(unknown) = chosen.iter().find(|name| !all.iter().any(|entry| entry.remote.is_called(name))) {
        context.warn(format!("no gitfs remote is named '{}'", shorten(unknown)));
    }
    let wanted = all.iter().filter(|entry| chosen.is_empty() || chosen.iter().any(|name| entry.remote.is_called(name)));
    update_all(context, &wanted.map(|entry| &entry.remote).collect::<Vec<_>>());
    Ok(true.into())
}

/// Salt names the environments whose lists it had cached. We name all that were asked for.
fn clear_lists<'a>(context: &Context<'a>, args: Args<'a>) -> Outcome<'a> {
    let [saltenv, backend] = args.bind("fileserver.clear_file_list_cache", ["saltenv", "backend"], 0)?;
    await_files(context.master)?;
    let files = &context.master.files;
    let wanted = words(saltenv);
    let cleared = context.arena.empty_dict();
    files.clear_caches();
    for backend in files.backends(&backends(context, backend)) {
        let mut envs = files.envs(&[backend.name().to_owned()])?;
        envs.retain(|env| wanted.as_ref().is_none_or(|wanted| wanted.contains(env)));
        envs.sort();
        if !envs.is_empty() {
            cleared.insert(context.arena.str(backend.name()), context.arena.strs(envs));
        }
    }
    Ok(cleared.into())
}

fn listed<T>(
    context: &Context<'_>,
    args: &Args<'_>,
    name: &str,
    list: fn(&Files, &str, &[String]) -> Result<T, String>,
) -> Result<T, String> {
    let [saltenv, backend] = args.bind(name, ["saltenv", "backend"], 0)?;
    await_files(context.master)?;
    list(&context.master.files, word(saltenv).as_deref().unwrap_or("base"), &backends(context, backend))
}

fn backends(context: &Context<'_>, argument: Option<Value<'_>>) -> Vec<String> {
    let names = words(argument).unwrap_or_default();
    for name in &names {
        let backend = Backend::named(name.strip_prefix('-').unwrap_or(name));
        if !context.config.fileserver_backend.contains(&backend) {
            context.warn(format!("fileserver_backend does not list '{}'", shorten(name)));
        }
    }
    names
}
