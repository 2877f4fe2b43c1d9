//! 16-bit tensors on kernels that have only f32.

use tch::Tensor;

use super::{Backward, Call, Forward, Fused, PerInput, Problem};
use crate::Result;

/// Converts what goes in, and rounds what comes out.
pub struct Widened<'a>(pub &'a dyn Fused);

fn wide(call: &Call) -> Call<'static> {
    Call::new(Problem { dtype: call.problem.dtype.of_sums(), ..call.problem })
}

fn rounded(call: &Call, name: &'static str, values: &Tensor) -> Result<Tensor> {
    let mut tensor = call.empty(name, &values.size().iter().map(|&size| size as usize).collect::<Vec<_>>())?;
    tensor.f_copy_(values)?;
    Ok(tensor)
}

impl Fused for Widened<'_> {
    fn forward(&self, call: &Call, inputs: PerInput<&Tensor>, save: bool) -> Result<Forward> {
        let wide = wide(call);
        let inputs = inputs.try_map(|tensor| Ok(tensor.f_to_kind(wide.problem.dtype.kind())?))?;
        let Forward { new_h, new_cell, saved } = self.0.forward(&wide, inputs.each_ref(), save)?;
        Ok(Forward { new_h: rounded(call, "new_h", &new_h)?, new_cell: rounded(call, "new_cell", &new_cell)?, saved })
    }

    fn backward(&self, call: &Call, pass: Backward) -> Result<PerInput<Option<Tensor>>> {
        let wide = wide(call);
        let widen = |tensor: &Tensor| tensor.f_to_kind(wide.problem.dtype.kind());
        let [new_h, grad_h, grad_cell] =
            [pass.new_h, pass.grad_h, pass.grad_cell].map(|one| one.map(widen).transpose());
        let (new_h, grad_h, grad_cell) = (new_h?, grad_h?, grad_cell?);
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
        named.try_map(|(name, gradient)| gradient.map(|gradient| rounded(call, name, &gradient)).transpose())
    }
}
