//! The flags that bring in the user's Python, and what they bring in.

use std::{path::PathBuf, rc::Rc};

use super::{cells::CellArgs, output};
use crate::{
    Error, Result,
    cell::{
        Shape,
        op::{LltmOp, Values, generate},
    },
    check::{Passes, Rigour, Trial},
    gpu::Target,
    op::{Case, Dtype, Implementation, Op},
    worker::python::{Entry, Module, Setup, Standby, UserOp, Variation},
};

#[derive(clap::Args, Debug, Clone)]
pub struct ModuleArgs {
    /// Your own implementation: PyTorch, an extension or Triton. It is code, and runs with your rights [default NAME: LLTM, or ModelNew with --reference]
    #[arg(long, value_name = "FILE.py[:NAME]")]
    pub module: Option<Entry>,
    /// Makes --module any op: a file with Model, get_inputs() and get_init_inputs(), as in KernelBench
    #[arg(long, value_name = "FILE.py[:NAME]", requires = "module")]
    pub reference: Option<Entry>,
    /// Replace module-level sizes in both files
    #[arg(long, value_name = "NAME=VALUE,...", requires = "module", value_parser = assignments)]
    pub set: Vec<Assignments>,
    /// The interpreter [default: LLTM_PYTHON, or python3 with its own PyTorch or else this build's]
    #[arg(long, value_name = "PATH", requires = "module")]
    pub python: Option<PathBuf>,
}

#[derive(Debug, Clone)]
pub struct Assignments(Vec<(String, String)>);

/// A comma that no `NAME=` follows is part of a value, as in `shape=(3,4)`.
fn assignments(text: &str) -> Result<Assignments, &'static str> {
    let mut found: Vec<(String, String)> = Vec::new();
    for part in text.split(',').filter(|part| !part.trim().is_empty()) {
        match (part.split_once('='), found.last_mut()) {
            (Some((name, value)), _) => found.push((name.trim().into(), value.trim().into())),
            (None, Some((_, value))) if value.starts_with(['(', '[']) => *value += &format!(",{part}"),
            (None, _) => return Err("expected NAME=VALUE,..."),
        }
    }
    Ok(Assignments(found))
}

/// The user's module, running, and the op that it implements.
pub struct User {
    pub module: Module,
    /// Absent for the LLTM.
    pub own_op: Option<Rc<UserOp>>,
    seed: u64,
}

/// What a command asks of the user's module.
#[derive(Clone, Copy)]
pub struct Request {
    pub on_gpu: bool,
    /// Of the LLTM; and whether the user gave it.
    pub shape: Shape,
    pub is_shape_given: bool,
    /// Absent if the user has not chosen one.
    pub dtype: Option<Dtype>,
}

impl ModuleArgs {
    pub fn values(&self) -> Vec<(String, String)> {
        self.set.iter().flat_map(|assignments| assignments.0.clone()).collect()
    }

    /// For a command that runs the module alone.
    pub fn start_alone(&self, cells: &CellArgs, request: Request) -> Result<Option<User>> {
        self.refuse_kernel_flags(cells)?;
        self.start(cells, request)
    }

    /// Nothing, without `--module`.
    pub fn start(&self, cells: &CellArgs, request: Request) -> Result<Option<User>> {
        if self.module.is_none() {
            return Ok(None);
        }
        self.start_with(&self.setup_for(cells, request)?, request)
    }

    /// `--module` and a second one for the same op, each in a process of its own.
    pub fn start_rivals(&self, second: &Entry, cells: &CellArgs, request: Request) -> Result<[User; 2]> {
        self.refuse_kernel_flags(cells)?;
        let setup = Setup { is_rival: true, ..self.setup_for(cells, request)? };
        // The files themselves run one after the other, since both may build an extension of one name.
        let standby = Standby::importing(&setup)?;
        let first = self.start_with(&setup, request)?.expect("the caller has seen --module");
        let second = self.start_user(Some(standby), &setup, second, first.own_op.clone(), request)?;
        Ok([first, second])
    }

    fn refuse_kernel_flags(&self, cells: &CellArgs) -> Result<()> {
        if self.module.is_some() && (cells.kernel.is_some() || !cells.settings().is_empty()) {
            let cause = "--kernel, --plan and --config do not go with --module; --set replaces a module's own values";
            return Err(Error::Invalid(cause.into()));
        }
        Ok(())
    }

    fn setup_for(&self, cells: &CellArgs, request: Request) -> Result<Setup> {
        cells.machine.apply_threads()?;
        let on_gpu = request.on_gpu || cells.machine.wants_gpu() || cells.emulate || cells.emulator.arch.is_some();
        Ok(self.setup(on_gpu.then(|| cells.target(true)).transpose()?, cells.emulator.time_limit, cells.machine.seed))
    }

    pub fn setup(&self, target: Option<Target>, time_limit: f64, seed: u64) -> Setup {
        let (interpreter, reference) = (self.python.clone(), self.reference.clone());
        Setup { interpreter, reference, values: self.values(), target, time_limit, seed, ..Setup::default() }
    }

    pub fn start_with(&self, setup: &Setup, request: Request) -> Result<Option<User>> {
        let Some(entry) = &self.module else { return Ok(None) };
        if self.reference.is_some() && request.is_shape_given {
            let cause =
                "-b, -f, -s and --steps are the LLTM's; with --reference, choose sizes with --set NAME=VALUE,...";
            return Err(Error::Invalid(cause.into()));
        }
        let own_op = self.reference.as_ref().map(|_| UserOp::load(setup, request.dtype).map(Rc::new)).transpose()?;
        self.start_user(None, setup, entry, own_op, request).map(Some)
    }

    fn start_user(
        &self,
        standby: Option<Standby>,
        setup: &Setup,
        entry: &Entry,
        own_op: Option<Rc<UserOp>>,
        request: Request,
    ) -> Result<User> {
        let op = own_op.clone().map_or_else(LltmOp::shared, |op| op as _);
        let module =
            Module::start_in(standby, setup, entry, &*op).inspect_err(|error| self.hint_at_gpu(setup.target, error))?;
        let mut user = User { module, own_op, seed: setup.seed };
        let case = user.case(request.shape, request.dtype.unwrap_or(Dtype::F32))?;
        if let Some(reason) = user.module.look_for_backward(&case)? {
            output::note(format!("note: {} has no backward: {reason}", user.module.identity().name));
        }
        Ok(user)
    }

    /// A module that is written for a GPU fails in many ways on the CPU.
    pub fn hint_at_gpu(&self, target: Option<Target>, error: &Error) {
        let source = self.module.as_ref().and_then(|entry| std::fs::read(&entry.path).ok()).unwrap_or_default();
        let mentions = |word| String::from_utf8_lossy(&source).contains(word);
        if target.is_none() && !matches!(error, Error::Interrupted) && (mentions("cuda") || mentions("triton")) {
            output::note(
                "note: the module ran on the CPU. If it needs a GPU, add -c, or --emulate where there is none",
            );
        }
    }
}

impl User {
    pub fn op(&self) -> Rc<dyn Op> {
        self.own_op.clone().map_or_else(LltmOp::shared, |op| op as _)
    }

    /// With usual values. A reference has its own shape and dtypes.
    pub fn case(&self, shape: Shape, dtype: Dtype) -> Result<Case> {
        match &self.own_op {
            Some(op) => op.case(&Variation::None, self.seed),
            None => generate(shape, dtype, Values::Normal, self.seed),
        }
    }

    pub fn timing_trial(&self, shape: Shape, dtype: Dtype) -> Result<Trial> {
        Trial::new(self.op(), self.case(shape, dtype)?, Rigour::Timing, Passes::Both)
    }
}
