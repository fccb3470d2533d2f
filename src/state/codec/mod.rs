//! The stored form of a tree: a flat table of nodes, then the small data, and the large data apart.
//!
//! `docs/internals/format.md` spells it out.

mod decode;
mod encode;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub(crate) use self::decode::{allocations, decode, decode_onto};
pub(crate) use self::encode::encode;
use crate::sys::stream::Part;

/// A tree ready to store. Its data is shared with the tree's tensors, not copied.
pub(crate) struct Encoded {
    /// Segments to write back to back: the table, then each small tensor and byte string.
    pub body: Vec<Bytes>,
    /// The data of each large tensor and byte string. The table names them by position.
    pub parts: Vec<Part>,
}

/// One value. A container is followed by its contents.
///
/// The position of each variant is its stored number: add new ones at the end.
#[derive(Serialize, Deserialize)]
enum Node<'a> {
    Null,
    Bool(bool),
    NonNegative(u128),
    /// `-1 - n`.
    Negative(u128),
    Float(f64),
    Str(&'a str),
    Bytes(Data),
    List(u64),
    Tuple(u64),
    /// The number of entries; each is a key and then a value.
    Map(u64),
    Device(#[serde(borrow)] Cow<'a, str>),
    Tensor(#[serde(borrow)] Box<TensorNode<'a>>),
    /// An earlier tensor again, by its position among the `Tensor` nodes.
    Same(u64),
    Record(&'a str),
}

#[derive(Serialize, Deserialize)]
struct TensorNode<'a> {
    dtype: u8,
    shape: Vec<usize>,
    order: Vec<usize>,
    #[serde(borrow)]
    device: Cow<'a, str>,
    data: Data,
}

#[derive(Serialize, Deserialize)]
enum Data {
    /// The next so many bytes after the table.
    Inline(usize),
    /// The whole of the part at this position.
    Part(usize),
}
