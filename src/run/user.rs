//! Starts the user's Python: a module, and the op that it implements.

use std::{path::PathBuf, rc::Rc};

use super::Choice;
use crate::{
    Error, Result,
    cell::{
        Shape,
        op::{LltmOp, Values, generate},
    },
    check::{Passes, Rigour, Trial},
    gpu::Target,
    op::{Case, Dtype, Op},
    runner::Observer,
    worker::python::{Entry, IdleWorker, Module, Setup, UserOp, Variation},
};

#[derive(Clone)]
pub struct UserCode {
    pub module: Option<Entry>,
    /// Absent for the LLTM.
    pub reference: Option<Entry>,
    /// Module-level names, each with the text that replaces its value.
    pub values: Vec<(String, String)>,
    pub python: Option<PathBuf>,
    /// Forward alone, in eval mode, with weights that are fixed before the module is built.
    pub is_inference: bool,
    /// The reference's sizes may be made smaller, if a check of them would take too much memory or time.
    pub may_shrink: bool,
    pub observer: &'static dyn Observer,
}

/// The user's module, running, and the op that it implements.
pub struct User {
    pub module: Module,
    /// Absent for the LLTM.
    pub own_op: Option<Rc<UserOp>>,
    seed: u64,
    passes: Passes,
}

/// What a command asks of the user's module.
#[derive(Clone, Copy)]
pub struct Request {
    pub on_gpu: bool,
    /// The user has given a shape of the LLTM.
    pub is_shape_given: bool,
    /// Absent if the user has not chosen one.
    pub dtype: Option<Dtype>,
}

impl UserCode {
    /// For a command that runs the module alone.
    pub fn start_alone(&self, choice: &Choice, request: Request) -> Result<Option<User>> {
        self.refuse_kernel_flags(choice)?;
        self.start(choice, request)
    }

    /// Nothing, without `--module`.
    pub fn start(&self, choice: &Choice, request: Request) -> Result<Option<User>> {
        if self.module.is_none() {
            return Ok(None);
        }
        self.start_with(&self.setup_for(choice, request)?, request)
    }

    /// `--module` and a second one for the same op, each in a process of its own.
    pub fn start_rivals(&self, second: &Entry, choice: &Choice, request: Request) -> Result<[User; 2]> {
        self.refuse_kernel_flags(choice)?;
        let setup = Setup { is_rival: true, ..self.setup_for(choice, request)? };
        // The files themselves run one after the other, since both may build an extension of one name.
        let idle = IdleWorker::importing(&setup)?;
        let first = self.start_with(&setup, request)?.expect("the caller has seen --module");
        let second = self.start_user(Some(idle), &setup, second, first.own_op.clone())?;
        Ok([first, second])
    }

    pub fn refuse_kernel_flags(&self, choice: &Choice) -> Result<()> {
        if self.module.is_some() && (choice.kernel.is_some() || !choice.settings.is_empty()) {
            let cause = "--kernel, --plan and --config do not go with --module; --set replaces a module's own values";
            return Err(Error::Invalid(cause.into()));
        }
        Ok(())
    }

    pub fn setup_for(&self, choice: &Choice, request: Request) -> Result<Setup> {
        choice.machine.apply_threads()?;
        let on_gpu = request.on_gpu || choice.machine.wants_gpu() || choice.emulate || choice.emulation.arch.is_some();
        Ok(self.setup(
            on_gpu.then(|| choice.target(true)).transpose()?,
            choice.emulation.time_limit,
            choice.machine.seed,
        ))
    }

    pub fn setup(&self, target: Option<Target>, time_limit: f64, seed: u64) -> Setup {
        Setup {
            interpreter: self.python.clone(),
            reference: self.reference.clone(),
            values: self.values.clone(),
            is_inference: self.is_inference,
            may_shrink: self.may_shrink,
            target,
            time_limit,
            seed,
            ..Setup::default()
        }
    }

    /// What is checked before a timing.
    pub fn timed_passes(&self) -> Passes {
        if self.is_inference { Passes::Forward } else { Passes::Both }
    }

    pub fn start_with(&self, setup: &Setup, request: Request) -> Result<Option<User>> {
        let Some(entry) = &self.module else { return Ok(None) };
        if self.reference.is_some() && request.is_shape_given {
            let cause =
                "-b, -f, -s and --steps are the LLTM's; with --reference, choose sizes with --set NAME=VALUE,...";
            return Err(Error::Invalid(cause.into()));
        }
        // The module's worker imports PyTorch while the reference's is studied.
        let idle = self.reference.as_ref().map(|_| IdleWorker::importing(setup)).transpose()?;
        let own_op = self.reference.as_ref().map(|_| UserOp::load(setup, request.dtype).map(Rc::new)).transpose()?;
        self.start_user(idle, setup, entry, own_op).map(Some)
    }

    fn start_user(
        &self,
        idle: Option<IdleWorker>,
        setup: &Setup,
        entry: &Entry,
        own_op: Option<Rc<UserOp>>,
    ) -> Result<User> {
        let op = own_op.clone().map_or_else(LltmOp::shared, |op| op as _);
        let shrunk = own_op.iter().flat_map(|op| op.shrunk());
        let setup = &Setup { values: setup.values.iter().chain(shrunk).cloned().collect(), ..setup.clone() };
        let module =
            Module::start_in(idle, setup, entry, &*op).inspect_err(|error| self.hint_at_gpu(setup.target, error))?;
        Ok(User { module, own_op, seed: setup.seed, passes: self.timed_passes() })
    }

    pub fn hint_at_gpu(&self, target: Option<Target>, error: &Error) {
        if !matches!(error, Error::Interrupted) {
            self.suggest_gpu(target);
        }
    }

    /// A module that is written for a GPU fails in many ways on the CPU.
    pub fn suggest_gpu(&self, target: Option<Target>) {
        let source = self.module.as_ref().and_then(|entry| std::fs::read(&entry.path).ok()).unwrap_or_default();
        let mentions = |word| String::from_utf8_lossy(&source).contains(word);
        if target.is_none() && (mentions("cuda") || mentions("triton")) {
            self.observer
                .note("the module ran on the CPU. If it needs a GPU, add -c, or --emulate where there is none");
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
        match &self.own_op {
            Some(op) => op.timing_trial(self.passes),
            None => Trial::new(self.op(), self.case(shape, dtype)?, Rigour::Timing, self.passes),
        }
    }
}
