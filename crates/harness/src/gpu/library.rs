//! Opens NVIDIA's driver library, and makes cudarc use that one.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io::{self, Write},
    os::fd::IntoRawFd,
    path::PathBuf,
    sync::LazyLock,
};

use cudarc::driver::sys;
use libloading::Library;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::{Error, Result};

/// The name under which a driver is installed, and which libtorch opens.
const DRIVER_NAME: &str = "libcuda.so.1";

/// An empty library with the soname `libcuda.so`, which depends on [`DRIVER_NAME`].
const ALIAS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/driver-alias"));

/// Every driver function that this crate can reach. cudarc panics at the first call of one that is missing.
pub const DRIVER_FUNCTIONS: &[&str] = &[
    "cuCtxDestroy_v2",
    "cuCtxGetCurrent",
    "cuCtxSetCurrent",
    "cuCtxSynchronize",
    "cuDeviceGet",
    "cuDeviceGetAttribute",
    "cuDeviceGetName",
    "cuDeviceGetPCIBusId",
    "cuDevicePrimaryCtxRelease_v2",
    "cuDevicePrimaryCtxRetain",
    "cuEventCreate",
    "cuEventDestroy_v2",
    "cuEventElapsedTime",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuFuncGetAttribute",
    "cuFuncSetAttribute",
    "cuGraphDestroy",
    "cuGraphExecDestroy",
    "cuGraphInstantiateWithFlags",
    "cuGraphLaunch",
    "cuGraphUpload",
    "cuInit",
    "cuLaunchCooperativeKernel",
    "cuLaunchHostFunc",
    "cuLaunchKernel",
    "cuLaunchKernelEx",
    "cuMemsetD8Async",
    "cuModuleGetFunction",
    "cuModuleLoad",
    "cuModuleLoadData",
    "cuModuleUnload",
    "cuStreamBeginCapture_v2",
    "cuStreamCreate",
    "cuStreamDestroy_v2",
    "cuStreamEndCapture",
    "cuStreamQuery",
    "cuStreamSynchronize",
    "cuStreamWaitEvent",
];

/// The installed driver, if it has all of [`DRIVER_FUNCTIONS`]. It is never unloaded.
pub fn installed_driver() -> Result<&'static Library> {
    static DRIVER: LazyLock<Result<Library>> = LazyLock::new(|| {
        // SAFETY: NVIDIA's driver library is made to be loaded at any time.
        let driver = unsafe { Library::new(DRIVER_NAME) }
            .map_err(|_| Error::Unavailable("no NVIDIA driver is installed; install driver 580 or newer".into()))?;
        let Some(missing) = DRIVER_FUNCTIONS.iter().find(|name| address(&driver, name).is_none()) else {
            return Ok(driver);
        };
        std::mem::forget(driver);
        Err(Error::Unavailable(format!("{DRIVER_NAME} lacks {missing}; install NVIDIA driver 580 or newer")))
    });
    DRIVER.as_ref().map_err(Clone::clone)
}

/// To be called before any cudarc call.
///
/// cudarc asks for `libcuda.so` first. That name is for linking, and a toolkit's `stubs/` has a library of that name
/// whose every call fails. The loader prefers a loaded library's soname to its search path, so the alias answers, and
/// symbols are then found in its one dependency.
pub fn bind_cudarc_to_driver() -> Result<()> {
    static BOUND: LazyLock<Result<()>> = LazyLock::new(|| {
        let driver = installed_driver()?;
        if let Ok(path) = memory_file(ALIAS) {
            // SAFETY: the alias has no code. If it cannot be loaded, cudarc's own search may still be right.
            std::mem::forget(unsafe { Library::new(path) });
        }
        // SAFETY: cudarc's last candidate is the driver that has just been loaded, so it finds a library.
        if address(unsafe { sys::culib() }, "cuInit") == address(driver, "cuInit") {
            return Ok(());
        }
        let remedy = "take its folder off LD_LIBRARY_PATH and LD_PRELOAD";
        Err(Error::Unavailable(format!("a libcuda.so that is not the driver has been loaded; {remedy}")))
    });
    BOUND.clone()
}

fn address(library: &Library, function: &str) -> Option<usize> {
    // SAFETY: the function is not called.
    unsafe { library.get::<unsafe extern "C" fn()>(function) }.ok().map(|symbol| *symbol as usize)
}

/// A path to a library that stays in memory, so that no folder needs to be writable or executable.
pub(super) fn memory_file(bytes: &[u8]) -> Result<PathBuf> {
    let trouble = |cause| Error::Unavailable(format!("cannot unpack a library: {cause}"));
    let descriptor =
        memfd_create("lltm-bench", MemfdFlags::CLOEXEC).map_err(|cause| trouble(io::Error::from(cause)))?;
    let mut file = File::from(descriptor);
    file.write_all(bytes).map_err(trouble)?;
    // It stays open, since the loader would take a later file of the same path for this one.
    Ok(format!("/proc/self/fd/{}", file.into_raw_fd()).into())
}
