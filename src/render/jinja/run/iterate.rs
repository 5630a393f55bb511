//! Python's iteration, and the generators that filters return.

use std::cell::Cell;

use super::{Engine, RuntimeObject};
use crate::model::budget::{self, Abort};
use crate::model::{Arena, Dict, Value, ViewKind};
use crate::render::jinja::Outcome;
use crate::render::jinja::python::{self, wrong_type};

/// Its items are computed at once. A failure among them waits until it is reached, as it would in Python.
pub struct Generator<'a> {
    items: &'a [Value<'a>],
    failure: Option<&'a str>,
    taken: Cell<usize>,
}

/// An iterator over any value that Python can iterate.
#[derive(Clone, Copy)]
pub struct Items<'a> {
    arena: &'a Arena,
    source: Source<'a>,
    position: usize,
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Sequence(Value<'a>),
    /// With the size that it must keep.
    Entries(&'a Dict<'a>, ViewKind, usize),
    Generator(&'a Generator<'a>),
}

impl<'a> Iterator for Items<'a> {
    type Item = Outcome<Value<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        budget::spend(1);
        let position = self.position;
        self.position += 1;
        Some(Ok(match self.source {
            Source::Sequence(Value::Str(text) | Value::Markup(text)) => {
                self.position = position + text.get(position..)?.chars().next()?.len_utf8();
                Value::Str(&text[position..self.position])
            }
            Source::Sequence(sequence) => python::item_at(sequence, position)?,
            Source::Entries(dict, _, size) if dict.len() != size => {
                return Some(Err("the dictionary changed size during iteration".into()));
            }
            Source::Entries(dict, kind, _) => match (dict.entry_at(position)?, kind) {
                ((key, _), ViewKind::Keys) => key,
                ((_, value), ViewKind::Values) => value,
                ((key, value), ViewKind::Items) => self.arena.tuple(&[key, value]),
            },
            Source::Generator(generator) => {
                let Some(&item) = generator.items.get(generator.taken.get()) else {
                    return generator.failure.map(|cause| Err(cause.into()));
                };
                generator.taken.set(generator.taken.get() + 1);
                item
            }
        }))
    }
}

impl<'a> Engine<'a, '_> {
    pub fn iterate(&self, value: Value<'a>) -> Outcome<Items<'a>> {
        let source = match value {
            Value::Str(_) | Value::Markup(_) | Value::Bytes(_) | Value::List(_) | Value::Tuple(_) | Value::Range(_) => {
                Source::Sequence(value)
            }
            Value::Dict(dict) | Value::Set(dict) => Source::Entries(dict, ViewKind::Keys, dict.len()),
            Value::View(view) => Source::Entries(view.dict, view.kind, view.dict.len()),
            Value::Undefined(missing) if !missing.strict => Source::Sequence(Value::Tuple(&[])),
            _ => match self.runtime_object(value) {
                Some(RuntimeObject::Generator(generator)) => Source::Generator(generator),
                _ => return Err(wrong_type("something to iterate over", value)),
            },
        };
        Ok(Items { arena: self.arena, source, position: 0 })
    }

    pub fn is_iterable(&self, value: Value<'a>) -> Outcome<bool> {
        Ok(self.iterate(python::usable(value)?).is_ok())
    }

    pub fn collect(&self, value: Value<'a>) -> Outcome<Vec<Value<'a>>> {
        match value {
            Value::List(list) => return Ok(list.to_vec()),
            Value::Str(text) | Value::Markup(text) => python::allow_items(text.len()),
            Value::Bytes(bytes) => python::allow_items(bytes.len()),
            _ => {}
        }
        self.iterate(value)?.collect()
    }

    /// The items of a value that must have exactly `count`.
    pub fn unpack(&self, value: Value<'a>, count: usize) -> Outcome<&'a [Value<'a>]> {
        let items = match value {
            Value::Tuple(items) => items,
            _ => self.arena.slice(&self.iterate(value)?.take(count + 1).collect::<Outcome<Vec<_>>>()?),
        };
        match items.len() {
            found if found > count => Err(format!("too many values to unpack (expected {count})")),
            found if found < count => Err(format!("not enough values to unpack (expected {count}, got {found})")),
            _ => Ok(items),
        }
    }

    /// A generator of the values that `produce` passes to its argument.
    pub fn generator(&self, produce: impl FnOnce(&mut dyn FnMut(Value<'a>)) -> Outcome<()>) -> Outcome<Value<'a>> {
        let mut items = Vec::new();
        let mut add = |item| {
            budget::take(size_of::<Value<'_>>());
            items.push(item);
        };
        let failure = match budget::catch(|| produce(&mut add)) {
            Ok(Ok(())) => None,
            Ok(Err(cause)) | Err(Abort::Unusable(cause)) => {
                Some(self.arena.text(&python::naming(self.filter.get(), cause)))
            }
            Err(abort) => std::panic::resume_unwind(Box::new(abort)),
        };
        let generator = Generator { items: self.arena.slice(&items), failure, taken: Cell::new(0) };
        Ok(self.object(RuntimeObject::Generator(self.arena.alloc(generator))))
    }

    pub fn generator_of(&self, items: impl IntoIterator<Item = Value<'a>>) -> Outcome<Value<'a>> {
        self.generator(|add| {
            items.into_iter().for_each(add);
            Ok(())
        })
    }

    /// Python's `item in container`.
    pub fn contains(&self, container: Value<'a>, item: Value<'a>) -> Outcome<bool> {
        match (container, item) {
            (Value::Str(text) | Value::Markup(text), _) => {
                budget::scan(text.len());
                Ok(text.contains(python::text(item)?))
            }
            (Value::Bytes(bytes), Value::Bytes(part)) => {
                budget::scan(bytes.len());
                Ok(memchr::memmem::find(bytes, part).is_some())
            }
            (Value::Bytes(_), _) if !matches!(item.as_int(), Some(0..=255)) => Err(wrong_type("bytes", item)),
            (Value::Set(_), Value::Set(_)) => Ok(false),
            (Value::Dict(dict) | Value::Set(dict), _) => Ok(dict.contains(python::hashable(item)?)),
            (Value::View(view), _) if view.kind == ViewKind::Keys => Ok(view.dict.contains(python::hashable(item)?)),
            _ if matches!(self.runtime_object(container), Some(RuntimeObject::Salt)) => {
                let name = python::text(item)?;
                Ok(name.contains('.') && self.salt_has(name)?)
            }
            _ => {
                for member in self.iterate(container)? {
                    if member? == item {
                        return Ok(true);
                    }
                }
                Ok(false)
            }
        }
    }
}
