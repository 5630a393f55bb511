//! The options that shape what commands print.

use super::reader::Reader;
use crate::model::Value;

pub const STATE_OUTPUTS: [&str; 10] =
    ["full", "terse", "mixed", "changes", "filter", "full_id", "terse_id", "mixed_id", "changes_id", "filter_id"];
const OUTPUTTERS: [&str; 12] =
    ["nested", "highstate", "json", "yaml", "txt", "text", "key", "quiet", "table", "raw", "pprint", "no_return"];

/// The defaults for the output of commands.
pub struct Display {
    pub output: Option<String>,
    pub output_indent: Option<Indent>,
    pub color: bool,
    pub cli_summary: bool,
    pub show_jid: bool,
    pub show_timeout: bool,
    pub failhard: bool,
    pub states: States,
}

/// The options of the highstate outputter.
pub struct States {
    /// One of [`STATE_OUTPUTS`].
    pub output: &'static str,
    pub verbose: bool,
    pub diff: bool,
    pub profile: bool,
    pub percentages: bool,
    /// The results, such as `True`, that the mode `filter` prints in one line, and those that it leaves out.
    pub terse: Vec<String>,
    pub exclude: Vec<String>,
}

/// The value of `output_indent`.
#[derive(Clone, Copy)]
pub enum Indent {
    Spaces(u8),
    OneLine,
    /// Four spaces, and sorted keys.
    Pretty,
}

impl Indent {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match text.parse::<i64>() {
            Ok(..0) => Ok(Indent::OneLine),
            Ok(spaces @ 0..=255) => Ok(Indent::Spaces(spaces as u8)),
            _ if text == "pretty" => Ok(Indent::Pretty),
            _ => Err("a whole number up to 255, or pretty"),
        }
    }
}

impl Display {
    pub(super) fn read(reader: &Reader<'_, '_>) -> Self {
        let output = reader.optional_text("output");
        if output.as_deref().is_some_and(|name| !OUTPUTTERS.contains(&name)) {
            reader.warn("output", format!("has no effect unless it is one of {}", OUTPUTTERS.join(", ")));
        }
        let output_indent = match reader.value("output_indent") {
            Value::None => reader.options.field("output_indent").map(|_| Indent::OneLine),
            value => Indent::parse(&value.to_string())
                .inspect_err(|what| reader.tolerate("output_indent", what, "It is not used"))
                .ok(),
        };
        Display {
            output,
            output_indent,
            color: reader.value("color").is_none() || reader.loose_flag("color"),
            cli_summary: reader.loose_flag("cli_summary"),
            show_jid: reader.loose_flag("show_jid"),
            show_timeout: reader.loose_flag("show_timeout"),
            failhard: reader.flag("failhard"),
            states: States {
                output: reader.loose_choice("state_output", &STATE_OUTPUTS, "full"),
                verbose: reader.loose_flag("state_verbose"),
                diff: reader.loose_flag("state_output_diff"),
                profile: reader.loose_flag("state_output_profile"),
                percentages: reader.loose_flag("state_output_pct"),
                terse: Vec::new(),
                exclude: Vec::new(),
            },
        }
    }
}
