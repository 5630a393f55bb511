//! Why a file did not render, and where its author should look.

use super::jinja::{self, Place};
use crate::model::budget::Abort;

const MOST_EXCERPT_CHARS: usize = 160;

/// Why a file did not render, with all that is known of where.
#[derive(Clone, Debug, Default)]
pub struct Failure {
    pub kind: FailureKind,
    /// The renderer, or the step of the compilation, that failed.
    pub stage: &'static str,
    pub cause: String,
    pub spot: Option<Spot>,
    /// The includes, imports and macro calls that led there, outermost first.
    pub chain: Vec<Spot>,
    /// The line as it was written.
    pub excerpt: Option<String>,
    /// The line as the failing stage saw it, where a template has changed it.
    pub rendered: Option<String>,
    /// The last line that a command gave as its reason. Minions are not told it.
    pub said: Option<String>,
    pub abort: Option<Abort>,
}

/// The failures that a caller treats in a way of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum FailureKind {
    /// A template includes, imports or extends a file that is not there.
    MissingFile,
    /// A render that this one called for ran into a limit. The cause already says where.
    NestedAbort,
    /// A set of roots has no top file.
    NoTopFile,
    #[default]
    Other,
}

/// A position in a file, as exact as it is known.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spot {
    pub path: String,
    /// The remote and commit, for a file from git.
    pub origin: Option<String>,
    pub line: Option<u32>,
    pub column: Option<u32>,
}

impl Failure {
    pub fn new(stage: &'static str, cause: impl Into<String>) -> Self {
        Failure { stage, cause: cause.into(), ..Failure::default() }
    }

    pub fn at(self, place: Place<'_>) -> Self {
        let written = place.file.text.lines().nth((place.line as usize).saturating_sub(1));
        Failure { spot: Some(place.into()), excerpt: written.map(str::to_owned), ..self }
    }

    pub fn at_some(self, place: Option<Place<'_>>) -> Self {
        place.into_iter().fold(self, Failure::at)
    }

    pub fn in_file(self, path: &str) -> Self {
        Failure { spot: Some(Spot { path: path.to_owned(), ..Spot::default() }), ..self }
    }

    /// Passes each text through `mask`, and then shortens it: a secret cut in two would escape the mask.
    pub fn masked(mut self, mask: impl Fn(&str) -> String) -> Self {
        self.cause = shortened(&mask(&self.cause), 25 * MOST_EXCERPT_CHARS);
        for line in [&mut self.excerpt, &mut self.rendered, &mut self.said].into_iter().flatten() {
            let whole = std::mem::take(line);
            *line = shortened(mask(&whole).trim_end(), MOST_EXCERPT_CHARS);
        }
        self
    }

    /// `path:line: cause`.
    pub fn headline(&self) -> String {
        match &self.spot {
            Some(spot) => format!("{}: {}", spot.short(), self.cause),
            None => self.cause.clone(),
        }
    }
}

fn shortened(text: &str, most_chars: usize) -> String {
    match text.char_indices().nth(most_chars) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

impl From<jinja::Error<'_>> for Failure {
    fn from(error: jinja::Error<'_>) -> Self {
        let mut chain: Vec<_> = error.chain.into_iter().map(Spot::from).collect();
        // A recursion passes the same line again and again.
        chain.dedup();
        let kind = if error.is_missing_file { FailureKind::MissingFile } else { FailureKind::Other };
        Failure { kind, chain, abort: error.abort, ..Failure::new("jinja", error.cause).at(error.place) }
    }
}

impl Spot {
    pub fn short(&self) -> String {
        self.line.map_or_else(|| self.path.clone(), |line| format!("{}:{line}", self.path))
    }
}

impl From<Place<'_>> for Spot {
    fn from(place: Place<'_>) -> Self {
        Spot { path: place.file.name.to_owned(), line: Some(place.line), ..Spot::default() }
    }
}
