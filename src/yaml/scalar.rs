//! Which type a scalar has, and its value: PyYAML's rules with Salt's changes.
//!
//! In Salt 3007: `salt.utils.yamlloader.SaltYamlSafeLoader.construct_scalar`.

use base64::Engine;
use num_bigint::BigInt;

use crate::model::text::{self, MAX_INT_DIGITS};
use crate::model::{Arena, Value};

/// The type of a scalar.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Kind {
    Null,
    Bool,
    Int,
    Float,
    Timestamp,
    Text,
    Binary,
    /// `<<`
    Merge,
    /// `=`
    Default,
}

/// Whether this text, written without quotes, is read back as text.
pub fn resolves_to_text(plain: &str) -> bool {
    Kind::of_plain(plain) == Kind::Text
}

impl Kind {
    pub fn of_plain(text: &str) -> Kind {
        match text {
            "" | "~" | "null" | "Null" | "NULL" => Kind::Null,
            "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => Kind::Bool,
            "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => Kind::Bool,
            "<<" => Kind::Merge,
            "=" => Kind::Default,
            _ if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) => Kind::Text,
            // Many are addresses and versions.
            _ if text.bytes().filter(|&byte| byte == b'.').count() > 1 => Kind::Text,
            _ if !text.starts_with('0') && text.bytes().all(|byte| byte.is_ascii_digit()) => Kind::Int,
            _ if is_int(unsigned(text)) => Kind::Int,
            _ if is_float(text) => Kind::Float,
            _ if is_timestamp(text) => Kind::Timestamp,
            _ => Kind::Text,
        }
    }

    /// The kind for a tag of YAML's own, given without its prefix.
    pub fn of_tag(name: &str) -> Option<Kind> {
        Some(match name {
            "null" => Kind::Null,
            "bool" => Kind::Bool,
            "int" => Kind::Int,
            "float" => Kind::Float,
            "timestamp" => Kind::Timestamp,
            "str" | "python/unicode" => Kind::Text,
            "binary" => Kind::Binary,
            "merge" => Kind::Merge,
            "value" => Kind::Default,
            _ => return None,
        })
    }

    /// `None` if the text is not of this kind.
    pub fn value<'a>(self, arena: &'a Arena, text: &str) -> Option<Value<'a>> {
        match self {
            Kind::Null => Some(Value::None),
            Kind::Bool => {
                let is_among = |words: [&str; 3]| words.iter().any(|word| text.eq_ignore_ascii_case(word));
                let is_true = is_among(["yes", "true", "on"]);
                (is_true || is_among(["no", "false", "off"])).then_some(Value::Bool(is_true))
            }
            Kind::Int => int(arena, without_leading_zeros(text)),
            Kind::Float => float(text).map(Value::Float),
            Kind::Text | Kind::Timestamp => Some(arena.str(text)),
            Kind::Binary => binary(text).map(|bytes| Value::Bytes(arena.slice(&bytes))),
            Kind::Merge | Kind::Default => None,
        }
    }
}

/// Salt reads `0644` as 644, so that file modes survive.
pub fn without_leading_zeros(text: &str) -> &str {
    if text.starts_with("0b") || text.starts_with("0x") {
        return text;
    }
    match text.trim_start_matches('0') {
        "" if !text.is_empty() => "0",
        rest => rest,
    }
}

fn unsigned(text: &str) -> &str {
    text.strip_prefix(['-', '+']).unwrap_or(text)
}

fn is_digits(text: &str, radix: u32) -> bool {
    text.chars().all(|c| c.is_digit(radix) || c == '_')
}

fn starts_with_digit(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
}

/// Digits, then any number of `:59`.
fn is_base_sixty(text: &str) -> bool {
    let mut parts = text.split(':');
    parts.next().is_some_and(|first| starts_with_digit(first) && is_digits(first, 10))
        && parts.all(|part| matches!(part.as_bytes(), [b'0'..=b'9'] | [b'0'..=b'5', b'0'..=b'9']))
}

fn is_int(text: &str) -> bool {
    match text.as_bytes() {
        [b'0', b'b', _, ..] => is_digits(&text[2..], 2),
        [b'0', b'x', _, ..] => is_digits(&text[2..], 16),
        [b'0', ..] => is_digits(text, 8),
        _ => is_base_sixty(text),
    }
}

fn is_float(text: &str) -> bool {
    if [".inf", ".Inf", ".INF"].contains(&unsigned(text)) || [".nan", ".NaN", ".NAN"].contains(&text) {
        return true;
    }
    let Some((whole, rest)) = text.split_once('.') else { return false };
    let (fraction, exponent) = rest.split_once(['e', 'E']).map_or((rest, None), |(a, b)| (a, Some(b)));
    let exponent_is_sound = exponent.is_none_or(|exponent| {
        let digits = exponent.strip_prefix(['-', '+']).unwrap_or("");
        !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()) && !whole.contains(':')
    });
    let start_is_sound = if whole.is_empty() { starts_with_digit(fraction) } else { is_base_sixty(unsigned(whole)) };
    start_is_sound && is_digits(fraction, 10) && exponent_is_sound
}

fn is_timestamp(text: &str) -> bool {
    const SHAPE: &str =
        r"(?a)\d{4}-(\d\d-\d\d|\d\d?-\d\d?([Tt]|[ \t]+)\d\d?:\d\d:\d\d(\.\d*)?([ \t]*(Z|[-+]\d\d?(:\d\d)?))?)$";
    text.as_bytes().get(4) == Some(&b'-')
        && text.is_ascii()
        && crate::model::regex::Regex::matches_start(SHAPE, text) == Ok(true)
}

fn int<'a>(arena: &'a Arena, text: &str) -> Option<Value<'a>> {
    if let Ok(number) = text.parse()
        && !unsigned(text).starts_with('0')
    {
        return Some(Value::Int(number));
    }
    let text = text.replace('_', "");
    let digits = unsigned(&text);
    let parse = |digits, base| text::parse_int(arena, digits, base)?.as_big();
    let size = match digits.as_bytes() {
        [b'0', b'b', ..] => parse(&digits[2..], 2)?,
        [b'0', b'x', ..] => parse(&digits[2..], 16)?,
        [b'0', ..] => parse(digits, 8)?,
        _ if digits.len() > MAX_INT_DIGITS => return None,
        _ => digits.split(':').try_fold(BigInt::ZERO, |total, part| Some(total * 60 + parse(part, 10)?))?,
    };
    Some(arena.integer(if text.starts_with('-') { -size } else { size }))
}

fn float(text: &str) -> Option<f64> {
    let text = text.replace('_', "").to_lowercase();
    let size = match unsigned(&text) {
        ".inf" => f64::INFINITY,
        ".nan" => f64::NAN,
        // From the smallest part up: the order of the additions shows in the last digit.
        digits => {
            let add = |(total, unit): (f64, f64), part| Some((total + text::parse_float(part)? * unit, unit * 60.0));
            digits.rsplit(':').try_fold((0.0, 1.0), add)?.0
        }
    };
    Some(if text.starts_with('-') { -size } else { size })
}

/// Python's decoder passes over characters outside the alphabet.
fn binary(text: &str) -> Option<Vec<u8>> {
    use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
    let engine = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true),
    );
    let symbols: Vec<u8> = text.bytes().filter(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(byte)).collect();
    engine.decode(symbols).ok().filter(|_| text.is_ascii())
}
