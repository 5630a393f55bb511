//! Values of the form `sdb://PROFILE/KEY`, at any depth of the options. Salt looks them up when it reads its files.

use crate::model::text::{WITHOUT_PYTHON, shorten};
use crate::model::{Arena, Dict, Missing, Packed, Value, budget};

/// Looks up every URI in the options of a configuration that has Python. Gives a packed map from each URI to a map
/// with its `value` or its `fault`.
pub type Resolver = fn(&super::Config) -> Result<Vec<u8>, String>;

/// A URI that is still in the options.
pub struct Unresolved {
    /// The option at the top, which may hold it deep inside.
    pub option: String,
    pub uri: String,
    /// A clause that goes on after the option's name.
    pub problem: String,
}

pub fn is_uri(value: Value<'_>) -> bool {
    matches!(value, Value::Str(text) if text.starts_with("sdb://"))
}

pub(super) fn are_in(options: &Dict<'_>) -> bool {
    let mut is_found = false;
    replace_in(options, &mut |_, uri| {
        is_found = true;
        uri.into()
    });
    is_found
}

/// Puts the values in the place of their URIs. `answers` are a resolver's, or `None` if there is no Python.
pub(super) fn fill_in<'a>(
    arena: &'a Arena,
    options: &Dict<'a>,
    answers: Option<Result<Vec<u8>, String>>,
) -> Vec<Unresolved> {
    let answers = answers.map(|given| given.map(|packed| arena.slice(&packed)));
    let mut unresolved = Vec::new();
    replace_in(options, &mut |option, uri| {
        let failed = |cause: &str| format!("cannot be resolved: {cause}");
        let problem = match &answers {
            None => WITHOUT_PYTHON.into(),
            Some(Err(cause)) => failed(cause),
            Some(Ok(packed)) => {
                let answer = Packed::parse(packed).ok().and_then(|answers| answers.get(uri));
                match answer.and_then(|answer| answer.get("value")) {
                    Some(value) => return value.to_value(arena),
                    None => failed(answer.and_then(|answer| answer.get("fault")?.str()).unwrap_or("it got no answer")),
                }
            }
        };
        // A URI may carry a password among its parameters.
        let problem = format!("has the value {}, which {problem}", shorten(uri.split('?').next().unwrap_or(uri)));
        unresolved.push(Unresolved { option: option.to_string(), uri: uri.to_owned(), problem });
        uri.into()
    });
    unresolved
}

/// Makes each use of an unresolved value an error.
pub(super) fn spoil<'a>(arena: &'a Arena, options: &Dict<'a>, unresolved: &[Unresolved]) {
    replace_in(options, &mut |option, uri| {
        let Some(known) = unresolved.iter().find(|known| known.uri == uri) else { return uri.into() };
        let hint = Some(arena.text(&format!("the option {option} {}", known.problem)));
        Value::Undefined(arena.alloc(Missing { owner: None, name: option, hint, strict: true, is_fault: true }))
    });
}

/// `replace` is given the name of the option at the top, and the URI.
fn replace_in<'a>(options: &Dict<'a>, replace: &mut dyn FnMut(Value<'a>, &'a str) -> Value<'a>) {
    for (option, value) in options.iter().collect::<Vec<_>>() {
        options.insert(option, replaced(value, &mut |uri| replace(option, uri)));
    }
}

fn replaced<'a>(value: Value<'a>, replace: &mut dyn FnMut(&'a str) -> Value<'a>) -> Value<'a> {
    let _level = budget::descend();
    match value {
        Value::Str(uri) if is_uri(value) => return replace(uri),
        Value::Dict(dict) => replace_in(dict, &mut |_, uri| replace(uri)),
        Value::List(list) => list.replace_all(Vec::from_iter(list.iter().map(|item| replaced(item, replace)))),
        _ => {}
    }
    value
}
