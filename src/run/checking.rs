//! The cases of `check`, and who meets them.

use std::{path::PathBuf, rc::Rc};

use super::{
    Choice, Numbers, UserCode,
    user::{Request, User},
};
use crate::{
    Error, Result,
    cell::{
        self, Cell, Shape,
        cuda::{self, Scope, Source},
        op::{HUGE_SHAPES, LltmOp, Recipe, sequence_suite, suite},
    },
    check::{Passes, Rigour, Trial},
    gpu::Target,
    op::{Case, Dtype, Implementation, Op, Parameter, Settings, Value},
    runner::{
        AnyOpSuite, Event, Examination, Policy, Verdict,
        stored::{self, StoredAnswers},
    },
};

pub struct Check {
    pub choice: Choice,
    pub code: UserCode,
    pub numbers: Numbers,
    /// In place of the suite.
    pub shape: Option<Shape>,
    /// A file of tensors, in place of the suite.
    pub inputs: Option<PathBuf>,
    pub passes: Passes,
    /// Backward was asked for by name, so having none is a failure.
    pub requires_backward: bool,
    /// Also try each other value that the kernels' parameters declare.
    pub all_values: bool,
    pub stops_at_first_failure: bool,
    /// Leave out the shapes at which only addresses are checked.
    pub skips_huge: bool,
    /// A module is meant for its reference's sizes alone.
    pub has_fixed_shape: bool,
}

pub struct Checked {
    pub verdicts: Vec<Verdict>,
    /// Of the answers that the file of inputs holds.
    pub stored: StoredAnswers,
    /// The user's kernels declare values that were not tried.
    pub has_untried_values: bool,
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

impl Check {
    pub fn run(&self, listener: &mut dyn FnMut(Event) -> Result<()>) -> Result<Checked> {
        self.numbers.apply(self.choice.asks_for_gpu())?;
        let lltm_inputs = self.inputs.as_deref().filter(|_| self.code.reference.is_none());
        let read = |path| cell::op::read(path, self.numbers.chosen, Some(self.choice.machine.seed));
        let own_case = lltm_inputs.map(read).transpose()?.map(|(case, _)| case);
        let request = Request { on_gpu: false, is_shape_given: self.shape.is_some(), dtype: self.numbers.chosen };
        let Some(user) = self.code.start_alone(&self.choice, request)? else {
            return self.check_cells(own_case, listener);
        };
        let checked = self.check_module(&user, own_case, listener);
        let has_failed = |checked: &Checked| checked.verdicts.iter().any(Verdict::has_failed);
        if checked.as_ref().map_or_else(|error| !matches!(error, Error::Interrupted), has_failed) {
            self.code.suggest_gpu(user.module.target());
        }
        checked
    }

    fn policy(&self) -> Policy {
        Policy {
            stops_at_first_failure: self.stops_at_first_failure,
            may_refuse_f64: self.numbers.chosen.is_none(),
            favours_kernels: self.choice.kernel.is_some(),
        }
    }

    fn check_cells(&self, own_case: Option<Case>, listener: &mut dyn FnMut(Event) -> Result<()>) -> Result<Checked> {
        let cells = self.choice.every(true)?;
        let other_values = self.other_values()?;
        let kernels = cells.iter().find(|cell| cell.identity().kernel_hash.is_some());
        let variants = if self.all_values && kernels.is_some() { self.variants(&other_values)? } else { Vec::new() };
        let mut examination = Examination::new(self.policy(), listener);
        for cell in &cells {
            examination.enter(cell.identity().name.clone(), cell, self.choice.settings.clone());
        }
        for Variant { change, cell, settings } in &variants {
            examination.enter(format!("{} with {change}", cell.identity().name), cell, settings.clone());
        }
        kernels.into_iter().try_for_each(|kernels| self.require_backward(kernels))?;
        let files = self.choice.source()?.files(&Settings::default()).unwrap_or_default();
        let has_sequences = files.iter().flat_map(Source::launches).any(|launch| launch.scope == Scope::Sequence);
        let coverage = Coverage { dtypes: kernels.map_or(Dtype::ALL.into(), Cell::dtypes), has_sequences };
        let stored = self.put_lltm(own_case, &coverage, &mut examination)?;
        let has_untried_values = self.choice.kernel.is_some() && !self.all_values && !other_values.is_empty();
        Ok(Checked { verdicts: examination.verdicts(), stored, has_untried_values })
    }

    fn check_module(
        &self,
        user: &User,
        own_case: Option<Case>,
        listener: &mut dyn FnMut(Event) -> Result<()>,
    ) -> Result<Checked> {
        let coverage = Coverage { dtypes: vec![Dtype::F32, Dtype::F64], has_sequences: false };
        let mut examination = Examination::new(self.policy(), listener);
        examination.enter(user.module.identity().name.clone(), &user.module, Settings::default());
        let mut notes = Vec::new();
        let stored = match (&user.own_op, &self.inputs) {
            (None, _) => self.put_lltm(own_case, &coverage, &mut examination)?,
            (Some(op), Some(path)) => self.put_inputs(op.clone(), op.read(path)?, &mut examination)?,
            (Some(op), None) => {
                let suite = AnyOpSuite {
                    op,
                    passes: self.passes,
                    seed: self.choice.machine.seed,
                    has_fixed_shape: self.has_fixed_shape,
                    observer: self.choice.observer,
                };
                notes = suite.put(&mut examination)?;
                StoredAnswers::default()
            }
        };
        // Only its calls show whether it has one.
        self.require_backward(&user.module)?;
        let mut verdicts = examination.verdicts();
        verdicts.iter_mut().for_each(|verdict| verdict.caveats.extend(notes.iter().cloned()));
        Ok(Checked { verdicts, stored, has_untried_values: false })
    }

    /// Each declared name and value that is not a default, of the parameters that are not set by hand.
    fn other_values(&self) -> Result<Vec<(String, Value)>> {
        let parameters = self.choice.source()?.parameters();
        let free = parameters.into_iter().filter(|parameter| self.choice.settings.get(&parameter.name).is_none());
        let others = |Parameter { name, values }| values.into_iter().skip(1).map(move |value| (name.clone(), value));
        Ok(free.flat_map(others).collect())
    }

    fn variants(&self, values: &[(String, Value)]) -> Result<Vec<Variant>> {
        let source = self.choice.source()?;
        let target = self.choice.target_or_emulator(true)?;
        let mut variants = Vec::new();
        for (name, value) in values {
            let mut settings = self.choice.settings.clone();
            settings.set(name, value.clone());
            if let Err(cause) = source.files(&settings) {
                self.choice.observer.note(&format!("{name}={value} is left out, and needs --config: {cause}"));
                continue;
            }
            let cell = Cell::cuda(target, &source, &settings.only(&cuda::parameters(&source)))?;
            variants.push(Variant { change: format!("{name}={value}"), cell, settings });
        }
        Ok(variants)
    }

    fn require_backward(&self, implementation: &dyn Implementation) -> Result<()> {
        if self.requires_backward && !implementation.has_backward() {
            return Err(Error::Failed(format!("{} has no backward to check", implementation.identity().name)));
        }
        Ok(())
    }

    fn put_inputs(&self, op: Rc<dyn Op>, case: Case, examination: &mut Examination) -> Result<StoredAnswers> {
        let label = op.label(&case);
        let trial = Trial::new(op, case, Rigour::Exhaustive, self.passes)?;
        let stored = self.inputs.as_deref().map(|path| stored::judge(path, &trial)).transpose()?;
        examination.put(&trial, &label)?;
        Ok(stored.unwrap_or_default())
    }

    fn put_lltm(
        &self,
        own_case: Option<Case>,
        coverage: &Coverage,
        examination: &mut Examination,
    ) -> Result<StoredAnswers> {
        let dtypes = self.numbers.chosen.map_or(coverage.dtypes.clone(), |dtype| vec![dtype]);
        let (recipes, huge_shapes) = match (own_case, self.shape) {
            (Some(case), _) => return self.put_inputs(LltmOp::shared(), case, examination),
            (None, Some(shape)) => (vec![Recipe::new(shape, dtypes[0], Rigour::Full)], &[][..]),
            (None, None) if coverage.has_sequences => {
                ([suite(&dtypes), sequence_suite(&dtypes)].concat(), &HUGE_SHAPES[..])
            }
            (None, None) => (suite(&dtypes), &HUGE_SHAPES[..]),
        };
        let huge_shapes = if self.skips_huge { &[] } else { huge_shapes };
        let planned = recipes.len() + huge_shapes.len();
        let steps = self.choice.observer.begin("checking", planned);
        for (done, recipe) in recipes.iter().enumerate() {
            if examination.is_over() {
                break;
            }
            steps.reach(done, planned);
            examination.put(&recipe.trial(self.choice.machine.seed, self.passes)?, &recipe.to_string())?;
        }
        let mut doubt = None;
        for (done, &shape) in huge_shapes.iter().enumerate() {
            steps.reach(recipes.len() + done, planned);
            match examination.put_huge(&shape.into()) {
                Err(error @ Error::NotJudged(_)) => doubt = doubt.or(Some(error)),
                other => other?,
            }
        }
        // A failure says more.
        let has_failure = examination.verdicts().iter().any(Verdict::has_failed);
        doubt.filter(|_| !has_failure).map_or(Ok(StoredAnswers::default()), Err)
    }
}

/// Checks the built-in kernels at one small shape.
pub fn try_kernels(target: Target) -> Result<()> {
    let cell = Cell::cuda(target, &Source::built_in(), &Settings::default())?;
    Recipe::new(Shape::new(3, 17, 5), Dtype::F32, Rigour::Once).trial(0, Passes::Both)?.run(&cell).map(drop)
}
