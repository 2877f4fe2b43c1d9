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
pub use cli::{Args, Emulation, Ended, run};
pub use environment::{Settings, assembler, prepare};
pub use error::{Error, Result};
pub use journal::Journal;
use lltm_estimate::Hardware;
pub use lltm_protocol::{
    Approximation, Card, Counters, Fault, FaultKind, KernelProfile, Launch, Limiter, LineProfile, Options, Outcome,
    Profile, Profiling, Sample, Severity, control, journal::Finding,
};
pub use toolkit::KnownTools;

/// The driver under the soname `libcuda.so`, for loading into this process. cudarc then finds it, and no driver
/// seems to be installed. Under `emulate` it is a second copy, which shares nothing with the preloaded one.
pub static IN_PROCESS_DRIVER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/in-process"));

/// Reads `sm_90` or `90`.
pub fn card(text: &str) -> Result<Card, String> {
    text.strip_prefix("sm_").unwrap_or(text).parse().ok().and_then(Card::of).ok_or_else(|| {
        let mut names = Card::ALL.map(|card| format!("sm_{}", card.architecture)).to_vec();
        names.dedup();
        format!("choose one of {}", names.join(", "))
    })
}

/// Reads the name of a card whose times can be estimated, such as `h100` or `RTX 3090`.
pub fn estimated_card(text: &str) -> Result<Card, String> {
    let name: String = text.chars().filter(char::is_ascii_alphanumeric).collect();
    let card = Card::named(&name.to_ascii_lowercase()).filter(|&card| Hardware::of(card).is_some());
    card.ok_or_else(|| format!("choose one of {}", Hardware::ALL.map(|hardware| hardware.name).join(", ")))
}
