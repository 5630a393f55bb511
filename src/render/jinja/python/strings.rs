//! The methods of `str`.

use super::percent::character;
use super::sequences::bound;
use super::{braces, char_range, count, escape, flag, integer, like, mapping, repeat, text};
use crate::model::argument::given;
use crate::model::text::{is_space, split_lines};
use crate::model::{Arena, Value, budget, print};
use crate::render::jinja::run::Engine;
use crate::render::jinja::{Args, Outcome};

/// Those that `bytes` has too.
#[rustfmt::skip]
pub(super) const METHODS: &[&str] = &[
    "split", "startswith", "endswith", "replace", "join", "lower", "upper", "strip", "lstrip", "rstrip", "rsplit",
    "splitlines", "partition", "rpartition", "removeprefix", "removesuffix", "find", "rfind", "index", "rindex",
    "count", "capitalize", "title", "swapcase", "center", "ljust", "rjust", "zfill", "expandtabs", "isalnum",
    "isalpha", "isascii", "isdigit", "islower", "isspace", "istitle", "isupper",
];
#[rustfmt::skip]
pub(super) const TEXT_METHODS: &[&str] = &[
    "format", "format_map", "encode", "casefold", "isdecimal", "isidentifier", "isnumeric", "isprintable",
    "maketrans", "translate",
];

pub(super) fn call<'a>(engine: &Engine<'a, '_>, owner: Value<'a>, name: &str, args: &Args<'a>) -> Outcome<Value<'a>> {
    let arena = engine.arena;
    let own = text(owner)?;
    // Text that is put into safe text is escaped first.
    let inserted = |value| if matches!(owner, Value::Markup(_)) { escape(arena, value) } else { text(value) };
    let part = |text| like(owner, text);
    let made = |text: String| like(owner, arena.text(&text));
    Ok(match name {
        "format" => braces::format(engine, owner, args)?,
        "format_map" => {
            let entries = mapping(args.exactly(name, ["mapping"])?[0])?.iter();
            let named = entries.filter_map(|(key, value)| Some((key.as_str()?, value))).collect();
            braces::format(engine, owner, &Args { positional: Vec::new(), named })?
        }
        "split" | "rsplit" => {
            let [separator, most] = args.bind(name, ["sep", "maxsplit"], 0)?;
            let pieces = limit(most)?.saturating_add(1);
            arena.list(
                split(own, given(separator).map(text).transpose()?, pieces, name == "rsplit")?.into_iter().map(part),
            )
        }
        "splitlines" => arena.list(split_lines(own, flag(args.bind(name, ["keepends"], 0)?[0])?).map(part)),
        "partition" | "rpartition" => {
            let separator = separator(text(args.exactly(name, ["sep"])?[0])?)?;
            let (found, whole) = match name {
                "partition" => (own.split_once(separator), [own, "", ""]),
                _ => (own.rsplit_once(separator), ["", "", own]),
            };
            arena.tuple(&found.map_or(whole, |(before, after)| [before, separator, after]).map(part))
        }
        "join" => {
            let items = engine.iterate(args.exactly(name, ["iterable"])?[0])?;
            part(super::join(arena, own, items.map(|item| inserted(item?)))?)
        }
        "replace" => {
            let ([old, new], [most]) = args.split(name, ["old", "new"], ["count"])?;
            made(replace(own, text(old)?, inserted(new)?, limit(most)?))
        }
        "strip" | "lstrip" | "rstrip" => {
            let chars = given(args.bind(name, ["chars"], 0)?[0]).map(text).transpose()?;
            budget::scan(own.len() * chars.map_or(0, str::len));
            let goes = |c| chars.map_or_else(|| is_space(c), |chars| chars.contains(c));
            let rest = if name == "rstrip" { own } else { own.trim_start_matches(goes) };
            part(if name == "lstrip" { rest } else { rest.trim_end_matches(goes) })
        }
        "removeprefix" => part(own.strip_prefix(text(args.exactly(name, ["prefix"])?[0])?).unwrap_or(own)),
        "removesuffix" => part(own.strip_suffix(text(args.exactly(name, ["suffix"])?[0])?).unwrap_or(own)),
        "startswith" | "endswith" | "find" | "rfind" | "index" | "rindex" | "count" => search(own, name, args)?,
        "center" | "ljust" | "rjust" => {
            let ([width], [fill]) = args.split(name, ["width"], ["fillchar"])?;
            let fill = fill.map_or(Ok(' '), |fill| character(inserted(fill)?.into()))?;
            made(justify(own, name, count(width)?, fill))
        }
        "zfill" => {
            let (sign, digits) = own.split_at(usize::from(own.starts_with(['+', '-'])));
            let width = count(args.exactly(name, ["width"])?[0])?.saturating_sub(sign.len());
            made(sign.to_owned() + &justify(digits, "rjust", width, '0'))
        }
        "expandtabs" => made(expand_tabs(own, args.bind(name, ["tabsize"], 0)?[0].map_or(Ok(8), count)?)),
        "encode" => {
            let [encoding, errors] = args.bind(name, ["encoding", "errors"], 0)?;
            super::encode(arena, own, encoding, errors)?
        }
        "maketrans" => translation_table(arena, args)?,
        "translate" => made(translate(own, args.exactly(name, ["table"])?[0])?),
        _ => {
            args.exactly(name, [])?;
            budget::spend(own.len() / 8);
            if name.starts_with("is") { is_of_kind(own, name).into() } else { made(recase(own, name)) }
        }
    })
}

/// A count for which a negative number means no limit.
pub fn limit(value: Option<Value<'_>>) -> Outcome<usize> {
    Ok(value.map(integer).transpose()?.and_then(|most| most.try_into().ok()).unwrap_or(usize::MAX))
}

fn separator(text: &str) -> Outcome<&str> {
    if text.is_empty() { Err("the separator is empty".into()) } else { Ok(text) }
}

fn split<'t>(text: &'t str, between: Option<&str>, most: usize, from_end: bool) -> Outcome<Vec<&'t str>> {
    let mut pieces = Vec::new();
    let mut add = |piece| {
        budget::spend(1);
        budget::take(size_of::<&str>());
        pieces.push(piece);
    };
    match between.map(separator).transpose()? {
        Some(between) if from_end => text.rsplitn(most, between).for_each(add),
        Some(between) => text.splitn(most, between).for_each(add),
        None => {
            let mut rest = text;
            for number in 1.. {
                rest = if from_end { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
                if rest.is_empty() {
                    break;
                }
                let halves =
                    if from_end { rest.rsplit_once(is_space).map(|(a, b)| (b, a)) } else { rest.split_once(is_space) };
                let (piece, others) = halves.filter(|_| number < most).unwrap_or((rest, ""));
                add(piece);
                rest = others;
            }
        }
    }
    if from_end {
        pieces.reverse();
    }
    Ok(pieces)
}

pub fn replace(text: &str, old: &str, new: &str, most: usize) -> String {
    let found = text.matches(old).take(most).count();
    budget::spend(found);
    budget::allow_output((text.len() - found * old.len()).saturating_add(found.saturating_mul(new.len())));
    text.replacen(old, new, found)
}

fn search<'a>(own: &str, name: &str, args: &Args<'a>) -> Outcome<Value<'a>> {
    let ([wanted], [start, end]) = args.split(name, ["sub"], ["start", "end"])?;
    let mut skipped = 0;
    let mut window = Some(own);
    if start.or(end).is_some() {
        let length = own.chars().count() as i64;
        let position = |index: i64| if index < 0 { (index + length).max(0) } else { index };
        let start = bound(start.into())?.map_or(0, position);
        let end = bound(end.into())?.map_or(length, position).min(length);
        skipped = start as usize;
        window = (start <= end).then(|| char_range(own, skipped, (end - start) as usize));
    }
    if name.ends_with("with") {
        let choices = if let Value::Tuple(choices) = wanted { choices } else { std::slice::from_ref(&wanted) };
        for &choice in choices {
            let choice = text(choice)?;
            if window
                .is_some_and(|text| if name == "endswith" { text.ends_with(choice) } else { text.starts_with(choice) })
            {
                return Ok(true.into());
            }
        }
        return Ok(false.into());
    }
    let wanted = text(wanted)?;
    if name == "count" {
        budget::spend(own.len() / 8);
        return Ok(window.map_or(0, |text| text.matches(wanted).count()).into());
    }
    let found = window.and_then(|text| {
        let at = if name.starts_with('r') { text.rfind(wanted) } else { text.find(wanted) };
        Some(skipped + text[..at?].chars().count())
    });
    match found {
        None if name.ends_with("index") => Err(format!("{name}() did not find the text")),
        _ => Ok(found.map_or(Value::Int(-1), Value::from)),
    }
}

fn justify(text: &str, how: &str, width: usize, fill: char) -> String {
    let room = width.saturating_sub(text.chars().count());
    let left = match how {
        "ljust" => 0,
        "rjust" => room,
        _ => room / 2 + (room & width & 1),
    };
    let fill = fill.to_string();
    [&repeat(&fill, left), text, &repeat(&fill, room - left)].concat()
}

fn expand_tabs(text: &str, size: usize) -> String {
    let mut out = String::new();
    let mut column = 0_usize;
    budget::spend(text.len() / 8);
    for c in text.chars() {
        if c == '\t' {
            out.push_str(&repeat(" ", column.checked_rem(size).map_or(0, |used| size - used)));
            budget::allow_output(out.len());
        } else {
            out.push(c);
        }
        column = if "\t\n\r".contains(c) { 0 } else { column + 1 };
    }
    out
}

fn is_cased(c: char) -> bool {
    c.is_lowercase() || c.is_uppercase()
}

/// `how` is the name of the method.
pub fn recase(text: &str, how: &str) -> String {
    let capitalized = |word: &str| {
        let mut upper = word.chars().take(1).flat_map(char::to_uppercase);
        let first = String::from_iter(upper.next()) + &upper.collect::<String>().to_lowercase();
        first + &word.to_lowercase()[char_range(word, 0, 1).to_lowercase().len()..]
    };
    match how {
        "upper" => text.to_uppercase(),
        "capitalize" => capitalized(text),
        "title" => text.split_inclusive(|c| !is_cased(c)).map(capitalized).collect(),
        "casefold" => text.to_uppercase().chars().flat_map(char::to_lowercase).collect(),
        "swapcase" => (text.chars())
            .map(|c| if c.is_uppercase() { c.to_lowercase().to_string() } else { c.to_uppercase().to_string() })
            .collect(),
        _ => text.to_lowercase(),
    }
}

/// `kind` is the name of the method.
pub fn is_of_kind(text: &str, kind: &str) -> bool {
    let all = |test: fn(char) -> bool| !text.is_empty() && text.chars().all(test);
    match kind {
        "isalnum" => all(char::is_alphanumeric),
        "isalpha" => all(|c| c.is_alphabetic() && !c.is_numeric()),
        "isascii" => text.is_ascii(),
        "isdecimal" => all(is_decimal),
        "isdigit" => all(|c| is_decimal(c) || matches!(c, '²' | '³' | '¹' | '⁰' | '⁴'..='⁹' | '₀'..='₉' | '①'..='⑨')),
        "isnumeric" => all(char::is_numeric),
        "isspace" => all(is_space),
        "islower" => text.contains(char::is_lowercase) && !text.contains(char::is_uppercase),
        "isupper" => text.contains(char::is_uppercase) && !text.contains(char::is_lowercase),
        "istitle" => {
            let is_title =
                |word: &str| !word.starts_with(char::is_lowercase) && !word.chars().skip(1).any(char::is_uppercase);
            text.contains(is_cased) && text.split(|c| !is_cased(c)).all(is_title)
        }
        "isidentifier" => all(|c| c.is_alphanumeric() || c == '_') && !text.starts_with(char::is_numeric),
        _ => text.chars().all(print::is_printable),
    }
}

fn is_decimal(c: char) -> bool {
    let is_unicode_digit = || crate::model::regex::Regex::matches_start(r"\d", &c.to_string()) == Ok(true);
    c.is_ascii_digit() || c.is_numeric() && is_unicode_digit()
}

fn code_of<'a>(c: char) -> Value<'a> {
    Value::Int(u32::from(c).into())
}

fn translation_table<'a>(arena: &'a Arena, args: &Args<'a>) -> Outcome<Value<'a>> {
    let ([from], [to, removed]) = args.split("maketrans", ["x"], ["y", "z"])?;
    let Some(to) = to else {
        let entries = mapping(from)?.iter().map(|(key, value)| Ok((code_of(character(key)?), value)));
        return Ok(arena.dict(entries.collect::<Outcome<Vec<_>>>()?).into());
    };
    let from = text(from)?;
    let to = text(to)?;
    let removed = removed.map_or(Ok(""), text)?;
    if from.chars().count() != to.chars().count() {
        return Err("the first two arguments of maketrans() must be equally long".into());
    }
    budget::spend(from.len() + removed.len());
    let replaced = from.chars().map(code_of).zip(to.chars().map(code_of));
    Ok(arena.dict(replaced.chain(removed.chars().map(|c| (code_of(c), Value::None)))).into())
}

fn translate(own: &str, table: Value<'_>) -> Outcome<String> {
    let mut out = String::new();
    for c in own.chars() {
        match super::item(table, code_of(c))? {
            None => out.push(c),
            Some(Value::None) => {}
            Some(Value::Str(text) | Value::Markup(text)) => out.push_str(text),
            Some(code) => out.push(character(code)?),
        }
        budget::spend(1);
        budget::allow_output(out.len());
    }
    Ok(out)
}
