//! Flattens a tree.

use std::collections::HashMap;

use bytes::Bytes;

use super::{Data, Encoded, Node, TensorNode};
use crate::limits::{SMALL_BYTES, check_name};
use crate::state::int::Sign;
use crate::state::place::{Place, Step};
use crate::state::{Int, Key, Tensor, Value};
use crate::sys::stream::Part;
use crate::{Result, wire};

/// Encodes `value`. The result depends only on the value and on which tensors are the same.
pub(crate) fn encode(value: &Value) -> Result<Encoded> {
    let mut encoder = Encoder::default();
    encoder.value(value, &Place::root("state"))?;
    let mut table = Vec::new();
    wire::encode(&encoder.nodes, &mut table)?;
    Ok(Encoded {
        body: [table.into()].into_iter().chain(encoder.inline).collect(),
        parts: encoder.parts,
    })
}

#[derive(Default)]
struct Encoder<'a> {
    nodes: Vec<Node<'a>>,
    inline: Vec<Bytes>,
    parts: Vec<Part>,
    /// The position of each tensor by its address. The borrow of the tree keeps those distinct.
    tensors: HashMap<usize, u64>,
}

impl<'a> Encoder<'a> {
    fn value(&mut self, value: &'a Value, place: &Place<'_>) -> Result<()> {
        let node = match value {
            Value::Null => Node::Null,
            Value::Bool(flag) => Node::Bool(*flag),
            Value::Int(int) => int_node(*int),
            Value::Float(float) => Node::Float(*float),
            Value::Str(text) => Node::Str(text),
            Value::Bytes(bytes) => Node::Bytes(self.data(bytes.clone())),
            Value::List(items) => Node::List(items.len() as u64),
            Value::Tuple(items) => Node::Tuple(items.len() as u64),
            Value::Map(map) => Node::Map(map.len() as u64),
            Value::Device(device) => Node::Device(device.to_string().into()),
            Value::Tensor(tensor) => self.tensor(tensor),
            Value::Record(record) => Node::Record(record.name()),
        };
        self.nodes.push(node);
        self.contents(value, place)
    }

    fn contents(&mut self, value: &'a Value, place: &Place<'_>) -> Result<()> {
        match value {
            Value::List(items) | Value::Tuple(items) => {
                place.check_container()?;
                for (index, item) in items.iter().enumerate() {
                    self.value(item, &place.child(Step::Index(index)))?;
                }
            }
            Value::Map(map) => {
                place.check_container()?;
                for (key, item) in map {
                    self.nodes.push(match key {
                        Key::Str(text) => Node::Str(text),
                        Key::Int(int) => int_node(*int),
                        Key::Bool(flag) => Node::Bool(*flag),
                    });
                    self.value(item, &place.child(Step::Key(key)))?;
                }
            }
            Value::Record(record) => {
                place.check_container()?;
                check_name("a record's name", record.name()).map_err(|e| place.error(e))?;
                self.value(record.value(), &place.child(Step::Inside))?;
            }
            _ => {}
        }
        Ok(())
    }

    fn tensor(&mut self, tensor: &Tensor) -> Node<'a> {
        let next = self.tensors.len() as u64;
        let position = *self.tensors.entry(tensor.address()).or_insert(next);
        if position != next {
            return Node::Same(position);
        }
        Node::Tensor(Box::new(TensorNode {
            dtype: tensor.dtype().number(),
            shape: tensor.shape().to_vec(),
            order: tensor.order().to_vec(),
            device: tensor.device().to_string().into(),
            data: match tensor.stream() {
                Some(stream) => self.part(Part::Streamed(stream.clone())),
                None => self.data(tensor.to_bytes()),
            },
        }))
    }

    fn part(&mut self, part: Part) -> Data {
        self.parts.push(part);
        Data::Part(self.parts.len() - 1)
    }

    fn data(&mut self, bytes: Bytes) -> Data {
        let len = bytes.len();
        if len >= SMALL_BYTES {
            return self.part(Part::Memory(bytes));
        }
        if len > 0 {
            self.inline.push(bytes);
        }
        Data::Inline(len)
    }
}

fn int_node(int: Int) -> Node<'static> {
    match int.0 {
        Sign::NonNegative(n) => Node::NonNegative(n),
        Sign::Negative(n) => Node::Negative(n.unsigned_abs() - 1),
    }
}
