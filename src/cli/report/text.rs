//! A report for the terminal.

use crate::cli::inspecting::{clock_time, counted, first_of, with_commas};
use crate::inspect::report::{Affected, Failure, Report, Since};
use crate::model::text::sanitize;

/// Of each list. The JSON has all.
const MOST_ENTRIES: usize = 30;
const MOST_COMMENT_LINES: usize = 6;
pub const FAILED_TESTS: &str = "Failed in a test run, so what it would change is not known";

pub fn of(report: &Report) -> String {
    let mut out = format!("{}\n", counts(report));
    if report.pending.is_none() && report.slow.is_none() {
        let width = report.failures.first().map_or(0, |it| with_commas(it.minions.len()).len());
        out += &entries(&report.failures, |it| failure(it, width));
        if !report.did_not_run.is_empty() {
            out += &format!("Did not run: {}\n", first_of(&report.did_not_run, 8));
        }
    }
    if let Some(all) = report.failed_tests.as_ref().filter(|all| !all.is_empty()) {
        out += &section(FAILED_TESTS, entries(all, |it| failure(it, 6)));
    }
    let state = |it: &Affected| line(&it.minions, &it.name().to_string());
    let headings = ["A test run would change", "Changed on every run"];
    for (heading, states) in headings.iter().zip([&report.pending, &report.always_changing]) {
        out.extend(states.iter().map(|states| section(heading, entries(states, state))));
    }
    if let Some(all) = &report.older_commits {
        let lines = entries(all, |it| {
            line(&it.minions, &format!("{}, where {} is at {:.7}", it.ran, it.ran.reference, it.served))
        });
        out += &section("Last ran an older commit", lines);
    }
    if let Some(all) = &report.slow {
        let lines = entries(all, |it| {
            format!("{:>9}  {:>9}  {}\n", duration(it.median_ms), duration(it.p95_ms), sanitize(&it.name().to_string()))
        });
        out += &section("   median       95th  state", lines);
    }
    out
}

pub fn counts(report: &Report) -> String {
    let [ok, failed, idle] = [&report.ok, &report.failed, &report.did_not_run].map(|ids| with_commas(ids.len()));
    format!("{ok} ok, {failed} failed, {idle} did not run")
}

pub fn title(failure: &Failure) -> String {
    if failure.function.is_some() { failure.name().to_string() } else { "did not compile".into() }
}

/// Such as `states 77b01c5, 03:10`.
pub fn onset(since: &Since) -> String {
    Vec::from_iter(since.commits.iter().map(ToString::to_string).chain([clock_time(since.time)])).join(", ")
}

pub fn duration(milliseconds: u64) -> String {
    if milliseconds < 1000 { format!("{milliseconds} ms") } else { format!("{:.1} s", milliseconds as f64 / 1000.0) }
}

fn failure(it: &Failure, width: usize) -> String {
    let mut comment = Vec::from_iter(it.comment.lines().filter(|line| !line.trim().is_empty()));
    if comment.len() > MOST_COMMENT_LINES {
        // A traceback ends in its cause.
        comment.splice(MOST_COMMENT_LINES / 2..comment.len() - MOST_COMMENT_LINES / 2, ["..."]);
    }
    let first = format!("{:>width$}  {}: {}", with_commas(it.minions.len()), title(it), comment.first().unwrap_or(&""));
    let mut more = Vec::from_iter(comment.iter().skip(1).map(|line| format!("  {line}")));
    let since = it.since.as_ref().map(|since| format!("since {}    ", onset(since))).unwrap_or_default();
    more.push(since + &first_of(&it.minions, 1));
    let blocked = Vec::from_iter(it.blocked.iter().filter_map(|name| name.state.as_ref()));
    more.extend(
        (!blocked.is_empty())
            .then(|| format!("it held back {}: {}", counted(blocked.len(), "state"), first_of(&blocked, 3))),
    );
    more.iter()
        .fold(format!("{}\n", sanitize(&first)), |out, line| out + &format!("{:width$}  {}\n", "", sanitize(line)))
}

fn line(minions: &[String], what: &str) -> String {
    format!("{:>6}  {}    {}\n", with_commas(minions.len()), sanitize(what), first_of(minions, 1))
}

fn section(heading: &str, lines: String) -> String {
    format!("\n{heading}\n{}", if lines.is_empty() { "  none\n" } else { &lines })
}

fn entries<T>(all: &[T], show: impl Fn(&T) -> String) -> String {
    let rest = (all.len() > MOST_ENTRIES)
        .then(|| format!("and {} more; --out json has all\n", with_commas(all.len() - MOST_ENTRIES)));
    all.iter().take(MOST_ENTRIES).map(show).chain(rest).collect()
}
