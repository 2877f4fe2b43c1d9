//! The pointwise passes alone, for the plan in which libtorch does the GEMMs.

use std::{marker::PhantomData, ops::Range};

use super::{
    kernels::{
        gates::{BackwardGates, ForwardGates},
        simd::Simd,
    },
    split::Split,
    tensors::{Element, dense, dense_if_any, incoming_step},
};
use crate::{
    Result,
    cell::{
        Call, Shape,
        stepwise::{Step, StepBackward, StepForward},
    },
    torch::parallel,
};

/// A step fails unless its tensors are of type `T`.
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

impl<T: Element, S: Simd> Step for Pointwise<T, S> {
    fn forward(&self, _: &Call, step: StepForward) -> Result<()> {
        let Shape { batch, state, .. } = step.shape;
        let gates = ForwardGates::<T> {
            state,
            bias: dense("gates", step.bias, batch, 3 * state)?,
            old_cell: dense("old_cell", step.old_cell, batch, state)?,
            new_h: dense("new_h", step.new_h, batch, state)?,
            new_cell: dense("new_cell", step.new_cell, batch, state)?,
            saved: dense_if_any("saved", step.saved, batch, 4 * state)?,
        };
        // SAFETY: `dense` has checked every size, and each row has one thread.
        self.for_rows(batch, |rows| unsafe { gates.activate(self.simd, rows, 0..state, None) });
        Ok(())
    }

    fn backward(&self, _: &Call, step: StepBackward) -> Result<()> {
        let Shape { batch, state, .. } = step.shape;
        let gates = BackwardGates::<T> {
            state,
            saved: dense("saved", step.saved, batch, 4 * state)?,
            grad_h: incoming_step("grad_h", step.grad_h, step.shape)?,
            grad_h_later: incoming_step("grad_h_later", step.grad_h_later, step.shape)?,
            grad_cell: incoming_step("grad_cell", step.grad_cell, step.shape)?,
            d_old_cell: dense_if_any("d_old_cell", step.gradients.old_cell, batch, state)?,
        };
        let d_gates = dense::<T>("d_gates", step.d_gates, batch, 3 * state)?;
        // SAFETY: as in forward, and the incoming gradients are read by their own strides.
        self.for_rows(batch, |rows| unsafe { gates.run(self.simd, rows.clone(), 0..state, d_gates.at(rows.start, 0)) });
        Ok(())
    }
}
