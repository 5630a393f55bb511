//! msgpack that keeps Python's types apart, for a Python child. `saltern_link.py` has the same extension types.

use rmp::encode;

use super::msgpack::{Head, read_head};
use super::pack::{Pack, array_header, map_header};
use super::{Arena, Flavor, Packed, Value, ViewKind, budget};

const TUPLE: u8 = 1;
const SET: u8 = 2;
const BIG_INTEGER: u8 = 3;
const BYTES: u8 = 4;
const ORDERED: u8 = 5;

/// A value that packs with extension types for what plain msgpack would blur.
pub struct Exact<'a>(pub Value<'a>);

impl Pack for Exact<'_> {
    fn pack(&self, out: &mut Vec<u8>) {
        let _level = budget::descend();
        budget::allow_output(out.len());
        let array = |items: Vec<Value<'_>>| items.into_iter().map(Exact).collect::<Vec<_>>()[..].packed();
        match self.0 {
            Value::Big(digits) => extension(out, BIG_INTEGER, digits.as_bytes()),
            Value::Bytes(bytes) => extension(out, BYTES, bytes),
            Value::Tuple(items) => extension(out, TUPLE, &array(items.to_vec())),
            Value::Set(members) => extension(out, SET, &array(members.keys().collect())),
            Value::Range(range) => {
                budget::take(range.len().saturating_mul(size_of::<Value<'_>>()));
                out.extend(array(range.iter().map(Value::Int).collect()));
            }
            Value::View(view) => {
                array_header(out, view.dict.len());
                for (key, value) in view.dict.iter() {
                    match view.kind {
                        ViewKind::Keys => Exact(key).pack(out),
                        ViewKind::Values => Exact(value).pack(out),
                        ViewKind::Items => extension(out, TUPLE, &[Exact(key), Exact(value)][..].packed()),
                    };
                }
            }
            Value::List(list) => {
                array_header(out, list.len());
                for item in list.iter() {
                    Exact(item).pack(out);
                }
            }
            Value::Dict(dict) => {
                let is_ordered = dict.flavor.get() == Flavor::Ordered;
                let mut ordered = Vec::new();
                let entries = if is_ordered { &mut ordered } else { &mut *out };
                map_header(entries, dict.len());
                for part in dict.iter().flat_map(|(key, value)| [key, value]) {
                    Exact(part).pack(entries);
                }
                if is_ordered {
                    extension(out, ORDERED, &ordered);
                }
            }
            Value::Undefined(missing) => budget::abort(budget::Abort::Unusable(missing.message())),
            plain => plain.pack(out),
        }
    }
}

fn extension(out: &mut Vec<u8>, code: u8, content: &[u8]) {
    encode::write_ext_meta(out, content.len() as u32, code as i8).expect("writing to a Vec cannot fail");
    out.extend_from_slice(content);
}

pub fn unpack<'a>(arena: &'a Arena, packed: Packed<'a>) -> Value<'a> {
    let _level = budget::descend();
    let items = |list: Packed<'a>| list.items().map(|item| unpack(arena, item));
    let dict = |map: Packed<'a>, flavor| {
        let dict = arena.new_dict(flavor);
        for (key, value) in map.entries() {
            _ = dict.insert(unpack(arena, key), unpack(arena, value));
        }
        Value::Dict(dict)
    };
    let inner = |content| {
        Packed::parse(content).unwrap_or_else(|error| budget::abort(budget::Abort::Unusable(error.to_string())))
    };
    match read_head(&mut packed.raw()) {
        Ok(Head::Array(_)) => arena.list(items(packed)),
        Ok(Head::Map(_)) => dict(packed, Flavor::Plain),
        Ok(Head::Ext(ORDERED, content)) => dict(inner(content), Flavor::Ordered),
        Ok(Head::Ext(TUPLE, content)) => arena.tuple(&items(inner(content)).collect::<Vec<_>>()),
        Ok(Head::Ext(SET, content)) => arena.set(items(inner(content))),
        Ok(Head::Ext(BYTES, content)) => Value::Bytes(content),
        Ok(Head::Ext(BIG_INTEGER, digits)) => Value::Big(str::from_utf8(digits).unwrap_or("0")),
        _ => packed.to_value(arena),
    }
}

/// Gives the list or dict `old` the content of `new`, and keeps the containers within it that others may refer to.
/// Gives what is to stand in its place.
pub fn assign<'a>(old: Value<'a>, new: Value<'a>) -> Value<'a> {
    let _level = budget::descend();
    match (old, new) {
        (Value::Dict(old), Value::Dict(new)) => {
            let kept = |(key, value)| (key, old.get(key).map_or(value, |before| assign(before, value)));
            let entries: Vec<_> = new.iter().map(kept).collect();
            old.clear();
            for (key, value) in entries {
                old.push_new(key, value);
            }
        }
        (Value::List(old), Value::List(new)) => {
            // Items may have moved, so only those that are the same keep their identity.
            let kept = |(index, item)| {
                old.get(index).filter(|before| *before == item && before.length().is_some()).unwrap_or(item)
            };
            old.replace_all(new.iter().enumerate().map(kept).collect::<Vec<_>>());
        }
        _ => return new,
    }
    old
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_type_comes_back_as_itself() {
        let arena = Arena::default();
        let ordered = arena.new_dict(Flavor::Ordered);
        ordered.insert(arena.tuple(&[1_i64.into()]), Value::Bytes(b"text"));
        let value =
            arena.list([ordered.into(), arena.set(["a".into()]), Value::Big("-18446744073709551616"), "b".into()]);
        let back = unpack(&arena, Packed::parse(arena.slice(&Exact(value).packed())).unwrap());
        assert_eq!(format!("{back:?}"), format!("{value:?}"));
    }

    #[test]
    fn a_change_shows_through_every_reference() {
        let arena = Arena::default();
        let inner = arena.dict([("a", 1_i64.into())]);
        let outer = arena.dict([("inner", inner.into()), ("gone", Value::None)]);
        let new = arena.dict([("inner", arena.dict([("b", 2_i64.into())]).into())]);
        assign(outer.into(), new.into());
        assert_eq!(format!("{:?} {:?}", Value::Dict(outer), Value::Dict(inner)), "{'inner': {'b': 2}} {'b': 2}");
    }
}
