//! The `lltm-emulate` program.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::Parser;
use lltm_emulate::{Args, KnownTools};

/// Run a command on a virtual GPU, which checks every kernel that it launches
#[derive(Parser)]
#[command(version)]
struct Program {
    #[command(flatten)]
    args: Args,
}

fn main() -> ExitCode {
    lltm_emulate::run(Program::parse().args, KnownTools::default()).unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "error: {error}");
        error.exit_code().into()
    })
}
