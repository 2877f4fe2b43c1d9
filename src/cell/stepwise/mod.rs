//! Runs steps and sequences with kernels that do the recurrence, leaving a sequence's large products to libtorch.

mod library;
mod padded;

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
}

pub trait Step {
    fn forward(&self, call: &Call, step: StepForward) -> Result<()>;
    fn backward(&self, call: &Call, step: StepBackward) -> Result<()>;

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
    let shape = call.problem.shape;
    let project = |input: &Tensor| -> Result<Tensor> {
        library::biased_product(inputs.bias, input, &split_weights(inputs.weights, shape)?.1.f_tr()?)
    };
    if call.packing.is_some() {
        return padded::forward(kernels, call, inputs, &project(inputs.input)?, save);
    }
    let outputs = call.empty_outputs(save)?;
    let whole = StepForward::whole(shape, inputs, &outputs);
    match shape.steps {
        None => kernels.forward(call, whole)?,
        Some(steps) => {
            let sizes = [steps, shape.batch, 3 * shape.state].map(|size| size as i64);
            recur_forward(kernels, call, whole, &project(&flatten(inputs.input)?)?.f_view(sizes)?)?;
        }
    }
    Ok(outputs)
}

/// `projected` is the input's part of the gates, with the bias, as `[T, B, 3S]`.
fn recur_forward(kernels: &dyn Step, call: &Call, whole: StepForward, projected: &Tensor) -> Result<()> {
    let whole = StepForward { input: None, bias: projected.into(), ..whole };
    if kernels.forward_sequence(call, whole)? {
        return Ok(());
    }
    let shape = whole.shape;
    let steps = whole.shape.step_count();
    let recurrent = library::dense(&split_weights(&whole.weights.tensor()?, shape)?.0)?;
    // A step reads what the one before it wrote, so even and odd steps write to different buffers.
    let buffer = || call.empty_wide("new_cell", &[shape.batch, shape.state]);
    let cells = [buffer()?, buffer()?];
    let mut old_h = whole.old_h;
    let mut old_cell = whole.old_cell;
    for time in 0..steps {
        let step = StepForward {
            shape: shape.of_recurrence(),
            input: None,
            weights: (&recurrent).into(),
            bias: whole.bias.at(time),
            old_h,
            old_cell,
            new_h: whole.new_h.at(time),
            new_cell: if time + 1 == steps { whole.new_cell } else { (&cells[time % 2]).into() },
            saved: whole.saved.map(|saved| saved.at(time)),
        };
        kernels.forward(call, step)?;
        (old_h, old_cell) = (step.new_h, step.new_cell);
    }
    Ok(())
}

pub fn backward(kernels: &dyn Step, call: &Call, pass: Backward) -> Result<PerInput<Option<Tensor>>> {
    let shape = call.problem.shape;
    let gradients = call.empty_gradients(pass.wanted)?;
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
    };
    if call.packing.is_some() {
        padded::backward(kernels, call, whole, pass.new_h)?;
    } else if shape.steps.is_some() {
        recur_backward(kernels, call, whole)?;
        sequence_products(whole, pass.new_h)?;
    } else {
        kernels.backward(call, whole)?;
    }
    Ok(gradients)
}

/// Fills `d_gates`, `d_old_h` and `d_old_cell`.
fn recur_backward(kernels: &dyn Step, call: &Call, whole: StepBackward) -> Result<()> {
    if kernels.backward_sequence(call, whole)? {
        return Ok(());
    }
    let shape = whole.shape;
    let recurrent = library::dense(&split_weights(&whole.weights.tensor()?, shape)?.0)?;
    let sizes = [shape.batch, shape.state];
    let buffers = || Ok::<_, crate::Error>((call.empty("d_old_h", &sizes)?, call.empty_wide("d_old_cell", &sizes)?));
    let buffers = [buffers()?, buffers()?];
    let mut grad_h_later = None;
    let mut grad_cell = whole.grad_cell;
    for time in (0..shape.step_count()).rev() {
        let (d_old_h, d_old_cell) = match &buffers[time % 2] {
            _ if time == 0 => (whole.gradients.old_h, whole.gradients.old_cell),
            (d_h, d_cell) => (Some(d_h.into()), Some(d_cell.into())),
        };
        let step = StepBackward {
            shape: shape.of_recurrence(),
            input: None,
            weights: (&recurrent).into(),
            // It is read for `d_weights` alone, which no step is asked for.
            old_h: whole.old_h,
            saved: whole.saved.at(time),
            grad_h: whole.grad_h.map(|grad_h| grad_h.at(time)),
            grad_h_later,
            grad_cell,
            d_gates: whole.d_gates.at(time),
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
        Some(new_h) => library::join(&whole.old_h.tensor()?, &flatten(&new_h.f_slice(0, 0, -1, 1)?)?, 0)?,
        None => whole.old_h.tensor()?,
    };
    let flat = |slab: Slab| flatten(&slab.tensor()?);
    let input = whole.input.map(flat).transpose()?;
    let d_input = whole.gradients.input.map(flat).transpose()?;
    products(StepBackward {
        input: input.as_ref().map(Slab::from),
        old_h: (&earlier_h).into(),
        d_gates: (&flat(whole.d_gates)?).into(),
        gradients: PerInput { input: d_input.as_ref().map(Slab::from), old_h: None, old_cell: None, ..whole.gradients },
        ..whole
    })
}

/// Every wanted gradient that follows from `d_gates`, by libtorch.
fn products(step: StepBackward) -> Result<()> {
    let PerInput { input: d_input, weights: d_weights, bias: d_bias, old_h: d_old_h, .. } =
        step.gradients.try_map(Slab::tensor_if_any)?;
    let d_gates = step.d_gates.tensor()?;
    let (recurrent, projection) = split_weights(&step.weights.tensor()?, step.shape)?;
    for (gradient, weights) in [(d_old_h, recurrent), (d_input, projection)] {
        gradient.map(|gradient| library::product(&gradient, &d_gates, &weights)).transpose()?;
    }
    if let Some(d_weights) = d_weights {
        let transposed = d_gates.f_tr()?;
        let (d_recurrent, d_projection) = split_weights(&d_weights, step.shape)?;
        library::product(&d_recurrent, &transposed, &step.old_h.tensor()?)?;
        Slab::tensor_if_any(step.input)?
            .map(|input| library::product(&d_projection, &transposed, &input))
            .transpose()?;
    }
    d_bias.map(|d_bias| library::sum_rows(&d_bias, &d_gates)).transpose()?;
    Ok(())
}

/// Makes whole steps of pointwise kernels, which get each row's gates as its bias, by leaving the products to libtorch.
pub struct WithLibrary<'a>(pub &'a dyn Step);

impl Step for WithLibrary<'_> {
    fn forward(&self, call: &Call, step: StepForward) -> Result<()> {
        let (recurrent, projection) = split_weights(&step.weights.tensor()?, step.shape)?;
        // In a sequence, the bias is this step's projected input, which nothing else reads.
        let gates = match step.input {
            Some(input) => library::biased_product(&step.bias.tensor()?, &input.tensor()?, &projection.f_tr()?)?,
            None => step.bias.tensor()?,
        };
        library::add_product(&gates, &step.old_h.tensor()?, &recurrent.f_tr()?)?;
        self.0.forward(call, StepForward { input: None, bias: (&gates).into(), ..step })
    }

    fn backward(&self, call: &Call, step: StepBackward) -> Result<()> {
        let gradients = PerInput { old_cell: step.gradients.old_cell, ..PerInput::default() };
        self.0.backward(call, StepBackward { gradients, ..step })?;
        products(step)
    }
}

/// The columns that multiply `old_h`, and those that multiply `input`.
fn split_weights(weights: &Tensor, shape: Shape) -> Result<(Tensor, Tensor)> {
    let state = shape.state as i64;
    Ok((weights.f_narrow(1, 0, state)?, weights.f_narrow(1, state, shape.features as i64)?))
}

/// `[T, B, N]` as `[T * B, N]`.
fn flatten(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_flatten(0, 1)?)
}
