//! Finds text of an event that a template has printed with its line breaks. YAML would read its later lines as part of
//! the file, so whoever sent the event could add reactions of their own.

use crate::model::{Value, budget};

/// All that YAML takes for the end of a line.
const BREAKS: [char; 5] = ['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}'];

/// The offset in `output` of a text in `value` that has more than one line.
pub fn find(output: &str, value: Value<'_>) -> Option<usize> {
    match value {
        Value::Str(text) => {
            let lines = [text.trim(), text.trim_end()].into_iter().find(|text| text.contains(BREAKS))?;
            budget::scan(output.len());
            output.find(lines)
        }
        Value::List(list) => list.iter().find_map(|item| find(output, item)),
        Value::Dict(dict) => dict.iter().find_map(|(key, item)| find(output, key).or_else(|| find(output, item))),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_break_that_is_printed_as_it_came_counts() {
        let found = |output, text: &str| find(output, text.into());
        assert_eq!(found("a: x\nb: 1\n", " x\nb: 1\n"), Some(3));
        assert_eq!(found("a: \u{2028}b: 1\n", "\u{2028}b: 1"), Some(3));
        assert_eq!(found("a: x\n\nb: 1\n", "x\n"), None);
        assert_eq!(found("a: \"x\\nb: 1\"\n", "x\nb: 1"), None);
        assert_eq!(found("a: |\n  x\n  b: 1\n", "x\nb: 1"), None);
    }
}
