//! 16-bit tensors on kernels that have only f32.

use tch::Tensor;

use super::{
    Backward, Call, Forward, Fused, PerInput, Problem, Shape,
    slab::Slab,
    stepwise::{Step, StepBackward, StepForward},
};
use crate::Result;

/// Converts what goes in, and rounds what comes out.
pub struct Widened<'a, K>(pub &'a K);

fn wide<'a>(call: &Call<'a>) -> Call<'a> {
    Call { problem: Problem { dtype: call.problem.dtype.of_sums(), ..call.problem }, allocator: None, ..*call }
}

/// The memory comes from the pool, since faulting in a new copy of the weights takes longer than converting them.
fn widened<'a>(wide: &Call, slab: impl Into<Slab<'a>>) -> Result<Tensor> {
    let tensor = slab.into().tensor()?;
    if tensor.f_kind()? == wide.problem.dtype.kind() {
        Ok(tensor)
    } else {
        converted(wide, "a widened tensor", &tensor)
    }
}

fn converted(call: &Call, name: &'static str, values: &Tensor) -> Result<Tensor> {
    let mut tensor = call.empty(name, &values.size().iter().map(|&size| size as usize).collect::<Vec<_>>())?;
    tensor.f_copy_(values)?;
    Ok(tensor)
}

impl<K: Fused> Fused for Widened<'_, K> {
    fn forward(&self, call: &Call, inputs: PerInput<&Tensor>, save: bool) -> Result<Forward> {
        let wide = wide(call);
        let inputs = inputs.try_map(|tensor| widened(&wide, tensor))?;
        let Forward { new_h, new_cell, saved } = self.0.forward(&wide, inputs.each_ref(), save)?;
        Ok(Forward {
            new_h: converted(call, "new_h", &new_h)?,
            new_cell: converted(call, "new_cell", &new_cell)?,
            saved,
        })
    }

    fn backward(&self, call: &Call, pass: Backward) -> Result<PerInput<Option<Tensor>>> {
        let wide = wide(call);
        let widen = |tensor: &Tensor| widened(&wide, tensor);
        let [new_h, grad_h, grad_cell] =
            [pass.new_h, pass.grad_h, pass.grad_cell].map(|one| one.map(widen).transpose());
        let new_h = new_h?;
        let grad_h = grad_h?;
        let grad_cell = grad_cell?;
        let pass = Backward {
            input: &widen(pass.input)?,
            weights: &widen(pass.weights)?,
            old_h: &widen(pass.old_h)?,
            new_h: new_h.as_ref(),
            grad_h: grad_h.as_ref(),
            grad_cell: grad_cell.as_ref(),
            ..pass
        };
        let named = PerInput::GRADIENT_NAMES.zip(self.0.backward(&wide, pass)?);
        named.try_map(|(name, gradient)| gradient.map(|gradient| converted(call, name, &gradient)).transpose())
    }
}

/// The pointwise half of a step, between libtorch's 16-bit products. It reads no weights and no `old_h`.
impl<K: Step> Step for Widened<'_, K> {
    fn forward(&self, call: &Call, step: StepForward) -> Result<()> {
        let wide = wide(call);
        let sizes = [step.shape.batch, step.shape.state];
        let bias = widened(&wide, step.bias)?;
        let old_cell = widened(&wide, step.old_cell)?;
        let new_h = wide.empty("new_h", &sizes)?;
        let new_cell = wide.empty("new_cell", &sizes)?;
        let [bias, old_cell, wide_h, wide_cell] = [&bias, &old_cell, &new_h, &new_cell].map(Slab::from);
        self.0.forward(&wide, StepForward { bias, old_cell, new_h: wide_h, new_cell: wide_cell, ..step })?;
        step.new_h.tensor()?.f_copy_(&new_h)?;
        Ok(step.new_cell.tensor()?.f_copy_(&new_cell)?)
    }

    fn backward(&self, call: &Call, step: StepBackward) -> Result<()> {
        let wide = wide(call);
        let Shape { batch, state, .. } = step.shape;
        let widen = |slab: Option<Slab>| slab.map(|slab| widened(&wide, slab)).transpose();
        let incoming = [widen(step.grad_h)?, widen(step.grad_h_later)?, widen(step.grad_cell)?];
        let [grad_h, grad_h_later, grad_cell] = incoming.each_ref().map(|one| one.as_ref().map(Slab::from));
        let d_gates = wide.empty("d_gates", &[batch, 3 * state])?;
        let d_old_cell = wide.empty("d_old_cell", &[batch, state])?;
        let gradients = PerInput { old_cell: Some((&d_old_cell).into()), ..PerInput::default() };
        self.0.backward(
            &wide,
            StepBackward { grad_h, grad_h_later, grad_cell, d_gates: (&d_gates).into(), gradients, ..step },
        )?;
        Slab::tensor_if_any(step.gradients.old_cell)?.map(|mut target| target.f_copy_(&d_old_cell)).transpose()?;
        Ok(step.d_gates.tensor()?.f_copy_(&d_gates)?)
    }
}
