//! A case's tensors in guarded memory on an implementation's device, and one judged call on them.

use tch::Tensor;

use super::{
    Agreement, Passes, Reference,
    guard::{Guards, MARGIN, Misaligned},
    reference::Scope,
};
use crate::{
    Result, interrupt,
    op::{Attempt, Call, Case, Implementation, Op, Role, Route, StreamTest},
};

/// How the tensors lie in memory.
#[derive(Clone, Copy, Default)]
pub struct Layout<'a> {
    pub misaligned: Misaligned<'a>,
    pub strided_gradients: bool,
    pub strided_arguments: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Direct,
    Autograd,
    Interleaved,
    Streams(StreamTest),
}

pub struct Stage<'a> {
    implementation: &'a dyn Implementation,
    op: &'a dyn Op,
    guards: Guards<'a>,
    case: Case,
    misaligned: Misaligned<'a>,
    passes: Passes,
}

impl<'a> Stage<'a> {
    pub fn new(
        implementation: &'a dyn Implementation,
        op: &'a dyn Op,
        case: &Case,
        layout: Layout<'a>,
        passes: Passes,
    ) -> Result<Self> {
        let guards =
            Guards::new(layout.misaligned, if implementation.abilities().checks_allocations { 0 } else { MARGIN });
        let case = case.map(|name, tensor| {
            let copy = |values: &Tensor| guards.input(name, values, implementation.device());
            match op.signature().role(name) {
                None if layout.strided_gradients && is_constant(tensor)? => {
                    Ok(copy(&tensor.f_reshape(-1)?.f_select(0, 0)?)?.f_expand_as(tensor)?)
                }
                None if layout.strided_gradients => strided(tensor, copy),
                Some(Role::Argument) if layout.strided_arguments => strided(tensor, copy),
                _ => copy(tensor),
            }
        })?;
        Ok(Self { implementation, op, guards, case, misaligned: layout.misaligned, passes })
    }

    pub fn refill(&mut self, case: &Case) -> Result<&Self> {
        for ((_, target), (_, values)) in self.case.tensors().zip(case.tensors()) {
            target.shallow_clone().f_copy_(values)?;
        }
        self.guards.accept_inputs().map(|()| &*self)
    }

    /// The guards' verdict if they are broken, and one for each answer.
    pub fn call(&self, reference: &Reference, wanted: &[&str], way: Way) -> Attempt<Vec<Attempt<Agreement>>> {
        interrupt::check()?;
        let results = Guards::new(self.misaligned, MARGIN);
        let allocations = self.guards.allocations();
        let route = match way {
            Way::Direct => Route::Direct(&results),
            Way::Autograd => Route::Autograd,
            Way::Interleaved => Route::Interleaved,
            Way::Streams(test) => Route::Streams(test),
        };
        let call = Call { case: &self.case, allocations: Some(&allocations), wanted, route };
        let answers = self.implementation.call(&call)?;
        let broken = self.guards.inspect().and_then(|()| results.inspect()).err();
        // The call may have shown that it has no backward.
        let wanted = if self.implementation.has_backward() { wanted } else { &[] };
        let scope = Scope { passes: self.passes, wanted, is_on_gpu: self.implementation.target().is_some() };
        let own = self.op.own_implementation().filter(|_| broken.is_none());
        let own_answers = || own?.call(&Call { wanted, route: Route::Autograd, ..call }).ok();
        let verdicts = reference.judge_beside(&answers, scope, own_answers);
        Ok(broken.map(Err).into_iter().chain(verdicts).collect())
    }
}

fn is_constant(tensor: &Tensor) -> Result<bool> {
    Ok(tensor.numel() > 0 && tensor.f_equal(&tensor.f_reshape(-1)?.f_select(0, 0)?.f_expand_as(tensor)?)?)
}

/// The same values, transposed in memory, or in every second element where there is nothing to transpose.
fn strided(tensor: &Tensor, copy: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    if tensor.dim() >= 2 {
        return Ok(copy(&tensor.f_transpose(0, -1)?)?.f_transpose(0, -1)?);
    }
    Ok(copy(&Tensor::f_stack(&[tensor, &tensor.f_zeros_like()?], -1)?)?.f_select(-1, 0)?)
}
