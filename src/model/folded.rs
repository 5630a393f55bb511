//! Data that stays msgpack until something looks into it.
//!
//! Most of a large pillar is read from a file, merged at its top levels and sent. So a list or a dict can be *folded*:
//! it unfolds one level when it is first used, and if it never is, copying it costs nothing and packing it is one copy.

use bumpalo::Bump;
use foldhash::HashSet;

use super::msgpack::{Head, read_head};
use super::pack::{Pack, array_header, map_header};
use super::{Arena, Dict, Flavor, List, Packed, Value, budget};

/// Folded data is nested no deeper than this.
pub const MAX_DEPTH: usize = 100;

/// One value exactly as [`Pack`] would write it. It holds only `None`, booleans, floats, text, integers that fit an
/// `i64`, lists and dicts. No dict has a key twice, and no list or dict is in it twice.
#[derive(Clone, Copy)]
pub struct Folded<'a> {
    pub bytes: &'a [u8],
    /// Of all its dicts.
    pub flavor: Flavor,
}

impl<'a> Folded<'a> {
    pub fn to_value(self, arena: &'a Arena) -> Value<'a> {
        self.value_in(arena.bump())
    }

    /// The items of a list, or the keys and values of a dict by turns.
    pub(super) fn parts(self, bump: &'a Bump) -> impl ExactSizeIterator<Item = Value<'a>> {
        let mut rest = self.bytes;
        let count = match read_head(&mut rest) {
            Ok(Head::Array(length)) => length,
            Ok(Head::Map(length)) => 2 * length,
            _ => 0,
        };
        budget::spend(count);
        budget::scan(rest.len());
        (1..count + 1).map(move |position| {
            // The last one need not be searched for its end, and is often nearly all.
            let bytes = match position == count {
                true => rest,
                false => Packed::split_any_depth(&mut rest).unwrap_or(Packed::NIL).raw(),
            };
            Folded { bytes, ..self }.value_in(bump)
        })
    }

    fn value_in(self, bump: &'a Bump) -> Value<'a> {
        match read_head(&mut { self.bytes }) {
            Ok(Head::Bool(flag)) => Value::Bool(flag),
            Ok(Head::Int(number)) => Value::Int(number as i64),
            Ok(Head::Float(number)) => Value::Float(number),
            Ok(Head::Raw(bytes)) => Value::from_bytes(bytes),
            Ok(Head::Array(_)) => {
                budget::take(size_of::<List<'_>>());
                Value::List(bump.alloc(List::new(bump, Some(self))))
            }
            Ok(Head::Map(_)) => {
                budget::take(size_of::<Dict<'_>>());
                Value::Dict(bump.alloc(Dict::new(bump, self.flavor, Some(self))))
            }
            Ok(Head::Nil | Head::Ext(..)) | Err(_) => Value::None,
        }
    }
}

/// The bytes for a [`Folded`], unless `value` would not come back from them as it is.
pub fn fold(value: Value<'_>, flavor: Flavor) -> Option<Vec<u8>> {
    let mut folder = Folder { out: Vec::new(), seen: HashSet::default(), flavor };
    folder.write(value, 0)?;
    Some(folder.out)
}

struct Folder {
    out: Vec<u8>,
    /// The addresses of the lists and dicts so far.
    seen: HashSet<usize>,
    flavor: Flavor,
}

impl Folder {
    fn write(&mut self, value: Value<'_>, depth: usize) -> Option<()> {
        match value {
            Value::None | Value::Bool(_) | Value::Int(_) | Value::Float(_) | Value::Str(_) => value.pack(&mut self.out),
            Value::List(list) if list.flavor.get() == Flavor::Plain => {
                self.enter(std::ptr::from_ref(list).addr(), depth)?;
                array_header(&mut self.out, list.len());
                for item in list.iter() {
                    self.write(item, depth + 1)?;
                }
            }
            Value::Dict(dict) if dict.flavor.get() == self.flavor => {
                self.enter(std::ptr::from_ref(dict).addr(), depth)?;
                map_header(&mut self.out, dict.len());
                for (key, value) in dict.iter() {
                    self.write(key, depth + 1)?;
                    self.write(value, depth + 1)?;
                }
            }
            _ => return None,
        }
        Some(())
    }

    fn enter(&mut self, address: usize, depth: usize) -> Option<()> {
        (depth < MAX_DEPTH && self.seen.insert(address)).then_some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::merge::deep_copy;

    #[test]
    fn a_change_to_a_copy_shows_in_that_copy_alone() {
        let arena = Arena::default();
        let nested = |items: &[i64]| Value::from(arena.dict([("a", arena.list(items.to_vec())), ("b", "é".into())]));
        let bytes = fold(nested(&[1]), Flavor::Plain).unwrap();
        let original = Folded { bytes: arena.slice(&bytes), flavor: Flavor::Plain }.to_value(&arena);
        let copy = deep_copy(&arena, original);
        let Some(Value::List(list)) = copy.field("a") else { panic!("{copy}") };
        list.push(Value::Int(2));
        assert!(original.folded().is_some());
        assert_eq!((original.packed(), copy.packed()), (bytes, nested(&[1, 2]).packed()));
    }

    #[test]
    fn what_would_come_back_different_is_not_folded() {
        let arena = Arena::default();
        let shared = arena.list([1_i64]);
        for value in [arena.list([shared, shared]), arena.tuple(&[]), Value::Bytes(b"a"), Value::Big("1")] {
            assert_eq!(fold(value, Flavor::Plain), None);
        }
    }
}
