//! `emulate`, with the programs that need libtorch.

mod command;
mod pytorch;

use crate::support::{bench, skip};

/// `emulate FLAGS --`, to which the command is added. None, and the test is skipped, with a CPU-only libtorch.
fn emulate(flags: &str) -> Option<assert_cmd::Command> {
    if !tch::utils::has_cudart() {
        skip("needs a libtorch with its CUDA half");
        return None;
    }
    Some(bench(&format!("emulate {flags} --")))
}
