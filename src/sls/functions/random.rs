//! `random.get_str`.
//!
//! In Salt 3007: `salt.utils.pycrypto.secure_password`.

use super::arguments::text_or;
use super::{Function, Outcome};
use crate::model::argument::{flag, given};
use crate::model::budget;
use crate::render::jinja::Args;
use crate::sls::scope::Scope;

pub const FUNCTIONS: &[(&str, Function)] = &[("random.get_str", get_str)];

const DEFAULT_LENGTH: usize = 20;

fn get_str<'a>(scope: &Scope<'_, 'a>, args: Args<'a>) -> Outcome<'a> {
    let names = ["length", "chars", "lowercase", "uppercase", "digits", "punctuation", "whitespace", "printable"];
    let [length, chars, lowercase, uppercase, digits, punctuation, whitespace, printable] =
        args.bind("random.get_str", names, 0)?;
    let length = given(length).map(|length| length.to_string().trim().parse::<i64>());
    let length = length.transpose().map_err(|_| "'length' must be a whole number")?;
    let length = length.map_or(DEFAULT_LENGTH, |length| length.try_into().unwrap_or(0));
    let chars = text_or("chars", chars, "")?;
    let is_space = |c: &char| c.is_ascii_whitespace() || *c == '\x0b';
    let is_chosen = |c: &char| match () {
        () if flag(printable, false) => c.is_ascii_graphic() || is_space(c),
        () if !chars.is_empty() => chars.contains(*c),
        () if c.is_ascii_lowercase() => flag(lowercase, true),
        () if c.is_ascii_uppercase() => flag(uppercase, true),
        () if c.is_ascii_digit() => flag(digits, true),
        () if c.is_ascii_punctuation() => flag(punctuation, true),
        () => is_space(c) && flag(whitespace, false),
    };
    let alphabet: Vec<_> = ('\0'..='\x7f').filter(is_chosen).collect();
    if alphabet.is_empty() {
        return Err("there is no ASCII character to choose from".into());
    }
    budget::allow_output(length);
    // Bytes beyond the last whole multiple of the alphabet would favour its first characters.
    let fair_bytes = 256 / alphabet.len() * alphabet.len();
    let mut text = String::new();
    while text.len() < length {
        let mut bytes = [0; 64];
        budget::spend(bytes.len());
        openssl::rand::rand_priv_bytes(&mut bytes).map_err(|error| error.to_string())?;
        let fair = bytes.into_iter().map(usize::from).filter(|byte| *byte < fair_bytes);
        text.extend(fair.map(|byte| alphabet[byte % alphabet.len()]).take(length - text.len()));
    }
    Ok(scope.arena.str(text))
}
