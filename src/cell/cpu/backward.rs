//! The backward pass: which GEMMs it runs, and how threads share them.

use std::ops::Range;

use fearless_simd::Simd;
use tch::Tensor;

use super::{
    dense, dense_if_any,
    gates::{BackwardGates, Incoming},
    gemm::{Blocking, Gemm, OperandA, sum_rows},
    incoming, incoming_step,
    matrix::Matrix,
    plan::{Axis, Split},
    scratch::with_scratch,
    simd::{Real, lanes},
};
use crate::{
    Result,
    cell::{Backward, Call, PerInput, Shape},
    torch::parallel,
};

/// A reduction of this many elements or more is shared among all threads.
const PARALLEL_REDUCTION_FROM: usize = 1 << 13;

struct Pass<T> {
    shape: Shape,
    split: Split,
    blocking: Blocking,
    input: Matrix<T>,
    weights: Matrix<T>,
    old_h: Matrix<T>,
    new_h: Option<Matrix<T>>,
    saved: Matrix<T>,
    /// With the stride between steps.
    grad_h: Option<(Incoming<T>, usize)>,
    grad_cell: Option<Incoming<T>>,
    d_gates: Matrix<T>,
    d_input: Option<Matrix<T>>,
    d_weights: Option<Matrix<T>>,
    d_bias: Option<Matrix<T>>,
    /// In a sequence, these two carry the gradients from step to step.
    d_old_h: Option<Matrix<T>>,
    d_old_cell: Option<Matrix<T>>,
}

/// It fails unless the tensors are of type `T` and fit the call's shape.
pub fn run<T: Real, S: Simd>(
    simd: S,
    split: Split,
    blocking: Blocking,
    call: &Call,
    given: Backward,
) -> Result<PerInput<Option<Tensor>>> {
    let shape = call.problem.shape;
    let (Shape { batch, features, state, .. }, rows) = (shape, shape.rows());
    assert!(split.axis == Axis::Rows || split.parts <= state.div_ceil(lanes::<T, S>()), "a part has no columns");
    let needed =
        if shape.step_count() > 1 { PerInput { old_h: true, old_cell: true, ..given.wanted } } else { given.wanted };
    let gradients = call.empty_gradients(needed)?;
    let d_gates = call.empty("d_gates", &[rows, 3 * state])?;
    let found = gradients.each_ref().map(Option::as_ref);
    let pass = Pass::<T> {
        shape,
        split,
        blocking,
        input: dense("input", given.input, rows, features)?,
        weights: dense("weights", given.weights, 3 * state, shape.depth())?,
        old_h: dense("old_h", given.old_h, batch, state)?,
        new_h: dense_if_any("new_h", given.new_h, rows, state)?,
        saved: dense("saved", given.saved, rows, 4 * state)?,
        grad_h: given.grad_h.map(|grad_h| incoming("grad_h", grad_h, shape)).transpose()?,
        grad_cell: incoming_step("grad_cell", given.grad_cell, shape)?,
        d_gates: dense("d_gates", &d_gates, rows, 3 * state)?,
        d_input: dense_if_any("d_input", found.input, rows, features)?,
        d_weights: dense_if_any("d_weights", found.weights, 3 * state, shape.depth())?,
        d_bias: dense_if_any("d_bias", found.bias, 1, 3 * state)?,
        d_old_h: dense_if_any("d_old_h", found.old_h, batch, state)?,
        d_old_cell: dense_if_any("d_old_cell", found.old_cell, batch, state)?,
    };
    // SAFETY: every size and the split have been checked, and the gradients are new.
    unsafe { pass.run(simd) };
    Ok(gradients.zip(given.wanted).map(|(gradient, wanted)| gradient.filter(|_| wanted)))
}

impl<T: Real> Pass<T> {
    /// # Safety
    /// Every matrix has the size that `shape` gives it, and nothing else uses the gradients. A split by columns has no
    /// empty part.
    unsafe fn run<S: Simd>(&self, simd: S) {
        let Self { shape, split, .. } = *self;
        let times = (0..shape.step_count()).rev();
        // SAFETY: in each region the threads write different rows, or different columns.
        unsafe {
            match split.axis {
                Axis::Rows => split.through_time(times, |time, part| {
                    let rows = split.rows(part, shape.batch);
                    self.gates(time).run(simd, rows.clone(), 0..shape.state);
                    let all_rows = time * shape.batch + rows.start..time * shape.batch + rows.end;
                    self.data_gradient(
                        simd,
                        all_rows,
                        0..shape.state,
                        0..shape.state,
                        self.d_old_h.map(|found| found.at(rows.start, 0)),
                    );
                }),
                Axis::Columns => times.for_each(|time| self.step_by_columns(simd, time)),
            }
            if split.axis == Axis::Rows || shape.step_count() > 1 {
                parallel(split.parts, |part| {
                    let rows = split.rows(part, shape.rows());
                    self.data_gradient(
                        simd,
                        rows.clone(),
                        0..shape.state,
                        shape.state..shape.depth(),
                        self.d_input.map(|found| found.at(rows.start, 0)),
                    );
                    self.parameter_gradients(simd, split.columns(part, shape.state, lanes::<T, S>()));
                });
            }
        }
    }

    /// Each thread reads only the rows of weights that it read in forward, which are still in its
    /// cache. Each then has only a partial sum of `d_old_h` and `d_input`, so a reduction follows.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and every later step is finished.
    unsafe fn step_by_columns<S: Simd>(&self, simd: S, time: usize) {
        let Self { shape, split, .. } = *self;
        let (batch, lanes, is_whole_pass) = (shape.batch, lanes::<T, S>(), shape.step_count() == 1);
        let d_input = self.d_input.filter(|_| is_whole_pass);
        // The columns of `[old_h, input]` whose gradients are wanted, which one GEMM gives.
        let first = if self.d_old_h.is_some() { 0 } else { shape.state };
        let wanted = first..if d_input.is_some() { shape.depth() } else { shape.state };
        let stride = shape.depth().next_multiple_of(lanes);
        with_scratch(split.parts * batch, stride, |partial| {
            // SAFETY: each thread has its own columns, and its own rows of the scratch.
            parallel(split.parts, |part| unsafe {
                let columns = split.columns(part, shape.state, lanes);
                self.gates(time).run(simd, 0..batch, columns.clone());
                let target = Some(partial.at(part * batch, first));
                self.data_gradient(simd, time * batch..(time + 1) * batch, columns.clone(), wanted.clone(), target);
                if is_whole_pass {
                    self.parameter_gradients(simd, columns);
                }
            });
            let reducers =
                Split { parts: if batch * stride < PARALLEL_REDUCTION_FROM { 1 } else { split.parts }, ..split };
            parallel(reducers.parts, |part| {
                let rows = reducers.rows(part, batch);
                for (gradient, offset, width) in
                    [(self.d_old_h, 0, shape.state), (d_input, shape.state, shape.features)]
                {
                    let Some(gradient) = gradient else { continue };
                    for row in rows.clone() {
                        let terms = partial.at(row, offset).with_stride(batch * stride);
                        // SAFETY: every part had columns, so it has written its partial sum. Each row has one thread.
                        unsafe { sum_rows(simd, gradient.at(row, 0), terms, split.parts, width) }
                    }
                }
            });
        })
    }

    fn gates(&self, time: usize) -> BackwardGates<T> {
        let is_last = time + 1 == self.shape.step_count();
        let first_row = time * self.shape.batch;
        BackwardGates {
            state: self.shape.state,
            saved: self.saved.at(first_row, 0),
            grad_h: self.grad_h.map(|(first, stride)| Incoming { rows: first.rows.at(0, time * stride), ..first }),
            grad_h_later: self.d_old_h.filter(|_| !is_last).map(Incoming::dense),
            grad_cell: if is_last { self.grad_cell } else { self.d_old_cell.map(Incoming::dense) },
            d_gates: self.d_gates.at(first_row, 0),
            d_old_cell: self.d_old_cell,
        }
    }

    /// The rows of weights that belong to some state columns.
    fn gate_ranges(&self, columns: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let state = self.shape.state;
        let (count, length) = if columns.len() == state { (1, 3 * state) } else { (3, columns.len()) };
        (0..count)
            .map(move |gate| gate * state + columns.start)
            .map(move |start| start..start + length)
            .filter(|range| !range.is_empty())
    }

    /// The gradient of the `wanted` columns of `[old_h, input]`: `target = d_gates * weights`, summed over the gates of
    /// the state columns `columns` only.
    ///
    /// # Safety
    /// `d_gates` is finished in these rows and gates, and this thread alone has `target`, which is `rows` by `wanted`.
    unsafe fn data_gradient<S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        columns: Range<usize>,
        wanted: Range<usize>,
        target: Option<Matrix<T>>,
    ) {
        let Some(target) = target.filter(|_| !rows.is_empty()) else { return };
        for (index, gates) in self.gate_ranges(columns).enumerate() {
            let gemm = Gemm {
                m: rows.len(),
                n: wanted.len(),
                k: gates.len(),
                a: OperandA::row_major(self.d_gates.at(rows.start, gates.start)),
                b: self.weights.at(gates.start, wanted.start),
                c: target,
                accumulate: index > 0,
            };
            // SAFETY: these rows of `d_gates` are finished in these gates, and the target is this thread's.
            unsafe { gemm.run(simd, self.blocking) }
        }
    }

    /// The rows of `d_weights` and `d_bias` that belong to `columns`, over all steps at once.
    ///
    /// # Safety
    /// `d_gates` is finished in the gates of `columns` at every step, and no other thread has those columns.
    unsafe fn parameter_gradients<S: Simd>(&self, simd: S, columns: Range<usize>) {
        let (Shape { batch, features, state, .. }, rows) = (self.shape, self.shape.rows());
        for gates in self.gate_ranges(columns) {
            let d_gates = self.d_gates.at(0, gates.start);
            if let Some(d_weights) = self.d_weights {
                let (a, c) = (OperandA::transposed(d_gates), d_weights.at(gates.start, 0));
                let first = Gemm { m: gates.len(), n: state, k: batch, a, b: self.old_h, c, accumulate: false };
                // The `old_h` of each later step is the `new_h` of the step before.
                let later =
                    self.new_h.map(|b| Gemm { k: rows - batch, a: a.at(0, batch), b, accumulate: true, ..first });
                let input = Gemm { n: features, k: rows, b: self.input, c: c.at(0, state), ..first };
                for gemm in [Some(first), later, Some(input)].into_iter().flatten() {
                    // SAFETY: `d_gates` is finished in these gates, and their rows of `d_weights` are this thread's.
                    unsafe { gemm.run(simd, self.blocking) }
                }
            }
            if let Some(d_bias) = self.d_bias {
                // SAFETY: as above.
                unsafe { sum_rows(simd, d_bias.at(0, gates.start), d_gates, rows, gates.len()) }
            }
        }
    }
}
