//! The outputter of state runs.
//!
//! In Salt 3007: `salt.output.highstate._format_host`.

use super::colour::{Colour, Painter};
use super::state_runs::{Changes, Run, Runs, State};
use super::{harmless_lines, nested};
use crate::config::display::States;
use crate::document::text::{Sink, with_value};
use crate::model::argument::listed;
use crate::model::text::{sanitize, split_lines};
use crate::model::{Arena, Value, budget, print};

/// Where the values of a state's block start.
const MARGIN: &str = "              ";
const WIDTH: usize = 80;

/// Prints state results as Salt's `highstate` outputter does.
pub struct Highstate<'s> {
    pub style: &'s States,
    pub painter: Painter,
}

#[derive(Default)]
struct Tally {
    total: usize,
    failed: usize,
    pending: usize,
    changed: usize,
    warned: usize,
    serial_ms: f64,
    parallel_ms: f64,
}

impl Highstate<'_> {
    pub fn write(&self, runs: &Runs, sink: Sink<'_>) -> Result<(), String> {
        self.hosts(runs, ["", "\n"], sink)
    }

    /// One at a time, each between `before` and `after`.
    fn hosts(&self, runs: &Runs, [before, after]: [&str; 2], sink: Sink<'_>) -> Result<(), String> {
        let _level = budget::descend();
        for (host, run) in runs.hosts.iter() {
            let arena = Arena::default();
            let run = Run::read(&arena, run)?.ok_or("a result changed while it was printed")?;
            sink(before)?;
            self.host(&with_value(host, |host| host.to_string()), run, sink)?;
            sink(after)?;
        }
        Ok(())
    }

    /// Without a final line end.
    fn host(&self, host: &str, run: Run<'_>, sink: Sink<'_>) -> Result<(), String> {
        let title = |colour| self.painter.line(colour, &format!("{host}:"));
        let mut lines = Vec::new();
        match run {
            Run::States(states) => {
                let last_unsuccessful = states.iter().rfind(|state| state.result != Some(true));
                sink(&title(last_unsuccessful.map_or(Colour::Green, State::colour)))?;
                return self.states(host, states, sink);
            }
            Run::Errors(errors) => {
                lines.push(title(Colour::LightRed));
                lines.push(format!("    {}", self.paint(Colour::LightRed, "Data failed to compile:")));
                lines.extend(
                    errors.iter().map(|error| self.paint(Colour::LightRed, &format!("----------\n    {error}"))),
                );
            }
            Run::Text(text) => {
                lines.push(title(Colour::Cyan));
                lines.extend(split_lines(&text, false).map(|line| self.paint(Colour::Green, &format!("    {line}"))));
            }
        }
        sink(&lines.join("\n"))
    }

    /// A line end goes before each line.
    fn states(&self, host: &str, states: Vec<State<'_>>, sink: Sink<'_>) -> Result<(), String> {
        let mut tally = Tally::default();
        let mode = self.style.output.trim_end_matches("_id");
        for mut state in states {
            let has_changed = state.has_changed();
            tally.add(&state, has_changed);
            let is_clean = state.result == Some(true) && !has_changed;
            if is_clean && (self.style.diff || !self.style.verbose) {
                continue;
            }
            if self.style.output.ends_with("_id") {
                state.name = state.id;
            }
            let result = state.field("result").to_string();
            let is_terse = match mode {
                "terse" => true,
                "mixed" => state.result != Some(false),
                "changes" => is_clean,
                "filter" => self.style.terse.contains(&result),
                _ => false,
            };
            if is_terse {
                sink(&format!("\n{}", self.terse(&state)))?;
            } else if mode != "filter" || !self.style.exclude.contains(&result) {
                self.full(&state, sink)?;
                tally.warned += usize::from(state.warnings().is_some());
            }
        }
        let mut lines = vec![String::new()];
        self.summary(host, &tally, &mut lines);
        sink(&lines.join("\n"))
    }

    fn changes(&self, changes: &Changes, sink: Sink<'_>) -> Result<(), String> {
        let margin = format!("\n{MARGIN}");
        match changes {
            Changes::None => Ok(()),
            Changes::Invalid(text) => sink(&harmless_lines(&format!("Invalid Changes data: {text}"))),
            Changes::Runs(runs) => self.hosts(runs, ["\n", ""], &mut |text| sink(&text.replace('\n', &margin))),
            Changes::Steps(runs) => {
                sink(MARGIN)?;
                self.hosts(runs, ["\n", ""], &mut |text| sink(&text.replace('\n', &margin)))
            }
            Changes::Other(changes) => {
                sink("\n")?;
                // White space is held back until more follows, since none may end the text.
                let mut held = String::new();
                nested::stream(changes, MARGIN.len(), self.painter, false, &mut |text| {
                    let (words, space) = text.split_at(text.trim_end().len());
                    if !words.is_empty() {
                        sink(&std::mem::take(&mut held))?;
                        sink(words)?;
                    }
                    held += space;
                    Ok(())
                })
            }
        }
    }

    fn terse(&self, state: &State<'_>) -> String {
        let colour = state.colour();
        let State { module, name, function, .. } = state;
        let result = match state.result {
            Some(true) if !matches!(state.changes, Changes::None) => "Changed",
            Some(true) => "Clean",
            Some(false) => "Failed",
            None => "Differs",
        };
        let mut line = format!(" Name: {name} - Function: {module}.{function} - Result: {result}");
        if let Some(start) = state.fields.field("start_time").filter(|_| self.style.profile) {
            line += &format!(" - Started: {start} - Duration: {} ms", state.field("duration"));
        }
        let warnings = state.warnings().map(|text| self.paint(Colour::LightRed, &format!("Warnings:\n{text}")));
        format!("{} {}", warnings.unwrap_or_default(), self.paint(colour, &line))
    }

    fn full(&self, state: &State<'_>, sink: Sink<'_>) -> Result<(), String> {
        let colour = state.colour();
        let mut lines = vec![String::new(), self.paint(colour, "----------")];
        let mut row = |label: &str, text: &str| {
            lines.push(format!("    {}", self.paint(colour, &format!("{label:>8}: {text}"))));
        };
        row("ID", state.id);
        row("Function", &format!("{}.{}", state.module, state.function));
        if state.name != state.id {
            row("Name", state.name);
        }
        row("Result", &state.field("result").to_string());
        row("Comment", &state.comment());
        if let Some(start) = state.fields.field("start_time").filter(|_| self.style.profile) {
            row("Started", &start.to_string());
            row("Duration", &state.fields.field("duration").map(|ms| format!("{ms} ms")).unwrap_or_default());
        }
        lines.push(self.painter.start(colour) + "     Changes:   ");
        sink(&lines.join("\n"))?;
        self.changes(&state.changes, sink)?;
        sink(self.painter.end())?;
        let Some(warnings) = state.warnings() else { return Ok(()) };
        sink(&format!("\n   {}", self.paint(Colour::LightRed, &format!(" Warnings: {}", filled(&warnings)))))
    }

    fn summary(&self, host: &str, tally: &Tally, lines: &mut Vec<String>) {
        let Tally { total, failed, pending, changed, warned, .. } = *tally;
        let largest = (total - failed - pending).max(failed).max(pending).max(warned);
        let width = "Succeeded: ".len() + largest.to_string().len();
        let rule = "-".repeat(width);
        let count = |colour, label: &str, count: String| {
            self.paint(colour, &format!("{label}: {count:>room$}", room = width - label.len() - 2))
        };
        let notes = [(Colour::LightYellow, "unchanged", pending), (Colour::Green, "changed", changed)];
        let notes = notes.iter().filter(|(.., count)| *count > 0);
        let notes: Vec<_> =
            notes.map(|(colour, word, count)| self.paint(*colour, &format!("{word}={count}"))).collect();
        let notes = if notes.is_empty() { String::new() } else { format!(" ({})", notes.join(", ")) };
        let failure_colour = if failed > 0 { Colour::Red } else { Colour::Cyan };

        lines.push(self.paint(Colour::Cyan, &format!("\nSummary for {}\n{rule}", sanitize(host))));
        lines.push(count(Colour::Green, "Succeeded", (total - failed).to_string()) + &notes);
        lines.push(count(failure_colour, "Failed", failed.to_string()));
        if self.style.percentages && total > 0 {
            let share = |part: usize| print::float((part as f64 / total as f64 * 1e4).round_ties_even() / 100.0);
            lines.push(count(Colour::Green, "Success %", share(total - failed)));
            lines.push(count(failure_colour, "Failure %", share(failed)));
        }
        if warned > 0 {
            lines.push(count(Colour::LightRed, "Warnings", warned.to_string()));
        }
        lines.push(self.paint(Colour::Cyan, &format!("{rule}\nTotal states run: {total:>room$}", room = width - 7)));
        if self.style.profile {
            let ms = tally.serial_ms + tally.parallel_ms;
            let (time, unit) = if ms > 999.0 { (ms / 1000.0, "s") } else { (ms, "ms") };
            lines.push(self.paint(Colour::Cyan, &format!("Total run time: {time:>room$.3} {unit}", room = width - 5)));
        }
    }

    fn paint(&self, colour: Colour, text: &str) -> String {
        self.painter.wrap(colour, &harmless_lines(&text.replace("\r\n", "\n")))
    }
}

impl State<'_> {
    fn colour(&self) -> Colour {
        match self.result {
            Some(true) if self.has_changed() => Colour::Cyan,
            Some(true) => Colour::Green,
            Some(false) => Colour::Red,
            None => Colour::LightYellow,
        }
    }

    fn comment(&self) -> String {
        let comment = self.field("comment").to_string().trim().replace('\n', &format!("\n{MARGIN}"));
        let data: String = match self.fields.field("data") {
            None => String::new(),
            Some(Value::List(items)) => items.iter().map(|item| format!(" {item}")).collect(),
            Some(Value::Dict(dict)) => dict.iter().map(|(key, value)| format!("\n\t\t{key}: {value}")).collect(),
            Some(other) => format!(" {other}"),
        };
        comment + &data
    }

    fn warnings(&self) -> Option<String> {
        let warnings = self.fields.field("warnings")?;
        let warnings = listed(warnings);
        Some(warnings.iter().map(Value::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl Tally {
    fn add(&mut self, state: &State<'_>, has_changed: bool) {
        self.total += 1;
        self.failed += usize::from(state.result == Some(false));
        self.pending += usize::from(state.result.is_none());
        self.changed += usize::from(has_changed);
        let duration = state.field("duration");
        let ms = duration.as_float().or_else(|| duration.as_str()?.trim_end_matches(" ms").parse().ok());
        match state.fields.field("__parallel__") {
            Some(_) => self.parallel_ms = self.parallel_ms.max(ms.unwrap_or_default()),
            None => self.serial_ms += ms.unwrap_or_default(),
        }
    }
}

/// Breaks lines between words, for text that starts at the margin.
fn filled(text: &str) -> String {
    let mut out = String::new();
    let mut column = MARGIN.len();
    for word in text.split_whitespace() {
        let length = word.chars().count();
        if !out.is_empty() && column + 1 + length > WIDTH {
            out.extend(["\n", MARGIN]);
            column = MARGIN.len();
        } else if !out.is_empty() {
            out.push(' ');
            column += 1;
        }
        out += word;
        column += length;
    }
    out
}
