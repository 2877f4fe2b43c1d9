//! The safetensors format.

use std::{io, path::Path};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use tch::Kind;

use super::{Raw, Selection, Tensors, from_bytes};

const DTYPES: [(Dtype, Kind); 10] = [
    (Dtype::F64, Kind::Double),
    (Dtype::F32, Kind::Float),
    (Dtype::F16, Kind::Half),
    (Dtype::BF16, Kind::BFloat16),
    (Dtype::I64, Kind::Int64),
    (Dtype::I32, Kind::Int),
    (Dtype::I16, Kind::Int16),
    (Dtype::I8, Kind::Int8),
    (Dtype::U8, Kind::Uint8),
    (Dtype::BOOL, Kind::Bool),
];

pub fn read(path: &Path, wanted: impl Fn(&str) -> bool) -> Result<Selection, String> {
    let bytes = std::fs::read(path).map_err(|cause| cause.to_string())?;
    let file =
        SafeTensors::deserialize(&bytes).map_err(|cause| format!("cut off, or not a safetensors file ({cause})"))?;
    let mut tensors = Tensors::new();
    for (name, view) in file.iter().filter(|(name, _)| wanted(name)) {
        let Some(&(_, kind)) = DTYPES.iter().find(|(dtype, _)| *dtype == view.dtype()) else {
            return Err(format!("`{name}`: its dtype is {:?}; expected F32 or F64", view.dtype()));
        };
        let shape: Vec<u64> = view.shape().iter().map(|&size| size as u64).collect();
        let tensor = from_bytes(view.data(), &shape, kind).map_err(|cause| format!("`{name}`: {cause}"))?;
        tensors.insert(name.to_owned(), tensor);
    }
    let mut others: Vec<String> = file.names().into_iter().filter(|name| !wanted(name)).map(String::from).collect();
    others.sort();
    Ok(Selection { tensors, others })
}

pub fn write(mut file: impl io::Write, tensors: &[Raw]) -> io::Result<()> {
    let views = tensors.iter().map(|Raw { name, kind, shape, bytes }| {
        let dtype = DTYPES.iter().find(|(_, known)| known == kind);
        let (dtype, _) =
            dtype.ok_or_else(|| io::Error::other(format!("safetensors cannot hold `{name}`, a {kind:?}")))?;
        Ok((*name, TensorView::new(*dtype, shape.clone(), bytes).map_err(io::Error::other)?))
    });
    file.write_all(&safetensors::serialize(views.collect::<io::Result<Vec<_>>>()?, None).map_err(io::Error::other)?)
}
