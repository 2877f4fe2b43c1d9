//! Runs the PTX that nvcc made, a warp at a time, and checks and counts what that does.

mod checks;
mod counters;
mod execute;
mod kernel;
mod lanes;
mod memory;
mod module;
#[cfg(test)]
mod tests;

pub use execute::abandon_launches;
pub use kernel::Kernel;
pub use lltm_protocol::{
    Approximation, Card, Counters, Fault, FaultKind, KernelProfile, Launch, Options, Outcome, Profiling,
};
use lltm_ptx as ptx;
pub use memory::{Allocation, Caller, Contents, Memory};
pub use module::Module;
