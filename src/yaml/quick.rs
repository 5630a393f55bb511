//! Reads everyday YAML several times faster than libyaml: block mappings and lists, `|` blocks, and scalars and flow
//! collections that fit on their line. At anything else, and at every fault, it gives up and libyaml starts over.

use super::scalar::Kind;
use crate::model::{Arena, Flavor, Value, budget};

const MAX_DEPTH: usize = 100;
/// libyaml looks only so far for a key's colon.
const MAX_KEY_BYTES: usize = 1000;
/// The column of the end of the text, and of what is around the document.
const OUTSIDE: isize = -1;

struct Reader<'a, 't> {
    arena: &'a Arena,
    flavor: Flavor,
    text: &'t str,
    at: usize,
    line_start: usize,
    depth: usize,
}

pub fn load<'a>(arena: &'a Arena, text: &str, flavor: Flavor) -> Option<Value<'a>> {
    let is_ordinary = |c: char| matches!(c, '\n' | ' '..='~' | '\u{a0}'..='\u{2027}' | '\u{202a}'..='\u{fefe}');
    let is_plain_ascii = text.bytes().fold(true, |all, byte| all & matches!(byte, b'\n' | b' '..=b'~'));
    if !is_plain_ascii && !text.chars().all(is_ordinary) {
        return None;
    }
    let mut reader = Reader { arena, flavor, text, at: 0, line_start: 0, depth: 0 };
    reader.skip_to_content();
    if reader.column() == 0 && reader.rest().starts_with(b"---\n") {
        reader.at += 3;
        reader.skip_to_content();
    }
    let value = reader.below(OUTSIDE)?;
    (reader.column() == OUTSIDE).then_some(value)
}

/// Each method that reads a block node leaves the reader at the next content.
impl<'a> Reader<'a, '_> {
    /// The node that starts here, if it is further in than its parent; else the parent has an empty value.
    fn below(&mut self, parent: isize) -> Option<Value<'a>> {
        let column = self.column();
        if column <= parent {
            return Some(Value::None);
        }
        if self.is_at(b'-') {
            return self.nested(|reader| reader.sequence(column));
        }
        let start = self.at;
        match self.key() {
            Some(key) => self.nested(|reader| reader.mapping(column, key)),
            None => {
                self.at = start;
                self.leaf(parent)
            }
        }
    }

    fn mapping(&mut self, column: isize, mut key: Value<'a>) -> Option<Value<'a>> {
        let dict = self.arena.new_dict(self.flavor);
        loop {
            let line_of_key = self.line_start;
            self.skip_to_content();
            let value = match self.column() {
                OUTSIDE => Value::None,
                _ if self.line_start == line_of_key => self.leaf(column)?,
                same if same == column && self.is_at(b'-') => self.nested(|reader| reader.sequence(column))?,
                _ => self.below(column)?,
            };
            if dict.insert(key, value).is_some() || self.column() > column {
                return None;
            }
            if self.column() < column {
                return Some(Value::Dict(dict));
            }
            key = self.key()?;
        }
    }

    fn sequence(&mut self, column: isize) -> Option<Value<'a>> {
        let list = self.arena.new_list();
        while self.column() == column && self.is_at(b'-') {
            budget::spend(4);
            self.at += 1;
            self.skip_to_content();
            list.push(self.below(column)?);
        }
        (self.column() <= column).then_some(Value::List(list))
    }

    /// With its colon.
    fn key(&mut self) -> Option<Value<'a>> {
        let start = self.at;
        let key = self.scalar(false)?;
        self.colon(start).then_some(key)
    }

    /// A value that is no block collection. A plain one that goes on in the next line makes the caller give up.
    fn leaf(&mut self, parent: isize) -> Option<Value<'a>> {
        let value = match self.peek() {
            b'|' if parent != OUTSIDE => self.literal(parent)?,
            b'[' | b'{' => self.flow().filter(|_| self.line_ends())?,
            _ => self.scalar(false).filter(|_| self.line_ends())?,
        };
        self.skip_to_content();
        Some(value)
    }

    fn literal(&mut self, parent: isize) -> Option<Value<'a>> {
        let strips = self.rest().starts_with(b"|-");
        self.at += 1 + usize::from(strips);
        self.eat(b'\n')?;
        let indent = spaces(self.rest());
        if indent as isize <= parent || self.rest().get(indent).is_none_or(|&first| first == b'\n') {
            return None;
        }
        let mut content = String::with_capacity(1024);
        let mut length = 0;
        for line in self.text[self.at..].split_inclusive('\n') {
            let margin = spaces(line.as_bytes()).min(indent);
            match &line[margin..] {
                "\n" => content.push('\n'),
                _ if margin < indent => break,
                full if full.ends_with('\n') => {
                    content.push_str(full);
                    length = content.len();
                }
                _ => return None,
            }
            self.at += line.len();
        }
        self.line_start = self.at;
        Some(self.arena.str(&content[..length - usize::from(strips)]))
    }

    fn flow(&mut self) -> Option<Value<'a>> {
        self.skip_spaces();
        let value = match self.peek() {
            b'[' => {
                let list = self.arena.new_list();
                self.nested(|reader| reader.entries(b']', |reader| reader.flow().map(|item| list.push(item))))?;
                Value::List(list)
            }
            b'{' => {
                let dict = self.arena.new_dict(self.flavor);
                let entry = |reader: &mut Self| {
                    let start = reader.at;
                    let key = reader.scalar(true).filter(|_| reader.colon(start))?;
                    dict.insert(key, reader.flow()?).is_none().then_some(())
                };
                self.nested(|reader| reader.entries(b'}', entry))?;
                Value::Dict(dict)
            }
            _ => self.scalar(true)?,
        };
        Some(value)
    }

    fn entries(&mut self, end: u8, mut entry: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        budget::spend(4);
        self.at += 1;
        while self.eat(end).is_none() {
            entry(self)?;
            if self.eat(b',').is_none() {
                return self.eat(end);
            }
        }
        Some(())
    }

    fn scalar(&mut self, in_flow: bool) -> Option<Value<'a>> {
        budget::spend(4);
        let rest = self.rest();
        if let quote @ (b'"' | b'\'') = self.peek() {
            let length = rest[1..].iter().position(|&byte| byte == quote || byte == b'\n' || byte == b'\\')?;
            let text = &self.text[self.at + 1..][..length];
            self.at += length + 2;
            return (rest[1 + length] == quote).then(|| self.arena.str(text));
        }
        let is_marker = self.at == self.line_start && (rest.starts_with(b"---") || rest.starts_with(b"..."));
        let may_start = match rest {
            [b'-', next, ..] => !b" \n,[]{}".contains(next),
            [first, ..] => first.is_ascii_alphanumeric() || !b"-?:,[]{}#&*!|>%@` \n".contains(first),
            [] => false,
        };
        if is_marker || !may_start {
            return None;
        }
        let ends_at = |(index, &byte): (usize, &u8)| match byte {
            b'\n' => true,
            b':' => in_flow || matches!(rest.get(index + 1), None | Some(b' ' | b'\n')),
            b'#' => rest[index - 1] == b' ',
            b',' | b'[' | b']' | b'{' | b'}' | b'?' => in_flow,
            _ => false,
        };
        let length = rest.iter().enumerate().position(ends_at).unwrap_or(rest.len());
        let text = self.text[self.at..][..length].trim_end_matches(' ');
        self.at += text.len();
        Kind::of_plain(text).value(self.arena, text)
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.depth += 1;
        let outcome = if self.depth > MAX_DEPTH { None } else { read(self) };
        self.depth -= 1;
        outcome
    }
}

impl<'t> Reader<'_, 't> {
    fn rest(&self) -> &'t [u8] {
        &self.text.as_bytes()[self.at..]
    }

    /// The text ends as a line does.
    fn peek(&self) -> u8 {
        self.rest().first().copied().unwrap_or(b'\n')
    }

    /// Only indentation and dashes come before a node whose column matters, so bytes count as characters.
    fn column(&self) -> isize {
        if self.rest().is_empty() { OUTSIDE } else { (self.at - self.line_start) as isize }
    }

    /// For a sign that must stand by itself.
    fn is_at(&self, sign: u8) -> bool {
        matches!(self.rest(), [first] | [first, b' ' | b'\n', ..] if *first == sign)
    }

    fn colon(&mut self, key_start: usize) -> bool {
        self.skip_spaces();
        let is_there = self.is_at(b':') && self.at - key_start <= MAX_KEY_BYTES;
        self.at += usize::from(is_there);
        is_there
    }

    fn eat(&mut self, sign: u8) -> Option<()> {
        self.skip_spaces();
        (self.rest().first() == Some(&sign)).then(|| self.at += 1)
    }

    fn line_ends(&mut self) -> bool {
        let has_gap = self.peek() == b' ';
        self.skip_spaces();
        self.peek() == b'\n' || has_gap && self.peek() == b'#'
    }

    fn skip_spaces(&mut self) {
        self.at += spaces(self.rest());
    }

    fn skip_to_content(&mut self) {
        loop {
            self.skip_spaces();
            match self.rest() {
                rest @ [b'#', ..] => self.at += memchr::memchr(b'\n', rest).unwrap_or(rest.len()),
                [b'\n', ..] => (self.at, self.line_start) = (self.at + 1, self.at + 1),
                _ => return,
            }
        }
    }
}

fn spaces(text: &[u8]) -> usize {
    text.iter().take_while(|&&byte| byte == b' ').count()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::strategy::ValueTree;
    use proptest::test_runner::TestRunner;

    use super::*;
    use crate::yaml::{Dialect, KeyOffsets, load_with_offsets};

    /// `_` is a space, and `$` a line break.
    const STARTS: &str =
        "K:_V K:_V K:_V K:_V K: K: K: -_V -_V - -_K:_V -_K: -_-_V V K:_| K:_|- -_| K_:__V_ K:_V_#c #c _ --- ...";
    const SCALARS: &str = "a b c d e f g h a_b 1 0644 1.5 -2 yes ~ é 'q' \"r_s\" '' a:b a#b -x 22:22 2024-01-01 \
        [] {} [a,_1] [_[a],'b',] {a:_1,_b:_[c]} {\"k\":_v}";
    const NOISE: &str = "_ $ - : # , [ ] { } ' \" \\ ? & * ! | > % @ = << \t \r \u{85} \u{2028} \u{feff} --- ... +";

    fn one_of(words: &str) -> impl Strategy<Value = String> {
        prop::sample::select(words.split(' ').map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn whatever_it_reads_libyaml_reads_the_same() {
        let line =
            (prop::sample::select(&[0, 0, 0, 0, 2, 2, 2, 1, 4]), one_of(STARTS), one_of(SCALARS), one_of(SCALARS));
        let line = line.prop_map(|(indent, start, key, value)| {
            "_".repeat(indent) + &start.replace('K', &key).replace('V', &value) + "$"
        });
        let noise = prop::option::weighted(0.4, (any::<prop::sample::Index>(), one_of(NOISE)));
        let documents = (prop::collection::vec(line, 1..5), noise, any::<bool>());
        let mut runner = TestRunner::deterministic();
        let mut read = 0;
        for _ in 0..30_000 {
            let (lines, noise, is_cut) = documents.new_tree(&mut runner).unwrap().current();
            let mut text = lines.concat();
            text.truncate(text.len() - usize::from(is_cut));
            if let Some((place, noise)) = noise {
                text.insert_str(text.floor_char_boundary(place.index(text.len() + 1)), &noise);
            }
            let arena = Arena::default();
            let text = text.replace('_', " ").replace('$', "\n");
            let Some(quick) = load(&arena, &text, Flavor::Ordered) else { continue };
            // Only libyaml gives offsets.
            let full = load_with_offsets(&arena, &text, Dialect::Renderer, Some(&mut KeyOffsets::default()));
            assert_eq!(full.map(|full| format!("{full:?}")).ok(), Some(format!("{quick:?}")), "{text:?}");
            read += 1;
        }
        assert!(read > 5_000, "it read only {read}");
    }
}
