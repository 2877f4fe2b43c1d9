//! The command line. It parses and prints.

mod all;
mod cells;
mod check;
mod compare;
mod doctor;
mod eval;
mod eval_model;
mod grad_check;
mod inspect;
mod mlp;
mod models;
mod modules;
mod new_kernel;
mod options;
mod output;
mod paths;
mod profile;
mod report;
mod time;
mod timed;
mod tune;
mod versus;

use std::{ffi::OsString, process::ExitCode};

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::{Result, gpu, run::BuiltIn, torch};

/// Checks implementations of the LLTM cell, then times them.
#[derive(Parser)]
#[command(name = "lltm-bench", version, args_override_self = true, infer_long_args = true)]
#[command(after_help = "Exit codes: 0 done, 1 a check failed, 2 bad arguments or a bad file, 3 something is missing.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Check and time the naive tensor ops
    #[command(visible_alias = "naive")]
    Py(time::Args),
    /// Check and time the fused CPU kernels
    #[command(visible_alias = "fused")]
    Cpp(time::Args),
    /// Check and time the CUDA kernels
    Cuda(time::Args),
    /// Check and time every implementation side by side
    All(all::Args),
    /// Compare every implementation with f64 autograd, on a suite of cases unless a shape is given
    Check(check::Args),
    /// Compare an implementation's gradients with finite differences
    GradCheck(grad_check::Args),
    /// Run an implementation or a model on your tensors
    Eval(eval::Args),
    /// Time seven torchvision architectures, or your own TorchScript module
    Models(models::Args),
    /// Time a grid of multi-layer perceptrons
    Mlp(mlp::Args),
    /// Write an editable copy of the built-in CUDA kernels
    NewKernel(new_kernel::Args),
    /// Show each kernel's registers, shared memory, spills and occupancy
    Inspect(inspect::Args),
    /// Run any command on a virtual GPU, which executes and checks its kernels
    Emulate(lltm_emulate::Args),
    /// Count what kernels do, and estimate their time on a named card. It needs no GPU
    Profile(profile::Args),
    /// Search for the fastest settings that are right
    Tune(tune::Args),
    /// Say whether each record of one result file is faster or slower than in another
    Compare(compare::Args),
    /// Turn result files, tuning logs and profiles into one self-contained HTML page
    Report(report::Args),
    /// Say what was found on this machine, what is missing, and the remedy
    Doctor,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let matches = parse(std::env::args_os().collect()).unwrap_or_else(|error| error.exit());
    let command = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command;
    match paths::protect_inputs(&matches).and_then(|()| run(command)).map_err(gpu::blame_unseen_fault) {
        Ok(code) => code,
        Err(error) => {
            output::note(format!("error: {error}"));
            if gpu::compile::has_abandoned_compilation() {
                signal_hook::low_level::exit(error.exit_code().into());
            }
            ExitCode::from(error.exit_code())
        }
    }
}

/// As with argparse, flags may come before the command. A flag's value can look like a command, so each is tried.
fn parse(words: Vec<OsString>) -> Result<ArgMatches, clap::Error> {
    let grammar = Cli::command();
    let try_parse = |words| grammar.clone().try_get_matches_from(words);
    let may_be_late = words.get(1).is_some_and(|word| word.to_string_lossy().starts_with('-'));
    let mut first_error = None;
    for place in (2..words.len()).filter(|&place| may_be_late && grammar.find_subcommand(&words[place]).is_some()) {
        let mut moved = words.clone();
        moved[1..=place].rotate_right(1);
        match try_parse(moved) {
            Ok(matches) => return Ok(matches),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    first_error.map_or_else(|| try_parse(words), Err)
}

fn run(command: Command) -> Result<ExitCode> {
    // It changes the environment, which another program must get as it was.
    let runs_another = matches!(&command, Command::Profile(args) if args.has_command());
    if !runs_another && !matches!(command, Command::Emulate(_)) {
        torch::set_tf32(false)?;
    }
    let done = match command {
        Command::Emulate(args) => return Ok(lltm_emulate::run(args, gpu::known_tools())?),
        Command::Py(args) => time::run(BuiltIn::Py, args),
        Command::Cpp(args) => time::run(BuiltIn::Cpp, args),
        Command::Cuda(args) => time::run(BuiltIn::Cuda, args),
        Command::All(args) => all::run(args),
        Command::Check(args) => check::run(args),
        Command::GradCheck(args) => grad_check::run(args),
        Command::Eval(args) => eval::run(args),
        Command::Models(args) => models::run(args),
        Command::Mlp(args) => mlp::run(args),
        Command::NewKernel(args) => new_kernel::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Profile(args) => return profile::run(args),
        Command::Tune(args) => tune::run(args),
        Command::Compare(args) => compare::run(args),
        Command::Report(args) => report::run(args),
        Command::Doctor => doctor::run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "lltm-bench", &mut script);
            output::line(String::from_utf8_lossy(&script))
        }
    };
    done.map(|()| ExitCode::SUCCESS)
}
