//! Tensor metadata, allocation, threads and streams, each in one call.

use std::{
    ffi::{CStr, c_void},
    path::{Path, PathBuf},
    ptr,
};

use tch::{Device, Tensor};

use super::{ffi, last_error, lend, require, take};
use crate::{Error, Result};

/// A tensor's layout at one moment.
#[derive(Clone, Copy, Default)]
pub struct View {
    raw: ffi::LltmView,
    sizes: [usize; 4],
}

impl View {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        let mut raw = ffi::LltmView::default();
        // SAFETY: both pointers are valid for the call.
        require(unsafe { ffi::lltm_view(lend(tensor), &mut raw) })?;
        let [first, second, third] = raw.sizes.map(|size| size as usize);
        Ok(Self { raw, sizes: [first, second, third, 0] })
    }

    /// The view of a dense f32 or f64 tensor on the CPU or CUDA. For any other tensor, the error calls it `name`.
    pub fn of_usable(name: &str, tensor: &Tensor) -> Result<Self> {
        let view = Self::of(tensor)?;
        view.require_usable(name, tensor).map(|()| view)
    }

    /// The other methods mean something only once this has passed.
    pub fn require_usable(&self, name: &str, tensor: &Tensor) -> Result<()> {
        let fault = match self.raw {
            ffi::LltmView { defined: false, .. } => "is undefined; expected a tensor".into(),
            ffi::LltmView { element_bytes: 0, .. } => {
                format!(
                    "is {}; expected f32 or f64",
                    tensor.f_kind().map_or("exotic".into(), |kind| format!("{kind:?}"))
                )
            }
            ffi::LltmView { device: -2, .. } => "is on another kind of device; expected the CPU or CUDA".into(),
            ffi::LltmView { plain: false, .. } => "is sparse or a lazy view; expected a dense tensor".into(),
            _ => return Ok(()),
        };
        Err(Error::Invalid(format!("`{name}` {fault}")))
    }

    /// A tensor of higher rank than 3 shows as one of rank 4, which fits nothing.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes[..(self.raw.rank as usize).min(4)]
    }

    pub fn strides(&self) -> &[i64] {
        &self.raw.strides[..(self.raw.rank as usize).min(3)]
    }

    /// Null for an empty tensor.
    pub fn data<T>(&self) -> *mut T {
        self.raw.data.cast()
    }

    /// Bytes from the first element to the end of the last.
    pub fn extent(&self) -> usize {
        let axes = self.sizes().iter().zip(self.strides());
        let last = axes.map(|(size, &stride)| Some(size.checked_sub(1)? * stride as usize)).sum::<Option<usize>>();
        last.map_or(0, |last| (last + 1) * self.raw.element_bytes as usize)
    }

    pub fn element_bytes(&self) -> usize {
        self.raw.element_bytes as usize
    }

    pub fn device(&self) -> Device {
        usize::try_from(self.raw.device).map_or(Device::Cpu, Device::Cuda)
    }

    pub fn is_contiguous(&self) -> bool {
        self.raw.contiguous
    }

    /// Whether [`data`](Self::data) is the address of elements of this size on this device.
    #[inline]
    pub fn has_elements_of(&self, element_bytes: usize, device: Device) -> bool {
        self.raw.plain && self.element_bytes() == element_bytes && self.device() == device
    }

    /// Whether [`data`](Self::data) is the address of exactly `count` adjacent elements of this size on this device.
    #[inline]
    pub fn holds(&self, count: usize, element_bytes: usize, device: Device) -> bool {
        self.has_elements_of(element_bytes, device)
            && self.is_contiguous()
            && self.sizes().iter().product::<usize>() == count
    }

    pub fn requires_grad(&self) -> bool {
        self.raw.requires_grad
    }
}

/// Of f32 or f64, as `element_bytes` says.
pub fn empty(sizes: &[usize], element_bytes: usize, device: Device) -> Result<Tensor> {
    let device = if let Device::Cuda(index) = device { index as i32 } else { -1 };
    const { assert!(size_of::<usize>() == size_of::<i64>()) };
    // SAFETY: the sizes are read as i64, which is as wide, and the bridge hands the tensor over.
    let tensor = unsafe { take(ffi::lltm_empty(sizes.as_ptr().cast(), sizes.len() as _, element_bytes as _, device)) };
    tensor.ok_or_else(last_error)
}

/// libtorch's current `CUstream` on a GPU.
pub fn current_stream(device: usize) -> Result<*mut c_void> {
    let mut stream = ptr::null_mut();
    // SAFETY: the pointer is valid for the call.
    require(unsafe { ffi::lltm_current_stream(device as i32, &mut stream) })?;
    Ok(stream)
}

/// libtorch's name for one of its streams on a GPU.
#[derive(Debug, Clone, Copy)]
pub struct TorchStream {
    device: i32,
    id: i64,
}

impl TorchStream {
    /// One that is not ordered against the default stream, and so can be captured.
    pub fn pooled(device: usize) -> Result<Self> {
        let mut stream = Self { device: device as i32, id: 0 };
        // SAFETY: the pointer is valid for the call.
        require(unsafe { ffi::lltm_pooled_stream(stream.device, &mut stream.id) }).map(|()| stream)
    }

    /// Makes it this thread's current stream, and returns the one that was.
    pub fn make_current(mut self) -> Result<Self> {
        // SAFETY: the pointer is valid for the call, and the id came from libtorch.
        require(unsafe { ffi::lltm_exchange_stream(self.device, &mut self.id) }).map(|()| self)
    }
}

pub fn grad_is_enabled() -> bool {
    // SAFETY: it reads a thread-local flag.
    unsafe { ffi::lltm_grad_is_enabled() }
}

pub fn libtorch_version() -> String {
    // SAFETY: it returns a string literal.
    unsafe { CStr::from_ptr(ffi::lltm_libtorch_version()) }.to_string_lossy().into_owned()
}

/// Of the libtorch that is loaded, which need not be the one that was built against.
pub fn library_folder() -> Option<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let line = maps.lines().find(|line| line.ends_with("/libtorch_cpu.so"))?;
    Some(Path::new(&line[line.find('/')?..]).parent()?.into())
}

/// Whether a GPU's f32 products and convolutions may round their operands to 10 bits.
pub fn allows_tf32() -> bool {
    // SAFETY: it reads libtorch's settings.
    unsafe { ffi::lltm_allows_tf32() }
}

/// For the whole process, whatever the environment says. It is for programs: the library leaves the choice to its user.
pub fn forbid_tf32() -> Result<()> {
    // SAFETY: it changes libtorch's settings.
    require(unsafe { ffi::lltm_forbid_tf32() })
}

pub fn threads() -> usize {
    // SAFETY: it reads libtorch's settings.
    unsafe { ffi::lltm_threads() as usize }
}

/// Calls `work` with each number below `parts`, on libtorch's threads, and waits for all of them.
pub fn parallel<F: Fn(usize) + Sync>(parts: usize, work: F) {
    /// # Safety
    /// `work` points to a live `F`.
    unsafe extern "C" fn call<F: Fn(usize)>(work: *const c_void, part: i32) {
        // SAFETY: `parallel` passes its own closure, which outlives the region.
        unsafe { (*work.cast::<F>())(part as usize) }
    }
    if parts == 1 {
        return work(0);
    }
    // SAFETY: the closure is `Sync`, and the bridge returns only when every call has.
    unsafe { ffi::lltm_parallel(parts as i32, Some(call::<F>), (&raw const work).cast()) }
}
