//! A report as one page, which has no script and loads nothing. All text goes through [`text`].

use super::text::{FAILED_TESTS, counts, duration, onset, title};
use crate::cli::inspecting::{clock_time, counted, first_of, with_commas};
use crate::inspect::report::{Affected, Failure, Report, Timeline};
use crate::render::jinja::python::escape_html as text;

const STYLE: &str = include_str!("page.css");
const MOST_ROWS: usize = 500;
/// The plot's area for the bars, and the room at its left and above it.
const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 160.0;
const LEFT: f64 = 56.0;
const TOP: f64 = 48.0;

pub fn page(report: &Report) -> String {
    let period = format!(
        "{} to {}",
        report.from.utc().format("%Y-%m-%d %H:%M"),
        report.until.utc().format("%Y-%m-%d %H:%M UTC")
    );
    let mut body = format!("<h1>{}</h1>\n<p>Each minion's latest real state run, {period}.</p>\n", counts(report));
    body.extend(report.warnings.iter().map(|warning| format!("<p class=warning>Warning: {}</p>\n", text(warning))));
    body.extend(report.timeline.as_ref().map(|timeline| plot(report, timeline)));
    body += &table("Failures", ["State and cause", "Since", "Minions"], &report.failures, |it| {
        [cause(it), text(&it.since.as_ref().map(onset).unwrap_or_default()), minions(&it.minions)]
    });
    if !report.did_not_run.is_empty() {
        body += &format!("<h2>Did not run</h2>\n{}\n", minions(&report.did_not_run));
    }
    if let Some(all) = report.failed_tests.as_ref().filter(|all| !all.is_empty()) {
        body += &table(FAILED_TESTS, ["State and cause", "Minions"], all, |it| [cause(it), minions(&it.minions)]);
    }
    let state = |it: &Affected| [text(&it.name().to_string()), minions(&it.minions)];
    body +=
        &table("A test run would change", ["State", "Minions"], report.pending.as_deref().unwrap_or_default(), state);
    body += &table(
        "Changed on every run",
        ["State", "Minions"],
        report.always_changing.as_deref().unwrap_or_default(),
        state,
    );
    body += &table(
        "Last ran an older commit",
        ["Ran", "Served", "Minions"],
        report.older_commits.as_deref().unwrap_or_default(),
        |it| {
            [
                text(&it.ran.to_string()),
                text(&format!("{} at {:.7}", it.ran.reference, it.served)),
                minions(&it.minions),
            ]
        },
    );
    body += &table(
        "Slowest states",
        ["State", "Median", "95th percentile"],
        report.slow.as_deref().unwrap_or_default(),
        |it| [text(&it.name().to_string()), duration(it.median_ms), duration(it.p95_ms)],
    );
    let policy =
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">";
    let head = format!(
        "<meta charset=utf-8>\n{policy}\n<meta name=viewport content=\"width=device-width\">\n<title>{}</title>",
        counts(report)
    );
    format!("<!doctype html>\n<html lang=en>\n{head}\n<style>\n{STYLE}</style>\n{body}</html>\n")
}

fn cause(it: &Failure) -> String {
    let mut cause = format!("<b>{}</b><pre>{}</pre>", text(&title(it)), text(&it.comment));
    if !it.blocked.is_empty() {
        let names = Vec::from_iter(it.blocked.iter().map(ToString::to_string)).join("\n");
        cause += &format!(
            "<details><summary>It held back {}</summary><pre>{}</pre></details>",
            counted(it.blocked.len(), "state"),
            text(&names)
        );
    }
    cause
}

fn minions(ids: &[String]) -> String {
    match ids {
        [only] => text(only),
        _ => format!("<details><summary>{}</summary>{}</details>", text(&first_of(ids, 1)), text(&ids.join(", "))),
    }
}

fn table<T, const N: usize>(heading: &str, columns: [&str; N], all: &[T], row: impl Fn(&T) -> [String; N]) -> String {
    if all.is_empty() {
        return format!("<h2>{heading}</h2>\n<p>None.</p>\n");
    }
    let rows: String = all.iter().take(MOST_ROWS).map(|it| format!("<tr><td>{}\n", row(it).join("<td>"))).collect();
    let rest = if all.len() > MOST_ROWS {
        format!("<p>And {} more, which the JSON has.</p>\n", with_commas(all.len() - MOST_ROWS))
    } else {
        String::new()
    };
    format!("<h2>{heading}</h2>\n<table>\n<tr><th>{}\n{rows}</table>\n{rest}", columns.join("<th>"))
}

/// Stacked bars, with the failures at the bottom, where a few of them still show.
fn plot(report: &Report, timeline: &Timeline) -> String {
    let most = timeline.periods.iter().map(|it| it.failed + it.changed + it.unchanged).max().unwrap_or_default().max(1);
    let step = WIDTH / timeline.periods.len().max(1) as f64;
    let bottom = TOP + HEIGHT;
    let mut shapes = String::new();
    for (place, period) in timeline.periods.iter().enumerate() {
        let x = LEFT + place as f64 * step;
        let mut y = bottom;
        for (class, count) in [("failed", period.failed), ("changed", period.changed), ("unchanged", period.unchanged)]
        {
            if count > 0 {
                let height = (HEIGHT * count as f64 / most as f64).max(2.0);
                y -= height;
                let tip = format!("<title>{}: {count} {class}</title>", clock_time(period.time));
                shapes += &format!(
                    "<rect class={class} x={x:.1} y={y:.1} width={:.1} height={height:.1}>{tip}</rect>\n",
                    step - 2.0
                );
            }
        }
        if place % 8 == 0 {
            shapes += &format!("<text x={x:.1} y={}>{}</text>\n", bottom + 16.0, clock_time(period.time));
        }
    }
    // Labels take turns on three rows, and one that has no room is left to its line's tooltip.
    let mut free_from = [0.0; 3];
    for commit in &timeline.commits {
        let share = (commit.time.0 - report.from.0) as f64 / (report.until.0 - report.from.0).max(1) as f64;
        let x = LEFT + WIDTH * share.clamp(0.0, 1.0);
        let name = text(&commit.served.to_string());
        let row = free_from.iter().position(|free| x >= *free);
        let y = row.map_or(TOP, |row| 2.0 + 14.0 * row as f64);
        shapes += &format!(
            "<line class=commit x1={x:.1} x2={x:.1} y1={y} y2={bottom}><title>{name}, {}</title></line>\n",
            clock_time(commit.time)
        );
        if let Some(row) = row {
            free_from[row] = x + 100.0;
            shapes += &format!("<text x={:.1} y={}>{name}</text>\n", x + 4.0, y + 10.0);
        }
    }
    let label = |y: f64, count| format!("<text x={} y={y} text-anchor=end>{}</text>\n", LEFT - 6.0, with_commas(count));
    let axis = format!(
        "<line x1={LEFT} x2={} y1={bottom} y2={bottom}></line>\n{}{}",
        LEFT + WIDTH,
        label(TOP + 8.0, most as usize),
        label(bottom, 0)
    );
    let legend = "<p class=legend><i class=failed></i> failed <i class=changed></i> changed <i class=unchanged></i> unchanged. \
        A dashed line marks the first run with a commit.</p>";
    let size = format!("viewBox=\"0 0 {} {}\"", LEFT + WIDTH + 100.0, bottom + 24.0);
    format!(
        "<h2>Runs over time</h2>\n<svg {size} role=img aria-label=\"Runs by outcome over time\">\n{shapes}{axis}</svg>\n{legend}\n"
    )
}
