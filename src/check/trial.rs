//! The ways in which one case is put to an implementation.

use tch::Tensor;

use super::{
    Agreement, Answers, Case, Reference,
    answers::NAMES,
    guard::{Guards, Misaligned},
    reference::MOST_TAME_STEPS,
};
use crate::{
    Error, Result,
    cell::{Cell, Gradients, INPUT_NAMES},
    gpu, interrupt,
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
        let all = [self.passes != Passes::Forward; 5];
        if let Some(opening) = &self.opening {
            let stage = Stage::new(cell, &opening.case, Misaligned::None, self.passes)?;
            stage.call(opening, all, Route::Direct).map_err(when(&format!("in the first {MOST_TAME_STEPS} steps")))?;
        }
        let mut stage = Stage::new(cell, &self.first.case, Misaligned::None, self.passes)?;
        let agreements = stage.call(&self.first, all, Route::Direct)?;
        let Some(second) = &self.second else { return Ok(agreements) };
        stage.refill(&second.case)?;
        stage.call(second, all, Route::Direct).map_err(when("on a second call, with new values"))?;
        stage.refill(&self.first.case)?;
        stage.call(&self.first, all, Route::Autograd).map_err(when("through autograd"))?;
        if self.rigour >= Rigour::Full {
            stage.call(&self.first, [false; 5], Route::Direct).map_err(when("with gradients off"))?;
            for index in (0..5).filter(|&index| all[index]) {
                let alone = std::array::from_fn(|other| other == index);
                let context = format!("with only `{}` requiring a gradient", INPUT_NAMES[index]);
                stage.call(&self.first, alone, Route::Direct).map_err(when(&context))?;
            }
            let awkward = Stage::new(cell, &self.first.case, Misaligned::All, self.passes)?;
            awkward
                .call(&self.first, all, Route::Direct)
                .map_err(when("with misaligned tensors and strided gradients"))?;
        }
        if self.rigour == Rigour::Exhaustive {
            for name in INPUT_NAMES.into_iter().chain(NAMES) {
                let stage = Stage::new(cell, &self.first.case, Misaligned::Only(name), self.passes)?;
                stage.call(&self.first, all, Route::Direct).map_err(when(&format!("with only `{name}` misaligned")))?;
            }
        }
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

    fn refill(&mut self, case: &Case) -> Result<()> {
        let targets = self.case.inputs.iter_mut().chain(self.case.incoming.iter_mut().flatten());
        for (target, values) in targets.zip(case.inputs.iter().chain(case.incoming.iter().flatten())) {
            target.f_copy_(values)?;
        }
        self.guards.accept_inputs()
    }

    fn call(&self, reference: &Reference, wanted: [bool; 5], route: Route) -> Result<Vec<Agreement>> {
        interrupt::check()?;
        let (outputs, device) = (Guards::new(self.misaligned), self.cell.device());
        let answers = self.answer(&outputs, wanted, route).map_err(|error| gpu::blame_fault(device, error))?;
        gpu::synchronize(device)?;
        self.guards.inspect().and_then(|()| outputs.inspect())?;
        reference.judge(
            &answers,
            std::array::from_fn(|index| if index < 2 { self.passes != Passes::Backward } else { wanted[index - 2] }),
        )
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
