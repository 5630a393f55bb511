//! How one value is laid out, for both `%` and `str.format`.

use num_bigint::BigInt;
use num_traits::Signed;

use super::{char_range, repeat};
use crate::model::{budget, print};

/// A parsed format specification, such as `>10.2f`.
#[derive(Clone, Copy, Default)]
pub struct Spec {
    pub fill: Option<char>,
    /// `<`, `>`, `^`, or `=` for padding between the sign and the digits.
    pub align: Option<char>,
    /// What stands before a number that is not negative.
    pub sign: Option<char>,
    pub alternate: bool,
    pub width: usize,
    pub grouping: Option<char>,
    pub precision: Option<usize>,
    pub kind: Option<char>,
}

/// No float has more digits than this; Rust refuses a much larger precision.
const MAX_FLOAT_DIGITS: usize = 1100;

impl Spec {
    pub fn text(&self, text: &str) -> String {
        self.pad("", self.precision.map_or(text, |most| char_range(text, 0, most)), '<')
    }

    /// The precision is the least number of digits.
    pub fn integer(&self, number: &BigInt) -> String {
        budget::spend(number.bits() as usize / 4);
        let (radix, prefix) = match self.kind {
            Some('b') => (2, "0b"),
            Some('o') => (8, "0o"),
            Some('x' | 'X') => (16, "0x"),
            _ => (10, ""),
        };
        let digits = number.magnitude().to_str_radix(radix);
        let digits = repeat("0", self.precision.unwrap_or(0).saturating_sub(digits.len())) + &digits;
        let prefix = if self.alternate { prefix } else { "" };
        self.number(number.is_negative(), prefix, &digits, "", if radix == 10 { 3 } else { 4 })
    }

    pub fn float(&self, number: f64) -> String {
        let size = if self.kind == Some('%') { number.abs() * 100.0 } else { number.abs() };
        let precision = self.precision.unwrap_or(6);
        let mut text = match self.kind {
            _ if !size.is_finite() => print::float(size),
            Some('f' | 'F' | '%') => fixed(size, precision),
            Some('e' | 'E') => scientific(size, precision),
            None if self.precision.is_none() => print::float(size),
            _ => self.general(size, precision.max(1)),
        };
        if self.alternate && size.is_finite() && !text.contains('.') {
            text.insert(text.find('e').unwrap_or(text.len()), '.');
        }
        text.extend(self.kind.filter(|&kind| kind == '%'));
        let (digits, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        self.number(number.is_sign_negative() && !number.is_nan(), "", digits, rest, 3)
    }

    fn general(&self, size: f64, digits: usize) -> String {
        let long = scientific(size, digits - 1);
        let exponent: i64 = long.rsplit('e').next().and_then(|exponent| exponent.parse().ok()).unwrap_or(0);
        // Without a type, a digit is kept after the point.
        let is_fixed = (-4..digits as i64 - i64::from(self.kind.is_none())).contains(&exponent);
        let text = if is_fixed { fixed(size, (digits as i64 - 1 - exponent) as usize) } else { long };
        let (mantissa, tail) = text.split_at(text.find('e').unwrap_or(text.len()));
        if self.alternate || !mantissa.contains('.') {
            return text;
        }
        let short = mantissa.trim_end_matches('0').trim_end_matches('.');
        [short, if is_fixed && self.kind.is_none() && !short.contains('.') { ".0" } else { "" }, tail].concat()
    }

    fn number(&self, negative: bool, prefix: &str, digits: &str, rest: &str, group: usize) -> String {
        let mut lead = String::from_iter(if negative { Some('-') } else { self.sign }) + prefix;
        let mut body = digits.to_owned();
        if let Some(separator) = self.grouping.filter(|_| !digits.is_empty()) {
            // Zeros that pad the number are grouped with it.
            let zero_padded = self.fill == Some('0') && self.align == Some('=');
            let room = if zero_padded { self.width.saturating_sub(lead.len() + rest.len()) } else { 0 };
            let wanted = room - room.saturating_sub(1) / (group + 1);
            let digits = repeat("0", wanted.saturating_sub(digits.len())) + digits;
            body.clear();
            for (index, digit) in digits.char_indices() {
                body.extend((index > 0 && (digits.len() - index).is_multiple_of(group)).then_some(separator));
                body.push(digit);
            }
        }
        body.push_str(rest);
        if self.kind.is_some_and(|kind| kind.is_ascii_uppercase()) {
            lead.make_ascii_uppercase();
            body.make_ascii_uppercase();
        }
        self.pad(&lead, &body, '>')
    }

    pub fn pad(&self, lead: &str, body: &str, usual_align: char) -> String {
        let room = self.width.saturating_sub(lead.len() + body.chars().count());
        let fill = |count| repeat(self.fill.unwrap_or(' ').encode_utf8(&mut [0; 4]), count);
        match self.align.unwrap_or(usual_align) {
            '<' => [lead, body, &fill(room)].concat(),
            '^' => [&fill(room / 2), lead, body, &fill(room - room / 2)].concat(),
            '=' => [lead, &fill(room), body].concat(),
            _ => [&fill(room), lead, body].concat(),
        }
    }
}

fn fixed(size: f64, precision: usize) -> String {
    budget::spend(precision.min(MAX_FLOAT_DIGITS));
    format!("{size:.0$}", precision.min(MAX_FLOAT_DIGITS)) + &repeat("0", precision.saturating_sub(MAX_FLOAT_DIGITS))
}

fn scientific(size: f64, precision: usize) -> String {
    budget::spend(precision.min(MAX_FLOAT_DIGITS));
    let text = print::with_signed_exponent(&format!("{size:.0$e}", precision.min(MAX_FLOAT_DIGITS)));
    text.replace('e', &(repeat("0", precision.saturating_sub(MAX_FLOAT_DIGITS)) + "e"))
}

/// Takes the leading digits off `rest`. A number too large to hold is too large to use, so it saturates.
pub fn take_number(rest: &mut &str) -> Option<usize> {
    let (digits, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
    *rest = after;
    (!digits.is_empty()).then(|| digits.parse::<u32>().unwrap_or(u32::MAX) as usize)
}

/// Takes the first character off `rest` if it is one of `choices`.
pub fn take_one(rest: &mut &str, choices: &str) -> Option<char> {
    let first = rest.chars().next().filter(|&c| choices.contains(c))?;
    *rest = &rest[first.len_utf8()..];
    Some(first)
}

/// Python's `ascii()` of a `repr()`.
pub fn ascii_only(text: &str) -> String {
    let mut out = String::new();
    for c in text.chars() {
        if c.is_ascii() {
            out.push(c)
        } else {
            print::write_escaped(&mut out, c)
        };
    }
    out
}
