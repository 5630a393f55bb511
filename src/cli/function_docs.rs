//! `sys.doc`, which Salt prints by function and not by minion.

use std::collections::BTreeMap;

use crate::config::Config;
use crate::model::text::{sanitize, shorten};
use crate::model::{Arena, Packed};
use crate::output::{self, Format};

/// Each function's documentation, merged from all minions' returns.
#[derive(Default)]
pub struct FunctionDocs(BTreeMap<String, String>);

impl FunctionDocs {
    /// The first minion to describe a function wins.
    pub fn add(&mut self, id: &str, result: Packed<'_>) {
        if !result.is_map() {
            return tracing::warn!(
                "{} gave no documentation: {}",
                sanitize(id),
                shorten(result.str().unwrap_or_default())
            );
        }
        for (name, text) in result.entries().filter_map(|(name, text)| name.str().zip(text.str())) {
            if !text.is_empty() {
                self.0.entry(name.to_owned()).or_insert_with(|| text.to_owned());
            }
        }
    }

    pub fn print(&self, output: &output::Options, config: &Config) -> Result<(), String> {
        let arena = Arena::default();
        self.0.iter().try_for_each(|(name, text)| match output.out {
            Some(_) => output.print(config, arena.dict([(name.as_str(), arena.str(text))]).into(), Format::Nested),
            None => output.write(&output::harmless_lines(&format!("{name}:\n{text}\n\n"))),
        })
    }
}
