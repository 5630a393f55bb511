//! Finds text of an event that a template has printed with its line breaks. YAML would read its later lines as part of
//! the file, so whoever sent the event could add reactions of their own.

use crate::model::{Value, budget};

/// All that YAML takes for the end of a line.
const BREAKS: [char; 5] = ['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}'];

/// The offset in `output` of a text in `value` that has more than one line.
pub fn find(output: &str, value: Value<'_>) -> Option<usize> {
    // A job's return may have thousands of such texts, and be printed whole on one line. So only breaks are tried.
    budget::scan(output.len());
    let breaks: Vec<_> = output.match_indices(BREAKS).map(|(offset, _)| offset).collect();
    find_at(output, &breaks, value)
}

fn find_at(output: &str, breaks: &[usize], value: Value<'_>) -> Option<usize> {
    let within = |value| find_at(output, breaks, value);
    match value {
        Value::Str(text) => {
            let (lines, first) =
                [text.trim(), text.trim_end()].into_iter().find_map(|text| Some((text, text.find(BREAKS)?)))?;
            budget::scan(4 * breaks.len());
            let mut starts = breaks.iter().filter_map(|offset| offset.checked_sub(first));
            starts.find(|&start| output.as_bytes()[start..].starts_with(lines.as_bytes()))
        }
        Value::List(list) => list.iter().find_map(within),
        Value::Dict(dict) => dict.iter().find_map(|(key, item)| within(key).or_else(|| within(item))),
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
