//! Checks, times and tunes implementations of any op. The LLTM is one of its clients.
//!
//! Imports go one way: `runner → tune → worker → bench → check → op → tensors → timing → gpu → torch`.
//! Any release may change this crate.

#[cfg(feature = "runner")]
pub mod bench;
#[cfg(feature = "runner")]
pub mod check;
mod error;
pub mod expression;
pub mod gpu;
#[cfg(feature = "runner")]
pub mod host;
pub mod interrupt;
#[cfg(feature = "runner")]
pub mod memory;
pub mod op;
#[cfg(feature = "runner")]
pub mod runner;
#[cfg(feature = "runner")]
pub mod tensors;
#[cfg(feature = "runner")]
pub mod timing;
pub mod torch;
#[cfg(feature = "runner")]
pub mod tune;
#[cfg(feature = "runner")]
pub mod worker;

pub use error::{Error, Result};
#[cfg(feature = "runner")]
use lltm_results as report;
use lltm_system::files;

/// The path of a tool that the build had. A wheel holds no path of the machine that built it.
const fn remembered(path: Option<&str>) -> Option<&str> {
    if option_env!("LLTM_FOR_WHEEL").is_some() { None } else { path }
}
