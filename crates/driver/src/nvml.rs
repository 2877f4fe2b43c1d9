//! The NVML calls that lltm-bench and libtorch make. Nothing slows this device, so the environment says what to
//! report: `LLTM_EMULATED_THROTTLE` is the mask of reasons, and `LLTM_EMULATED_CLOCK` the clock in percent.

use std::{
    ffi::c_char,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use super::{
    CUDA_VERSION,
    attributes::{self, CLOCK_MEGAHERTZ},
    context::installed_devices,
    pointers::{In, Out},
    status::Status,
};

enum Refusal {
    Uninitialised = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NotFound = 6,
}

impl From<Status> for Refusal {
    fn from(_: Status) -> Self {
        Self::InvalidArgument
    }
}

/// The device's index plus one, so that none is null.
#[repr(transparent)]
struct DeviceHandle(usize);

impl DeviceHandle {
    fn index(&self) -> Result<usize, Refusal> {
        self.0.checked_sub(1).filter(|&index| index < installed_devices()).ok_or(Refusal::InvalidArgument)
    }
}

static INITIALISED: AtomicBool = AtomicBool::new(false);

fn number_in(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u64::from_str_radix(digits, 16)).ok()
}

/// The bus, device and function. The domain before them may have four digits or eight.
fn without_domain(bus_id: &str) -> String {
    bus_id.split_once(':').map_or(bus_id, |(_, rest)| rest).to_uppercase()
}

fn reasons(device: &DeviceHandle, mask: &Out<u64>) -> Result<(), Refusal> {
    device.index()?;
    Ok(mask.set(number_in("LLTM_EMULATED_THROTTLE").unwrap_or(0))?)
}

macro_rules! export_nvml {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 {
            let body = || -> Result<(), Refusal> { $body };
            let result = if INITIALISED.load(Relaxed) { body() } else { Err(Refusal::Uninitialised) };
            result.err().map_or(0, |refusal| refusal as u32)
        }
    )*};
}

export! {
    fn nvmlInit | nvmlInit_v2 | nvmlInitWithFlags() {
        INITIALISED.store(true, Relaxed);
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: u32) -> *const c_char {
    if code == 0 { c"success" } else { c"the emulated NVML refused the call" }.as_ptr()
}

export_nvml! {
    fn nvmlShutdown() {
        Ok(())
    }

    fn nvmlSystemGetCudaDriverVersion_v2(version: Out<i32>) {
        Ok(version.set(CUDA_VERSION)?)
    }

    fn nvmlSystemGetDriverVersion(text: Out<c_char>, capacity: i32) {
        Ok(text.set_text("emulated", capacity)?)
    }

    fn nvmlDeviceGetCount_v2(count: Out<u32>) {
        Ok(count.set(installed_devices() as u32)?)
    }

    fn nvmlDeviceGetHandleByIndex_v2(index: u32, device: Out<DeviceHandle>) {
        let handle = DeviceHandle(index as usize + 1);
        handle.index()?;
        Ok(device.set(handle)?)
    }

    fn nvmlDeviceGetHandleByPciBusId_v2(bus_id: In<u8>, device: Out<DeviceHandle>) {
        let wanted = without_domain(bus_id.text()?);
        let index = (0..installed_devices()).find(|&index| without_domain(&attributes::bus_id(index)) == wanted);
        Ok(device.set(DeviceHandle(index.ok_or(Refusal::NotFound)? + 1))?)
    }

    fn nvmlDeviceGetName(device: DeviceHandle, text: Out<c_char>, capacity: i32) {
        device.index()?;
        Ok(text.set_text(&attributes::name(), capacity)?)
    }

    fn nvmlDeviceGetUUID(device: DeviceHandle, text: Out<c_char>, capacity: i32) {
        let digits = format!("{:032x}", u128::from_be_bytes(attributes::uuid(device.index()?)));
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]);
        Ok(text.set_text(&format!("GPU-{}", groups.join("-")), capacity)?)
    }

    fn nvmlDeviceGetComputeRunningProcesses(device: DeviceHandle, count: Out<u32>) {
        device.index()?;
        Ok(count.set(0)?)
    }

    fn nvmlDeviceGetClockInfo(device: DeviceHandle, _clock: u32, megahertz: Out<u32>) {
        device.index()?;
        let percent = number_in("LLTM_EMULATED_CLOCK").unwrap_or(100).min(100) as u32;
        Ok(megahertz.set(CLOCK_MEGAHERTZ * percent / 100)?)
    }

    fn nvmlDeviceGetMaxClockInfo(device: DeviceHandle, _clock: u32, megahertz: Out<u32>) {
        device.index()?;
        Ok(megahertz.set(CLOCK_MEGAHERTZ)?)
    }

    fn nvmlDeviceGetCurrentClocksThrottleReasons(device: DeviceHandle, mask: Out<u64>) {
        reasons(&device, &mask)
    }

    fn nvmlDeviceGetCurrentClocksEventReasons(device: DeviceHandle, mask: Out<u64>) {
        reasons(&device, &mask)
    }
}

macro_rules! sensors {
    ($($name:ident)*) => {
        export_nvml! {$(
            fn $name(device: DeviceHandle) {
                device.index().and(Err(Refusal::NotSupported))
            }
        )*}
    };
}

// A card may lack these sensors too, so programs expect the refusal.
sensors! {
    nvmlDeviceGetFanSpeed nvmlDeviceGetPowerManagementLimit nvmlDeviceGetPowerUsage nvmlDeviceGetSamples
    nvmlDeviceGetTemperature nvmlDeviceGetTemperatureThreshold nvmlDeviceGetUtilizationRates
}
