//! Rebuilds a tree from input that may be damaged or hostile.
//!
//! No count is trusted: containers grow as their nodes arrive, and each byte of data goes to one
//! node. So memory stays in proportion to the input.

use bytes::Bytes;

use super::{Data, Node, TensorNode};
use crate::limits::{NAME_BYTES, NESTING};
use crate::state::allocator::Allocation;
use crate::state::tensor::Layout;
use crate::state::{DType, Device, Map, Record, Tensor, Value};
use crate::sys::buffer::Buffer;
use crate::wire;

/// Decodes the concatenated segments of a body. Each part moves into its tensor or byte string.
///
/// The error says what is malformed, and reads on from the name of a file.
pub(crate) fn decode(body: &[u8], parts: Vec<Buffer>) -> Result<Value, String> {
    decode_onto(body, parts, &Device::clone)
}

/// Decodes, and replaces each device, also those of tensors, with what `place` gives for it.
pub(crate) fn decode_onto(
    body: &[u8],
    parts: Vec<Buffer>,
    place: &dyn Fn(&Device) -> Device,
) -> Result<Value, String> {
    let (nodes, inline) = wire::decode::<Vec<Node<'_>>>(body)?;
    let mut decoder = Decoder {
        nodes: nodes.into_iter(),
        inline,
        parts: parts.into_iter().map(Some).collect(),
        tensors: Vec::new(),
        place,
    };
    let value = decoder.value(0)?;
    if decoder.nodes.next().is_some() {
        return Err("has nodes after the end of its tree".into());
    }
    if !decoder.inline.is_empty() || decoder.parts.iter().any(Option::is_some) {
        return Err("has data that no node names".into());
    }
    Ok(value)
}

/// What each of the parts, of these lengths, is the data of. `None` if the body is malformed.
pub(crate) fn allocations(body: &[u8], lens: &[usize]) -> Option<Vec<Allocation>> {
    let as_bytes = |&len| Allocation { len, tensor: None };
    let mut all: Vec<_> = lens.iter().map(as_bytes).collect();
    for node in wire::decode::<Vec<Node<'_>>>(body).ok()?.0 {
        if let Node::Tensor(node) = node
            && let Data::Part(position) = node.data
        {
            let layout = Layout {
                dtype: DType::from_number(node.dtype)?,
                shape: node.shape,
                order: node.order,
                device: node.device.parse().ok()?,
            };
            let part = all.get_mut(position)?;
            layout.check(part.len).ok()?;
            part.tensor = Some(layout);
        }
    }
    Some(all)
}

struct Decoder<'a> {
    nodes: std::vec::IntoIter<Node<'a>>,
    /// The inline data that no node has taken yet.
    inline: &'a [u8],
    parts: Vec<Option<Buffer>>,
    tensors: Vec<Tensor>,
    place: &'a dyn Fn(&Device) -> Device,
}

impl<'a> Decoder<'a> {
    /// `depth` is the number of containers around the value.
    fn value(&mut self, depth: usize) -> Result<Value, String> {
        let node = self.nodes.next();
        Ok(match node.ok_or("has a table that ends inside its tree")? {
            Node::List(_) | Node::Tuple(_) | Node::Map(_) | Node::Record(_) if depth >= NESTING => {
                return Err(format!("has nesting above the limit of {NESTING}"));
            }
            Node::Null => Value::Null,
            Node::Bool(flag) => flag.into(),
            Node::NonNegative(n) => n.into(),
            Node::Negative(n) => {
                let n = i128::try_from(n).map_err(|_| "has an integer that is out of range")?;
                (-1 - n).into()
            }
            Node::Float(float) => float.into(),
            Node::Str(text) => text.into(),
            Node::Bytes(Data::Inline(len)) => Bytes::copy_from_slice(self.inline(len)?).into(),
            Node::Bytes(Data::Part(position)) => Bytes::from_owner(self.part(position)?).into(),
            Node::List(len) => Value::List(self.items(len, depth + 1)?),
            Node::Tuple(len) => Value::Tuple(self.items(len, depth + 1)?),
            Node::Map(len) => self.entries(len, depth + 1)?.into(),
            Node::Device(tag) => self.device(&tag)?.into(),
            Node::Tensor(node) => self.tensor(*node)?.into(),
            Node::Same(position) => self.same(position)?.into(),
            Node::Record(name) if name.len() > NAME_BYTES => {
                return Err(format!("has a record name above {NAME_BYTES} bytes"));
            }
            Node::Record(name) => Record::new(name, self.value(depth + 1)?).into(),
        })
    }

    fn items(&mut self, len: u64, depth: usize) -> Result<Vec<Value>, String> {
        let mut items = Vec::new();
        for _ in 0..len {
            items.push(self.value(depth)?);
        }
        Ok(items)
    }

    fn entries(&mut self, len: u64, depth: usize) -> Result<Map, String> {
        let mut map = Map::new();
        for _ in 0..len {
            let key = self.value(depth)?.into_key();
            let key = key.map_err(|kind| format!("has a map with {kind} as a key"))?;
            let added = map.insert_new(key, self.value(depth)?);
            added.map_err(|_| "has a map with the same key twice")?;
        }
        Ok(map)
    }

    fn tensor(&mut self, node: TensorNode<'_>) -> Result<Tensor, String> {
        let dtype = DType::from_number(node.dtype)
            .ok_or_else(|| format!("has a tensor of the unknown dtype {}", node.dtype))?;
        let buffer = match node.data {
            Data::Inline(len) => Buffer::copy_of(self.inline(len)?)
                .map_err(|error| format!("has a tensor that does not fit in memory ({error})"))?,
            Data::Part(position) => self.part(position)?,
        };
        let tensor = Tensor::from_buffer(dtype, node.shape, buffer)
            .and_then(|tensor| tensor.with_order(node.order))
            .map_err(|error| format!("has a malformed tensor ({error})"))?
            .with_device(self.device(&node.device)?);
        self.tensors.push(tensor.clone());
        Ok(tensor)
    }

    fn same(&self, position: u64) -> Result<Tensor, String> {
        let earlier = usize::try_from(position).ok();
        let earlier = earlier.and_then(|position| self.tensors.get(position).cloned());
        earlier.ok_or_else(|| format!("has a node that repeats the unknown tensor {position}"))
    }

    fn inline(&mut self, len: usize) -> Result<&'a [u8], String> {
        let data = self.inline.split_off(..len);
        data.ok_or_else(|| "has a node whose data runs past the end".into())
    }

    fn part(&mut self, position: usize) -> Result<Buffer, String> {
        let part = self.parts.get_mut(position).and_then(Option::take);
        part.ok_or_else(|| {
            format!("has a node that names part {position}, which is absent or taken")
        })
    }

    fn device(&self, tag: &str) -> Result<Device, String> {
        let device = tag.parse().map(|stored| (self.place)(&stored));
        device.map_err(|error| format!("has a malformed device ({error})"))
    }
}
