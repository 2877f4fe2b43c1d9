//! Forward for larger batches and for sequences. The weights of one vector of state columns are
//! transposed into a panel, so that a register tile holds all three gates of those columns.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{
    forward::Operands,
    gates::ForwardGates,
    product::{Left, accumulate, tile_rows},
    simd::{MOST_LANES, Matrix, Real, Vector, for_row_tiles, lanes, splat, vectorized},
};

/// `[S + F, 3, lanes]`.
#[derive(Clone, Copy)]
pub struct Panel<T> {
    rows: Matrix<T>,
    state: usize,
    column: usize,
}

impl<T: Real> Panel<T> {
    pub fn elements<S: Simd>(depth: usize) -> usize {
        depth * 3 * lanes::<T, S>()
    }

    /// The panel for the state columns from `column`, kept at `start`.
    pub fn new<S: Simd>(start: *mut T, state: usize, column: usize) -> Self {
        Self { rows: Matrix { start, stride: 3 * lanes::<T, S>() }, state, column }
    }

    /// # Safety
    /// `weights` is `[3S, depth]`, and this thread alone has the panel's [`elements`](Self::elements).
    #[inline(never)]
    pub unsafe fn pack<S: Simd>(self, simd: S, weights: Matrix<T>, depth: usize) {
        let lanes = lanes::<T, S>();
        let columns = lanes.min(self.state - self.column);
        vectorized!(simd, {
            for gate in 0..3 {
                for start in (0..depth).step_by(lanes) {
                    let source = weights.at(gate * self.state + self.column, start);
                    let target = self.rows.at(start, gate * lanes);
                    // SAFETY: the square is cut to the weights' edges. Constant sizes give the common case its own code.
                    unsafe {
                        if columns == lanes && depth - start >= lanes {
                            transpose(simd, source, target, lanes, lanes);
                        } else {
                            transpose(simd, source, target, columns, lanes.min(depth - start));
                        }
                    }
                }
            }
        })
    }

    /// One step of these columns. With `fetch_next`, its first three tiles each prefetch one gate of the next panel's weights.
    ///
    /// # Safety
    /// The panel is packed, the operands and gates have these rows, and no other thread has them in these columns.
    pub unsafe fn step<S: Simd>(
        self,
        simd: S,
        operands: &Operands<T>,
        gates: &ForwardGates<T>,
        rows: Range<usize>,
        fetch_next: bool,
    ) {
        let lanes = lanes::<T, S>();
        let next_gate =
            |gate| Matrix { stride: lanes, ..operands.weights.at(gate * self.state + self.column + lanes, 0) };
        let mut to_fetch = (0..if fetch_next { 3 } else { 0 }).map(next_gate);
        for_row_tiles!(rows, tile_rows::<S>(), |row, ROWS| {
            // SAFETY: the tile lies within the caller's rows.
            unsafe { self.step_tile::<S, ROWS>(simd, operands, gates, row, to_fetch.next()) }
        });
    }

    #[inline(never)]
    unsafe fn step_tile<S: Simd, const ROWS: usize>(
        self,
        simd: S,
        operands: &Operands<T>,
        gates: &ForwardGates<T>,
        row: usize,
        ahead: Option<Matrix<T>>,
    ) {
        vectorized!(simd, {
            let mut sums = [[splat::<T, S>(simd, 0.0); 3]; ROWS];
            let (old_h, input) = (Left::plain(operands.old_h.at(row, 0)), Left::plain(operands.input.at(row, 0)));
            // SAFETY: the panel has `state` and then `features` rows, and the caller vouches for the rest.
            unsafe {
                accumulate(simd, &mut sums, old_h, self.rows, self.state, ahead);
                let ahead = ahead.map(|ahead| ahead.at(self.state, 0));
                accumulate(simd, &mut sums, input, self.rows.at(self.state, 0), operands.features, ahead);
                let products = sums;
                gates.finish_rows(simd, row, self.column, &products);
            }
        })
    }

    /// Writes `input * weights^T + bias` to these columns of each gate in `target`.
    ///
    /// # Safety
    /// The panel is packed, the input and target have these rows, and no other thread has them in these columns.
    pub unsafe fn project<S: Simd>(
        self,
        simd: S,
        operands: &Operands<T>,
        bias: Matrix<T>,
        target: Matrix<T>,
        rows: Range<usize>,
    ) {
        for_row_tiles!(rows, tile_rows::<S>(), |row, ROWS| {
            // SAFETY: the tile lies within the caller's rows.
            unsafe {
                self.project_tile::<S, ROWS>(
                    simd,
                    operands.input.at(row, 0),
                    operands.features,
                    bias,
                    target.at(row, 0),
                )
            }
        });
    }

    #[inline(never)]
    unsafe fn project_tile<S: Simd, const ROWS: usize>(
        self,
        simd: S,
        input: Matrix<T>,
        features: usize,
        bias: Matrix<T>,
        target: Matrix<T>,
    ) {
        let count = self.state - self.column;
        vectorized!(simd, {
            let mut start = [splat::<T, S>(simd, 0.0); 3];
            // SAFETY: `count` keeps each access within its gate's columns.
            unsafe {
                for (gate, start) in start.iter_mut().enumerate() {
                    *start = bias.at(0, gate * self.state + self.column).load(simd, count);
                }
                let mut sums = [start; ROWS];
                accumulate(simd, &mut sums, Left::plain(input), self.rows.at(self.state, 0), features, None);
                let products = sums;
                self.write_rows(simd, &products, target);
            }
        })
    }

    #[inline(never)]
    unsafe fn write_rows<S: Simd>(self, simd: S, rows: &[[Vector<T, S>; 3]], target: Matrix<T>) {
        vectorized!(simd, {
            for (row, gates) in rows.iter().enumerate() {
                for (gate, &vector) in gates.iter().enumerate() {
                    // SAFETY: the caller vouches for these rows, and each store stops at its gate's last column.
                    unsafe {
                        target.at(row, gate * self.state + self.column).store::<S>(vector, self.state - self.column)
                    }
                }
            }
        })
    }
}

/// Writes `rows` by `columns` elements of `source`, transposed and padded with zeros, as `columns` whole vectors.
#[inline(always)]
unsafe fn transpose<T: Real, S: Simd>(simd: S, source: Matrix<T>, target: Matrix<T>, rows: usize, columns: usize) {
    let lanes = lanes::<T, S>();
    let mut square: [Vector<T, S>; MOST_LANES] = [splat::<T, S>(simd, 0.0); MOST_LANES];
    for (row, vector) in square[..rows].iter_mut().enumerate() {
        // SAFETY: the caller vouches for these elements.
        *vector = unsafe { source.at(row, 0).load(simd, columns) };
    }
    // Each perfect shuffle moves one bit of the row number into the lane number.
    for _ in 0..lanes.ilog2() {
        let before = square;
        for row in 0..lanes / 2 {
            (square[2 * row], square[2 * row + 1]) = before[row].interleave(before[row + lanes / 2]);
        }
    }
    for (column, &vector) in square[..columns].iter().enumerate() {
        // SAFETY: as above.
        unsafe { target.at(column, 0).store::<S>(vector, lanes) }
    }
}
