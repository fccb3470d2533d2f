//! Named tensors as a safetensors file. The format has no device tags, and is always row-major.

mod row_major;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::de::IntoDeserializer;
use serde::de::value::StrDeserializer;

use super::allocator::Allocation;
use super::tensor::Layout;
use super::{DType, Tensor};
use crate::error::AbortCheck;
use crate::limits::check_name;
use crate::sys::buffer::Buffer;
use crate::sys::stream::{Part, Stream};
use crate::{Error, Result};

/// The size of the field that gives the header's length, and the alignment of the data.
const WORD: usize = 8;
/// The largest header that safetensors readers accept.
const HEADER_BYTES: usize = 100_000_000;
const RESERVED_NAME: &str = "__metadata__";

/// The segments of a file: the header, then each tensor's own memory.
///
/// Only a tensor that is not row-major is copied. The order given does not affect the bytes.
pub(crate) fn encode(tensors: &[(String, Tensor)], abort: AbortCheck) -> Result<Vec<Part>> {
    let mut names = HashSet::new();
    let mut sorted = Vec::with_capacity(tensors.len());
    for (name, tensor) in tensors {
        check_name("a tensor's name", name)?;
        if name == RESERVED_NAME {
            return Err(refuse(name, "has a name that the format reserves"));
        }
        if !names.insert(name) {
            return Err(refuse(name, "appears twice"));
        }
        let dtype = file_dtype(tensor.dtype()).ok_or_else(|| {
            let dtype = tensor.dtype();
            refuse(name, &format!("is {dtype}, which only a state can hold"))
        })?;
        sorted.push((name, tensor, dtype));
    }
    // The widest first, so that each tensor is aligned in the file.
    sorted.sort_by_key(|(name, tensor, _)| (Reverse(tensor.dtype().bits()), *name));

    let mut infos = Vec::with_capacity(sorted.len());
    let mut segments = vec![Part::Memory(Bytes::new())];
    let mut end = 0_usize;
    for (name, tensor, dtype) in sorted {
        let data = match tensor.stream() {
            Some(stream) if tensor.order().is_sorted() => Some(Part::Streamed(stream.clone())),
            Some(_) => return Err(Error::internal("a streamed tensor is not row-major")),
            None => row_major::bytes(tensor, abort)?.map(Part::Memory),
        };
        let why = "is not row-major, and its elements are too narrow to rearrange";
        let data = data.ok_or_else(|| refuse(name, why))?;
        let start = end;
        end = (start.checked_add(data.len())).ok_or_else(|| refuse(name, "ends too far in"))?;
        let info = TensorInfo {
            dtype,
            shape: tensor.shape().to_vec(),
            data_offsets: (start, end),
        };
        infos.push((name.clone(), info));
        if end > start {
            segments.push(data);
        }
    }
    segments[0] = Part::Memory(header(infos, None)?);
    Ok(segments)
}

fn refuse(name: &str, why: &str) -> Error {
    Error::invalid(format!(
        "cannot make a safetensors file: the tensor {name:?} {why}"
    ))
}

/// The crate offers its dtypes by name only through serde.
fn file_dtype(dtype: DType) -> Option<Dtype> {
    let name: StrDeserializer<'_, serde::de::value::Error> = dtype.name().into_deserializer();
    serde::Deserialize::deserialize(name).ok()
}

/// The text that a header may have beside its tensors.
type Notes = Option<HashMap<String, String>>;

/// Where the tensors of other files go in a new one.
pub(crate) struct FileLayout {
    pub(crate) header: Bytes,
    /// From the start of the file, for each tensor in the order given.
    pub(crate) offsets: Vec<u64>,
    pub(crate) len: u64,
}

impl FileLayout {
    pub(crate) fn of<'a>(
        tensors: impl Iterator<Item = (&'a str, &'a TensorInfo)>,
        notes: Notes,
    ) -> Result<Self> {
        let mut sorted: Vec<_> = tensors.enumerate().collect();
        // The widest first, so that each tensor is aligned in the file.
        sorted.sort_by_key(|(_, (name, info))| (Reverse(info.dtype.bitsize()), *name));
        let (mut starts, mut infos, mut end) = (vec![0; sorted.len()], Vec::new(), 0);
        for (position, (name, info)) in sorted {
            let mut info = info.clone();
            starts[position] = end;
            end += info.data_offsets.1 - info.data_offsets.0;
            info.data_offsets = (starts[position], end);
            infos.push((name.to_owned(), info));
        }
        let header = header(infos, notes)?;
        let in_file = |offset| (header.len() + offset) as u64;
        Ok(Self {
            offsets: starts.into_iter().map(in_file).collect(),
            len: in_file(end),
            header,
        })
    }
}

/// The start of a file with these tensors, up to their data.
fn header(infos: Vec<(String, TensorInfo)>, notes: Notes) -> Result<Bytes> {
    let bug = |why: String| Error::internal(format!("cannot make a safetensors header: {why}"));
    let metadata = Metadata::new(notes, infos).map_err(|error| bug(error.to_string()))?;
    let mut header = vec![0; WORD];
    serde_json::to_writer(&mut header, &metadata).map_err(|error| bug(error.to_string()))?;
    header.resize(header.len().next_multiple_of(WORD), b' ');
    let len = header.len() - WORD;
    if len > HEADER_BYTES {
        return Err(Error::invalid(format!(
            "cannot make a safetensors file: its header has {len} bytes, above the format's limit \
             of {HEADER_BYTES}"
        )));
    }
    header[..WORD].copy_from_slice(&(len as u64).to_le_bytes());
    Ok(header.into())
}

/// The tensors of a file, sorted by name. Each owns a copy of its data.
pub(crate) fn decode(file: &[u8]) -> Result<Vec<(String, Tensor)>> {
    let read = |len: usize| Ok(file[..len.min(file.len())].to_vec());
    let header = Header::read(file.len(), read)?;
    let mut data = &file[header.bytes.len()..];
    let copy =
        |tensor: &Allocation| Buffer::copy_of(data.split_off(..tensor.len).unwrap_or_default());
    let buffers = header.tensors.iter().map(copy).collect::<Result<_>>()?;
    header.into_tensors(buffers)
}

fn malformed(why: &str) -> Error {
    Error::invalid(format!("not a valid safetensors file: {why}"))
}

/// A file's bytes up to its data, and what they say. `read` gives the first so many bytes. The
/// crate's own reader adds up claimed lengths without a check for overflow, so only its parser of
/// the header is used.
pub(crate) fn read_header(
    file_len: usize,
    read: impl Fn(usize) -> Result<Vec<u8>>,
) -> Result<(Vec<u8>, Metadata)> {
    let len = <[u8; WORD]>::try_from(read(WORD)?).map_err(|_| malformed("it is too short"))?;
    let len = (usize::try_from(u64::from_le_bytes(len)).ok())
        .filter(|&len| len <= HEADER_BYTES.min(file_len - WORD))
        .ok_or_else(|| malformed("the length of its header is wrong"))?;
    let bytes = read(WORD + len)?;
    let metadata = serde_json::from_slice::<Metadata>(&bytes[WORD..]);
    let metadata = metadata.map_err(|error| malformed(&error.to_string()))?;
    let (claimed, found) = (metadata.data_len(), file_len - bytes.len());
    if claimed != found {
        return Err(malformed(&format!(
            "it has {found} bytes of data, not {claimed}"
        )));
    }
    Ok((bytes, metadata))
}

/// The start of a file, up to its data.
pub(crate) struct Header {
    pub(crate) bytes: Vec<u8>,
    /// In the order of their data, which fills the rest of the file.
    pub(crate) tensors: Vec<Allocation>,
    names: Vec<String>,
}

impl Header {
    /// `read` gives the first so many bytes of the file.
    pub(crate) fn read(file_len: usize, read: impl Fn(usize) -> Result<Vec<u8>>) -> Result<Self> {
        let (bytes, metadata) = read_header(file_len, read)?;
        let found = file_len - bytes.len();
        let mut infos: Vec<_> = metadata.tensors().into_iter().collect();
        infos.sort_by_key(|(_, info)| info.data_offsets);
        let (mut names, mut tensors, mut end) = (Vec::new(), Vec::new(), 0);
        for (name, info) in infos {
            let (from, to) = info.data_offsets;
            if from != end || !(from..=found).contains(&to) {
                return Err(malformed(&format!("{name:?} lies outside the file")));
            }
            let layout = Layout::row_major(info.dtype.to_string().parse()?, info.shape.clone());
            let len = to - from;
            layout.check(len)?;
            let tensor = Some(layout);
            tensors.push(Allocation { len, tensor });
            names.push(name);
            end = to;
        }
        Ok(Self {
            bytes,
            tensors,
            names,
        })
    }

    /// The tensors, sorted by name, given the data of each in the file's order.
    pub(crate) fn into_tensors(self, data: Vec<Buffer>) -> Result<Vec<(String, Tensor)>> {
        let layouts = self.tensors.into_iter().filter_map(|wanted| wanted.tensor);
        let mut tensors = Vec::new();
        for ((name, layout), data) in self.names.into_iter().zip(layouts).zip(data) {
            tensors.push((name, Tensor::from_buffer(layout.dtype, layout.shape, data)?));
        }
        tensors.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(tensors)
    }
}
