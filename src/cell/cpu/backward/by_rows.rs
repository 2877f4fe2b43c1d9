//! Small weights and many rows. Each thread takes its own batch rows through every step, a chunk at a time, so that
//! `d_gates` never leaves its cache. Each then has only a partial sum of `d_weights` and `d_bias`, so a reduction follows.

use std::ops::Range;

use super::{
    super::{
        kernels::{
            gates::{GATES, SLOPES},
            gemm::{Blocking, Gemm, OperandA, OperandB, even_pieces},
            matrix::Matrix,
            operands::Operands,
            prefetch::Prefetch,
            scratch::with_scratch,
            simd::{MOST_LANES, Real, Simd},
            stored::Stored,
            sums::sum_rows,
        },
        plan::BackwardPlan,
        threads::parallel,
    },
    Pass, d_gates_stride,
};
use crate::cell::{Problem, Shape};

/// The elements of one copy of `d_weights` and then `d_bias`, in whole lines.
fn copy_elements(shape: Shape) -> usize {
    (GATES * shape.state * (shape.depth() + 1)).next_multiple_of(MOST_LANES)
}

/// The first thread sums into the gradients themselves, unless they are 16-bit.
pub fn workspace_elements(problem: Problem, plan: BackwardPlan) -> usize {
    (plan.split.parts - usize::from(!problem.dtype.is_16_bit())) * copy_elements(problem.shape)
}

/// Some batch rows at some steps.
#[derive(Clone)]
struct Chunk {
    rows: Range<usize>,
    times: Range<usize>,
}

/// What one thread works in.
struct Buffers<T> {
    recurrent_weights: OperandB<T>,
    input_weights: OperandB<T>,
    /// These two hold a chunk, step after step.
    d_gates: Matrix<T>,
    old_h_and_input: Matrix<T>,
    d_weights: Option<Matrix<T>>,
    d_bias: Option<Matrix<T>>,
}

impl<T: Real> Pass<'_, T> {
    /// # Safety
    /// As for [`run`](Self::run). Every part has batch rows.
    pub(super) unsafe fn by_rows<S: Simd>(&self, simd: S, chunk_rows: usize, workspace: Matrix<T>) {
        let shape = self.shape;
        let split = self.plan.split;
        let Shape { batch, features, state, .. } = shape;
        let gates = GATES * shape.state;
        let depth = shape.depth();
        let copies = workspace.with_stride(copy_elements(shape));
        let sums_in_place = self.weights.wide().is_some();
        let copy_count = split.parts - usize::from(sums_in_place);
        let vectors = OperandB::<T>::vectors_for::<S>(batch.div_ceil(split.parts));
        let packed = |n| OperandB::<T>::packed_elements::<S>(vectors, gates, n);
        let strides = [d_gates_stride::<T>(shape), Operands::<T>::gathered_stride(depth)];
        let elements = packed(state) + packed(features) + chunk_rows * (strides[0] + strides[1]);
        parallel(split.parts, |part| {
            with_scratch(1, elements, |scratch| {
                let d_gates = scratch.at(0, packed(state) + packed(features)).with_stride(strides[0]);
                let own = |gradient: Stored<T>, offset| {
                    let copy = || copies.at(part - usize::from(sums_in_place), offset).with_stride(depth);
                    gradient.wide().filter(|_| part == 0).unwrap_or_else(copy)
                };
                // SAFETY: the scratch has room for both parts of the weights.
                let pack = |first, n, target| unsafe {
                    OperandB::pack(simd, self.weights.at(0, first), vectors, gates, n, target)
                };
                let buffers = Buffers {
                    recurrent_weights: pack(0, state, scratch),
                    input_weights: pack(
                        state,
                        if self.d_input.is_some() { features } else { 0 },
                        scratch.at(0, packed(state)),
                    ),
                    d_gates,
                    old_h_and_input: d_gates.at(chunk_rows, 0).with_stride(strides[1]),
                    d_weights: self.d_weights.map(|d_weights| own(d_weights, 0)),
                    d_bias: self.d_bias.map(|d_bias| own(d_bias, gates * depth)),
                };
                let through_time = |rows: Range<usize>| {
                    let times = even_pieces(0..self.timeline.length(rows.start), chunk_rows / rows.len()).rev();
                    times.map(move |times| Chunk { rows: rows.clone(), times })
                };
                let mut chunks = even_pieces(split.rows(part, batch), chunk_rows).flat_map(through_time).peekable();
                let mut is_first = true;
                while let Some(chunk) = chunks.next() {
                    // SAFETY: these rows are this thread's, their later steps are finished, and the chunk fits.
                    unsafe { self.chunk(simd, &buffers, &chunk, chunks.peek(), is_first) };
                    is_first = false;
                }
            })
        });
        if copy_count == 0 {
            return;
        }
        parallel(split.parts, |part| {
            for (gradient, offset, elements) in
                [(self.d_weights, 0, gates * depth), (self.d_bias, gates * depth, gates)]
            {
                let (Some(gradient), own) = (gradient, split.columns(part, elements, MOST_LANES)) else { continue };
                let terms = copies.at(0, offset + own.start);
                // SAFETY: every part has written its copy, and each element has one thread.
                unsafe { sum_rows(simd, gradient.at(0, own.start), terms, copy_count, own.len(), sums_in_place) }
            }
        });
    }

    /// Adds what a step of some rows will read from memory, and write to it.
    fn prefetch_step(&self, prefetch: &mut Prefetch, rows: &Range<usize>, time: usize) {
        let Shape { features, state, .. } = self.shape;
        let operands = self.operands(time);
        let rows = self.timeline.running(rows, time);
        let mut add = |matrix: Stored<T>, columns| prefetch.add(matrix.at(rows.start, 0), rows.len(), columns);
        self.d_input.inspect(|d_input| add(d_input.at(self.timeline.first_row(time), 0), features));
        add(operands.input, features);
        add(operands.old_h, state);
        let gates = self.gates(time);
        if time + 1 == self.shape.step_count() {
            [self.d_old_h, self.d_old_cell].into_iter().flatten().for_each(|gradient| add(gradient, state));
        }
        let from_loss = [gates.grad_h, self.grad_cell.filter(|_| time + 1 == self.shape.step_count())];
        from_loss.into_iter().flatten().filter(|one| one.column_stride == 1).for_each(|one| add(one.rows, state));
        add(gates.saved.into(), SLOPES * state);
    }

    /// # Safety
    /// The chunk's rows are this thread's and fit the buffers, and their later steps are finished.
    unsafe fn chunk<S: Simd>(
        &self,
        simd: S,
        buffers: &Buffers<T>,
        chunk: &Chunk,
        next: Option<&Chunk>,
        is_first: bool,
    ) {
        let Shape { batch, features, state, .. } = self.shape;
        let depth = self.shape.depth();
        let Chunk { rows, times } = chunk;
        let gates = GATES * state;
        let blocking = Blocking { streams: false, ..self.plan.blocking };
        let chunk_rows: usize = times.clone().map(|time| self.timeline.running(rows, time).len()).sum();
        let has_whole_batch = rows.len() == batch;
        let mut buffer_row = chunk_rows;
        let mut prefetch = Prefetch::nothing();
        // SAFETY: the caller vouches for these rows and buffers.
        unsafe {
            for time in times.clone().rev() {
                let rows = self.timeline.running(rows, time);
                buffer_row -= rows.len();
                let d_gates = buffers.d_gates.at(buffer_row, 0);
                self.gates(time).run(simd, rows.clone(), 0..state, d_gates.into());
                if buffers.d_weights.is_some() {
                    self.operands(time).gather(
                        simd,
                        rows.clone(),
                        &(0..depth),
                        buffers.old_h_and_input.at(buffer_row, 0),
                    );
                }
                let following = if time > times.start {
                    Some((&chunk.rows, time - 1))
                } else {
                    next.map(|next| (&next.rows, next.times.end - 1))
                };
                if let Some((next_rows, time)) = following.filter(|_| S::OUTRUNS_MEMORY && self.plan.blocking.streams) {
                    prefetch.clear();
                    self.prefetch_step(&mut prefetch, next_rows, time);
                    let tiles = rows.len().div_ceil(8) * depth.div_ceil(OperandB::<T>::nr::<S>());
                    prefetch.spread_over(if times.len() == 1 { 2 * tiles } else { tiles }, gates);
                }
                if let Some(c) = self.d_old_h {
                    let gemm =
                        self.data_gradient(d_gates, rows.len(), buffers.recurrent_weights, state, c.at(rows.start, 0));
                    gemm.run_beside(simd, blocking, &mut prefetch);
                }
                // With the whole batch, the steps' rows are adjacent, and one GEMM does them all.
                let m = if has_whole_batch { usize::from(time == times.start) * chunk_rows } else { rows.len() };
                if let Some(c) = self.d_input {
                    let c = c.at(self.timeline.first_row(time) + rows.start, 0);
                    self.data_gradient(d_gates, m, buffers.input_weights, features, c).run_beside(
                        simd,
                        blocking,
                        &mut prefetch,
                    );
                }
            }
            let k = chunk_rows;
            let accumulate = !is_first;
            if let Some(c) = buffers.d_weights {
                let a = OperandA::transposed(buffers.d_gates);
                let b = OperandB::padded::<S>(buffers.old_h_and_input);
                Gemm { m: gates, n: depth, k, a, b, c: c.into(), addend: accumulate.then_some(c) }.run_beside(
                    simd,
                    blocking,
                    &mut prefetch,
                );
            }
            if let Some(d_bias) = buffers.d_bias {
                sum_rows(simd, d_bias.into(), buffers.d_gates, k, gates, accumulate);
            }
        }
    }
}
