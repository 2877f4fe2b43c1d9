//! Large weights. All of a step's `d_gates` is finished first, and then each thread makes its own part of each gradient.

use super::{
    super::{
        kernels::{
            gates::GATES,
            gemm::{Gemm, OperandB},
            matrix::Matrix,
            simd::{Real, Simd, lanes},
            stored::{Stored, copy},
        },
        plan::BackwardPlan,
        threads::parallel,
    },
    Pass,
};
use crate::cell::{Call, Shape};

/// From this many steps on, the recurrent weights are packed once for all of them.
const PACK_FROM_STEPS: usize = 3;

fn packed_elements_of_part<T: Real, S: Simd>(shape: Shape, plan: BackwardPlan) -> usize {
    let widest = shape.state.div_ceil(lanes::<T, S>()).div_ceil(plan.split.parts) * lanes::<T, S>();
    if shape.step_count() < PACK_FROM_STEPS {
        0
    } else {
        OperandB::<T>::packed_elements::<S>(OperandB::<T>::vectors_for::<S>(shape.batch), GATES * shape.state, widest)
    }
}

/// Whether one product must have every step's `old_h`: a packed batch's rows are not those of `new_h`, and a 16-bit
/// gradient cannot be added to.
fn copies_old_h(shape: Shape, is_packed: bool, is_16_bit: bool) -> bool {
    shape.step_count() > 1 && (is_packed || is_16_bit)
}

/// Each part's packed weights, and any copy of every step's `old_h`.
pub fn workspace_elements<T: Real, S: Simd>(call: &Call, plan: BackwardPlan) -> usize {
    let (shape, timeline) = (call.problem.shape, call.timeline());
    let is_copied = copies_old_h(shape, timeline.is_packed(), call.problem.dtype.is_16_bit());
    plan.split.parts * packed_elements_of_part::<T, S>(shape, plan)
        + usize::from(is_copied) * timeline.rows() * shape.state
}

impl<T: Real> Pass<'_, T> {
    /// # Safety
    /// As for [`run`](Self::run), and `workspace` has [`workspace_elements`].
    pub(super) unsafe fn by_gradients<S: Simd>(&self, simd: S, d_gates: Matrix<T>, workspace: Matrix<T>) {
        let Shape { batch, features, state, .. } = self.shape;
        let timeline = self.timeline;
        let steps = self.timeline.steps;
        let split = self.plan.split;
        let blocking = self.plan.blocking;
        let lanes = lanes::<T, S>();
        let packed = workspace.with_stride(packed_elements_of_part::<T, S>(self.shape, self.plan));
        let k = GATES * state;
        let vectors = OperandB::<T>::vectors_for::<S>(batch);
        let is_packed = packed.stride > 0;
        let of_step = |time| d_gates.at(timeline.first_row(time), 0);
        let is_copied = copies_old_h(self.shape, timeline.is_packed(), self.weights.wide().is_none());
        let every_old_h = is_copied.then(|| packed.at(split.parts, 0).with_stride(state));
        // SAFETY: each thread has its own rows of `d_gates`, its own row of `packed`, and its own steps of the copy.
        parallel(split.parts, |part| unsafe {
            let rows = split.rows(part, timeline.batch_at(steps - 1));
            let columns = split.columns(part, state, lanes);
            self.gates(steps - 1).run(simd, rows.clone(), 0..state, of_step(steps - 1).at(rows.start, 0).into());
            if is_packed {
                OperandB::pack(simd, self.weights.at(0, columns.start), vectors, k, columns.len(), packed.at(part, 0));
            }
            if let Some(target) = every_old_h.filter(|_| self.d_weights.is_some()) {
                for time in (part..steps).step_by(split.parts) {
                    let own = target.at(timeline.first_row(time), 0).into();
                    copy(simd, self.operands(time).old_h, own, timeline.batch_at(time), state);
                }
            }
        });
        let recurrent = |time, part| {
            let columns = split.columns(part, state, lanes);
            let b = match is_packed {
                true => OperandB::packed::<S>(packed.at(part, 0), vectors, k),
                false => OperandB::in_place::<S>(self.weights.at(0, columns.start)),
            };
            let m = timeline.batch_at(time);
            self.d_old_h.map(|c| self.data_gradient(of_step(time), m, b, columns.len(), c.at(0, columns.start)))
        };
        for time in (1..steps).rev() {
            // SAFETY: the later step's `d_gates` is finished. Each thread reads only the columns of `d_old_h` that it wrote.
            parallel(split.parts, |part| unsafe {
                recurrent(time, part).inspect(|gemm| gemm.run(simd, blocking));
                let rows = 0..timeline.batch_at(time - 1);
                self.gates(time - 1).run(simd, rows, split.columns(part, state, lanes), of_step(time - 1).into());
            });
        }
        parallel(split.parts, |part| {
            // A thread's share is cut from the longer side.
            let share = |m: usize, first: usize, n: usize, c: Stored<T>| {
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
            let d_input = self.d_input.map(|c| share(timeline.rows(), state, features, c));
            // SAFETY: all of `d_gates` is finished, and the shares do not overlap.
            unsafe {
                [d_old_h, d_input].into_iter().flatten().for_each(|gemm: Gemm<T>| gemm.run(simd, blocking));
                self.parameter_gradients(simd, d_gates, every_old_h, split.rows(part, k));
            }
        });
    }
}
