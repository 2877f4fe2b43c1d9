//! The hand-derived backward in tensor ops, as in the tutorial's C++. This is `cpp` on a GPU.

use tch::Tensor;

use super::{
    Backward, Call, Forward, Fused, PerInput,
    slab::Slab,
    stepwise::{self, Step, StepBackward, StepForward, WithLibrary},
};
use crate::Result;

pub struct TensorOps;

impl Fused for TensorOps {
    fn forward(&self, call: &Call, inputs: PerInput<&Tensor>, save: bool) -> Result<Forward> {
        stepwise::forward(&WithLibrary(self), call, inputs, save)
    }

    fn backward(&self, call: &Call, pass: Backward) -> Result<PerInput<Option<Tensor>>> {
        stepwise::backward(&WithLibrary(self), call, pass)
    }
}

/// It saves the slopes that `kernels/gates.cuh` describes.
impl Step for TensorOps {
    fn forward(&self, call: &Call, step: StepForward) -> Result<()> {
        let wide = call.problem.dtype.of_sums().kind();
        let gates = step.bias.tensor()?.f_to_kind(wide)?.f_chunk(3, 1)?;
        let input_gate = gates[0].f_sigmoid()?;
        let output_gate = gates[1].f_sigmoid()?;
        let candidate = gates[2].f_elu()?;
        let old_cell = step.old_cell.tensor()?;
        let mut new_cell = step.new_cell.tensor()?;
        let squashed = if new_cell.kind() == wide {
            old_cell.f_addcmul_out(&new_cell, &candidate, &input_gate)?.f_tanh()?
        } else {
            let unrounded = old_cell.f_addcmul(&candidate, &input_gate)?;
            new_cell.f_copy_(&unrounded)?;
            unrounded.f_tanh()?
        };
        let _ = squashed.f_mul_out(&step.new_h.tensor()?, &output_gate)?;
        let Some(saved) = Slab::tensor_if_any(step.saved)? else { return Ok(()) };
        let slopes = saved.f_chunk(4, 1)?;
        let _ = Tensor::f_sigmoid_backward_grad_input(&slopes[0], &candidate, &input_gate)?;
        let _ = Tensor::f_sigmoid_backward_grad_input(&slopes[1], &squashed, &output_gate)?;
        let _ = Tensor::f_elu_backward_grad_input(&slopes[2], &input_gate, 1, 1, 1, false, &gates[2])?;
        let _ = Tensor::f_tanh_backward_grad_input(&slopes[3], &output_gate, &squashed)?;
        Ok(())
    }

    fn backward(&self, _: &Call, step: StepBackward) -> Result<()> {
        let slopes = step.saved.tensor()?.f_chunk(4, 1)?;
        let d_gates = step.d_gates.tensor()?.f_chunk(3, 1)?;
        let d_h = match (Slab::tensor_if_any(step.grad_h)?, Slab::tensor_if_any(step.grad_h_later)?) {
            (Some(own), Some(later)) => own.f_to_kind(slopes[0].kind())?.f_add(&later)?,
            (Some(only), None) | (None, Some(only)) => only,
            (None, None) => slopes[0].f_zeros_like()?,
        };
        let d_cell = match Slab::tensor_if_any(step.grad_cell)? {
            Some(grad_cell) => grad_cell.f_addcmul(&d_h, &slopes[3])?,
            None => d_h.f_mul(&slopes[3])?,
        };
        for ((incoming, slope), d_gate) in [&d_cell, &d_h, &d_cell].into_iter().zip(&slopes).zip(&d_gates) {
            let _ = incoming.f_mul_out(d_gate, slope)?;
        }
        Ok(Slab::tensor_if_any(step.gradients.old_cell)?
            .map_or(Ok(()), |mut d_old_cell| d_old_cell.f_copy_(&d_cell))?)
    }
}
