//! Merging safetensors artifacts into one file, a chunk at a time.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo};

use super::report::Export;
use crate::error::IoContext;
use crate::state::tensor_file;
use crate::{Artifacts, Error, Result, Stored};

/// A tensor's bytes: where they lie in their artifact, and where they go in the merged data.
#[derive(Clone, Copy)]
struct Move {
    from: u64,
    len: u64,
    to: u64,
}

struct Input {
    stored: Stored,
    /// The header that the moves were made from, with its length in front.
    header: Vec<u8>,
    moves: Vec<Move>,
}

pub(super) fn write(
    artifacts: &Artifacts,
    file: &File,
    path: &Path,
    report: &mut Export,
) -> Result<()> {
    let (mut inputs, mut tensors, mut keys) = (Vec::new(), Vec::new(), HashSet::new());
    for (name, stored) in artifacts.iter() {
        let Some((header, metadata)) = read_header(&stored)? else {
            report.skipped.push(name.into());
            continue;
        };
        for (key, info) in metadata.tensors() {
            let key = format!("{name}.{key}");
            if !keys.insert(key.clone()) {
                return Err(Error::invalid(format!(
                    "two tensors would both be named {key:?}"
                )));
            }
            tensors.push((key, info.clone(), inputs.len()));
        }
        inputs.push(Input {
            stored,
            header,
            moves: Vec::new(),
        });
    }
    if inputs.is_empty() {
        return Err(Error::invalid(
            "no artifact is a safetensors file; export to a folder instead",
        ));
    }

    // The widest first, so that every tensor is aligned.
    tensors.sort_by(|a, b| {
        (Reverse(a.1.dtype.bitsize()), &a.0).cmp(&(Reverse(b.1.dtype.bitsize()), &b.0))
    });
    let mut end = 0;
    let place = |(key, info, input): (String, TensorInfo, usize)| {
        let ((start, stop), input): (_, &mut Input) = (info.data_offsets, &mut inputs[input]);
        let (from, len) = ((input.header.len() + start) as u64, stop - start);
        input.moves.push(Move {
            from,
            len: len as u64,
            to: end as u64,
        });
        end += len;
        (
            key,
            TensorInfo {
                data_offsets: (end - len, end),
                ..info
            },
        )
    };
    let header = tensor_file::header(tensors.into_iter().map(place).collect())?;
    file.write_all_at(&header, 0).at("write", path)?;
    for input in inputs {
        report.artifacts += 1;
        input.copy(|bytes, to| {
            file.write_all_at(bytes, header.len() as u64 + to)
                .at("write", path)
        })?;
    }
    report.bytes = (header.len() + end) as u64;
    Ok(())
}

/// The header of a safetensors file. These bytes are checked later, when the whole is streamed.
fn read_header(stored: &Stored) -> Result<Option<(Vec<u8>, Metadata)>> {
    let Ok(length) = <[u8; 8]>::try_from(stored.peek(8)?) else {
        return Ok(None);
    };
    let length = u64::from_le_bytes(length);
    if length > (tensor_file::HEADER_BYTES as u64).min(stored.len() - 8) {
        return Ok(None);
    }
    let header = stored.peek(8 + length)?;
    let metadata = serde_json::from_slice::<Metadata>(&header[8..]).ok();
    let fits = |metadata: &Metadata| metadata.data_len() as u64 == stored.len() - 8 - length;
    Ok(metadata.filter(fits).map(|metadata| (header, metadata)))
}

impl Input {
    fn copy(mut self, mut write: impl FnMut(&[u8], u64) -> Result<()>) -> Result<()> {
        self.moves.sort_by_key(|m| m.from);
        let (mut position, mut moves) = (0, &self.moves[..]);
        self.stored.stream(&mut |chunk| {
            let header = self.header.get(position as usize..).unwrap_or_default();
            if header
                .iter()
                .zip(chunk)
                .any(|(planned, read)| planned != read)
            {
                return Err(Error::invalid("an artifact changed while it was exported"));
            }
            let end = position + chunk.len() as u64;
            for m in moves.iter().take_while(|m| m.from < end) {
                let (start, stop) = (m.from.max(position), (m.from + m.len).min(end));
                if start < stop {
                    write(
                        &chunk[(start - position) as usize..(stop - position) as usize],
                        m.to + start - m.from,
                    )?;
                }
            }
            moves = &moves[moves.iter().take_while(|m| m.from + m.len <= end).count()..];
            position = end;
            Ok(())
        })
    }
}
