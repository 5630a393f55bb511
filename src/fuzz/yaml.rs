//! YAML: the quick reader agrees with libyaml, a fault has a place in the text, a byte order mark and CRLF change
//! nothing, and what we dump reads back.

use super::{BUDGET, cases, seed};
use crate::model::pack::Pack;
use crate::model::{Arena, Packed, Value};
use crate::yaml::{self, Dialect, KeyOffsets, Style};

const DIALECTS: [Dialect; 3] = [Dialect::Plain, Dialect::Renderer, Dialect::Extended];

pub fn check(choice: usize, data: &[u8]) {
    let text = &*String::from_utf8_lossy(data);
    let dialect = DIALECTS[choice % 3];
    let arena = &Arena::default();
    let Some(outcome) = load(arena, text, dialect, None) else { return };
    let shown = |outcome: &Result<Value<'_>, String>| BUDGET.run(|| outcome.clone().map(as_sent)).ok();
    let Some(expected) = shown(&outcome) else { return };
    // Only libyaml gives offsets.
    if let Some(full) = load(arena, text, dialect, Some(&mut KeyOffsets::default()))
        && let Ok([full, quick]) = BUDGET.run(|| [&full, &outcome].map(|outcome| format!("{outcome:?}")))
    {
        assert_eq!(full, quick);
    }
    let other = match choice / 3 % 4 {
        0 => return,
        1 if !text.contains(['\r', '\u{feff}']) => {
            load(arena, &format!("\u{feff}{}", text.replace('\n', "\r\n")), dialect, None)
        }
        2 => outcome.ok().and_then(|value| {
            let flow = [Some(false), Some(true), None][choice / 12 % 3];
            let style =
                Style { flow, unicode: choice < 128, width: [80, 5][choice / 36 % 2], sort_keys: false, indent: 2 };
            load(arena, &BUDGET.run(|| yaml::dump(value, style).unwrap()).ok()?, Dialect::Plain, None)
        }),
        _ => return drop(BUDGET.run(|| yaml::argument(arena, text).to_string())),
    };
    if let Some(other) = other.as_ref().and_then(shown) {
        assert_eq!(other.as_ref().ok(), expected.as_ref().ok(), "{other:?} {expected:?}");
    }
}

/// `None` if a limit ended it.
fn load<'a>(
    arena: &'a Arena,
    text: &str,
    dialect: Dialect,
    offsets: Option<&mut KeyOffsets<'a>>,
) -> Option<Result<Value<'a>, String>> {
    match BUDGET.run(|| yaml::load_with_offsets(arena, text, dialect, offsets)).ok()? {
        Ok(value) => Some(Ok(value)),
        Err(error) => {
            assert!(text.is_char_boundary(error.offset), "{error:?}");
            let is_limit = ["(saltern: render_", "nested deeper"].iter().any(|words| error.problem.contains(words));
            (!is_limit).then_some(Err(error.problem))
        }
    }
}

/// As a minion would print it: tuples and sets are lists, and NaN equals itself.
fn as_sent(value: Value<'_>) -> String {
    Packed::parse(&value.packed()).unwrap().to_value(&Arena::default()).to_string()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let documents = cases::texts().into_iter().filter(|text| !cases::is_template(text));
    documents.enumerate().map(|(choice, text)| seed(choice, text)).collect()
}
