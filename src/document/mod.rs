//! Values that may be far too large for memory, such as the returns of a whole fleet.
//!
//! A [`Document`] is a tree. Its leaves are msgpack in memory, msgpack in a file, or a function that reads them when
//! they are needed. Whoever prints or sends one opens it a level at a time, and holds one [`Part`] at once. So any
//! method here may wait for the disk, unless it says otherwise.

mod pieces;
mod region;
mod spool;
pub mod text;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

pub use self::pieces::Pieces;
use self::region::Region;
pub use self::spool::Spool;
use crate::model::pack::{Map, Pack, array_header, map_header};
use crate::model::shape::Shape;
use crate::model::{Arena, Packed, Value};

/// A list or a map of up to this size is read whole, and a larger one is split.
pub const PART_BYTES: usize = 512 << 10;

/// A value of any size. A clone shares its content.
#[derive(Clone)]
pub struct Document(Node);

#[derive(Clone)]
enum Node {
    Memory(Part),
    Disk(Region),
    Deferred(Arc<dyn Fn() -> Result<Document, String> + Send + Sync>),
    Map(Entries),
    List(Arc<Vec<Document>>),
}

/// One well-formed packed value in memory.
#[derive(Clone)]
pub struct Part(Bytes);

/// A map's keys and values, in their order.
pub type Entries = Arc<Vec<(Part, Document)>>;
type LeafPacker<'p, E> = dyn FnMut(&Document, &mut Vec<u8>) -> Result<bool, E> + 'p;

/// The top level of a document.
pub enum Opened {
    Whole(Part),
    Map(Entries),
    List(Arc<Vec<Document>>),
}

/// Makes a map, entry by entry.
#[derive(Default)]
pub struct Builder(Vec<(Part, Document)>);

impl Part {
    pub fn of(value: impl Pack) -> Self {
        Part(value.packed().into_boxed_slice().into())
    }

    /// For bytes that another program may have written.
    pub fn parse(bytes: Vec<u8>) -> Result<Self, String> {
        Packed::parse(&bytes).map_err(|error| error.to_string())?;
        Ok(Part(bytes.into()))
    }

    pub fn get(&self) -> Packed<'_> {
        Packed::split_any_depth(&mut &self.0[..]).unwrap_or(Packed::NIL)
    }

    pub fn raw(&self) -> &[u8] {
        &self.0
    }

    /// Decodes a copy, which lives as long as `arena`.
    pub fn to_value<'a>(&self, arena: &'a Arena) -> Value<'a> {
        Packed::split_any_depth(&mut arena.slice(&self.0)).unwrap_or(Packed::NIL).to_value(arena)
    }

    pub fn shape(&self) -> Shape {
        Shape::read(&mut &self.0[..]).unwrap_or(Shape::Scalar)
    }

    fn split(&self) -> Opened {
        let mut rest = &self.0[..];
        let shape = Shape::read(&mut rest).unwrap_or(Shape::Scalar);
        let mut child = || Packed::split_any_depth(&mut rest).map(|child| Part(self.0.slice_ref(child.raw())));
        match shape {
            Shape::Scalar => Opened::Whole(self.clone()),
            Shape::List(length) => Opened::List(Arc::new((0..length).map_while(|_| Some(child()?.into())).collect())),
            Shape::Map(length) => {
                Opened::Map(Arc::new((0..length).map_while(|_| Some((child()?, child()?.into()))).collect()))
            }
        }
    }
}

impl Pack for Part {
    fn pack(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.0);
    }
}

impl From<Part> for Document {
    fn from(part: Part) -> Self {
        Document(Node::Memory(part))
    }
}

impl From<Opened> for Document {
    fn from(opened: Opened) -> Self {
        Document(match opened {
            Opened::Whole(part) => Node::Memory(part),
            Opened::Map(entries) => Node::Map(entries),
            Opened::List(items) => Node::List(items),
        })
    }
}

impl Document {
    pub fn of(value: impl Pack) -> Self {
        Part::of(value).into()
    }

    pub fn nil() -> Self {
        Part(Bytes::from_static(Packed::NIL.raw())).into()
    }

    pub fn map<K: Pack>(entries: impl IntoIterator<Item = (K, Document)>) -> Self {
        Builder(entries.into_iter().map(|(key, value)| (Part::of(key), value)).collect()).finish()
    }

    pub fn list(items: impl IntoIterator<Item = Document>) -> Self {
        Document(Node::List(Arc::new(items.into_iter().collect())))
    }

    /// `read` is called each time that the value is needed.
    pub fn deferred(read: impl Fn() -> Result<Document, String> + Send + Sync + 'static) -> Self {
        Document(Node::Deferred(Arc::new(read)))
    }

    /// The one packed value that fills a file of this length. `path` serves the messages.
    pub fn in_file(file: File, length: u64, path: &Path) -> Self {
        Document(Node::Disk(Region::whole(file, length, path)))
    }

    /// What `change` makes of this document. Does no I/O: if this one is on disk, `change` is put off too.
    pub fn then(
        &self,
        change: impl Fn(&Document) -> Result<Document, String> + Send + Sync + 'static,
    ) -> Result<Document, String> {
        if let Node::Memory(_) = self.0 {
            return change(self);
        }
        let own = self.clone();
        Ok(Document::deferred(move || change(&own)))
    }

    /// Splits only what is large.
    pub fn open(&self) -> Result<Opened, String> {
        match &self.0 {
            Node::Memory(part) if part.0.len() <= PART_BYTES => Ok(Opened::Whole(part.clone())),
            Node::Disk(region) if region.length() <= PART_BYTES as u64 => region.read().map(Opened::Whole),
            Node::Deferred(read) => read()?.open(),
            _ => self.split(),
        }
    }

    /// Splits any list or map.
    pub fn split(&self) -> Result<Opened, String> {
        match &self.0 {
            Node::Memory(part) => Ok(part.split()),
            Node::Disk(region) if region.length() <= PART_BYTES as u64 => Ok(region.read()?.split()),
            Node::Disk(region) => region.split(),
            Node::Deferred(read) => read()?.split(),
            Node::Map(entries) => Ok(Opened::Map(entries.clone())),
            Node::List(items) => Ok(Opened::List(items.clone())),
        }
    }

    /// `None` unless it is a map.
    pub fn entries(&self) -> Result<Option<Entries>, String> {
        Ok(if let Opened::Map(entries) = self.split()? { Some(entries) } else { None })
    }

    /// A map's value for a text key.
    pub fn field(&self, name: &str) -> Result<Option<Document>, String> {
        Ok(self.entries()?.and_then(|entries| find(&entries, name).cloned()))
    }

    pub fn is_truthy(&self) -> Result<bool, String> {
        Ok(match self.open()? {
            Opened::Whole(part) => part.get().is_truthy(),
            Opened::Map(entries) => !entries.is_empty(),
            Opened::List(items) => !items.is_empty(),
        })
    }

    /// All of it, for what is known to fit in memory, such as one minion's return.
    pub fn load(&self) -> Result<Part, String> {
        self.load_up_to(usize::MAX)?.ok_or_else(|| "it does not fit in memory".into())
    }

    /// All of it, or `None` if that is more than `most_bytes`.
    pub fn load_up_to(&self, most_bytes: usize) -> Result<Option<Part>, String> {
        match &self.0 {
            Node::Memory(part) => Ok(Some(part.clone()).filter(|part| part.0.len() <= most_bytes)),
            Node::Disk(region) if region.length() > most_bytes as u64 => Ok(None),
            Node::Disk(region) => region.read().map(Some),
            Node::Deferred(read) => read()?.load_up_to(most_bytes),
            Node::Map(_) | Node::List(_) => {
                let mut out = Vec::new();
                let fits = self.assemble(&mut out, &mut |leaf, out| {
                    let part = leaf.load_up_to(most_bytes.saturating_sub(out.len()))?;
                    Ok::<_, String>(part.map(|part| part.pack(out)).is_some())
                })?;
                Ok(fits.then(|| Part(out.into())))
            }
        }
    }

    /// All of it, if it is in memory and has at most `most_bytes`. Does no I/O.
    pub fn at_hand(&self, most_bytes: usize) -> Option<Part> {
        let mut out = Vec::new();
        let Ok(is_at_hand) = self.assemble::<std::convert::Infallible>(&mut out, &mut |leaf, out| match &leaf.0 {
            Node::Memory(part) if out.len() + part.0.len() <= most_bytes => {
                part.pack(out);
                Ok(true)
            }
            _ => Ok(false),
        });
        is_at_hand.then(|| Part(out.into()))
    }

    /// What is in memory, with `stand_in` in the place of each value that is not. Does no I/O.
    pub fn outline(&self, stand_in: &str) -> Part {
        let mut out = Vec::new();
        let Ok(_) = self.assemble::<std::convert::Infallible>(&mut out, &mut |leaf, out| {
            match &leaf.0 {
                Node::Memory(part) => part.pack(out),
                _ => stand_in.pack(out),
            }
            Ok(true)
        });
        Part(out.into())
    }

    /// Its msgpack, a piece at a time.
    pub fn pieces(self) -> Pieces {
        Pieces::of(self)
    }

    /// Packs the maps and lists, and leaves the rest to `pack_leaf`. Ends as soon as that gives false.
    fn assemble<E>(&self, out: &mut Vec<u8>, pack_leaf: &mut LeafPacker<'_, E>) -> Result<bool, E> {
        match &self.0 {
            Node::Map(entries) => {
                map_header(out, entries.len());
                for (key, value) in entries.iter() {
                    key.pack(out);
                    if !value.assemble(out, pack_leaf)? {
                        return Ok(false);
                    }
                }
            }
            Node::List(items) => {
                array_header(out, items.len());
                for item in items.iter() {
                    if !item.assemble(out, pack_leaf)? {
                        return Ok(false);
                    }
                }
            }
            _ => return pack_leaf(self, out),
        }
        Ok(true)
    }
}

/// The value for a text key.
pub fn find<'e>(entries: &'e [(Part, Document)], name: &str) -> Option<&'e Document> {
    entries.iter().rfind(|(key, _)| key.get().bytes() == Some(name.as_bytes())).map(|(_, value)| value)
}

impl Builder {
    pub fn with(mut self, key: impl Pack, value: Document) -> Self {
        self.0.push((Part::of(key), value));
        self
    }

    pub fn with_entries(mut self, entries: &[(Part, Document)]) -> Self {
        self.0.extend_from_slice(entries);
        self
    }

    /// Adds each entry of `map`, which is a [`Map`] or any other value that packs as one.
    pub fn with_all(self, map: impl Pack) -> Self {
        match Part::of(map).split() {
            Opened::Map(entries) => self.with_entries(&entries),
            _ => self,
        }
    }

    pub fn finish(self) -> Document {
        Document(Node::Map(Arc::new(self.0)))
    }
}

impl From<Map> for Builder {
    fn from(map: Map) -> Self {
        Builder::default().with_all(map)
    }
}

#[cfg(test)]
mod tests;
