//! A sequence: products over all of its steps, around a recurrence that runs in one launch or step by step.
//!
//! A step reads what the one before it wrote, so even and odd steps write to different halves of a buffer. In a packed
//! batch a step has only the rows that are still running, and leaves the rest of its half alone.

use tch::Tensor;

use super::{Step, StepBackward, StepForward, library, products::gradients_from_gates, split_columns, upload};
use crate::{
    Result,
    cell::{Call, PerInput, Shape, slab::Slab},
};

pub fn forward(kernels: &dyn Step, call: &Call, whole: StepForward, input: &Tensor) -> Result<()> {
    let shape = whole.shape;
    let (_, projection) = split_columns(&whole.weights.tensor()?, shape)?;
    let sizes: Vec<i64> = call.per_step(3 * shape.state).into_iter().map(|size| size as i64).collect();
    let projected = library::biased_product(&whole.bias.tensor()?, &as_rows(input)?, &projection.f_tr()?)?;
    let projected = projected.f_view(&sizes[..])?;
    let whole = StepForward { input: None, bias: (&projected).into(), ..whole };
    if kernels.forward_sequence(call, whole)? { Ok(()) } else { forward_by_steps(kernels, call, whole) }
}

pub fn backward(kernels: &dyn Step, call: &Call, whole: StepBackward, new_h: Option<&Tensor>) -> Result<()> {
    if !kernels.backward_sequence(call, whole)? {
        backward_by_steps(kernels, call, whole)?;
    }
    let earlier_h = match new_h.filter(|_| whole.gradients.weights.is_some()) {
        Some(new_h) => library::join(&whole.old_h.tensor()?, &rows_with_a_later_step(call, new_h)?, 0)?,
        None => whole.old_h.tensor()?,
    };
    let flat = |slab: Slab| as_rows(&slab.tensor()?);
    let input = whole.input.map(flat).transpose()?;
    let d_input = whole.gradients.input.map(flat).transpose()?;
    gradients_from_gates(StepBackward {
        input: input.as_ref().map(Slab::from),
        old_h: (&earlier_h).into(),
        d_gates: (&flat(whole.d_gates)?).into(),
        gradients: PerInput { input: d_input.as_ref().map(Slab::from), old_h: None, old_cell: None, ..whole.gradients },
        ..whole
    })
}

fn forward_by_steps(kernels: &dyn Step, call: &Call, whole: StepForward) -> Result<()> {
    let Shape { batch, state, .. } = whole.shape;
    let timeline = call.timeline();
    let recurrent = recurrent_weights(kernels, whole.weights, whole.shape)?;
    let cells = call.empty_wide("new_cell", &[2, batch, state])?;
    let mut old_h = whole.old_h;
    let mut old_cell = whole.old_cell;
    for time in 0..timeline.steps {
        let rows = timeline.batch_at(time);
        let ends_all = time + 1 == timeline.steps && rows == batch;
        let step = StepForward {
            shape: Shape { batch: rows, ..whole.shape.of_recurrence() },
            input: None,
            weights: (&recurrent).into(),
            bias: whole.bias.during(timeline, time),
            old_h: old_h.first_rows(rows),
            old_cell: old_cell.first_rows(rows),
            new_h: whole.new_h.during(timeline, time),
            new_cell: if ends_all { whole.new_cell } else { Slab::from(&cells).at(time % 2).first_rows(rows) },
            saved: whole.saved.map(|saved| saved.during(timeline, time)),
        };
        kernels.forward(call, step)?;
        (old_h, old_cell) = (step.new_h, step.new_cell);
    }
    if timeline.batch_at(timeline.steps - 1) < batch {
        let last = upload(call, (0..batch).map(|row| (timeline.length(row) - 1) % 2 * batch + row))?;
        library::fill(&whole.new_cell.tensor()?, Some(&library::select_rows(&as_rows(&cells)?, &last)?))?;
    }
    Ok(())
}

/// Fills `d_gates`, `d_old_h` and `d_old_cell`.
fn backward_by_steps(kernels: &dyn Step, call: &Call, whole: StepBackward) -> Result<()> {
    let Shape { batch, state, .. } = whole.shape;
    let timeline = call.timeline();
    let recurrent = recurrent_weights(kernels, whole.weights, whole.shape)?;
    let d_h = call.empty("d_old_h", &[2, batch, state])?;
    let d_cell = call.empty_wide("d_old_cell", &[2, batch, state])?;
    let is_ragged = timeline.batch_at(timeline.steps - 1) < batch;
    if is_ragged {
        // A row's last step finds these, in whichever half it reads.
        library::fill(&d_h, None)?;
        library::fill(&d_cell, Slab::tensor_if_any(whole.grad_cell)?.as_ref())?;
    }
    for time in (0..timeline.steps).rev() {
        let rows = timeline.batch_at(time);
        let halves = |time: usize| [&d_h, &d_cell].map(|both| Some(Slab::from(both).at(time % 2).first_rows(rows)));
        let [d_old_h, d_old_cell] =
            if time == 0 { [whole.gradients.old_h, whole.gradients.old_cell] } else { halves(time) };
        let has_later = is_ragged || time + 1 < timeline.steps;
        let [grad_h_later, grad_cell] = if has_later { halves(time + 1) } else { [None, whole.grad_cell] };
        let step = StepBackward {
            shape: Shape { batch: rows, ..whole.shape.of_recurrence() },
            input: None,
            weights: (&recurrent).into(),
            // It is read for `d_weights` alone, which no step is asked for.
            old_h: whole.old_h.first_rows(rows),
            saved: whole.saved.during(timeline, time),
            grad_h: whole.grad_h.map(|grad_h| grad_h.during(timeline, time)),
            grad_h_later,
            grad_cell,
            d_gates: whole.d_gates.during(timeline, time),
            gradients: PerInput { old_h: d_old_h, old_cell: d_old_cell, ..PerInput::default() },
            ..whole
        };
        kernels.backward(call, step)?;
    }
    Ok(())
}

fn recurrent_weights(kernels: &dyn Step, weights: Slab, shape: Shape) -> Result<Tensor> {
    let (recurrent, _) = split_columns(&weights.tensor()?, shape)?;
    if kernels.reads_weights_by_stride() { Ok(recurrent) } else { library::dense(&recurrent) }
}

/// What the steps after the first have as their `old_h`.
fn rows_with_a_later_step(call: &Call, new_h: &Tensor) -> Result<Tensor> {
    let timeline = call.timeline();
    if !timeline.is_packed() {
        return as_rows(&new_h.f_slice(0, 0, -1, 1)?);
    }
    let of_step = |time| timeline.first_row(time - 1)..timeline.first_row(time - 1) + timeline.batch_at(time);
    library::select_rows(new_h, &upload(call, (1..timeline.steps).flat_map(of_step))?)
}

/// With all axes but the last as one.
fn as_rows(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_flatten(0, -2)?)
}

#[cfg(test)]
mod tests {
    use tch::{Device, Kind, Tensor};

    use crate::cell::{Backward, Call, Fused, Packing, PerInput, Problem, Settings, cpu, tensor_ops::TensorOps};

    #[test]
    fn a_packed_batch_by_steps_agrees_with_the_cpus_kernels() {
        let packing = Packing::new(&Tensor::from_slice(&[5_i64, 4, 2, 2, 1])).unwrap();
        for (kind, tolerance) in [(Kind::Double, 1e-12), (Kind::BFloat16, 0.05)] {
            let waves = |rows: i64, columns: i64| {
                let angles = Tensor::arange(rows * columns, (Kind::Double, Device::Cpu)) * 1.7;
                (angles.square().sin() / 2).view([rows, columns]).to_kind(kind)
            };
            let tensors =
                [(14, 3), (12, 7), (1, 12), (5, 4), (5, 4), (14, 4)].map(|(rows, columns)| waves(rows, columns));
            let [input, weights, bias, old_h, old_cell, grad_h] = tensors.each_ref();
            let inputs = PerInput { input, weights, bias, old_h, old_cell };
            let call =
                Call { packing: Some(&packing), ..Call::new(Problem::packed_as(inputs, Some(&packing)).unwrap()) };
            let answers = |kernels: &dyn Fused| {
                let found = call.forward(kernels, inputs, true).unwrap();
                let (saved, new_h) = (found.saved.as_ref().unwrap(), Some(&found.new_h));
                let (grad_h, grad_cell, wanted) = (Some(grad_h), Some(old_h), PerInput::all(true));
                let pass = Backward { input, weights, old_h, saved, new_h, grad_h, grad_cell, wanted };
                call.backward(kernels, pass).unwrap().into_iter().flatten().chain([found.new_h, found.new_cell])
            };
            for (ours, theirs) in answers(&TensorOps).zip(answers(&cpu::Kernels::new(&Settings::default()).unwrap())) {
                assert!(ours.allclose(&theirs, tolerance, tolerance, false), "{ours} {theirs}");
            }
        }
    }
}
