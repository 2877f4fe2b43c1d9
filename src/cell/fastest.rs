//! The implementation that the library's users get.

use std::{
    collections::BTreeMap,
    sync::{LazyLock, Mutex, PoisonError},
};

use tch::Device;

use super::{Cell, Settings, cuda::Source};
use crate::{Error, Result, gpu::Target};

static ON_CPU: LazyLock<Result<Cell>> = LazyLock::new(|| Cell::fused(Device::Cpu, &Settings::default()));
static ON_GPUS: Mutex<BTreeMap<usize, &'static Cell>> = Mutex::new(BTreeMap::new());

impl Cell {
    /// The SIMD kernels on the CPU, and the built-in CUDA kernels on a GPU. Each is loaded once for the process.
    pub fn fastest(device: Device) -> Result<&'static Self> {
        match device {
            Device::Cpu => ON_CPU.as_ref().map_err(Clone::clone),
            Device::Cuda(index) => on_gpu(index),
            other => Err(Error::Invalid(format!("the cell cannot run on {other:?}; expected the CPU or CUDA"))),
        }
    }
}

fn on_gpu(index: usize) -> Result<&'static Cell> {
    let mut loaded = ON_GPUS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(cell) = loaded.get(&index) {
        return Ok(cell);
    }
    let cell = Box::leak(Box::new(Cell::cuda(Target::Gpu(index), &Source::built_in(), &Settings::default())?));
    loaded.insert(index, cell);
    Ok(cell)
}
