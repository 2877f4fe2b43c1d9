//! Results as plain data: records, statistics, verdicts and pages. Nothing here knows tch or cudarc.

pub mod compare;
pub mod csv;
pub mod html;
pub mod json;
pub mod profile;
mod record;
mod results;
pub mod statistics;
pub mod summary;
pub mod table;
pub mod text;

use lltm_system::{Error, Result, files};
pub use record::*;
pub use results::*;
