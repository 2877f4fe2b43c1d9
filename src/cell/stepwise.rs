//! Runs steps and sequences with kernels that do one step, leaving a sequence's large products to libtorch.

use tch::Tensor;

use super::{Backward, Call, Forward, PerInput, Shape};
use crate::Result;

/// One step. The fields are those of `LltmForward` in `kernels/lltm.h`.
#[derive(Clone, Copy)]
pub struct StepForward<'a> {
    pub shape: Shape,
    /// Absent in a sequence, where `bias` is `[B, 3S]` and holds the projected input.
    pub input: Option<&'a Tensor>,
    pub weights: &'a Tensor,
    pub bias: &'a Tensor,
    pub old_h: &'a Tensor,
    pub old_cell: &'a Tensor,
    pub new_h: &'a Tensor,
    pub new_cell: &'a Tensor,
    pub saved: Option<&'a Tensor>,
}

/// One step. The fields are those of `LltmBackward` in `kernels/lltm.h`.
#[derive(Clone, Copy)]
pub struct StepBackward<'a> {
    pub shape: Shape,
    pub input: Option<&'a Tensor>,
    pub weights: &'a Tensor,
    pub old_h: &'a Tensor,
    pub saved: &'a Tensor,
    pub grad_h: Option<&'a Tensor>,
    pub grad_h_later: Option<&'a Tensor>,
    pub grad_cell: Option<&'a Tensor>,
    pub d_gates: &'a Tensor,
    pub gradients: PerInput<Option<&'a Tensor>>,
}

pub trait Step {
    fn forward(&self, call: &Call, step: StepForward) -> Result<()>;
    fn backward(&self, call: &Call, step: StepBackward) -> Result<()>;
}

pub fn forward(kernels: &dyn Step, call: &Call, inputs: PerInput<&Tensor>, save: bool) -> Result<Forward> {
    let PerInput { input, weights, bias, old_h, old_cell } = inputs;
    let shape = call.problem.shape;
    let outputs = call.empty_outputs(save)?;
    let (new_h, new_cell, saved) = (&outputs.new_h, &outputs.new_cell, outputs.saved.as_ref());
    let whole = StepForward { shape, input: Some(input), weights, bias, old_h, old_cell, new_h, new_cell, saved };
    let Some(steps) = shape.steps else {
        kernels.forward(call, whole)?;
        return Ok(outputs);
    };

    let (recurrent, projection) = split_weights(weights, shape)?;
    let recurrent = recurrent.f_contiguous()?;
    let projected = bias.f_addmm(&flatten(input)?, &projection.f_tr()?)?;
    let spare_cell = call.empty("new_cell", &[shape.batch, shape.state])?;
    // Steps alternate between the two buffers, in such a way that the last step writes `new_cell`.
    let cell_after = |time: usize| if (steps - time) % 2 == 1 { new_cell } else { &spare_cell };
    let mut previous_h = old_h.shallow_clone();
    for time in 0..steps {
        let (step_h, step_saved) = (at(new_h, time)?, saved.map(|saved| at(saved, time)).transpose()?);
        let step = StepForward {
            shape: Shape::new(shape.batch, 0, shape.state),
            input: None,
            weights: &recurrent,
            bias: &projected.f_narrow(0, (time * shape.batch) as i64, shape.batch as i64)?,
            old_h: &previous_h,
            old_cell: time.checked_sub(1).map_or(old_cell, cell_after),
            new_h: &step_h,
            new_cell: cell_after(time),
            saved: step_saved.as_ref(),
        };
        kernels.forward(call, step)?;
        previous_h = step_h;
    }
    Ok(outputs)
}

pub fn backward(kernels: &dyn Step, call: &Call, pass: Backward) -> Result<PerInput<Option<Tensor>>> {
    let Backward { input, weights, old_h, saved, grad_h, grad_cell, .. } = pass;
    let shape = call.problem.shape;
    let gradients = call.empty_gradients(pass.wanted)?;
    let d_gates = call.empty("d_gates", &shape.per_step(3 * shape.state))?;
    let whole = StepBackward {
        shape,
        input: Some(input),
        weights,
        old_h,
        saved,
        grad_h,
        grad_h_later: None,
        grad_cell,
        d_gates: &d_gates,
        gradients: gradients.each_ref().map(Option::as_ref),
    };
    if shape.steps.is_none() {
        kernels.backward(call, whole)?;
    } else {
        backward_through_time(kernels, call, whole)?;
        sequence_products(whole, pass.new_h)?;
    }
    Ok(gradients)
}

/// Fills `d_gates`, `d_old_h` and `d_old_cell`.
fn backward_through_time(kernels: &dyn Step, call: &Call, whole: StepBackward) -> Result<()> {
    let shape = whole.shape;
    let recurrent = split_weights(whole.weights, shape)?.0.f_contiguous()?;
    // A step reads the gradients that the step after it wrote, so even and odd steps write to different buffers.
    let buffer = |name| call.empty(name, &[shape.batch, shape.state]);
    let (even_h, odd_h) = (buffer("d_old_h")?, buffer("d_old_h")?);
    let (even_cell, odd_cell) = (buffer("d_old_cell")?, buffer("d_old_cell")?);
    let (mut grad_h_later, mut grad_cell) = (None, whole.grad_cell);
    for time in (0..shape.step_count()).rev() {
        let (d_old_h, d_old_cell) = match time {
            0 => (whole.gradients.old_h, whole.gradients.old_cell),
            _ if time % 2 == 0 => (Some(&even_h), Some(&even_cell)),
            _ => (Some(&odd_h), Some(&odd_cell)),
        };
        let grad_h = whole.grad_h.map(|grad_h| at(grad_h, time)).transpose()?;
        let step = StepBackward {
            shape: Shape::new(shape.batch, 0, shape.state),
            input: None,
            weights: &recurrent,
            // It is read for `d_weights` alone, which no step is asked for.
            old_h: whole.old_h,
            saved: &at(whole.saved, time)?,
            grad_h: grad_h.as_ref(),
            grad_h_later,
            grad_cell,
            d_gates: &at(whole.d_gates, time)?,
            gradients: PerInput { old_h: d_old_h, old_cell: d_old_cell, ..PerInput::default() },
        };
        kernels.backward(call, step)?;
        (grad_h_later, grad_cell) = (d_old_h, d_old_cell);
    }
    Ok(())
}

/// `d_input`, `d_weights` and `d_bias`, each over all steps at once.
fn sequence_products(whole: StepBackward, new_h: Option<&Tensor>) -> Result<()> {
    let earlier_h = match new_h.filter(|_| whole.gradients.weights.is_some()) {
        Some(new_h) => Tensor::f_cat(&[whole.old_h, &flatten(&new_h.f_slice(0, 0, -1, 1)?)?], 0)?,
        None => whole.old_h.shallow_clone(),
    };
    let (input, d_input) = (whole.input.map(flatten).transpose()?, whole.gradients.input.map(flatten).transpose()?);
    products(StepBackward {
        input: input.as_ref(),
        old_h: &earlier_h,
        d_gates: &flatten(whole.d_gates)?,
        gradients: PerInput { input: d_input.as_ref(), old_h: None, old_cell: None, ..whole.gradients },
        ..whole
    })
}

/// Every wanted gradient that follows from `d_gates`, by libtorch.
fn products(step: StepBackward) -> Result<()> {
    let PerInput { input: d_input, weights: d_weights, bias: d_bias, old_h: d_old_h, .. } = step.gradients;
    let (recurrent, projection) = split_weights(step.weights, step.shape)?;
    for (gradient, weights) in [(d_old_h, recurrent), (d_input, projection)] {
        gradient.map(|gradient| step.d_gates.f_mm_out(gradient, &weights)).transpose()?;
    }
    if let Some(d_weights) = d_weights {
        let (transposed, (d_recurrent, d_projection)) = (step.d_gates.f_tr()?, split_weights(d_weights, step.shape)?);
        let _ = transposed.f_mm_out(&d_recurrent, step.old_h)?;
        step.input.map(|input| transposed.f_mm_out(&d_projection, input)).transpose()?;
    }
    d_bias.map(|d_bias| step.d_gates.f_sum_intlist_out(d_bias, 0, d_bias.dim() == 2, None)).transpose()?;
    Ok(())
}

/// Makes whole steps of pointwise kernels, which get each row's gates as its bias, by leaving the products to libtorch.
pub struct WithLibrary<'a>(pub &'a dyn Step);

impl Step for WithLibrary<'_> {
    fn forward(&self, call: &Call, step: StepForward) -> Result<()> {
        let gates = call.empty("gates", &[step.shape.batch, 3 * step.shape.state])?;
        let _ = step.bias.f_addmm_out(&gates, &joined(step.old_h, step.input)?, &step.weights.f_tr()?)?;
        self.0.forward(call, StepForward { input: None, bias: &gates, ..step })
    }

    fn backward(&self, call: &Call, step: StepBackward) -> Result<()> {
        self.0.backward(call, step)?;
        products(step)
    }
}

fn joined(old_h: &Tensor, input: Option<&Tensor>) -> Result<Tensor> {
    Ok(input.map_or_else(|| Ok(old_h.shallow_clone()), |input| Tensor::f_cat(&[old_h, input], 1))?)
}

/// The columns that multiply `old_h`, and those that multiply `input`.
fn split_weights(weights: &Tensor, shape: Shape) -> Result<(Tensor, Tensor)> {
    let state = shape.state as i64;
    Ok((weights.f_narrow(1, 0, state)?, weights.f_narrow(1, state, shape.features as i64)?))
}

fn at(tensor: &Tensor, time: usize) -> Result<Tensor> {
    Ok(tensor.f_select(0, time as i64)?)
}

/// `[T, B, N]` as `[T * B, N]`.
fn flatten(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_flatten(0, 1)?)
}
