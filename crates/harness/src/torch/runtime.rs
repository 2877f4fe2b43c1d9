//! libtorch's settings, threads and streams, each in one call.

use std::{
    ffi::{CStr, CString, c_void},
    path::{Path, PathBuf},
    ptr,
    sync::atomic::{AtomicBool, Ordering},
};

use procfs::process::{MMapPath, Process};

use super::{ffi, require};
use crate::{Error, Result};

static TF32_IS_CHOSEN: AtomicBool = AtomicBool::new(false);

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

/// The names of the arguments of a TorchScript file's `forward`.
pub fn forward_arguments(path: &Path) -> Result<Vec<String>> {
    let text = CString::new(path.as_os_str().as_encoded_bytes()).map_err(|cause| Error::file(path, cause))?;
    // SAFETY: the path ends with a zero.
    let names = unsafe { ffi::lltm_forward_arguments(text.as_ptr()) };
    require(!names.is_null())?;
    // SAFETY: the string is this thread's own, and lives until its next such call.
    Ok(unsafe { CStr::from_ptr(names) }.to_string_lossy().split_whitespace().map(String::from).collect())
}

/// Of the libtorch that is loaded, which need not be the one that was built against.
pub fn library_folder() -> Option<PathBuf> {
    Process::myself().ok()?.maps().ok()?.into_iter().find_map(|mapping| match mapping.pathname {
        MMapPath::Path(path) if path.ends_with("libtorch_cpu.so") => path.parent().map(Into::into),
        _ => None,
    })
}

/// Whether a GPU's f32 products and convolutions may round their operands to 10 bits.
pub fn allows_tf32() -> bool {
    // SAFETY: it reads libtorch's settings.
    unsafe { ffi::lltm_allows_tf32() }
}

/// For the whole process, whatever the environment says. It is for programs: the library leaves the choice to its user.
pub fn set_tf32(is_allowed: bool) -> Result<()> {
    TF32_IS_CHOSEN.store(is_allowed, Ordering::Relaxed);
    // SAFETY: it changes libtorch's settings.
    require(unsafe { ffi::lltm_set_tf32(is_allowed) })
}

/// Whether [`set_tf32`] has allowed it. No setting of libtorch's or the environment's loosens a tolerance.
pub fn tf32_is_chosen() -> bool {
    TF32_IS_CHOSEN.load(Ordering::Relaxed)
}

pub fn threads() -> usize {
    // SAFETY: it reads libtorch's settings.
    unsafe { ffi::lltm_threads() as usize }
}

/// libtorch's other threads are not woken for `work`. Once woken they spin, which takes a busy machine's cores.
pub fn on_one_thread<R>(work: impl FnOnce() -> R) -> R {
    struct Restore(i32);
    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: it sets a number of this thread's.
            unsafe { ffi::lltm_exchange_threads(self.0) };
        }
    }
    // SAFETY: as above.
    let _restore = Restore(unsafe { ffi::lltm_exchange_threads(1) });
    work()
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
