//! Source text to tokens, with Jinja's control of white space.

use std::borrow::Cow;

use super::ast::Literal;
use super::{BYTES_PER_TOKEN, Parsed, SyntaxError};
use crate::model::text::{is_space, parse_int, shorten};
use crate::model::{Arena, Value, budget};
use crate::render::jinja::syntax::{Marker, Syntax};

const OPERATORS: [&str; 26] = [
    "//", "**", "==", "!=", ">=", "<=", "+", "-", "/", "*", "%", "~", "[", "]", "(", ")", "{", "}", ">", "<", "=", ".",
    ":", "|", ",", ";",
];

/// One piece of a template's source.
#[derive(Clone, PartialEq)]
pub enum Token<'s> {
    Text(Box<str>),
    Name(&'s str),
    Literal(Literal),
    /// An operator, or a tag's delimiter in its default spelling.
    Symbol(&'static str),
    End,
}

/// Jinja reads every line ending as `\n` and drops the last one.
pub fn with_plain_newlines<'s>(source: &'s str, syntax: &Syntax) -> Cow<'s, str> {
    let ending = ["\r\n", "\n", "\r"].iter().find_map(|ending| source.strip_suffix(ending));
    let source = ending.filter(|_| !syntax.keeps_trailing_newline()).unwrap_or(source);
    if source.contains('\r') { source.replace("\r\n", "\n").replace('\r', "\n").into() } else { source.into() }
}

/// The tokens with their lines.
pub fn tokenize<'s>(source: &'s str, syntax: &Syntax) -> Parsed<Vec<(Token<'s>, u32)>> {
    let mut lexer = Lexer { source, syntax, at: 0, line: 1, tokens: Vec::new() };
    while let Some((opener, start, end)) = lexer.next_opener() {
        if let Some(end) = lexer.after_word_tag(start, "raw") {
            lexer.text_before(start, Marker::BlockStart);
            lexer.advance_to(end);
            lexer.raw()?;
            continue;
        }
        lexer.text_before(start, opener);
        lexer.advance_to(end + usize::from(source[end..].starts_with(['-', '+'])));
        match opener {
            Marker::CommentStart => lexer.comment()?,
            Marker::LineComment => lexer.advance_to(lexer.at + lexer.rest().find('\n').unwrap_or(lexer.rest().len())),
            _ => lexer.tag(opener)?,
        }
    }
    lexer.text(lexer.rest());
    lexer.advance_to(source.len());
    lexer.push(Token::End);
    Ok(lexer.tokens)
}

struct Lexer<'s, 'o> {
    source: &'s str,
    syntax: &'o Syntax,
    at: usize,
    line: u32,
    tokens: Vec<(Token<'s>, u32)>,
}

impl<'s> Lexer<'s, '_> {
    /// The next opening marker, where it starts and where it ends.
    fn next_opener(&self) -> Option<(Marker, usize, usize)> {
        use Marker::{BlockStart, CommentStart, LineComment, LineStatement, VariableStart};
        let mut openers = [VariableStart, LineStatement, LineComment, CommentStart, BlockStart]
            .map(|opener| (opener, self.syntax.marker(opener)));
        openers.sort_by_key(|(_, text)| usize::MAX - text.len());
        let openers = &openers[..openers.iter().filter(|(_, text)| !text.is_empty()).count()];
        self.rest().char_indices().find_map(|(offset, _)| {
            let start = self.at + offset;
            let (before, rest) = self.source.split_at(start);
            let starts_line = before.is_empty() || before.ends_with('\n');
            openers.iter().find_map(|&(opener, text)| {
                let rest = match opener {
                    LineStatement if starts_line => rest.trim_start_matches([' ', '\t', '\x0b']),
                    LineComment if starts_line || !before.ends_with(is_space) => {
                        rest.trim_start_matches(|c| is_space(c) && c != '\n')
                    }
                    LineStatement | LineComment => return None,
                    _ => rest,
                };
                Some((opener, start, self.offset_of(rest.strip_prefix(text)?)))
            })
        })
    }

    /// Emits the text up to a marker at `start`, less what the marker strips.
    fn text_before(&mut self, start: usize, opener: Marker) {
        let text = &self.source[self.at..start];
        let after = self.source[start..].strip_prefix(self.syntax.marker(opener)).unwrap_or("");
        let line_start = text.rfind('\n').map_or(0, |at| at + 1);
        let starts_line = line_start > 0 || self.at == 0 || self.source[..self.at].ends_with('\n');
        let strips_indent = self.syntax.lstrips_blocks() && opener != Marker::VariableStart && !after.starts_with('+');
        self.text(if after.starts_with('-') {
            text.trim_end_matches(is_space)
        } else if strips_indent && starts_line && text[line_start..].chars().all(is_space) {
            &text[..line_start]
        } else {
            text
        });
    }

    /// The end of `{% raw %}` or `{% endraw %}`, if that is what stands at `start`.
    fn after_word_tag(&self, start: usize, word: &str) -> Option<usize> {
        let rest = self.source[start..].strip_prefix(self.syntax.marker(Marker::BlockStart))?;
        let rest = rest.strip_prefix(['-', '+']).unwrap_or(rest).trim_start_matches(is_space);
        let rest = rest.strip_prefix(word)?.trim_start_matches(is_space);
        self.after_closer(rest, Marker::BlockEnd, word != "raw")
    }

    /// The end of `closer` and of the white space it strips, if `rest` starts with it.
    fn after_closer(&self, rest: &str, closer: Marker, obeys_trim_blocks: bool) -> Option<usize> {
        let closer = self.syntax.marker(closer);
        let signed = |sign| rest.strip_prefix(sign)?.strip_prefix(closer);
        let after = match (signed('+'), signed('-')) {
            (Some(after), _) if obeys_trim_blocks => after,
            (_, Some(after)) => after.trim_start_matches(is_space),
            _ => {
                let after = rest.strip_prefix(closer)?;
                after.strip_prefix('\n').filter(|_| obeys_trim_blocks && self.syntax.trims_blocks()).unwrap_or(after)
            }
        };
        Some(self.offset_of(after))
    }

    fn raw(&mut self) -> Parsed<()> {
        let mut starts = self.rest().char_indices().map(|(offset, _)| self.at + offset);
        let found = starts.find_map(|start| Some((start, self.after_word_tag(start, "endraw")?)));
        let (start, end) = found.ok_or_else(|| self.error("this 'raw' has no 'endraw'"))?;
        self.text_before(start, Marker::BlockStart);
        self.advance_to(end);
        Ok(())
    }

    fn comment(&mut self) -> Parsed<()> {
        let rest = self.rest();
        let end = rest.char_indices().find_map(|(at, _)| self.after_closer(&rest[at..], Marker::CommentEnd, true));
        if end.is_some() || !rest.is_empty() {
            self.advance_to(end.ok_or_else(|| self.error("this comment is not closed"))?);
        }
        Ok(())
    }

    fn tag(&mut self, opener: Marker) -> Parsed<()> {
        let (open, close) = if opener == Marker::VariableStart { ("{{", "}}") } else { ("{%", "%}") };
        let unclosed = self.error(format!("this '{open}' is not closed"));
        self.push(Token::Symbol(open));
        let mut brackets = Vec::new();
        loop {
            if let Some(end) = brackets.is_empty().then(|| self.end_of_tag(opener)).flatten() {
                self.push(Token::Symbol(close));
                self.advance_to(end);
                return Ok(());
            }
            let rest = self.rest();
            let (token, length) = match rest.chars().next() {
                None => return Err(unclosed),
                Some(c) if is_space(c) => {
                    self.advance_to(self.offset_of(rest.trim_start_matches(is_space)));
                    continue;
                }
                Some('0'..='9') => self.number()?,
                Some(quote @ ('"' | '\'')) => self.string(quote)?,
                Some(c) if c.is_alphabetic() || c == '_' => {
                    let length = rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len());
                    (Token::Name(&rest[..length]), length)
                }
                Some(c) => {
                    let operator = OPERATORS.into_iter().find(|operator| rest.starts_with(operator));
                    let operator = operator.ok_or_else(|| self.error(format!("unexpected character {c:?}")))?;
                    self.balance(&mut brackets, c)?;
                    (Token::Symbol(operator), operator.len())
                }
            };
            self.push(token);
            self.advance_to(self.at + length);
        }
    }

    fn end_of_tag(&self, opener: Marker) -> Option<usize> {
        let rest = self.rest();
        match opener {
            Marker::VariableStart => self.after_closer(rest, Marker::VariableEnd, false),
            Marker::BlockStart => self.after_closer(rest, Marker::BlockEnd, true),
            _ => match self.offset_of(rest.trim_start_matches(is_space)) {
                end if end == self.source.len() => Some(end),
                end => self.source[self.at..end].rfind('\n').map(|at| self.at + at + 1),
            },
        }
    }

    fn balance(&self, closers: &mut Vec<char>, c: char) -> Parsed<()> {
        match c {
            '(' => closers.push(')'),
            '[' => closers.push(']'),
            '{' => closers.push('}'),
            ')' | ']' | '}' => match closers.pop() {
                Some(expected) if expected == c => {}
                Some(expected) => return Err(self.error(format!("expected '{expected}', found '{c}'"))),
                None => return Err(self.error(format!("unexpected '{c}'"))),
            },
            _ => {}
        }
        Ok(())
    }

    fn number(&self) -> Parsed<(Token<'s>, usize)> {
        let rest = self.rest();
        // The end of a run of digits that starts at `from`, with single underscores before any of them.
        let digits = |from: usize, radix: u32| {
            let is_digit = |at: usize| rest.as_bytes().get(at).is_some_and(|&byte| char::from(byte).is_digit(radix));
            (from..).find(|&at| !(is_digit(at) || rest[at..].starts_with('_') && is_digit(at + 1))).unwrap_or(from)
        };
        let part = |from: usize, leads: &[&str]| {
            let mut tails = leads.iter().filter_map(|lead| rest[from..].strip_prefix(lead));
            let tail = tails.find(|tail| tail.starts_with(|c: char| c.is_ascii_digit()));
            tail.map_or(from, |tail| digits(rest.len() - tail.len(), 10))
        };
        let whole = digits(0, 10);
        let end = part(part(whole, &["."]), &["e", "e+", "e-", "E", "E+", "E-"]);
        if end > whole && !self.source[..self.at].ends_with('.') {
            let number = rest[..end].replace('_', "").parse().map_err(|_| self.error("malformed number"))?;
            return Ok((Token::Literal(Literal::Float(number)), end));
        }
        let end = match rest.as_bytes() {
            [b'0', b'b' | b'B', ..] if digits(2, 2) > 2 => digits(2, 2),
            [b'0', b'o' | b'O', ..] if digits(2, 8) > 2 => digits(2, 8),
            [b'0', b'x' | b'X', ..] if digits(2, 16) > 2 => digits(2, 16),
            _ => whole,
        };
        let literal = match parse_int(&Arena::default(), &rest[..end], 0) {
            Some(Value::Int(number)) => Literal::Int(number),
            Some(Value::Big(digits)) => Literal::Big(digits.into()),
            _ => return Err(self.error(format!("'{}' is too long or starts with a zero", shorten(&rest[..end])))),
        };
        Ok((Token::Literal(literal), end))
    }

    fn string(&self, quote: char) -> Parsed<(Token<'s>, usize)> {
        let mut text = String::new();
        let mut rest = self.rest()[1..].chars();
        loop {
            match rest.next().ok_or_else(|| self.error("this string is not closed"))? {
                '\\' => unescape(&mut rest, &mut text).map_err(|cause| self.error(cause))?,
                '\n' => text.push_str(self.syntax.marker(Marker::Newline)),
                c if c == quote => break,
                c => text.push(c),
            }
        }
        Ok((Token::Literal(Literal::Str(text.into())), self.offset_of(rest.as_str()) - self.at))
    }

    fn text(&mut self, text: &str) {
        if !text.is_empty() {
            budget::take(text.len());
            self.push(Token::Text(text.replace('\n', self.syntax.marker(Marker::Newline)).into()));
        }
    }

    fn push(&mut self, token: Token<'s>) {
        budget::spend(1);
        budget::take(BYTES_PER_TOKEN);
        self.tokens.push((token, self.line));
    }

    fn advance_to(&mut self, offset: usize) {
        self.line += self.source[self.at..offset].matches('\n').count() as u32;
        self.at = offset;
    }

    fn rest(&self) -> &'s str {
        &self.source[self.at..]
    }

    fn offset_of(&self, tail: &str) -> usize {
        self.source.len() - tail.len()
    }

    fn error(&self, cause: impl Into<String>) -> SyntaxError {
        SyntaxError { cause: cause.into(), line: self.line }
    }
}

/// Python's escapes, after the backslash. An unknown one stays as it is.
fn unescape(rest: &mut std::str::Chars<'_>, out: &mut String) -> Result<(), &'static str> {
    let whole = rest.as_str();
    let (digits, radix, length) = match rest.next() {
        None | Some('\n') => return Ok(()),
        Some('N') => return Err("the escape \\N{name} is not supported; write the character or its \\u code"),
        Some('x') => (whole.get(1..3), 16, 3),
        Some('u') => (whole.get(1..5), 16, 5),
        Some('U') => (whole.get(1..9), 16, 9),
        Some('0'..='7') => {
            let length = whole.chars().take(3).take_while(|c| c.is_digit(8)).count();
            (whole.get(..length), 8, length)
        }
        Some(c) => {
            match "\\'\"abfnrtv".find(c) {
                Some(position) => out.push(char::from(b"\\'\"\x07\x08\x0c\n\r\t\x0b"[position])),
                None if c.is_ascii() => out.extend(['\\', c]),
                // Jinja escapes such characters first, and then reads the two backslashes as one.
                None => crate::model::print::write_escaped(out, c),
            }
            return Ok(());
        }
    };
    let digits = digits.filter(|digits| !digits.starts_with('+'));
    let code = digits.and_then(|digits| u32::from_str_radix(digits, radix).ok());
    out.push(char::from_u32(code.ok_or("an escape lacks digits")?).ok_or("an escape names no character")?);
    *rest = whole[length..].chars();
    Ok(())
}
