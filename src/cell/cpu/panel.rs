//! Forward for larger batches and for sequences. The weights of one vector of state columns are
//! transposed into a panel, so that a register tile holds all three gates of those columns.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{
    forward::Operands,
    gates::ForwardGates,
    product::{Left, add_outer_product},
    simd::{Matrix, Real, Vector, for_row_tiles, has_many_registers, lanes, spilled, splat, vectorized},
    transpose,
};

const fn tile_rows<S: Simd>() -> usize {
    if has_many_registers::<S>() { 8 } else { 4 }
}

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
    pub unsafe fn pack<S: Simd>(self, simd: S, weights: Matrix<T>, depth: usize) {
        let lanes = lanes::<T, S>();
        for gate in 0..3 {
            let (source, target) = (weights.at(gate * self.state + self.column, 0), self.rows.at(0, gate * lanes));
            // SAFETY: the strip stops at this gate's last row.
            unsafe { transpose::strip(simd, source, target, lanes.min(self.state - self.column), depth) }
        }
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
        let (old_h, input) = (operands.old_h.at(row, 0), operands.input.at(row, 0));
        // SAFETY: the panel has `state` and then `features` rows, and the caller vouches for the rest.
        vectorized!(simd, unsafe {
            let mut sums = [[splat::<T, S>(simd, 0.0); 3]; ROWS];
            add_products(simd, &mut sums, old_h, self.rows, self.state, ahead);
            if operands.features > 0 {
                let ahead = ahead.map(|ahead| ahead.at(self.state, 0));
                add_products(simd, &mut sums, input, self.rows.at(self.state, 0), operands.features, ahead);
            }
            gates.finish_rows(simd, row, self.column, &sums);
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
                add_products(simd, &mut sums, input, self.rows.at(self.state, 0), features, None);
                self.write_rows(simd, &sums, target);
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

/// `sums += values * panel`, while a row of `ahead` is prefetched at each step. A tile of 4 rows
/// takes all of 16 registers, which the compiler manages only in a function with nothing else in it.
#[inline(never)]
unsafe fn add_products<T: Real, S: Simd, const ROWS: usize>(
    simd: S,
    sums: &mut [[Vector<T, S>; 3]; ROWS],
    values: Matrix<T>,
    panel: Matrix<T>,
    depth: usize,
    ahead: Option<Matrix<T>>,
) {
    let ahead = ahead.unwrap_or(Matrix { stride: 0, ..panel });
    vectorized!(simd, {
        let mut tile = *sums;
        for step in 0..depth {
            ahead.at(step, 0).prefetch();
            // SAFETY: the caller vouches for `ROWS` by `depth` values, and `depth` rows of the panel.
            unsafe { add_outer_product(simd, &mut tile, Left::plain(values).at(0, step), panel.at(step, 0)) }
        }
        *sums = spilled(&tile);
    })
}
