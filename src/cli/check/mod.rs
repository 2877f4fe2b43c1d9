//! `lltm-bench check`.

mod replay;

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use super::{
    cells::{CellArgs, DtypeArgs, ShapeArgs},
    modules::ModuleArgs,
    output,
    paths::OutputPath,
};
use crate::{
    Error, Result,
    check::{Agreement, Passes},
    files,
    report::text::printable,
    run::{Check, Checked, DEFAULT_SHAPE, UserCode},
    runner::{Event, Verdict, check_report, require_passed, stored::StoredAnswers},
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
    /// Judge forward alone: in eval mode, with gradients off, and with weights that are fixed before a module is built
    #[arg(long)]
    inference: bool,
    /// The module is meant for the reference's sizes alone: try no ragged ones, and do not shrink them
    #[arg(long, requires = "reference")]
    fixed_shape: bool,
    /// Save each verdict, case and finding as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<OutputPath>,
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
    if args.inference && args.direction.contains(&Direction::Backward) {
        return Err(Error::Invalid("--inference has no backward to check".into()));
    }
    let may_shrink = !args.fixed_shape && args.inputs.is_none();
    let check = Check {
        choice: args.cells.choice(),
        code: UserCode { is_inference: args.inference, may_shrink, ..args.modules.code() },
        numbers: args.dtype.numbers(),
        shape: args.shape.given(DEFAULT_SHAPE),
        inputs: args.inputs.clone(),
        passes: args.passes(),
        requires_backward: args.direction.contains(&Direction::Backward),
        all_values: args.all_values,
        stops_at_first_failure: args.one_failure,
        skips_huge: args.skip_huge,
        has_fixed_shape: args.fixed_shape,
    };
    // Only the first failure goes where the user asked.
    let mut failure_path = args.save_failure.as_deref();
    let checked = check.run(&mut |event| args.print(event, &mut failure_path));
    let outcome = checked.as_ref().map_err(Clone::clone).and_then(|checked| args.conclude(checked));
    // It is written after an error too, so that no earlier run's verdict is left there.
    let saved = args.json.as_deref().map_or(Ok(()), |path| {
        let verdicts = checked.as_ref().map_or(&[][..], |checked| &checked.verdicts);
        let report = check_report(verdicts, outcome.as_ref().err());
        files::write_atomically(path, |file| writeln!(file, "{report:#}"))
    });
    outcome.and(saved.map_err(Into::into))
}

impl Args {
    fn conclude(&self, Checked { verdicts, stored, has_untried_values }: &Checked) -> Result<()> {
        self.inputs.iter().try_for_each(|path| print_stored(path, stored))?;
        verdicts.iter().try_for_each(|verdict| self.print_verdict(verdict))?;
        if !stored.faults.is_empty() && !verdicts.iter().any(Verdict::has_failed) {
            return Err(Error::Failed("the answers in --inputs failed the check".into()));
        }
        require_passed(verdicts)?;
        if *has_untried_values {
            let which = if self.cells.config.is_some() { "defaults and --config" } else { "defaults" };
            output::line(format!("  Only its parameters' {which} were tried. --all-values tries the rest."))?;
        }
        Ok(())
    }

    /// Failures have been printed as they were found.
    fn print_verdict(&self, verdict: &Verdict) -> Result<()> {
        let Verdict { name, largest_error, caveats, kernels, .. } = verdict;
        if verdict.has_failed() {
            return Ok(());
        }
        let cases = verdict.cases_passed();
        let plural = if cases == 1 { "" } else { "s" };
        let place = match kernels.as_deref() {
            Some([]) => " in PyTorch's operations alone",
            _ if verdict.is_emulated => " on the emulator",
            _ => "",
        };
        let scope = match verdict.has_backward {
            _ if self.inference => " for inference",
            true => "",
            false => ", forward only",
        };
        let percent = 100.0 * largest_error;
        output::line(match &verdict.why_not_judged {
            Some(reason) => format!("{name}: not judged: {reason}"),
            None => format!("{name}: Ok{scope} ({cases} case{plural}{place}, at most {percent:.1}% of the tolerance)"),
        })?;
        if !verdict.has_backward && !self.inference {
            output::line("  It has no backward, so no gradient was checked.")?;
        }
        match kernels.as_deref() {
            None => {}
            Some([]) => output::line("  Kernels of its own that ran: none.")?,
            Some(names) => output::line(format!("  Kernels of its own that ran: {}.", printable(&names.join(", "))))?,
        }
        caveats.iter().try_for_each(|caveat| output::line(format!("  {caveat}")))
    }

    fn passes(&self) -> Passes {
        match [Direction::Forward, Direction::Backward].map(|direction| self.direction.contains(&direction)) {
            _ if self.inference => Passes::Forward,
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
            Event::Failed { name, label, fault, earlier: 0 } => {
                output::line(format!("{name}: FAILED at {label}: {}", fault.message))
            }
            Event::Failed { name, label, fault, earlier } => {
                if earlier == 1 {
                    output::line(format!("{name} has more failures, of which some may follow from others:"))?;
                }
                output::line(format!("- at {label}: {}", fault.message))
            }
            Event::Shrunk { smallest, label, settings } => {
                let path = failure_path.take();
                let replay = smallest.and_then(|case| self.save_replay(&case, label, settings, path));
                output::line(replay.unwrap_or_else(|cause| format!("  the failing inputs were not saved: {cause}")))
            }
        }
    }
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
