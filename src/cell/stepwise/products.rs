//! A step's matrix products, by libtorch.

use super::{Step, StepBackward, StepForward, library, split_columns};
use crate::{
    Result,
    cell::{Call, PerInput, slab::Slab},
};

/// The pointwise kernel sums the bias's gradient in one block for each few columns. Past this batch, a launch of
/// libtorch's takes less.
const MOST_JOINED_BIAS_ROWS: usize = 1024;

/// Makes whole steps of pointwise kernels, which get each row's gates as its bias, by leaving the products to libtorch.
pub struct WithLibrary<'a>(pub &'a dyn Step);

impl Step for WithLibrary<'_> {
    fn forward(&self, call: &Call, step: StepForward) -> Result<()> {
        let (weights, bias, old_h) = (step.weights.tensor()?, step.bias.tensor()?, step.old_h.tensor()?);
        let (recurrent, projection) = split_columns(&weights, step.shape)?;
        let with_recurrent_part = |gates| library::add_product(&gates, &old_h, &recurrent.f_tr()?).map(|()| gates);
        let gates = match Slab::tensor_if_any(step.input)? {
            // Two products would round the gates twice.
            Some(input) if call.problem.dtype.is_16_bit() => {
                library::biased_product(&bias, &library::join(&old_h, &input, 1)?, &weights.f_tr()?)?
            }
            Some(input) => with_recurrent_part(library::biased_product(&bias, &input, &projection.f_tr()?)?)?,
            // In a sequence, the bias is this step's projected input, which nothing else reads.
            None => with_recurrent_part(bias)?,
        };
        self.0.forward(call, StepForward { input: None, bias: (&gates).into(), ..step })
    }

    fn backward(&self, call: &Call, mut step: StepBackward) -> Result<()> {
        let shape = step.shape;
        let is_joined = self.0.joins() && step.gradients.weights.is_some();
        let joined = is_joined.then(|| call.empty("joined", &[shape.batch, shape.depth()])).transpose()?;
        let bias = step.gradients.bias.take_if(|_| self.0.joins() && shape.batch <= MOST_JOINED_BIAS_ROWS);
        let step = StepBackward { joined: joined.as_ref().map(Slab::from), ..step };
        let gradients = PerInput { old_cell: step.gradients.old_cell, bias, ..PerInput::default() };
        self.0.backward(call, StepBackward { gradients, ..step })?;
        gradients_from_gates(step)
    }

    fn reads_weights_by_stride(&self) -> bool {
        true
    }
}

/// Every wanted gradient that follows from `d_gates`.
pub fn gradients_from_gates(step: StepBackward) -> Result<()> {
    let PerInput { input: d_input, weights: d_weights, bias: d_bias, old_h: d_old_h, .. } =
        step.gradients.try_map(Slab::tensor_if_any)?;
    let d_gates = step.d_gates.tensor()?;
    let weights = step.weights.tensor()?;
    let (recurrent, projection) = split_columns(&weights, step.shape)?;
    for (gradient, weights) in
        [(Slab::tensor_if_any(step.d_joined)?, weights), (d_old_h, recurrent), (d_input, projection)]
    {
        gradient.map(|gradient| library::product(&gradient, &d_gates, &weights)).transpose()?;
    }
    if let Some(d_weights) = d_weights {
        let (d_recurrent, d_projection) = split_columns(&d_weights, step.shape)?;
        let parts = match step.joined {
            Some(joined) => vec![(d_weights, Some(joined))],
            None => vec![(d_recurrent, Some(step.old_h)), (d_projection, step.input)],
        };
        let transposed = d_gates.f_tr()?;
        for (gradient, operand) in parts {
            Slab::tensor_if_any(operand)?
                .map(|operand| library::product(&gradient, &transposed, &operand))
                .transpose()?;
        }
    }
    d_bias.map(|d_bias| library::sum_rows(&d_bias, &d_gates)).transpose()?;
    Ok(())
}
