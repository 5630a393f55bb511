//! `file.find`.

use super::arguments::{Parameters, text};
use super::file::with_home;
use super::{Function, Outcome};
use crate::model::regex::{Flags, Regex};
use crate::model::text::shorten;
use crate::model::wrong_type;
use crate::model::{Arena, CallError, List, budget, sort_by_key};
use crate::render::jinja::Args;
use crate::sls::location::{Location, Node, split};
use crate::sls::scope::Scope;

pub const FUNCTIONS: &[(&str, Function)] = &[("file.find", find)];

struct Search<'a> {
    arena: &'a Arena,
    /// A name must match each.
    patterns: Vec<Regex>,
    types: Option<&'a str>,
    least_depth: i64,
    most_depth: i64,
    columns: Vec<&'a str>,
    found: &'a List<'a>,
}

fn find<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let mut given = Parameters::new(args, &["path"])?;
    let start = with_home(text("path", given.required("path")?)?)?;
    let mut patterns = Vec::new();
    for name in ["name", "iname", "regex", "iregex"] {
        let Some(pattern) = given.text(name)? else { continue };
        // Salt makes a regular expression of a name's wildcards and leaves the rest as it is.
        let as_regex = || pattern.replace('.', "\\.").replace('?', ".?").replace('*', ".*") + "$";
        let pattern = if name.ends_with("name") { as_regex() } else { pattern.to_owned() };
        patterns.push(Regex::new(
            &pattern,
            Flags { ignore_case: name.starts_with('i'), anchored: true, ..Flags::default() },
        )?);
    }
    let mut depth = |name, default| {
        given
            .take(name)
            .map_or(Ok(default), |depth| depth.as_int().ok_or_else(|| wrong_type(name, "an integer", depth)))
    };
    let least_depth = depth("mindepth", 0)?;
    let most_depth = depth("maxdepth", i64::MAX)?;
    let columns =
        given.text("print")?.unwrap_or("path").split([',', ' ']).filter(|column| !column.is_empty()).collect();
    let types = given.text("type")?;
    if let Some(other) = types.unwrap_or_default().chars().find(|&c| !"fdl, ".contains(c)) {
        return Err(CallError::needs_python(format!("the type {other:?}")));
    }
    given.refuse_rest()?;

    let arena = scope.arena;
    let found = scope.arena.new_list();
    let search = Search { arena, patterns, types, least_depth, most_depth, columns, found };
    for location in Location::glob(scope.compilation, &start)? {
        search.visit(&location, 0)?;
    }
    let mut found = found.to_vec();
    sort_by_key(&mut found, false, |item| item)?;
    Ok(arena.list(found))
}

impl<'a> Search<'a> {
    fn visit(&self, location: &Location<'_, 'a>, depth: i64) -> Result<(), CallError> {
        let _level = budget::descend();
        let node = location.node()?;
        // Links are followed, so only one that leads nowhere counts as a link.
        let letter = match node {
            Some(Node::File) => "f",
            Some(Node::Directory) => "d",
            Some(Node::Special) => "?",
            None => "l",
        };
        let mut is_wanted = depth >= self.least_depth && self.types.is_none_or(|types| types.contains(letter));
        for pattern in &self.patterns {
            is_wanted = is_wanted && pattern.is_match(split(&location.path).1)?;
        }
        if is_wanted {
            let row = self.columns.iter().map(|column| self.describe(location, letter, column));
            let row = row.collect::<Result<Vec<_>, _>>()?;
            self.found.push(if let [only] = row[..] { only } else { self.arena.list(row) });
        }
        if node == Some(Node::Directory) && depth < self.most_depth && (depth == 0 || !location.is_link()?) {
            location.names()?.iter().try_for_each(|name| self.visit(&location.child(name), depth + 1))?;
        }
        Ok(())
    }

    fn describe(&self, location: &Location<'_, 'a>, letter: &'static str, column: &str) -> Outcome<'a> {
        Ok(match column {
            "path" => self.arena.str(&location.path),
            "name" => self.arena.str(split(&location.path).1),
            "type" => letter.into(),
            "md5" if letter == "f" => super::hashutil::digest(self.arena, "md5", location.read()?)?,
            "md5" => "".into(),
            "size" if letter == "f" && location.on_disk().is_err() => location.read()?.len().into(),
            "size" => (location.on_disk()?.metadata().map_err(|error| location.failed(error))?.len() as usize).into(),
            other => return Err(CallError::needs_python(format!("printing '{}'", shorten(other)))),
        })
    }
}
