//! The driver, compilers, events, graphs and NVML: every cudarc call.

mod capture;
pub mod compile;
mod driver;
pub mod emulator;
mod flags;
mod hold;
mod library;
mod module;
mod throttle;
mod timer;

pub use cudarc::driver::LaunchConfig;
pub use driver::{Target, device, device_count, device_name, emulator, is_busy, why_no_gpu};
pub use library::{DRIVER_FUNCTIONS, bind_cudarc_to_driver, installed_driver};
pub use module::{Function, Image, Module};
pub use throttle::Throttle;
pub use timer::{Method, Timer};
