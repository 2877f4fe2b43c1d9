//! The backward pass: which products it takes, and how threads share them.

use std::ops::Range;

use fearless_simd::Simd;
use tch::Tensor;

use super::{
    gates::{BackwardGates, Incoming},
    incoming, matrix,
    plan::{Axis, Split},
    product::{Blocking, Left, Product, add_rows},
    scratch::with_scratch,
    simd::{Matrix, Real, lanes},
};
use crate::{
    Result,
    cell::{Backward, Call, Gradients, Shape},
    torch::parallel,
};

/// Partial sums of this many elements are added up by all threads.
const SHARED_SUM_FROM: usize = 1 << 13;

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

/// `T` is the call's dtype.
pub fn run<T: Real, S: Simd>(
    simd: S,
    split: Split,
    blocking: Blocking,
    call: &Call,
    given: Backward,
) -> Result<Gradients> {
    let shape = call.problem.shape;
    let Shape { features, state, .. } = shape;
    let mut needed = given.wanted;
    if shape.step_count() > 1 {
        needed[3..].fill(true);
    }
    let mut gradients = call.empty_gradients(needed)?;
    let d_gates = call.empty("d_gates", &[shape.rows(), 3 * state])?;
    let optional = |tensor: Option<&Tensor>, stride| tensor.map(|tensor| matrix::<T>(tensor, stride)).transpose();
    let pass = Pass {
        shape,
        split,
        blocking,
        input: matrix(given.input, features)?,
        weights: matrix(given.weights, shape.depth())?,
        old_h: matrix(given.old_h, state)?,
        new_h: optional(given.new_h, state)?,
        saved: matrix(given.saved, 4 * state)?,
        grad_h: given.grad_h.map(incoming).transpose()?,
        grad_cell: given.grad_cell.map(incoming).transpose()?.map(|(gradient, _)| gradient),
        d_gates: matrix(&d_gates, 3 * state)?,
        d_input: optional(gradients[0].as_ref(), features)?,
        d_weights: optional(gradients[1].as_ref(), shape.depth())?,
        d_bias: optional(gradients[2].as_ref(), 0)?,
        d_old_h: optional(gradients[3].as_ref(), state)?,
        d_old_cell: optional(gradients[4].as_ref(), state)?,
    };
    // SAFETY: `Fused` promises tensors of this shape, and the gradients are new.
    unsafe { pass.run(simd) };
    for (gradient, wanted) in gradients.iter_mut().zip(given.wanted) {
        gradient.take_if(|_| !wanted);
    }
    Ok(gradients)
}

impl<T: Real> Pass<T> {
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
                    self.pull(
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
                    self.pull(
                        simd,
                        rows.clone(),
                        0..shape.state,
                        shape.state..shape.depth(),
                        self.d_input.map(|found| found.at(rows.start, 0)),
                    );
                    self.parameters(simd, split.columns(part, shape.state, lanes::<T, S>()));
                });
            }
        }
    }

    /// Each thread reads only the rows of weights that it read in forward, which are still in its
    /// cache. The price is that it has a partial sum of the inputs' gradients, to be added up.
    unsafe fn step_by_columns<S: Simd>(&self, simd: S, time: usize) {
        let Self { shape, split, .. } = *self;
        let (batch, lanes, is_whole_pass) = (shape.batch, lanes::<T, S>(), shape.step_count() == 1);
        let d_input = self.d_input.filter(|_| is_whole_pass);
        // The columns of `[old_h, input]` that are wanted, as one product.
        let first = if self.d_old_h.is_some() { 0 } else { shape.state };
        let wanted = first..if d_input.is_some() { shape.depth() } else { shape.state };
        let stride = shape.depth().next_multiple_of(lanes);
        with_scratch(split.parts * batch * stride, |start| {
            let partial = Matrix { start, stride };
            // SAFETY: each thread has its own columns, and its own rows of the scratch.
            parallel(split.parts, |part| unsafe {
                let columns = split.columns(part, shape.state, lanes);
                self.gates(time).run(simd, 0..batch, columns.clone());
                let target = Some(partial.at(part * batch, first));
                self.pull(simd, time * batch..(time + 1) * batch, columns.clone(), wanted.clone(), target);
                if is_whole_pass {
                    self.parameters(simd, columns);
                }
            });
            let adders = Split { parts: if batch * stride < SHARED_SUM_FROM { 1 } else { split.parts }, ..split };
            parallel(adders.parts, |part| {
                let rows = adders.rows(part, batch);
                for (gradient, offset, width) in
                    [(self.d_old_h, 0, shape.state), (d_input, shape.state, shape.features)]
                {
                    let Some(gradient) = gradient else { continue };
                    for row in rows.clone() {
                        let terms = Matrix { stride: batch * stride, ..partial.at(row, offset) };
                        // SAFETY: every part had columns, so it has written its partial sum. Each row has one thread.
                        unsafe { add_rows(simd, gradient.at(row, 0), terms, split.parts, width) }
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

    /// `target = d_gates * weights`, over the gates of `columns`, for some columns of `[old_h, input]`.
    unsafe fn pull<S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        columns: Range<usize>,
        wanted: Range<usize>,
        target: Option<Matrix<T>>,
    ) {
        let Some(target) = target.filter(|_| !rows.is_empty()) else { return };
        let (offset, width) = (wanted.start, wanted.len());
        for (index, gates) in self.gate_ranges(columns).enumerate() {
            let (left, right) =
                (Left::plain(self.d_gates.at(rows.start, gates.start)), self.weights.at(gates.start, offset));
            let product =
                Product { rows: rows.len(), columns: width, depth: gates.len(), left, right, target, add: index > 0 };
            // SAFETY: these rows of `d_gates` are finished in these gates, and the target is this thread's.
            unsafe { product.run(simd, self.blocking) }
        }
    }

    /// The rows of `d_weights` and `d_bias` that belong to `columns`, over all steps at once.
    unsafe fn parameters<S: Simd>(&self, simd: S, columns: Range<usize>) {
        let Shape { batch, features, state, .. } = self.shape;
        let depth = self.shape.rows();
        for gates in self.gate_ranges(columns) {
            let d_gates = self.d_gates.at(0, gates.start);
            if let Some(d_weights) = self.d_weights {
                let (left, target) = (Left::transposed(d_gates), d_weights.at(gates.start, 0));
                let first = Product {
                    rows: gates.len(),
                    columns: state,
                    depth: batch,
                    left,
                    right: self.old_h,
                    target,
                    add: false,
                };
                // Every step but the first started from the output of the one before.
                let later = self.new_h.map(|right| Product {
                    depth: depth - batch,
                    left: left.at(0, batch),
                    right,
                    add: true,
                    ..first
                });
                let input =
                    Product { columns: features, depth, right: self.input, target: target.at(0, state), ..first };
                for product in [Some(first), later, Some(input)].into_iter().flatten() {
                    // SAFETY: `d_gates` is finished in these gates, and their rows of the target are this thread's.
                    unsafe { product.run(simd, self.blocking) }
                }
            }
            if let Some(d_bias) = self.d_bias {
                // SAFETY: as above.
                unsafe { add_rows(simd, d_bias.at(0, gates.start), d_gates, depth, gates.len()) }
            }
        }
    }
}
