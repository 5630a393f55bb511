//! The memory of one request: everything is freed at once when it ends.

use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;

use bumpalo::Bump;
use elsa::FrozenVec;
use num_bigint::BigInt;

use super::{Dict, Flavor, List, Value, budget};

/// An arena that grew past this is given back to the allocator when it is reset.
const USUAL_BYTES: usize = 1 << 20;

/// A bump allocator that can also keep shared values alive until it is reset.
#[derive(Default)]
pub struct Arena {
    bump: Bump,
    held: FrozenVec<Arc<dyn Any + Send + Sync>>,
}

impl Arena {
    pub fn reset(&mut self) {
        self.held.as_mut().clear();
        self.held.as_mut().shrink_to(256);
        if self.bump.allocated_bytes() > USUAL_BYTES {
            self.bump = Bump::new();
        }
        self.bump.reset();
    }

    /// What it has from the allocator, without the items that it holds.
    pub fn bytes(&self) -> usize {
        self.bump.allocated_bytes()
    }

    pub(super) fn bump(&self) -> &Bump {
        &self.bump
    }

    /// `item` is never dropped, so it must own nothing outside the arena.
    pub fn alloc<T>(&self, item: T) -> &T {
        budget::take(size_of::<T>());
        self.bump.alloc(item)
    }

    /// Keeps a shared item, such as a cached template, alive for as long as values borrow from it.
    pub fn hold<T: Any + Send + Sync>(&self, item: Arc<T>) -> &T {
        budget::take(size_of::<Arc<dyn Any>>());
        self.held.push_get(item).downcast_ref().expect("it was stored as a T just now")
    }

    pub fn text(&self, text: &str) -> &str {
        budget::allow_output(text.len());
        budget::take(text.len());
        self.bump.alloc_str(text)
    }

    pub fn slice<T: Copy>(&self, items: &[T]) -> &[T] {
        budget::take(size_of_val(items));
        self.bump.alloc_slice_copy(items)
    }

    /// Empty places that can be filled and changed later.
    pub fn cells<T: Copy>(&self, count: usize) -> &[Cell<Option<T>>] {
        budget::take(count * size_of::<Option<T>>());
        self.bump.alloc_slice_fill_default(count)
    }

    pub fn str(&self, text: impl AsRef<str>) -> Value<'_> {
        Value::Str(self.text(text.as_ref()))
    }

    pub fn integer(&self, number: BigInt) -> Value<'_> {
        match i64::try_from(&number) {
            Ok(small) => Value::Int(small),
            Err(_) => Value::Big(self.text(&number.to_string())),
        }
    }

    pub fn tuple<'a>(&'a self, items: &[Value<'a>]) -> Value<'a> {
        Value::Tuple(self.slice(items))
    }

    pub fn new_list<'a>(&'a self) -> &'a List<'a> {
        self.alloc(List::new(&self.bump, None))
    }

    pub fn list<'a, T: Into<Value<'a>>>(&'a self, items: impl IntoIterator<Item = T>) -> Value<'a> {
        let list = self.new_list();
        list.extend(items.into_iter().map(Into::into));
        Value::List(list)
    }

    /// A list of copies of these texts.
    pub fn strs<T: AsRef<str>>(&self, items: impl IntoIterator<Item = T>) -> Value<'_> {
        self.list(items.into_iter().map(|item| self.str(item)))
    }

    pub fn new_dict<'a>(&'a self, flavor: Flavor) -> &'a Dict<'a> {
        self.alloc(Dict::new(&self.bump, flavor, None))
    }

    pub fn dict<'a, K: Into<Value<'a>>>(&'a self, entries: impl IntoIterator<Item = (K, Value<'a>)>) -> &'a Dict<'a> {
        let dict = self.empty_dict();
        for (key, value) in entries {
            dict.insert(key, value);
        }
        dict
    }

    pub fn empty_dict<'a>(&'a self) -> &'a Dict<'a> {
        self.new_dict(Flavor::Plain)
    }

    pub fn set<'a>(&'a self, members: impl IntoIterator<Item = Value<'a>>) -> Value<'a> {
        Value::Set(self.dict(members.into_iter().map(|member| (member, Value::None))))
    }
}
