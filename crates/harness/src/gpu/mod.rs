//! The driver, compilers, events, graphs and NVML: every cudarc call.

mod allowance;
mod capture;
pub mod compile;
mod driver;
pub mod emulator;
mod fault;
mod hold;
mod library;
mod limits;
mod module;
mod throttle;
mod timer;

pub use allowance::{SECONDS_PER_PRODUCT_ON_HARDWARE, announce_work, announced_work};
pub use compile::{known_tools, preload_nvrtc};
pub use cudarc::driver::LaunchConfig;
pub use driver::{Target, device, device_count, device_name, emulator, is_busy, is_emulated, why_no_gpu};
pub use fault::{Launches, blame_fault, blame_unseen_fault, known_fault, launches, synchronize, unfinished_kernels};
pub use library::{DRIVER_FUNCTIONS, bind_cudarc_to_driver, installed_driver};
pub use limits::Limits;
pub use lltm_emulate as virtual_gpu;
pub use module::{Cooperation, EmptyKernel, Function, Module};
pub use throttle::Throttle;
pub use timer::{Method, Timer};
