//! `sys.doc`, which Salt prints by function and not by minion.

use std::collections::BTreeMap;

use crate::model::text::{brief, harmless};
use crate::model::{Arena, Packed};
use crate::output::Format;

#[derive(Default)]
pub struct FunctionDocs(BTreeMap<String, String>);

impl FunctionDocs {
    /// The first minion to describe a function wins.
    pub fn add(&mut self, id: &str, result: Packed<'_>) {
        if !result.is_map() {
            return tracing::warn!(
                "{} gave no documentation: {}",
                harmless(id),
                brief(result.str().unwrap_or_default())
            );
        }
        for (name, text) in result.entries().filter_map(|(name, text)| name.str().zip(text.str())) {
            if !text.is_empty() {
                self.0.entry(name.to_owned()).or_insert_with(|| text.to_owned());
            }
        }
    }

    pub fn write(&self, format: Option<Format>) -> Result<String, String> {
        let arena = Arena::default();
        let write = |(name, text): (&String, &String)| match format {
            Some(format) => format.write(arena.dict([(name.as_str(), arena.str(text))]).into()),
            None => Ok(format!("{name}:\n{text}\n").split('\n').map(|line| format!("{}\n", harmless(line))).collect()),
        };
        self.0.iter().map(write).collect()
    }
}
