//! Reading msgpack in place. A message is checked once, and only the parts needed are decoded.

use std::ops::Range;

use rmp::Marker;

use super::pack::Pack;
use super::{Arena, Value, budget};

pub const MAX_DEPTH: usize = 256;
/// The most keys that a request or an event may have at its top level.
const MAX_FIELDS: usize = 256;
const EXT_DATETIME: u8 = 78;

/// Why bytes are not the msgpack that was expected.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the msgpack value is cut short")]
    Incomplete,
    #[error("the msgpack value is malformed")]
    Malformed,
    #[error("the msgpack value is nested deeper than {MAX_DEPTH} levels")]
    TooDeep,
    #[error("expected a map of at most {MAX_FIELDS} text keys")]
    NotFields,
}

/// The bytes of exactly one well-formed value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Packed<'a>(&'a [u8]);

/// An owned [`Packed`], which is not checked again at each use.
pub struct PackedBuf(Vec<u8>);

/// The entries of a map with text keys. Of a repeated key only the last value is kept.
#[derive(Default)]
pub struct Fields<'a>(Vec<(&'a str, Packed<'a>)>);

/// Owned [`Fields`], whose values are not read again at each use.
pub struct FieldsBuf {
    bytes: Vec<u8>,
    /// Where each key's text and its value are.
    places: Vec<(Range<usize>, Range<usize>)>,
}

/// One scalar, or the start of an array or a map.
pub(super) enum Head<'a> {
    Nil,
    Bool(bool),
    Int(i128),
    Float(f64),
    /// Salt sends text and bytes alike as str, so neither kind is known to be UTF-8.
    Raw(&'a [u8]),
    Ext(u8, &'a [u8]),
    Array(usize),
    Map(usize),
}

fn take<'a>(input: &mut &'a [u8], length: usize) -> Result<&'a [u8], Error> {
    input.split_off(..length).ok_or(Error::Incomplete)
}

fn unsigned(input: &mut &[u8], width: usize) -> Result<u64, Error> {
    Ok(take(input, width)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

pub(super) fn read_head<'a>(input: &mut &'a [u8]) -> Result<Head<'a>, Error> {
    let length = |input: &mut &[u8], width| unsigned(input, width).map(|length| length as usize);
    let sized = |input: &mut &'a [u8], width| length(input, width).and_then(|length| take(input, length));
    let ext = |input: &mut &'a [u8], length| Ok(Head::Ext(take(input, 1)?[0], take(input, length)?));
    let first = take(input, 1)?[0];
    // Markers of one family are consecutive, and each doubles the width of the one before.
    let width = |family: Marker| 1_usize << (first - family.to_u8());
    Ok(match Marker::from_u8(first) {
        Marker::Null => Head::Nil,
        Marker::True => Head::Bool(true),
        Marker::False => Head::Bool(false),
        Marker::FixPos(number) => Head::Int(number.into()),
        Marker::FixNeg(number) => Head::Int(number.into()),
        Marker::U8 | Marker::U16 | Marker::U32 | Marker::U64 => Head::Int(unsigned(input, width(Marker::U8))?.into()),
        Marker::I8 | Marker::I16 | Marker::I32 | Marker::I64 => {
            let unused_bits = 64 - 8 * width(Marker::I8);
            Head::Int((((unsigned(input, width(Marker::I8))? << unused_bits) as i64) >> unused_bits).into())
        }
        Marker::F32 => Head::Float(f32::from_bits(unsigned(input, 4)? as u32).into()),
        Marker::F64 => Head::Float(f64::from_bits(unsigned(input, 8)?)),
        Marker::FixStr(length) => Head::Raw(take(input, length.into())?),
        Marker::Str8 | Marker::Str16 | Marker::Str32 => Head::Raw(sized(input, width(Marker::Str8))?),
        Marker::Bin8 | Marker::Bin16 | Marker::Bin32 => Head::Raw(sized(input, width(Marker::Bin8))?),
        Marker::FixArray(length) => Head::Array(length.into()),
        Marker::Array16 | Marker::Array32 => Head::Array(length(input, 2 * width(Marker::Array16))?),
        Marker::FixMap(length) => Head::Map(length.into()),
        Marker::Map16 | Marker::Map32 => Head::Map(length(input, 2 * width(Marker::Map16))?),
        Marker::FixExt1 | Marker::FixExt2 | Marker::FixExt4 | Marker::FixExt8 | Marker::FixExt16 => {
            ext(input, width(Marker::FixExt1))?
        }
        Marker::Ext8 | Marker::Ext16 | Marker::Ext32 => {
            let length = length(input, width(Marker::Ext8))?;
            ext(input, length)?
        }
        Marker::Reserved => return Err(Error::Malformed),
    })
}

/// Passes over what [`read_head`] would read. Gives the number of values within, if it is an array or a map.
/// A highstate's return has tens of thousands of values, so the usual markers are told apart here.
#[inline(always)]
pub(super) fn skip_head(input: &mut &[u8]) -> Result<Option<usize>, Error> {
    let (length, children) = match **input {
        // Short texts.
        [marker @ 0xa0..=0xbf, ..] => (1 + usize::from(marker & 0x1f), None),
        [0xd9, length, ..] => (2 + usize::from(length), None),
        [0xda, high, low, ..] => (3 + usize::from(u16::from_be_bytes([high, low])), None),
        // Short maps.
        [marker @ 0x80..=0x8f, ..] => (1, Some(2 * usize::from(marker & 0x0f))),
        // Small numbers, nil and the booleans; then numbers of 1, 2 and 8 bytes.
        [..=0x7f | 0xc0 | 0xc2 | 0xc3, ..] => (1, None),
        [0xcc, ..] => (2, None),
        [0xcd, ..] => (3, None),
        [0xcb, ..] => (9, None),
        _ => {
            let mut rest = *input;
            let children = match read_head(&mut rest)? {
                Head::Array(length) => Some(length),
                Head::Map(length) => Some(2 * length),
                _ => None,
            };
            (input.len() - rest.len(), children)
        }
    };
    take(input, length).map(|_| children)
}

/// Gives what follows `count` values.
fn skip(mut input: &[u8], count: usize, depth: usize) -> Result<&[u8], Error> {
    for _ in 0..count {
        match skip_head(&mut input)? {
            Some(_) if depth == MAX_DEPTH => return Err(Error::TooDeep),
            Some(children @ 1..) => input = skip(input, children, depth + 1)?,
            _ => {}
        }
    }
    Ok(input)
}

impl<'a> Packed<'a> {
    pub const NIL: Packed<'static> = Packed(&[0xc0]);
    pub const EMPTY_MAP: Packed<'static> = Packed(&[0x80]);
    pub const EMPTY_ARRAY: Packed<'static> = Packed(&[0x90]);

    pub fn parse(mut bytes: &'a [u8]) -> Result<Self, Error> {
        let value = Self::split_from(&mut bytes)?;
        if bytes.is_empty() { Ok(value) } else { Err(Error::Malformed) }
    }

    /// Takes the first value off `input`.
    pub fn split_from(input: &mut &'a [u8]) -> Result<Self, Error> {
        let whole = *input;
        *input = skip(whole, 1, 0)?;
        Ok(Packed(&whole[..whole.len() - input.len()]))
    }

    /// Like [`Packed::split_from`], for bytes whose depth is known to be safe: parts of a value, or our own.
    pub fn split_any_depth(input: &mut &'a [u8]) -> Option<Self> {
        let whole = *input;
        let mut rest = whole;
        let mut unread = 1_usize;
        while unread > 0 {
            unread = unread.saturating_add(skip_head(&mut rest).ok()?.unwrap_or(0)) - 1;
        }
        *input = rest;
        Some(Packed(&whole[..whole.len() - input.len()]))
    }

    pub fn raw(self) -> &'a [u8] {
        self.0
    }

    fn head(self) -> (Head<'a>, &'a [u8]) {
        let mut rest = self.0;
        (read_head(&mut rest).unwrap_or(Head::Nil), rest)
    }

    pub fn is_map(self) -> bool {
        matches!(self.head().0, Head::Map(_))
    }

    pub fn is_array(self) -> bool {
        matches!(self.head().0, Head::Array(_))
    }

    pub fn is_truthy(self) -> bool {
        match self.head().0 {
            Head::Nil | Head::Bool(false) | Head::Int(0) | Head::Raw([]) | Head::Array(0) | Head::Map(0) => false,
            Head::Float(number) => number != 0.0,
            _ => true,
        }
    }

    pub fn bytes(self) -> Option<&'a [u8]> {
        match self.head().0 {
            Head::Raw(bytes) => Some(bytes),
            _ => None,
        }
    }

    pub fn str(self) -> Option<&'a str> {
        std::str::from_utf8(self.bytes()?).ok()
    }

    pub fn int(self) -> Option<i64> {
        match self.head().0 {
            Head::Int(number) => number.try_into().ok(),
            _ => None,
        }
    }

    /// Whole numbers count too.
    pub fn float(self) -> Option<f64> {
        match self.head().0 {
            Head::Int(number) => Some(number as f64),
            Head::Float(number) => Some(number),
            _ => None,
        }
    }

    /// The items of an array; nothing for any other value.
    pub fn items(self) -> impl Iterator<Item = Packed<'a>> {
        let (head, mut rest) = self.head();
        let length = if let Head::Array(length) = head { length } else { 0 };
        (0..length).map_while(move |_| Packed::split_any_depth(&mut rest))
    }

    /// A text by itself, or the texts in a list, as a job's `fun` has them.
    pub fn texts(self) -> impl Iterator<Item = &'a str> {
        self.items().chain([self]).filter_map(Packed::str)
    }

    /// The entries of a map; nothing for any other value.
    pub fn entries(self) -> impl Iterator<Item = (Packed<'a>, Packed<'a>)> {
        let (head, mut rest) = self.head();
        let length = if let Head::Map(length) = head { length } else { 0 };
        (0..length).map_while(move |_| Packed::split_any_depth(&mut rest).zip(Packed::split_any_depth(&mut rest)))
    }

    pub fn get(self, key: &str) -> Option<Packed<'a>> {
        self.entries().filter(|(name, _)| name.bytes() == Some(key.as_bytes())).last().map(|(_, value)| value)
    }

    /// Decodes as a minion would. Texts are borrowed, not copied.
    pub fn to_value(self, arena: &'a Arena) -> Value<'a> {
        decode(&mut { self.0 }, arena)
    }
}

impl PackedBuf {
    pub fn of(value: impl Pack) -> Self {
        PackedBuf(value.packed())
    }

    pub fn get(&self) -> Packed<'_> {
        Packed(&self.0)
    }

    /// Decodes a copy, which lives as long as `arena`.
    pub fn to_value<'a>(&self, arena: &'a Arena) -> Value<'a> {
        Packed(arena.slice(&self.0)).to_value(arena)
    }
}

fn decode<'a>(input: &mut &'a [u8], arena: &'a Arena) -> Value<'a> {
    budget::spend(1);
    match read_head(input).unwrap_or(Head::Nil) {
        Head::Nil => Value::None,
        Head::Bool(flag) => Value::Bool(flag),
        Head::Int(number) => i64::try_from(number).map_or_else(|_| arena.integer(number.into()), Value::Int),
        Head::Float(number) => Value::Float(number),
        Head::Ext(EXT_DATETIME, text) => match std::str::from_utf8(text) {
            Ok(text) if text.is_ascii() && text.len() > 9 => {
                let time = text[9..].trim_end_matches(".000000");
                arena.str(format!("{}-{}-{} {time}", &text[..4], &text[4..6], &text[6..8]))
            }
            _ => Value::from_bytes(text),
        },
        Head::Raw(bytes) | Head::Ext(_, bytes) => Value::from_bytes(bytes),
        Head::Array(length) => arena.list((0..length).map(|_| decode(input, arena))),
        Head::Map(length) => {
            let dict = arena.empty_dict();
            dict.reserve(length);
            for _ in 0..length {
                dict.insert(decode(input, arena), decode(input, arena));
            }
            Value::Dict(dict)
        }
    }
}

impl<'a> Fields<'a> {
    pub fn parse(mut bytes: &'a [u8]) -> Result<Self, Error> {
        let Head::Map(length @ ..=MAX_FIELDS) = read_head(&mut bytes)? else {
            return Err(Error::NotFields);
        };
        let mut fields = Fields(Vec::with_capacity(length));
        for _ in 0..length {
            let key = Packed::split_from(&mut bytes)?.str().ok_or(Error::NotFields)?;
            fields.set(key, Packed::split_from(&mut bytes)?);
        }
        if bytes.is_empty() { Ok(fields) } else { Err(Error::Malformed) }
    }

    /// The value, even if it is nil.
    pub fn raw(&self, key: &str) -> Option<Packed<'a>> {
        self.0.iter().find(|(name, _)| *name == key).map(|&(_, value)| value)
    }

    /// The value, unless it is absent or nil.
    pub fn get(&self, key: &str) -> Option<Packed<'a>> {
        self.raw(key).filter(|value| *value != Packed::NIL)
    }

    pub fn str(&self, key: &str) -> Option<&'a str> {
        self.get(key)?.str()
    }

    pub fn bytes(&self, key: &str) -> Option<&'a [u8]> {
        self.get(key)?.bytes()
    }

    pub fn int(&self, key: &str) -> Option<i64> {
        self.get(key)?.int()
    }

    pub fn flag(&self, key: &str) -> bool {
        self.get(key).is_some_and(Packed::is_truthy)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'a str, Packed<'a>)> {
        self.0.iter().copied()
    }

    fn set(&mut self, key: &'a str, value: Packed<'a>) {
        match self.0.iter_mut().find(|(name, _)| *name == key) {
            Some(entry) => entry.1 = value,
            None => self.0.push((key, value)),
        }
    }
}

impl FieldsBuf {
    pub fn parse(bytes: Vec<u8>) -> Result<Self, Error> {
        let place = |part: &[u8]| {
            let start = part.as_ptr().addr() - bytes.as_ptr().addr();
            start..start + part.len()
        };
        let places =
            Fields::parse(&bytes)?.iter().map(|(key, value)| (place(key.as_bytes()), place(value.0))).collect();
        Ok(FieldsBuf { bytes, places })
    }

    pub fn get(&self) -> Fields<'_> {
        let field = |(key, value): &(Range<usize>, Range<usize>)| {
            let key = str::from_utf8(&self.bytes[key.clone()]).expect("it was text when it was parsed");
            (key, Packed(&self.bytes[value.clone()]))
        };
        Fields(self.places.iter().map(field).collect())
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// Gives the packed map, and leaves no fields.
    pub fn take(&mut self) -> Vec<u8> {
        self.places.clear();
        std::mem::take(&mut self.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skipping_and_reading_agree_on_every_marker() {
        for marker in 0..=u8::MAX {
            for length in 0..300 {
                let bytes = [&[marker, 0, 3][..], &[0; 300]].concat();
                let mut read = &bytes[..length];
                let mut skipped = read;
                let children = read_head(&mut read).map(|head| match head {
                    Head::Array(length) => Some(length),
                    Head::Map(length) => Some(2 * length),
                    _ => None,
                });
                assert_eq!(skip_head(&mut skipped), children);
                assert!(children.is_err() || read == skipped);
            }
        }
    }

    #[test]
    fn a_declared_length_allocates_nothing_and_nesting_is_limited() {
        assert_eq!(Packed::parse(&[0xdd, 0xff, 0xff, 0xff, 0xff]), Err(Error::Incomplete));
        assert_eq!(Packed::parse(&[0xdb, 0xff, 0xff, 0xff, 0xff, 1]), Err(Error::Incomplete));
        assert_eq!(Packed::parse(&[0x91; 100_000]), Err(Error::TooDeep));
    }

    #[test]
    fn decodes_what_python_packed() {
        // msgpack.packb({"a": [-1, -200, 2**64 - 1, 1.5, None], 3: b"\xff"}, use_bin_type=False)
        let bytes =
            b"\x82\xa1a\x95\xff\xd1\xff8\xcf\xff\xff\xff\xff\xff\xff\xff\xff\xcb?\xf8\0\0\0\0\0\0\xc0\x03\xa1\xff";
        let arena = Arena::default();
        let value = Packed::parse(bytes).unwrap().to_value(&arena);
        assert_eq!(value.to_string(), r"{'a': [-1, -200, 18446744073709551615, 1.5, None], 3: b'\xff'}");
    }

    #[test]
    fn a_repeated_field_has_one_value() {
        let fields = Fields::parse(b"\x82\xa2id\xa1a\xa2id\xa1b").unwrap();
        assert_eq!((fields.iter().count(), fields.str("id")), (1, Some("b")));
    }
}
