//! Python's `list` and `dict`: shared, mutable and ordered.

use std::cell::{Cell, RefCell};
use std::hash::BuildHasher;
use std::sync::LazyLock;

use bumpalo::Bump;
use bumpalo::collections::Vec as BumpVec;
use hashbrown::HashTable;

use super::folded::Folded;
use super::{Value, budget};

/// Dicts up to this size are searched without an index.
const SMALL: usize = 12;

static HASHER: LazyLock<foldhash::fast::RandomState> = LazyLock::new(Default::default);

/// Which Python class a container would have. It shows in printing, dumping and merging.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flavor {
    Plain,
    /// An `OrderedDict`, which is what the `yaml` renderer makes.
    Ordered,
    /// Marked `!aggregate` in yamlex.
    Aggregate,
}

/// A Python list in an arena.
pub struct List<'a> {
    /// Empty while the list is folded, so use [`List::items`].
    items: RefCell<BumpVec<'a, Value<'a>>>,
    pub(super) folded: Cell<Option<Folded<'a>>>,
    pub flavor: Cell<Flavor>,
}

/// A Python dict in an arena, in the order of insertion.
pub struct Dict<'a> {
    /// Empty while the dict is folded, so use [`Dict::entries`].
    entries: RefCell<BumpVec<'a, (Value<'a>, Value<'a>)>>,
    pub(super) folded: Cell<Option<Folded<'a>>>,
    /// Positions of the first `index.len()` entries; brought up to date by each search.
    index: RefCell<HashTable<u32, &'a Bump>>,
    pub flavor: Cell<Flavor>,
}

fn reserve<T>(items: &mut BumpVec<'_, T>, more: usize) {
    let needed = items.len().saturating_add(more);
    if needed > items.capacity() {
        let capacity = needed.max(items.capacity() * 2).max(4);
        budget::take(capacity.saturating_mul(size_of::<T>()));
        items.reserve_exact(capacity - items.len());
    }
}

impl<'a> List<'a> {
    pub(super) fn new(bump: &'a Bump, folded: Option<Folded<'a>>) -> Self {
        List { items: RefCell::new(BumpVec::new_in(bump)), folded: Cell::new(folded), flavor: Cell::new(Flavor::Plain) }
    }

    #[inline]
    fn items(&self) -> &RefCell<BumpVec<'a, Value<'a>>> {
        if let Some(folded) = self.folded.get() {
            self.unfold(folded);
        }
        &self.items
    }

    /// If the budget runs out meanwhile, the list is still folded.
    #[inline(never)]
    fn unfold(&self, folded: Folded<'a>) {
        let bump = self.items.borrow().bump();
        let parts = folded.parts(bump);
        budget::take(parts.len() * size_of::<Value<'_>>());
        self.items.replace(BumpVec::from_iter_in(parts, bump));
        self.folded.set(None);
    }

    pub fn len(&self) -> usize {
        self.items().borrow().len()
    }

    pub fn get(&self, index: usize) -> Option<Value<'a>> {
        self.items().borrow().get(index).copied()
    }

    /// Sees changes made while it runs, as Python's iterator does.
    pub fn iter(&self) -> impl Iterator<Item = Value<'a>> {
        (0..).map_while(|index| self.get(index))
    }

    pub fn to_vec(&self) -> Vec<Value<'a>> {
        budget::spend(self.len() / 4);
        self.items().borrow().to_vec()
    }

    pub fn push(&self, item: Value<'a>) {
        let mut items = self.items().borrow_mut();
        reserve(&mut items, 1);
        items.push(item);
    }

    pub fn extend(&self, more: impl IntoIterator<Item = Value<'a>>) {
        let more = more.into_iter();
        reserve(&mut self.items().borrow_mut(), more.size_hint().0);
        for item in more {
            self.push(item);
        }
    }

    /// For changes that add no item.
    pub fn edit<T>(&self, change: impl FnOnce(&mut BumpVec<'a, Value<'a>>) -> T) -> T {
        change(&mut self.items().borrow_mut())
    }

    pub fn replace_all(&self, items: impl IntoIterator<Item = Value<'a>>) {
        self.edit(|old| old.clear());
        self.extend(items);
    }
}

impl<'a> Dict<'a> {
    pub(super) fn new(bump: &'a Bump, flavor: Flavor, folded: Option<Folded<'a>>) -> Self {
        Dict {
            entries: RefCell::new(BumpVec::new_in(bump)),
            index: RefCell::new(HashTable::new_in(bump)),
            folded: Cell::new(folded),
            flavor: Cell::new(flavor),
        }
    }

    #[inline]
    fn entries(&self) -> &RefCell<BumpVec<'a, (Value<'a>, Value<'a>)>> {
        if let Some(folded) = self.folded.get() {
            self.unfold(folded);
        }
        &self.entries
    }

    /// If the budget runs out meanwhile, the dict is still folded.
    #[inline(never)]
    fn unfold(&self, folded: Folded<'a>) {
        let bump = self.entries.borrow().bump();
        let mut parts = folded.parts(bump);
        budget::take(parts.len() * size_of::<Value<'_>>());
        let mut entries = BumpVec::with_capacity_in(parts.len() / 2, bump);
        while let (Some(key), Some(value)) = (parts.next(), parts.next()) {
            entries.push((key, value));
        }
        self.entries.replace(entries);
        self.folded.set(None);
    }

    pub fn len(&self) -> usize {
        self.entries().borrow().len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn reserve(&self, more: usize) {
        reserve(&mut self.entries().borrow_mut(), more);
    }

    pub fn entry_at(&self, position: usize) -> Option<(Value<'a>, Value<'a>)> {
        self.entries().borrow().get(position).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Value<'a>, Value<'a>)> {
        (0..).map_while(|position| self.entry_at(position))
    }

    pub fn keys(&self) -> impl Iterator<Item = Value<'a>> {
        self.iter().map(|(key, _)| key)
    }

    pub fn values(&self) -> impl Iterator<Item = Value<'a>> {
        self.iter().map(|(_, value)| value)
    }

    pub fn get(&self, key: Value<'a>) -> Option<Value<'a>> {
        let position = self.search(|| HASHER.hash_one(key), |other| other == key)?;
        Some(self.entries().borrow()[position].1)
    }

    pub fn field(&self, key: &str) -> Option<Value<'a>> {
        let position = self.search(|| HASHER.hash_one(key), |other| other.as_str() == Some(key))?;
        Some(self.entries().borrow()[position].1)
    }

    pub fn contains(&self, key: Value<'a>) -> bool {
        self.get(key).is_some()
    }

    /// An existing key keeps its place. Returns the value it had.
    pub fn insert(&self, key: impl Into<Value<'a>>, value: Value<'a>) -> Option<Value<'a>> {
        let key = key.into();
        match self.search(|| HASHER.hash_one(key), |other| other == key) {
            Some(position) => Some(std::mem::replace(&mut self.entries().borrow_mut()[position].1, value)),
            None => {
                self.push_new(key, value);
                None
            }
        }
    }

    /// Adds a key that is known to be absent.
    pub fn push_new(&self, key: Value<'a>, value: Value<'a>) {
        let mut entries = self.entries().borrow_mut();
        reserve(&mut entries, 1);
        entries.push((key, value));
    }

    pub fn update(&self, other: &Dict<'a>) {
        for (key, value) in other.iter() {
            budget::spend(1);
            self.insert(key, value);
        }
    }

    pub fn remove(&self, key: impl Into<Value<'a>>) -> Option<Value<'a>> {
        let key = key.into();
        let position = self.search(|| HASHER.hash_one(key), |other| other == key)?;
        budget::spend(self.len() / 4);
        self.index.borrow_mut().clear();
        Some(self.entries().borrow_mut().remove(position).1)
    }

    pub fn clear(&self) {
        self.index.borrow_mut().clear();
        self.entries().borrow_mut().clear();
    }

    fn search(&self, hash: impl FnOnce() -> u64, matches: impl Fn(Value<'a>) -> bool) -> Option<usize> {
        let entries = self.entries().borrow();
        if entries.len() <= SMALL {
            return entries.iter().position(|&(key, _)| matches(key));
        }
        let mut index = self.index.borrow_mut();
        let hash_at = |position: &u32| HASHER.hash_one(entries[*position as usize].0);
        let indexed = index.len();
        let capacity = index.capacity();
        index.reserve(entries.len() - indexed, hash_at);
        if index.capacity() != capacity {
            budget::take(index.allocation_size());
        }
        for position in indexed as u32..entries.len() as u32 {
            index.insert_unique(hash_at(&position), position, hash_at);
        }
        index.find(hash(), |&position| matches(entries[position as usize].0)).map(|&position| position as usize)
    }
}
