//! Filters for text.

use super::{Table, bare, sequences};
use crate::model::argument::given;
use crate::model::regex::Regex;
use crate::model::text::{is_space, normalize_path, split_lines};
use crate::model::{Value, budget, glob};
use crate::render::jinja::python::strings::{self, recase};
use crate::render::jinja::python::{self, Operator, char_range, count, flag, integer, like, str_of, text, truth};
use crate::render::jinja::run::Engine;
use crate::render::jinja::syntax::Marker;
use crate::render::jinja::{Args, Outcome};

pub const JINJA: Table = &[
    ("string", |engine, value, args| bare("string", args, as_text(engine, value)?)),
    ("lower", |engine, value, args| engine.call_method(as_text(engine, value)?, "lower", args)),
    ("upper", |engine, value, args| engine.call_method(as_text(engine, value)?, "upper", args)),
    ("capitalize", |engine, value, args| engine.call_method(as_text(engine, value)?, "capitalize", args)),
    ("trim", |engine, value, args| {
        let [chars] = args.bind("trim", ["chars"], 0)?;
        engine.call_method(as_text(engine, value)?, "strip", &Args::of(chars.as_slice()))
    }),
    ("center", |engine, value, args| {
        let width = args.bind("center", ["width"], 0)?[0].unwrap_or(Value::Int(80));
        engine.call_method(as_text(engine, value)?, "center", &Args::of(&[width]))
    }),
    ("title", |engine, value, args| {
        let words = str_of(engine.arena, value)?.split_inclusive(|c| is_space(c) || "-({[<".contains(c));
        let titled = words.map(|word| {
            let first = char_range(word, 0, 1);
            Ok(first.to_uppercase() + &word[first.len()..].to_lowercase())
        });
        bare("title", args, python::join(engine.arena, "", titled)?)
    }),
    ("wordcount", |engine, value, args| {
        let words = str_of(engine.arena, value)?.split(|c| !is_word_character(c));
        bare("wordcount", args, words.filter(|word| !word.is_empty()).count())
    }),
    ("format", |engine, value, args| {
        let values = match (&args.positional[..], &args.named[..]) {
            (values, []) => engine.arena.tuple(values),
            ([], named) => engine.arena.dict(named.iter().copied()).into(),
            _ => return Err("format() takes values by position or by name, not both".into()),
        };
        python::percent(engine.arena, as_text(engine, value)?, values)
    }),
    ("replace", replace),
    ("indent", indent),
    ("truncate", truncate),
    ("wordwrap", wordwrap),
];

pub const SALT: Table = &[
    ("skip", |_, _, args| bare("skip", args, "")),
    ("quote", quote),
    ("path_join", path_join),
    ("contains_whitespace", |_, value, args| bare("contains_whitespace", args, text(value)?.contains(is_space))),
    ("to_snake_case", to_snake_case),
    ("to_camelcase", |engine, value, args| {
        let upper = flag(args.bind("to_camelcase", ["uppercamel"], 0)?[0])?;
        let cased = |(index, word): (usize, &str)| {
            Ok(if upper || index > 0 { recase(word, "capitalize") } else { word.into() })
        };
        python::join(engine.arena, "", text(value)?.split('_').enumerate().map(cased)).map(Value::Str)
    }),
    ("sorted_ignorecase", |engine, value, args| {
        let key = |item| Ok(engine.arena.str(text(item)?.to_lowercase()));
        let items = sequences::sorted(engine.collect(value)?, false, key)?;
        bare("sorted_ignorecase", args, engine.arena.list(items.into_iter().map(|(_, item)| item)))
    }),
    ("check_whitelist_blacklist", |engine, value, args| {
        let [allowed, denied] = args.bind("check_whitelist_blacklist", ["whitelist", "blacklist"], 0)?;
        let listed = |patterns| is_listed(engine, value, patterns);
        Ok((listed(allowed)? != Some(false) && listed(denied)? != Some(true)).into())
    }),
];

/// `str(value)`, but safe text stays safe.
fn as_text<'a>(engine: &Engine<'a, '_>, value: Value<'a>) -> Outcome<Value<'a>> {
    Ok(like(value, str_of(engine.arena, value)?))
}

fn is_word_character(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn replace<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let ([old, new], [most]) = args.split("replace", ["old", "new"], ["count"])?;
    let escapes = engine.autoescape.get() && [value, old, new].iter().any(|text| matches!(text, Value::Markup(_)));
    let convert = |value| (if escapes { python::escape } else { str_of })(engine.arena, value);
    let replaced =
        strings::replace(convert(value)?, str_of(engine.arena, old)?, convert(new)?, strings::limit(given(most))?);
    Ok(if escapes { Value::Markup(engine.arena.text(&replaced)) } else { engine.arena.str(replaced) })
}

fn indent<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let [width, first, blank] = args.bind("indent", ["width", "first", "blank"], 0)?;
    let margin = match width.and_then(Value::as_str) {
        Some(margin) => margin.to_owned(),
        None => python::repeat(" ", width.map_or(Ok(4), count)?),
    };
    let first = flag(first)?;
    let blank = flag(blank)?;
    let whole = text(value)?.to_owned() + "\n";
    let mut out = String::with_capacity(whole.len() * 2);
    for (index, line) in split_lines(&whole, false).enumerate() {
        let indented = if index == 0 { first } else { blank || !line.is_empty() };
        out.extend([if index > 0 { "\n" } else { "" }, if indented { &margin } else { "" }, line]);
        budget::allow_output(out.len());
    }
    Ok(like(value, engine.arena.text(&out)))
}

fn truncate<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let [length, cuts_words, end, leeway] = args.bind("truncate", ["length", "killwords", "end", "leeway"], 0)?;
    let length = length.map_or(Ok(255), integer)?;
    let leeway = given(leeway).map_or(Ok(5), integer)?;
    let end = end.unwrap_or("...".into());
    let room = length.saturating_sub(text(end)?.chars().count() as i64);
    if room < 0 || leeway < 0 {
        return Err("truncate() needs a length that holds the ending, and no negative leeway".into());
    }
    if sequences::length(engine, value)? as i64 <= length.saturating_add(leeway) {
        return Ok(value);
    }
    let kept = char_range(text(value)?, 0, room as usize);
    let kept = if flag(cuts_words)? { kept } else { kept.rsplit_once(' ').map_or(kept, |(words, _)| words) };
    Operator::Add.apply(engine, like(value, kept), end)
}

fn wordwrap<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let [width, cuts_words, between, cuts_at_hyphens] =
        args.bind("wordwrap", ["width", "break_long_words", "wrapstring", "break_on_hyphens"], 0)?;
    let between = given(between).map(text).transpose()?.unwrap_or(engine.options.syntax.marker(Marker::Newline));
    let width = width.map_or(Ok(79), count)?;
    let cuts_words = cuts_words.map_or(Ok(true), truth)?;
    let cuts_at_hyphens = cuts_at_hyphens.map_or(Ok(true), truth)?;
    let paragraphs = split_lines(text(value)?, false).map(|paragraph| {
        if width == 0 {
            return Err("wordwrap() needs a width above zero".into());
        }
        budget::take(paragraph.len() * 8);
        let chars: Vec<char> = paragraph.chars().collect();
        let lines = wrap(&chars, width, cuts_words, cuts_at_hyphens);
        python::join(engine.arena, between, lines.into_iter().map(|line| Ok(String::from_iter(line))))
    });
    python::join(engine.arena, between, paragraphs).map(Value::Str)
}

/// Whether Python's `textwrap` may start a line at `at`.
fn may_break(text: &[char], at: usize, at_hyphens: bool) -> bool {
    let is = |offset: isize, test: fn(char) -> bool| {
        at.checked_add_signed(offset).and_then(|at| text.get(at)).is_some_and(|&c| test(c))
    };
    let blank = |c| matches!(c, '\t'..='\r' | ' ');
    let hyphen = |c| c == '-';
    let letter = |c: char| is_word_character(c) && !c.is_ascii_digit();
    let ends_word = |c| is_word_character(c) || "!\"'&.,?".contains(c);
    let after_compound = is(-1, hyphen)
        && is(-2, letter)
        && (is(-3, letter) || is(-3, hyphen) && is(-4, letter))
        && is(0, letter)
        && (is(1, letter) || is(1, hyphen) && is(2, letter));
    let dashes = |from: isize, step: isize| (0..).take_while(|count| is(from + count * step, hyphen)).count() as isize;
    let before_dash = || is(-1, ends_word) && dashes(0, 1) > 1 && is(dashes(0, 1), is_word_character);
    let after_dash = || is(0, is_word_character) && dashes(-1, -1) > 1 && is(-1 - dashes(-1, -1), ends_word);
    at == text.len() || is(-1, blank) != is(0, blank) || at_hyphens && (after_compound || before_dash() || after_dash())
}

pub fn wrap(text: &[char], width: usize, cuts_words: bool, at_hyphens: bool) -> Vec<&[char]> {
    budget::spend(text.len());
    let ends: Vec<usize> = (1..=text.len()).filter(|&at| may_break(text, at, at_hyphens)).collect();
    let word_end = |start: usize| ends[ends.partition_point(|&end| end <= start)];
    let is_blank = |part: &[char]| part.iter().copied().all(is_space);
    let mut lines = Vec::new();
    let mut start = 0;
    while start < text.len() {
        budget::take(size_of::<&str>());
        budget::spend(1);
        if !lines.is_empty() && is_blank(&text[start..word_end(start)]) {
            start = word_end(start);
        }
        // The line is `start..end`, and its last word starts at `last`.
        let mut last = start;
        let mut end = start;
        while end < text.len() && word_end(end) - start <= width {
            (last, end) = (end, word_end(end));
        }
        if end < text.len() && word_end(end) - end > width && (cuts_words || end == start) {
            let fits = &text[end..start + width];
            let hyphen =
                fits.iter().rposition(|&c| c == '-').filter(|&at| at_hyphens && fits[..at].iter().any(|&c| c != '-'));
            (last, end) = (end, if cuts_words { end + hyphen.map_or(fits.len(), |at| at + 1) } else { word_end(end) });
        }
        let line = &text[start..if is_blank(&text[last..end]) { last } else { end }];
        lines.extend(Some(line).filter(|line| !line.is_empty()));
        start = end;
    }
    lines
}

/// For a POSIX shell.
fn quote<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    args.exactly("quote", [])?;
    if !truth(value)? {
        return Ok("''".into());
    }
    if text(value)?.chars().all(|c| c.is_ascii_alphanumeric() || "_@%+=:,./-".contains(c)) {
        return Ok(value);
    }
    let inner = engine.call_method(value, "replace", &Args::of(&["'".into(), r#"'"'"'"#.into()]))?;
    Operator::Add.apply(engine, Operator::Add.apply(engine, "'".into(), inner)?, "'".into())
}

fn path_join<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let mut args = args.clone();
    args.take_named("use_posixpath");
    let parts = std::iter::once(&value).chain(args.only_positional("path_join")?);
    let joined = python::join(engine.arena, "/", parts.map(|&part| text(part).map(normalize_path)))?;
    // POSIX gives exactly two leading slashes a meaning of their own.
    let keeps_two = text(value)?.strip_prefix("//").is_some_and(|rest| !rest.starts_with('/'));
    Ok(engine.arena.str(String::from(if keeps_two { "/" } else { "" }) + &normalize_path(joined)))
}

fn to_snake_case<'a>(engine: &Engine<'a, '_>, value: Value<'a>, args: &Args<'a>) -> Outcome<Value<'a>> {
    let mut chars = text(value)?.chars().peekable();
    let mut previous = None::<char>;
    let mut out = String::new();
    chars.peek().ok_or("to_snake_case() needs at least one character")?;
    while let Some(c) = chars.next() {
        budget::spend(1);
        let next_is_lower = chars.peek().is_some_and(|next| next.is_lowercase());
        if c.is_uppercase() && previous.is_some_and(|previous| previous.is_lowercase() || next_is_lower) {
            out.push('_');
        }
        out.extend(c.to_lowercase());
        previous = Some(c);
    }
    bare("to_snake_case", args, engine.arena.str(out))
}

/// Whether any glob or regular expression matches; `None` if there are none.
fn is_listed<'a>(engine: &Engine<'a, '_>, value: Value<'a>, patterns: Option<Value<'a>>) -> Outcome<Option<bool>> {
    let patterns = match patterns {
        _ if !flag(patterns)? => return Ok(None),
        Some(pattern @ Value::Str(_)) => vec![pattern],
        _ => engine.collect(patterns.into())?,
    };
    let matches = |pattern: &str, text| {
        glob::matches(pattern, text) || Regex::matches_start(&format!(r"\A{pattern}\Z"), text) == Ok(true)
    };
    let mut pairs = patterns.iter().filter_map(|pattern| pattern.as_str().zip(value.as_str()));
    Ok(Some(pairs.any(|(pattern, text)| matches(pattern, text))))
}
