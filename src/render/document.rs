//! A rendered file: its data, and the way back from any part of it to the line that the author wrote.

use std::ops::Range;

use super::Failure;
use super::jinja::{Output, Place, SourceFile};
use super::secrets::mask_quoted;
use crate::model::{Dict, Value};
use crate::yaml::KeyOffsets;

/// A file's value, with the text from which it was parsed.
pub struct Document<'a> {
    pub value: Value<'a>,
    pub file: SourceFile<'a>,
    /// The last text that a stage made or read.
    pub text: &'a str,
    /// Whether the pipeline has a `gpg` stage.
    pub decrypts: bool,
    /// Whether a plaintext went into a template or parser, so that any part of the data may derive from it.
    pub tainted: bool,
    pub(super) output: Output<'a>,
    /// For each message that `gpg` replaced in `output`: its plaintext's range in `text`, and its own.
    pub(super) replaced: Vec<(Range<usize>, Range<usize>)>,
    pub(super) offsets: Option<KeyOffsets<'a>>,
}

impl<'a> Document<'a> {
    pub(super) fn unrendered(file: SourceFile<'a>) -> Self {
        Document {
            value: file.text.into(),
            file,
            text: file.text,
            decrypts: false,
            tainted: false,
            output: Output::verbatim(file),
            replaced: Vec::new(),
            offsets: None,
        }
    }

    /// Exact where key positions were kept. Otherwise, the first line that seems to hold the key.
    pub fn place_of_key(&self, dict: &Dict<'a>, key: Value<'a>) -> Option<Place<'a>> {
        match self.offsets.as_ref().and_then(|offsets| offsets.of(dict, key)) {
            Some(offset) => Some(self.place_of(offset)),
            None => self.place_of_word(&key.to_string()),
        }
    }

    /// Where a name first stands by itself, outside comments.
    pub fn place_of_word(&self, word: &str) -> Option<Place<'a>> {
        let joins = |c: char| c.is_alphanumeric() || "._-/*".contains(c);
        let mut starts = self.text.match_indices(word).map(|(start, _)| start).take(1000);
        let start = starts.find(|&start| {
            let before = &self.text[..start];
            let after = &self.text[start + word.len()..];
            let line = before.rsplit('\n').next().unwrap_or_default();
            !before.ends_with(joins) && !after.starts_with(joins) && !line.trim_start().starts_with('#')
        })?;
        Some(self.place_of(start))
    }

    /// Where the encrypted message at the start of `armored` was written.
    pub fn place_of_message(&self, armored: &str) -> Option<Place<'a>> {
        // YAML may have changed the white space, so go by a line of the body. Later ones are the more distinct.
        let words = armored.split(|c: char| c.is_whitespace() || c == '\\').take_while(|word| *word != "-----END");
        let body = words.filter(|word| word.len() >= 32).last().map(|word| word.get(1..).unwrap_or(word));
        let start = match body {
            Some(body) => self.text[..self.text.find(body)?].rfind("-----BEGIN PGP"),
            None => self.text.find("-----BEGIN PGP"),
        };
        Some(self.place_of(start?))
    }

    pub fn place_of(&self, offset: usize) -> Place<'a> {
        self.output.place_of(match self.replaced.iter().rfind(|(plaintext, _)| plaintext.start <= offset) {
            Some((plaintext, message)) if offset < plaintext.end => message.start,
            Some((plaintext, message)) => message.end + offset - plaintext.end,
            None => offset,
        })
    }

    /// Points a failure at a place in this document, or else at its file. What it quotes of a secret is hidden.
    pub fn blame(&self, failure: Failure, place: Option<Place<'_>>) -> Failure {
        let cause = if self.tainted { mask_quoted(&failure.cause, self.file.text) } else { failure.cause };
        Failure { cause, ..failure }.in_file(self.file.name).at_some(place)
    }

    pub(super) fn parser_failure(&self, stage: &'static str, problem: &str, offset: usize) -> Failure {
        // A fault at the very end belongs to the last line that has anything on it.
        let offset = self.text.floor_char_boundary(offset.min(self.text.trim_end().len()));
        let start = self.text[..offset].rfind('\n').map_or(0, |at| at + 1);
        let seen = self.text[start..].lines().next().unwrap_or_default();
        let mut failure = Failure::new(stage, problem).at(self.place_of(offset));
        match (&mut failure.spot, &failure.excerpt) {
            (Some(spot), Some(written)) if written == seen => {
                spot.column = Some(self.text[start..offset].chars().count() as u32 + 1);
            }
            _ if !self.tainted => failure.rendered = Some(seen.to_owned()),
            _ => {}
        }
        failure
    }
}
