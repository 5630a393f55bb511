//! Salt's outputters, and the options that choose among them.

mod colour;
mod highstate;
mod nested;
mod plain;

use std::fs::OpenOptions;
use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::ValueEnum;
use clap::builder::BoolishValueParser;

use self::colour::Painter;
use self::highstate::Highstate;
use crate::config::Config;
use crate::config::display::{Indent, STATE_OUTPUTS, States};
use crate::model::Value;
use crate::model::text::sanitize;

pub use self::plain::json;

/// One of Salt's outputters.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Nested,
    Highstate,
    Json,
    Yaml,
    #[value(alias = "text")]
    Txt,
    Key,
    Quiet,
}

impl Format {
    pub fn named(name: &str) -> Option<Self> {
        Self::from_str(name, false).ok()
    }
}

/// The flags that choose the outputter and its destination.
#[derive(clap::Args)]
#[group(id = "output_options")]
pub struct Options {
    /// How to print the result
    #[arg(long, visible_alias = "output", value_name = "FORMAT")]
    pub out: Option<Format>,
    /// Write the result to a file instead
    #[arg(long, alias = "output-file", value_name = "PATH")]
    out_file: Option<PathBuf>,
    /// Keep what the file holds already
    #[arg(long, alias = "output-file-append")]
    out_file_append: bool,
    /// The indent of json and yaml; a negative one gives a single line
    #[arg(long, alias = "output-indent", value_name = "SPACES", value_parser = Indent::parse, allow_negative_numbers = true)]
    out_indent: Option<Indent>,
    /// No colour, even on a terminal
    #[arg(long, alias = "no-colour")]
    no_color: bool,
    /// Colour, even in a pipe or a file
    #[arg(long, alias = "force-colour")]
    force_color: bool,
    /// How much to print of each state [default: state_output in the configuration]
    #[arg(long, alias = "state_output", value_name = "MODE", value_parser = STATE_OUTPUTS, ignore_case = true)]
    state_output: Option<String>,
    /// Whether to print states that had nothing to do [default: state_verbose in the configuration]
    #[arg(long, alias = "state_verbose", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    state_verbose: Option<bool>,
    #[arg(skip)]
    has_written: AtomicBool,
    #[arg(skip)]
    terse_results: Vec<String>,
    #[arg(skip)]
    excluded_results: Vec<String>,
}

impl Options {
    /// `default` is the data's own outputter, which `--out` and the option `output` override.
    pub fn print(&self, config: &Config, value: Value<'_>, default: Format) -> Result<(), String> {
        self.write(&self.text(config, value, default, false)?)
    }

    /// With a final line end. The nested outputter shows in red what `has_failed`.
    pub fn text(&self, config: &Config, value: Value<'_>, default: Format, has_failed: bool) -> Result<String, String> {
        let display = &config.display;
        let on_terminal = self.out_file.is_none() && std::io::stdout().is_terminal();
        let painter = Painter { enabled: self.force_color || on_terminal && display.color && !self.no_color };
        let indent = self.out_indent.or(display.output_indent);
        let text = match self.out.or_else(|| Format::named(display.output.as_deref()?)).unwrap_or(default) {
            Format::Highstate if default == Format::Highstate || holds_only_dicts(value) => {
                Highstate { style: &self.state_style(&display.states), painter }.write(value)
            }
            Format::Nested | Format::Highstate => None,
            Format::Json if on_terminal => Some(plain::json_for_terminal(&json(value, indent)?)),
            Format::Json => Some(json(value, indent)?),
            Format::Yaml if on_terminal => Some(harmless_lines(&plain::yaml(value, indent)?)),
            Format::Yaml => Some(plain::yaml(value, indent)?),
            Format::Txt => Some(plain::txt(value)),
            Format::Key => plain::keys(value, painter),
            Format::Quiet => Some(String::new()),
        };
        // As in Salt, data that does not suit its outputter is shown nested.
        Ok(text.unwrap_or_else(|| nested::write(value, 0, painter, has_failed)))
    }

    /// The mode `filter` goes by a job's own arguments `terse=` and `exclude=`.
    pub fn filter_states_by(&mut self, words: &[String]) {
        let results = |prefix| {
            let lists = words.iter().filter_map(|word| word.strip_prefix(prefix));
            lists.flat_map(|list| list.split(',')).map(String::from).collect()
        };
        (self.terse_results, self.excluded_results) = (results("terse="), results("exclude="));
    }

    fn state_style(&self, configured: &States) -> States {
        let is_given = |mode: &&str| self.state_output.as_ref().is_some_and(|given| given.eq_ignore_ascii_case(mode));
        States {
            output: STATE_OUTPUTS.into_iter().find(is_given).unwrap_or(configured.output),
            verbose: self.state_verbose.unwrap_or(configured.verbose),
            terse: self.terse_results.clone(),
            exclude: self.excluded_results.clone(),
            ..*configured
        }
    }

    /// To `--out-file`, which the first call empties, or else to stdout.
    pub fn write(&self, text: &str) -> Result<(), String> {
        let Some(path) = &self.out_file else {
            let mut out = std::io::stdout().lock();
            let written = out.write_all(text.as_bytes()).and_then(|()| out.flush());
            return written.map_err(|error| format!("cannot print: {error}"));
        };
        let keeps = self.has_written.swap(true, Ordering::Relaxed) || self.out_file_append;
        let file = OpenOptions::new().create(true).write(true).append(keeps).truncate(!keeps).open(path);
        let written = file.and_then(|mut file| file.write_all(text.as_bytes()));
        written.map_err(|error| format!("cannot write {}: {error}", path.display()))
    }
}

fn holds_only_dicts(value: Value<'_>) -> bool {
    value.as_dict().is_some_and(|dict| dict.values().all(|value| value.as_dict().is_some()))
}

/// Like [`sanitize`], but line ends stay.
pub fn harmless_lines(text: &str) -> String {
    text.split('\n').map(sanitize).collect::<Vec<_>>().join("\n")
}
