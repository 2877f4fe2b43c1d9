//! The forward pass: which kernel runs, and how threads share the work.

use tch::Tensor;

use super::{
    kernels::{
        batch_lanes, dot,
        gates::{ForwardGates, GATES, Projection, SLOPES},
        gemm::OperandB,
        matrix::Matrix,
        operands::Operands,
        panels::{Product, panel_elements},
        simd::{Real, Simd, lanes},
        stored::copy,
    },
    plan::{ForwardPlan, Method},
    tensors::{Element, dense_if_any, stored},
    threads::parallel,
};
use crate::{
    Result,
    cell::{Call, Forward, PerInput, Problem, Shape, Timeline},
};

/// It fails unless the inputs are contiguous tensors that fit the call, and its sums are `T`s.
pub fn run<T: Element, S: Simd>(
    simd: S,
    plan: ForwardPlan,
    call: &Call,
    inputs: PerInput<&Tensor>,
    save: bool,
) -> Result<Forward> {
    let PerInput { input, weights, bias, old_h, old_cell } = inputs;
    let Problem { shape, dtype, .. } = call.problem;
    let timeline = call.timeline();
    let Shape { batch, features, state, .. } = shape;
    let rows = timeline.rows();
    let outputs = call.empty_outputs(save)?;
    let packed_elements = state.div_ceil(lanes::<T, S>()) * panel_elements::<T, S>(recurrent_depth(shape, plan));
    // An allocator may do anything to any tensor, so no address is taken until all are allocated.
    let mut packed = None;
    let mut projection = None;
    let mut wide_cell = None;
    if shape.step_count() != 1 {
        packed = Some(call.empty_wide("the packed weights", &[packed_elements])?);
        projection =
            (plan.projects && !save).then(|| call.empty_wide("the projection", &[rows, GATES * state])).transpose()?;
        wide_cell = dtype.is_16_bit().then(|| call.empty_wide("the cell state", &[batch, state])).transpose()?;
    }
    let operands = Operands::<T> {
        state,
        features,
        old_h: stored(dtype, "old_h", old_h, batch, state)?,
        input: stored(dtype, "input", input, rows, features)?,
        weights: stored(dtype, "weights", weights, GATES * state, shape.depth())?,
    };
    let gates = ForwardGates {
        state,
        bias: stored(dtype, "bias", bias, 1, GATES * state)?.with_stride(0),
        old_cell: stored(dtype, "old_cell", old_cell, batch, state)?,
        new_h: stored(dtype, "new_h", &outputs.new_h, rows, state)?,
        new_cell: stored(dtype, "new_cell", &outputs.new_cell, batch, state)?,
        saved: dense_if_any("saved", outputs.saved.as_ref(), rows, SLOPES * state)?,
    };
    let projected = dense_if_any("the projection", projection.as_ref(), rows, GATES * state)?.or(gates.saved);
    let wide_cell = dense_if_any("the cell state", wide_cell.as_ref(), batch, state)?.map(Into::into);
    let pass =
        Pass { shape, plan, operands, gates: ForwardGates { new_cell: wide_cell.unwrap_or(gates.new_cell), ..gates } };
    // SAFETY: every size has been checked, and the outputs and the working tensors are new.
    unsafe {
        match dense_if_any("the packed weights", packed.as_ref(), 1, packed_elements)? {
            None => pass.step(simd),
            Some(packed) => pass.sequence(simd, timeline, packed, projected.filter(|_| plan.projects)),
        }
        wide_cell.inspect(|&wide_cell| copy(simd, wide_cell, gates.new_cell, batch, state));
    }
    Ok(outputs)
}

/// The operands and gates point at the first step's rows.
struct Pass<T> {
    shape: Shape,
    plan: ForwardPlan,
    operands: Operands<T>,
    gates: ForwardGates<T>,
}

/// The columns of `[old_h, input]` that each step of a sequence multiplies.
fn recurrent_depth(shape: Shape, plan: ForwardPlan) -> usize {
    if plan.projects { shape.state } else { shape.depth() }
}

impl<T: Real> Pass<T> {
    fn product(&self) -> Product<T> {
        let operands = self.operands;
        let blocking = self.plan.blocking;
        Product { operands, depth: 0..operands.depth(), packed: None, blocking, is_reversed: false }
    }

    /// # Safety
    /// The operands and gates have the sizes of one step of `shape`, and nothing else uses the outputs.
    unsafe fn step<S: Simd>(&self, simd: S) {
        let Self { shape, plan, operands, gates } = self;
        parallel(plan.split.parts, |part| {
            let (rows, columns) = plan.split.share(part, *shape, lanes::<T, S>());
            // SAFETY: the shares do not overlap.
            unsafe {
                match plan.method {
                    Method::Dot => dot::step(simd, operands, rows, columns, gates),
                    Method::Lanes => batch_lanes::step(simd, operands, plan.blocking, rows, columns, gates),
                    Method::Panels => self.product().run(simd, rows, columns, gates),
                }
            }
        })
    }

    /// `projected` may be `saved`: each step then overwrites its own rows with slopes.
    ///
    /// # Safety
    /// Every matrix has the size that `shape` and `timeline` give it, and nothing else uses those that are written.
    /// `packed` has every micro-panel, and `projected` has a row of gates for each row of input if and only if the plan
    /// projects.
    unsafe fn sequence<S: Simd>(&self, simd: S, timeline: Timeline, packed: Matrix<T>, projected: Option<Matrix<T>>) {
        let Self { shape, plan, operands, gates } = *self;
        let split = plan.split;
        let lanes = lanes::<T, S>();
        let depth = recurrent_depth(shape, plan);
        let packed = OperandB::packed::<S>(packed, GATES, depth);
        // SAFETY: each micro-panel has one thread, and so has each element of the projection.
        parallel(split.parts, |part| unsafe {
            if let Some(target) = projected {
                let (rows, columns) = split.share(part, Shape { batch: timeline.rows(), ..shape }, lanes);
                let projection = Projection { state: shape.state, bias: gates.bias, target };
                Product { depth: depth..shape.depth(), ..self.product() }.run(simd, rows, columns, &projection);
            }
            let columns = split.columns(part, shape.state, lanes);
            self.product().pack(simd, columns.clone(), 0..depth, packed.starting_at(0, columns.start / lanes));
        });
        split.through_time(shape.step_count(), |time, part| {
            let first_row = timeline.first_row(time);
            let mut operands = Operands { input: operands.input.at(first_row, 0), ..operands };
            let mut of_step = ForwardGates {
                bias: projected.map_or(gates.bias, Into::into).at(first_row, 0),
                new_h: gates.new_h.at(first_row, 0),
                saved: gates.saved.map(|saved| saved.at(first_row, 0)),
                ..gates
            };
            if time > 0 {
                operands.old_h = gates.new_h.at(timeline.first_row(time - 1), 0);
                of_step.old_cell = gates.new_cell;
            }
            let (rows, columns) = split.share(part, shape, lanes);
            let rows = timeline.running(&rows, time);
            let is_reversed = time % 2 == 0;
            let product = Product { operands, depth: 0..depth, packed: Some(packed), is_reversed, ..self.product() };
            // SAFETY: the shares do not overlap, and all that this share reads of the step before is finished.
            unsafe { product.run(simd, rows, columns, &of_step) }
        });
    }
}
