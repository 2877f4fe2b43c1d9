//! Whole runs: a check over many cases, and a check followed by a timing. Nothing here prints.

mod activity;
mod any_op;
mod entrant;
mod examination;
mod observer;
pub mod processes;
mod provenance;
mod report;
mod saver;
pub mod stored;
#[cfg(test)]
mod tests;
mod timing;
mod verdict;
pub mod watchdog;

pub use any_op::AnyOpSuite;
pub use entrant::Exception;
pub use examination::{Event, Examination, Policy};
pub use observer::{Observer, Steps};
pub use report::check_report;
pub use saver::{ResultFiles, Saver};
pub use timing::{Pacing, Purpose, RunCount, Timing, require_right};
pub use verdict::{CaseReport, Failure, Outcome, Verdict, require_passed};
