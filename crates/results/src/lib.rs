//! Results as plain data: records, statistics, verdicts and pages. Nothing here knows tch or cudarc.

pub mod profile;
pub mod table;
pub mod text;

use lltm_system::{Error, Result, files};

#[cfg(feature = "timings")]
pub mod compare;
#[cfg(feature = "timings")]
pub mod csv;
#[cfg(feature = "timings")]
pub mod html;
#[cfg(feature = "timings")]
pub mod json;
#[cfg(feature = "timings")]
mod record;
#[cfg(feature = "timings")]
mod results;
#[cfg(feature = "timings")]
pub mod statistics;
#[cfg(feature = "timings")]
pub mod summary;

#[cfg(feature = "timings")]
pub use {record::*, results::*};
