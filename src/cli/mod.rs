//! The command line. Only this module prints.

mod compare;
mod eval_model;
mod mlp;
mod models;
mod options;
mod output;
mod report;
mod save;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::Result;

/// Checks implementations of the LLTM cell, then times them.
#[derive(Parser)]
#[command(name = "lltm-bench", version, args_override_self = true, infer_long_args = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Time seven torchvision architectures, or your own TorchScript module
    Models(models::Args),
    /// Time a grid of multi-layer perceptrons
    Mlp(mlp::Args),
    /// Say whether each record of one result file is faster or slower than in another
    Compare(compare::Args),
    /// Turn result files into one self-contained HTML page
    Report(report::Args),
}

pub fn main() -> ExitCode {
    match run(Cli::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format!("error: {error}"));
            ExitCode::from(error.exit_code())
        }
    }
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Models(args) => models::run(args),
        Command::Mlp(args) => mlp::run(args),
        Command::Compare(args) => compare::run(args),
        Command::Report(args) => report::run(args),
    }
}
