//! Salt's default outputter, without colour.

use crate::model::Value;
use crate::model::text::{harmless, split_lines};

pub fn write(value: Value<'_>) -> String {
    let mut out = String::new();
    write_value(&mut out, value, 0, "");
    out
}

fn write_value(out: &mut String, value: Value<'_>, indent: usize, prefix: &str) {
    match value {
        Value::Str(text) => {
            for (number, line) in split_lines(text, false).enumerate() {
                let (indent, prefix) = if number == 0 { (indent, prefix) } else { (indent + prefix.len(), "") };
                write_line(out, indent, prefix, line);
            }
        }
        Value::List(items) => {
            for item in items.iter() {
                if matches!(item, Value::List(_) | Value::Dict(_)) {
                    write_line(out, indent, "", "|_");
                    write_value(out, item, indent + 2, if item.as_dict().is_some() { "" } else { "- " });
                } else {
                    write_value(out, item, indent, "- ");
                }
            }
        }
        Value::Dict(dict) => {
            if indent > 0 {
                write_line(out, indent, "", "----------");
            }
            let mut entries: Vec<_> = dict.iter().collect();
            match entries.iter().all(|(key, _)| key.as_int().is_some()) {
                true => entries.sort_by_key(|(key, _)| key.as_int()),
                false => entries.sort_by_cached_key(|(key, _)| key.to_string()),
            }
            for (key, value) in entries {
                write_line(out, indent, prefix, &format!("{key}:"));
                write_value(out, value, indent + 4, "");
            }
        }
        scalar => write_line(out, indent, prefix, &scalar.to_string()),
    }
}

fn write_line(out: &mut String, indent: usize, prefix: &str, text: &str) {
    out.extend(std::iter::repeat_n(" ", indent).chain([prefix, &harmless(text), "\n"]));
}

#[cfg(test)]
mod tests {
    use crate::model::{Arena, json};

    #[test]
    fn it_is_laid_out_as_salt_does_and_cannot_drive_the_terminal() {
        let arena = Arena::default();
        let value = json::parse(&arena, r#"{"m": {"z": [1, "a\nb", {"k": null}, [true]], "a": "\u001b[2J"}}"#).unwrap();
        let expected = "m:\n    ----------\n    a:\n        \\x1b[2J\n    z:\n        - 1\n        - a\n          b\n        |_\n          \
            ----------\n          k:\n              None\n        |_\n          - True\n";
        assert_eq!(super::write(value), expected);
    }
}
