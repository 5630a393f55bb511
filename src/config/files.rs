//! Finds and reads the configuration files, and lays them over each other as Salt does.
//!
//! In Salt 3007: `salt.config.include_config`.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::places::{Lines, Places};
use super::reader::as_entries;
use super::{Diagnostic, Location};
use crate::model::argument::listed;
use crate::model::text::{sanitize, shorten};
use crate::model::{Arena, Dict, Value, merge};
use crate::yaml::{self, Dialect, KeyOffsets};

const SALTS_FILE: &str = "/etc/salt/master";
const DEFAULT_PATHS: [&str; 2] = ["/etc/master", SALTS_FILE];
const DEFAULT_INCLUDE: &str = "master.d/*.conf";
const MAX_FILE_BYTES: u64 = 16 << 20;
const OURS: &str = "saltern";
const SALT_CONFIG: &str = "salt_config";

/// The whole configuration, as the operator set it.
pub struct Files<'a> {
    pub main: PathBuf,
    pub options: &'a Dict<'a>,
    pub places: Places,
    pub read: Vec<PathBuf>,
    /// Whether every file could be read.
    pub is_whole: bool,
    /// Whether those that include the others could.
    pub has_main_file: bool,
    pub faults: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
}

/// A main file and those that it includes.
struct Family<'a> {
    arena: &'a Arena,
    main: PathBuf,
    options: &'a Dict<'a>,
    /// In the order in which they were read.
    members: Vec<Member<'a>>,
    faults: Vec<Diagnostic>,
    warnings: Vec<Diagnostic>,
}

struct Member<'a> {
    path: PathBuf,
    salt_options: Vec<String>,
    /// What it has under `saltern:`.
    ours: &'a Dict<'a>,
    places: Places,
    is_read: bool,
}

impl<'a> Files<'a> {
    /// As if `main` had just these.
    pub fn of_options(main: PathBuf, options: &'a Dict<'a>) -> Self {
        let (places, read, faults, warnings) = Default::default();
        Files { main, options, places, read, is_whole: true, has_main_file: true, faults, warnings }
    }

    pub fn read(arena: &'a Arena, path: Option<&Path>) -> Result<Self, Diagnostic> {
        let first = named_file(path)?;
        let mut family = Family::read(arena, first.clone());
        let mut read: Vec<_> = family.members.iter().map(|member| member.path.clone()).collect();
        if let Some(main) = family.salt_config()? {
            let salts = Family::read(arena, main);
            read.retain(|path| !salts.has(path));
            read.extend(salts.members.iter().map(|member| member.path.clone()));
            family = family.standing_for(salts);
        }
        let ours = arena.empty_dict();
        let mut places = Places::default();
        for member in &family.members {
            merge::update(arena, ours, member.ours, true);
            places.update(&member.places);
        }
        if family.options.remove(OURS).is_some() || !ours.is_empty() {
            family.options.insert(OURS, ours.into());
        }
        let is_whole = family.members.iter().all(|member| member.is_read);
        let has_main_file =
            family.members.iter().all(|member| member.is_read || ![&first, &family.main].contains(&&member.path));
        let Family { main, options, faults, warnings, .. } = family;
        Ok(Files { main, options, places, read, is_whole, has_main_file, faults, warnings })
    }
}

impl<'a> Family<'a> {
    fn read(arena: &'a Arena, main: PathBuf) -> Self {
        let options = arena.empty_dict();
        let members = Vec::new();
        let mut family = Family { arena, main: main.clone(), options, members, faults: vec![], warnings: vec![] };
        if main.symlink_metadata().is_ok() {
            family.options = family.one(&main);
        }
        let default_include = family.options.field("default_include").unwrap_or(DEFAULT_INCLUDE.into());
        let include = family.options.field("include").unwrap_or(Value::None);
        for (option, patterns) in [("default_include", default_include), ("include", include)] {
            let place = family.place_in_file(0, option);
            let included = family.included(patterns, &place, option == "include", &mut vec![main.clone()]);
            family.options.update(included);
        }
        family
    }

    /// The file that `saltern: salt_config` names, if it or its `master.d` exists.
    fn salt_config(&mut self) -> Result<Option<PathBuf>, Diagnostic> {
        let setting = self.members.iter().rev().find_map(|member| Some((member, member.ours.field(SALT_CONFIG)?)));
        // A value that is no text is refused when the settings are read.
        let Some((member, Value::Str(name))) = setting.filter(|(_, value)| value.is_truthy()) else {
            return Ok(None);
        };
        let option = format!("{OURS}: {SALT_CONFIG}");
        let place = member.place_of(&option);
        let path = self.main.with_file_name("").join(name);
        let found =
            main_file(&path, true).map_err(|problem| Diagnostic::error(format!("{option}: {problem}")).at(&place))?;
        if found.is_none() && path != Path::new(SALTS_FILE) {
            let main = self.main.display();
            let message = format!("{option} names '{}', which is not there, so {main} is the main file", shorten(name));
            self.warnings.push(Diagnostic::warning(message).at(&place));
        }
        Ok(found)
    }

    /// Salt's files, and after them ours, which may hold only our own settings.
    fn standing_for(mut self, mut salts: Family<'a>) -> Self {
        let main = salts.main.display().to_string();
        let mut faults = self.faults;
        let is_shared = |member: &Member<'_>| self.members.iter().any(|own| is_same_file(&own.path, &member.path));
        for member in salts.members.iter().filter(|member| member.ours.contains(SALT_CONFIG.into())) {
            if !is_shared(member) {
                let option = format!("{OURS}: {SALT_CONFIG}");
                let warning = Diagnostic::warning(format!("{option} is not followed a second time"));
                salts.warnings.push(warning.at(&member.place_of(&option)));
            }
        }
        self.members.retain(|member| !salts.has(&member.path));
        for member in &self.members {
            for name in &member.salt_options {
                let message = format!(
                    "{} must be in {main} or its master.d, where Salt's own tools see it; \
                     with {SALT_CONFIG}, only {OURS}: is read here",
                    shorten(name)
                );
                faults.push(Diagnostic::error(message).at(&member.place_of(name)));
            }
        }
        salts.faults.retain(|fault| !faults.contains(fault));
        salts.faults.splice(..0, faults);
        salts.members.extend(self.members);
        salts
    }

    fn has(&self, path: &Path) -> bool {
        self.members.iter().any(|member| is_same_file(&member.path, path))
    }

    fn place_in_file(&self, index: usize, option: &str) -> Location {
        self.members.get(index).map_or_else(|| Location::of_file(&self.main), |member| member.place_of(option))
    }

    /// Included files merge with each other, lists too; then each key replaces the includer's.
    fn included(
        &mut self,
        patterns: Value<'a>,
        place: &Location,
        is_expected: bool,
        includers: &mut Vec<PathBuf>,
    ) -> &'a Dict<'a> {
        let merged = self.arena.empty_dict();
        let folder = includers.last().map(|includer| includer.with_file_name("")).unwrap_or_default();
        for pattern in listed(patterns).into_iter().filter(|item| item.is_truthy()) {
            let Some(pattern) = pattern.as_str() else {
                self.faults.push(Diagnostic::error("include takes a path or a list of paths").at(place));
                continue;
            };
            let paths = matching(pattern, &folder).unwrap_or_else(|fault| {
                self.faults.push(Diagnostic::error(fault).at(place));
                Vec::new()
            });
            if paths.is_empty() && is_expected {
                let message = format!("include '{}' matches no file", sanitize(pattern));
                self.warnings.push(Diagnostic::warning(message).at(place));
            }
            for path in paths {
                if includers.iter().any(|outer| is_same_file(outer, &path)) {
                    let message = format!("includes {}, which includes it", path.display());
                    self.faults.push(Diagnostic::error(message).at(place));
                    continue;
                }
                let options = self.one(&path);
                let place = self.place_in_file(self.members.len() - 1, "include");
                includers.push(path);
                let patterns = options.field("include").unwrap_or(Value::None);
                options.update(self.included(patterns, &place, is_expected, includers));
                includers.pop();
                merge::update(self.arena, merged, options, true);
            }
        }
        merged
    }

    fn one(&mut self, path: &Path) -> &'a Dict<'a> {
        let parsed = parse(self.arena, path);
        let is_read = parsed.is_ok();
        let (options, places) = parsed.unwrap_or_else(|fault| {
            self.faults.push(fault);
            (self.arena.empty_dict(), Places::default())
        });
        let salt_options = options.keys().map(|key| key.to_string()).filter(|name| name != OURS).collect();
        let member = Member { path: path.to_owned(), salt_options, ours: self.arena.empty_dict(), places, is_read };
        // A copy, since merging the files changes their values.
        match as_entries(merge::deep_copy(self.arena, options.field(OURS).unwrap_or(Value::None))) {
            Some(entries) => {
                entries.into_iter().for_each(|(key, value)| _ = member.ours.insert(self.arena.str(key), value))
            }
            None => self.faults.push(Diagnostic::error(format!("{OURS} must be a mapping")).at(&member.place_of(OURS))),
        }
        self.members.push(member);
        options
    }
}

impl Member<'_> {
    fn place_of(&self, name: &str) -> Location {
        self.places.of(name).cloned().unwrap_or_else(|| Location::of_file(&self.path))
    }
}

fn parse<'a>(arena: &'a Arena, path: &Path) -> Result<(&'a Dict<'a>, Places), Diagnostic> {
    let bytes = read_limited(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let lines = Lines::new(path, &bytes);
    let text = std::str::from_utf8(&bytes).map_err(|error| {
        Diagnostic::error("the file is not UTF-8; save it as UTF-8").at(&lines.place(error.valid_up_to()))
    })?;
    let mut offsets = KeyOffsets::default();
    match yaml::load_with_offsets(arena, text, Dialect::Plain, Some(&mut offsets)) {
        Ok(Value::Dict(options)) => Ok((options, Places::in_file(options, &offsets, &lines))),
        Ok(nothing) if !nothing.is_truthy() => Ok((arena.empty_dict(), Places::default())),
        Ok(other) => {
            let blank = text.split_inclusive('\n').take_while(|line| line.trim().is_empty() || line.starts_with('#'));
            let place = lines.place(blank.map(str::len).sum());
            Err(Diagnostic::error(format!("expected 'option: value' lines, not a {}", other.type_name())).at(&place))
        }
        Err(error) => Err(Diagnostic::error(error.problem).at(&lines.place(error.offset))),
    }
}

/// The file that `-c` names, or the first of the defaults that exists.
pub fn named_file(path: Option<&Path>) -> Result<PathBuf, String> {
    let candidates = path.map_or_else(|| DEFAULT_PATHS.map(Path::new).to_vec(), |path| vec![path]);
    for candidate in &candidates {
        if let Some(file) = main_file(candidate, *candidate == Path::new(SALTS_FILE))? {
            return Ok(file);
        }
    }
    let tried: Vec<_> = candidates.iter().map(|path| path.display().to_string()).collect();
    Err(format!("there is no configuration at {}; name the file or its directory with -c", tried.join(" or ")))
}

/// `path` is the file or its directory. Salt works with a `master.d` and no main file.
fn main_file(path: &Path, may_be_absent: bool) -> Result<Option<PathBuf>, String> {
    let path = std::path::absolute(path).map_err(|error| format!("'{}': {error}", path.display()))?;
    let is_folder = path.is_dir();
    let file = if is_folder { path.join("master") } else { path };
    let exists = file.try_exists().map_err(|error| format!("cannot read {}: {error}", file.display()))?;
    let has_folder = (may_be_absent || is_folder) && file.with_file_name("master.d").is_dir();
    Ok((exists || file.is_symlink() || has_folder).then_some(file))
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    one == other || fs::canonicalize(one).is_ok_and(|one| fs::canonicalize(other).is_ok_and(|other| one == other))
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

fn matching(pattern: &str, folder: &Path) -> Result<Vec<PathBuf>, String> {
    let (folder, pattern) = match (pattern.strip_prefix("~/"), std::env::var_os("HOME")) {
        (Some(below_home), Some(home)) => (PathBuf::from(home), below_home),
        _ => (folder.to_owned(), pattern),
    };
    expand_glob(&Path::new(&glob::Pattern::escape(&folder.to_string_lossy())).join(pattern).to_string_lossy())
}

/// The paths that match, sorted. As in a shell, `*` does not match a leading dot.
pub fn expand_glob(pattern: &str) -> Result<Vec<PathBuf>, String> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let mut single_stars = pattern.to_owned();
    while single_stars.contains("**") {
        single_stars = single_stars.replace("**", "*");
    }
    let paths =
        glob::glob_with(&single_stars, options).map_err(|error| format!("'{}': {}", sanitize(pattern), error.msg))?;
    paths
        .map(|path| path.map_err(|error| format!("cannot read {}: {}", error.path().display(), error.error())))
        .collect()
}
