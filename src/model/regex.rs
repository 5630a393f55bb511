//! Python's regular expressions, respelled for `fancy-regex`.

use std::sync::{Arc, LazyLock};

use fancy_regex::{Captures, RegexBuilder};

use super::budget;
use super::text::shorten;
use crate::util::cache::Cache;

const CACHE_BYTES: usize = 16 << 20;
/// The crate does not tell a compiled pattern's size; this is typical with its search caches.
const ESTIMATED_BYTES: usize = 32 << 10;
const MAX_PATTERN_BYTES: usize = 256 << 10;

static COMPILED: LazyLock<Cache<Arc<fancy_regex::Regex>>> = LazyLock::new(|| Cache::new("regex", CACHE_BYTES));

/// The flags of Python's `re`, and whether a match must begin at the start.
#[derive(Clone, Copy, Default)]
pub struct Flags {
    pub ignore_case: bool,
    pub multiline: bool,
    /// Match only at the start, as `re.match` does.
    pub anchored: bool,
}

/// A compiled pattern in Python's syntax.
#[derive(Clone)]
pub struct Regex(Arc<fancy_regex::Regex>);

impl Regex {
    pub fn new(pattern: &str, flags: Flags) -> Result<Self, String> {
        let invalid =
            |cause: &dyn std::fmt::Display| format!("invalid regular expression '{}': {cause}", shorten(pattern));
        if pattern.len() > MAX_PATTERN_BYTES {
            return Err(invalid(&format!("longer than {MAX_PATTERN_BYTES} bytes")));
        }
        let key = [&[flags.ignore_case, flags.multiline, flags.anchored].map(u8::from), pattern.as_bytes()].concat();
        let compile = || {
            budget::spend(10_000);
            let respelled = respell(pattern, flags).map_err(|cause| invalid(&cause))?;
            let regex = RegexBuilder::new(&respelled).build().map_err(|error| invalid(&error))?;
            Ok((Arc::new(regex), ESTIMATED_BYTES + 256 * pattern.len()))
        };
        COMPILED.get_or_make(&key, compile).map(Regex)
    }

    /// Python's `re.match(pattern, text)`, as a yes or no.
    pub fn matches_start(pattern: &str, text: &str) -> Result<bool, String> {
        Regex::new(pattern, Flags { anchored: true, ..Flags::default() })?.is_match(text)
    }

    pub fn is_match(&self, text: &str) -> Result<bool, String> {
        budget::spend(16 + text.len());
        self.0.is_match(text).map_err(gave_up)
    }

    pub fn captures<'t>(&self, text: &'t str, from: usize) -> Result<Option<Captures<'t>>, String> {
        budget::spend(64);
        self.0.captures_from_pos(text, from).map_err(gave_up)
    }

    pub fn group_named(&self, name: &str) -> Option<usize> {
        self.0.capture_names().position(|other| other == Some(name))
    }

    pub fn group_count(&self) -> usize {
        self.0.captures_len() - 1
    }
}

fn gave_up(error: fancy_regex::Error) -> String {
    format!("the regular expression was given up: {error}")
}

fn respell(pattern: &str, flags: Flags) -> Result<String, String> {
    let (inline, pattern) = leading_flags(pattern);
    let multiline = flags.multiline || inline.contains('m');
    let verbose = inline.contains('x');
    let ascii = inline.contains('a');
    let mut out = String::from(if flags.anchored { r"\A" } else { "" });
    out.push_str("(?");
    let options = [('i', flags.ignore_case || inline.contains('i')), ('m', multiline), ('s', inline.contains('s'))];
    out.extend(options.iter().filter(|(_, on)| *on).map(|(letter, _)| letter));
    out.push(':');
    let mut rest = pattern.chars();
    let mut open_groups = 0_usize;
    while let Some(c) = rest.next() {
        match c {
            '\\' => respell_escape(&mut rest, &mut out, false, ascii)?,
            '[' => respell_class(&mut rest, &mut out, ascii)?,
            // Python's `$` also matches before a final newline.
            '$' if !multiline => out.push_str(r"(?=\n?\z)"),
            '{' => match rest.as_str().split_once('}').filter(|(counts, _)| is_repeat_count(counts)) {
                Some((counts, after)) => {
                    out.extend(["{", if counts.starts_with(',') { "0" } else { "" }, counts, "}"]);
                    rest = after.chars();
                }
                None => out.push_str(r"\{"),
            },
            '}' => out.push_str(r"\}"),
            '#' if verbose => _ = rest.find(|&c| c == '\n'),
            c if verbose && c.is_ascii_whitespace() => {}
            '(' | ')' => {
                open_groups = open_groups.checked_add_signed(if c == '(' { 1 } else { -1 }).ok_or("unbalanced ')'")?;
                out.push(c);
            }
            c => out.push(c),
        }
    }
    if open_groups > 0 {
        return Err("a '(' is not closed".into());
    }
    Ok(out + ")")
}

fn leading_flags(pattern: &str) -> (&str, &str) {
    let group = pattern.strip_prefix("(?").and_then(|rest| rest.split_once(')'));
    group.filter(|(letters, _)| letters.chars().all(|c| "aimsux".contains(c))).unwrap_or(("", pattern))
}

fn is_repeat_count(counts: &str) -> bool {
    !counts.is_empty() && counts.matches(',').count() < 2 && counts.chars().all(|c| c.is_ascii_digit() || c == ',')
}

fn push_literal(out: &mut String, c: char) {
    match c {
        c if c.is_alphanumeric() => out.push(c),
        c => out.push_str(&format!(r"\x{{{:x}}}", u32::from(c))),
    }
}

fn respell_escape(rest: &mut std::str::Chars<'_>, out: &mut String, in_class: bool, ascii: bool) -> Result<(), String> {
    let whole = rest.as_str();
    let octal_digits = whole.bytes().take(3).take_while(|byte| (b'0'..=b'7').contains(byte)).count();
    match rest.next().ok_or("it ends in a backslash")? {
        first if first == '0' || octal_digits == 3 || (in_class && octal_digits > 0) => {
            let code = u8::from_str_radix(&whole[..octal_digits], 8).map_err(|_| "octal escape out of range")?;
            push_literal(out, code.into());
            *rest = whole[octal_digits..].chars();
        }
        'b' if in_class => push_literal(out, '\x08'),
        'Z' if !in_class => out.push_str(r"\z"),
        c @ ('d' | 'D' | 's' | 'S' | 'w' | 'W') if ascii => {
            let members = match c.to_ascii_lowercase() {
                'd' => "0-9",
                's' => r" \t-\r",
                _ => "0-9A-Za-z_",
            };
            out.extend([if c.is_uppercase() { "[^" } else { "[" }, members, "]"]);
        }
        c if "AbBdDsSwWafnrtvxuU123456789".contains(c) => out.extend(['\\', c]),
        c if c.is_ascii_alphabetic() => return Err(format!("bad escape \\{c}")),
        c => push_literal(out, c),
    }
    Ok(())
}

/// Python has no nested classes and no set operators, so all punctuation is literal.
fn respell_class(rest: &mut std::str::Chars<'_>, out: &mut String, ascii: bool) -> Result<(), String> {
    out.push('[');
    if rest.as_str().starts_with('^') {
        out.extend(rest.next());
    }
    let mut first = true;
    let mut may_start_range = false;
    let mut ends_range = false;
    loop {
        match rest.next().ok_or("a '[' is not closed")? {
            ']' if !first => break,
            '-' if may_start_range && !rest.as_str().starts_with(']') => {
                out.push('-');
                (may_start_range, ends_range) = (false, true);
                continue;
            }
            '\\' => respell_escape(rest, out, true, ascii)?,
            c => push_literal(out, c),
        }
        (first, may_start_range, ends_range) = (false, !ends_range, false);
    }
    out.push(']');
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_re_match() {
        let cases = [
            ("a|b", "xb", false),
            ("a$", "a\n", true),
            (r"a\Z", "a\n", false),
            ("a{,2}b{x}", "aab{x}", true),
            (r"[[a&&b\]-]+\<$", "[&]-<", true),
            ("(?i)WEB(?!x)", "web1", true),
            (r"(?P<c>.)(?P=c)\101", "aaA", true),
        ];
        for (pattern, text, expected) in cases {
            assert_eq!(Regex::matches_start(pattern, text), Ok(expected), "{pattern}");
        }
        for bad in ["web(", "a)(b", r"\p{L}", "[a"] {
            assert!(Regex::matches_start(bad, "").is_err(), "{bad}");
        }
    }
}
