//! Reads everyday YAML several times faster than libyaml: block mappings and lists, `|` blocks, and scalars and flow
//! collections that fit on their line. At anything else, and at every fault, it gives up and libyaml starts over.
//!
//! It builds no values, but writes the bytes of [folded](crate::model::folded) data.

use std::ops::Range;

use foldhash::HashSet;

use super::scalar::Kind;
use crate::model::folded::MAX_DEPTH;
use crate::model::pack::{Pack, array_header, map_header};
use crate::model::{Arena, Packed, Value, budget};

/// libyaml looks only so far for a key's colon.
const MAX_KEY_BYTES: usize = 1000;
/// The column of the end of the text, and of what is around the document.
const OUTSIDE: isize = -1;
/// Up to so many keys are compared pair by pair.
const FEW_KEYS: usize = 12;
const FALSE_MARKER: u8 = rmp::Marker::False.to_u8();
const TRUE_MARKER: u8 = rmp::Marker::True.to_u8();
const FLOAT_MARKER: u8 = rmp::Marker::F64.to_u8();
/// The bytes at which a plain scalar may end.
const MAY_END: [bool; 256] = {
    let mut table = [false; 256];
    let mut signs: &[u8] = b"\n:#,[]{}?";
    while let [sign, rest @ ..] = signs {
        table[*sign as usize] = true;
        signs = rest;
    }
    table
};

struct Reader<'a, 't> {
    arena: &'a Arena,
    text: &'t str,
    at: usize,
    line_start: usize,
    depth: usize,
    out: Vec<u8>,
    /// Where in `out` the keys of the unfinished mappings are.
    keys: Vec<Range<usize>>,
}

/// A scalar that has been read, and not yet written.
#[derive(Clone, Copy)]
struct Scalar<'t> {
    text: &'t str,
    is_quoted: bool,
}

pub fn fold(arena: &Arena, text: &str) -> Option<Vec<u8>> {
    let text = text.trim_start_matches('\u{feff}');
    let is_ordinary = |c: char| matches!(c, '\n' | ' '..='~' | '\u{a0}'..='\u{2027}' | '\u{202a}'..='\u{fefe}');
    let is_plain_ascii = text.bytes().fold(true, |all, byte| all & matches!(byte, b'\n' | b' '..=b'~'));
    if !is_plain_ascii && !text.chars().all(is_ordinary) {
        return None;
    }
    let out = Vec::with_capacity(text.len() + 8);
    let mut reader = Reader { arena, text, at: 0, line_start: 0, depth: 0, out, keys: Vec::new() };
    reader.skip_to_content();
    if reader.column() == 0 && reader.rest().starts_with(b"---\n") {
        reader.at += 3;
        reader.skip_to_content();
    }
    reader.below(OUTSIDE)?;
    (reader.column() == OUTSIDE).then_some(reader.out)
}

/// Each method that reads a block node writes it, and leaves the reader at the next content.
impl<'t> Reader<'_, 't> {
    /// The node that starts here, if it is further in than its parent; else the parent has an empty value.
    fn below(&mut self, parent: isize) -> Option<()> {
        let column = self.column();
        if column <= parent {
            return self.write_nothing();
        }
        if self.is_at(b'-') {
            return self.sequence(column);
        }
        if matches!(self.peek(), b'|' | b'[' | b'{') {
            return self.leaf(parent);
        }
        let start = self.at;
        let scalar = self.scalar(false)?;
        let end = self.at;
        if self.colon(start) {
            return self.mapping(column, scalar);
        }
        self.at = end;
        self.write(scalar).filter(|()| self.line_ends())?;
        self.skip_to_content();
        Some(())
    }

    fn mapping(&mut self, column: isize, mut key: Scalar<'t>) -> Option<()> {
        let start = self.open()?;
        let first_key = self.keys.len();
        loop {
            self.write_key(key)?;
            let line_of_key = self.line_start;
            self.skip_to_content();
            match self.column() {
                OUTSIDE => self.write_nothing()?,
                _ if self.line_start == line_of_key => self.leaf(column)?,
                same if same == column && self.is_at(b'-') => self.sequence(column)?,
                _ => self.below(column)?,
            }
            if self.column() > column {
                return None;
            }
            if self.column() < column {
                return self.close_mapping(start, first_key);
            }
            key = self.key(false)?;
        }
    }

    fn sequence(&mut self, column: isize) -> Option<()> {
        let start = self.open()?;
        let mut length = 0;
        while self.column() == column && self.is_at(b'-') {
            budget::spend(4);
            self.at += 1;
            self.skip_to_content();
            self.below(column)?;
            length += 1;
        }
        self.close(start, length, array_header);
        (self.column() <= column).then_some(())
    }

    /// With its colon.
    fn key(&mut self, in_flow: bool) -> Option<Scalar<'t>> {
        let start = self.at;
        let key = self.scalar(in_flow)?;
        self.colon(start).then_some(key)
    }

    /// A value that is no block collection. A plain one that goes on in the next line makes the caller give up.
    fn leaf(&mut self, parent: isize) -> Option<()> {
        match self.peek() {
            b'|' if parent != OUTSIDE => self.literal(parent)?,
            b'[' | b'{' => self.flow().filter(|()| self.line_ends())?,
            _ => {
                let scalar = self.scalar(false).filter(|_| self.line_ends())?;
                self.write(scalar)?;
            }
        }
        self.skip_to_content();
        Some(())
    }

    fn literal(&mut self, parent: isize) -> Option<()> {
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
        self.write_text(&content[..length - usize::from(strips)])
    }

    fn flow(&mut self) -> Option<()> {
        self.skip_spaces();
        match self.peek() {
            b'[' => {
                let start = self.open()?;
                let length = self.entries(b']', Self::flow)?;
                self.close(start, length, array_header);
                Some(())
            }
            b'{' => {
                let start = self.open()?;
                let first_key = self.keys.len();
                self.entries(b'}', |reader| {
                    let key = reader.key(true)?;
                    reader.write_key(key)?;
                    reader.flow()
                })?;
                self.close_mapping(start, first_key)
            }
            _ => {
                let scalar = self.scalar(true)?;
                self.write(scalar)
            }
        }
    }

    /// Gives their number.
    fn entries(&mut self, end: u8, mut entry: impl FnMut(&mut Self) -> Option<()>) -> Option<usize> {
        budget::spend(4);
        self.at += 1;
        let mut count = 0;
        while self.eat(end).is_none() {
            entry(self)?;
            count += 1;
            if self.eat(b',').is_none() {
                return self.eat(end).map(|()| count);
            }
        }
        Some(count)
    }

    fn scalar(&mut self, in_flow: bool) -> Option<Scalar<'t>> {
        budget::spend(4);
        let rest = self.rest();
        if let quote @ (b'"' | b'\'') = self.peek() {
            let length = memchr::memchr3(quote, b'\n', b'\\', &rest[1..])?;
            let text = &self.text[self.at + 1..][..length];
            self.at += length + 2;
            return (rest[1 + length] == quote).then_some(Scalar { text, is_quoted: true });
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
            _ if !MAY_END[usize::from(byte)] => false,
            b'\n' => true,
            b':' => in_flow || matches!(rest.get(index + 1), None | Some(b' ' | b'\n')),
            b'#' => rest[index - 1] == b' ',
            _ => in_flow,
        };
        let length = rest.iter().enumerate().position(ends_at).unwrap_or(rest.len());
        // The only white space that has got this far is the space.
        let text = self.text[self.at..][..length].trim_ascii_end();
        self.at += text.len();
        Some(Scalar { text, is_quoted: false })
    }
}

/// Writing.
impl Reader<'_, '_> {
    fn write(&mut self, scalar: Scalar<'_>) -> Option<()> {
        let kind = if scalar.is_quoted { Kind::Text } else { Kind::of_plain(scalar.text) };
        if matches!(kind, Kind::Text | Kind::Timestamp) {
            return self.write_text(scalar.text);
        }
        match kind.value(self.arena, scalar.text)? {
            Value::None => self.write_nothing()?,
            Value::Bool(flag) => flag.pack(&mut self.out),
            Value::Int(number) => number.pack(&mut self.out),
            Value::Float(number) => number.pack(&mut self.out),
            _ => return None,
        }
        Some(())
    }

    fn write_text(&mut self, text: &str) -> Option<()> {
        budget::allow_output(text.len());
        text.pack(&mut self.out);
        Some(())
    }

    fn write_nothing(&mut self) -> Option<()> {
        self.out.extend_from_slice(Packed::NIL.raw());
        Some(())
    }

    fn write_key(&mut self, key: Scalar<'_>) -> Option<()> {
        let start = self.out.len();
        self.write(key)?;
        // Keys are compared by their bytes, which would not show that `1.0` is `1`.
        if let [FLOAT_MARKER, number @ ..] = &self.out[start..] {
            let number = f64::from_be_bytes(number.try_into().ok()?);
            if !number.is_finite() || number.fract() == 0.0 {
                return None;
            }
        }
        self.keys.push(start..self.out.len());
        Some(())
    }

    /// Starts a collection, with room for the header of a short one. Gives its place.
    fn open(&mut self) -> Option<usize> {
        self.depth += 1;
        self.out.push(0);
        (self.depth <= MAX_DEPTH).then_some(self.out.len() - 1)
    }

    fn close(&mut self, start: usize, length: usize, write_header: fn(&mut Vec<u8>, usize)) {
        self.depth -= 1;
        let end = self.out.len();
        write_header(&mut self.out, length);
        if self.out.len() == end + 1 {
            self.out.swap_remove(start);
        } else {
            let header = self.out.split_off(end);
            self.out.splice(start..=start, header);
        }
    }

    /// Gives up at a repeated key.
    fn close_mapping(&mut self, start: usize, first_key: usize) -> Option<()> {
        let keys = &self.keys[first_key..];
        // To Python, `false` is `0` and `true` is `1`.
        let bytes = |key: &Range<usize>| match &self.out[key.clone()] {
            [FALSE_MARKER] => &[0],
            [TRUE_MARKER] => &[1],
            other => other,
        };
        let has_repeat = match keys.len() {
            ..=FEW_KEYS => (1..keys.len()).any(|last| keys[..last].iter().any(|key| bytes(key) == bytes(&keys[last]))),
            count => keys.iter().map(bytes).collect::<HashSet<_>>().len() < count,
        };
        let length = keys.len();
        self.keys.truncate(first_key);
        self.close(start, length, map_header);
        (!has_repeat).then_some(())
    }
}

/// Moving through the text.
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
    use crate::model::Flavor;
    use crate::model::folded::Folded;
    use crate::yaml::{Dialect, KeyOffsets, load_with_offsets};

    /// `_` is a space, and `$` a line break.
    const STARTS: &str =
        "K:_V K:_V K:_V K:_V K: K: K: -_V -_V - -_K:_V -_K: -_-_V V K:_| K:_|- -_| K_:__V_ K:_V_#c #c _ --- ...";
    const SCALARS: &str = "a b c d e f g h a_b 1 1.0 0644 1.5 -2 yes ~ é 'q' \"r_s\" '' a:b a#b -x 22:22 2024-01-01 \
        [] {} [a,_1] [_[a],'b',] {a:_1,_b:_[c]} {\"k\":_v}";
    const NOISE: &str = "_ $ - : # , [ ] { } ' \" \\ ? & * ! | > % @ = << \t \r \u{85} \u{2028} \u{feff} --- ... +";

    fn one_of(words: &str) -> impl Strategy<Value = String> {
        prop::sample::select(words.split(' ').map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn long_collections_have_their_headers_and_no_key_twice() {
        let arena = Arena::default();
        for count in [15, 16, 70_000] {
            let entries: String = (0..count).map(|number| format!("  k{number}: [{number}]\n")).collect();
            let text = format!("a:\n{entries}b:\n{}", "- 1\n".repeat(count));
            let full = load_with_offsets(&arena, &text, Dialect::Plain, Some(&mut KeyOffsets::default())).unwrap();
            assert!(fold(&arena, &text) == Some(full.packed()));
            assert!(fold(&arena, &format!("{entries}  k3: again")).is_none());
        }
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
            let Some(bytes) = fold(&arena, &text) else { continue };
            let quick = Folded { bytes: arena.slice(&bytes), flavor: Flavor::Ordered }.to_value(&arena);
            // Only libyaml gives offsets.
            let full = load_with_offsets(&arena, &text, Dialect::Renderer, Some(&mut KeyOffsets::default()));
            let full = full.ok().map(|full| (format!("{full:?}"), full.packed()));
            assert_eq!(full, Some((format!("{quick:?}"), bytes)), "{text:?}");
            read += 1;
        }
        assert!(read > 5_000, "it read only {read}");
    }
}
