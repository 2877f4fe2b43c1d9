//! Which driver this process uses, and its devices.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    collections::{BTreeMap, btree_map::Entry},
    ffi::CStr,
    sync::{Arc, Mutex, OnceLock, PoisonError},
};

use cudarc::driver::{
    CudaContext, CudaStream, DriverError, result,
    sys::{self, CUdevice, CUstream},
};
use tch::{Cuda, Device};

use super::{
    emulator::Emulator,
    library::{bind_cudarc_to_driver, installed_driver},
    virtual_gpu::Card,
};
use crate::{Error, Result, torch};

/// cudarc keeps the first driver that it finds, so a process has the real one or the emulator, never both.
static EMULATOR: OnceLock<Option<Result<Emulator>>> = OnceLock::new();

/// By the GPU's index. The emulator has none.
static CONTEXTS: Mutex<BTreeMap<Option<usize>, Arc<CudaContext>>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// Stands in for libtorch's current stream on the emulator.
    pub(super) static EMULATED_STREAM: Cell<CUstream> = const { Cell::new(std::ptr::null_mut()) };
}

/// Where CUDA kernels run.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Target {
    Gpu(usize),
    Emulator {
        /// Also look for races and reads of uninitialised memory, which is slower.
        checked: bool,
        /// CPU seconds for one launch, beside an allowance for its shape.
        time_limit: f64,
        /// Its limits apply.
        card: Card,
    },
}

impl Target {
    pub const DEFAULT_TIME_LIMIT: f64 = 5.0;
    pub const DEFAULT_CARD: Card = Card::H100;

    pub fn emulator(checked: bool) -> Self {
        Self::Emulator { checked, time_limit: Self::DEFAULT_TIME_LIMIT, card: Self::DEFAULT_CARD }
    }

    pub fn device(self) -> Device {
        if let Self::Gpu(index) = self { Device::Cuda(index) } else { Device::Cpu }
    }

    /// The device's primary context, which libtorch shares. It is kept for the life of the process, since making one
    /// takes a large part of a second.
    pub fn context(self) -> Result<Arc<CudaContext>> {
        let mut contexts = CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(match contexts.entry(self.gpu_index()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(unknown) => unknown.insert(CudaContext::new(self.load_driver()?)?).clone(),
        })
    }

    pub fn gpu_index(self) -> Option<usize> {
        if let Self::Gpu(index) = self { Some(index) } else { None }
    }

    /// Returns the device's ordinal in that driver.
    fn load_driver(self) -> Result<usize> {
        let Self::Gpu(index) = self else { return emulator().map(|_| 0) };
        if index >= device_count() {
            return Err(no_such_device(index));
        }
        if EMULATOR.get_or_init(|| None).is_some() {
            return Err(Error::Invalid("this process already runs the emulator, and cannot use a GPU too".into()));
        }
        bind_cudarc_to_driver().map(|()| index)
    }

    /// For questions about the device, which need no context.
    fn handle(self) -> Result<CUdevice> {
        let ordinal = self.load_driver()?;
        Ok(result::init().and_then(|()| result::device::get(ordinal as i32))?)
    }

    /// 90 for sm_90.
    pub fn architecture(self) -> Result<u32> {
        if let Self::Emulator { card, .. } = self {
            return Ok(card.architecture);
        }
        let (major, minor) = self.context()?.compute_capability()?;
        Ok((major * 10 + minor) as u32)
    }

    pub(super) fn bus_id(self) -> Result<String> {
        let handle = self.handle()?;
        let mut id = [0_u8; 32];
        // SAFETY: the buffer is longer than is said, so the text ends with a zero.
        unsafe { sys::cuDeviceGetPCIBusId(id.as_mut_ptr().cast(), id.len() as i32 - 1, handle) }.result()?;
        Ok(CStr::from_bytes_until_nul(&id).unwrap_or_default().to_string_lossy().into_owned())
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

pub(super) fn loaded_emulator() -> Option<&'static Emulator> {
    EMULATOR.get()?.as_ref()?.as_ref().ok()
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
    if index < device_count() { Ok(Device::Cuda(index)) } else { Err(no_such_device(index)) }
}

fn no_such_device(index: usize) -> Error {
    let count = device_count();
    let devices: Vec<String> =
        (0..count).map(|index| format!("{index} ({})", device_name(Device::Cuda(index)))).collect();
    let devices = if count == 0 { format!("none, as {}", why_no_gpu()) } else { devices.join(", ") };
    Error::Unavailable(format!("there is no GPU {index}. Devices: {devices}"))
}

/// What records call a device: `cpu`, or the GPU's name.
pub fn device_name(device: Device) -> String {
    let Device::Cuda(index) = device else { return "cpu".into() };
    // After a fault the driver may refuse every call, and records still need the name.
    static NAMES: Mutex<BTreeMap<usize, String>> = Mutex::new(BTreeMap::new());
    let names = || NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = names().get(&index) {
        return known.clone();
    }
    let found = Target::Gpu(index).handle().and_then(|handle| Ok(result::device::get_name(handle)?));
    found.map_or_else(|_| format!("GPU {index}"), |name| names().entry(index).or_insert(name).clone())
}

/// Whether this is the virtual GPU of `lltm-bench emulate`, whose times are not a GPU's.
pub fn is_emulated(device: Device) -> bool {
    device_name(device).contains("emulated")
}

/// The GPUs on which this crate has a context.
pub(super) fn open_devices() -> Vec<Device> {
    CONTEXTS.lock().unwrap_or_else(PoisonError::into_inner).keys().flatten().copied().map(Device::Cuda).collect()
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
    // SAFETY: the wrapper keeps the stream valid, and its context has just been made current.
    let query = || unsafe { sys::cuStreamQuery(stream.cu_stream()) };
    stream.context().bind_to_thread().is_ok() && query() == sys::CUresult::CUDA_ERROR_NOT_READY
}
