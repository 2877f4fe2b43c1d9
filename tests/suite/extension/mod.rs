//! The cell as a library, from Rust and from PyTorch.

mod layer;
mod pytorch;

use crate::support::{bench, expect};

#[test]
fn completions_cover_commands_and_flags() {
    for shell in ["bash", "zsh", "fish"] {
        expect(&mut bench(&format!("completions {shell}")), 0, &["lltm-bench", "grad-check", "batch-size"]);
    }
    expect(&mut bench("completions tcsh"), 2, &["tcsh", "bash"]);
}
