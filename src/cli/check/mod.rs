//! `lltm-bench check`.

mod entrant;
mod replay;

use std::path::PathBuf;

use entrant::Entrant;

use super::{
    cells::{CellArgs, DEFAULT_SHAPE, DtypeArgs, ShapeArgs},
    output,
};
use crate::{
    Error, Result,
    cell::{Cell, Dtype, Parameter},
    check::{Case, HUGE_SHAPES, Passes, Random, Recipe, Rigour, Trial, suite},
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
    /// Check on these tensors (.safetensors or .npz)
    #[arg(long, value_name = "FILE", conflicts_with_all = ["batch_size", "features", "state_size", "steps", "double"])]
    inputs: Option<PathBuf>,
    /// Where to save the first failing inputs [default: a new file in the cache directory]
    #[arg(long, value_name = "FILE")]
    save_failure: Option<PathBuf>,
    /// Also check the CUDA kernels with each other value that their parameters declare
    #[arg(long)]
    all_values: bool,
    /// Leave an implementation at its first failure, and do not look for others
    #[arg(long)]
    one_failure: bool,
    #[command(flatten)]
    cells: CellArgs,
}

pub fn run(args: Args) -> Result<()> {
    args.save_failure.as_deref().map(tensors::check_writable).transpose()?;
    if args.cells.kernel.is_some() && args.cells.plan.as_deref() == Some("library") {
        return Err(Error::Invalid("--plan library is for the built-in kernels; a --kernel file has one plan".into()));
    }
    let seed = args.cells.machine.seed;
    let own_case = args.inputs.as_deref().map(|path| with_incoming(Case::read(path)?, seed)).transpose()?;
    let cells = args.cells.every(true)?;
    let mut entrants: Vec<Entrant> = cells.into_iter().map(|cell| Entrant::new(cell, args.cells.settings())).collect();
    let other_values = args.other_values()?;
    if args.all_values && entrants.iter().any(Entrant::has_kernels) {
        entrants.extend(args.variants(&other_values)?);
    }
    if let Some(case) = own_case {
        let label = format!("{} {}", case.shape, case.dtype);
        args.put(&Trial::new(case, Rigour::Exhaustive, args.passes())?, &label, &mut entrants)?;
    }
    args.put_recipes(&mut entrants)?;

    entrants.iter().filter(|entrant| !entrant.has_failed()).try_for_each(Entrant::print_pass)?;
    let failed: Vec<&str> =
        entrants.iter().filter(|entrant| entrant.has_failed()).map(|entrant| &*entrant.name).collect();
    if !failed.is_empty() {
        return Err(Error::Failed(format!("{} failed the check", failed.join(" and "))));
    }
    if args.cells.kernel.is_some() && !args.all_values && !other_values.is_empty() {
        let which = if args.cells.config.is_some() { "defaults and --config" } else { "defaults" };
        output::line(format!("  Only its parameters' {which} were tried. --all-values tries the rest."))?;
    }
    Ok(())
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

    /// Each declared name and value that is not a default, of the parameters that `--config` leaves alone.
    fn other_values(&self) -> Result<Vec<(String, String)>> {
        let (parameters, fixed) = (self.cells.source()?.parameters(), self.cells.settings());
        let free = parameters.into_iter().filter(|parameter| !fixed.0.contains_key(&parameter.name));
        let others = |Parameter { name, values }| values.into_iter().skip(1).map(move |value| (name.clone(), value));
        Ok(free.flat_map(others).collect())
    }

    /// The CUDA kernels with one parameter changed at a time.
    fn variants(&self, values: &[(String, String)]) -> Result<Vec<Entrant>> {
        let (source, target, mut variants) = (self.cells.source()?, self.cells.target_or_emulator(true)?, Vec::new());
        for (name, value) in values {
            let mut settings = self.cells.settings();
            settings.0.insert(name.clone(), value.clone());
            if let Err(cause) = source.with(&settings) {
                output::note(format!("note: {name}={value} is left out, and needs --config: {cause}"));
                continue;
            }
            let cell = Cell::cuda(target, &source, &settings.only(&crate::cell::cuda::parameters(&source)))?;
            variants.push_mut(Entrant::new(cell, settings)).name += &format!(" with {name}={value}");
        }
        Ok(variants)
    }

    fn put_recipes(&self, entrants: &mut Vec<Entrant>) -> Result<()> {
        let (recipes, huge_shapes) = match (&self.inputs, self.shape.is_given()) {
            (Some(_), _) => return Ok(()),
            (None, true) => {
                (vec![Recipe::new(self.shape.or(DEFAULT_SHAPE), self.dtype.dtype(), Rigour::Full)], &[][..])
            }
            (None, false) => {
                (suite(if self.dtype.double { &[Dtype::F64] } else { &[Dtype::F32, Dtype::F64] }), &HUGE_SHAPES[..])
            }
        };
        let bar = output::progress_bar(recipes.len() + huge_shapes.len(), "checking");
        for recipe in recipes {
            if entrants.iter().all(Entrant::is_done) {
                return Ok(());
            }
            let trial = recipe.trial(self.cells.machine.seed, self.passes())?;
            bar.suspend(|| self.put(&trial, &recipe.to_string(), entrants))?;
            bar.inc(1);
        }
        for &shape in huge_shapes {
            bar.suspend(|| {
                entrants.iter_mut().filter(|entrant| !entrant.is_done()).try_for_each(|entrant| entrant.put_huge(shape))
            })?;
            bar.inc(1);
        }
        Ok(())
    }

    fn put(&self, trial: &Trial, label: &str, entrants: &mut Vec<Entrant>) -> Result<()> {
        let mut has_failure = entrants.iter().any(Entrant::has_failed);
        for entrant in entrants.iter_mut().filter(|entrant| !entrant.is_done()) {
            entrant.put(trial, label, self, !has_failure)?;
            has_failure |= entrant.has_failed();
        }
        // The others are our own, and the user is waiting to hear about theirs.
        if self.cells.kernel.is_some() && entrants.iter().any(|entrant| entrant.has_kernels() && entrant.has_failed()) {
            entrants.retain(|entrant| entrant.has_kernels() || entrant.has_failed());
        }
        Ok(())
    }
}
