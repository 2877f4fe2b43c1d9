//! The plain data that the virtual GPU and its users exchange: cards, launches, faults and profiles.

mod card;
pub mod control;
mod fault;
mod footprint;
pub mod journal;
mod launch;
mod profile;
mod tensor_map;
pub mod trace;

pub use card::Card;
pub use fault::{Fault, FaultKind, Severity};
pub use footprint::{Access, ByteSet, LINE_BYTES, Touched, line_masks};
pub use launch::{Approximation, Launch, Options, Outcome, Profiling, Sample};
pub use profile::{Counters, Estimate, KernelProfile, Limiter, LineProfile, Profile, Resources};
pub use tensor_map::{MOST_DIMENSIONS, TensorAxis, TensorElement, TensorMap};
