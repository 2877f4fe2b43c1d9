//! Runs a command on the virtual GPU, which this crate carries, and gathers what was found.

#[cfg(feature = "cli")]
mod cli;
mod environment;
mod error;
mod journal;
#[cfg(feature = "cli")]
mod summary;
mod toolkit;

#[cfg(feature = "cli")]
pub use cli::{Args, run};
pub use environment::{Settings, prepare};
pub use error::{Error, Result};
pub use journal::Journal;
pub use lltm_protocol::{
    Approximation, Card, Counters, Fault, FaultKind, KernelProfile, Launch, LineProfile, Options, Outcome, Profile,
    Sample, Severity, control, journal::Finding,
};
pub use toolkit::KnownTools;

/// The driver under the soname `libcuda.so`, for loading into this process. cudarc then finds it, and no driver
/// seems to be installed. Under `emulate` it is a second copy, which shares nothing with the preloaded one.
pub static IN_PROCESS_DRIVER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/in-process"));

/// Reads `sm_90` or `90`.
pub fn card(text: &str) -> Result<Card, String> {
    text.strip_prefix("sm_").unwrap_or(text).parse().ok().and_then(Card::of).ok_or_else(|| {
        format!("choose one of {}", Card::ALL.map(|card| format!("sm_{}", card.architecture)).join(", "))
    })
}
