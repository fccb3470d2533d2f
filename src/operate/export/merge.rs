//! Merging safetensors artifacts into one file.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::input::Input;
use super::report::Export;
use crate::error::IoContext;
use crate::state::tensor_file;
use crate::{Artifacts, Error, Result};

pub(super) fn write(
    artifacts: &Artifacts,
    file: &File,
    path: &Path,
    report: &mut Export,
) -> Result<()> {
    let (mut inputs, mut tensors, mut keys) = (Vec::new(), Vec::new(), HashSet::new());
    for (name, stored) in artifacts.iter() {
        let Some((input, metadata)) = Input::open(stored)? else {
            report.skipped.push(name.into());
            continue;
        };
        for (key, info) in metadata.tensors() {
            let key = format!("{name}.{key}");
            if !keys.insert(key.clone()) {
                return Err(Error::invalid(format!(
                    "two tensors would both be named {key:?}; export to a folder instead, \
                     without --safetensors"
                )));
            }
            tensors.push((key, info.clone(), inputs.len()));
        }
        inputs.push(input);
    }
    if inputs.is_empty() {
        return Err(Error::invalid(
            "no artifact is a safetensors file; export to a folder instead",
        ));
    }

    let named = tensors.iter().map(|(key, info, _)| (&**key, info));
    let layout = tensor_file::FileLayout::of(named, None)?;
    for ((_, info, input), to) in tensors.iter().zip(layout.offsets) {
        inputs[*input].send(info, to);
    }
    file.write_all_at(&layout.header, 0).at("write", path)?;
    for input in inputs {
        report.artifacts += 1;
        input.copy(|bytes, to| file.write_all_at(bytes, to).at("write", path))?;
    }
    report.bytes = layout.len;
    Ok(())
}
