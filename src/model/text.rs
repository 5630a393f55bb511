//! Small rules about text that several folders share.

use std::borrow::Cow;

use num_bigint::BigInt;

use super::{Arena, Value, budget, print};

/// Python refuses to convert longer numbers to or from text, because the cost is quadratic.
pub const MAX_INT_DIGITS: usize = 4300;
/// The words of each refusal of something that Salt's own code can do.
pub const WITHOUT_PYTHON: &str = "is not supported without `saltern: python`";
/// The words of each refusal of something that a fleet's export cannot tell.
pub const WITHOUT_MASTER: &str = "is not known without the master";

/// Python's `str.isspace` for one character.
pub fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

pub fn without_bom(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

/// Python's `int(text, base)`; base 0 takes the base from the prefix.
pub fn parse_int<'a>(arena: &'a Arena, text: &str, base: u32) -> Option<Value<'a>> {
    let text = text.trim_matches(is_space);
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let prefixed = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => 16,
        [b'0', b'o' | b'O', ..] => 8,
        [b'0', b'b' | b'B', ..] => 2,
        _ => 0,
    };
    let (digits, base) = match base {
        _ if prefixed != 0 && [0, prefixed].contains(&base) => {
            (unsigned[2..].strip_prefix('_').unwrap_or(&unsigned[2..]), prefixed)
        }
        0 if unsigned.starts_with('0') && unsigned.contains(|c| c != '0' && c != '_') => return None,
        0 => (unsigned, 10),
        2..=36 => (unsigned, base),
        _ => return None,
    };
    let digits = without_underscores(digits, |c| c.is_digit(base))?;
    if digits.is_empty() || digits.len() > MAX_INT_DIGITS || !digits.chars().all(|c| c.is_digit(base)) {
        return None;
    }
    let sign = if text.starts_with('-') { -1 } else { 1 };
    match i64::from_str_radix(&digits, base) {
        Ok(number) => Some(Value::Int(sign * number)),
        Err(_) => Some(arena.integer(BigInt::parse_bytes(digits.as_bytes(), base)? * sign)),
    }
}

/// Python's `float(text)`.
pub fn parse_float(text: &str) -> Option<f64> {
    without_underscores(text.trim_matches(is_space), |c| c.is_ascii_digit())?.parse().ok()
}

/// Python allows an underscore only between two digits.
fn without_underscores(text: &str, is_digit: impl Fn(char) -> bool + Copy) -> Option<Cow<'_, str>> {
    if !text.contains('_') {
        return Some(text.into());
    }
    let between_digits = |(at, _)| text[..at].ends_with(is_digit) && text[at + 1..].starts_with(is_digit);
    text.match_indices('_').all(between_digits).then(|| text.replace('_', "").into())
}

/// Python's `str.splitlines`.
pub fn split_lines(mut text: &str, keep_ends: bool) -> impl Iterator<Item = &str> {
    const BREAKS: [char; 10] = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    std::iter::from_fn(move || {
        if text.is_empty() {
            return None;
        }
        budget::spend(1);
        let end = text.find(BREAKS).unwrap_or(text.len());
        let ending =
            if text[end..].starts_with("\r\n") { 2 } else { text[end..].chars().next().map_or(0, char::len_utf8) };
        let line = &text[..if keep_ends { end + ending } else { end }];
        text = &text[end + ending..];
        Some(line)
    })
}

/// Python's `posixpath.normpath`.
pub fn normalize_path(path: &str) -> String {
    let absolute = path.starts_with('/');
    let mut parts: Vec<&str> = Vec::new();
    for part in path.split('/').filter(|part| !["", "."].contains(part)) {
        match (part, parts.last()) {
            ("..", Some(&last)) if last != ".." => _ = parts.pop(),
            ("..", None) if absolute => {}
            _ => parts.push(part),
        }
    }
    match (absolute, parts.join("/")) {
        (true, joined) => format!("/{joined}"),
        (false, joined) if joined.is_empty() => ".".into(),
        (false, joined) => joined,
    }
}

/// Escapes whatever could drive a terminal or forge a log line. Tabs stay.
pub fn sanitize(text: &str) -> Cow<'_, str> {
    let is_harmful =
        |c: char| c.is_control() && c != '\t' || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_harmful) {
        return text.into();
    }
    let mut out = String::new();
    for c in text.chars() {
        if is_harmful(c) { print::write_escaped(&mut out, c) } else { out.push(c) }
    }
    out.into()
}

/// Outside text made fit for one line of a message: harmless, and cut short.
pub fn shorten(text: &str) -> String {
    const MOST: usize = 200;
    let end = text.floor_char_boundary(MOST);
    format!("{}{}", sanitize(&text[..end]), if end < text.len() { "..." } else { "" })
}

pub fn hex(bytes: &[u8]) -> String {
    let digit = |nibble: u8| char::from(b"0123456789abcdef"[usize::from(nibble)]);
    bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]).collect()
}

/// `"; did you mean 'x'?"` if one of `known` is a likely spelling of `word`, else nothing.
pub fn suggestion<T: AsRef<str>>(word: &str, known: impl IntoIterator<Item = T>) -> String {
    if word.len() > 100 {
        return String::new();
    }
    let sorted_parts = |text: &str| {
        let mut parts: Vec<_> = text.split('_').map(str::to_lowercase).collect();
        parts.sort();
        parts
    };
    let parts = sorted_parts(word);
    let distance = |other: &str| if sorted_parts(other) == parts { 0 } else { strsim::osa_distance(word, other) };
    let near = known.into_iter().filter(|other| other.as_ref() != word && other.as_ref().len() <= 100);
    let nearest = near.map(|other| (distance(other.as_ref()), other)).min_by_key(|(distance, _)| *distance);
    match nearest {
        Some((distance, other)) if distance <= (word.len() / 3).min(3) => {
            format!("; did you mean '{}'?", other.as_ref())
        }
        _ => String::new(),
    }
}
