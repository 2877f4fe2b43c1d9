//! A virtual GPU. It runs the PTX that nvcc made, a warp at a time, and checks and counts what that does.
//!
//! It knows neither the LLTM nor tch.

mod api;
mod card;
mod checks;
pub mod control;
mod counters;
mod execute;
mod fault;
mod kernel;
mod launch;
mod memory;
mod module;
mod profile;
mod ptx;
#[cfg(test)]
mod tests;

pub use card::Card;
pub use fault::{Fault, FaultKind};
pub use kernel::Kernel;
pub use launch::{Approximation, Launch, Options, Outcome};
pub use memory::{Allocation, Contents, Memory};
pub use module::Module;
pub use profile::{Counters, KernelProfile, LineProfile, Profile};
