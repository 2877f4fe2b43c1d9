//! The safetensors format.

use std::{io, path::Path};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use tch::Kind;

use super::{Raw, Tensors, from_bytes};

pub fn read(path: &Path, wanted: impl Fn(&str) -> bool) -> Result<Tensors, String> {
    let bytes = std::fs::read(path).map_err(|cause| cause.to_string())?;
    let file =
        SafeTensors::deserialize(&bytes).map_err(|cause| format!("cut off, or not a safetensors file ({cause})"))?;
    let mut tensors = Tensors::new();
    for (name, view) in file.iter().filter(|(name, _)| wanted(name)) {
        let kind = match view.dtype() {
            Dtype::F16 => Kind::Half,
            Dtype::BF16 => Kind::BFloat16,
            Dtype::F32 => Kind::Float,
            Dtype::F64 => Kind::Double,
            Dtype::I32 => Kind::Int,
            Dtype::I64 => Kind::Int64,
            other => return Err(format!("`{name}`: its dtype is {other:?}; expected F32 or F64")),
        };
        let shape: Vec<u64> = view.shape().iter().map(|&size| size as u64).collect();
        let tensor = from_bytes(view.data(), &shape, kind).map_err(|cause| format!("`{name}`: {cause}"))?;
        tensors.insert(name.to_owned(), tensor);
    }
    Ok(tensors)
}

pub fn write(mut file: impl io::Write, tensors: &[Raw]) -> io::Result<()> {
    let views = tensors.iter().map(|tensor| {
        let dtype = if tensor.kind == Kind::Float { Dtype::F32 } else { Dtype::F64 };
        Ok((tensor.name, TensorView::new(dtype, tensor.shape.clone(), &tensor.bytes)?))
    });
    let bytes = views.collect::<Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, None));
    file.write_all(&bytes.map_err(io::Error::other)?)
}
