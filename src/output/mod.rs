//! Salt's outputters.

mod nested;

use crate::model::text::harmless;
use crate::model::{Value, json};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Json,
    Nested,
}

impl Format {
    /// With a final line end.
    pub fn write(self, value: Value<'_>) -> Result<String, String> {
        match self {
            Format::Json => {
                let style = json::Style { indent: Some("    "), lenient: true, ..json::Style::default() };
                Ok(json::dump(value, style)? + "\n")
            }
            Format::Nested => Ok(nested::write(value)),
        }
    }
}

/// The outputter of `salt-key`, for a dict of sections that each hold names, or names with fingerprints.
pub fn keys(sections: Value<'_>) -> String {
    let titles = [
        ("local", "Local"),
        ("minions", "Accepted"),
        ("minions_denied", "Denied"),
        ("minions_pre", "Unaccepted"),
        ("minions_rejected", "Rejected"),
    ];
    let mut out = String::new();
    for (section, title) in titles.iter().filter_map(|(name, title)| Some((sections.field(name)?, title))) {
        let mut lines: Vec<_> = match section {
            Value::Dict(prints) => prints.iter().map(|(name, print)| format!("{name}:  {print}")).collect(),
            names => names.as_items().unwrap_or_default().iter().map(Value::to_string).collect(),
        };
        lines.sort();
        out += &format!("{title} Keys:\n");
        lines.iter().for_each(|line| out += &format!("{}\n", harmless(line)));
    }
    out
}
