//! One thing that an operator should know about the configuration.

use std::fmt;
use std::path::{Path, PathBuf};

/// It prints as `path:line: message`, as far as the location is known.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Diagnostic {
    pub severity: Severity,
    /// `None` if no file is to blame, as for an option that has its default.
    pub location: Option<Location>,
    pub message: String,
}

/// How much a [`Diagnostic`] matters.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Severity {
    /// What is configured cannot work. It makes `master check` fail.
    Error,
    /// It works, but probably not as it was meant to.
    Warning,
    /// Nothing is wrong, but it works otherwise than in Salt.
    Note,
}

/// A file, or one line of it.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Location {
    /// As messages show it.
    pub path: String,
    /// Counted from 1.
    pub line: Option<u32>,
}

impl Diagnostic {
    pub fn new(severity: Severity, message: impl Into<String>) -> Self {
        Diagnostic { severity, location: None, message: message.into() }
    }

    pub fn error(message: impl Into<String>) -> Self {
        Diagnostic::new(Severity::Error, message)
    }

    pub fn warning(message: impl Into<String>) -> Self {
        Diagnostic::new(Severity::Warning, message)
    }

    /// Takes a location, or an `Option` of one.
    pub fn at<'l>(self, location: impl Into<Option<&'l Location>>) -> Self {
        Diagnostic { location: location.into().cloned(), ..self }
    }

    /// The path and the line, if both are known.
    pub fn line(&self) -> Option<(&str, u32)> {
        let location = self.location.as_ref()?;
        Some((&location.path, location.line?))
    }
}

impl Location {
    pub fn of_file(path: &Path) -> Self {
        Location { path: path.display().to_string(), line: None }
    }
}

/// Puts diagnostics in the order of `files` and of their lines, each once. Those without a line come first.
pub(super) fn sort(diagnostics: &mut Vec<Diagnostic>, files: &[PathBuf]) {
    let mut seen = foldhash::HashSet::default();
    diagnostics.retain(|diagnostic| seen.insert(diagnostic.clone()));
    diagnostics.sort_by_cached_key(|diagnostic| {
        let (path, line) = diagnostic.line()?;
        Some((files.iter().position(|file| file.as_os_str() == path), line))
    });
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(location) = &self.location {
            write!(out, "{location}: ")?;
        }
        out.write_str(&self.message)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(out, "{}:{line}", self.path),
            None => out.write_str(&self.path),
        }
    }
}

/// Plain text is an error without a location.
impl From<String> for Diagnostic {
    fn from(message: String) -> Self {
        Diagnostic::error(message)
    }
}

/// For a caller that only prints it.
impl From<Diagnostic> for String {
    fn from(diagnostic: Diagnostic) -> Self {
        diagnostic.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_comes_from_the_location_and_not_from_the_text() {
        let at = |path: &str, line| Diagnostic::error("wrong").at(&Location { path: path.into(), line: Some(line) });
        let mut all = vec![at("a: b", 1), at("z", 10), at("z", 9), at("z", 10), Diagnostic::error("z:99: quoted")];
        sort(&mut all, &["z".into(), "a: b".into()]);
        let printed: Vec<_> = all.iter().map(Diagnostic::to_string).collect();
        assert_eq!(printed, ["z:99: quoted", "z:9: wrong", "z:10: wrong", "a: b:1: wrong"]);
    }
}
