//! Which driver this process uses, and its devices.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    sync::{Arc, OnceLock},
};

use cudarc::driver::{CudaContext, CudaStream, DriverError, sys::CUstream};
use tch::{Cuda, Device};

use super::{
    emulator::Emulator,
    library::{bind_cudarc_to_driver, installed_driver},
};
use crate::{Error, Result, torch};

/// cudarc keeps the first driver that it finds, so a process has the real one or the emulator, never both.
static EMULATOR: OnceLock<Option<Result<Emulator>>> = OnceLock::new();

thread_local! {
    /// Stands in for libtorch's current stream on the emulator.
    pub(super) static EMULATED_STREAM: Cell<CUstream> = const { Cell::new(std::ptr::null_mut()) };
}

/// Where CUDA kernels run.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Target {
    Gpu(usize),
    Emulator {
        /// Judge every memory access. It is several times slower.
        checked: bool,
        /// CPU seconds for one launch, beside an allowance for its shape.
        time_limit: f64,
    },
}

impl Target {
    pub const DEFAULT_TIME_LIMIT: f64 = 5.0;

    pub fn emulator(checked: bool) -> Self {
        Self::Emulator { checked, time_limit: Self::DEFAULT_TIME_LIMIT }
    }

    pub fn device(self) -> Device {
        if let Self::Gpu(index) = self { Device::Cuda(index) } else { Device::Cpu }
    }

    /// The device's primary context, which libtorch shares.
    pub fn context(self) -> Result<Arc<CudaContext>> {
        let Self::Gpu(index) = self else {
            emulator()?;
            return Ok(CudaContext::new(0)?);
        };
        device(index)?;
        if EMULATOR.get_or_init(|| None).is_some() {
            return Err(Error::Invalid("this process already runs the emulator, and cannot use a GPU too".into()));
        }
        bind_cudarc_to_driver()?;
        Ok(CudaContext::new(index)?)
    }

    /// 90 for sm_90.
    pub fn architecture(self) -> Result<u32> {
        let (major, minor) = self.context()?.compute_capability()?;
        Ok((major * 10 + minor) as u32)
    }

    /// libtorch's current stream, so that launches are ordered with its own work.
    pub fn stream(self, context: &Arc<CudaContext>) -> Result<Arc<CudaStream>> {
        let stream =
            if let Self::Gpu(index) = self { torch::current_stream(index)?.cast() } else { EMULATED_STREAM.get() };
        // SAFETY: libtorch's streams belong to the primary context, and it never destroys them. The emulator's
        // is null, or is kept alive by the capture that made it current.
        Ok(unsafe { context.wrap_borrowed_stream(stream) })
    }
}

pub fn emulator() -> Result<&'static Emulator> {
    match EMULATOR.get_or_init(|| Some(Emulator::load())) {
        Some(loaded) => loaded.as_ref().map_err(Clone::clone),
        None => Err(Error::Invalid("this process already uses a GPU, and cannot run the emulator too".into())),
    }
}

pub fn device_count() -> usize {
    if installed_driver().is_ok() { Cuda::device_count() as usize } else { 0 }
}

/// Why there is no GPU to use, with the remedy.
pub fn why_no_gpu() -> String {
    if let Err(cause) = installed_driver() {
        cause.to_string()
    } else if !tch::utils::has_cudart() {
        "this libtorch has no CUDA half; rebuild against a CUDA build of it".into()
    } else {
        "libtorch sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES (CUDA 13 needs driver 580 or newer)".into()
    }
}

/// The device, or an error that lists those there are.
pub fn device(index: usize) -> Result<Device> {
    let count = device_count();
    if index < count {
        return Ok(Device::Cuda(index));
    }
    let devices: Vec<String> =
        (0..count).map(|index| format!("{index} ({})", device_name(Device::Cuda(index)))).collect();
    let devices = if count == 0 { format!("none, as {}", why_no_gpu()) } else { devices.join(", ") };
    Err(Error::Unavailable(format!("there is no GPU {index}. Devices: {devices}")))
}

/// What records call a device: `cpu`, or the GPU's name.
pub fn device_name(device: Device) -> String {
    let Device::Cuda(index) = device else { return "cpu".into() };
    Target::Gpu(index).context().and_then(|context| Ok(context.name()?)).unwrap_or_else(|_| format!("GPU {index}"))
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        use cudarc::driver::sys::CUresult::*;
        let text = format!("the CUDA driver answered {:?}", error.0);
        match error.0 {
            CUDA_ERROR_OUT_OF_MEMORY => Self::Invalid(text),
            CUDA_ERROR_NO_DEVICE | CUDA_ERROR_NO_BINARY_FOR_GPU | CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
                Self::Unavailable(format!("{text}; update the driver, or rebuild with an nvcc that knows this GPU"))
            }
            _ => Self::Failed(text),
        }
    }
}

/// Whether work on the stream is unfinished. It does not wait.
pub fn is_busy(stream: &CudaStream) -> bool {
    use cudarc::driver::sys;
    // SAFETY: the wrapper keeps the stream valid, and its context has just been made current.
    let query = || unsafe { sys::cuStreamQuery(stream.cu_stream()) };
    stream.context().bind_to_thread().is_ok() && query() == sys::CUresult::CUDA_ERROR_NOT_READY
}
