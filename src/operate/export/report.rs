//! What an export wrote.

use serde::Serialize;

/// What [`export`](super::export) wrote.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Export {
    /// The cursor of the generation.
    pub cursor: usize,
    /// How many steps' results it holds: more than its cursor while a fork has steps to replay.
    pub finished: usize,
    /// How many artifacts were written.
    pub artifacts: usize,
    /// Their size.
    pub bytes: u64,
    /// Each artifact whose name is no safe path, and the file that it got instead.
    pub renamed: Vec<(String, String)>,
    /// The artifacts that a merge left out, because they are not safetensors files.
    pub skipped: Vec<String>,
    /// The cursors of newer generations that were passed over, because they are damaged.
    pub damaged: Vec<usize>,
    /// The files in the folder that this export did not write, such as those of an earlier one.
    pub other_files: Vec<String>,
    /// With a base, how many of the model's tensors are from the root.
    pub tensors_from_run: usize,
    /// With a base, how many are from that.
    pub tensors_from_base: usize,
    /// The base's folders, and its weights in other formats, which were not copied.
    pub left_out: Vec<String>,
    /// Ways in which the exported model may differ from the run's, where the root cannot tell.
    pub caveats: Vec<String>,
}
