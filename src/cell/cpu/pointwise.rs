//! The pointwise passes alone, for the plan in which libtorch does the GEMMs.

use std::{marker::PhantomData, ops::Range};

use super::{
    kernels::{
        gates::{BackwardGates, ForwardGates},
        simd::Simd,
    },
    split::Split,
    tensors::{Element, dense, dense_if_any, incoming_step, stored, stored_if_any},
    threads::parallel,
};
use crate::{
    Result,
    cell::{
        Call, Dtype, Shape,
        slab::Slab,
        stepwise::{Step, StepBackward, StepForward},
    },
};

/// A step fails unless its tensors are of the call's dtype, whose sums are `T`s.
pub struct Pointwise<T, S> {
    simd: S,
    split: Split,
    dtype: PhantomData<T>,
}

impl<T: Element, S: Simd> Pointwise<T, S> {
    pub fn new(simd: S, split: Split) -> Self {
        Self { simd, split, dtype: PhantomData }
    }

    fn for_rows(&self, batch: usize, work: impl Fn(Range<usize>) + Sync) {
        parallel(self.split.parts, |part| work(self.split.rows(part, batch)));
    }
}

/// Between the steps of a sequence, the cell state and its gradient have the dtype of sums.
fn dtype_of_state(call: &Call, state: Option<Slab>) -> Result<Dtype> {
    let dtype = call.problem.dtype;
    let kind = state.map(|state| state.view("the cell state")).transpose()?.and_then(|view| view.kind());
    Ok(if kind == Some(dtype.kind()) { dtype } else { dtype.of_sums() })
}

impl<T: Element, S: Simd> Step for Pointwise<T, S> {
    fn forward(&self, call: &Call, step: StepForward) -> Result<()> {
        let Shape { batch, state, .. } = step.shape;
        let dtype = call.problem.dtype;
        let gates = ForwardGates::<T> {
            state,
            bias: stored(dtype, "gates", step.bias, batch, 3 * state)?,
            old_cell: stored(dtype_of_state(call, Some(step.old_cell))?, "old_cell", step.old_cell, batch, state)?,
            new_h: stored(dtype, "new_h", step.new_h, batch, state)?,
            new_cell: stored(dtype_of_state(call, Some(step.new_cell))?, "new_cell", step.new_cell, batch, state)?,
            saved: dense_if_any("saved", step.saved, batch, 4 * state)?,
        };
        // SAFETY: every size has been checked, and each row has one thread.
        self.for_rows(batch, |rows| unsafe { gates.activate(self.simd, rows, 0..state, None) });
        Ok(())
    }

    fn backward(&self, call: &Call, step: StepBackward) -> Result<()> {
        let Shape { batch, state, .. } = step.shape;
        let dtype = call.problem.dtype;
        let gates = BackwardGates::<T> {
            state,
            saved: dense("saved", step.saved, batch, 4 * state)?,
            grad_h: incoming_step(dtype, "grad_h", step.grad_h, step.shape)?,
            grad_h_later: incoming_step(dtype, "grad_h_later", step.grad_h_later, step.shape)?,
            grad_cell: incoming_step(dtype_of_state(call, step.grad_cell)?, "grad_cell", step.grad_cell, step.shape)?,
            d_old_cell: stored_if_any(
                dtype_of_state(call, step.gradients.old_cell)?,
                "d_old_cell",
                step.gradients.old_cell,
                batch,
                state,
            )?,
        };
        let d_gates = stored::<T>(dtype, "d_gates", step.d_gates, batch, 3 * state)?;
        // SAFETY: as in forward, and the incoming gradients are read by their own strides.
        self.for_rows(batch, |rows| unsafe { gates.run(self.simd, rows.clone(), 0..state, d_gates.at(rows.start, 0)) });
        Ok(())
    }
}
