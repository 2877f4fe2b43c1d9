//! Searches for the fastest settings that are right.
//!
//! A [`Tuner`] draws candidates from each pass's [`Space`], has a worker process check and time them, and
//! writes each result to a [`Log`]. A [`Standing`] is what those results add up to, whoever measured them.

mod entry;
pub mod log;
mod module;
mod protocol;
mod runner;
mod search;
mod serve;
mod space;
mod standing;
mod strategy;
mod subject;
pub mod summary;
pub mod winners;

pub use entry::{Entry, Estimated, Event, Fault, Finalist, Key, Outcome, Pass, Resources, Tried};
pub use log::Log;
pub use module::TunableModule;
pub use search::{Options, Progress, Tuned, Tuner};
pub use serve::serve;
pub use space::{Request, Shard, Space};
pub use standing::{Standing, judge, standings};
pub use strategy::Strategy;
pub use subject::{Prepared, Subject, device_name};
