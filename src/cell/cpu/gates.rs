//! The pointwise half of each pass. It saves the slopes that `kernels/gates.cuh` describes.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{
    maths::{elu, sigmoid, tanh},
    matrix::Matrix,
    simd::{MOST_LANES, Real, Vector, lanes, splat, vectorized},
};

/// Compiles the body twice, so that whole vectors have code with no test of `count` in it.
macro_rules! with_count {
    ($left:expr, $lanes:expr, |$count:ident| $body:expr) => {
        match $left {
            $count if $count < $lanes => $body,
            _ => {
                let $count = $lanes;
                $body
            }
        }
    };
}

/// One step's state. `new_cell` may alias `old_cell`.
#[derive(Clone, Copy)]
pub struct ForwardGates<T> {
    pub state: usize,
    /// Added to the products: the bias with stride 0, or rows of gates. It may alias `saved`.
    pub bias: Matrix<T>,
    pub old_cell: Matrix<T>,
    pub new_h: Matrix<T>,
    pub new_cell: Matrix<T>,
    pub saved: Option<Matrix<T>>,
}

impl<T: Real> ForwardGates<T> {
    /// What follows the GEMM: adds the bias to the three gates' products, applies the activations, and stores the
    /// results. It does `count` state columns of one row, at most a vector of them.
    ///
    /// # Safety
    /// The row exists in every matrix, and no other thread has these elements.
    #[inline(always)]
    unsafe fn epilogue<S: Simd>(&self, simd: S, row: usize, column: usize, count: usize, products: [Vector<T, S>; 3]) {
        let state = self.state;
        // SAFETY: `count` keeps each access within the row.
        unsafe {
            let bias = self.bias.at(row, column);
            let (input_gate, input_slope) = sigmoid::<T, S>(simd, products[0] + bias.load(simd, count));
            let (output_gate, output_slope) = sigmoid::<T, S>(simd, products[1] + bias.at(0, state).load(simd, count));
            let (candidate, candidate_slope) = elu::<T, S>(simd, products[2] + bias.at(0, 2 * state).load(simd, count));
            let cell = candidate.mul_add(input_gate, self.old_cell.at(row, column).load(simd, count));
            let (squashed, squashed_slope) = tanh::<T, S>(simd, cell);
            self.new_cell.at(row, column).store::<S>(cell, count);
            self.new_h.at(row, column).store::<S>(squashed * output_gate, count);
            if let Some(saved) = self.saved {
                saved.at(row, column).store::<S>(candidate * input_slope, count);
                saved.at(row, state + column).store::<S>(squashed * output_slope, count);
                saved.at(row, 2 * state + column).store::<S>(input_gate * candidate_slope, count);
                saved.at(row, 3 * state + column).store::<S>(output_gate * squashed_slope, count);
            }
        }
    }

    /// The epilogue of one vector of columns in consecutive rows. The products are passed in memory, not in registers,
    /// so that this is a loop: unrolled for each row of a tile, the code would fill the instruction cache.
    ///
    /// # Safety
    /// As for [`epilogue`](Self::epilogue), for each row.
    #[inline(never)]
    pub unsafe fn epilogue_rows<S: Simd>(
        &self,
        simd: S,
        first_row: usize,
        column: usize,
        products: &[[Vector<T, S>; 3]],
    ) {
        let this = *self;
        vectorized!(simd, {
            with_count!(this.state - column, lanes::<T, S>(), |count| {
                for (offset, &products) in products.iter().enumerate() {
                    // SAFETY: the caller vouches for each row.
                    unsafe { this.epilogue(simd, first_row + offset, column, count, products) }
                }
            })
        })
    }

    /// The epilogue of rows whose products have already been added to `bias`.
    ///
    /// # Safety
    /// As for [`epilogue`](Self::epilogue), for each row.
    #[inline(never)]
    pub unsafe fn epilogue_from_bias<S: Simd>(self, simd: S, rows: Range<usize>) {
        vectorized!(simd, {
            for row in rows {
                for column in (0..self.state).step_by(lanes::<T, S>()) {
                    // SAFETY: the caller vouches for each row.
                    unsafe { self.epilogue(simd, row, column, self.state - column, [splat::<T, S>(simd, 0.0); 3]) }
                }
            }
        })
    }
}

/// An incoming gradient, whose strides may be anything. Both are 0 in the one that `sum().backward()` gives.
#[derive(Clone, Copy)]
pub struct Incoming<T> {
    pub rows: Matrix<T>,
    pub column_stride: usize,
}

impl<T: Real> Incoming<T> {
    pub fn dense(rows: Matrix<T>) -> Self {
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
                0 => SimdBase::splat(simd, first.read()),
                1 => first.load(simd, count),
                _ => {
                    let mut gathered = [T::default(); MOST_LANES];
                    for (lane, value) in gathered.iter_mut().enumerate().take(count.min(lanes::<T, S>())) {
                        *value = first.at(0, lane * column_stride).read();
                    }
                    SimdBase::from_slice(simd, &gathered[..lanes::<T, S>()])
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
    pub d_gates: Matrix<T>,
    pub d_old_cell: Option<Matrix<T>>,
}

impl<T: Real> BackwardGates<T> {
    /// # Safety
    /// The rows and state columns exist in every matrix, and no other thread has them.
    #[inline(never)]
    pub unsafe fn run<S: Simd>(self, simd: S, rows: Range<usize>, columns: Range<usize>) {
        let state = self.state;
        vectorized!(simd, {
            for row in rows {
                for column in columns.clone().step_by(lanes::<T, S>()) {
                    let (slopes, d_gates) = (self.saved.at(row, column), self.d_gates.at(row, column));
                    // SAFETY: `count` keeps each access within the columns.
                    with_count!(columns.end - column, lanes::<T, S>(), |count| unsafe {
                        let d_h = Incoming::load(self.grad_h, simd, row, column, count)
                            + Incoming::load(self.grad_h_later, simd, row, column, count);
                        let grad_cell = Incoming::load(self.grad_cell, simd, row, column, count);
                        let d_cell = d_h.mul_add(slopes.at(0, 3 * state).load(simd, count), grad_cell);
                        for (offset, incoming) in [(0, d_cell), (state, d_h), (2 * state, d_cell)] {
                            d_gates.at(0, offset).store::<S>(incoming * slopes.at(0, offset).load(simd, count), count);
                        }
                        if let Some(d_old_cell) = self.d_old_cell {
                            d_old_cell.at(row, column).store::<S>(d_cell, count);
                        }
                    })
                }
            }
        })
    }
}
