//! Whole runs: a check over many cases, and a check followed by a timing. Nothing here prints.

mod activity;
mod entrant;
mod examination;
mod observer;
pub mod processes;
mod provenance;
mod saver;
pub mod stored;
#[cfg(test)]
mod tests;
mod timing;
pub mod watchdog;

pub use entrant::Verdict;
pub use examination::{Event, Examination, Policy, require_passed};
pub use observer::{Observer, Steps};
pub use saver::{ResultFiles, Saver};
pub use timing::{Pacing, Purpose, RunCount, Timing, require_right};
