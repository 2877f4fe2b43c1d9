//! The only clock: warm up, synchronise, sample.

mod clock;
mod control;
mod sampler;

pub use clock::{Clock, Stopwatch, WallClock};
pub use control::Control;
pub use sampler::{Progress, Runs, Sampling, Workload, measure};
