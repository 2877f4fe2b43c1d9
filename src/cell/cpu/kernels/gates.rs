//! The pointwise half of each pass. It saves the slopes that `kernels/gates.cuh` describes.

use std::ops::Range;

use super::{
    maths::{elu, sigmoid, tanh},
    matrix::Matrix,
    prefetch::Prefetch,
    simd::{Lanes, MOST_LANES, Real, Simd, Vector, lanes, splat, vectorized, with_count},
    stored::Stored,
};

pub const GATES: usize = 3;
/// The values that forward saves for each element of the state.
pub const SLOPES: usize = 4;

/// What follows a forward GEMM, while its sums are in L1.
pub trait Epilogue<T> {
    /// A row of `sums` has a vector of each gate for the first vector of columns, then for the second, and so on.
    ///
    /// # Safety
    /// `sums` has all of those. The rows and columns exist in every matrix, and no other thread has them.
    unsafe fn run<S: Simd>(&self, simd: S, rows: Range<usize>, columns: Range<usize>, sums: Matrix<T>);

    /// Adds what [`run`](Self::run) will read and write.
    fn prefetch(&self, prefetch: &mut Prefetch, rows: Range<usize>, columns: Range<usize>);
}

/// Writes the sums plus the bias as rows of gates, which is the input's part of them in a sequence.
#[derive(Clone, Copy)]
pub struct Projection<T> {
    pub state: usize,
    pub bias: Stored<T>,
    pub target: Matrix<T>,
}

impl<T: Real> Epilogue<T> for Projection<T> {
    #[inline(never)]
    unsafe fn run<S: Simd>(&self, simd: S, rows: Range<usize>, columns: Range<usize>, sums: Matrix<T>) {
        let Self { state, bias, target } = *self;
        vectorized!(simd, {
            let lanes = lanes::<T, S>();
            for row in rows.clone() {
                for column in columns.clone().step_by(lanes) {
                    let sums = sums.at(row - rows.start, GATES * (column - columns.start));
                    let count = columns.end - column;
                    for gate in 0..GATES {
                        // SAFETY: `count` keeps each access within its gate's columns.
                        unsafe {
                            let bias = bias.at(0, gate * state + column).load(simd, count);
                            let sum = sums.at(0, gate * lanes).load(simd, lanes) + bias;
                            target.at(row, gate * state + column).store::<S>(sum, count);
                        }
                    }
                }
            }
        })
    }

    fn prefetch(&self, prefetch: &mut Prefetch, rows: Range<usize>, columns: Range<usize>) {
        for gate in 0..GATES {
            prefetch.add(self.target.at(rows.start, gate * self.state + columns.start), rows.len(), columns.len());
        }
    }
}

/// One step's state. `new_cell` may alias `old_cell`.
#[derive(Clone, Copy)]
pub struct ForwardGates<T> {
    pub state: usize,
    /// Added to the sums: the bias with stride 0, or rows of gates. It may alias `saved`.
    pub bias: Stored<T>,
    pub old_cell: Stored<T>,
    pub new_h: Stored<T>,
    pub new_cell: Stored<T>,
    pub saved: Option<Matrix<T>>,
}

/// A vector of elements whose cell state is known, and whose `new_h` is not yet.
#[derive(Clone, Copy)]
struct HalfDone<V> {
    row: usize,
    column: usize,
    cell: V,
    output_gate: V,
    output_slope: V,
}

impl<T: Real> ForwardGates<T> {
    /// As [`Epilogue::run`]. Without `sums`, they have already been added to `bias`.
    ///
    /// # Safety
    /// As for that.
    #[inline(never)]
    pub unsafe fn activate<S: Simd>(self, simd: S, rows: Range<usize>, columns: Range<usize>, sums: Option<Matrix<T>>) {
        vectorized!(simd, {
            let lanes = lanes::<T, S>();
            // tanh must wait for the gates. Running it one vector behind them gives the CPU other work meanwhile.
            let mut behind = None;
            // SAFETY: `count` keeps each access within the columns.
            unsafe {
                for row in rows.clone() {
                    let mut column = columns.start;
                    while column < columns.end {
                        let sums = sums.map(|sums| sums.at(row - rows.start, GATES * (column - columns.start)));
                        let begun = with_count!(columns.end - column, lanes, |count| self
                            .update_cell(simd, row, column, count, sums));
                        if let Some(half_done) = behind.replace(begun) {
                            self.output::<S>(simd, half_done, columns.end);
                        }
                        column += lanes;
                    }
                }
                if let Some(half_done) = behind {
                    self.output::<S>(simd, half_done, columns.end);
                }
            }
        })
    }

    /// # Safety
    /// The row has `count` elements from `column` in every matrix, and no other thread has them.
    #[inline(always)]
    unsafe fn update_cell<S: Simd>(
        &self,
        simd: S,
        row: usize,
        column: usize,
        count: usize,
        sums: Option<Matrix<T>>,
    ) -> HalfDone<Vector<T, S>> {
        let state = self.state;
        let lanes = lanes::<T, S>();
        // SAFETY: `count` keeps each access within the row.
        unsafe {
            let mut gates = [splat::<T, S>(simd, 0.0); GATES];
            for (index, gate) in gates.iter_mut().enumerate() {
                *gate = self.bias.at(row, index * state + column).load(simd, count);
                if let Some(sums) = sums {
                    *gate = *gate + sums.at(0, index * lanes).load(simd, lanes);
                }
            }
            let [input_gate, output_gate, candidate] = gates;
            let (input_gate, input_slope) = sigmoid::<T, S>(simd, input_gate);
            let (output_gate, output_slope) = sigmoid::<T, S>(simd, output_gate);
            let (candidate, candidate_slope) = elu::<T, S>(simd, candidate);
            let cell = candidate.mul_add(input_gate, self.old_cell.at(row, column).load(simd, count));
            self.new_cell.at(row, column).store(simd, cell, count);
            if let Some(saved) = self.saved {
                saved.at(row, column).store::<S>(candidate * input_slope, count);
                saved.at(row, 2 * state + column).store::<S>(input_gate * candidate_slope, count);
            }
            HalfDone { row, column, cell, output_gate, output_slope }
        }
    }

    /// # Safety
    /// The row has the columns up to `end` in every matrix, and no other thread has them.
    #[inline(always)]
    unsafe fn output<S: Simd>(&self, simd: S, half_done: HalfDone<Vector<T, S>>, end: usize) {
        let HalfDone { row, column, cell, output_gate, output_slope } = half_done;
        let (squashed, squashed_slope) = tanh::<T, S>(simd, cell);
        // SAFETY: `count` keeps each access within the row.
        with_count!(end - column, lanes::<T, S>(), |count| unsafe {
            self.new_h.at(row, column).store(simd, squashed * output_gate, count);
            if let Some(saved) = self.saved {
                saved.at(row, self.state + column).store::<S>(squashed * output_slope, count);
                saved.at(row, 3 * self.state + column).store::<S>(output_gate * squashed_slope, count);
            }
        })
    }
}

impl<T: Real> Epilogue<T> for ForwardGates<T> {
    unsafe fn run<S: Simd>(&self, simd: S, rows: Range<usize>, columns: Range<usize>, sums: Matrix<T>) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.activate(simd, rows, columns, Some(sums)) }
    }

    fn prefetch(&self, prefetch: &mut Prefetch, rows: Range<usize>, columns: Range<usize>) {
        let corner = |matrix: Stored<T>| matrix.at(rows.start, columns.start);
        prefetch.add(corner(self.new_h), rows.len(), columns.len());
        if self.new_cell.hint() != self.old_cell.hint() {
            prefetch.add(corner(self.old_cell), rows.len(), columns.len());
            prefetch.add(corner(self.new_cell), rows.len(), columns.len());
        }
        if let Some(saved) = self.saved {
            prefetch.add(corner(saved.into()).with_stride(self.state), SLOPES * rows.len(), columns.len());
        }
    }
}

/// An incoming gradient, whose strides may be anything. Both are 0 in the one that `sum().backward()` gives.
#[derive(Clone, Copy)]
pub struct Incoming<T> {
    pub rows: Stored<T>,
    pub column_stride: usize,
}

impl<T: Real> Incoming<T> {
    pub fn dense(rows: Stored<T>) -> Self {
        Self { rows, column_stride: 1 }
    }

    /// Up to a vector of a row's elements, or zeros for an absent gradient.
    ///
    /// # Safety
    /// The row has `count` elements from `column`, or a whole vector of them.
    #[inline(always)]
    unsafe fn load<S: Simd>(this: Option<Self>, simd: S, row: usize, column: usize, count: usize) -> Vector<T, S> {
        let Some(Self { rows, column_stride }) = this else { return splat::<T, S>(simd, 0.0) };
        let first = rows.at(row, column * column_stride);
        // SAFETY: the caller vouches for `count` elements from this one.
        unsafe {
            match column_stride {
                0 => Lanes::splat(simd, first.read()),
                1 => first.load(simd, count),
                _ => {
                    let mut gathered = [T::default(); MOST_LANES];
                    for (lane, value) in gathered.iter_mut().enumerate().take(count.min(lanes::<T, S>())) {
                        *value = first.at(0, lane * column_stride).read();
                    }
                    Matrix::new(gathered.as_mut_ptr(), MOST_LANES, 0).load(simd, MOST_LANES)
                }
            }
        }
    }
}

/// One step's gradients. `d_old_cell` may alias `grad_cell`.
#[derive(Clone, Copy)]
pub struct BackwardGates<T> {
    pub state: usize,
    pub saved: Matrix<T>,
    pub grad_h: Option<Incoming<T>>,
    pub grad_h_later: Option<Incoming<T>>,
    pub grad_cell: Option<Incoming<T>>,
    pub d_old_cell: Option<Stored<T>>,
}

impl<T: Real> BackwardGates<T> {
    /// `d_gates` starts at the first of `rows`.
    ///
    /// # Safety
    /// The rows and state columns exist in every matrix, and no other thread has them.
    #[inline(never)]
    pub unsafe fn run<S: Simd>(self, simd: S, rows: Range<usize>, columns: Range<usize>, d_gates: Stored<T>) {
        let state = self.state;
        vectorized!(simd, {
            for row in rows.clone() {
                for column in columns.clone().step_by(lanes::<T, S>()) {
                    let slopes = self.saved.at(row, column);
                    let d_gates = d_gates.at(row - rows.start, column);
                    // SAFETY: `count` keeps each access within the columns.
                    with_count!(columns.end - column, lanes::<T, S>(), |count| unsafe {
                        let d_h = Incoming::load(self.grad_h, simd, row, column, count)
                            + Incoming::load(self.grad_h_later, simd, row, column, count);
                        let grad_cell = Incoming::load(self.grad_cell, simd, row, column, count);
                        let d_cell = d_h.mul_add(slopes.at(0, 3 * state).load(simd, count), grad_cell);
                        for (offset, incoming) in [(0, d_cell), (state, d_h), (2 * state, d_cell)] {
                            d_gates.at(0, offset).store(simd, incoming * slopes.at(0, offset).load(simd, count), count);
                        }
                        if let Some(d_old_cell) = self.d_old_cell {
                            d_old_cell.at(row, column).store(simd, d_cell, count);
                        }
                    })
                }
            }
        })
    }
}
