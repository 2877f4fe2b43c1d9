//! Forward for larger batches and for sequences. The weights of one vector of state columns are
//! packed, transposed, into a panel, so that a register tile holds all three gates of those columns.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{
    forward::Operands,
    gates::ForwardGates,
    gemm::{OperandA, rank_1_update},
    matrix::Matrix,
    simd::{Real, Vector, for_row_tiles, has_many_registers, lanes, spilled, splat, vectorized},
    transpose,
};

/// The largest MR: the batch rows in a register tile.
const fn mr<S: Simd>() -> usize {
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

    /// The panel for the state columns from `column`, kept in `buffer`.
    pub fn new<S: Simd>(buffer: Matrix<T>, state: usize, column: usize) -> Self {
        Self { rows: buffer.with_stride(3 * lanes::<T, S>()), state, column }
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

    /// One step of these columns. With `prefetch_next`, its first three tiles each prefetch one gate of the next panel's weights.
    ///
    /// # Safety
    /// The panel is packed, the operands and gates have these rows, and no other thread has them in these columns.
    pub unsafe fn step<S: Simd>(
        self,
        simd: S,
        operands: &Operands<T>,
        gates: &ForwardGates<T>,
        rows: Range<usize>,
        prefetch_next: bool,
    ) {
        let lanes = lanes::<T, S>();
        let next_gate = |gate| operands.weights.at(gate * self.state + self.column + lanes, 0).with_stride(lanes);
        let mut to_prefetch = (0..if prefetch_next { 3 } else { 0 }).map(next_gate);
        for_row_tiles!(rows, mr::<S>(), |row, MR| {
            // SAFETY: the tile lies within the caller's rows.
            unsafe { self.step_tile::<S, MR>(simd, operands, gates, row, to_prefetch.next()) }
        });
    }

    /// # Safety
    /// As for [`step`](Self::step), for `MR` rows from `row`.
    #[inline(never)]
    unsafe fn step_tile<S: Simd, const MR: usize>(
        self,
        simd: S,
        operands: &Operands<T>,
        gates: &ForwardGates<T>,
        row: usize,
        next_weights: Option<Matrix<T>>,
    ) {
        let (old_h, input) = (operands.old_h.at(row, 0), operands.input.at(row, 0));
        // SAFETY: the panel has `state` and then `features` rows, and the caller vouches for the rest.
        vectorized!(simd, unsafe {
            let mut sums = [[splat::<T, S>(simd, 0.0); 3]; MR];
            micro_kernel(simd, &mut sums, old_h, self.rows, self.state, next_weights);
            if operands.features > 0 {
                let next_weights = next_weights.map(|next_weights| next_weights.at(self.state, 0));
                micro_kernel(simd, &mut sums, input, self.rows.at(self.state, 0), operands.features, next_weights);
            }
            gates.epilogue_rows(simd, row, self.column, &sums);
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
        for_row_tiles!(rows, mr::<S>(), |row, MR| {
            // SAFETY: the tile lies within the caller's rows.
            unsafe {
                self.project_tile::<S, MR>(simd, operands.input.at(row, 0), operands.features, bias, target.at(row, 0))
            }
        });
    }

    /// # Safety
    /// As for [`project`](Self::project), for the first `MR` rows.
    #[inline(never)]
    unsafe fn project_tile<S: Simd, const MR: usize>(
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
                let mut sums = [start; MR];
                micro_kernel(simd, &mut sums, input, self.rows.at(self.state, 0), features, None);
                self.write_rows(simd, &sums, target);
            }
        })
    }

    /// # Safety
    /// `target` has as many rows as `rows`, and no other thread has them in these columns.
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

/// `sums += values * panel`, while a row of `next_weights` is prefetched at each step. With MR = 4 it needs all 16
/// registers, and the compiler avoids spills only if the function holds nothing else.
///
/// # Safety
/// `values` is `MR` by `depth`, and `panel` has `depth` rows of three whole vectors.
#[inline(never)]
unsafe fn micro_kernel<T: Real, S: Simd, const MR: usize>(
    simd: S,
    sums: &mut [[Vector<T, S>; 3]; MR],
    values: Matrix<T>,
    panel: Matrix<T>,
    depth: usize,
    next_weights: Option<Matrix<T>>,
) {
    let next_weights = next_weights.unwrap_or(panel.with_stride(0));
    vectorized!(simd, {
        let mut tile = *sums;
        for step in 0..depth {
            next_weights.at(step, 0).prefetch();
            // SAFETY: the caller vouches for `MR` by `depth` values, and `depth` rows of the panel.
            unsafe { rank_1_update(simd, &mut tile, OperandA::row_major(values).at(0, step), panel.at(step, 0)) }
        }
        *sums = spilled(&tile);
    })
}
