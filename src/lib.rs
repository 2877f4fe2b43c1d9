//! The LLTM recurrent cell for [`tch`], fused for the CPU and for CUDA.

mod bench;
mod cell;
mod check;
mod cli;
mod error;
mod files;
mod interrupt;
mod memory;
mod models;
mod report;
mod tensors;
mod timing;
mod tune;

pub use error::{Error, Result};

/// The insides of the `lltm-bench` program, for its own tests and benchmarks. Any release may change them.
#[doc(hidden)]
pub mod unstable {
    macro_rules! expose {
        ($($name:ident),*) => { $(pub mod $name { pub use crate::$name::*; })* };
    }
    expose!(bench, cell, check, cli, files, interrupt, memory, models, report, tensors, timing, tune);
}
