//! The ways in which one case is put to an implementation.

use tch::Tensor;

use super::{
    Agreement, Answers, Case, Defect, Failure, Reference,
    answers::NAMES,
    guard::{Guards, Misaligned},
    reference::MOST_TAME_STEPS,
};
use crate::{
    Error, Result,
    cell::{Cell, Gradients, INPUT_NAMES},
    gpu::{
        self,
        emulator::{Observation, observe},
        virtual_gpu::Approximation,
    },
    interrupt,
};

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Rigour {
    /// One guarded call.
    Once,
    /// Also new values in the same memory, and a call through autograd. This precedes every timing.
    Timing,
    /// Also gradients off, each gradient alone, and misaligned and strided tensors.
    Full,
    /// Also each tensor misaligned alone, since a kernel may test some pointers and then trust the rest.
    Exhaustive,
}

/// Which answers are compared.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Passes {
    Forward,
    Backward,
    Both,
}

/// A case, ready to be put to any number of implementations.
pub struct Trial {
    pub first: Reference,
    /// Other values of the same shape, which a stale answer does not fit.
    second: Option<Reference>,
    /// The start of a long sequence, whose tolerance is much tighter than the whole one's.
    opening: Option<Reference>,
    pub rigour: Rigour,
    pub passes: Passes,
}

impl Trial {
    pub fn new(case: Case, rigour: Rigour, passes: Passes) -> Result<Self> {
        let second =
            (rigour > Rigour::Once).then(|| Reference::of(case.map(|tensor| Ok(tensor.f_mul_scalar(-0.75)?))?));
        let opening = (case.shape.step_count() > MOST_TAME_STEPS)
            .then(|| Reference::of(case.cropped(case.shape.over(Some(MOST_TAME_STEPS)))?));
        Ok(Self {
            second: second.transpose()?,
            opening: opening.transpose()?,
            first: Reference::of(case)?,
            rigour,
            passes,
        })
    }

    /// How close the first call came. A wrong answer or a fault is [`Error::Failed`].
    pub fn run(&self, cell: &Cell) -> Result<Vec<Agreement>> {
        self.first_failure(cell)?.map_err(|failure| Error::Failed(failure.message))
    }

    /// How close the first call came, unless something fails.
    pub fn first_failure(&self, cell: &Cell) -> Result<Result<Vec<Agreement>, Failure>> {
        let Findings { agreements, failures, .. } = self.examine(cell, false)?;
        Ok(failures.into_iter().next().map_or(Ok(agreements), Err))
    }

    /// The emulator goes on from faults, and every call is made that can be.
    pub fn all_failures(&self, cell: &Cell) -> Result<Vec<Failure>> {
        Ok(self.examine(cell, true)?.failures)
    }

    /// Adds to a wrong answer that the emulator's approximate instructions are its cause, if they are.
    pub fn blame_approximations(&self, cell: &Cell, mut failure: Failure) -> Result<Failure> {
        if !matches!(failure.defect, Defect::Answer(_)) || !cell.identity().emulated {
            return Ok(failure);
        }
        let (verdict, found) =
            observe(Observation { exact: true, ..Observation::default() }, || self.first_failure(cell))?;
        if let (Ok(_), Some(Approximation { instruction, place, bound })) = (verdict?, found.approximations.first()) {
            failure.message += &format!(
                "\n  It is right when approximate instructions are exact. The coarsest is `{instruction}` at {place}, \
                 which may err by {bound:.1e}."
            );
        }
        Ok(failure)
    }

    fn examine(&self, cell: &Cell, keeps_going: bool) -> Result<Findings> {
        let mut found = Findings { keeps_going, is_over: false, agreements: Vec::new(), failures: Vec::new() };
        let (all, first) = ([self.passes != Passes::Forward; 5], &self.first);
        let stage = |case, misaligned| Stage::new(cell, case, misaligned, self.passes);
        if let Some(opening) = &self.opening {
            let context = format!("in the first {MOST_TAME_STEPS} steps: ");
            found.call(&context, || stage(&opening.case, Misaligned::None)?.call(opening, all, Route::Direct))?;
        }
        if found.is_over {
            return Ok(found);
        }
        let mut usual = stage(&first.case, Misaligned::None)?;
        found.agreements = found.call("", || usual.call(first, all, Route::Direct))?;
        let Some(second) = &self.second else { return Ok(found) };
        found.call("on a second call, with new values: ", || {
            usual.refill(&second.case)?.call(second, all, Route::Direct)
        })?;
        found.call("through autograd: ", || usual.refill(&first.case)?.call(first, all, Route::Autograd))?;
        if self.rigour >= Rigour::Full {
            found.call("with gradients off: ", || usual.call(first, [false; 5], Route::Direct))?;
            for index in (0..5).filter(|&index| all[index]) {
                let context = format!("with only `{}` requiring a gradient: ", INPUT_NAMES[index]);
                found
                    .call(&context, || usual.call(first, std::array::from_fn(|other| other == index), Route::Direct))?;
            }
            let context = "with misaligned tensors and strided gradients: ";
            found.call(context, || stage(&first.case, Misaligned::All)?.call(first, all, Route::Direct))?;
        }
        for name in INPUT_NAMES.into_iter().chain(NAMES).filter(|_| self.rigour == Rigour::Exhaustive) {
            let context = format!("with only `{name}` misaligned: ");
            found.call(&context, || stage(&first.case, Misaligned::Only(name))?.call(first, all, Route::Direct))?;
        }
        Ok(found)
    }
}

/// What one call comes to.
type Verdicts = Vec<Result<Agreement, Failure>>;

struct Findings {
    keeps_going: bool,
    /// No more calls are made.
    is_over: bool,
    agreements: Vec<Agreement>,
    failures: Vec<Failure>,
}

impl Findings {
    /// Makes a call, and notes its failures after `context`.
    fn call(&mut self, context: &str, call: impl FnOnce() -> Result<Verdicts>) -> Result<Vec<Agreement>> {
        let (mut verdicts, mut agreements) = (Vec::new(), Vec::new());
        if self.is_over {
            return Ok(agreements);
        }
        let called = if self.keeps_going {
            let (called, found) = observe(Observation { keeps_going: true, ..Observation::default() }, call)?;
            verdicts.extend(found.survived.into_iter().map(|fault| Err(fault.into())));
            called
        } else {
            call()
        };
        self.is_over = called.is_err();
        verdicts.extend(called.or_else(|error| Failure::of_launch(error).map(|failure| vec![Err(failure)]))?);
        for verdict in verdicts {
            match verdict {
                Ok(agreement) => agreements.push(agreement),
                Err(Failure { defect, message }) => {
                    self.failures.push(Failure { defect, message: format!("{context}{message}") })
                }
            }
        }
        self.is_over |= !self.keeps_going && !self.failures.is_empty();
        Ok(agreements)
    }
}

/// Adds the circumstances to a failure.
pub fn when(context: &str) -> impl Fn(Error) -> Error {
    move |error| if let Error::Failed(text) = error { Error::Failed(format!("{context}: {text}")) } else { error }
}

#[derive(PartialEq)]
enum Route {
    /// With guarded outputs, where the implementation allows it.
    Direct,
    Autograd,
}

/// A case's tensors in guarded memory on an implementation's device.
struct Stage<'a> {
    cell: &'a Cell,
    guards: Guards,
    case: Case,
    misaligned: Misaligned,
    passes: Passes,
}

impl<'a> Stage<'a> {
    fn new(cell: &'a Cell, case: &Case, misaligned: Misaligned, passes: Passes) -> Result<Self> {
        let guards = Guards::new(misaligned);
        let incoming_names = ["grad_h", "grad_cell"].into_iter().zip(&case.incoming).filter(|pair| pair.1.is_some());
        let mut names = INPUT_NAMES.into_iter().chain(incoming_names.map(|pair| pair.0));
        let staged = case.map(|tensor| {
            let name = names.next().unwrap_or_default();
            let copy = |values: &Tensor| guards.input(name, values, case.dtype, cell.device());
            if misaligned != Misaligned::All || INPUT_NAMES.contains(&name) {
                return copy(tensor);
            }
            let first = tensor.f_reshape(-1)?.f_narrow(0, 0, 1)?;
            if tensor.f_equal(&first.f_expand_as(tensor)?)? {
                return Ok(copy(&first)?.f_expand_as(tensor)?);
            }
            Ok(copy(&tensor.f_transpose(0, -1)?)?.f_transpose(0, -1)?)
        })?;
        Ok(Self { cell, guards, case: staged, misaligned, passes })
    }

    fn refill(&mut self, case: &Case) -> Result<&Self> {
        let targets = self.case.inputs.iter_mut().chain(self.case.incoming.iter_mut().flatten());
        for (target, values) in targets.zip(case.inputs.iter().chain(case.incoming.iter().flatten())) {
            target.f_copy_(values)?;
        }
        self.guards.accept_inputs().map(|()| &*self)
    }

    fn call(&self, reference: &Reference, wanted: [bool; 5], route: Route) -> Result<Verdicts> {
        interrupt::check()?;
        let (outputs, device) = (Guards::new(self.misaligned), self.cell.device());
        let answers = self.answer(&outputs, wanted, route).map_err(|error| gpu::blame_fault(device, error))?;
        gpu::synchronize(device)?;
        let mut verdicts = Vec::new();
        if let Err(error) = self.guards.inspect().and_then(|()| outputs.inspect()) {
            verdicts.push(Err(Failure::of(Defect::Guard, error)?));
        }
        let judged =
            std::array::from_fn(|index| if index < 2 { self.passes != Passes::Backward } else { wanted[index - 2] });
        for (name, verdict) in reference.judge_each(&answers, judged) {
            verdicts.push(match verdict {
                Ok(agreement) => Ok(agreement),
                Err(error) => Err(Failure::of(Defect::Answer(name), error)?),
            });
        }
        Ok(verdicts)
    }

    fn answer(&self, outputs: &Guards, wanted: [bool; 5], route: Route) -> Result<Answers> {
        let (inputs, incoming) = (self.case.inputs.each_ref(), self.case.incoming.each_ref().map(Option::as_ref));
        Ok(match self.cell.direct(Some(outputs)).filter(|_| route == Route::Direct) {
            Some(direct) => {
                let backward = wanted.contains(&true);
                let forward = direct.forward(inputs, backward)?;
                // A fault is then known to be one pass's.
                gpu::synchronize(self.cell.device())?;
                let gradients =
                    if backward { direct.backward(inputs, &forward, incoming, wanted)? } else { Gradients::default() };
                Answers::new(forward.new_h, forward.new_cell, gradients)
            }
            None => {
                let leaves: [Tensor; 5] =
                    std::array::from_fn(|index| inputs[index].detach().set_requires_grad(wanted[index]));
                Answers::through_autograd(self.cell, leaves.each_ref(), incoming)?
            }
        })
    }
}
