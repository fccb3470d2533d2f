//! Writing the quantized model as a standard GPTQ folder.

mod folder;

use std::io::Write;

use anyhow::{Context, Result};
use safetensors::SafeTensors;
use safetensors::tensor::{Metadata, TensorInfo};
use stepkeep::Artifacts;

pub use self::folder::Target;
use crate::maths::grid::Grid;
use crate::maths::pack;
use crate::model::Model;
use crate::model::config::layer_name;

/// Writes the folder, and returns the digest of `model.safetensors`.
pub fn write(
    target: &Target,
    model: &Model,
    grid: Grid,
    layers: &Artifacts,
) -> Result<blake3::Hash> {
    folder::write(target, model, grid, |file| {
        weights(file, model, grid, layers)
    })
}

/// Streams the file, with one packed layer in memory at a time. The `safetensors` crate's writer
/// cannot report a tensor that fails to load, so the crate makes only the header.
fn weights(
    file: &mut dyn Write,
    model: &Model,
    grid: Grid,
    layers: &Artifacts,
) -> Result<blake3::Hash> {
    let config = &model.config;
    let unquantized = config.unquantized(model.has_head());
    let packed = |layer| {
        let linears = config.linears(layer).into_iter();
        linears.flat_map(move |(name, shape)| pack::layout(&name, shape, grid))
    };

    let mut tensors = Vec::new();
    for (name, shape) in &unquantized {
        tensors.push((name.clone(), model.weight(name)?.dtype, shape.clone()));
    }
    tensors.extend((0..config.layers).flat_map(packed));
    let mut end = 0;
    let tensors = tensors.into_iter().map(|(name, dtype, shape)| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        let data_offsets = (start, end);
        (
            name,
            TensorInfo {
                dtype,
                shape,
                data_offsets,
            },
        )
    });
    // One key only: the crate writes several in a random order.
    let format = [("format".into(), "pt".into())].into();
    let mut header = serde_json::to_vec(&Metadata::new(Some(format), tensors.collect())?)?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut hasher = blake3::Hasher::new();
    let mut put = |bytes: &[u8]| {
        hasher.update(bytes);
        file.write_all(bytes)
    };
    put(&(header.len() as u64).to_le_bytes())?;
    put(&header)?;
    for (name, _) in &unquantized {
        for chunk in model.weight(name)?.chunks() {
            put(&chunk?)?;
        }
    }
    for layer in 0..config.layers {
        let bytes = layers.require(&layer_name(layer))?.read()?;
        let tensors = SafeTensors::deserialize(&bytes)?;
        for (name, dtype, shape) in packed(layer) {
            let tensor = tensors.tensor(&name).ok();
            let tensor = tensor.filter(|t| t.dtype() == dtype && t.shape() == shape);
            put(tensor
                .with_context(|| format!("the checkpoint has no {name} of shape {shape:?}"))?
                .data())?;
        }
    }
    Ok(hasher.finalize())
}
