//! One step of a small batch. Each thread reads only the rows of weights that it read in forward, which are still in its
//! cache. Each then has only a partial sum of `d_old_h` and `d_input`, so a reduction follows.

use super::{
    super::{
        kernels::{
            gates::GATES,
            gemm::{Gemm, OperandA, OperandB},
            matrix::{Matrix, spread_stride},
            scratch::with_scratch,
            simd::{Real, Simd, lanes},
            sums::sum_rows,
        },
        split::Split,
        threads::parallel,
    },
    Pass,
};
use crate::cell::Shape;

/// A reduction of this many elements or more is shared among all threads.
const PARALLEL_REDUCTION_FROM: usize = 1 << 13;

impl<T: Real> Pass<'_, T> {
    /// # Safety
    /// As for [`run`](Self::run). There is one step, and every part has state columns.
    pub(super) unsafe fn by_gates<S: Simd>(&self, simd: S, d_gates: Matrix<T>) {
        let Shape { batch, features, state, .. } = self.shape;
        let split = self.plan.split;
        // The columns of `[old_h, input]` whose gradients are wanted, which one GEMM gives.
        let first = if self.d_old_h.is_some() { 0 } else { state };
        let n = if self.d_input.is_some() { state + features } else { state } - first;
        let stride = spread_stride::<T>(state + features);
        with_scratch(split.parts * batch, stride, |partial| {
            // SAFETY: each thread has its own columns, and its own rows of the scratch.
            parallel(split.parts, |part| unsafe {
                let columns = split.columns(part, state, lanes::<T, S>());
                self.gates(0).run(simd, 0..batch, columns.clone(), d_gates.into());
                let of_gate = |gate| gate * state + columns.start..gate * state + columns.end;
                // Forward read the last gate last.
                for (index, gates) in (0..GATES).rev().map(of_gate).enumerate() {
                    let a = OperandA::row_major(d_gates.at(0, gates.start));
                    let b = OperandB::in_place::<S>(self.weights.at(gates.start, first));
                    let c = partial.at(part * batch, first);
                    Gemm { m: batch, n, k: gates.len(), a, b, c: c.into(), addend: (index > 0).then_some(c) }
                        .run(simd, self.plan.blocking);
                }
                (0..GATES).for_each(|gate| self.parameter_gradients(simd, d_gates, None, of_gate(gate)));
            });
            let parts = if batch * stride < PARALLEL_REDUCTION_FROM { 1 } else { split.parts };
            parallel(parts, |part| {
                for (gradient, offset, width) in [(self.d_old_h, 0, state), (self.d_input, state, features)] {
                    let Some(gradient) = gradient else { continue };
                    for row in (Split { parts, ..split }).rows(part, batch) {
                        let terms = partial.at(row, offset).with_stride(batch * stride);
                        // SAFETY: every part has written its partial sum, and each row has one thread.
                        unsafe { sum_rows(simd, gradient.at(row, 0), terms, split.parts, width, false) }
                    }
                }
            });
        })
    }
}
