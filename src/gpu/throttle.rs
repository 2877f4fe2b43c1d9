//! Asks NVML, which comes with the driver, whether power or heat is holding a GPU's clock down.
#![allow(unsafe_code)]

use std::{
    ffi::{c_char, c_int, c_void},
    mem::ManuallyDrop,
    ptr,
};

use cudarc::driver::sys;
use libloading::Library;

use super::Target;

/// The power cap, the hardware's slowdown, software's and hardware's thermal limits, and the power brake.
/// The other reasons, such as an idle GPU or clocks that the user fixed, do not spoil a timing.
const HARMFUL_REASONS: u64 = 0x4 | 0x8 | 0x20 | 0x40 | 0x80;

type Initialise = unsafe extern "C" fn() -> c_int;
type FindDevice = unsafe extern "C" fn(*const c_char, *mut *mut c_void) -> c_int;
type ReadReasons = unsafe extern "C" fn(*mut c_void, *mut u64) -> c_int;

pub struct Throttle {
    device: *mut c_void,
    read_reasons: ReadReasons,
}

impl Throttle {
    /// None where NVML is missing or cannot tell.
    pub fn of(target: Target) -> Option<Self> {
        let context = target.context().ok()?;
        // NVML numbers devices in its own way, and ignores CUDA_VISIBLE_DEVICES.
        let mut bus_id = [0 as c_char; 32];
        // SAFETY: the buffer is as long as is said.
        unsafe { sys::cuDeviceGetPCIBusId(bus_id.as_mut_ptr(), bus_id.len() as _, context.cu_device()) }
            .result()
            .ok()?;
        let name = if let Target::Gpu(_) = target { "libnvidia-ml.so.1" } else { "libcuda.so" };
        // SAFETY: the library is NVIDIA's or our stand-in, and is never unloaded. The types are those of nvml.h.
        let (initialise, find_device, read_reasons) = unsafe {
            let library = ManuallyDrop::new(Library::new(name).ok()?);
            (
                *library.get::<Initialise>("nvmlInit_v2").ok()?,
                *library.get::<FindDevice>("nvmlDeviceGetHandleByPciBusId_v2").ok()?,
                *library.get::<ReadReasons>("nvmlDeviceGetCurrentClocksThrottleReasons").ok()?,
            )
        };
        let mut device = ptr::null_mut();
        // SAFETY: NVML may be initialised any number of times, and the driver ended the id with a zero.
        let found = unsafe { initialise() == 0 && find_device(bus_id.as_ptr(), &mut device) == 0 };
        found.then_some(Self { device, read_reasons }).filter(|throttle| throttle.reasons().is_some())
    }

    pub fn is_active(&self) -> bool {
        self.reasons().is_some_and(|reasons| reasons & HARMFUL_REASONS != 0)
    }

    fn reasons(&self) -> Option<u64> {
        let mut reasons = 0;
        // SAFETY: the handle came from NVML, which is never shut down.
        (unsafe { (self.read_reasons)(self.device, &mut reasons) } == 0).then_some(reasons)
    }
}
