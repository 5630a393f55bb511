//! Jobs and returns as JSON, for the database's views.

use std::fmt::Write;

use crate::model::{Arena, Packed, Value};
use crate::store::replication::{Kind, Record};

/// JSON can take six times the bytes, and one report that `jsonb` cannot hold would fail every query that meets it.
const MAX_REPORTED_BYTES: usize = 16 << 20;
/// A longer record keeps the fields that are no longer than this.
const SHORT_FIELD_BYTES: usize = 64 << 10;
/// As Salt marks what it leaves out of an event.
const TRIMMED: &str = "VALUE_TRIMMED";

/// `None` for records of other kinds.
pub fn of(record: &Record) -> Option<String> {
    let body = record.body.as_ref().filter(|_| matches!(record.kind, Kind::Job | Kind::Return))?;
    let body = Packed::parse(body).ok()?;
    let shown = if record.kind == Kind::Job { body.get("load")? } else { body };
    let longest = if shown.raw().len() > MAX_REPORTED_BYTES { SHORT_FIELD_BYTES } else { usize::MAX };
    let mut json = String::with_capacity(shown.raw().len().min(longest) / 4 * 5);
    write_json(&mut json, shown, longest, &Arena::default());
    Some(json)
}

/// What `jsonb` cannot hold, which is NUL, invalid UTF-8 and numbers that are not finite, becomes text with U+FFFD.
/// The fields of a map that are longer than `longest` are trimmed.
fn write_json(out: &mut String, value: Packed<'_>, longest: usize, arena: &Arena) {
    if let Some(text) = value.bytes() {
        return write_text(out, text);
    }
    if value.is_map() {
        out.push('{');
        for (place, (key, value)) in value.entries().enumerate() {
            out.push_str(if place == 0 { "" } else { "," });
            match key.bytes() {
                Some(text) => write_text(out, text),
                None => write_text(out, key.to_value(arena).to_string().as_bytes()),
            }
            out.push(':');
            if value.raw().len() > longest {
                write_text(out, TRIMMED.as_bytes());
            } else {
                write_json(out, value, longest, arena);
            }
        }
        return out.push('}');
    }
    if value.is_array() {
        out.push('[');
        for (place, item) in value.items().enumerate() {
            out.push_str(if place == 0 { "" } else { "," });
            write_json(out, item, longest, arena);
        }
        return out.push(']');
    }
    match value.to_value(arena) {
        Value::None => out.push_str("null"),
        Value::Bool(flag) => out.push_str(if flag { "true" } else { "false" }),
        number if number.is_number() && number.as_float().is_some_and(f64::is_finite) => _ = write!(out, "{number}"),
        other => write_text(out, &other.as_bytes().map_or_else(|| other.to_string().into_bytes(), <[u8]>::to_vec)),
    }
}

fn write_text(out: &mut String, text: &[u8]) {
    let text = String::from_utf8_lossy(text);
    let mut rest = &*text;
    out.push('"');
    while let Some(place) = rest.bytes().position(|byte| matches!(byte, ..b' ' | b'"' | b'\\')) {
        out.push_str(&rest[..place]);
        match rest.as_bytes()[place] {
            0 => out.push(char::REPLACEMENT_CHARACTER),
            byte @ ..b' ' => _ = write!(out, "\\u{byte:04x}"),
            byte => out.extend(['\\', byte.into()]),
        }
        rest = &rest[place + 1..];
    }
    out.push_str(rest);
    out.push('"');
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pack::{Map, Pack};

    #[test]
    fn a_report_is_json_that_postgresql_takes() {
        let arena = Arena::default();
        let odd = [Value::Bytes(b"\"\0\xff\n"), Value::Float(f64::NAN), Value::Float(1e30), Value::None, true.into()];
        let load = Value::Dict(arena.dict([(Value::Int(1), arena.list(odd))])).packed();
        let report = of(&Record::job_return("1", "web", load)).unwrap();
        assert_eq!(report, "{\"1\":[\"\\\"\u{fffd}\u{fffd}\\u000a\",\"nan\",1e+30,null,true]}");
    }

    #[test]
    fn a_very_long_return_is_reported_without_its_long_fields() {
        let load = Map::new().with("fun", "cmd.run").with("return", "x".repeat(MAX_REPORTED_BYTES)).finish();
        let report = of(&Record::job_return("1", "web", load)).unwrap();
        assert_eq!(report, r#"{"fun":"cmd.run","return":"VALUE_TRIMMED"}"#);
    }
}
