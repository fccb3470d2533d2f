//! Streaming the tensors of a safetensors artifact to their places in another file.

use safetensors::tensor::{Metadata, TensorInfo};

use crate::state::tensor_file;
use crate::{Error, Result, Stored};

/// A tensor's bytes: where they lie in their artifact, and where they go.
#[derive(Clone, Copy)]
struct Move {
    from: u64,
    len: u64,
    to: u64,
}

pub(super) struct Input {
    stored: Stored,
    /// The header that the moves were made from, with its length in front.
    header: Vec<u8>,
    moves: Vec<Move>,
}

impl Input {
    /// `None` if it is no safetensors file. The header is checked later, when the whole is streamed.
    pub(super) fn open(stored: Stored) -> Result<Option<(Self, Metadata)>> {
        let peek = |len: usize| stored.peek(len as u64);
        let (header, metadata) = match tensor_file::read_header(stored.len() as usize, peek) {
            Err(Error::Invalid { .. }) => return Ok(None),
            other => other?,
        };
        let input = Self {
            stored,
            header,
            moves: Vec::new(),
        };
        Ok(Some((input, metadata)))
    }

    /// Notes that [`Input::copy`] is to write one of its tensors at the offset `to`.
    pub(super) fn send(&mut self, tensor: &TensorInfo, to: u64) {
        let (start, stop) = tensor.data_offsets;
        let (from, len) = ((self.header.len() + start) as u64, (stop - start) as u64);
        self.moves.push(Move { from, len, to });
    }

    /// Gives `write` the tensors a chunk at a time, and fails at the end if the artifact is damaged.
    pub(super) fn copy(mut self, mut write: impl FnMut(&[u8], u64) -> Result<()>) -> Result<()> {
        self.moves.sort_by_key(|m| m.from);
        let (mut position, mut moves) = (0, &self.moves[..]);
        self.stored.stream(&mut |chunk| {
            let header = self.header.get(position as usize..).unwrap_or_default();
            if header
                .iter()
                .zip(chunk)
                .any(|(planned, read)| planned != read)
            {
                return Err(Error::invalid(
                    "an artifact changed while it was exported; check the root with `stepkeep \
                     verify`, and export again",
                ));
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
