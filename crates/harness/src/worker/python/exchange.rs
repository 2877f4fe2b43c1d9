//! Tensors to and from the file that a Python worker shares.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use crate::{Error, Result, op::NamedTensors};

/// As PyTorch names them.
const KINDS: [(&str, Kind); 10] = [
    ("float64", Kind::Double),
    ("float32", Kind::Float),
    ("float16", Kind::Half),
    ("bfloat16", Kind::BFloat16),
    ("int64", Kind::Int64),
    ("int32", Kind::Int),
    ("int16", Kind::Int16),
    ("int8", Kind::Int8),
    ("uint8", Kind::Uint8),
    ("bool", Kind::Bool),
];

pub fn dtype_name(kind: Kind) -> Option<&'static str> {
    KINDS.iter().find(|(_, known)| *known == kind).map(|(name, _)| *name)
}

/// An allocation's bytes in the file, and how a tensor lies in that allocation.
#[derive(Serialize, Deserialize)]
pub struct Place {
    pub name: String,
    dtype: String,
    start: u64,
    bytes: usize,
    /// In elements.
    offset: usize,
    sizes: Vec<i64>,
    strides: Vec<i64>,
}

pub struct Exchange {
    file: File,
    pub path: PathBuf,
}

impl Exchange {
    pub fn create(folder: &Path) -> Result<Self> {
        let path = folder.join("tensors");
        Ok(Self { file: File::create_new(&path).map_err(|cause| Error::file(&path, cause))?, path })
    }

    fn trouble(&self, cause: io::Error) -> Error {
        Error::file(&self.path, format!("{cause}; set TMPDIR to a folder with room for the tensors"))
    }

    pub fn clear(&self) -> Result<()> {
        self.file.set_len(0).map_err(|cause| self.trouble(cause))
    }

    /// Each with the allocation of its name, where there is one, and otherwise as a dense copy.
    pub fn send(&self, tensors: &NamedTensors, allocations: Option<&NamedTensors>) -> Result<Vec<Place>> {
        let send = |(name, tensor): (&str, &Tensor)| {
            let (view, allocation) = match allocations.and_then(|all| all.get(name)) {
                Some(allocation) => (tensor.shallow_clone(), allocation.shallow_clone()),
                None => tensor.f_to_device(Device::Cpu)?.f_contiguous().map(|dense| (dense.shallow_clone(), dense))?,
            };
            let kind = view.kind();
            let element_bytes = view.kind().elt_size_in_bytes();
            let dtype = dtype_name(kind);
            let dtype = dtype.ok_or_else(|| Error::Invalid(format!("`{name}` is {kind:?}, which is not judged")))?;
            let mut bytes = vec![0; allocation.numel() * element_bytes];
            allocation.f_copy_data_u8(&mut bytes, allocation.numel())?;
            let start = self.file.metadata().map_err(|cause| self.trouble(cause))?.len();
            self.file.write_all_at(&bytes, start).map_err(|cause| self.trouble(cause))?;
            // An empty tensor's address is null.
            let offset = (view.data_ptr() as usize).saturating_sub(allocation.data_ptr() as usize) / element_bytes;
            let name = name.into();
            let dtype = dtype.into();
            let sizes = view.size();
            let strides = view.stride();
            Ok(Place { name, dtype, start, bytes: bytes.len(), offset, sizes, strides })
        };
        tensors.iter().map(send).collect()
    }

    /// A dense tensor that the worker has sent.
    pub fn receive(&self, place: &Place) -> Result<Tensor> {
        let kind = KINDS.iter().find(|(name, _)| *name == place.dtype).map_or(Kind::Uint8, |(_, kind)| *kind);
        self.read(place, &place.sizes, kind)
    }

    pub fn receive_all(&self, places: &[Place]) -> Result<NamedTensors> {
        places.iter().map(|place| Ok((place.name.as_str(), self.receive(place)?))).collect()
    }

    /// Makes an allocation that was sent hold what the worker's copy of it now does.
    pub fn update(&self, place: &Place, allocation: &Tensor) -> Result<()> {
        Ok(allocation.shallow_clone().f_copy_(&self.read(place, &allocation.size(), allocation.kind())?)?)
    }

    fn read(&self, place: &Place, sizes: &[i64], kind: Kind) -> Result<Tensor> {
        // tch trusts the sizes that it is given, so they decide how much is read.
        let mut bytes = vec![0; sizes.iter().product::<i64>() as usize * kind.elt_size_in_bytes()];
        self.file.read_exact_at(&mut bytes, place.start).map_err(|cause| self.trouble(cause))?;
        Ok(Tensor::f_from_data_size(&bytes, sizes, kind)?)
    }
}
