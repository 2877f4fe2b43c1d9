//! The only clock: warm up, synchronise, sample.

mod clock;
mod sampler;

pub use clock::{Clock, Stopwatch, WallClock};
pub use sampler::{Progress, Runs, Sampling, Workload, measure};
