//! The outputter of state runs.
//!
//! In Salt 3007: `salt.output.highstate._format_host`.

use super::colour::{Colour, Painter};
use super::{harmless_lines, nested};
use crate::config::display::States;
use crate::model::argument::listed;
use crate::model::text::{sanitize, split_lines};
use crate::model::{Dict, Value, print};

/// Where the values of a state's block start.
const MARGIN: &str = "              ";
const WIDTH: usize = 80;

/// Prints state results as Salt's `highstate` outputter does.
pub struct Highstate<'s> {
    pub style: &'s States,
    pub painter: Painter,
}

struct State<'a> {
    module: &'a str,
    id: &'a str,
    name: &'a str,
    function: &'a str,
    /// `None` for what a test run would change.
    result: Option<bool>,
    fields: &'a Dict<'a>,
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
    /// `None` if `hosts` does not hold the results of state runs.
    pub fn write(&self, hosts: Value<'_>) -> Option<String> {
        let hosts = hosts.field("data").filter(|_| hosts.field("outputter").is_some()).unwrap_or(hosts);
        hosts.as_dict()?.iter().map(|(host, data)| Some(self.host(host, data)?.0 + "\n")).collect()
    }

    /// Also tells whether anything changed.
    fn host(&self, host: Value<'_>, data: Value<'_>) -> Option<(String, bool)> {
        let host = host.to_string();
        let mut lines = Vec::new();
        let (colour, has_changed) = match data {
            Value::Dict(states) => self.states(&host, states, &mut lines)?,
            Value::List(errors) => {
                lines.push(format!("    {}", self.paint(Colour::LightRed, "Data failed to compile:")));
                lines.extend(
                    errors.iter().map(|error| self.paint(Colour::LightRed, &format!("----------\n    {error}"))),
                );
                (Colour::LightRed, false)
            }
            Value::Str(_) | Value::Int(_) | Value::Bool(_) => {
                let text = data.to_string();
                lines.extend(split_lines(&text, false).map(|line| self.paint(Colour::Green, &format!("    {line}"))));
                (Colour::Cyan, true)
            }
            _ => return None,
        };
        lines.insert(0, self.painter.line(colour, &format!("{host}:")));
        Some((lines.join("\n"), has_changed))
    }

    fn states(&self, host: &str, states: &Dict<'_>, lines: &mut Vec<String>) -> Option<(Colour, bool)> {
        let mut states: Vec<_> = states.iter().map(|(key, fields)| State::read(key, fields)).collect::<Option<_>>()?;
        states.sort_by_key(|state| state.field("__run_num__").as_int());
        let mut tally = Tally::default();
        let mut host_colour = Colour::Green;
        let mode = self.style.output.trim_end_matches("_id");
        for mut state in states {
            let (has_changed, changes) = match self.orchestration(&state) {
                Some(steps) => (true, steps),
                None => self.changes(state.field("changes")),
            };
            tally.add(&state, has_changed);
            let is_clean = state.result == Some(true) && !has_changed;
            if is_clean && (self.style.diff || !self.style.verbose) {
                continue;
            }
            let colour = match state.result {
                Some(true) if has_changed => Colour::Cyan,
                Some(true) => Colour::Green,
                Some(false) => Colour::Red,
                None => Colour::LightYellow,
            };
            if state.result != Some(true) {
                host_colour = colour;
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
                lines.push(self.terse(&state, colour));
            } else if mode != "filter" || !self.style.exclude.contains(&result) {
                self.full(&state, colour, &changes, lines);
                tally.warned += usize::from(state.warnings().is_some());
            }
        }
        self.summary(host, &tally, lines);
        Some((host_colour, tally.changed > 0))
    }

    /// The steps of an orchestration that this step ran.
    fn orchestration(&self, state: &State<'_>) -> Option<String> {
        let result = state.field("changes").field("return").filter(|_| state.function == "runner")?;
        let steps = self.write(result.field("data").filter(|_| result.field("outputter").is_some())?)?;
        Some(MARGIN.chars().chain(steps.lines().flat_map(|line| ["\n", MARGIN, line]).flat_map(str::chars)).collect())
    }

    fn changes(&self, changes: Value<'_>) -> (bool, String) {
        if !changes.is_truthy() {
            return (false, String::new());
        }
        if changes.as_dict().is_none() {
            return (true, harmless_lines(&format!("Invalid Changes data: {changes}")));
        }
        // A step of an orchestration holds the state runs that it caused.
        let is_step = changes.field("out").and_then(Value::as_str) == Some("highstate");
        let runs = changes.field("ret").filter(|_| is_step).and_then(Value::as_dict);
        match runs.and_then(|runs| runs.iter().map(|(host, data)| self.host(host, data)).collect::<Option<Vec<_>>>()) {
            Some(runs) => {
                let lines = runs.iter().flat_map(|(text, _)| text.lines()).flat_map(|line| ["\n", MARGIN, line]);
                (runs.iter().any(|(_, has_changed)| *has_changed), lines.collect())
            }
            None => (true, format!("\n{}", nested::write(changes, MARGIN.len(), self.painter, false).trim_end())),
        }
    }

    fn terse(&self, state: &State<'_>, colour: Colour) -> String {
        let State { module, name, function, .. } = state;
        let result = match state.result {
            Some(true) if state.field("changes").is_truthy() => "Changed",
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

    fn full(&self, state: &State<'_>, colour: Colour, changes: &str, lines: &mut Vec<String>) {
        lines.push(self.paint(colour, "----------"));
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
        lines.push(self.painter.wrap(colour, &format!("     Changes:   {changes}")));
        if let Some(warnings) = state.warnings() {
            lines.push(format!("   {}", self.paint(Colour::LightRed, &format!(" Warnings: {}", filled(&warnings)))));
        }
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

impl<'a> State<'a> {
    fn read(key: Value<'a>, fields: Value<'a>) -> Option<Self> {
        let (module, rest) = key.as_str()?.split_once("_|-")?;
        let (id, rest) = rest.split_once("_|-")?;
        let (name, function) = rest.rsplit_once("_|-")?;
        let result = Some(fields.field("result")?).filter(|result| !result.is_none()).map(Value::is_truthy);
        Some(State { module, id, name, function, result, fields: fields.as_dict()? })
    }

    fn field(&self, name: &str) -> Value<'a> {
        self.fields.field(name).unwrap_or(Value::None)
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
