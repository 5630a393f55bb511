//! Salt's outputters, and the options that choose among them.

mod colour;
mod highstate;
mod nested;
mod plain;
mod state_runs;
mod stdout;
mod table;

use std::fs::OpenOptions;
use std::io::{BufWriter, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::ValueEnum;
use clap::builder::BoolishValueParser;

use self::colour::Painter;
use self::highstate::Highstate;
use self::state_runs::Runs;
use crate::config::Config;
use crate::config::display::{Indent, STATE_OUTPUTS, States};
use crate::document::Document;
use crate::document::text::{self, Sink};
use crate::model::Value;
use crate::model::budget::{self, Abort};
use crate::model::text::sanitize;
use crate::yaml;

pub use self::plain::json;
pub use self::stdout::Stdout;

const BUFFER_BYTES: usize = 64 << 10;
/// A larger result is no list of keys.
const MOST_KEY_LIST_BYTES: usize = 16 << 20;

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
    Table,
    Raw,
    Pprint,
    #[value(name = "no_return")]
    NoReturn,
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

/// What the flags and the configuration come to.
struct Style {
    format: Format,
    painter: Painter,
    indent: Option<Indent>,
    on_terminal: bool,
}

impl Options {
    /// `default` is the data's own outputter, which `--out` and the option `output` override.
    pub fn print(&self, config: &Config, value: Value<'_>, default: Format) -> Result<(), String> {
        let Style { format, painter, indent, on_terminal } = self.style(config, default);
        let text = match format {
            Format::Highstate | Format::Table | Format::Raw | Format::Pprint | Format::NoReturn => {
                let packed = budget::catch(|| Document::of(value)).map_err(unprintable)?;
                return self.stream(config, &packed, default, false);
            }
            Format::Nested => None,
            Format::Json if on_terminal => Some(plain::json_for_terminal(&json(value, indent)?)),
            Format::Json => Some(json(value, indent)?),
            Format::Yaml if on_terminal => Some(harmless_lines(&yaml::dump(value, plain::yaml_style(indent))?)),
            Format::Yaml => Some(yaml::dump(value, plain::yaml_style(indent))?),
            Format::Txt => Some(plain::txt(value)),
            Format::Key => plain::keys(value, painter),
            Format::Quiet => Some(String::new()),
        };
        // As in Salt, data that does not suit its outputter is shown nested.
        self.write(&text.unwrap_or_else(|| nested::write(value, 0, painter, false)))
    }

    /// The same for a value of any size. The nested outputter shows in red what `has_failed`.
    pub fn stream(
        &self,
        config: &Config,
        document: &Document,
        default: Format,
        has_failed: bool,
    ) -> Result<(), String> {
        let Style { format, painter, indent, on_terminal } = self.style(config, default);
        let mut out = BufWriter::with_capacity(BUFFER_BYTES, self.destination()?);
        let sink: Sink<'_> = &mut |text| out.write_all(text.as_bytes()).map_err(|error| self.fault(error));
        let highstate = Highstate { style: &self.state_style(&config.display.states), painter };
        let mut print = || match format {
            Format::Json if on_terminal => {
                plain::stream_json(document, indent, &mut |text| sink(&plain::json_for_terminal(text)))
            }
            Format::Json => plain::stream_json(document, indent, sink),
            Format::Yaml if on_terminal => {
                text::yaml(document, plain::yaml_style(indent), &mut |text| sink(&harmless_lines(text)))
            }
            Format::Yaml => text::yaml(document, plain::yaml_style(indent), sink),
            Format::Txt => plain::stream_txt(document, sink),
            Format::Quiet => Ok(()),
            Format::Raw => plain::stream_raw(document, sink),
            Format::Pprint => plain::stream_pprint(document, indent, sink),
            Format::Table => plain::by_entry(document, sink, &|value| {
                table::write(value).unwrap_or_else(|| nested::write(value, 0, painter, false))
            }),
            Format::NoReturn => plain::by_entry(document, sink, &|value| plain::no_return(value, 0, painter)),
            Format::Key if let Some(text) = key_lists(document, painter)? => sink(&text),
            Format::Highstate
                if (default == Format::Highstate || holds_only_maps(document)?)
                    && let Some(runs) = Runs::of(document)? =>
            {
                highstate.write(&runs, sink)
            }
            Format::Nested | Format::Key | Format::Highstate => nested::stream(document, 0, painter, has_failed, sink),
        };
        budget::catch(&mut print).map_err(unprintable)??;
        out.flush().map_err(|error| self.fault(error))
    }

    fn style(&self, config: &Config, default: Format) -> Style {
        let display = &config.display;
        let on_terminal = self.out_file.is_none() && std::io::stdout().is_terminal();
        Style {
            format: self.out.or_else(|| Format::named(display.output.as_deref()?)).unwrap_or(default),
            painter: Painter { enabled: self.force_color || on_terminal && display.color && !self.no_color },
            indent: self.out_indent.or(display.output_indent),
            on_terminal,
        }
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

    pub fn write(&self, text: &str) -> Result<(), String> {
        let mut out = self.destination()?;
        out.write_all(text.as_bytes()).and_then(|()| out.flush()).map_err(|error| self.fault(error))
    }

    /// `--out-file`, which the first call empties, or else stdout.
    fn destination(&self) -> Result<Box<dyn Write>, String> {
        let Some(path) = &self.out_file else { return Ok(Box::new(Stdout)) };
        let keeps = self.has_written.swap(true, Ordering::Relaxed) || self.out_file_append;
        let file = OpenOptions::new().create(true).write(true).append(keeps).truncate(!keeps).open(path);
        Ok(Box::new(file.map_err(|error| self.fault(error))?))
    }

    fn fault(&self, error: std::io::Error) -> String {
        match &self.out_file {
            Some(path) => format!("cannot write {}: {error}", path.display()),
            None => format!("cannot print: {error}"),
        }
    }
}

fn unprintable(abort: Abort) -> String {
    format!("cannot print the result: {abort}")
}

fn key_lists(document: &Document, painter: Painter) -> Result<Option<String>, String> {
    let sections = document.load_up_to(MOST_KEY_LIST_BYTES)?;
    Ok(sections.and_then(|sections| text::with_value(&sections, |sections| plain::keys(sections, painter))))
}

fn holds_only_maps(document: &Document) -> Result<bool, String> {
    let Some(entries) = document.entries()? else { return Ok(false) };
    for (_, value) in entries.iter() {
        if value.entries()?.is_none() {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Like [`sanitize`], but line ends stay.
pub fn harmless_lines(text: &str) -> String {
    text.split('\n').map(sanitize).collect::<Vec<_>>().join("\n")
}
