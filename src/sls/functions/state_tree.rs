//! The functions of `slsutil` and `defaults` that read files. As in Salt, relative paths are those of the state tree.

use super::arguments::{dict, text, text_or};
use super::{Function, Outcome};
use crate::model::argument::{given, listed};
use crate::model::text::{normalize_path, shorten, without_bom};
use crate::model::{RelPath, Value, budget, json, lookup};
use crate::render::FailureKind;
use crate::render::jinja::{Args, SourceFile, TemplateHost};
use crate::sls::environment::{Environment, Root};
use crate::sls::location::{Location, Node, join, split};
use crate::sls::scope::Scope;
use crate::yaml::{self, Dialect};

const RENDERER: &str = "slsutil.renderer";

pub const FUNCTIONS: &[(&str, Function)] = &[
    (RENDERER, render),
    ("slsutil.file_exists", |scope, args| exists(scope, "slsutil.file_exists", &[Node::File], args)),
    ("slsutil.dir_exists", |scope, args| exists(scope, "slsutil.dir_exists", &[Node::Directory], args)),
    ("slsutil.path_exists", |scope, args| exists(scope, "slsutil.path_exists", &[Node::File, Node::Directory], args)),
    ("slsutil.findup", find_up),
    ("defaults.get", default_of_formula),
];

fn tree(scope: &Scope<'_, '_>, saltenv: Option<Value<'_>>) -> Result<Environment, String> {
    Environment::of_file_roots(scope.run, text_or("saltenv", saltenv, "base")?)
}

fn has(scope: &Scope<'_, '_>, tree: &Environment, path: &str, wanted: &[Node]) -> Result<bool, String> {
    // Salt searches its listing, which has each path in one spelling.
    let Some(path) = RelPath::new(path).ok().filter(|tidy| tidy.as_str() == path) else { return Ok(false) };
    for root in &tree.roots {
        let node = match root.snapshot.origin() {
            Some(_) => node_in_gitfs(root, &path)?,
            None if scope.run.config.file_ignore.matches(path.as_str()) => None,
            None => Location::new(scope.compilation, &join(&root.path, path.as_str()))?.node()?,
        };
        if node.is_some_and(|node| wanted.contains(&node)) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn node_in_gitfs(root: &Root, path: &RelPath) -> Result<Option<Node>, String> {
    budget::spend(50);
    let folder = match root.inner(path) {
        Some(inner) if root.snapshot.lists_file(&inner)? => return Ok(Some(Node::File)),
        Some(inner) => Some(inner),
        None if root.mountpoint.as_ref() == Some(path) => None,
        None => return Ok(None),
    };
    Ok(root.snapshot.lists_folder(folder.as_ref())?.then_some(Node::Directory))
}

fn exists<'a>(scope: &Scope<'_, 'a>, function: &str, wanted: &[Node], args: Args<'a>) -> Outcome<'a> {
    let ([path], [saltenv]) = args.split(function, ["path"], ["saltenv"])?;
    Ok(has(scope, &tree(scope, saltenv)?, text("path", path)?, wanted)?.into())
}

fn find_up<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let ([start, names], [saltenv]) = args.split("slsutil.findup", ["startpath", "filenames"], ["saltenv"])?;
    let tree = tree(scope, saltenv)?;
    let start = text_or("startpath", Some(start), "")?;
    let exists = |path: &str| has(scope, &tree, path, &[Node::File, Node::Directory]);
    let start = if start.is_empty() { String::new() } else { normalize_path(start) };
    if !start.is_empty() && !exists(&start)? {
        return Err(format!("file_roots has no '{}' to start from", shorten(&start)).into());
    }
    for folder in std::iter::successors(Some(start.as_str()), |folder| (!folder.is_empty()).then(|| split(folder).0)) {
        for name in listed(names) {
            let path = normalize_path(&join(folder, text("filenames", name)?));
            if exists(&path)? {
                return Ok(scope.arena.str(path));
            }
        }
    }
    Err(format!("file_roots has no {names:?} in or above '{}'", shorten(&start)).into())
}

fn read<'a>(scope: &Scope<'_, 'a>, tree: &Environment, path: &str) -> Result<Option<SourceFile<'a>>, String> {
    let path = RelPath::new(path).map_err(|error| error.to_string())?;
    Ok(tree.read(scope.run, &path).map_err(|failure| failure.headline())?.map(|file| file.source))
}

fn default_of_formula<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let ([key], [default]) = args.split("defaults.get", ["key"], ["default"])?;
    let key = text("key", key)?;
    let tree = tree(scope, None)?;
    let (formula, key) = key.split_once(':').unwrap_or((key, ""));
    let at = |file: SourceFile<'_>, offset: usize, problem: &str| {
        let line = file.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
        format!("{}:{line}: {problem}", file.name)
    };
    let all = if let Some(file) = read(scope, &tree, &format!("{formula}/defaults.yaml"))? {
        let loaded = yaml::load(scope.arena, without_bom(file.text), Dialect::Plain);
        Some(loaded.map_err(|error| at(file, error.offset, &error.problem))?)
    } else if let Some(file) = read(scope, &tree, &format!("{formula}/defaults.json"))? {
        Some(json::parse(scope.arena, without_bom(file.text)).map_err(|error| at(file, error.offset, error.problem))?)
    } else {
        None
    };
    let all = Value::from(all.map(|all| if all.is_truthy() { all } else { scope.arena.empty_dict().into() }));
    Ok(if key.is_empty() { all } else { lookup::traverse(all, key, ":").or(default).unwrap_or("".into()) })
}

fn render<'a>(scope: &Scope<'_, 'a>, mut args: Args<'a>) -> Outcome<'a> {
    // Each nested render takes much more stack than a level of a template does.
    let _levels: [_; 16] = std::array::from_fn(|_| budget::descend());
    const OWN: [&str; 5] = ["path", "string", "default_renderer", "saltenv", "sls"];
    let extra = args.named.extract_if(.., |(name, _)| !OWN.contains(name));
    let variables = scope.arena.dict(extra.collect::<Vec<_>>());
    let [path, string, pipeline, saltenv, sls] = args.bind(RENDERER, OWN, 0)?;
    given(variables.field("context")).map(|context| dict("context", context)).transpose()?;
    let tree = tree(scope, saltenv)?;
    let sls = text_or("sls", sls, "")?;
    let (file, path) = match (text_or("path", path, "")?, text_or("string", string, "")?) {
        ("", "") => return Err("it needs a path or a string".into()),
        ("", text) => (SourceFile { name: ":string:", text }, ":string:"),
        (path, "") => match fetch(scope, &tree, path)? {
            Some(file) => (file, path),
            // Real trees rely on this for a host's optional file.
            None => {
                scope.warn(&format!("{RENDERER} gives no data, since there is no file {}", shorten(path)));
                return Ok(scope.arena.empty_dict().into());
            }
        },
        _ => return Err("it takes a path or a string, not both".into()),
    };
    let inner = Scope::new(scope.compilation, Some(&tree), file);
    let pipeline = text_or("default_renderer", pipeline, "jinja|yaml")?;
    let document = inner.variables(sls, Some(path), Some(variables)).and_then(|variables| {
        // Salt loads these renderers without the pillar.
        variables.insert("pillar", scope.arena.empty_dict().into());
        inner.render(pipeline, variables, !sls.is_empty())
    });
    let failure = match document {
        Ok(document) => return Ok(document.value),
        Err(failure) => failure,
    };
    scope.inner_abort.set(failure.abort.clone());
    // Of many nested renders, the innermost names the place.
    let cause = if failure.kind == FailureKind::NestedAbort { failure.cause } else { failure.headline() };
    Err(cause.into())
}

fn fetch<'a>(scope: &Scope<'_, 'a>, own_tree: &Environment, url: &str) -> Result<Option<SourceFile<'a>>, String> {
    if let Some(path) = url.strip_prefix("salt://") {
        return match path.split_once("?saltenv=") {
            Some((path, saltenv)) => read(scope, &Environment::of_file_roots(scope.run, saltenv)?, path),
            None => read(scope, own_tree, path),
        };
    }
    match url.strip_prefix("file://").unwrap_or(url) {
        path if path.starts_with('/') => scope.load_absolute(path),
        _ => Err("the path must be absolute, or start with salt://".into()),
    }
}
