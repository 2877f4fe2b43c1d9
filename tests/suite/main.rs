//! Every test, in one binary: it links once, and travels to a GPU host as one file.

// Its `#[test]` takes the place of the built-in one in every module.
#[macro_use]
extern crate lltm_test_attribute;

mod cell;
mod clocks;
mod commands;
mod emulate;
mod extension;
mod gpu;
mod harness;
mod kernels;
mod layout;
mod manual;
mod models;
mod modules;
mod results;
mod support;
mod tune;

fn main() -> std::process::ExitCode {
    harness::main()
}
