//! Salt's filters for regular expressions.

use fancy_regex::Captures;

use super::{Table, bare};
use crate::model::regex::{Flags, Regex};
use crate::model::text::shorten;
use crate::model::{Value, budget};
use crate::render::jinja::python::{flag, text};
use crate::render::jinja::run::Engine;
use crate::render::jinja::{Args, Outcome};

pub const SALT: Table = &[
    ("regex_search", |engine, value, args| groups(engine, value, &pattern("regex_search", args, false)?)),
    ("regex_match", |engine, value, args| groups(engine, value, &pattern("regex_match", args, true)?)),
    ("regex_replace", replace),
    ("regex_escape", |engine, value, args| {
        let is_special = |c| "()[]{}?*+-|^$\\.&~# \t\n\r\x0b\x0c".contains(c);
        let escaped: String =
            text(value)?.chars().flat_map(|c| is_special(c).then_some('\\').into_iter().chain([c])).collect();
        bare("regex_escape", args, engine.arena.str(escaped))
    }),
];

enum Piece {
    Character(char),
    Group(usize),
}

pub fn is_match<'a>(_: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    Ok(pattern("match", args, true)?.is_match(text(value)?)?.into())
}

fn pattern(name: &str, args: &Args<'_>, anchored: bool) -> Outcome<Regex> {
    let ([pattern], [ignore_case, multiline]) = args.split(name, ["rgx"], ["ignorecase", "multiline"])?;
    Regex::new(text(pattern)?, Flags { ignore_case: flag(ignore_case)?, multiline: flag(multiline)?, anchored })
}

/// The groups of the first match, or the whole of it if the pattern has none.
fn groups<'a>(engine: &Engine<'a, '_>, value: Value<'a>, regex: &Regex) -> Outcome<Value<'a>> {
    budget::spend(text(value)?.len());
    let Some(found) = regex.captures(text(value)?, 0)? else { return Ok(Value::None) };
    let groups = found.iter().skip(regex.group_count().min(1)).map(|group| group.map(|group| group.as_str()).into());
    Ok(engine.arena.tuple(&groups.collect::<Vec<_>>()))
}

fn replace<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let ([pattern, replacement], [ignore_case, multiline]) =
        args.split("regex_replace", ["rgx", "val"], ["ignorecase", "multiline"])?;
    let flags = Flags { ignore_case: flag(ignore_case)?, multiline: flag(multiline)?, anchored: false };
    let regex = Regex::new(text(pattern)?, flags)?;
    let whole = text(value)?;
    let pieces = parse_replacement(text(replacement)?, &regex)?;
    let mut out = String::new();
    let mut copied = 0;
    let mut from = 0;
    budget::spend(whole.len());
    while from <= whole.len()
        && let Some(found) = regex.captures(whole, from)?
        && let Some(span) = found.get(0)
    {
        out.push_str(&whole[copied..span.start()]);
        expand(&pieces, &found, &mut out);
        let step =
            if span.as_str().is_empty() { whole[span.end()..].chars().next().map_or(1, char::len_utf8) } else { 0 };
        (copied, from) = (span.end(), span.end() + step);
    }
    Ok(engine.arena.str(out + &whole[copied..]))
}

fn expand(pieces: &[Piece], found: &Captures<'_>, out: &mut String) {
    budget::spend(pieces.len());
    for piece in pieces {
        match *piece {
            Piece::Character(c) => out.push(c),
            Piece::Group(number) => out.extend(found.get(number).map(|group| group.as_str())),
        }
        budget::allow_output(out.len());
    }
}

fn parse_replacement(replacement: &str, regex: &Regex) -> Outcome<Vec<Piece>> {
    budget::take(replacement.len() * size_of::<Piece>());
    let group = |name: &str| {
        let number =
            name.parse().ok().or_else(|| regex.group_named(name)).filter(|&number| number <= regex.group_count());
        number.map(Piece::Group).ok_or_else(|| format!("the pattern has no group '{}'", shorten(name)))
    };
    let mut pieces = Vec::new();
    let mut chars = replacement.chars();
    while let Some(c) = chars.next() {
        let rest = chars.as_str();
        let digits = |radix, most| &rest[..rest.chars().take(most).take_while(|c| c.is_digit(radix)).count()];
        let (piece, length) = match rest.chars().next() {
            _ if c != '\\' => (Piece::Character(c), 0),
            None => return Err("the replacement ends in a backslash".into()),
            Some('g') => {
                let name = rest.strip_prefix("g<").and_then(|rest| rest.split_once('>')).ok_or(r"\g needs a <name>")?.0;
                (group(name)?, name.len() + 3)
            }
            Some(first) if first == '0' || digits(8, 3).len() == 3 => {
                let code = u8::from_str_radix(digits(8, 3), 8).map_err(|_| "an octal escape is out of range")?;
                (Piece::Character(code.into()), digits(8, 3).len())
            }
            Some('1'..='9') => (group(digits(10, 2))?, digits(10, 2).len()),
            Some(letter) => match "abfnrtv\\".find(letter) {
                Some(position) => (Piece::Character(b"\x07\x08\x0c\n\r\t\x0b\\"[position].into()), 1),
                None if letter.is_ascii_alphabetic() => {
                    return Err(format!("the replacement has the bad escape \\{letter}"));
                }
                None => (Piece::Character('\\'), 0),
            },
        };
        pieces.push(piece);
        chars = rest[length..].chars();
    }
    Ok(pieces)
}
