//! The outline of msgpack, for those who read a value that is too large to hold.

use super::msgpack::{Error, Head, read_head};

/// What comes next in the bytes.
#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Scalar,
    /// With its number of items.
    List(usize),
    /// With its number of entries.
    Map(usize),
}

impl Shape {
    /// Takes a scalar, or the start of a list or a map, off `input`.
    pub fn read(input: &mut &[u8]) -> Result<Shape, Error> {
        Ok(match read_head(input)? {
            Head::Array(length) => Shape::List(length),
            Head::Map(length) => Shape::Map(length),
            _ => Shape::Scalar,
        })
    }

    /// How many values follow that belong to it. A key counts as one.
    pub fn children(self) -> usize {
        match self {
            Shape::Scalar => 0,
            Shape::List(length) => length,
            Shape::Map(length) => 2 * length,
        }
    }
}
