//! Writing msgpack. Text is always str and other bytes bin, as Salt's listeners and caches need.

use rmp::encode;
use serde::Serialize;

use super::budget::{self, Abort};
use super::msgpack::{Head, MAX_DEPTH, read_head, skip_head};
use super::{Fields, Jid, MinionId, Packed, RelPath, Value, folded};

const INFALLIBLE: &str = "writing to a Vec cannot fail";
/// Room for the short fields that follow a long value, so that it is not moved for their sake.
const SPARE_BYTES: usize = 512;

/// One of our own records as msgpack, with its fields by name.
pub fn encode(record: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(record).expect("our records hold nothing that msgpack lacks")
}

/// What can be written as msgpack.
pub trait Pack {
    fn pack(&self, out: &mut Vec<u8>);

    fn packed(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.pack(&mut out);
        out
    }
}

/// Bytes that are not text.
pub struct Bin<'a>(pub &'a [u8]);

/// Bytes that are already one packed value.
pub struct Verbatim<'a>(pub &'a [u8]);

/// A map with text keys, written as it is built.
pub struct Map {
    bytes: Vec<u8>,
    length: u32,
}

impl Map {
    const HEADER_BYTES: usize = 5;

    pub fn new() -> Self {
        let mut bytes = Vec::with_capacity(256);
        bytes.resize(Self::HEADER_BYTES, 0);
        Map { bytes, length: 0 }
    }

    /// The fields of a message, but for those named.
    pub fn copy_of(fields: &Fields<'_>, except: &[&str]) -> Self {
        fields
            .iter()
            .filter(|(key, _)| !except.contains(key))
            .fold(Map::new(), |map, (key, value)| map.with(key, value))
    }

    pub fn with(mut self, key: &str, value: impl Pack) -> Self {
        key.pack(&mut self.bytes);
        value.pack(&mut self.bytes);
        self.length += 1;
        self
    }

    pub fn with_some(self, key: &str, value: Option<impl Pack>) -> Self {
        match value {
            Some(value) => self.with(key, value),
            None => self,
        }
    }

    /// Adds each field of `record`, which is a struct of ours.
    pub fn with_fields(mut self, record: &impl Serialize) -> Self {
        let packed = encode(record);
        let mut entries = packed.as_slice();
        self.length += rmp::decode::read_map_len(&mut entries).expect("a struct is written as a map");
        self.bytes.extend_from_slice(entries);
        self
    }

    pub fn finish(mut self) -> Vec<u8> {
        let mut header = Vec::new();
        map_header(&mut header, self.length as usize);
        self.bytes.splice(..Self::HEADER_BYTES, header);
        self.bytes
    }
}

pub fn map_header(out: &mut Vec<u8>, length: usize) {
    encode::write_map_len(out, length as u32).expect(INFALLIBLE);
}

pub fn array_header(out: &mut Vec<u8>, length: usize) {
    encode::write_array_len(out, length as u32).expect(INFALLIBLE);
}

fn make_room(out: &mut Vec<u8>, bytes: usize) {
    out.reserve(if bytes > 8 * SPARE_BYTES { bytes + SPARE_BYTES } else { bytes });
}

pub fn bin_header(out: &mut Vec<u8>, length: usize) {
    encode::write_bin_len(out, length as u32).expect(INFALLIBLE);
}

impl Pack for Map {
    fn pack(&self, out: &mut Vec<u8>) {
        map_header(out, self.length as usize);
        out.extend_from_slice(&self.bytes[Self::HEADER_BYTES..]);
    }
}

impl Pack for Bin<'_> {
    fn pack(&self, out: &mut Vec<u8>) {
        encode::write_bin(out, self.0).expect(INFALLIBLE);
    }
}

impl Pack for Verbatim<'_> {
    fn pack(&self, out: &mut Vec<u8>) {
        make_room(out, self.0.len());
        out.extend_from_slice(self.0);
    }
}

impl Pack for str {
    fn pack(&self, out: &mut Vec<u8>) {
        encode::write_str(out, self).expect(INFALLIBLE);
    }
}

macro_rules! pack_as_text {
    ($($name:ty),*) => {$(
        impl Pack for $name {
            fn pack(&self, out: &mut Vec<u8>) {
                self.as_str().pack(out);
            }
        }
    )*};
}
pack_as_text!(String, MinionId, Jid, RelPath);

impl Pack for bool {
    fn pack(&self, out: &mut Vec<u8>) {
        encode::write_bool(out, *self).expect(INFALLIBLE);
    }
}

impl Pack for i64 {
    fn pack(&self, out: &mut Vec<u8>) {
        encode::write_sint(out, *self).expect(INFALLIBLE);
    }
}

impl Pack for u64 {
    fn pack(&self, out: &mut Vec<u8>) {
        encode::write_uint(out, *self).expect(INFALLIBLE);
    }
}

impl Pack for f64 {
    fn pack(&self, out: &mut Vec<u8>) {
        encode::write_f64(out, *self).expect(INFALLIBLE);
    }
}

impl<T: Pack + ?Sized> Pack for &T {
    fn pack(&self, out: &mut Vec<u8>) {
        (**self).pack(out);
    }
}

impl<T: Pack> Pack for Option<T> {
    fn pack(&self, out: &mut Vec<u8>) {
        match self {
            Some(value) => value.pack(out),
            None => out.extend_from_slice(Packed::NIL.raw()),
        }
    }
}

impl<T: Pack> Pack for [T] {
    fn pack(&self, out: &mut Vec<u8>) {
        array_header(out, self.len());
        for item in self.iter() {
            item.pack(out);
        }
    }
}

/// A copy in which each str or bin has the type that its content calls for.
impl Pack for Packed<'_> {
    fn pack(&self, out: &mut Vec<u8>) {
        let mut rest = self.raw();
        make_room(out, rest.len());
        // Most is right as it is, and is copied in long runs.
        let mut run = rest;
        loop {
            let before = rest;
            if skip_head(&mut rest).is_err() {
                return out.extend_from_slice(run);
            }
            let mut value = &before[..before.len() - rest.len()];
            let may_change = match value {
                // A str with the shortest header that its length allows.
                [0xa0..=0xbf, text @ ..] | [0xd9, 32..=0xff, text @ ..] => !text.is_ascii(),
                // Any other str or bin.
                [0xc4..=0xc6 | 0xd9..=0xdb, ..] => true,
                _ => false,
            };
            if may_change && let Ok(Head::Raw(bytes)) = read_head(&mut value) {
                out.extend_from_slice(&run[..run.len() - before.len()]);
                pack_text_or_bytes(out, bytes);
                run = rest;
            }
        }
    }
}

fn pack_text_or_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    match std::str::from_utf8(bytes) {
        Ok(text) => text.pack(out),
        Err(_) => Bin(bytes).pack(out),
    }
}

impl Pack for Value<'_> {
    fn pack(&self, out: &mut Vec<u8>) {
        pack_value(out, *self, 0);
    }
}

fn pack_value(out: &mut Vec<u8>, value: Value<'_>, depth: usize) {
    budget::spend(1);
    budget::allow_output(out.len());
    // Room for the messages that the value will be wrapped in.
    if depth > MAX_DEPTH - 8 {
        budget::abort(Abort::Unusable(format!("the data is nested deeper than {depth} levels")));
    }
    if let Some(folded) = value.folded()
        && depth + folded::MAX_DEPTH <= MAX_DEPTH - 8
    {
        budget::scan(folded.bytes.len());
        budget::allow_output(out.len() + folded.bytes.len());
        return out.extend_from_slice(folded.bytes);
    }
    match value {
        Value::None => None::<bool>.pack(out),
        Value::Bool(flag) => flag.pack(out),
        Value::Int(number) => number.pack(out),
        Value::Big(digits) => match digits.parse::<u64>() {
            Ok(number) => number.pack(out),
            Err(_) => digits.pack(out),
        },
        Value::Float(number) => encode::write_f64(out, number).expect(INFALLIBLE),
        Value::Str(text) | Value::Markup(text) => text.pack(out),
        Value::Bytes(bytes) => pack_text_or_bytes(out, bytes),
        Value::List(list) => pack_items(out, list.len(), list.iter(), depth),
        Value::Tuple(items) => pack_items(out, items.len(), items.iter().copied(), depth),
        Value::Set(members) => pack_items(out, members.len(), members.keys(), depth),
        Value::Dict(dict) => {
            map_header(out, dict.len());
            for (key, value) in dict.iter() {
                pack_value(out, key, depth + 1);
                pack_value(out, value, depth + 1);
            }
        }
        other => {
            budget::abort(Abort::Unusable(format!("a {} cannot be sent as data", other.unless_faulty().type_name())))
        }
    }
}

fn pack_items<'a>(out: &mut Vec<u8>, length: usize, items: impl Iterator<Item = Value<'a>>, depth: usize) {
    array_header(out, length);
    for item in items {
        pack_value(out, item, depth + 1);
    }
}
