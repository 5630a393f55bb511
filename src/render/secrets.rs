//! The plaintexts that one render has seen, so that what it reports can hide them.

use std::cell::RefCell;
use std::sync::Arc;

use crate::model::{Arena, Secret, Value, budget};

pub const MASK: &str = "**********";
/// A shorter secret is hidden only where it is a whole word; anywhere else it would be found by chance.
const DISTINCT_BYTES: usize = 5;

/// Gathers plaintexts during a render, and masks them in text.
#[derive(Default)]
pub struct Secrets(RefCell<Vec<Arc<Secret>>>);

impl Secrets {
    pub fn add(&self, secrets: impl IntoIterator<Item = Arc<Secret>>) {
        self.0.borrow_mut().extend(secrets);
    }

    pub fn count(&self) -> usize {
        self.0.borrow().len()
    }

    /// The length of each secret that came after the first `count`.
    pub fn lengths_from(&self, count: usize) -> Vec<usize> {
        self.0.borrow().iter().skip(count).map(|secret| secret.expose().len()).collect()
    }

    /// For data from a template that could read a secret: whatever the author did not write may derive from it.
    pub fn add_computed(&self, value: Value<'_>, written: &str) {
        let _level = budget::descend();
        match value {
            Value::Dict(dict) => dict.values().for_each(|value| self.add_computed(value, written)),
            Value::List(list) => list.iter().for_each(|item| self.add_computed(item, written)),
            Value::None | Value::Bool(_) => {}
            scalar => {
                let text = text_of(scalar);
                if !written.contains(text.trim()) {
                    self.add([Arc::new(Secret::new(text))]);
                }
            }
        }
    }

    /// Hides each secret in a message. Its lines count singly, since a message may quote one.
    pub fn mask(&self, text: &str) -> String {
        let secrets = self.0.borrow();
        let plaintexts: Vec<_> = secrets.iter().map(|secret| String::from_utf8_lossy(secret.expose())).collect();
        let lines = plaintexts.iter().flat_map(|plaintext| plaintext.lines()).map(str::trim);
        let mut hidden = vec![false; text.len()];
        for line in lines.filter(|line| !line.is_empty()) {
            let quoted = format!("{:?}", Value::Str(line));
            for form in [line, &quoted[1..quoted.len() - 1]] {
                for start in occurrences(text, form) {
                    hidden[start..start + form.len()].fill(true);
                }
            }
        }
        let mut masked = String::new();
        for (at, c) in text.char_indices() {
            match hidden[at] {
                false => masked.push(c),
                true if at == 0 || !hidden[at - 1] => masked.push_str(MASK),
                true => {}
            }
        }
        masked
    }

    /// A copy in which each value that holds a secret is hidden whole.
    pub fn mask_value<'a>(&self, arena: &'a Arena, value: Value<'a>) -> Value<'a> {
        let _level = budget::descend();
        match value {
            Value::Dict(dict) => {
                let masked_key = |key: Value<'a>| key.as_str().map_or(key, |key| arena.str(self.mask(key)));
                arena.dict(dict.iter().map(|(key, value)| (masked_key(key), self.mask_value(arena, value)))).into()
            }
            Value::List(list) => arena.list(list.iter().map(|item| self.mask_value(arena, item))),
            Value::None | Value::Bool(_) => value,
            scalar if self.is_in(&text_of(scalar)) => MASK.into(),
            scalar => scalar,
        }
    }

    fn is_in(&self, text: &str) -> bool {
        self.0.borrow().iter().any(|secret| {
            let plaintext = String::from_utf8_lossy(secret.expose());
            !plaintext.trim().is_empty() && occurrences(text, plaintext.trim()).next().is_some()
        })
    }
}

fn text_of(scalar: Value<'_>) -> String {
    scalar.as_bytes().map_or_else(|| scalar.to_string(), |bytes| String::from_utf8_lossy(bytes).into_owned())
}

fn occurrences(text: &str, secret: &str) -> impl Iterator<Item = usize> {
    let is_whole_word = move |start: usize| {
        !text[..start].ends_with(char::is_alphanumeric)
            && !text[start + secret.len()..].starts_with(char::is_alphanumeric)
    };
    let starts = text.match_indices(secret).map(|(start, _)| start);
    starts.filter(move |&start| secret.len() >= DISTINCT_BYTES || is_whole_word(start))
}

/// Hides what a message quotes, unless the author wrote it: it may be a part of a secret.
pub fn mask_quoted(message: &str, written: &str) -> String {
    let parts = message.split('\'').enumerate();
    let parts = parts.map(|(index, part)| if index % 2 == 1 && !written.contains(part) { MASK } else { part });
    parts.collect::<Vec<_>>().join("'")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn knowing(plaintexts: &[&str]) -> Secrets {
        Secrets(RefCell::new(plaintexts.iter().map(|text| Arc::new(Secret::new(*text))).collect()))
    }

    #[test]
    fn messages_lose_every_line_and_spelling_of_a_secret() {
        let secrets = knowing(&["first line\nback\\slash\n", "42", "hunter2", "ter2x"]);
        let masked = secrets.mask("'first line' 'back\\\\slash' 42 1420 é hunter2x");
        assert_eq!(masked, format!("'{MASK}' '{MASK}' {MASK} 1420 é {MASK}"));
    }

    #[test]
    fn a_value_computed_from_a_secret_is_hidden() {
        let arena = Arena::default();
        let secrets = knowing(&["hunter2"]);
        let data = arena.strs(["aHVudGVyMg==", "plain", "db://hunter2@host"]);
        secrets.add_computed(data, "[{{ secret | base64_encode }}, plain]");
        assert_eq!(secrets.mask_value(&arena, data), arena.strs([MASK, "plain", MASK]));
    }
}
