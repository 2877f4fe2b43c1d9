//! Results as plain data. Nothing here knows tch or cudarc.

mod record;
pub mod statistics;

pub use record::*;
