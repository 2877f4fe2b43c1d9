//! `lltm-bench check`.

mod replay;

use std::path::{Path, PathBuf};

use super::{
    cells::{CellArgs, DtypeArgs, ShapeArgs},
    modules::ModuleArgs,
    output,
    paths::OutputPath,
};
use crate::{
    Error, Result,
    check::{Agreement, Passes},
    report::text::printable,
    run::{Check, Checked, DEFAULT_SHAPE},
    runner::{Event, Verdict, require_passed, stored::StoredAnswers},
    tensors,
};

#[derive(clap::ValueEnum, Debug, Clone, Copy, PartialEq)]
enum Direction {
    Forward,
    Backward,
}

#[derive(clap::Args)]
pub struct Args {
    /// The passes to compare [default: both]
    direction: Vec<Direction>,
    #[command(flatten)]
    shape: ShapeArgs,
    #[command(flatten)]
    dtype: DtypeArgs,
    /// Show each tensor's error and tolerance
    #[arg(short, long)]
    verbose: bool,
    /// Check on these tensors (.safetensors or .npz), and judge any outputs and gradients among them
    #[arg(long, value_name = "FILE", conflicts_with_all = ["batch_size", "features", "state_size", "steps"])]
    inputs: Option<PathBuf>,
    /// Where to save the first failing inputs [default: a new file in the cache directory]
    #[arg(long, value_name = "FILE")]
    save_failure: Option<OutputPath>,
    /// Also check the CUDA kernels with each other value that their parameters declare
    #[arg(long)]
    all_values: bool,
    /// Leave an implementation at its first failure, and do not look for others
    #[arg(long)]
    one_failure: bool,
    /// Leave out the shapes with over 2^31 elements, at which a 32-bit index wraps
    #[arg(long)]
    skip_huge: bool,
    #[command(flatten)]
    cells: CellArgs,
    #[command(flatten)]
    modules: ModuleArgs,
}

pub fn run(args: Args) -> Result<()> {
    args.save_failure.as_deref().map(tensors::check_writable).transpose()?;
    if args.cells.kernel.is_some() && args.cells.plan.as_deref() == Some("library") {
        return Err(Error::Invalid("--plan library is for the built-in kernels; a --kernel file has one plan".into()));
    }
    let check = Check {
        choice: args.cells.choice(),
        code: args.modules.code(),
        numbers: args.dtype.numbers(),
        shape: args.shape.given(DEFAULT_SHAPE),
        inputs: args.inputs.clone(),
        passes: args.passes(),
        requires_backward: args.direction.contains(&Direction::Backward),
        all_values: args.all_values,
        stops_at_first_failure: args.one_failure,
        skips_huge: args.skip_huge,
    };
    // Only the first failure goes where the user asked.
    let mut failure_path = args.save_failure.as_deref();
    let Checked { verdicts, stored, has_untried_values } =
        check.run(&mut |event| args.print(event, &mut failure_path))?;
    args.inputs.iter().try_for_each(|path| print_stored(path, &stored))?;
    verdicts.iter().filter(|verdict| !verdict.has_failed).try_for_each(print_pass)?;
    require_passed(&verdicts)?;
    if !stored.faults.is_empty() {
        return Err(Error::Failed("the answers in --inputs failed the check".into()));
    }
    if has_untried_values {
        let which = if args.cells.config.is_some() { "defaults and --config" } else { "defaults" };
        output::line(format!("  Only its parameters' {which} were tried. --all-values tries the rest."))?;
    }
    Ok(())
}

impl Args {
    fn passes(&self) -> Passes {
        match [Direction::Forward, Direction::Backward].map(|direction| self.direction.contains(&direction)) {
            [true, false] => Passes::Forward,
            [false, true] => Passes::Backward,
            _ => Passes::Both,
        }
    }

    fn print(&self, event: Event, failure_path: &mut Option<&Path>) -> Result<()> {
        match event {
            Event::Agreed { .. } if !self.verbose => Ok(()),
            Event::Agreed { name, label, agreement: Agreement { name: tensor, error, tolerance, .. } } => {
                output::line(format!("{name:<4} {label}: {tensor:<10} error {error:.1e}, tolerance {tolerance:.1e}"))
            }
            Event::NotJudged { name, label, reason } => {
                output::line(format!("{name}: not judged at {label}: {reason}"))
            }
            Event::Failed { name, label, fault, earlier: 0 } => {
                output::line(format!("{name}: FAILED at {label}: {}", fault.message))
            }
            Event::Failed { name, label, fault, earlier } => {
                if earlier == 1 {
                    output::line(format!("{name} has more failures, of which some may follow from others:"))?;
                }
                output::line(format!("- at {label}: {}", fault.message))
            }
            Event::Shrunk { smallest, settings } => {
                let path = failure_path.take();
                let replay = smallest.and_then(|case| self.save_replay(&case, settings, path));
                output::line(replay.unwrap_or_else(|cause| format!("  the failing inputs were not saved: {cause}")))
            }
        }
    }
}

fn print_pass(verdict: &Verdict) -> Result<()> {
    let Verdict { name, cases, largest_error, caveats, .. } = verdict;
    let plural = if *cases == 1 { "" } else { "s" };
    let place = if verdict.is_emulated { " on the emulator" } else { "" };
    let scope = if verdict.has_backward { "" } else { ", forward only" };
    let percent = 100.0 * largest_error;
    output::line(format!("{name}: Ok{scope} ({cases} case{plural}{place}, at most {percent:.1}% of the tolerance)"))?;
    if !verdict.has_backward {
        output::line("  It has no backward, so no gradient was checked.")?;
    }
    caveats.iter().try_for_each(|caveat| output::line(format!("  {caveat}")))
}

fn print_stored(path: &Path, StoredAnswers { right, faults, unjudged, ignored }: &StoredAnswers) -> Result<()> {
    let file = printable(&path.display().to_string());
    output::note_ignored(ignored);
    unjudged.iter().try_for_each(|reason| output::line(format!("{file}: {reason}")))?;
    faults.iter().try_for_each(|fault| output::line(format!("{file}: FAILED: {fault}")))?;
    if faults.is_empty() && !right.is_empty() {
        output::line(format!("{file}: Ok (its own {})", tensors::listed(right)))?;
    }
    Ok(())
}
