//! The only clock: warm up, synchronise, sample.

mod ceiling;
mod clock;
mod control;
mod core_wait;
mod device;
mod empty;
mod pace;
mod sampler;

pub use ceiling::measure_ceiling;
pub use clock::{Clock, Stopwatch, WallClock};
pub use control::{Control, ProductControl};
pub use device::clock_of;
pub use empty::EmptyLaunch;
pub use sampler::{Halt, Progress, Runs, Sampling, Workload, can_time, measure, measure_with_core_wait};
