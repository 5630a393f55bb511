//! JSON as Python's `json` module reads and writes it.
//!
//! It differs from strict JSON in ways that reach pillar: `NaN` and `Infinity`, integers of any
//! size, keys that are not text, and Python's spacing and float printing.

use super::print::{self, push};
use super::{Arena, Value, budget, sort_by_key};

/// A fault in JSON text, with its offset in bytes.
#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
pub struct Error {
    pub problem: &'static str,
    pub offset: usize,
}

/// The options of Python's `json.dumps`.
#[derive(Clone, Copy, Default)]
pub struct Style<'s> {
    pub indent: Option<&'s str>,
    pub sort_keys: bool,
    pub ascii: bool,
    /// Between items, and between a key and its value.
    pub separators: Option<(&'s str, &'s str)>,
    /// Write Python's `repr` of what JSON has no form for, instead of failing.
    pub lenient: bool,
}

pub fn parse<'a>(arena: &'a Arena, text: &str) -> Result<Value<'a>, Error> {
    let mut parser = Parser { arena, text, at: 0 };
    let value = parser.value()?;
    parser.skip_space();
    if parser.at < text.len() { Err(parser.error("extra data after the JSON value")) } else { Ok(value) }
}

struct Parser<'a, 't> {
    arena: &'a Arena,
    text: &'t str,
    at: usize,
}

impl<'a> Parser<'a, '_> {
    fn error(&self, problem: &'static str) -> Error {
        Error { problem, offset: self.at }
    }

    fn skip_while(&mut self, wanted: impl Fn(u8) -> bool) -> usize {
        let count = self.text.as_bytes()[self.at..].iter().take_while(|&&byte| wanted(byte)).count();
        self.at += count;
        count
    }

    fn skip_space(&mut self) {
        self.skip_while(|byte| b" \t\r\n".contains(&byte));
    }

    fn eat(&mut self, word: &str) -> bool {
        let found = self.text[self.at..].starts_with(word);
        self.at += if found { word.len() } else { 0 };
        found
    }

    fn value(&mut self) -> Result<Value<'a>, Error> {
        let _level = budget::descend();
        self.skip_space();
        if self.eat("\"") {
            return self.string();
        }
        if self.eat("[") {
            let list = self.arena.new_list();
            self.members("]", |parser| parser.value().map(|item| list.push(item)))?;
            return Ok(Value::List(list));
        }
        if self.eat("{") {
            let dict = self.arena.empty_dict();
            self.members("}", |parser| parser.entry().map(|(key, value)| _ = dict.insert(key, value)))?;
            return Ok(Value::Dict(dict));
        }
        let words = [
            ("null", Value::None),
            ("true", Value::Bool(true)),
            ("false", Value::Bool(false)),
            ("NaN", Value::Float(f64::NAN)),
            ("Infinity", Value::Float(f64::INFINITY)),
            ("-Infinity", Value::Float(f64::NEG_INFINITY)),
        ];
        match words.into_iter().find(|(word, _)| self.eat(word)) {
            Some((_, value)) => Ok(value),
            None => self.number(),
        }
    }

    fn members(&mut self, close: &str, mut member: impl FnMut(&mut Self) -> Result<(), Error>) -> Result<(), Error> {
        self.skip_space();
        if self.eat(close) {
            return Ok(());
        }
        loop {
            member(self)?;
            self.skip_space();
            if self.eat(close) {
                return Ok(());
            }
            if !self.eat(",") {
                return Err(self.error("expected ',' or a closing bracket"));
            }
        }
    }

    fn entry(&mut self) -> Result<(Value<'a>, Value<'a>), Error> {
        self.skip_space();
        if !self.eat("\"") {
            return Err(self.error("expected a key in double quotes"));
        }
        let key = self.string()?;
        self.skip_space();
        if self.eat(":") { Ok((key, self.value()?)) } else { Err(self.error("expected ':'")) }
    }

    fn number(&mut self) -> Result<Value<'a>, Error> {
        let start = self.at;
        let digits = |parser: &mut Self| match parser.skip_while(|byte| byte.is_ascii_digit()) {
            0 => Err(parser.error("expected a JSON value")),
            _ => Ok(()),
        };
        self.eat("-");
        if !self.eat("0") {
            digits(self)?;
        }
        let integer_end = self.at;
        if self.eat(".") {
            digits(self)?;
        }
        if self.eat("e") || self.eat("E") {
            _ = self.eat("+") || self.eat("-");
            digits(self)?;
        }
        let text = &self.text[start..self.at];
        let number = match self.at == integer_end {
            true => super::text::parse_int(self.arena, text, 10),
            false => text.parse().ok().map(Value::Float),
        };
        number.ok_or_else(|| self.error("the number is too long"))
    }

    fn string(&mut self) -> Result<Value<'a>, Error> {
        let mut text = String::new();
        loop {
            let start = self.at;
            self.skip_while(|byte| byte >= 0x20 && byte != b'"' && byte != b'\\');
            text.push_str(&self.text[start..self.at]);
            if self.eat("\"") {
                return Ok(self.arena.str(text));
            }
            if !self.eat("\\") {
                return Err(self.error("the string is not closed, or holds a control character"));
            }
            text.push(self.escape().ok_or_else(|| self.error("invalid escape"))?);
        }
    }

    fn escape(&mut self) -> Option<char> {
        if self.eat("u") {
            let first = self.code_unit()?;
            let second = if (0xd800..0xdc00).contains(&first) && self.eat("\\u") { self.code_unit() } else { None };
            return char::decode_utf16(std::iter::once(first).chain(second)).next()?.ok();
        }
        let position = ["\"", "\\", "/", "b", "f", "n", "r", "t"].iter().position(|name| self.eat(name))?;
        Some(char::from(b"\"\\/\x08\x0c\n\r\t"[position]))
    }

    fn code_unit(&mut self) -> Option<u16> {
        let digits = self.text.get(self.at..self.at + 4).filter(|digits| !digits.starts_with('+'))?;
        self.at += 4;
        u16::from_str_radix(digits, 16).ok()
    }
}

pub fn dump(value: Value<'_>, style: Style<'_>) -> Result<String, String> {
    dump_within(value, style, 0)
}

/// Indented for a place inside `depth` lists and maps.
pub fn dump_within(value: Value<'_>, style: Style<'_>, depth: usize) -> Result<String, String> {
    let mut writer = Writer { out: String::new(), style, depth };
    writer.value(value)?;
    Ok(writer.out)
}

/// A map's key, which JSON has only as text.
pub fn dump_key(key: Value<'_>, style: Style<'_>) -> Result<String, String> {
    let mut writer = Writer { out: String::new(), style, depth: 0 };
    writer.key(key)?;
    Ok(writer.out)
}

struct Writer<'s> {
    out: String,
    style: Style<'s>,
    depth: usize,
}

impl Writer<'_> {
    fn value(&mut self, value: Value<'_>) -> Result<(), String> {
        let _level = budget::descend();
        budget::allow_output(self.out.len());
        match value {
            Value::Str(text) | Value::Markup(text) => self.string(text),
            Value::List(list) => self.members("[", list.iter(), "]", Self::value)?,
            Value::Tuple(items) => self.members("[", items.iter().copied(), "]", Self::value)?,
            Value::Dict(dict) => {
                let mut entries: Vec<_> = dict.iter().collect();
                if self.style.sort_keys {
                    sort_by_key(&mut entries, false, |(key, _)| key)?;
                }
                self.members("{", entries.into_iter(), "}", Self::entry)?;
            }
            other => match scalar(other) {
                Some(text) => self.out.push_str(&text),
                None => self.foreign(other)?,
            },
        }
        Ok(())
    }

    fn foreign(&mut self, value: Value<'_>) -> Result<(), String> {
        match value {
            Value::Undefined(missing) => return Err(missing.message()),
            _ if self.style.lenient => self.string(&format!("{value:?}")),
            _ => return Err(format!("a '{}' object cannot be written as JSON", value.type_name())),
        }
        Ok(())
    }

    fn key(&mut self, key: Value<'_>) -> Result<(), String> {
        match (key.as_str(), scalar(key)) {
            (Some(text), _) => self.string(text),
            (_, Some(text)) => self.string(&text),
            _ => self.foreign(key)?,
        }
        Ok(())
    }

    fn entry<'a>(&mut self, (key, value): (Value<'a>, Value<'a>)) -> Result<(), String> {
        self.key(key)?;
        self.out.push_str(self.style.separators.map_or(": ", |separators| separators.1));
        self.value(value)
    }

    fn members<T>(
        &mut self,
        open: &str,
        members: impl Iterator<Item = T>,
        close: &str,
        write: impl Fn(&mut Self, T) -> Result<(), String>,
    ) -> Result<(), String> {
        let usual_comma = if self.style.indent.is_some() { "," } else { ", " };
        let comma = self.style.separators.map_or(usual_comma, |separators| separators.0);
        self.out.push_str(open);
        self.depth += 1;
        let mut any = false;
        for member in members {
            self.out.push_str(if any { comma } else { "" });
            any = true;
            self.new_line();
            write(self, member)?;
        }
        self.depth -= 1;
        if any {
            self.new_line();
        }
        self.out.push_str(close);
        Ok(())
    }

    fn new_line(&mut self) {
        if let Some(indent) = self.style.indent {
            budget::allow_output(self.out.len() + indent.len() * self.depth);
            self.out.push('\n');
            self.out.extend(std::iter::repeat_n(indent, self.depth));
        }
    }

    fn string(&mut self, text: &str) {
        budget::scan(text.len());
        self.out.push('"');
        let plain =
            text.bytes().take_while(|byte| matches!(byte, b' '..=b'~') && !matches!(byte, b'"' | b'\\')).count();
        self.out.push_str(&text[..plain]);
        for c in text[plain..].chars() {
            match "\"\\\x08\x0c\n\r\t".find(c) {
                Some(position) => self.out.extend(['\\', char::from(b"\"\\bfnrt"[position])]),
                None if c < ' ' || (self.style.ascii && c > '~') => {
                    for unit in c.encode_utf16(&mut [0; 2]) {
                        push(&mut self.out, format_args!("\\u{unit:04x}"));
                    }
                }
                None => self.out.push(c),
            }
        }
        self.out.push('"');
    }
}

fn scalar(value: Value<'_>) -> Option<String> {
    Some(match value {
        Value::None => "null".into(),
        Value::Bool(flag) => flag.to_string(),
        Value::Int(_) | Value::Big(_) => value.to_string(),
        Value::Float(number) if number.is_finite() => print::float(number),
        Value::Float(number) => print::float(number).replace("nan", "NaN").replace("inf", "Infinity"),
        _ => return None,
    })
}
