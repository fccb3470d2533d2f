//! Where a model comes from.

use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::{Model, builtin, folder, hub};

/// Opens a folder or a Hugging Face name, or else the built-in model.
pub fn open(name: Option<&Path>) -> Result<Model> {
    let Some(name) = name else {
        return builtin::model();
    };
    if name.is_dir() {
        return folder::open(name);
    }
    let shown = name.display();
    ensure!(
        !name.exists(),
        "--model {shown} is a file; give the folder that holds config.json"
    );
    match name.to_str().filter(|name| hub::is_name(name)) {
        Some(name) => folder::open(&hub::download(name)?),
        None => {
            bail!("--model {shown} is neither a folder nor a Hugging Face name (owner/model)")
        }
    }
}
