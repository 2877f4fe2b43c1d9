//! Large weights. All of a step's `d_gates` is finished first, and then each thread makes its own part of each gradient.

use super::{
    super::{
        kernels::{
            gates::GATES,
            gemm::{Gemm, OperandB},
            matrix::Matrix,
            simd::{Real, Simd, lanes},
        },
        plan::BackwardPlan,
    },
    Pass,
};
use crate::{cell::Shape, torch::parallel};

/// From this many steps on, the recurrent weights are packed once for all of them.
const PACK_FROM_STEPS: usize = 3;

fn packed_elements_of_part<T: Real, S: Simd>(shape: Shape, plan: BackwardPlan) -> usize {
    let widest = shape.state.div_ceil(lanes::<T, S>()).div_ceil(plan.split.parts) * lanes::<T, S>();
    if shape.step_count() < PACK_FROM_STEPS {
        0
    } else {
        OperandB::<T>::packed_elements::<S>(GATES * shape.state, widest)
    }
}

pub fn packed_elements<T: Real, S: Simd>(shape: Shape, plan: BackwardPlan) -> usize {
    plan.split.parts * packed_elements_of_part::<T, S>(shape, plan)
}

impl<T: Real> Pass<T> {
    /// # Safety
    /// As for [`run`](Self::run), and `packed` has [`packed_elements`].
    pub(super) unsafe fn by_gradients<S: Simd>(&self, simd: S, d_gates: Matrix<T>, packed: Matrix<T>) {
        let (Shape { batch, features, state, .. }, steps) = (self.shape, self.shape.step_count());
        let (split, blocking, lanes) = (self.plan.split, self.plan.blocking, lanes::<T, S>());
        let packed = packed.with_stride(packed_elements_of_part::<T, S>(self.shape, self.plan));
        let (k, is_packed) = (GATES * state, packed.stride > 0);
        let of_step = |time| d_gates.at(time * batch, 0);
        // SAFETY: each thread has its own rows of `d_gates`, and its own row of `packed`.
        parallel(split.parts, |part| unsafe {
            let (rows, columns) = (split.rows(part, batch), split.columns(part, state, lanes));
            self.gates(steps - 1).run(simd, rows.clone(), 0..state, of_step(steps - 1).at(rows.start, 0));
            if is_packed {
                OperandB::pack(simd, self.weights.at(0, columns.start), k, columns.len(), packed.at(part, 0));
            }
        });
        let recurrent = |time, part| {
            let columns = split.columns(part, state, lanes);
            let b = match is_packed {
                true => OperandB::packed::<S>(packed.at(part, 0), OperandB::<T>::usual_vectors::<S>(), k),
                false => OperandB::in_place::<S>(self.weights.at(0, columns.start)),
            };
            self.d_old_h.map(|c| self.data_gradient(of_step(time), batch, b, columns.len(), c.at(0, columns.start)))
        };
        for time in (1..steps).rev() {
            // SAFETY: the later step's `d_gates` is finished. Each thread reads only the columns of `d_old_h` that it wrote.
            parallel(split.parts, |part| unsafe {
                recurrent(time, part).inspect(|gemm| gemm.run(simd, blocking));
                self.gates(time - 1).run(simd, 0..batch, split.columns(part, state, lanes), of_step(time - 1));
            });
        }
        parallel(split.parts, |part| {
            // A thread's share is cut from the longer side.
            let share = |m: usize, first: usize, n: usize, c: Matrix<T>| {
                let (rows, columns) =
                    if m > n { (split.rows(part, m), 0..n) } else { (0..m, split.columns(part, n, lanes)) };
                let b = OperandB::in_place::<S>(self.weights.at(0, first + columns.start));
                self.data_gradient(
                    d_gates.at(rows.start, 0),
                    rows.len(),
                    b,
                    columns.len(),
                    c.at(rows.start, columns.start),
                )
            };
            let d_old_h = if is_packed { recurrent(0, part) } else { self.d_old_h.map(|c| share(batch, 0, state, c)) };
            let d_input = self.d_input.map(|c| share(self.shape.rows(), state, features, c));
            // SAFETY: all of `d_gates` is finished, and the shares do not overlap.
            unsafe {
                [d_old_h, d_input].into_iter().flatten().for_each(|gemm: Gemm<T>| gemm.run(simd, blocking));
                self.parameter_gradients(simd, d_gates, split.rows(part, k));
            }
        });
    }
}
