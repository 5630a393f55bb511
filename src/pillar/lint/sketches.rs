//! Judges a template by sketches of its text. A sketch may be a text that the template never gives, so a fault counts
//! only if other sketches have it too.

use crate::render::Failure;
use crate::render::jinja::{Branch, Others, Outline, Output, Sketch};

/// Of all of one file's sketches together. Branches beyond that are not tried.
const MOST_SKETCHED_BYTES: usize = 16 << 20;

/// What the sketches of a file agree on.
pub struct Verdict<T> {
    /// With whether it is there whichever way the template goes.
    pub faults: Vec<(Failure, bool)>,
    /// What `load` has made of each sketch that it could read.
    pub loaded: Vec<T>,
    /// Some text of the file is in none of those.
    pub is_partial: bool,
}

/// `text` is the template's.
pub fn judge<'a, T>(outline: &Outline<'a>, text: &str, load: impl Fn(Output<'a>) -> Result<T, Failure>) -> Verdict<T> {
    let mut verdict = Verdict { faults: Vec::new(), loaded: Vec::new(), is_partial: false };
    let mut fault_of = |branch: &Branch<'a>, others| {
        let sketch = outline.sketch(branch, others, None);
        verdict.is_partial |= !sketch.gaps.is_empty();
        let failure = load(sketch.output).map(|data| verdict.loaded.push(data)).err()?;
        verdict.is_partial = true;
        let line = line_of(&failure);
        // A printed value may as well be a mapping, or nothing.
        let mends = |filling| {
            load(outline.sketch(branch, others, Some((line, filling))).output)
                .err()
                .is_none_or(|other| line_of(&other) > line)
        };
        let is_of_value = sketch.holes.contains(&line) && ["{}", "", "0"].into_iter().any(mends);
        Some((line, (!is_of_value && !may_be_of_gap(&sketch, text, &failure)).then_some(failure)))
    };
    let mut branches = outline.branches();
    let are_all = branches.len() * text.len() <= MOST_SKETCHED_BYTES;
    branches.truncate(MOST_SKETCHED_BYTES / text.len().max(1));
    let plain = fault_of(&Branch::default(), Others::Skipped);
    let mut lines = vec![if branches.is_empty() {
        plain.as_ref().map(|(line, _)| *line)
    } else {
        fault_of(&Branch::default(), Others::Taken).map(|(line, _)| line)
    }];
    let mut in_branches = Vec::new();
    for branch in &branches {
        let fault = fault_of(branch, Others::Skipped);
        lines.push(fault.as_ref().map(|(line, _)| *line));
        if let Some((line, Some(failure))) = fault
            && fault_of(branch, Others::Taken).is_some_and(|(other, _)| other == line)
        {
            in_branches.push((failure, false));
        }
    }
    let is_never_passed = |line: u32| lines.iter().all(|other| other.is_some_and(|other| other <= line));
    verdict
        .faults
        .extend(plain.and_then(|(line, failure)| Some((failure.filter(|_| is_never_passed(line))?, are_all))));
    verdict.faults.extend(in_branches);
    verdict.is_partial |= !are_all;
    verdict
}

fn line_of(failure: &Failure) -> u32 {
    failure.spot.as_ref().and_then(|spot| spot.line).unwrap_or_default()
}

/// What a gap brings may define an anchor, and shapes the lines after it until a key stands at the margin.
fn may_be_of_gap(sketch: &Sketch<'_>, text: &str, failure: &Failure) -> bool {
    let line = line_of(failure);
    let lines = || (1..=line).zip(text.lines());
    let has_alias = lines().last().is_some_and(|(_, text)| text.contains('*'));
    let is_key = |text: &str| text.starts_with(|c: char| c.is_alphanumeric() || "_'\"".contains(c));
    let last_key = lines().filter(|(_, text)| is_key(text)).last().map_or(0, |(number, _)| number);
    let before = |lines: &[u32]| lines.iter().copied().filter(|other| *other <= line).max();
    has_alias && before(&sketch.gaps).or(before(&sketch.holes)).is_some()
        || before(&sketch.gaps).is_some_and(|gap| gap >= last_key)
        || failure.stage == "gpg"
            && !sketch.holes.is_empty()
            && text.contains("{{")
            && is_within_message(sketch, text, line)
}

/// Whether a value is printed into the message that begins on this line.
fn is_within_message(sketch: &Sketch<'_>, text: &str, line: u32) -> bool {
    let end = (1..).zip(text.lines()).find(|(number, text)| *number >= line && text.contains("-----END PGP"));
    sketch.holes.iter().any(|hole| (line..=end.map_or(u32::MAX, |(number, _)| number)).contains(hole))
}
