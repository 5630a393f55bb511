//! The reading functions of `file`, over the master's own files.

use std::os::unix::fs::MetadataExt;

use rustix::fs::{Access, access};

use super::arguments::{Parameters, keywords, text, text_or};
use super::{Function, Outcome};
use crate::model::argument::{flag, listed};
use crate::model::regex::{Flags, Regex};
use crate::model::text::{is_space, normalize_path, shorten};
use crate::model::{CallError, Value};
use crate::render::jinja::Args;
use crate::sls::location::{Location, Node, join, split};
use crate::sls::scope::Scope;

pub const FUNCTIONS: &[(&str, Function)] = &[
    ("file.basename", |_, args| Ok(split(only_path("file.basename", &args)?).1.into())),
    ("file.dirname", |_, args| Ok(split(only_path("file.dirname", &args)?).0.into())),
    ("file.normpath", |scope, args| {
        let path = only_path("file.normpath", &args)?;
        // POSIX leaves the meaning of exactly two leading slashes open, so Python keeps them.
        let extra = if path.starts_with("//") && !path.starts_with("///") { "/" } else { "" };
        Ok(scope.arena.str([extra, &normalize_path(path)].concat()))
    }),
    ("file.join", |scope, args| {
        keywords("file.join", &args, [])?;
        let (first, rest) = args.positional.split_first().ok_or("it needs a path")?;
        let add =
            |path: String, &part| Ok::<_, String>(scope.arena.text(&join(&path, text("each part", part)?)).to_owned());
        Ok(scope.arena.str(rest.iter().try_fold(text("each part", *first)?.to_owned(), add)?))
    }),
    ("file.file_exists", |scope, args| {
        Ok((locate(scope, only_path("file.file_exists", &args)?)?.node()? == Some(Node::File)).into())
    }),
    ("file.directory_exists", |scope, args| {
        Ok((locate(scope, only_path("file.directory_exists", &args)?)?.node()? == Some(Node::Directory)).into())
    }),
    ("file.is_link", |scope, args| {
        let location = locate(scope, only_path("file.is_link", &args)?)?;
        Ok(location.on_disk().and(location.is_link())?.into())
    }),
    ("file.readlink", |scope, args| {
        let ([path], [canonical]) = args.split("file.readlink", ["path"], ["canonicalize"])?;
        let location = locate(scope, text("path", path)?)?;
        let path = location.on_disk()?;
        let target =
            path.read_link().and_then(|own| if flag(canonical, false) { path.canonicalize() } else { Ok(own) });
        Ok(scope.arena.str(target.map_err(|error| location.failed(error))?.to_string_lossy()))
    }),
    ("file.readdir", |scope, args| {
        let location = locate(scope, only_path("file.readdir", &args)?)?;
        if !location.path.starts_with('/') || location.node()? != Some(Node::Directory) {
            return Err(format!("'{}' is not the absolute path of a directory", shorten(&location.path)).into());
        }
        Ok(scope.arena.strs([".", ".."].map(String::from).into_iter().chain(location.names()?)))
    }),
    ("file.read", |scope, args| {
        let ([path], [binary]) = args.split("file.read", ["path"], ["binary"])?;
        let location = Location::new(scope.compilation, text("path", path)?)?;
        Ok(if flag(binary, false) { Value::Bytes(location.read()?) } else { read_text(&location)?.into() })
    }),
    ("file.contains", |scope, args| {
        let [path, wanted] = args.exactly("file.contains", ["path", "text"])?;
        let location = locate(scope, text("path", path)?)?;
        let wanted = wanted.to_string();
        Ok((location.node()?.is_some() && read_text(&location)?.contains(wanted.trim_matches(is_space))).into())
    }),
    ("file.search", search),
    ("file.access", |scope, args| {
        let [path, mode] = args.exactly("file.access", ["path", "mode"])?;
        let mode = match text("mode", mode)? {
            "f" => Access::EXISTS,
            "r" => Access::READ_OK,
            "w" => Access::WRITE_OK,
            "x" => Access::EXEC_OK,
            _ => return Err("'mode' must be f, r, w or x".into()),
        };
        let location = locate(scope, text("path", path)?)?;
        Ok(match location.on_disk() {
            Err(_) if Access::READ_OK.contains(mode) => location.node()?.is_some().into(),
            path => access(path?, mode).is_ok().into(),
        })
    }),
    ("file.get_mode", |scope, args| {
        Ok(scope.arena.str(format!("{:04o}", metadata(scope, "file.get_mode", &args)?.mode() & 0o7777)))
    }),
    ("file.get_uid", |scope, args| Ok(i64::from(metadata(scope, "file.get_uid", &args)?.uid()).into())),
    ("file.get_gid", |scope, args| Ok(i64::from(metadata(scope, "file.get_gid", &args)?.gid()).into())),
    ("file.get_hash", |scope, args| {
        let ([path], [form, _]) = args.split("file.get_hash", ["path"], ["form", "chunk_size"])?;
        hash(scope, path, form)
    }),
    ("file.get_sum", |scope, args| {
        let ([path], [form]) = args.split("file.get_sum", ["path"], ["form"])?;
        hash(scope, path, form)
    }),
];

fn only_path<'a>(function: &str, args: &Args<'a>) -> Result<&'a str, String> {
    text("path", args.exactly(function, ["path"])?[0])
}

/// `~` is the home of the master's user.
pub fn with_home(path: &str) -> Result<String, String> {
    let Some(rest) = path.strip_prefix('~') else { return Ok(path.to_owned()) };
    let home = std::env::home_dir().filter(|_| rest.is_empty() || rest.starts_with('/'));
    let home = home.ok_or_else(|| format!("cannot tell whose home '{}' means; write the whole path", shorten(path)))?;
    Ok(format!("{}{rest}", home.display()))
}

fn locate<'s, 'a>(scope: &Scope<'s, 'a>, path: &str) -> Result<Location<'s, 'a>, String> {
    Location::new(scope.compilation, &with_home(path)?)
}

fn read_text<'a>(location: &Location<'_, 'a>) -> Result<&'a str, String> {
    Ok(location.read_source().map_err(|failure| failure.headline())?.text)
}

fn metadata<'a>(scope: &Scope<'_, 'a>, function: &str, args: &Args<'a>) -> Result<std::fs::Metadata, String> {
    let ([path], [follows]) = args.split(function, ["path"], ["follow_symlinks"])?;
    let location = locate(scope, text("path", path)?)?;
    let path = location.on_disk()?;
    if flag(follows, true) { path.metadata() } else { path.symlink_metadata() }.map_err(|error| location.failed(error))
}

fn hash<'a>(scope: &Scope<'_, 'a>, path: Value<'a>, form: Option<Value<'a>>) -> Outcome<'a> {
    super::hashutil::digest(scope.arena, text_or("form", form, "sha256")?, locate(scope, text("path", path)?)?.read()?)
}

fn search<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let mut given = Parameters::new(args, &["path", "pattern", "flags", "bufsize", "ignore_if_missing", "multiline"])?;
    let location = locate(scope, text("path", given.required("path")?)?)?;
    let mut pattern = text("pattern", given.required("pattern")?)?.to_owned();
    let (mut flags, names) = (Flags::default(), given.take("flags").unwrap_or("MULTILINE".into()));
    flags.multiline = given.flag("multiline", false);
    for name in listed(names) {
        match name.to_string().to_uppercase().as_str() {
            "0" => {}
            "I" | "IGNORECASE" | "2" => flags.ignore_case = true,
            "M" | "MULTILINE" | "8" => flags.multiline = true,
            "S" | "DOTALL" | "16" => pattern.insert_str(0, "(?s)"),
            other => return Err(CallError::needs_python(format!("the flag '{}'", shorten(other)))),
        }
    }
    // Salt's buffer changes only how much of the file is held at a time.
    given.take("bufsize");
    let may_be_missing = given.flag("ignore_if_missing", false);
    given.refuse_rest()?;
    if may_be_missing && location.node()?.is_none() {
        return Ok(false.into());
    }
    Ok(Regex::new(&pattern, flags)?.is_match(&String::from_utf8_lossy(location.read()?))?.into())
}
