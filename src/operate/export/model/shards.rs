//! Writing a model's weights: one file for each of the base's, with the same keys.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::base::{Base, BaseTensor};
use super::matching::Matched;
use super::tracked::Tracked;
use crate::Result;
use crate::error::IoContext;
use crate::operate::export::destination::{Staged, temp_in};
use crate::operate::export::report::Export;
use crate::state::tensor_file::FileLayout;

pub(super) fn names(base: &Base) -> Vec<String> {
    let count = base.shards.len();
    let name = |number| format!("model-{number:05}-of-{count:05}.safetensors");
    (1..=count).map(name).collect()
}

/// Returns the files, and the text of their index.
pub(super) fn write(
    base: &Base,
    mut tracked: Tracked,
    matched: &Matched,
    out: &Path,
    report: &mut Export,
) -> Result<(Vec<Staged>, String)> {
    let saved = |key: &str| tracked.saved.get(matched.replaced.get(key)?);
    let (names, mut files) = (names(base), Vec::new());
    // Saved tensors get their places as if the files were one, which begin at these offsets.
    let (mut starts, mut end, mut total_size) = (Vec::new(), 0, 0);
    for (shard, name) in names.iter().enumerate() {
        let tensors = Vec::from_iter(base.tensors.iter().filter(|(_, t)| t.shard == shard));
        let infos =
            (tensors.iter()).map(|(key, t)| (&***key, saved(key).map_or(&t.info, |s| &s.info)));
        // transformers 4 refuses a file that does not name its framework.
        let format = HashMap::from([("format".into(), "pt".into())]);
        let layout = FileLayout::of(infos, Some(format))?;
        let (path, mut file) = (out.join(name), temp_in(out)?);
        file.write_all(&layout.header).at("write", &path)?;
        let from = &base.shards[shard];
        let source = File::open(from).at("open", from)?;
        for ((key, tensor), to) in tensors.into_iter().zip(layout.offsets) {
            match saved(key) {
                Some(saved) => tracked.inputs[saved.input].send(&saved.info, end + to),
                None => copy(&source, tensor, file.as_file(), to)
                    .at(&format!("copy {key} to"), &path)?,
            }
        }
        starts.push(end);
        end += layout.len;
        total_size += layout.len - layout.header.len() as u64;
        // Closed, since a model may have more shards than a process may have files.
        files.push((file.into_temp_path(), path));
    }
    let open = |(temp, _): &Staged| File::options().write(true).open(temp);
    for input in tracked.inputs {
        report.artifacts += 1;
        input.copy(|bytes, to| {
            let shard = starts.partition_point(|start| *start <= to) - 1;
            let write = |file: File| file.write_all_at(bytes, to - starts[shard]);
            open(&files[shard])
                .and_then(write)
                .at("write", &files[shard].1)
        })?;
    }
    for file in &files {
        open(file)
            .and_then(|file| file.sync_all())
            .at("sync", &file.1)?;
    }
    report.bytes = end;
    report.tensors_from_run = matched.replaced.len();
    report.tensors_from_base = base.tensors.len() - matched.replaced.len();
    let weight_map =
        BTreeMap::from_iter(base.tensors.iter().map(|(key, t)| (key, &names[t.shard])));
    let index =
        serde_json::json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
    Ok((files, format!("{index:#}\n")))
}

fn copy(mut source: &File, tensor: &BaseTensor, mut target: &File, to: u64) -> io::Result<()> {
    source.seek(SeekFrom::Start(tensor.start))?;
    target.seek(SeekFrom::Start(to))?;
    match io::copy(&mut source.take(tensor.len()), &mut target)? == tensor.len() {
        true => Ok(()),
        false => Err(io::Error::other("the base's file has become shorter")),
    }
}
