//! The pointwise passes alone, for the plan in which libtorch does the products.

use std::{marker::PhantomData, ops::Range};

use fearless_simd::Simd;
use tch::Tensor;

use super::{
    gates::{BackwardGates, ForwardGates},
    incoming, matrix,
    plan::Split,
    simd::Real,
};
use crate::{
    Result,
    cell::{
        Call,
        stepwise::{Step, StepBackward, StepForward},
    },
    torch::parallel,
};

/// `T` is the call's dtype.
pub struct Pointwise<T, S> {
    pub simd: S,
    pub split: Split,
    pub dtype: PhantomData<T>,
}

impl<T: Real, S: Simd> Pointwise<T, S> {
    fn for_rows(&self, batch: usize, work: impl Fn(Range<usize>) + Sync) {
        parallel(self.split.parts, |part| work(self.split.rows(part, batch)));
    }
}

impl<T: Real, S: Simd> Step for Pointwise<T, S> {
    fn forward(&self, _: &Call, step: StepForward) -> Result<()> {
        let state = step.shape.state;
        let gates = ForwardGates::<T> {
            state,
            bias: matrix(step.bias, 3 * state)?,
            old_cell: matrix(step.old_cell, state)?,
            new_h: matrix(step.new_h, state)?,
            new_cell: matrix(step.new_cell, state)?,
            saved: step.saved.map(|saved| matrix(saved, 4 * state)).transpose()?,
        };
        // SAFETY: a step's tensors are contiguous and of its shape, and each row has one thread.
        self.for_rows(step.shape.batch, |rows| unsafe { gates.finish_from_bias(self.simd, rows) });
        Ok(())
    }

    fn backward(&self, _: &Call, step: StepBackward) -> Result<()> {
        let state = step.shape.state;
        let given =
            |gradient: Option<&Tensor>| gradient.map(|gradient| incoming(gradient).map(|found| found.0)).transpose();
        let gates = BackwardGates::<T> {
            state,
            saved: matrix(step.saved, 4 * state)?,
            grad_h: given(step.grad_h)?,
            grad_h_later: given(step.grad_h_later)?,
            grad_cell: given(step.grad_cell)?,
            d_gates: matrix(step.d_gates, 3 * state)?,
            d_old_cell: step.gradients[4].map(|gradient| matrix(gradient, state)).transpose()?,
        };
        // SAFETY: as in forward, and the incoming gradients are read by their own strides.
        self.for_rows(step.shape.batch, |rows| unsafe { gates.run(self.simd, rows, 0..state) });
        Ok(())
    }
}
