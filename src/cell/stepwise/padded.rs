//! A packed batch on kernels that run the whole batch at every step.
//!
//! The padding's gates are -∞. With its input gate shut and no forget gate, a row keeps its cell state exactly. All four
//! slopes are then 0, so the gradient of that state goes back unchanged, and the padding adds to no other gradient.

use tch::Tensor;

use super::{Step, StepBackward, StepForward, flatten, products, recur_backward, recur_forward};
use crate::{
    Result,
    cell::{Call, Forward, PerInput, slab::Slab},
};

struct Padding<'a> {
    /// For the padded batch.
    call: Call<'a>,
    /// Where each packed row is among the T * B padded ones.
    places: Tensor,
}

impl<'a> Padding<'a> {
    fn new(call: &Call<'a>) -> Result<Self> {
        let timeline = call.timeline();
        let places = row_index(call, 0, |time| time * timeline.batch)?;
        Ok(Self { call: Call { packing: None, ..*call }, places })
    }

    fn pad(&self, packed: &Tensor, value: f64) -> Result<Tensor> {
        let timeline = self.call.timeline();
        let (_, width) = packed.size2()?;
        let sizes = [timeline.steps as i64, timeline.batch as i64, width];
        let padded = Tensor::f_full(sizes, value, (packed.f_kind()?, packed.device()))?;
        let _ = flatten(&padded)?.f_index_copy_(0, &self.places, packed)?;
        Ok(padded)
    }

    fn pack(&self, padded: &Tensor) -> Result<Tensor> {
        Ok(flatten(padded)?.f_index_select(0, &self.places)?)
    }
}

/// For each step from `first_time` on, as many consecutive numbers as it has rows, from `first_row(time)`.
fn row_index(call: &Call, first_time: usize, first_row: impl Fn(usize) -> usize) -> Result<Tensor> {
    let timeline = call.timeline();
    let of_step = |time| first_row(time) as i64..(first_row(time) + timeline.batch_at(time)) as i64;
    let rows: Vec<i64> = (first_time..timeline.steps).flat_map(of_step).collect();
    Ok(Tensor::f_from_slice(&rows)?.f_to_device(call.problem.device)?)
}

pub fn forward(
    kernels: &dyn Step,
    call: &Call,
    inputs: PerInput<&Tensor>,
    projected: &Tensor,
    save: bool,
) -> Result<Forward> {
    let padding = Padding::new(call)?;
    let outputs = padding.call.empty_outputs(save)?;
    let whole = StepForward::whole(call.problem.shape, inputs, &outputs);
    recur_forward(kernels, &padding.call, whole, &padding.pad(projected, f64::NEG_INFINITY)?)?;
    let saved = outputs.saved.map(|saved| padding.pack(&saved)).transpose()?;
    Ok(Forward { new_h: padding.pack(&outputs.new_h)?, new_cell: outputs.new_cell, saved })
}

pub fn backward(kernels: &dyn Step, call: &Call, packed: StepBackward, new_h: Option<&Tensor>) -> Result<()> {
    let padding = Padding::new(call)?;
    let timeline = call.timeline();
    let pad = |slab: Slab| padding.pad(&slab.tensor()?, 0.0);
    let saved = pad(packed.saved)?;
    let grad_h = packed.grad_h.map(pad).transpose()?;
    let d_gates = call.empty("d_gates", &padding.call.per_step(3 * packed.shape.state))?;
    let saved = Slab::from(&saved);
    let grad_h = grad_h.as_ref().map(Slab::from);
    recur_backward(kernels, &padding.call, StepBackward { saved, grad_h, d_gates: (&d_gates).into(), ..packed })?;
    let _ = flatten(&d_gates)?.f_index_select_out(&packed.d_gates.tensor()?, 0, &padding.places)?;

    let mut earlier_h = packed.old_h.tensor()?;
    if let Some(new_h) = new_h.filter(|_| packed.gradients.weights.is_some()) {
        let rows_before = row_index(call, 1, |time| timeline.first_row(time - 1))?;
        earlier_h = Tensor::f_cat(&[earlier_h, new_h.f_index_select(0, &rows_before)?], 0)?;
    }
    let gradients = PerInput { old_h: None, old_cell: None, ..packed.gradients };
    products(StepBackward { old_h: (&earlier_h).into(), gradients, ..packed })
}
