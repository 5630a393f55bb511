//! A document's msgpack, a piece at a time.

use std::sync::Arc;

use super::{Document, Entries, Node, PART_BYTES, Part};
use crate::model::pack::{Pack, array_header, map_header};

/// Gives pieces of about [`PART_BYTES`], which may end in the middle of a value.
pub struct Pieces {
    /// What is still to come, with the next at the end.
    rest: Vec<Rest>,
}

enum Rest {
    Value(Document),
    /// From this index on.
    Entries(Entries, usize),
    Items(Arc<Vec<Document>>, usize),
}

impl Pieces {
    pub(super) fn of(document: Document) -> Self {
        Pieces { rest: vec![Rest::Value(document)] }
    }

    /// After this is true, there are no more pieces.
    pub fn is_done(&self) -> bool {
        self.rest.is_empty()
    }

    fn advance(&mut self, next: Rest, piece: &mut Vec<u8>) -> Result<(), String> {
        let room = PART_BYTES - piece.len();
        match next {
            Rest::Value(Document(Node::Memory(Part(mut bytes)))) => {
                piece.extend_from_slice(&bytes.split_to(room.min(bytes.len())));
                if !bytes.is_empty() {
                    self.rest.push(Rest::Value(Part(bytes).into()));
                }
            }
            Rest::Value(Document(Node::Disk(mut region))) => {
                region.drain(room, piece)?;
                if region.length() > 0 {
                    self.rest.push(Rest::Value(Document(Node::Disk(region))));
                }
            }
            Rest::Value(Document(Node::Deferred(read))) => self.rest.push(Rest::Value(read()?)),
            Rest::Value(Document(Node::Map(entries))) => {
                map_header(piece, entries.len());
                self.rest.push(Rest::Entries(entries, 0));
            }
            Rest::Value(Document(Node::List(items))) => {
                array_header(piece, items.len());
                self.rest.push(Rest::Items(items, 0));
            }
            Rest::Entries(entries, index) => {
                if let Some((key, value)) = entries.get(index).cloned() {
                    key.pack(piece);
                    self.rest.extend([Rest::Entries(entries, index + 1), Rest::Value(value)]);
                }
            }
            Rest::Items(items, index) => {
                if let Some(item) = items.get(index).cloned() {
                    self.rest.extend([Rest::Items(items, index + 1), Rest::Value(item)]);
                }
            }
        }
        Ok(())
    }
}

impl Iterator for Pieces {
    type Item = Result<Vec<u8>, String>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.is_done() {
            return None;
        }
        let mut piece = Vec::new();
        while piece.len() < PART_BYTES
            && let Some(next) = self.rest.pop()
        {
            if let Err(problem) = self.advance(next, &mut piece) {
                self.rest.clear();
                return Some(Err(problem));
            }
        }
        Some(Ok(piece))
    }
}
