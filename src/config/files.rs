//! Finds and reads the configuration files, and lays them over each other as Salt does.

use std::path::{Path, PathBuf};
use std::{fs, io};

use foldhash::HashMap;

use crate::model::text::harmless;
use crate::model::{Arena, Dict, Value, merge};
use crate::yaml::{self, Dialect, KeyOffsets};

const DEFAULT_PATHS: [&str; 2] = ["/etc/master", "/etc/salt/master"];
const DEFAULT_INCLUDE: &str = "master.d/*.conf";
const MAX_FILE_BYTES: u64 = 16 << 20;

pub struct Files<'a> {
    arena: &'a Arena,
    pub main: PathBuf,
    /// What the operator set.
    pub options: &'a Dict<'a>,
    /// `path:line` of each option, and of each of ours as `saltern: name`.
    pub places: HashMap<String, String>,
    pub read: Vec<PathBuf>,
    pub faults: Vec<String>,
    pub warnings: Vec<String>,
}

impl<'a> Files<'a> {
    pub fn read(arena: &'a Arena, path: Option<&Path>) -> Result<Self, String> {
        let mut files = Files {
            arena,
            main: main_file(path)?,
            options: arena.empty_dict(),
            places: HashMap::default(),
            read: Vec::new(),
            faults: Vec::new(),
            warnings: Vec::new(),
        };
        let main = files.main.clone();
        if main.exists() {
            files.options = files.one(&main);
        }
        let default_include = files.options.field("default_include").unwrap_or(DEFAULT_INCLUDE.into());
        let include = files.options.field("include").unwrap_or(Value::None);
        for (patterns, is_expected) in [(default_include, false), (include, true)] {
            files.options.update(files.included(patterns, is_expected, &mut vec![main.clone()]));
        }
        Ok(files)
    }

    /// Included files merge with each other, lists too; then each key replaces the includer's.
    fn included(&mut self, patterns: Value<'a>, is_expected: bool, includers: &mut Vec<PathBuf>) -> &'a Dict<'a> {
        let merged = self.arena.empty_dict();
        let includer = includers.last().cloned().unwrap_or_default();
        for pattern in patterns.as_items().unwrap_or_else(|| vec![patterns]).into_iter().filter(|item| item.is_truthy())
        {
            let Some(pattern) = pattern.as_str() else {
                self.faults.push(format!("{}: include takes a path or a list of paths", includer.display()));
                continue;
            };
            let paths = self.matching(pattern, includer.parent().unwrap_or(Path::new("/")));
            if paths.is_empty() && is_expected {
                self.warnings.push(format!("{}: include '{}' matches no file", includer.display(), harmless(pattern)));
            }
            for path in paths {
                if includers.iter().any(|outer| fs::canonicalize(outer).ok() == fs::canonicalize(&path).ok()) {
                    self.faults.push(format!("{}: includes {}, which includes it", includer.display(), path.display()));
                    continue;
                }
                let options = self.one(&path);
                includers.push(path);
                options.update(self.included(options.field("include").unwrap_or(Value::None), is_expected, includers));
                includers.pop();
                merge::update(self.arena, merged, options, true);
            }
        }
        merged
    }

    fn matching(&mut self, pattern: &str, folder: &Path) -> Vec<PathBuf> {
        let (folder, pattern) = match (pattern.strip_prefix("~/"), std::env::var_os("HOME")) {
            (Some(below_home), Some(home)) => (PathBuf::from(home), below_home),
            _ => (folder.to_owned(), pattern),
        };
        let whole = Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(pattern);
        expand_glob(&whole.to_string_lossy()).unwrap_or_else(|fault| {
            self.faults.push(fault);
            Vec::new()
        })
    }

    fn one(&mut self, path: &Path) -> &'a Dict<'a> {
        self.read.push(path.to_owned());
        self.parse(path).unwrap_or_else(|fault| {
            self.faults.push(fault);
            self.arena.empty_dict()
        })
    }

    fn parse(&mut self, path: &Path) -> Result<&'a Dict<'a>, String> {
        let bytes = read_limited(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        let place = |offset: usize| {
            format!("{}:{}", path.display(), 1 + bytes[..offset].iter().filter(|&&byte| byte == b'\n').count())
        };
        let text = std::str::from_utf8(&bytes)
            .map_err(|error| format!("{}: the file is not UTF-8", place(error.valid_up_to())))?;
        let mut offsets = KeyOffsets::default();
        let options = match yaml::load_with_offsets(self.arena, text, Dialect::Plain, Some(&mut offsets)) {
            Ok(Value::Dict(options)) => options,
            Ok(nothing) if !nothing.is_truthy() => self.arena.empty_dict(),
            Ok(other) => {
                return Err(format!("{}: expected 'option: value' lines, not a {}", place(0), other.type_name()));
            }
            Err(error) => return Err(format!("{}: {error}", place(error.offset))),
        };
        let ours = options.field("saltern").and_then(Value::as_dict);
        for (prefix, dict) in [("", options)].into_iter().chain(ours.map(|ours| ("saltern: ", ours))) {
            for key in dict.keys() {
                self.places.insert(format!("{prefix}{key}"), place(offsets.of(dict, key).unwrap_or(0)));
            }
        }
        Ok(options)
    }
}

fn main_file(path: Option<&Path>) -> Result<PathBuf, String> {
    let candidates = path.map_or_else(|| DEFAULT_PATHS.map(Path::new).to_vec(), |path| vec![path]);
    for candidate in &candidates {
        let candidate =
            std::path::absolute(candidate).map_err(|error| format!("'{}': {error}", candidate.display()))?;
        let named_folder = candidate.is_dir();
        let file = if named_folder { candidate.join("master") } else { candidate };
        // Salt's packages leave a `master.d` that works without a main file.
        let may_be_absent = named_folder || (path.is_none() && file == Path::new(DEFAULT_PATHS[1]));
        let exists = file.try_exists().map_err(|error| format!("cannot read {}: {error}", file.display()))?;
        if exists || (may_be_absent && file.with_file_name("master.d").is_dir()) {
            return Ok(file);
        }
    }
    let tried: Vec<_> = candidates.iter().map(|path| path.display().to_string()).collect();
    Err(format!("there is no configuration at {}; name the file or its directory with -c", tried.join(" or ")))
}

fn read_limited(path: &Path) -> io::Result<Vec<u8>> {
    match fs::metadata(path)? {
        metadata if !metadata.is_file() => Err(io::Error::other("it is not a regular file")),
        metadata if metadata.len() > MAX_FILE_BYTES => {
            Err(io::Error::other(format!("it is over {MAX_FILE_BYTES} bytes")))
        }
        _ => fs::read(path),
    }
}

/// The paths that match, sorted. As in a shell, `*` does not match a leading dot.
pub fn expand_glob(pattern: &str) -> Result<Vec<PathBuf>, String> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let mut single_stars = pattern.to_owned();
    while single_stars.contains("**") {
        single_stars = single_stars.replace("**", "*");
    }
    let paths =
        glob::glob_with(&single_stars, options).map_err(|error| format!("'{}': {}", harmless(pattern), error.msg))?;
    paths
        .map(|path| path.map_err(|error| format!("cannot read {}: {}", error.path().display(), error.error())))
        .collect()
}
