//! Named tensors in `.safetensors` and `.npz` files.

mod npz;
mod safetensors;

use std::{collections::BTreeMap, path::Path};

use tch::{Device, Kind, Tensor};

use crate::{Error, Result, files, memory, report::text::abridged};

pub type Tensors = BTreeMap<String, Tensor>;

const MOST_KEYS_NAMED: usize = 12;

#[derive(Default)]
pub struct Selection {
    pub tensors: Tensors,
    /// The file's other keys.
    pub others: Vec<String>,
}

impl Selection {
    /// For a message about a key that is missing.
    pub fn inventory(&self) -> String {
        format!("its keys are {}", listed(self.tensors.keys().chain(&self.others)))
    }
}

pub fn listed<'a>(keys: impl IntoIterator<Item = &'a String>) -> String {
    let keys: Vec<String> = keys.into_iter().map(|key| format!("`{}`", key.escape_debug())).collect();
    if keys.is_empty() { "none".into() } else { abridged(&keys, MOST_KEYS_NAMED) }
}

/// A tensor as a file holds it: little-endian, in row order.
struct Raw<'a> {
    name: &'a str,
    kind: Kind,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

enum Format {
    Npz,
    Safetensors,
}

fn format_of(path: &Path) -> Result<Format> {
    match path.extension().map(|extension| extension.to_string_lossy().to_lowercase()).as_deref() {
        Some("npz") => Ok(Format::Npz),
        Some("safetensors") => Ok(Format::Safetensors),
        Some("pt" | "pth" | "ckpt") => Err(Error::file(
            path,
            "a file from torch.save is a pickle, which only Python reads. Save a dict of tensors with \
             safetensors.torch.save_file(tensors, \"NAME.safetensors\")",
        )),
        Some("npy") => Err(Error::file(
            path,
            "a .npy file holds one array with no name. Save named ones with numpy.savez(\"NAME.npz\", input=input, ...)",
        )),
        _ => Err(Error::file(path, "expected a .safetensors or .npz file")),
    }
}

/// Reads the tensors whose names `wanted` accepts. The others may hold anything.
pub fn read(path: &Path, wanted: impl Fn(&str) -> bool) -> Result<Tensors> {
    select(path, wanted).map(|selection| selection.tensors)
}

/// As [`read`], with the names of the others.
pub fn select(path: &Path, wanted: impl Fn(&str) -> bool) -> Result<Selection> {
    let format = format_of(path)?;
    let found = std::fs::metadata(path).map_err(|cause| Error::file(path, cause))?;
    if !found.is_file() || found.len() == 0 {
        return Err(Error::file(path, if found.is_file() { "the file is empty" } else { "not a regular file" }));
    }
    memory::require(&path.display().to_string(), 2.0 * found.len() as f64, memory::available())?;
    match format {
        Format::Npz => npz::read(path, wanted),
        Format::Safetensors => safetensors::read(path, wanted),
    }
    .map_err(|cause| Error::file(path, cause))
}

/// Fails as [`write()`] would, before there is anything to write.
pub fn check_writable(path: &Path) -> Result<()> {
    format_of(path)?;
    Ok(files::check_writable(path)?)
}

pub fn write(path: &Path, tensors: &[(&str, &Tensor)]) -> Result<()> {
    let format = format_of(path)?;
    let raw = tensors.iter().map(|(name, tensor)| to_raw(name, tensor)).collect::<Result<Vec<_>>>()?;
    Ok(files::write_atomically(path, |file| match format {
        Format::Npz => npz::write(file, &raw),
        Format::Safetensors => safetensors::write(file, &raw),
    })?)
}

fn to_raw<'a>(name: &'a str, tensor: &Tensor) -> Result<Raw<'a>> {
    let kind = tensor.f_kind()?;
    let mut bytes = vec![0; tensor.numel() * kind.elt_size_in_bytes()];
    tensor.f_detach()?.f_to_device(Device::Cpu)?.f_contiguous()?.f_copy_data_u8(&mut bytes, tensor.numel())?;
    Ok(Raw { name, kind, shape: tensor.size().iter().map(|&size| size as usize).collect(), bytes })
}

/// tch trusts the shape it is given, so the length is checked here.
fn from_bytes(bytes: &[u8], shape: &[u64], kind: Kind) -> Result<Tensor, String> {
    let needed = byte_count(shape, kind);
    if needed != bytes.len() as f64 {
        return Err(format!("it is cut off or damaged: {} bytes, where shape {shape:?} takes {needed}", bytes.len()));
    }
    let shape: Vec<i64> = shape.iter().map(|&size| size as i64).collect();
    Tensor::f_from_data_size(bytes, &shape, kind).map_err(|cause| Error::from(cause).to_string())
}

fn byte_count(shape: &[u64], kind: Kind) -> f64 {
    shape.iter().map(|&size| size as f64).product::<f64>() * kind.elt_size_in_bytes() as f64
}
