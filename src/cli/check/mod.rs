//! `lltm-bench check`.

mod entrant;
mod replay;
mod stored;

use std::{path::PathBuf, rc::Rc};

use entrant::Entrant;

use super::{
    cells::{CellArgs, DEFAULT_SHAPE, DtypeArgs, ShapeArgs},
    modules::{ModuleArgs, Request, User},
    output,
};
use crate::{
    Error, Result,
    cell::{
        self, Cell,
        cuda::{Scope, Source},
        op::{HUGE_SHAPES, LltmOp, Recipe, sequence_suite, suite},
    },
    check::{Passes, Rigour, Trial},
    op::{Case, Dtype, Implementation, Op, Parameter, Settings, Value},
    tensors,
    worker::python::{UserOp, Variation},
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
    save_failure: Option<PathBuf>,
    /// Also check the CUDA kernels with each other value that their parameters declare
    #[arg(long)]
    all_values: bool,
    /// Leave an implementation at its first failure, and do not look for others
    #[arg(long)]
    one_failure: bool,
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
    args.dtype.apply(args.cells.asks_for_gpu())?;
    let lltm_inputs = args.inputs.as_deref().filter(|_| args.modules.reference.is_none());
    let read = |path| cell::op::read(path, args.dtype.chosen(), Some(args.cells.machine.seed)).map(|(case, _)| case);
    let own_case = lltm_inputs.map(read).transpose()?;
    let shape = own_case.as_ref().map_or(args.shape.or(DEFAULT_SHAPE), |case| (&case.dimensions).into());
    let request = Request { on_gpu: false, shape, is_shape_given: args.shape.is_given(), dtype: args.dtype.chosen() };
    if let Some(user) = args.modules.start_alone(&args.cells, request)? {
        let hint = |error: &_| args.modules.hint_at_gpu(user.module.target(), error);
        return args.check_module(&user, own_case).inspect_err(hint);
    }
    let (cells, other_values) = (args.cells.every(true)?, args.other_values()?);
    let has_kernels = cells.iter().any(|cell| cell.identity().kernel_hash.is_some());
    let variants = if args.all_values && has_kernels { args.variants(&other_values)? } else { Vec::new() };
    let mut entrants: Vec<Entrant> = cells.iter().map(|cell| Entrant::new(cell, args.cells.settings())).collect();
    for Variant { change, cell, settings } in &variants {
        entrants.push_mut(Entrant::new(cell, settings.clone())).name += &format!(" with {change}");
    }
    let kernels = cells.iter().find(|cell| cell.identity().kernel_hash.is_some());
    if let Some(kernels) = kernels {
        args.require_backward(kernels)?;
    }
    let files = args.cells.source()?.files(&Settings::default()).unwrap_or_default();
    let has_sequences = files.iter().flat_map(Source::launches).any(|launch| launch.scope == Scope::Sequence);
    let coverage = Coverage { dtypes: kernels.map_or(Dtype::ALL.into(), Cell::dtypes), has_sequences };
    args.put_lltm(own_case, &coverage, &mut entrants)?;
    conclude(&entrants)?;
    if args.cells.kernel.is_some() && !args.all_values && !other_values.is_empty() {
        let which = if args.cells.config.is_some() { "defaults and --config" } else { "defaults" };
        output::line(format!("  Only its parameters' {which} were tried. --all-values tries the rest."))?;
    }
    Ok(())
}

fn conclude(entrants: &[Entrant]) -> Result<()> {
    entrants.iter().filter(|entrant| !entrant.has_failed()).try_for_each(Entrant::print_pass)?;
    let failed: Vec<&str> =
        entrants.iter().filter(|entrant| entrant.has_failed()).map(|entrant| &*entrant.name).collect();
    if failed.is_empty() { Ok(()) } else { Err(Error::Failed(format!("{} failed the check", failed.join(" and ")))) }
}

/// What the suite covers unless the flags say otherwise.
struct Coverage {
    dtypes: Vec<Dtype>,
    /// There are kernels that run a whole sequence.
    has_sequences: bool,
}

/// The CUDA kernels with one parameter changed.
struct Variant {
    change: String,
    cell: Cell,
    settings: Settings,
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
    fn other_values(&self) -> Result<Vec<(String, Value)>> {
        let (parameters, fixed) = (self.cells.source()?.parameters(), self.cells.settings());
        let free = parameters.into_iter().filter(|parameter| fixed.get(&parameter.name).is_none());
        let others = |Parameter { name, values }| values.into_iter().skip(1).map(move |value| (name.clone(), value));
        Ok(free.flat_map(others).collect())
    }

    fn variants(&self, values: &[(String, Value)]) -> Result<Vec<Variant>> {
        let (source, target, mut variants) = (self.cells.source()?, self.cells.target_or_emulator(true)?, Vec::new());
        for (name, value) in values {
            let mut settings = self.cells.settings();
            settings.set(name, value.clone());
            if let Err(cause) = source.files(&settings) {
                output::note(format!("note: {name}={value} is left out, and needs --config: {cause}"));
                continue;
            }
            let cell = Cell::cuda(target, &source, &settings.only(&crate::cell::cuda::parameters(&source)))?;
            variants.push(Variant { change: format!("{name}={value}"), cell, settings });
        }
        Ok(variants)
    }

    fn require_backward(&self, implementation: &dyn Implementation) -> Result<()> {
        if !implementation.has_backward() && self.direction.contains(&Direction::Backward) {
            return Err(Error::Failed(format!("{} has no backward to check", implementation.identity().name)));
        }
        Ok(())
    }

    fn check_module(&self, user: &User, own_case: Option<Case>) -> Result<()> {
        self.require_backward(&user.module)?;
        let coverage = Coverage { dtypes: vec![Dtype::F32, Dtype::F64], has_sequences: false };
        let mut entrants = vec![Entrant::new(&user.module, Settings::default())];
        match &user.own_op {
            Some(op) => self.put_own_op(op, &mut entrants),
            None => self.put_lltm(own_case, &coverage, &mut entrants),
        }?;
        conclude(&entrants)
    }

    fn put_own_op(&self, op: &Rc<UserOp>, entrants: &mut Vec<Entrant>) -> Result<()> {
        if let Some(path) = &self.inputs {
            return self.put_inputs(op.clone(), op.read(path)?, entrants);
        }
        for variation in op.variations() {
            if entrants.iter().all(Entrant::is_done) {
                break;
            }
            let case = op.case(&variation, self.cells.machine.seed)?;
            let label = format!("{case}{variation}");
            let rigour = if variation == Variation::None { Rigour::Full } else { Rigour::Once };
            self.put(&Trial::new(op.clone(), case, rigour, self.passes())?, &label, entrants)?;
        }
        Ok(())
    }

    fn put_inputs(&self, op: Rc<dyn Op>, case: Case, entrants: &mut Vec<Entrant>) -> Result<()> {
        let label = case.to_string();
        let trial = Trial::new(op, case, Rigour::Exhaustive, self.passes())?;
        let holds_wrong_answers = self.inputs.as_deref().map_or(Ok(false), |path| stored::judge(path, &trial))?;
        self.put(&trial, &label, entrants)?;
        if holds_wrong_answers {
            return conclude(entrants).and(Err(Error::Failed("the answers in --inputs failed the check".into())));
        }
        Ok(())
    }

    fn put_lltm(&self, own_case: Option<Case>, coverage: &Coverage, entrants: &mut Vec<Entrant>) -> Result<()> {
        let dtypes = self.dtype.chosen().map_or(coverage.dtypes.clone(), |dtype| vec![dtype]);
        let (recipes, huge_shapes) = match (own_case, self.shape.is_given()) {
            (Some(case), _) => return self.put_inputs(LltmOp::shared(), case, entrants),
            (None, true) => (vec![Recipe::new(self.shape.or(DEFAULT_SHAPE), dtypes[0], Rigour::Full)], &[][..]),
            (None, false) if coverage.has_sequences => {
                ([suite(&dtypes), sequence_suite(&dtypes)].concat(), &HUGE_SHAPES[..])
            }
            (None, false) => (suite(&dtypes), &HUGE_SHAPES[..]),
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
