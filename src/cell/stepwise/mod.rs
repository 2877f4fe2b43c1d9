//! Runs steps and sequences with kernels that do the recurrence, leaving a sequence's large products to libtorch.

mod library;
mod products;
mod sequence;

pub use products::WithLibrary;
use tch::Tensor;

use super::{Backward, Call, Forward, PerInput, Shape, slab::Slab};
use crate::Result;

/// One step, as `LltmForward` in `kernels/lltm.h`, or all steps of a sequence, as `LltmSequenceForward`.
#[derive(Clone, Copy)]
pub struct StepForward<'a> {
    pub shape: Shape,
    /// Absent in a sequence, where `bias` has 3S values for each row and holds the projected input.
    pub input: Option<Slab<'a>>,
    pub weights: Slab<'a>,
    pub bias: Slab<'a>,
    pub old_h: Slab<'a>,
    /// Between the steps of a sequence, the cell state and its gradient have the dtype of sums.
    pub old_cell: Slab<'a>,
    pub new_h: Slab<'a>,
    pub new_cell: Slab<'a>,
    pub saved: Option<Slab<'a>>,
}

impl<'a> StepForward<'a> {
    fn whole(shape: Shape, inputs: PerInput<&'a Tensor>, outputs: &'a Forward) -> Self {
        let PerInput { input, weights, bias, old_h, old_cell } = inputs.map(Slab::from);
        let new_h = Slab::from(&outputs.new_h);
        let new_cell = Slab::from(&outputs.new_cell);
        let saved = outputs.saved.as_ref().map(Slab::from);
        Self { shape, input: Some(input), weights, bias, old_h, old_cell, new_h, new_cell, saved }
    }
}

/// One step, as `LltmBackward`, or all steps of a sequence, as `LltmSequenceBackward`.
#[derive(Clone, Copy)]
pub struct StepBackward<'a> {
    pub shape: Shape,
    pub input: Option<Slab<'a>>,
    pub weights: Slab<'a>,
    pub old_h: Slab<'a>,
    pub saved: Slab<'a>,
    pub grad_h: Option<Slab<'a>>,
    pub grad_h_later: Option<Slab<'a>>,
    pub grad_cell: Option<Slab<'a>>,
    pub d_gates: Slab<'a>,
    pub gradients: PerInput<Option<Slab<'a>>>,
    /// For a copy of `[old_h, input]`. Only a [`Step`] that joins gets it.
    pub joined: Option<Slab<'a>>,
    /// `[d_old_h, d_input]`, in place of the two in `gradients`.
    pub d_joined: Option<Slab<'a>>,
}

pub trait Step {
    fn forward(&self, call: &Call, step: StepForward) -> Result<()>;
    fn backward(&self, call: &Call, step: StepBackward) -> Result<()>;

    /// Whether its pointwise backward also fills `joined` and `d_bias`, which saves a launch for each.
    fn joins(&self) -> bool {
        false
    }

    /// Whether a sequence's steps can do without a dense copy of the recurrent weights.
    fn reads_weights_by_stride(&self) -> bool {
        false
    }

    /// Returns whether it has run all the steps. Otherwise it has run none.
    fn forward_sequence(&self, _: &Call, _whole: StepForward) -> Result<bool> {
        Ok(false)
    }

    /// The same. It fills `d_gates`, `d_old_h` and `d_old_cell`.
    fn backward_sequence(&self, _: &Call, _whole: StepBackward) -> Result<bool> {
        Ok(false)
    }
}

pub fn forward(kernels: &dyn Step, call: &Call, inputs: PerInput<&Tensor>, save: bool) -> Result<Forward> {
    let outputs = call.empty_outputs(save)?;
    let whole = StepForward::whole(call.problem.shape, inputs, &outputs);
    match whole.shape.steps {
        None => kernels.forward(call, whole)?,
        Some(_) => sequence::forward(kernels, call, whole, inputs.input)?,
    }
    Ok(outputs)
}

pub fn backward(kernels: &dyn Step, call: &Call, pass: Backward) -> Result<PerInput<Option<Tensor>>> {
    let shape = call.problem.shape;
    let mut wanted = pass.wanted;
    let is_joined =
        kernels.joins() && shape.steps.is_none() && wanted.old_h && wanted.input && !call.needs_dense_gradients;
    let d_joined = is_joined.then(|| call.empty("d_joined", &[shape.batch, shape.depth()])).transpose()?;
    if is_joined {
        (wanted.old_h, wanted.input) = (false, false);
    }
    let mut gradients = call.empty_gradients(wanted)?;
    let d_gates = call.empty("d_gates", &call.per_step(3 * shape.state))?;
    let whole = StepBackward {
        shape,
        input: Some(pass.input.into()),
        weights: pass.weights.into(),
        old_h: pass.old_h.into(),
        saved: pass.saved.into(),
        grad_h: pass.grad_h.map(Slab::from),
        grad_h_later: None,
        grad_cell: pass.grad_cell.map(Slab::from),
        d_gates: (&d_gates).into(),
        gradients: gradients.each_ref().map(|gradient| gradient.as_ref().map(Slab::from)),
        joined: None,
        d_joined: d_joined.as_ref().map(Slab::from),
    };
    match shape.steps {
        None => kernels.backward(call, whole)?,
        Some(_) => sequence::backward(kernels, call, whole, pass.new_h)?,
    }
    if let Some(d_joined) = d_joined {
        let (d_old_h, d_input) = split_columns(&d_joined, shape)?;
        (gradients.old_h, gradients.input) = (Some(d_old_h), Some(d_input));
    }
    Ok(gradients)
}

/// As Int64, on the call's device.
pub fn upload(call: &Call, numbers: impl Iterator<Item = usize>) -> Result<Tensor> {
    let numbers: Vec<i64> = numbers.map(|number| number as i64).collect();
    Ok(Tensor::f_from_slice(&numbers)?.f_to_device(call.problem.device)?)
}

/// The columns that go with `old_h`, and those that go with `input`.
fn split_columns(matrix: &Tensor, shape: Shape) -> Result<(Tensor, Tensor)> {
    let state = shape.state as i64;
    Ok((matrix.f_narrow(1, 0, state)?, matrix.f_narrow(1, state, shape.features as i64)?))
}
