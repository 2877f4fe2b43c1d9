//! `lltm-bench check`.

use std::path::PathBuf;

use super::{
    cells::{CellArgs, DEFAULT_SHAPE, DtypeArgs, ShapeArgs},
    output,
};
use crate::{
    Error, Result,
    cell::{Cell, Dtype},
    check::{Agreement, Case, Passes, Random, Recipe, Rigour, Trial, shrink, suite},
    files,
    gpu::{
        self, Target,
        compile::{self, Compiler},
    },
    tensors,
};

/// The architecture that a user's file must also compile for, when only the emulator runs it.
const ARCHITECTURE: u32 = 90;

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
    /// Check on these tensors (.safetensors or .npz)
    #[arg(long, value_name = "FILE", conflicts_with_all = ["batch_size", "features", "state_size", "steps", "double"])]
    inputs: Option<PathBuf>,
    /// Where to save failing inputs [default: a new file in the cache directory]
    #[arg(long, value_name = "FILE")]
    save_failure: Option<PathBuf>,
    #[command(flatten)]
    cells: CellArgs,
}

/// How one implementation has fared.
struct Entrant {
    cell: Cell,
    largest_error: f64,
    failed: bool,
}

pub fn run(args: Args) -> Result<()> {
    args.save_failure.as_deref().map(tensors::check_writable).transpose()?;
    let own_case =
        args.inputs.as_deref().map(|path| with_incoming(Case::read(path)?, args.cells.machine.seed)).transpose()?;
    let cells = args.cells.every(true)?;
    if cells[2].identity().emulated && args.cells.kernel.is_some() {
        require_nvcc_accepts(&args.cells)?;
    }
    let mut entrants = cells.map(|cell| Entrant { cell, largest_error: 0.0, failed: false });
    let mut count = 0;
    if let Some(case) = own_case {
        let label = format!("{} {}", case.shape, case.dtype);
        args.put(&Trial::new(case, Rigour::Exhaustive, args.passes())?, &label, &mut entrants)?;
        count += 1;
    }
    let recipes = args.recipes();
    let bar = output::progress_bar(recipes.len(), "checking");
    for recipe in recipes {
        bar.suspend(|| {
            args.put(&recipe.trial(args.cells.machine.seed, args.passes())?, &recipe.to_string(), &mut entrants)
        })?;
        bar.inc(1);
        count += 1;
        // The others are our own, and the user is waiting to hear about theirs.
        if args.cells.kernel.is_some() && entrants[2].failed {
            return Err(Error::Failed(format!("{} failed the check", entrants[2].cell.identity().name)));
        }
    }
    drop(bar);

    for Entrant { cell, largest_error, .. } in entrants.iter().filter(|entrant| !entrant.failed) {
        let place = if cell.identity().emulated { " on the emulator" } else { "" };
        let cases = if count == 1 { "1 case".into() } else { format!("{count} cases") };
        let name = &cell.identity().name;
        output::line(format!("{name}: Ok ({cases}{place}, at most {:.1}% of the tolerance)", 100.0 * largest_error))?;
    }
    let failed: Vec<&str> =
        entrants.iter().filter(|entrant| entrant.failed).map(|entrant| &*entrant.cell.identity().name).collect();
    if failed.is_empty() { Ok(()) } else { Err(Error::Failed(format!("{} failed the check", failed.join(" and ")))) }
}

/// g++ takes things that nvcc does not, and `Ok` should mean that the file also builds for a GPU.
fn require_nvcc_accepts(cells: &CellArgs) -> Result<()> {
    if Compiler::nvcc().is_err() {
        output::note("note: there is no nvcc, so the file was not also compiled for a GPU");
        return Ok(());
    }
    compile::cubin(&cells.source()?.with(&cells.settings())?, ARCHITECTURE).map(drop)
}

fn with_incoming(mut case: Case, seed: u64) -> Result<Case> {
    if case.incoming.iter().all(Option::is_none) {
        let (mut random, shape) = (Random::new(seed), case.shape);
        for (gradient, sizes) in
            case.incoming.iter_mut().zip([shape.per_step(shape.state), vec![shape.batch, shape.state]])
        {
            *gradient = Some(random.normal(&sizes, 1.0)?.f_to_kind(case.dtype.kind())?);
        }
    }
    Ok(case)
}

impl Args {
    fn passes(&self) -> Passes {
        match [Direction::Forward, Direction::Backward].map(|direction| self.direction.contains(&direction)) {
            [true, false] => Passes::Forward,
            [false, true] => Passes::Backward,
            _ => Passes::Both,
        }
    }

    fn recipes(&self) -> Vec<Recipe> {
        match (&self.inputs, self.shape.is_given()) {
            (Some(_), _) => Vec::new(),
            (None, true) => vec![Recipe::new(self.shape.or(DEFAULT_SHAPE), self.dtype.dtype(), Rigour::Full)],
            (None, false) => suite(if self.dtype.double { &[Dtype::F64] } else { &[Dtype::F32, Dtype::F64] }),
        }
    }

    /// Puts a trial to each entrant that has not failed yet.
    fn put(&self, trial: &Trial, label: &str, entrants: &mut [Entrant]) -> Result<()> {
        for entrant in entrants.iter_mut().filter(|entrant| !entrant.failed) {
            let name = &entrant.cell.identity().name;
            let agreements = match trial.run(&entrant.cell) {
                Err(Error::Failed(cause)) => {
                    entrant.failed = true;
                    output::line(format!("{name}: FAILED at {label}: {cause}"))?;
                    // A hang would cost its time limit again at each smaller shape.
                    let replay = self.save_replay(
                        trial,
                        &entrant.cell,
                        !cause.contains("time limit") && gpu::known_fault(entrant.cell.device()).is_none(),
                    );
                    output::line(
                        replay.unwrap_or_else(|cause| format!("  the failing inputs were not saved: {cause}")),
                    )?;
                    if gpu::known_fault(entrant.cell.device()).is_some() {
                        return Err(Error::Failed(format!("{name} failed the check, and its fault stopped the rest")));
                    }
                    continue;
                }
                other => other?,
            };
            for Agreement { name: tensor, error, tolerance, .. } in agreements {
                entrant.largest_error = entrant.largest_error.max(error / tolerance);
                if self.verbose {
                    output::line(format!(
                        "{name:<4} {label}: {tensor:<10} error {error:.1e}, tolerance {tolerance:.1e}"
                    ))?;
                }
            }
        }
        Ok(())
    }

    fn save_replay(&self, trial: &Trial, cell: &Cell, try_smaller: bool) -> Result<String> {
        let case = &trial.first.case;
        let case = if try_smaller { shrink(trial, cell)? } else { case.cropped(case.shape)? };
        let path = match &self.save_failure {
            Some(path) => path.clone(),
            None => {
                let folder = files::cache_directory("failures")?;
                let file = tempfile::Builder::new().prefix("inputs-").suffix(".safetensors").tempfile_in(&folder);
                file.and_then(|file| Ok(file.keep()?.1)).map_err(|cause| Error::file(&folder, cause))?
            }
        };
        case.write(&path)?;

        let mut words = vec!["lltm-bench check --inputs".into(), quoted(&path.to_string_lossy())];
        words.extend(self.cells.kernel.iter().map(|kernel| format!("--kernel {}", quoted(&kernel.to_string_lossy()))));
        let settings = self.cells.settings().to_string();
        words.extend((!settings.is_empty()).then(|| format!("--config {}", quoted(&settings))));
        words.extend(self.cells.machine.device.map(|index| format!("--device {index}")));
        let time_limit = self.cells.time_limit;
        words.extend((time_limit != Target::DEFAULT_TIME_LIMIT).then(|| format!("--time-limit {time_limit}")));
        let switches = [
            (self.passes() == Passes::Forward, "forward"),
            (self.passes() == Passes::Backward, "backward"),
            (self.cells.machine.cuda, "--cuda"),
            (self.cells.emulate, "--emulate"),
            (self.cells.unchecked, "--unchecked"),
        ];
        words.extend(switches.into_iter().filter(|switch| switch.0).map(|switch| switch.1.into()));
        Ok(format!(
            "  The smallest failing inputs found are {} {}. Replay them with:\n  {}",
            case.shape,
            case.dtype,
            words.join(" ")
        ))
    }
}

/// As one word for a shell.
fn quoted(text: &str) -> String {
    let text = if text.starts_with('-') { format!("./{text}") } else { text.into() };
    let is_plain = text.chars().all(|letter| letter.is_ascii_alphanumeric() || "/._-=,".contains(letter));
    if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
